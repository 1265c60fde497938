"""The study's tables."""

from collections.abc import Iterator, Sequence

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Criteria
from epidverify.studies.mlp.published import CRITERIA, GRIDS_MM, PASS_PERCENT
from epidverify.studies.mlp.scores import EXPOSURE_CRITERIA, Exposure, Form, Rates
from epidverify.studies.tables import markdown_table

_HEADS = [f"{'Local' if c.local else 'Global'} {c.dose_percent:g}/{c.distance_mm:g}" for c in CRITERIA]
_FORMS: dict[Form, str] = {
    "scaled": "scaled to its maximum",
    "absolute": "absolute",
    "coarse": "absolute, both maps at 1 cm",
}
_PAPER = "published, real"


def coarsest_grid_table(rates: Sequence[Rates]) -> str:
    """Mean ± SD over the beams."""

    def rows() -> Iterator[Sequence[str]]:
        for site in dict.fromkeys(row.site for row in rates):
            if published := _published(site, GRIDS_MM[0]):
                yield site, _PAPER, _FORMS["scaled"], *published
            for converter in dict.fromkeys(row.converter for row in rates):
                for form, words in _FORMS.items():
                    beams = _by_beam(rates, site, converter, form, GRIDS_MM[0])
                    yield (
                        site,
                        converter,
                        words,
                        *(f"{each.mean():.1f} ± {each.std():.1f}" for each in beams.T),
                    )

    return markdown_table(("Site", "Converter", "Dose", *_HEADS), rows())


def site_table(rates: Sequence[Rates], site: str) -> str:
    """Means over the beams: scaled to the maximum, and then absolute."""

    def rows() -> Iterator[Sequence[str]]:
        for grid_mm in GRIDS_MM:
            if published := _published(site, grid_mm):
                yield str(grid_mm), _PAPER, *published
            for converter in dict.fromkeys(row.converter for row in rates):
                scaled = _by_beam(rates, site, converter, "scaled", grid_mm).mean(axis=0)
                absolute = _by_beam(rates, site, converter, "absolute", grid_mm).mean(axis=0)
                yield str(grid_mm), converter, *map("{:.1f} / {:.1f}".format, scaled, absolute)

    return markdown_table(("Grid, mm", "Converter", *_HEADS), rows())


def exposure_table(exposures: Sequence[Exposure]) -> str:
    limit = Criteria().pass_percent

    def rows() -> Iterator[Sequence[str]]:
        for converter in dict.fromkeys(row.converter for row in exposures):
            own = [row for row in exposures if row.converter == converter]
            shown = [row.shown_percent for row in own]
            rates = np.transpose([row.pass_percent for row in own])
            yield (
                converter,
                f"{np.mean(shown):.0f} ({min(shown):.0f} to {max(shown):.0f})",
                f"{np.mean([row.difference_percent for row in own]):+.2f}",
                *(f"{each.mean():.1f} ({np.count_nonzero(each < limit)})" for each in rates),
            )

    gammas = (f"{c.dose_percent:g}/{c.distance_mm:g} (beams under {limit:g} %)" for c in EXPOSURE_CRITERIA)
    return markdown_table(("Dose", "Error shown, % (range)", "Dose difference, %", *gammas), rows())


def _published(site: str, grid_mm: int) -> list[str]:
    return [f"{rate:.1f}" for rate in PASS_PERCENT.get(site.lower(), {}).get(grid_mm, ())]


def _by_beam(rates: Sequence[Rates], site: str, converter: str, form: Form, grid_mm: int) -> Floats:
    wanted = site, converter, form, grid_mm
    return np.array([r.pass_percent for r in rates if (r.site, r.converter, r.form, r.grid_mm) == wanted])
