"""A planning system's doses of open fields in a water phantom, as profiles, depth doses and outputs.

The beam must enter a supine phantom from above, so that depth runs along the patient's y.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.formats.beam_data.measurements import (
    BeamData,
    BrokenError,
    DepthDose,
    LeftOutError,
    Measurement,
    OpenField,
    Outputs,
    Profile,
)
from epidverify.formats.dicom import Unusable, open_dataset, reading, text
from epidverify.formats.discovery import Inventory
from epidverify.formats.doses.phantom import AGREEMENT_MM, Placing, is_turned, placing_of
from epidverify.formats.doses.read import Cut, StoredDose, dose_of_one_delivery
from epidverify.formats.files import InputFile

_VOLUME_DEPTHS_MM = (50.0, 100.0)


@dataclass(frozen=True)
class DoseSetup:
    """The user's word on the phantom, for plans that state no SSD. `depth_mm` is that of a single plane."""

    ssd_mm: float | None = None
    depth_mm: float | None = None


def read_open_doses(inventory: Inventory, files: Mapping[str, InputFile], setup: DoseSetup) -> BeamData:
    """`files` opens the plans again, by name, for their isocentres."""
    curves: list[Measurement] = []
    notes: list[str] = []
    for stored in filter(_is_from_elsewhere, inventory.doses):
        name = stored.facts.source.name
        try:
            plan, beam = _beam_of(stored, inventory)
            curves += _measurements(stored, plan, beam, files[plan.source.name], setup, notes)
        except LeftOutError as reason:
            notes.append(f"{name}: left out: {reason}")
        except BrokenError as error:
            raise InputError(f"{name}: {error}") from None
    series = defaultdict(list)
    for single in BeamData(tuple(curves)).every(Outputs):
        series[single.quality, round(single.depth_mm), round(single.ssd_mm)].append(single)
    scans = [curve for curve in curves if not isinstance(curve, Outputs)]
    return BeamData((*scans, *map(_joined, series.values())), tuple(notes))


def _is_from_elsewhere(stored: StoredDose) -> bool:
    """A dose that epidverify predicted, converted or simulated is no beam data."""
    with reading(stored.file.name):
        return text(open_dataset(stored.file, "dose")[0], "Manufacturer") != "epidverify"


def _joined(singles: list[Outputs]) -> Outputs:
    singles = sorted(singles, key=lambda single: abs(np.log(single.fields[0].side_mm / 100)))
    doses = np.array([single.gy_per_mu for single in singles])
    return replace(singles[0], fields=tuple(single.fields[0] for single in singles), factors=doses / doses[0])


def _beam_of(stored: StoredDose, inventory: Inventory) -> tuple[Plan, Beam]:
    facts = stored.facts
    plan = next((plan for plan in inventory.plans if plan.uid == facts.plan_uid), None)
    if plan is None:
        raise LeftOutError("its plan is not among the files")
    beams = [beam for beam in plan.beams if not facts.beam_numbers or beam.number in facts.beam_numbers]
    if len(beams) != 1:
        raise LeftOutError("it is not the dose of one photon beam: export a dose for each beam")
    return plan, beams[0]


def open_field_of(beam: Beam) -> OpenField:
    """The centred rectangle that a static beam leaves open."""
    tracks = [jaws for jaws in (beam.jaws_x_mm, beam.jaws_y_mm) if jaws is not None]
    tracks += [bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm)]
    if any(np.ptp(track, axis=0).max() > 0.01 for track in tracks):
        raise LeftOutError("its beam is not static")
    centres_mm = np.arange(-219.75, 220, 0.5)
    x_mm, y_mm = np.meshgrid(centres_mm, centres_mm)
    lit = np.ones(x_mm.shape, bool)
    for jaws, mm in ((beam.jaws_x_mm, x_mm), (beam.jaws_y_mm, y_mm)):
        if jaws is not None:
            lit &= (mm > jaws[0, 0]) & (mm < jaws[0, 1])
    for layer in beam.layers:
        along_mm, across_mm = (x_mm, y_mm) if layer.axis == "x" else (y_mm, x_mm)
        pair = np.searchsorted(layer.boundaries_mm, across_mm) - 1
        own = pair.clip(0, layer.pairs - 1)
        lit &= (pair == own) & (along_mm > layer.bank1_mm[0, own]) & (along_mm < layer.bank2_mm[0, own])
    middle = len(centres_mm) // 2
    width, height = int(lit[middle].sum()), int(lit[:, middle].sum())
    rectangle = (np.abs(x_mm) < width / 4) & (np.abs(y_mm) < height / 4)
    # Leaves cut the corners of an Agility's largest field.
    if min(width, height) < 6 or (lit ^ rectangle).sum() > 0.05 * rectangle.sum():
        raise LeftOutError("its field is not a centred rectangle")
    return OpenField(width / 2, height / 2, beam)


