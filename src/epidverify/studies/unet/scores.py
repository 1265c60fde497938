"""The paper's four measures for each beam, and the records that the study's jobs leave."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from pydantic import PlainSerializer

from epidverify.convert.converter import Converter
from epidverify.convert.paper_unet import part_within
from epidverify.core.criteria import Record
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.resample import area_average, interpolate
from epidverify.learn.examples import Example
from epidverify.learn.paper.references import CROP_PIXELS
from epidverify.learn.paper.samples import resampled
from epidverify.learn.scoring import GAMMA_CAP, SCORING_SPACING_MM, score
from epidverify.machine.trained import Epoch
from epidverify.studies.unet.cases import StudyImage

Figure = Annotated[float, PlainSerializer(lambda value: float(f"{value:.5g}"))]
Against = Literal["predicted", "true"]
PLAIN, MODULATED, ANALYTIC = "U-net", "U-net with TDM", "Analytic"
MEASURES = {
    "mean_gamma": "Mean γ",
    "pass_rate_percent": "Pass rate, %",
    "absolute_error_cgy": "Absolute error, cGy",
    "relative_error_percent": "Relative error, %",
}
_CENTRE_MM = 2.0


class GammaScore(Record):
    """The errors are mean absolute ones over the cropped panel; the relative one is of the maximum."""

    mean_gamma: Figure
    pass_rate_percent: Figure
    absolute_error_cgy: Figure
    relative_error_percent: Figure
    centre_error_percent: Figure | None = None


class BeamScore(Record):
    name: str
    predicted: GammaScore
    true: GammaScore | None = None


class ModelScores(Record):
    model: str
    control: list[BeamScore]
    squares: list[BeamScore]


class FoldScores(Record):
    """`test` are the fold's own beams, by which one is selected. The data-amount study has only `control`."""

    format: Literal[2] = 2
    number: int
    beams: int
    training_beams: int
    validation_beams: int
    spacing_mm: float
    test: list[BeamScore]
    control: list[BeamScore]
    squares: list[BeamScore]
    history: tuple[Epoch, ...]

    @property
    def mean_gamma(self) -> float:
        return fmean(values(self.test, "mean_gamma"))


def values(scores: Sequence[BeamScore], measure: str, against: Against = "predicted") -> list[float]:
    return [getattr(own, measure) for each in scores if (own := getattr(each, against))]


def scores_of(converter: Converter, cases: Sequence[StudyImage]) -> list[BeamScore]:
    scores = []
    for case in cases:
        example = case.example
        dose = converter.dose_of(example.image, example.acquisition)
        true = _agreement(dose, case.truth, example) if case.truth else None
        name = f"{example.square_mm:g} mm" if example.square_mm else example.name
        scores.append(BeamScore(name=name, predicted=_agreement(dose, example.target, example), true=true))
    return scores


def cropped(reference: Readings, example: Example) -> Dose:
    """On the 1 mm points within the paper's crop, so that every converter is scored on the same ones."""
    pixels = example.image.signal.grid
    box = pixels.box.grown(-CROP_PIXELS * pixels.dx_mm - SCORING_SPACING_MM)
    if (grid := part_within(Grid.covering(box, SCORING_SPACING_MM), box)) is None:
        raise ComparisonError(f"{example.name}: the crop leaves nothing of the image")
    return Dose(grid, area_average(reference.dose.gy, reference.dose.grid, grid))


def _agreement(dose: Dose, reference: Readings, example: Example) -> GammaScore:
    wanted = cropped(reference, example)
    grid = wanted.grid
    try:
        found = score(dose, Readings(wanted, grid.dx_mm))
        mean_gamma, pass_rate_percent = found.mean_gamma, found.pass_rate_percent
    except ComparisonError:  # A network that has learned nothing may give no dose.
        mean_gamma, pass_rate_percent = GAMMA_CAP, 0.0
    is_fine = dose.grid.dx_mm < grid.dx_mm
    gy = resampled(dose, grid).gy if is_fine else interpolate(dose.gy, dose.grid, grid)
    error_gy, centre_percent = float(np.abs(gy - wanted.gy).mean(dtype=np.float64)), None
    if example.square_mm:
        centre = Grid(*example.offset_mm, _CENTRE_MM, _CENTRE_MM, 1, 1)
        ratio = area_average(gy, grid, centre)[0, 0] / area_average(wanted.gy, grid, centre)[0, 0]
        centre_percent = 100 * (float(ratio) - 1)
    return GammaScore(
        mean_gamma=mean_gamma,
        pass_rate_percent=pass_rate_percent,
        absolute_error_cgy=100 * error_gy,
        relative_error_percent=100 * error_gy / float(wanted.gy.max()),
        centre_error_percent=centre_percent,
    )
