"""Reading RT Plans. Every beam of the file comes back, as a Beam or as an ExcludedBeam with its cause."""

from dataclasses import dataclass
from datetime import date, time
from pathlib import Path

from pydicom.dataset import Dataset
from pydicom.valuerep import DA, TM

from epidverify.core.plan import Beam, ExcludedBeam, Plan
from epidverify.core.quality import BeamQuality
from epidverify.formats import limits
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    integer,
    is_fff,
    items,
    missing,
    named,
    number,
    open_dataset,
    patient_of,
    reading,
    text,
    within,
)
from epidverify.formats.files import InputFile
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.formats.plans import control_points as tracks
from epidverify.formats.plans import patient_setup
from epidverify.formats.plans.enhanced_devices import enhanced_pairs, restate_as_classic
from epidverify.formats.plans.planning import planning_of
from epidverify.formats.plans.treatment_head import with_maker, without_absent_jaws

_IMAGING_TYPES = {"SETUP", "IMAGE_BEAM", "OPEN_PORTFILM", "TRMT_PORTFILM"}
# A setup beam's image takes no more than this.
IMAGING_MU = 50.0
_ACCESSORIES = {
    "a block": ("NumberOfBlocks", "BlockSequence"),
    "a compensator": ("NumberOfCompensators", "CompensatorSequence"),
    "an applicator or cone": (None, "ApplicatorSequence"),
}


@dataclass(frozen=True)
class _Prescription:
    """A fraction group's entry for a beam."""

    group: int
    fractions: int | None
    reference: Dataset


def read_plan(path: Path, options: ReadOptions = NO_OPTIONS) -> Plan:
    return plan_from(InputFile(path), options)


def plan_from(file: InputFile, options: ReadOptions) -> Plan:
    with reading(file.name):
        dataset, source = open_dataset(file, "plan")
        uid = text(dataset, "SOPInstanceUID")
        if not uid:
            raise missing("SOPInstanceUID", "the plan's identity")
        beams = _all_beams(dataset, options)
        return Plan(
            source=source,
            uid=uid,
            label=text(dataset, "RTPlanLabel"),
            patient=patient_of(dataset),
            study_uid=text(dataset, "StudyInstanceUID"),
            beams=tuple(beam for beam in beams if isinstance(beam, Beam)),
            excluded=tuple(beam for beam in beams if isinstance(beam, ExcludedBeam)),
            changed_on=_changed_on(dataset),
            changed_time=_changed_time(dataset),
            planning=planning_of(dataset),
        )


def _changed_on(dataset: Dataset) -> date | None:
    """InstanceCreationDate is no stand-in: it is the day of the export, which may follow the delivery."""
    try:
        day = DA(text(dataset, "RTPlanDate"))
    except ValueError:
        return None
    return date(day.year, day.month, day.day) if day else None


def _changed_time(dataset: Dataset) -> time | None:
    try:
        moment = TM(text(dataset, "RTPlanTime"))
    except ValueError:
        return None
    return time(moment.hour, moment.minute, moment.second) if moment else None


def _all_beams(dataset: Dataset, options: ReadOptions) -> list[Beam | ExcludedBeam]:
    described = items(dataset, "BeamSequence") + items(dataset, "IonBeamSequence")
    _check_size(described)
    prescriptions = _prescriptions(dataset, len(described))
    beams: dict[int, Beam | ExcludedBeam] = {}
    for item in described:
        beam_number = integer(item, "BeamNumber")
        if beam_number is None:
            raise missing("BeamNumber", "a beam's MU")
        if beam_number in beams:
            raise Unusable(f"two beams have the number {beam_number}: renumber them and {EXPORT_AGAIN}")
        try:
            beams[beam_number] = _beam(
                dataset, item, beam_number, prescriptions.get(beam_number, []), options
            )
        except (Unusable, ValueError) as error:
            beams[beam_number] = ExcludedBeam(beam_number, text(item, "BeamName"), str(error), skipped=False)
    sources = [
        ExcludedBeam(
            integer(setup, "ApplicationSetupNumber") or 0,
            text(setup, "ApplicationSetupName"),
            "brachytherapy is not supported",
            skipped=False,
        )
        for setup in items(dataset, "ApplicationSetupSequence")
    ]
    if not beams and not sources:
        raise Unusable(f"the plan holds no beams, and may be cut short: {EXPORT_AGAIN}")
    reason = f"a fraction group lists it, but the plan does not describe it: {EXPORT_AGAIN}"
    lost = [ExcludedBeam(listed, "", reason, False) for listed in prescriptions if listed not in beams]
    return [*beams.values(), *lost, *sources]


