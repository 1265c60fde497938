"""Small beams, and their logs in each format."""

from dataclasses import replace
from datetime import datetime
from io import BytesIO

import numpy as np
from pydicom import uid

from epidverify.core.plan import Beam, LeafLayer, Patient, Plan
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.logs import write
from epidverify.formats.plans.write import item, new_instance, write_plan
from epidverify.simulate.faults import Fault
from epidverify.simulate.logs import Recorder, recorded

TRAJECTORY, DYNALOG, TRF = (
    Recorder("trajectory log", 0.02, 0.01),
    Recorder("Dynalog", 0.05, 0.01),
    Recorder("TRF", 0.04, 0.01),
)
PATIENT = Patient("P1", "Test^Phantom")
NOON = datetime(2025, 3, 4, 12, 0)


def sliding(pairs=10, arc_deg=0, mu=40, travel_mm=40, number=1, gantry_deg=350):
    """A slanted window of 5 mm leaves that sweeps off the centre, so that no flip goes unseen."""
    shares = np.linspace(0, 1, 9)
    low_mm = -25 + travel_mm * shares[:, None] + np.linspace(0, 9, pairs)
    half_mm = min(2.5 * pairs, 25)
    return Beam(
        number=number,
        name=f"Field_{number}",
        machine_name="Linac",
        quality=BeamQuality(6, False),
        cumulative_mu=mu * shares,
        gantry_deg=gantry_deg + arc_deg * shares,
        collimator_deg=np.full(9, 20.0),
        jaws_x_mm=None if pairs == 80 else np.tile([-27.0, 46.0], (9, 1)),
        jaws_y_mm=np.tile([-half_mm, 0.8 * half_mm], (9, 1)),
        layers=(LeafLayer("x", 5.0 * np.arange(pairs + 1) - 2.5 * pairs, low_mm, low_mm + 20),),
        couch_deg=0.0,
    )


def plan_of(beams, patient=PATIENT, plan_uid="2.25.19"):
    return Plan(SourceFile("plan.dcm"), plan_uid, "Plan", patient, "2.25.20", tuple(beams))


def saved_plan(folder, beams, name="plan.dcm", **more):
    folder.mkdir(parents=True, exist_ok=True)
    write_plan(folder / name, plan := plan_of(beams, **more))
    return plan


def log_of(beam, *faults, recorder=TRAJECTORY, seed=0, **facts):
    log = recorded(beam, [Fault.parse(text) for text in faults], recorder, 0.003, seed)
    return replace(log, facts=replace(log.facts, **({"plan_uid": "2.25.19", "started_at": NOON} | facts)))


def saved_log(folder, beam, *faults, recorder=TRAJECTORY, version="3.0", named_for="P1", **facts):
    """Write the log under the name that a linac would give it, and return its files."""
    log = log_of(beam, *faults, recorder=recorder, **facts)
    time = f"{log.facts.started_at:%Y%m%d%H%M%S}"
    if recorder is DYNALOG:
        files = dict(
            zip((f"{bank}{time}_{named_for}.dlg" for bank in "AB"), write.dynalog_pair(log), strict=True)
        )
    elif recorder is TRF:
        files = {f"{time}.trf": write.trf_log([log])}
    else:
        files = {f"{named_for}_Plan_{beam.name}_{time}.bin": write.trajectory_log([log], version)}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def record_of(plan, from_mu=0.0, to_mu=np.inf, with_leaves=True):
    """An RT Beams Treatment Record of each beam, given between these MU, as PS3.3 C.8.8.21.2 has them."""
    dataset = new_instance(
        uid.RTBeamsTreatmentRecordStorage, "2.25.21", "RTRECORD", plan.patient, plan.study_uid
    )
    dataset.ReferencedRTPlanSequence = [item(ReferencedSOPInstanceUID=plan.uid)]
    dataset.TreatmentDate, dataset.TreatmentTime = f"{NOON:%Y%m%d}", f"{NOON:%H%M%S}"
    dataset.TreatmentSessionBeamSequence = []
    for beam in plan.beams:
        points, given_mu = [], beam.cumulative_mu.clip(from_mu, to_mu)
        for index, mu in enumerate(beam.cumulative_mu):
            (layer,) = beam.layers
            devices = {"MLCX": [*layer.bank1_mm[index], *layer.bank2_mm[index]]} if with_leaves else {}
            devices |= {} if index else {"ASYMX": beam.jaws_x_mm[0], "ASYMY": beam.jaws_y_mm[0]}
            point = item(
                SpecifiedMeterset=mu,
                DeliveredMeterset=given_mu[index],
                GantryAngle=beam.gantry_deg[index] % 360,
            )
            point.BeamLimitingDevicePositionSequence = [
                item(RTBeamLimitingDeviceType=kind, LeafJawPositions=np.round(mm, 2).tolist())
                for kind, mm in devices.items()
            ]
            points.append(point)
        points[0].NominalBeamEnergy, points[0].BeamLimitingDeviceAngle = (
            beam.quality.energy_mv,
            beam.collimator_deg[0],
        )
        dataset.TreatmentSessionBeamSequence.append(
            item(
                ReferencedBeamNumber=beam.number,
                SpecifiedPrimaryMeterset=beam.meterset_mu,
                DeliveredPrimaryMeterset=given_mu[-1] - given_mu[0],
                NumberOfControlPoints=len(points),
                ControlPointDeliverySequence=points,
            )
        )
    dataset.save_as(file := BytesIO(), enforce_file_format=True)
    return file.getvalue()
