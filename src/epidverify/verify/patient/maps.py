"""The doses in the patient as volumes, and the three planes through them that a report shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.structures import Structure
from epidverify.core.volumes import DoseVolume, Voxels, resampled

if TYPE_CHECKING:
    from epidverify.patient.body import Density

_PIXEL_MM = 1.5
_BORDER_MM = 8.0
# The planes pass through the dose above this share of its maximum.
_HIGH_SHARE = 0.8
SliceView = Literal["axial", "coronal", "sagittal"]
# The patient axis that a plane cuts, and those that run along its columns and its rows.
_AXES: dict[SliceView, tuple[int, int, int]] = {
    "axial": (2, 0, 1),
    "coronal": (1, 0, 2),
    "sagittal": (0, 1, 2),
}


@dataclass(frozen=True, eq=False)
class PatientSlice:
    """Arrays are `[row, column]`, along the ascending patient axes that `axes` names, as in "xy".

    `gy` has the keys of `PatientMaps.doses`. A structure's outline is where its `cover` is 0.5.
    """

    view: SliceView
    axes: str
    position_mm: float
    columns_mm: Floats
    rows_mm: Floats
    density: Floats
    gy: Mapping[str, Floats]
    cover: Mapping[str, Floats]


@dataclass(frozen=True, eq=False)
class PatientMaps:
    """`doses` holds `recalculated`, and `planning` and `delivered` where there are such, on the same voxels.

    They are for the whole course, and ours have the result's `scale`. `gamma` is NaN where it is not scored.
    """

    doses: Mapping[str, DoseVolume]
    density: "Density"
    structures: tuple[Structure, ...] = ()
    gamma: Floats | None = None

    @property
    def centre_mm(self) -> Floats:
        """The point of high dose that is nearest to their middle, which may lie between two targets."""
        dose = self.doses["recalculated"]
        points_mm = dose.voxels.points_mm(dose.gy >= _HIGH_SHARE * dose.gy.max())
        return np.asarray(points_mm[np.linalg.norm(points_mm - points_mm.mean(axis=0), axis=1).argmin()])

    def slices(self, names: tuple[str, ...] = ()) -> list[PatientSlice]:
        """Three orthogonal planes through the high dose, with the outlines of the named structures."""
        dose_voxels, hull_mm, centre_mm = (
            self.doses["recalculated"].voxels,
            self.density.hull_mm,
            self.centre_mm,
        )
        low_mm = np.maximum(hull_mm.min(axis=0), [mm[0] - _BORDER_MM for mm in dose_voxels.axes_mm])
        high_mm = np.minimum(hull_mm.max(axis=0), [mm[-1] + _BORDER_MM for mm in dose_voxels.axes_mm])
        whole, found = Voxels.covering(low_mm, high_mm, _PIXEL_MM), []
        for view, (cut, across, up) in _AXES.items():
            axes_mm = list(whole.axes_mm)
            axes_mm[cut] = centre_mm[cut] + np.array([0, 0.25])
            plane, first = Voxels(*axes_mm), (slice(None),) * (2 - cut) + (0,)
            found.append(
                PatientSlice(
                    view,
                    "xyz"[across] + "xyz"[up],
                    float(centre_mm[cut]),
                    axes_mm[across],
                    axes_mm[up],
                    resampled(self.density.values, self.density.voxels, plane)[first],
                    {key: resampled(d.gy, d.voxels, plane)[first] for key, d in self.doses.items()},
                    {s.name: s.cover(plane)[first] for s in self.structures if s.name in names},
                )
            )
        return found