def _check_size(beams: list[Dataset]) -> None:
    if len(beams) > limits.BEAMS:
        raise Unusable(f"{len(beams):,} beams are past the limit of {limits.BEAMS:,}")
    # Leaves that are carried forward take memory, though no room in the file.
    positions = 0
    for beam in beams:
        devices = items(beam, "BeamLimitingDeviceSequence")
        pairs = sum(abs(integer(device, "NumberOfLeafJawPairs") or 0) for device in devices)
        pairs += enhanced_pairs(beam)
        positions += 2 * pairs * min(abs(integer(beam, "NumberOfControlPoints") or 0), limits.CONTROL_POINTS)
    if positions > limits.LEAF_POSITIONS:
        raise Unusable(f"{positions:,} leaf positions are past the limit of {limits.LEAF_POSITIONS:,}")


def _prescriptions(dataset: Dataset, beams_described: int) -> dict[int, list[_Prescription]]:
    found: dict[int, list[_Prescription]] = {}
    for position, group in enumerate(items(dataset, "FractionGroupSequence"), 1):
        references = items(group, "ReferencedBeamSequence")
        stated = integer(group, "NumberOfBeams") or 0
        if stated > max(len(references), beams_described):
            raise Unusable(f"the plan holds {beams_described} of its {stated} beams: {EXPORT_AGAIN}")
        group_number = integer(group, "FractionGroupNumber")
        fractions = integer(group, "NumberOfFractionsPlanned") or None
        for reference in references:
            if (beam_number := integer(reference, "ReferencedBeamNumber")) is not None:
                entry = _Prescription(
                    position if group_number is None else group_number, fractions, reference
                )
                found.setdefault(beam_number, []).append(entry)
    return found


def _beam(
    plan: Dataset, item: Dataset, beam_number: int, prescriptions: list[_Prescription], options: ReadOptions
) -> Beam | ExcludedBeam:
    name = text(item, "BeamName")
    metersets = [number(entry.reference, "BeamMeterset") or 0.0 for entry in prescriptions]
    mu = max(metersets, default=0.0)
    purpose = text(item, "TreatmentDeliveryType").upper()
    # No image takes as many MU as a treatment, so such a beam is judged whatever it is called.
    if purpose in _IMAGING_TYPES and mu <= IMAGING_MU:
        return ExcludedBeam(beam_number, name, f"a setup or imaging beam ({purpose})", skipped=True)
    if beam_number in options.setup_beams and not any(metersets):
        return ExcludedBeam(beam_number, name, "it has no MU, and was marked as a setup beam", skipped=True)
    _check_radiation(item)
    points = tracks.control_points(item)
    _check_accessories(item, points)
    restate_as_classic(item, points)
    devices = tracks.declared_devices(item)
    if mu <= 0:
        raise Unusable(
            f"it has no MU in {named('BeamMeterset')}: export the calculated plan or, "
            f"if the beam treats nobody, mark it as a setup beam with --setup-beam {beam_number}"
        )
    if mu > limits.BEAM_MU:
        raise Unusable(f"it has {mu:g} MU, past the limit of {limits.BEAM_MU:,}: {EXPORT_AGAIN}")
    if mu - min(metersets) > 1e-4 * mu:
        raise Unusable("its fraction groups give it different MU: export one fraction group at a time")
    shares = tracks.delivered_shares(item, points)
    jaws, layers = tracks.apertures(devices, points, shares)
    stated_sad = number(item, "SourceAxisDistance") is not None
    beam = Beam(
        number=beam_number,
        name=name,
        machine_name=text(item, "TreatmentMachineName"),
        quality=_quality(item, points, options),
        cumulative_mu=mu * shares,
        gantry_deg=tracks.gantry_angles(item, points, shares),
        collimator_deg=tracks.collimator_angles(points, shares),
        jaws_x_mm=jaws.get("X"),
        jaws_y_mm=jaws.get("Y"),
        layers=tuple(with_maker(layer, item, plan) for layer in layers),
        sad_mm=float(within(item, "SourceAxisDistance", "the SAD", 500, 2000)[0]) if stated_sad else 1000.0,
        fraction_group=prescriptions[0].group,
        fractions=prescriptions[0].fractions if len(prescriptions) == 1 else None,
        isocentre_mm=patient_setup.isocentre_mm(points),
        couch_deg=patient_setup.couch_deg(points),
        patient_position=patient_setup.patient_position(plan, item),
    )
    if text(item, "BeamType") == "DYNAMIC" and _lost_its_motion(beam, points):
        raise Unusable(f"it is typed DYNAMIC, but its last control point lacks what moves: {EXPORT_AGAIN}")
    return without_absent_jaws(beam)


