"""What a physicist would measure on a virtual linac: tank scans, output factors and a chamber array."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import apply_separably, interpolate, rebinning
from epidverify.formats.text_doses.mcc_writer import TankProfile
from epidverify.simulate.detector import on_axis
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.parts import SAD_MM

DEPTH_MM = 50
REFERENCE_MM, REFERENCE_MU = 100.0, 100.0
_OUTPUT_FIELDS_MM = (5.0, 10.0, 20.0, 30.0, 40.0, 50.0, 70.0, 100.0, 150.0, 200.0, 300.0, 400.0)
_SCANNED_FIELDS_MM = (30.0, 50.0, 100.0, 200.0, 300.0, 400.0)
_OUTPUT_SD, _SCAN_SD, _CHAMBER_SD = 0.001, 0.001, 0.003
_DIODE_SIGMA_MM = 0.3
# The dosimetric leaf gap is measured with these gaps, each swept over 120 mm inside the 100 mm field.
_SWEPT_GAPS_MM, _SWEEP_MM = (2.0, 10.0, 20.0), 120.0
_FARMER_MM = 20.0
ARRAY = Grid(-130.0, -130.0, 10.0, 10.0, 27, 27)
_CHAMBER_MM = 5.0


@dataclass(frozen=True, eq=False)
class TankData:
    """Square fields, DEPTH_MM deep at the isocentre. `reference_gy` is for REFERENCE_MU at REFERENCE_MM."""

    quality: BeamQuality
    reference_gy: float
    output_factors: dict[float, float]
    profiles: tuple[TankProfile, ...]
    leaf_transmission_percent: float
    dosimetric_leaf_gap_mm: float


def _scans(
    linac: VirtualLinac, quality: BeamQuality, field_mm: float, dose: Dose, random: np.random.Generator
) -> Iterator[TankProfile]:
    half_mm = min(field_mm / 2 + 50, 250)
    position_mm = np.arange(-half_mm, half_mm + 0.5)
    diode = rebinning(dose.grid.x_edges_mm, np.array([-0.5, 0.5]), _DIODE_SIGMA_MM)
    along = rebinning(dose.grid.x_edges_mm, np.append(position_mm, half_mm + 1) - 0.5, _DIODE_SIGMA_MM)
    for axis, gy in (("x", dose.gy), ("y", dose.gy.T)):
        read_gy = apply_separably(diode, gy, along)[0] * random.normal(1, _SCAN_SD, len(position_mm))
        set_up = (field_mm, SAD_MM - DEPTH_MM, DEPTH_MM)
        yield TankProfile(
            linac.machine_name, quality, *set_up, "x" if axis == "x" else "y", position_mm, read_gy
        )


def measure_beam_data(linac: VirtualLinac, quality: BeamQuality) -> TankData:
    """With a small diode, and 0.1 % of noise on each reading."""
    random = np.random.default_rng([linac.seed, 5])
    gy, profiles = {}, list[TankProfile]()
    fields_mm: tuple[float, ...] = _OUTPUT_FIELDS_MM
    if linac.collimator.y_jaw_distance_mm is None:
        widest_mm = float(np.ptp(linac.collimator.boundaries_mm))
        fields_mm = (*(mm for mm in fields_mm if mm % 10 == 0 and mm < widest_mm), widest_mm)
    for field_mm in fields_mm:
        dose = linac.dose(linac.open_field(field_mm, mu=REFERENCE_MU, quality=quality), DEPTH_MM)
        gy[field_mm] = on_axis(dose.gy) * random.normal(1, _OUTPUT_SD)
        if field_mm in (*_SCANNED_FIELDS_MM, fields_mm[-1]):
            profiles += _scans(linac, quality, field_mm, dose, random)
    factors = {field_mm: value / gy[REFERENCE_MM] for field_mm, value in gy.items()}
    leaves = _measure_leaves(linac, quality, random)
    return TankData(quality, gy[REFERENCE_MM], factors, tuple(profiles), *leaves)


def _measure_leaves(linac: VirtualLinac, quality: BeamQuality, random: np.random.Generator) -> Floats:
    """The transmission in % and the dosimetric leaf gap in mm, as a Farmer chamber on the axis gives them.

    The first layer moves. The 100 mm field is set by the jaws, by a second layer, or else by the leaves.
    """
    square = linac.open_field(REFERENCE_MM, mu=REFERENCE_MU, quality=quality)
    first, *others = square.layers
    is_open = first.bank2_mm > first.bank1_mm

    def reading(low_mm: tuple[float, float], high_mm: tuple[float, float]) -> float:
        bank1_mm, bank2_mm = (
            np.where(is_open, np.array(mm)[:, None], first.bank1_mm) for mm in (low_mm, high_mm)
        )
        return chamber(
            replace(square, layers=(replace(first, bank1_mm=bank1_mm, bank2_mm=bank2_mm), *others))
        )

    def chamber(beam: Beam) -> float:
        dose = linac.dose(beam, DEPTH_MM)
        within = np.ix_(np.abs(dose.grid.y_mm) < _FARMER_MM / 2, np.abs(dose.grid.x_mm) < 2)
        return float(dose.gy[within].mean() * random.normal(1, _OUTPUT_SD))

    parked_mm = (_SWEEP_MM, _SWEEP_MM)
    closed_gy, gaps_mm = reading(parked_mm, parked_mm), np.array(_SWEPT_GAPS_MM)
    ends_mm = np.array([-_SWEEP_MM, _SWEEP_MM]) / 2
    swept_gy = np.array([reading(tuple(ends_mm - mm / 2), tuple(ends_mm + mm / 2)) for mm in gaps_mm])
    slope, intercept = np.polyfit(gaps_mm, swept_gy - closed_gy * (1 - gaps_mm / _SWEEP_MM), 1)
    return np.array([100 * closed_gy / chamber(square), intercept / slope])


def leaves_table(measured: Iterable[TankData]) -> str:
    """The chamber's measurements of the leaves, as the CSV file that `commission` reads."""
    rows = ["quality,leaf_transmission_percent,dosimetric_leaf_gap_mm,depth_mm,ssd_mm"]
    for data in measured:
        values = f"{data.leaf_transmission_percent:.4f},{data.dosimetric_leaf_gap_mm:.4f}"
        rows.append(f"{data.quality},{values},{DEPTH_MM},{SAD_MM - DEPTH_MM:g}")
    return "\n".join(rows) + "\n"


def measure_with_array(linac: VirtualLinac, dose: Dose, seed: int = 0) -> Dose:
    """27×27 chambers of 5 mm, 10 mm apart, each with its own calibration error. The seed sets the noise."""
    edges_mm = np.add.outer(ARRAY.x_mm, [-_CHAMBER_MM / 2, _CHAMBER_MM / 2]).ravel()
    # Every other bin is the wall between two chambers.
    along_y, along_x = (rebinning(e, edges_mm)[::2] for e in (dose.grid.y_edges_mm, dose.grid.x_edges_mm))
    calibration = np.random.default_rng([linac.seed, 6]).normal(1, _CHAMBER_SD, ARRAY.shape)
    noise = np.random.default_rng([linac.seed, 7, seed]).normal(1, _OUTPUT_SD, ARRAY.shape)
    return Dose(ARRAY, apply_separably(along_y, dose.gy, along_x) * calibration * noise)


def on_millimetre_grid(dose: Dose) -> Dose:
    grid = Grid.centred(255, 1.0)
    return Dose(grid, interpolate(dose.gy, dose.grid, grid))
