"""DICOM RT Beams Treatment Records (PS3.3 C.8.8.21). They hold a beam at its control points, at most."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import numpy as np
from pydicom.dataset import Dataset
from pydicom.valuerep import DA, TM

from epidverify.core.arrays import Floats
from epidverify.core.log import BeamLog, LogFacts, Positions
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    integer,
    is_fff,
    items,
    missing,
    number,
    numbers,
    referenced_plan_uid,
    required,
    text,
)
from epidverify.formats.logs import samples
from epidverify.formats.plans.control_points import JAWS

# Metersets are often written to a tenth of an MU.
_ROUNDING_MU = 0.1
_ENDED_EARLY = ("OPERATOR", "MACHINE")


def read_record(source: SourceFile, dataset: Dataset) -> list[BeamLog]:
    """One log for each treatment beam of the session."""
    beams = items(dataset, "TreatmentSessionBeamSequence")
    if not beams:
        raise missing("TreatmentSessionBeamSequence", "what was delivered")
    if len(beams) > limits.BEAMS:
        raise Unusable(f"the record is past the limit of {limits.BEAMS:,} beams")
    if (unit := text(dataset, "PrimaryDosimeterUnit")) not in ("", "MU"):
        raise Unusable(f"the record counts in {unit}, and only MU are read")
    return [_beam_log(source, dataset, beam, index) for index, beam in enumerate(beams)]


def _beam_log(source: SourceFile, dataset: Dataset, beam: Dataset, index: int) -> BeamLog:
    points = items(beam, "ControlPointDeliverySequence")
    stated = integer(beam, "NumberOfControlPoints")
    if not points or len(points) != stated or len(points) > limits.CONTROL_POINTS:
        raise Unusable(f"a beam has {len(points)} of its {stated} control points: {EXPORT_AGAIN}")
    is_imaging = text(beam, "TreatmentDeliveryType") in ("SETUP", "OPEN_PORTFILM", "TRMT_PORTFILM")
    mu = np.concatenate([required(point, "DeliveredMeterset", "the MU") for point in points])
    mu = samples.rising(mu, _ROUNDING_MU) * (not is_imaging)
    specified = [number(point, "SpecifiedMeterset") for point in points]
    expected_mu = mu if None in specified or is_imaging else np.array(specified, float)
    total_mu = number(beam, "DeliveredPrimaryMeterset")
    # The total is this session's by the standard, and some systems count from the beam's start.
    apart_mu = min(abs(total_mu - mu[-1]), abs(total_mu - mu[-1] + mu[0])) if total_mu is not None else 0
    if apart_mu > max(2 * _ROUNDING_MU, 0.002 * mu[-1]) and not is_imaging:
        raise Unusable(f"a beam has {total_mu:g} MU, and its control points {mu[-1]:g}: {EXPORT_AGAIN}")
    specified_mu = number(beam, "SpecifiedPrimaryMeterset")
    set_to = 0.0 if is_imaging else max(specified_mu or 0, float(expected_mu[-1]))
    is_short = bool(mu[-1] < set_to - 2 * _ROUNDING_MU)
    was_ended = text(beam, "TreatmentTerminationStatus").upper() in _ENDED_EARLY and not is_imaging
    # Some records list only what was given. The setting must not be taken from that.
    has_setting = is_imaging or is_short or not (was_ended or (specified_mu is None and None in specified))
    times = [_time(point, "TreatmentControlPointDate", "TreatmentControlPointTime") for point in points]
    machines, energy_mv = items(dataset, "TreatmentMachineSequence"), number(points[0], "NominalBeamEnergy")
    facts = LogFacts(
        (source,),
        "treatment record",
        untried=True,
        index=index,
        set_to=set_to if has_setting else None,
        stopped=is_short or was_ended,
        patient_id=text(dataset, "PatientID"),
        plan_uid=referenced_plan_uid(dataset),
        beam_number=integer(beam, "ReferencedBeamNumber"),
        beam_name=text(beam, "BeamName"),
        machine_name=text(machines[0], "TreatmentMachineName") if machines else "",
        quality=BeamQuality(energy_mv, is_fff(beam)) if energy_mv else None,
        wedged=bool(integer(beam, "NumberOfWedges")),
        started_at=times[0] or _time(dataset, "TreatmentDate", "TreatmentTime"),
    )
    positions, layer_pairs = _positions(points)
    # A control point before this session's start, or past its end, has the MU of that start or end.
    margin_mu = max(2 * _ROUNDING_MU, 0.01 * set_to)
    was_reached = (expected_mu >= mu[0] - margin_mu) & (expected_mu <= mu[-1] + margin_mu)
    return BeamLog(
        facts,
        np.array([(time - times[0]).total_seconds() if time and times[0] else 0.0 for time in times]),
        mu,
        expected_mu,
        np.full(len(mu), _ROUNDING_MU),
        was_reached,
        np.zeros(len(mu), bool),
        positions,
        positions,
        layer_pairs,
    )


def _time(dataset: Dataset, date: str, time: str) -> datetime | None:
    with suppress(ValueError, TypeError):
        return datetime.combine(DA(text(dataset, date)), TM(text(dataset, time)))
    return None


def _carried(rows: Sequence[Floats | None]) -> Floats | None:
    """A value is stated at the first control point, and then only where it changes."""
    if rows[0] is None:
        return None
    filled = [rows[0]]
    for row in rows[1:]:
        filled.append(filled[-1] if row is None else row)
    return np.array(filled)


def _positions(points: Sequence[Dataset]) -> tuple[Positions, tuple[int, ...]]:
    def angle(keyword: str) -> Floats | None:
        track = _carried([numbers(point, keyword, 1) for point in points])
        return None if track is None else samples.unwrapped(track[:, 0])

    by_point = []
    for point in points:
        devices = items(point, "BeamLimitingDevicePositionSequence")
        kinds = (text(device, "RTBeamLimitingDeviceType").upper() for device in devices)
        by_point.append(
            {JAWS.get(k, k): numbers(d, "LeafJawPositions") for k, d in zip(kinds, devices, strict=True)}
        )
    tracks = {kind: _carried([each.get(kind) for each in by_point]) for kind in by_point[0]}
    layers = [t.reshape(len(t), 2, -1) for k, t in tracks.items() if k.startswith("MLC") and t is not None]
    if sum(layer.size for layer in layers) > limits.LEAF_POSITIONS:
        raise Unusable(f"a beam is past the limit of {limits.LEAF_POSITIONS:,} leaf positions")
    jaws_x_mm, jaws_y_mm = (None if (t := tracks.get(k)) is None else t.reshape(len(t), 2) for k in "XY")
    positions = Positions(
        gantry_deg=angle("GantryAngle"),
        collimator_deg=angle("BeamLimitingDeviceAngle"),
        couch_deg=angle("PatientSupportAngle"),
        jaws_x_mm=jaws_x_mm,
        jaws_y_mm=jaws_y_mm,
        leaves_mm=np.concatenate(layers, axis=2) if layers else None,
    )
    return positions, tuple(layer.shape[2] for layer in layers)
