"""The study's examples on disk, one plan a file, so that every job and every resumed run sees the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import TypeAdapter
from safetensors import safe_open
from safetensors.numpy import save

from epidverify.convert.cleaning import CleanImage
from epidverify.core.criteria import Record
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose, Signal
from epidverify.core.readings import Readings
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.write import write_plan
from epidverify.learn.examples import Example
from epidverify.simulate.plans import plan_of
from epidverify.storage import staged_folder

# `commissioning` holds no square of a control size, and `squares` holds only those.
Role = Literal["training", "control", "squares", "commissioning"]


@dataclass(frozen=True, eq=False)
class StudyImage:
    """`truth` is the dose that a virtual linac really delivered, in the frame of the example's target."""

    example: Example
    truth: Readings | None = None


class _Facts(Record):
    """All of a case but its beam and its arrays. Grids and detectors are by the name of their array."""

    format: Literal[1] = 1
    name: str
    plan: str
    acquisition: Acquisition
    offset_mm: tuple[float, float]
    peak: float
    bands: tuple[float, float]
    repaired_pixels: int
    masked_pixels: int
    grids: dict[str, Grid]
    detectors_mm: dict[str, float]


_FACTS = TypeAdapter(list[_Facts])


def cases_file(data: Path, role: Role, number: int) -> Path:
    return data / role / f"{number:04d}.safetensors"


def save_cases(path: Path, cases: Sequence[StudyImage]) -> None:
    facts, arrays = [], {}
    for index, case in enumerate(cases):
        example, image = case.example, case.example.image
        readings = {"target": example.target} | ({"truth": case.truth} if case.truth else {})
        planes = {"signal": (image.signal.grid, image.signal.values, image.signal.masked)}
        planes |= {name: (own.dose.grid, own.dose.gy, own.dose.masked) for name, own in readings.items()}
        for name, (_, values, masked) in planes.items():
            arrays[f"{index}/{name}"] = np.ascontiguousarray(values)
            if masked is not None:
                arrays[f"{index}/{name}/masked"] = np.ascontiguousarray(masked)
        facts.append(
            _Facts(
                name=example.name,
                plan=example.plan,
                acquisition=example.acquisition,
                offset_mm=example.offset_mm,
                peak=image.peak,
                bands=image.bands,
                repaired_pixels=image.repaired_pixels,
                masked_pixels=image.masked_pixels,
                grids={name: plane[0] for name, plane in planes.items()},
                detectors_mm={name: own.detector_mm for name, own in readings.items()},
            )
        )
    with staged_folder(path.parent) as stage:
        beams = plan_of([case.example.beam for case in cases], path.stem)
        write_plan((stage / path.name).with_suffix(".dcm"), beams)
        (stage / path.name).write_bytes(save(arrays, {"facts": _FACTS.dump_json(facts).decode()}))


def load_cases(data: Path, role: Role) -> list[StudyImage]:
    return [case for path in sorted((data / role).glob("*.safetensors")) for case in _cases_in(path)]


def load_examples(data: Path, role: Role) -> list[Example]:
    return [case.example for path in sorted((data / role).glob("*.safetensors")) for case in _cases_in(path)]


def _cases_in(path: Path) -> list[StudyImage]:
    with safe_open(path, "np") as file:
        all_facts = _FACTS.validate_json(file.metadata()["facts"])
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
    cases, beams = [], read_plan(path.with_suffix(".dcm")).beams
    for index, (facts, beam) in enumerate(zip(all_facts, beams, strict=True)):
        planes = {
            name: (grid, arrays[f"{index}/{name}"], arrays.get(f"{index}/{name}/masked"))
            for name, grid in facts.grids.items()
        }
        readings = {name: Readings(Dose(*planes[name]), mm) for name, mm in facts.detectors_mm.items()}
        image = CleanImage(
            Signal(*planes["signal"]), facts.peak, facts.bands, facts.repaired_pixels, facts.masked_pixels
        )
        example = Example(
            facts.name, facts.plan, beam, image, facts.acquisition, facts.offset_mm, readings["target"]
        )
        cases.append(StudyImage(example, readings.get("truth")))
    return cases
