"""The beams that commission a linac and its panel. docs/commissioning-plan.md gives the reasons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from epidverify.commission.delivery_fields import FieldMaker
from epidverify.commission.delivery_limits import PlacedPanel, recognise_mlc
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.grid import Box
from epidverify.core.plan import Beam

SQUARES_MM = (200, 150, 100, 80, 50, 30, 15)
SMALL_WIDTHS_MM = (10, 5)
REFERENCE_MM, REFERENCE_MU = 100, 100
SERIES_MU = (10, 20, 50, 300)
GANTRY_SQUARE_MM = 50
_LEADS_MM = (0.0, 2.0, 4.0, 8.0)
LIMIT_MINUTES = 30.0
# Loading a beam and saving its image, which also lets the last image's ghost fade.
SECONDS_BETWEEN_BEAMS = 30.0
_GANTRY_DEG_PER_S = 6.0
_SHARE_OF_TOP_SPEED = 0.8
# Where the plan sets no dose rate, speeds allow for the fastest linac and times for a slow one.
_FASTEST_MU_PER_MIN, _FASTEST_FFF_MU_PER_MIN, _SLOW_MU_PER_MIN = 720.0, 2400.0, 300.0


def field_maker(template: Beam, panel: PlacedPanel) -> FieldMaker:
    maker = FieldMaker(template, recognise_mlc(template))
    if panel.size.name not in maker.mlc.panels:
        raise InputError(
            f"the template's MLC is the {maker.mlc.name}, whose linac has no {panel.size.name} panel: "
            f"choose {' or '.join(maker.mlc.panels)}, or another template"
        )
    return maker


def commissioning_beams(
    template: Beam, panel: PlacedPanel, dose_rate_mu_per_min: float | None = None
) -> tuple[Beam, ...]:
    """The beams in order of delivery, for the template's linac and beam quality."""
    maker = field_maker(template, panel)
    half_x_mm, half_y_mm = (min(mm, maker.mlc.reach_mm) for mm in panel.half_field_mm(template.sad_mm))
    # Leaf tests take in every pair that the panel sees whole, but stop short of the MLC's sides.
    tall_mm = 10 * (min(half_y_mm, round(template.layers[0].boundaries_mm[-1]) - 10) // 10)
    fastest = _FASTEST_FFF_MU_PER_MIN if template.quality.fff else _FASTEST_MU_PER_MIN
    # Faint images come first and large squares before small, so that no ghost lies in a field that minds.
    beams = [
        *closed_banks(maker, half_x_mm, tall_mm),
        *_sweeping_gaps(maker, dose_rate_mu_per_min or fastest),
        *_gaps_of_one_layer(maker, dose_rate_mu_per_min or fastest),
        _staggered_gap(maker, dose_rate_mu_per_min or fastest),
        _fence(maker, tall_mm),
        *_open_fields(maker, panel, half_x_mm, half_y_mm),
        *_small_fields(maker),
        _tongue_and_groove(maker),
        _diagonal_band(maker, tall_mm),
        _turned_l(maker),
        *_gantry_series(maker),
    ]
    minutes = linac_minutes(beams, dose_rate_mu_per_min)
    if minutes > LIMIT_MINUTES:
        raise InputError(
            f"at the template's dose rate the plan would take {minutes:.0f} minutes, past the limit of "
            f"{LIMIT_MINUTES:g}: use a template with the dose rate of your IMRT or VMAT treatments"
        )
    return tuple(replace(b, number=n, name=f"{n:02d} {b.name}") for n, b in enumerate(beams, 1))


def linac_minutes(beams: Sequence[Beam], dose_rate_mu_per_min: float | None = None) -> float:
    """An estimate: the beams, a pause for each, and the gantry's turns, which never pass through 180°."""
    signed_deg = [180 - (180 - beam.gantry_deg[0]) % 360 for beam in beams]
    seconds = SECONDS_BETWEEN_BEAMS * len(beams) + np.abs(np.diff(signed_deg)).sum() / _GANTRY_DEG_PER_S
    mu = sum(beam.meterset_mu for beam in beams)
    return float(seconds / 60 + mu / (dose_rate_mu_per_min or _SLOW_MU_PER_MIN))


def _centred(half_x_mm: float, half_y_mm: float) -> Box:
    return Box(-half_x_mm, half_x_mm, -half_y_mm, half_y_mm)


def _slit(centre_mm: float, gap_mm: float, half_y_mm: float) -> list[Box]:
    return [Box(centre_mm - gap_mm / 2, centre_mm + gap_mm / 2, -half_y_mm, half_y_mm)]


def _square(maker: FieldMaker, side_mm: float, name: str, mu: float = REFERENCE_MU) -> Beam:
    # Without jaws an edge must lie on a leaf's side, which puts the 15 mm square off centre.
    low_mm = -side_mm / 2 if "y" in maker.mlc.jaws else -5 * (side_mm // 10)
    return maker.open_rectangle(name, Box(low_mm, low_mm + side_mm, low_mm, low_mm + side_mm), mu)


def closed_banks(maker: FieldMaker, half_x_mm: float, tall_mm: float) -> Iterator[Beam]:
    """Two widths, so that the two images differ even where the leaves' ends are hidden."""
    for index, (side, half_mm) in enumerate(((1, 50.0), (-1, 25.0))):
        jaws = _centred(half_mm, tall_mm)
        if len(maker.template.layers) > 1:
            # Too little passes two layers to be measured.
            yield maker.with_layer_closed(maker.static(f"Closed MLC{index + 1}", [jaws], 300, jaws), index)
        else:
            # With no X jaw the gap between the banks shines, so it has to fall on the pixels.
            ends_mm = 70.0 if "x" in maker.mlc.jaws else min(110.0, half_x_mm - 10)
            gap = _slit(side * ends_mm, maker.mlc.min_gap_mm, tall_mm)
            yield maker.static(f"Closed X{index + 1}", gap, 300, jaws)


def _sweep_mu(maker: FieldMaker, centres_mm: Floats, dose_rate_mu_per_min: float) -> list[float]:
    seconds = np.ptp(centres_mm) / (_SHARE_OF_TOP_SPEED * maker.mlc.speed_mm_per_s)
    mu = max(REFERENCE_MU, 10 * math.ceil(seconds * dose_rate_mu_per_min / 600))
    return list(np.linspace(0, mu, len(centres_mm)).tolist())


def _sweeping_gaps(maker: FieldMaker, dose_rate_mu_per_min: float) -> Iterator[Beam]:
    """Each gap has its own height, since the images would otherwise differ only in level."""
    gaps_mm = [gap_mm for gap_mm in (2, 5, 10, 20, 30) if gap_mm >= maker.mlc.min_gap_mm][:3]
    centres_mm = np.linspace(-60, 60, 13)
    cumulative_mu = _sweep_mu(maker, centres_mm, dose_rate_mu_per_min)
    for gap_mm, half_y_mm in zip(gaps_mm, (35.0, 20.0, 10.0), strict=True):
        openings = [_slit(centre_mm, gap_mm, half_y_mm) for centre_mm in centres_mm]
        yield maker.shaped(f"Gap {gap_mm}", openings, cumulative_mu, _centred(80, half_y_mm))


def _gaps_of_one_layer(maker: FieldMaker, dose_rate_mu_per_min: float) -> Iterator[Beam]:
    """Each of two layers sweeps a gap while the other is open. One tip passes more than two level ones."""
    if len(maker.template.layers) < 2:
        return
    centres_mm = np.linspace(-30, 30, 7)
    cumulative_mu = _sweep_mu(maker, centres_mm, dose_rate_mu_per_min)
    for index, half_y_mm in enumerate((80.0, 15.0)):
        box = _centred(40, half_y_mm)
        swept, still = (
            maker.shaped(f"Gap 5 MLC{index + 1}", openings, cumulative_mu, box)
            for openings in ([_slit(mm, 5, half_y_mm) for mm in centres_mm], [[box]] * len(centres_mm))
        )
        layers = list(still.layers)
        layers[index] = swept.layers[index]
        yield replace(swept, layers=tuple(layers))


def _staggered_gap(maker: FieldMaker, dose_rate_mu_per_min: float) -> Beam:
    """A 20 mm gap in which every other pair leads, by more in each band, as neighbours do in a treatment."""
    edges_mm = [mm for mm in maker.template.layers[0].boundaries_mm if abs(mm) < 60.5]
    pairs = [
        (low_mm, high_mm, index % 2 * _LEADS_MM[int(((low_mm + high_mm) / 2 + 60) // 30)])
        for index, (low_mm, high_mm) in enumerate(pairwise(edges_mm))
    ]
    centres_mm = np.linspace(-25, 45, 8)
    openings = [
        [Box(mm + lead_mm - 10, mm + lead_mm + 10, low_mm, high_mm) for low_mm, high_mm, lead_mm in pairs]
        for mm in centres_mm
    ]
    cumulative_mu = _sweep_mu(maker, centres_mm, dose_rate_mu_per_min)
    return maker.shaped("Staggered gap", openings, cumulative_mu, Box(-45, 70, -60, 60))


def _diagonal_band(maker: FieldMaker, tall_mm: float) -> Beam:
    """A narrow opening within wide jaws, which tells the head's scatter from the panel's."""
    half_mm = min(tall_mm, 100.0)
    steps = [Box(y_mm / 2 - 20, y_mm / 2 + 20, y_mm, y_mm + 10) for y_mm in np.arange(-half_mm, half_mm, 10)]
    return maker.static("Diagonal", steps, REFERENCE_MU, _centred(80, half_mm))


def _fence(maker: FieldMaker, tall_mm: float) -> Beam:
    gap_mm = max(maker.mlc.min_gap_mm, 3.0)
    pickets = [_slit(centre_mm, gap_mm, tall_mm) for centre_mm in (-60, -30, 0, 30, 60)]
    return maker.stepped("Fence", pickets, 30, _centred(80, tall_mm))


def _open_fields(maker: FieldMaker, panel: PlacedPanel, half_x_mm: float, half_y_mm: float) -> Iterator[Beam]:
    if half_x_mm > half_y_mm:
        yield maker.open_rectangle("Whole panel", _centred(half_x_mm, half_y_mm), REFERENCE_MU)
    largest_mm = panel.size.largest_square_mm or 2 * min(half_x_mm, half_y_mm)
    # Two squares of nearly one size could be taken for each other.
    for side_mm in (largest_mm, *(mm for mm in SQUARES_MM if mm <= 0.8 * largest_mm)):
        yield _square(maker, side_mm, f"Square {side_mm:g}")
        if side_mm == REFERENCE_MM:
            yield _square(maker, side_mm, "Repeat 1")
            yield from (_square(maker, side_mm, f"Series {mu} MU", mu) for mu in SERIES_MU)
            yield _square(maker, side_mm, "Repeat 2")


def _small_fields(maker: FieldMaker) -> Iterator[Beam]:
    """Openings 10 mm high that the leaves shape. They show how much of the source a narrow gap hides."""
    for width_mm, centre_mm in zip(SMALL_WIDTHS_MM, (-10, 10), strict=True):
        if width_mm >= maker.mlc.min_gap_mm:
            opening = _slit(centre_mm, width_mm, 5)
            yield maker.static(f"Small {width_mm}", opening, REFERENCE_MU, _centred(25, 5))


def _tongue_and_groove(maker: FieldMaker) -> Beam:
    """Two combs of 10 mm teeth that fill each other's spaces. Their shared spine avoids interdigitation."""
    spine = Box(-50, -50 + max(maker.mlc.min_gap_mm, 5.0), -60, 60)
    combs = [
        [spine, *(Box(-50, 20, y_mm, y_mm + 10) for y_mm in range(first_mm, 60, 20))]
        for first_mm in (-60, -50)
    ]
    return maker.stepped("Tongue groove", combs, 50, Box(-55, 25, -60, 60))


def _turned_l(maker: FieldMaker) -> Beam:
    """No flip or turn of the image maps this field onto itself."""
    opening = [Box(-20, 40, -20, 10), Box(-20, 10, 10, 70)]
    beam = maker.static("L at 30", opening, REFERENCE_MU, Box(-25, 45, -20, 70))
    return replace(beam, collimator_deg=np.full(2, 30.0))


def _gantry_series(maker: FieldMaker) -> Iterator[Beam]:
    """The same square at 0° is among the open fields."""
    for angle_deg in (270, 90, 180):
        beam = _square(maker, GANTRY_SQUARE_MM, f"Gantry {angle_deg}")
        yield replace(beam, gantry_deg=np.full(2, float(angle_deg)))
