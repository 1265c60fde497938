"""Train, score and write up."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from epidverify.convert.converter import Converter
from epidverify.core.criteria import Record
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress
from epidverify.learn.scoring import screen
from epidverify.machine.trained import ModelName
from epidverify.report.page import png_of
from epidverify.storage import staged_folder
from epidverify.studies.mlp import figures, summary
from epidverify.studies.mlp.data import Beams, HeldOutBeam
from epidverify.studies.mlp.models import trained
from epidverify.studies.mlp.published import THRESHOLD_PERCENT
from epidverify.studies.mlp.scores import Exposure, PointPairs, Rates, exposure_of, point_pairs, rates_of

SUMMARY_FILE, SCORES_FILE = "mlp.md", "mlp.json"
_DPI = 100


class Scores(Record):
    """Every figure of the tables, for each beam."""

    format_version: Literal[1]
    simulated: bool
    rates: tuple[Rates, ...]
    exposures: tuple[Exposure, ...]


def run_study(
    beams: Beams, reference: str, names: Sequence[ModelName], seed: int, out: Path, progress: Progress
) -> str:
    """Writes the summary, its figures and the scores, and returns the summary.

    `reference` says what the test beams are scored against. `names` must hold the mlp.
    """
    kind = "simulated" if beams.simulated else "real"
    models = {name: trained(name, beams.on_arrays, beams.analytic, seed, out, progress) for name in names}
    converters: dict[str, Converter] = {name: model.converter for name, model in models.items()}
    rates, pairs = _scored(beams.held_out, converters | {"analytic": beams.analytic}, progress)
    pictures = {
        "mlp-training.png": figures.training_curve(models["mlp"].history, kind),
        "mlp-bland-altman.png": figures.bland_altman(pairs, kind),
    }
    parts = [*_introduction(beams, reference), *models["mlp"].notes, *_rate_sections(rates)]

    exposures: list[Exposure] = []
    if cases := [(case, case.faulty) for case in beams.held_out if case.faulty]:
        rivals: dict[str, Converter] = {"analytic": beams.analytic}
        for name in names:
            misled = trained(name, beams.on_faulty_doses, beams.analytic, seed, out, progress)
            rivals[f"{name} trained on the array"] = converters[name]
            rivals[f"{name} trained on the faulty dose"] = misled.converter
        for done, (case, faulty) in enumerate(cases):
            progress("Looking for the planning error", done, len(cases))
            doses = {"true dose": case.reference} | _converted(case, rivals)
            exposures += [
                exposure_of(case.reference, faulty, dose, case.site, case.example.name, name)
                for name, dose in doses.items()
            ]
        pictures["mlp-independence.png"] = figures.difference_maps(faulty, doses)
        parts += _exposure_section(beams, exposures)

    text = "\n\n".join(part.strip() for part in parts) + "\n"
    scores = Scores(
        format_version=1, simulated=beams.simulated, rates=tuple(rates), exposures=tuple(exposures)
    )
    with staged_folder(out) as stage:
        (stage / SUMMARY_FILE).write_text(text, encoding="utf-8")
        (stage / SCORES_FILE).write_text(scores.model_dump_json(), encoding="utf-8")
        for file, figure in pictures.items():
            (stage / file).write_bytes(png_of(figure, _DPI))
    return text


def _converted(case: HeldOutBeam, converters: Mapping[str, Converter]) -> dict[str, Dose]:
    example = case.example
    return {
        name: example.in_gantry_frame(converter.dose_of(example.image, example.acquisition))
        for name, converter in converters.items()
    }


def _scored(
    cases: Sequence[HeldOutBeam], converters: Mapping[str, Converter], progress: Progress
) -> tuple[list[Rates], dict[str, list[PointPairs]]]:
    rates, pairs = list[Rates](), {name: list[PointPairs]() for name in converters}
    for done, case in enumerate(cases):
        progress("Scoring the test beams", done, len(cases))
        for name, dose in _converted(case, converters).items():
            rates += rates_of(case.reference, dose, case.site, case.example.name, name)
            pairs[name].append(point_pairs(case.reference, dose))
    return rates, pairs


def _introduction(beams: Beams, reference: str) -> Iterator[str]:
    yield "Simulated images. This is not clinical accuracy." if beams.simulated else "Real images."
    sites = Counter(case.site for case in beams.held_out)
    tested = " and ".join(f"{count} {site}" for site, count in sites.items())
    yield (
        f"{len(beams.on_arrays)} beams to train. {tested} beams of other plans to test, against {reference}. "
        f"Pass rates are in %, at criteria in %/mm, over the points above {THRESHOLD_PERCENT:g} %."
    )


def _rate_sections(rates: Sequence[Rates]) -> Iterator[str]:
    yield "## On the 1 cm grid: mean ± SD over the beams"
    yield summary.coarsest_grid_table(rates)
    for site in dict.fromkeys(row.site for row in rates):
        yield f"## On six grids, {site}: scaled to the maximum / absolute"
        yield summary.site_table(rates, site)


def _exposure_section(beams: Beams, exposures: Sequence[Exposure]) -> Iterator[str]:
    yield "## Against a planning dose with a wrong leaf gap"
    yield summary.exposure_table(exposures)
    faulty, array = (
        len(screen(each, beams.analytic)[1]) for each in (beams.on_faulty_doses, beams.on_arrays)
    )
    yield (
        f"The study trains on every pair. The screening of `train` would leave out {faulty} of the "
        f"{len(beams.on_faulty_doses)} with the faulty dose, and {array} with the array."
    )
