"""The planes of one beam in one fraction: what it gave, and what it is held against."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from epidverify.compare.gamma_points import covered_by, sampled_gy
from epidverify.convert.bad_pixels import repair_pixels
from epidverify.core.arrays import Floats, Mask
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage, StoredImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average
from epidverify.diagnose.changes import SPACING_MM
from epidverify.machine.machine import Machine
from epidverify.match import combine
from epidverify.match.content import thumbnail_of
from epidverify.match.fractions import transit_likeness
from epidverify.match.ledger import time_of
from epidverify.patient.portal_dose import BLUR_MM, PIXEL_MM, portal_dose
from epidverify.patient.transit import change_per_mm
from epidverify.predict.choice import panel_view_for
from epidverify.predict.dose import MARGIN_MM, field_grid
from epidverify.predict.fluence import predict_fluence
from epidverify.verify.measure import image_file
from epidverify.verify.result import JudgedImage
from epidverify.verify.transit.result import BaselineUsed, PredictionUsed

# Two encodings of one image differ by less than this share of the maximum, and two deliveries by more.
_COPY_SHARE = 1e-3
_USUAL_DISTANCE_MM = 1500.0
# Half of gamma's usual threshold.
_LIT_SHARE = 0.05


class BareField:
    """The portal dose of a beam with nobody in it, on the grid where its fractions are compared."""

    def __init__(self, beam: Beam, quality: BeamQuality, machine: Machine) -> None:
        self.beam, self.quality, self._machine = beam, quality, machine
        self._model = panel_view_for(machine, quality, beam)
        self.dose = self._cropped(field_grid(beam, PIXEL_MM))
        self.coarse_grid = Grid.covering(self.dose.grid.box.grown(-SPACING_MM), SPACING_MM)
        # The share of the dose in the patient that 1 mm of water takes, from the tissue-phantom ratio.
        self.dose_per_mm = -math.log(self._model.water.tpr_20_10) / 100

    def _cropped(self, grid: Grid) -> Dose:
        """An MLC without jaws along its travel has a field that is far smaller than its grid."""
        gy = self._gy_of(self.beam, grid)
        lit, margin = gy >= _LIT_SHARE * gy.max(), round(MARGIN_MM / PIXEL_MM)
        rows, columns = (
            slice(max(found[0] - margin, 0), found[-1] + margin + 1)
            for found in (np.flatnonzero(lit.any(axis=axis)) for axis in (1, 0))
        )
        kept, moved = gy[rows, columns].copy(), grid.shifted(columns.start * PIXEL_MM, rows.start * PIXEL_MM)
        return Dose(replace(moved, nx=kept.shape[1], ny=kept.shape[0]), kept)

    def _gy_of(self, beam: Beam, grid: Grid) -> Floats:
        mu = predict_fluence(beam, self._model, grid).mu
        return area_average(mu, grid, grid, BLUR_MM) * self._model.gy_per_fluence_mu

    @cached_property
    def per_mm(self) -> float:
        """The share of the dose behind a typical patient that 1 mm of water takes."""
        return -change_per_mm(self._machine, self.quality, _USUAL_DISTANCE_MM)

    def coarse(self, gy: Floats) -> Floats:
        return area_average(gy, self.dose.grid, self.coarse_grid)

    def coarse_of(self, beam: Beam) -> Floats:
        """The bare panel's dose from this beam as it was changed."""
        return self.coarse(self._gy_of(beam, self.dose.grid))

    @cached_property
    def wider_gy(self) -> Floats:
        layers = (replace(m, bank1_mm=m.bank1_mm - 0.5, bank2_mm=m.bank2_mm + 0.5) for m in self.beam.layers)
        return self.coarse_of(replace(self.beam, layers=tuple(layers)))


@dataclass(frozen=True, eq=False)
class BeamTotal:
    """The sum of a beam's images in one fraction, which is what the patient received.

    `dose` covers the whole panel, and `on_field` is the same on the bare field's grid. `likeness` is 1 where
    it is the bare field behind some body. `copies` are the images that were left out as another's copy.
    """

    images: tuple[StoredImage, ...]
    records: tuple[JudgedImage, ...]
    copies: tuple[StoredImage, ...]
    dose: Dose
    on_field: Dose
    transmission: float
    likeness: float


@dataclass(frozen=True, eq=False)
class Expected:
    """A baseline or a prediction, on the bare field's grid. `whole` covers the panel.

    The maps and `is_in_doubt` are those of `TransitImages`.
    """

    dose: Dose
    whole: Dose
    distance_mm: float
    likeness: float
    baseline: BaselineUsed | None = None
    prediction: PredictionUsed | None = None
    per_mm: Floats | None = None
    shifted: Callable[[Floats], Floats] | None = None
    is_in_doubt: bool = False


def known_in(dose: Dose) -> Mask:
    return np.ones(dose.grid.shape, bool) if dose.masked is None else ~dose.masked


def on_grid(dose: Dose, grid: Grid) -> Dose:
    known = covered_by(dose, grid)
    return Dose(grid, sampled_gy(dose, grid) * known, None if known.all() else ~known)


def high_dose(bare: Dose) -> Mask:
    return np.asarray(bare.gy > bare.gy.max() / 2)


def likeness_of(dose: Dose, bare: BareField) -> float:
    return transit_likeness(thumbnail_of(bare.dose), thumbnail_of(dose))


def total_of(images: Sequence[StoredImage], bare: BareField, machine: Machine) -> BeamTotal:
    """May raise an EpidVerifyError."""
    doses: dict[StoredImage, Dose] = {}
    records = []
    for image in images:
        loaded = image.load()
        own = portal_dose(loaded, machine, bare.quality, bare.beam)
        of_that_time = (dose for other, dose in doses.items() if time_of(other) == time_of(image))
        if not any(_is_copy(own, other) for other in of_that_time):
            doses[image] = own
            records.append(_record(loaded, bare, machine))
    dose = combine(list(doses.values()), "add")
    on_field = on_grid(dose, bare.dose.grid)
    if not (high := high_dose(bare.dose) & known_in(on_field)).any():
        raise ComparisonError(f"{images[-1].acquisition.source.name}: the panel was not under the field")
    return BeamTotal(
        tuple(doses),
        tuple(records),
        tuple(image for image in images if image not in doses),
        dose,
        on_field,
        float(on_field.gy[high].sum() / bare.dose.gy[high].sum()),
        likeness_of(on_field, bare),
    )


def _is_copy(one: Dose, other: Dose) -> bool:
    return one.grid == other.grid and bool(np.abs(one.gy - other.gy).max() <= _COPY_SHARE * one.gy.max())


def _record(image: PortalImage, bare: BareField, machine: Machine) -> JudgedImage:
    header, calibration = image.acquisition, machine.qualities[str(bare.quality)].calibration
    assert calibration
    repair = repair_pixels(image.signal)
    return JudgedImage(
        **dict(image_file(header)),
        machine_name=header.machine_name,
        simulated=header.simulated,
        distance_mm=header.sid_mm,
        panel_offset_mm=calibration.offset.during(bare.beam, header),
        repaired_pixels=repair.repaired_pixels,
        masked_pixels=0 if repair.signal.masked is None else int(repair.signal.masked.sum()),
    )
