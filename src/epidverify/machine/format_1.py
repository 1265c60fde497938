"""What can be told of files in format 1, which had no seal and no record of what a fit rested on."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from epidverify.machine.beam import BeamDataRecord, BeamModel
from epidverify.machine.machine import Machine
from epidverify.machine.seal import Damaged, check_last_number, dotted_keys

MODEL_FILE_COUNTS = {"unet": 2, "unet-paper": 3, "mlp": 2}
_REPORT = re.compile(r"(commissioning|beam-data)-([\d.]+(?:x|fff))\.html")
# No fit held out one image, or more than 12. Any other count is whole, even without its line break.
_WHOLE_LAST_LINE = re.compile(r"held_out_images = (?!1\Z)\d+\Z")


def check_whole(machine: Machine, settings: Mapping[str, Any], text: str, reports: Collection[str]) -> None:
    """Refuse a `machine.toml` that lacks what format 1 always wrote, or what the reports beside it show."""
    stored = set(dotted_keys(settings))
    for key in dotted_keys(machine.model_dump(include={"qualities"}, exclude_none=True)):
        # Format 1 wrote a jaw's depth only where it was not zero.
        if key not in stored and not key.endswith((".jaws_x.depth_mm", ".jaws_y.depth_mm")):
            raise Damaged(f"{key} is missing")
    calibrated = [key for key, model in machine.qualities.items() if model.calibration]
    if machine.panel and not calibrated:
        raise Damaged("its panel has no calibration")
    for key, model in machine.qualities.items():
        # Only a fit to images gave the jaws a depth.
        if model.beam.jaws_x.depth_mm and key not in calibrated:
            raise Damaged(f"qualities.{key}.calibration is missing")
    for report in filter(None, map(_REPORT.fullmatch, sorted(reports))):
        if report[2] not in (calibrated if report[1] == "commissioning" else machine.qualities):
            raise Damaged(
                f"it lacks the fit that {report[0]} describes. If you removed that fit, remove the report too"
            )
    if not _WHOLE_LAST_LINE.search(text):
        check_last_number(text)


def image_count(beam: BeamModel) -> int | None:
    """How many images were fitted. Beside beam data, that was not stored."""
    counted = re.match(r"(\d+) portal image", beam.rests_on)
    return int(counted[1]) if counted else None


def beam_data_record(beam: BeamModel) -> BeamDataRecord:
    counts = re.findall(r"(profiles|depth doses|outputs): (\d+)", beam.rests_on.partition(";")[0])
    return BeamDataRecord.model_validate({kind.replace(" ", "_"): int(count) for kind, count in counts})