def _placing(file: InputFile, beam: Beam) -> Placing:
    try:
        placing = placing_of(file, beam)
    except Unusable as reason:
        raise LeftOutError(str(reason)) from None
    if is_turned(beam.collimator_deg) or placing.signs[1] < 0:
        raise LeftOutError("plan it on a supine phantom, with the collimator at 0°")
    return placing


def _measurements(
    stored: StoredDose, plan: Plan, beam: Beam, plan_file: InputFile, setup: DoseSetup, notes: list[str]
) -> list[Measurement]:
    field, source = open_field_of(beam), stored.facts.source
    placing = _placing(plan_file, beam)
    isocentre_mm, ssd_mm = placing.isocentre_mm, placing.ssd_mm
    plane = stored.load() if stored.facts.frames == 1 else None
    if plane and plane.cut.axis != "y":
        raise LeftOutError("it is a plane along the beam: export the coronal plane, or the volume")
    plane_distance_mm = beam.sad_mm + plane.cut.position_mm - isocentre_mm[1] if plane else None
    if ssd_mm is None:
        ssd_mm = _stated_ssd_mm(setup, plane_distance_mm)
        notes.append(f"{source.name}: its plan states no SSD; taken as {ssd_mm:g} mm on the user's word")
    surface_mm = isocentre_mm[1] - beam.sad_mm + ssd_mm
    if (
        plane_distance_mm
        and setup.depth_mm
        and abs(plane_distance_mm - ssd_mm - setup.depth_mm) > AGREEMENT_MM
    ):
        raise BrokenError(
            f"at an SSD of {ssd_mm:g} mm it lies {plane_distance_mm - ssd_mm:.0f} mm deep, "
            f"not {setup.depth_mm:g} mm: check --ssd and --depth"
        )
    found: list[Measurement] = []
    along_axis = None if plane else _depth_dose(stored, isocentre_mm, surface_mm)
    for cut in [plane.cut] if plane else [Cut("y", surface_mm + mm) for mm in _VOLUME_DEPTHS_MM]:
        dose = dose_of_one_delivery(plane or stored.load(cut), plan, beam)
        depth_mm, dose = round(cut.position_mm - surface_mm, 1), dose.shifted(*-isocentre_mm[[0, 2]])
        common = (source, beam.quality, ssd_mm)
        along_x, along_y = _row(dose, 0), _column(dose, 0)
        found.append(Profile(*common, field, depth_mm, "x", *along_x))
        found.append(Profile(*common, field, depth_mm, "y", *along_y))
        if len(found) == 2:
            gy_per_mu = float(np.interp(0, *along_x)) / beam.meterset_mu
            found.append(Outputs(*common, depth_mm, (field,), np.ones(1), gy_per_mu, calculated=True))
    if along_axis and along_axis[0].max(initial=0) >= 100:
        found.append(DepthDose(source, beam.quality, ssd_mm, field, *along_axis))
    return found


def _stated_ssd_mm(setup: DoseSetup, plane_distance_mm: float | None) -> float:
    if setup.ssd_mm is not None:
        return setup.ssd_mm
    if setup.depth_mm is not None and plane_distance_mm is not None:
        return plane_distance_mm - setup.depth_mm
    raise BrokenError("its plan does not state the distance from the source to the phantom: give --ssd")


def _depth_dose(stored: StoredDose, isocentre_mm: Floats, surface_mm: float) -> tuple[Floats, Floats]:
    axial = stored.load(Cut("z", isocentre_mm[2])).dose.shifted(-isocentre_mm[0], -surface_mm)
    depths_mm, values = _column(axial, 0)
    # A wrong SSD would put the whole model's scale off.
    if not 5 <= (peak_mm := depths_mm[values.argmax()]) <= 45:
        raise BrokenError(f"at this SSD the dose would peak {peak_mm:.0f} mm deep: check the SSD")
    # The last 30 mm of a phantom lack backscatter.
    kept = depths_mm < depths_mm[-1] - 30
    return depths_mm[kept], values[kept]


def _row(dose: Dose, y_mm: float) -> tuple[Floats, Floats]:
    return _line(dose, dose.grid.x_mm, dose.grid.x_mm, np.full(dose.grid.nx, y_mm))


def _column(dose: Dose, x_mm: float) -> tuple[Floats, Floats]:
    return _line(dose, dose.grid.y_mm, np.full(dose.grid.ny, x_mm), dose.grid.y_mm)


def _line(dose: Dose, position_mm: Floats, x_mm: Floats, y_mm: Floats) -> tuple[Floats, Floats]:
    """Without what lies outside the phantom, where the dose is 0, or at its rim."""
    grid = dose.grid
    pixels = [((y_mm - grid.y0_mm) / grid.dy_mm).round(6), ((x_mm - grid.x0_mm) / grid.dx_mm).round(6)]
    values = ndimage.map_coordinates(dose.gy.astype(float), pixels, order=1)
    inside = ndimage.binary_erosion(values > 0)
    if inside.sum() < 8:
        raise BrokenError("it holds no dose on the beam axis: export it with its own plan")
    return position_mm[inside], values[inside]
