"""Train `unet` on the public TrueBeam's 6x commissioning images, and compare it with the analytic converter.

python benchmarks/real_unet.py DATA/truebeam/6x MACHINE

MACHINE is commissioned and trained first, unless it already is.
"""

import sys
import tempfile
from pathlib import Path

import pydicom
from measuring import measure

from epidverify.api.verify import VerifyOptions, verify
from epidverify.studies.tables import markdown_table

WIDER_MM = 2.0


def beams_of(folder, machine, converter, **gamma):
    (result,) = verify([folder], machine, options=VerifyOptions(gamma=gamma, converter=converter))
    return result.beams


def rows_of(folder, machine):
    tight = (beams_of(folder, machine, name, dose_percent=2) for name in ("unet", "analytic"))
    for beam, *both in zip(beams_of(folder, machine, "unet"), *tight, strict=True):
        figures = [f"{each.mean_gamma:.3f}" for each in both] + [
            f"{each.pass_rate_percent:.1f}" for each in both
        ]
        yield folder.name, beam.name, f"{beam.verdict} with {beam.converter}", *figures


def verdicts_with_wider_plan(folder, machine):
    """Of the beams whose leaves move: an open beam is shaped by its jaws."""
    plan = pydicom.dcmread(next(folder.glob("RP*")))
    moving = [beam for beam in plan.BeamSequence if len(beam.ControlPointSequence) > 2]
    for point in (point for beam in moving for point in beam.ControlPointSequence):
        for device in point.get("BeamLimitingDevicePositionSequence", ()):
            if device.RTBeamLimitingDeviceType == "MLCX":
                places, half = device.LeafJawPositions, len(device.LeafJawPositions) // 2
                device.LeafJawPositions = [
                    f"{mm + WIDER_MM / 2 * (1 if index >= half else -1):.3f}"
                    for index, mm in enumerate(places)
                ]
    with tempfile.TemporaryDirectory() as scratch:
        plan.save_as(edited := Path(scratch) / "plan.dcm")
        (result,) = verify([edited, *folder.glob("RI*")], machine, options=VerifyOptions(converter="unet"))
    numbers = {beam.BeamNumber for beam in moving}
    return [f"{beam.verdict} with {beam.converter}" for beam in result.beams if beam.number in numbers]


def main(data, machine):
    if not machine.exists():
        measure("commission", "commission", data / "commission", "--out", machine)
    if not (machine / "models").exists():
        measure("train", "train", data / "commission", "--machine", machine, "--model", "unet")
    heads = ("Delivery", "Beam", "Verdict", "Mean γ, unet", "analytic", "Pass %, unet", "analytic")
    print(
        markdown_table(
            heads, [row for each in sorted((data / "verify").iterdir()) for row in rows_of(each, machine)]
        )
    )
    for name in ("dose-rate", "fence-with-offsets", "leaf-speed-2018-10-12"):
        print(
            f"{name}, planned {WIDER_MM:g} mm wider:",
            *verdicts_with_wider_plan(data / "verify" / name, machine),
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
