"""The three doses in each structure, and which structures are the plan's targets."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from epidverify.compare.dvh import DoseStatistics, StructureSamples
from epidverify.core.arrays import Mask
from epidverify.core.structures import Structure
from epidverify.core.threads import thread_pool
from epidverify.core.volumes import DoseVolume, edges_of, values_at
from epidverify.patient.body import BOLUS, SUPPORTS
from epidverify.verify.patient.records import StructureDoses

TARGET_KINDS = ("PTV", "CTV", "GTV")
_TARGET_NAME = re.compile(r"(?i)[pcgi]tv")
# A target whose mean dose is under this share of the maximum is another plan's.
_TREATED_SHARE = 0.3
# Where no target is contoured, the dose above this share of its maximum stands for one.
_HIGH_DOSE_SHARE = 0.8
HIGH_DOSE = "the high-dose region"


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
    is_typed = any(each.kind in TARGET_KINDS for each in structures)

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
        may_be_target = each.kind in TARGET_KINDS if is_typed else bool(_TARGET_NAME.match(each.name))
        return measured(each.name, each.kind, StructureSamples.of(each), may_be_target)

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
