"""The three doses in each structure, and which structures are the plan's targets."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from epidverify.compare.dvh import DoseStatistics, StructureSamples
from epidverify.core.arrays import Mask
from epidverify.core.errors import InputError
from epidverify.core.structures import Structure
from epidverify.core.threads import thread_pool
from epidverify.core.volumes import DoseVolume, edges_of, values_at
from epidverify.patient.body import BOLUS, SUPPORTS, Body
from epidverify.verify.patient.records import StructureDoses

TARGET_KINDS = ("PTV", "CTV", "GTV")
# Rings and shells around a target are often named after it, and their dose is all gradient.
_TARGET_NAME = re.compile(r"(?i)[pcgi]tv(?!.*(ring|shell|wall))")
# A target whose mean dose is under this share of the maximum is another plan's.
_TREATED_SHARE = 0.3
# Where no target is contoured, the dose above this share of its maximum stands for one.
_HIGH_DOSE_SHARE = 0.8
# Even a target of the skin, with its margin in the air, has this share in the body.
_INSIDE_SHARE = 0.25
HIGH_DOSE = "the high-dose region"


def target_names(structures: Sequence[Structure | StructureDoses]) -> set[str]:
    """Of any plan's targets. Names count unless a PTV is typed: a set may type only its GTV."""
    by_name = all(each.kind != "PTV" for each in structures)
    return {s.name for s in structures if s.kind in TARGET_KINDS or (by_name and _TARGET_NAME.match(s.name))}


def check_targets_inside(structures: Sequence[Structure], body: Body) -> None:
    """Refuse a body that holds none of the targets, since the checks would not see them."""
    names = target_names(structures)
    targets = [each for each in structures if each.name in names]
    for samples in map(StructureSamples.of, targets):
        inside = np.nan_to_num(values_at(body.inside, body.density.voxels, samples.points_mm))
        if inside @ samples.cc > _INSIDE_SHARE * samples.cc.sum():
            return
    if targets:
        raise InputError(f"{targets[0].name} lies outside {body.name}: name the body with --body")


def structure_doses(
    structures: Sequence[Structure], doses: Mapping[str, DoseVolume], in_body: Mask
) -> tuple[StructureDoses, ...]:
    """`doses` are on the same voxels, by their field of StructureDoses. At least one result is a target.

    Planning systems differ in the dose that they give to air, so no voxel outside the body is read.
    """
    basis = "planning" if "planning" in doses else "recalculated"
    voxels, held = doses[basis].voxels, in_body.astype(np.float32)
    masked = {name: dose.gy * held for name, dose in doses.items()}
    top_gy = {name: float(gy.max()) for name, gy in masked.items()}
    structures = [each for each in structures if each.kind not in (BOLUS, *SUPPORTS)]
    targets = target_names(structures)

    def measured(name: str, kind: str, samples: StructureSamples, may_be_target: bool) -> StructureDoses:
        share = values_at(held, voxels, samples.points_mm)
        points_mm, cc, share = (values[share >= 0.5] for values in (samples.points_mm, samples.cc, share))
        found = {
            key: DoseStatistics.of(values_at(gy, voxels, points_mm) / share, cc) for key, gy in masked.items()
        }
        is_treated = any(each and each.mean_gy > _TREATED_SHARE * top_gy[key] for key, each in found.items())
        return StructureDoses(
            name=name,
            kind=kind,
            is_target=may_be_target and is_treated,
            volume_cc=samples.cc.sum(),
            covered_percent=100 * cc.sum() / max(samples.cc.sum(), 1e-12),
            **found,
        )

    def of_structure(each: Structure) -> StructureDoses:
        return measured(each.name, each.kind, StructureSamples.of(each), each.name in targets)

    with thread_pool() as pool:
        found = list(pool.map(of_structure, structures))
    if not any(each.is_target for each in found):
        high = masked[basis] >= _HIGH_DOSE_SHARE * top_gy[basis]
        widths_mm = [
            np.diff(edges_of(mm))[index]
            for mm, index in zip(voxels.axes_mm[::-1], np.nonzero(high), strict=True)
        ]
        samples = StructureSamples(voxels.points_mm(high), np.prod(widths_mm, axis=0) / 1000)
        found.append(measured(HIGH_DOSE, "", samples, may_be_target=True))
    return tuple(sorted(found, key=lambda each: not each.is_target))
