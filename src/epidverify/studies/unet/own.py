"""The study's data from a clinic's own plans and images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from epidverify.core.openings import open_rectangle
from epidverify.learn.examples import Example
from epidverify.learn.splits import folds_by_plan
from epidverify.studies.unet.cases import Role, StudyImage, cases_file, save_cases
from epidverify.studies.unet.virtual import is_control_size

# The paper's control beams are 29 of 215.
_CONTROL_PARTS = 7


def sort_data(examples: Sequence[Example], data: Path, seed: int) -> None:
    """A plan with an open field is a commissioning plan. A seventh of the others are the control plans."""
    commissioning = {example.plan for example in examples if open_rectangle(example.beam)}
    clinical = [example for example in examples if example.plan not in commissioning]
    control = set(folds_by_plan(clinical, _CONTROL_PARTS, seed)[0] if clinical else ())
    groups: dict[tuple[Role, str], list[StudyImage]] = defaultdict(list)
    for example in examples:
        role: Role = "control" if example in control else "training"
        if example.plan in commissioning:
            role = "squares" if is_control_size(example.beam) else "commissioning"
        groups[role, example.plan].append(StudyImage(example))
    for number, ((role, _), cases) in enumerate(groups.items()):
        save_cases(cases_file(data, role, number), cases)
