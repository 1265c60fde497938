"""The `dvh` command: the dose-volume histograms of one structure set in one dose."""

import warnings
from pathlib import Path
from typing import Literal

import numpy as np

from epidverify.compare.dvh import DoseStatistics, StructureSamples
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.structures import Structure
from epidverify.core.threads import thread_pool
from epidverify.core.volumes import DoseVolume
from epidverify.formats.discovery import Inventory, discover
from epidverify.formats.doses.read import StoredDose
from epidverify.formats.patients.structures import read_structure_set
from epidverify.match.belonging import same_patient
from epidverify.report.text import printable
from epidverify.storage import staged_folder

_PICTURES = (".png", ".pdf", ".svg")


class StructureHistogram(Record):
    """The doses are of the `covered_percent` of the volume that lies in the dose grid, and None if none does.

    `volume_percent` is the share that gets at least each of its evenly spaced doses, from 0 to `top_gy`.
    """

    name: str
    kind: str
    volume_cc: float
    covered_percent: float
    mean_gy: float | None = None
    min_gy: float | None = None
    d98_gy: float | None = None
    d95_gy: float | None = None
    d50_gy: float | None = None
    d5_gy: float | None = None
    d2_gy: float | None = None
    max_gy: float | None = None
    top_gy: float | None = None
    volume_percent: tuple[float, ...] = ()


class Histograms(Record):
    """`summation` is the dose's own tag: nothing is multiplied. `left_out` names each bad structure."""

    format_version: Literal[1] = 1
    structures: tuple[StructureHistogram, ...]
    summation: str
    left_out: tuple[str, ...] = ()
    plot: str | None = None


def dvh(structures: Path, dose: Path, out: Path | None = None) -> Histograms:
    """Each path is a file, or a folder or archive with one. `out` is a picture, or a folder for one."""
    in_structures = discover([structures])
    if len(in_structures.structure_sets) != 1:
        raise _not_one(structures, len(in_structures.structure_sets), "RT Structure Set", in_structures)
    stored, drawn = _one_dose(dose), read_structure_set(in_structures.structure_sets[0])
    both = f"{drawn.source.name} and {stored.facts.source.name}"
    if drawn.frame_of_reference != stored.facts.frame_of_reference:
        raise InputError(f"{both} are in different frames of reference: export the structures of this dose")
    if not same_patient(drawn.patient.id, stored.facts.patient.id):
        raise InputError(f"{both} are of different patients: export the structures of this dose")
    left_out = tuple(f"{name}: {cause}" for name, cause in drawn.unread)
    if not drawn.structures:
        raise InputError(
            f"{drawn.source.name}: no structure has a volume" + "".join(f" ({e})" for e in left_out[:1])
        )
    volume = stored.load_volume()
    with thread_pool() as pool:
        found = list(pool.map(lambda structure: _histogram(structure, volume), drawn.structures))
    dosed = [(each.name, statistics) for each, statistics in found if statistics]
    if not dosed:
        raise InputError(f"{both} do not overlap: export the structures of this dose")
    return Histograms(
        structures=tuple(each for each, _ in found),
        summation=stored.facts.summation,
        left_out=left_out,
        plot=str(_plotted(dosed, out)) if out else None,
    )


def _one_dose(path: Path) -> StoredDose:
    found = discover([path])
    if len(found.doses) != 1 or any(problem.kind == "dose" for problem in found.problems):
        raise _not_one(path, len(found.doses), "RT Dose", found)
    return found.doses[0]


def _not_one(path: Path, count: int, title: str, found: Inventory) -> InputError:
    if count < 2 and found.problems:
        return InputError(str(found.problems[0]))
    if count:
        return InputError(f"{path}: it holds {count} files that are an {title}: name one")
    return InputError(f"{path}: there is no {title}: give the structures first, and then the dose")


def _histogram(structure: Structure, dose: DoseVolume) -> tuple[StructureHistogram, DoseStatistics | None]:
    samples = StructureSamples.of(structure)
    gy, volume_cc = samples.gy_in(dose), float(samples.cc.sum())
    statistics = DoseStatistics.of(gy, samples.cc)
    return StructureHistogram(
        name=structure.name,
        kind=structure.kind,
        volume_cc=volume_cc,
        covered_percent=100 * samples.cc[~np.isnan(gy)].sum() / max(volume_cc, 1e-12),
        **(statistics.model_dump() if statistics else {}),
    ), statistics


def _plotted(dosed: list[tuple[str, DoseStatistics]], out: Path) -> Path:
    from epidverify.report.patient_figure import dvh_figure

    file = out if out.suffix.lower() in _PICTURES else out / "dvh.png"
    figure = dvh_figure([dose for _, dose in dosed], [printable(name) for name, _ in dosed])
    with staged_folder(file.parent) as stage, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The table has the name that the font lacks.
        figure.savefig(stage / file.name, dpi=150)
    return file