def _lost_its_motion(beam: Beam, points: list[Dataset]) -> bool:
    """A sweep of two control points looks like a static field once the second loses its positions."""
    if len(points) > 2:
        return False
    first, last = (items(point, "BeamLimitingDevicePositionSequence") for point in points)
    banks = [bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm)]
    parts = [beam.gantry_deg, beam.collimator_deg, beam.jaws_x_mm, beam.jaws_y_mm, *banks]
    return len(last) < len(first) and not any(
        part is not None and (part[0] != part[1]).any() for part in parts
    )


def _check_radiation(item: Dataset) -> None:
    radiation = text(item, "RadiationType").upper()
    if not radiation:
        raise missing("RadiationType", "the kind of beam")
    if radiation != "PHOTON":
        raise Unusable(f"{radiation.lower()} beams are not supported, only photons")
    unit = text(item, "PrimaryDosimeterUnit").upper()
    if unit not in ("MU", ""):
        raise Unusable(f"its meterset is in {unit}, not MU: helical and cobalt units are not supported")


def _check_accessories(item: Dataset, points: list[Dataset]) -> None:
    """Bolus lies on the patient, who is not there, so it does not count."""
    wedges = max(integer(item, "NumberOfWedges") or 0, len(items(item, "WedgeSequence")))
    places = [[text(w, "WedgePosition") for w in items(point, "WedgePositionSequence")] for point in points]
    if wedges or any(places):
        kinds = [text(wedge, "WedgeType") for wedge in items(item, "WedgeSequence")]
        never_in = len(places[0]) == wedges and all(place == "OUT" for row in places for place in row)
        if not (never_in and kinds == ["MOTORIZED"]):
            raise Unusable("it has a wedge, which is not supported")
    for accessory, (count, sequence) in _ACCESSORIES.items():
        if items(item, sequence) or (count and integer(item, count)):
            raise Unusable(f"it has {accessory}, which is not supported")


def _quality(item: Dataset, points: list[Dataset], options: ReadOptions) -> BeamQuality:
    energies = {number(point, "NominalBeamEnergy") for point in points} - {None}
    if len(energies) > 1:
        raise Unusable("its energy changes during the beam, which is not supported")
    energy_mv, fff = next(iter(energies), None), is_fff(item)
    if energy_mv is not None and not 1 <= energy_mv <= 50:
        raise Unusable(f"{named('NominalBeamEnergy')} is {energy_mv:g}, not a linac's energy in MV")
    quality = options.settled(None if energy_mv is None else BeamQuality(energy_mv, fff))
    if quality is None:
        raise Unusable(f"{named('NominalBeamEnergy')} is missing: state the beam quality")
    return quality if fff is None else BeamQuality(quality.energy_mv, fff)
