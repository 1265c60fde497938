"""The gamma index of two doses, files or plain arrays, by the checks of the `gamma` command."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from epidverify.api.gamma import GammaResult, gamma_with_map
from epidverify.compare.gamma import GammaMap
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Dose, Fluence, Signal
from epidverify.formats.doses.read import Cut
from epidverify.library.answers import Answer
from epidverify.library.arguments import StrPath, as_path, checked, positive
from epidverify.verify.checks.dose import rate_text

# The search squares the values and their tolerance in float32, which holds 1e-38 to 1e38.
_LOWEST_MAXIMUM, _HIGHEST_VALUE = 1e-9, 1e12


@dataclass(frozen=True, eq=False, repr=False)
class GammaIndex(Answer):
    """Gamma at each reference point, and the verdict on the two doses.

    Attributes
    ----------
    result
        The statistics, checks and notes, as `epidverify gamma --json` prints them.
    map
        The `values` on their `grid`. They are NaN under the threshold, and at the `uncovered` points.
    """

    _noun = "comparison"

    result: GammaResult
    map: GammaMap

    @property
    def pass_rate_percent(self) -> float:
        """Of the points that both doses cover. `verdict` also weighs the others, and the dose's level."""
        return self.result.pass_rate_percent

    def __repr__(self) -> str:
        result = self.result
        rate = f"{rate_text(result.pass_rate_percent)} % of {result.points:,} points pass"
        lines = [f"  - {line}" for line in result.reasons] + [f"  Note: {line}" for line in result.notes]
        return "\n".join([f"{result.verdict}: {rate} at {result.criteria.gamma}", *lines])


def gamma_index(
    reference: Dose | StrPath | ArrayLike,
    evaluated: Dose | StrPath | ArrayLike,
    criteria: GammaCriteria | None = None,
    *,
    spacing_mm: float | tuple[float, float] | None = None,
    cut: Cut | None = None,
    centre_mm: tuple[float, float] | None = None,
    gy_per_unit: float | None = None,
) -> GammaIndex:
    """Compare two dose planes by the gamma index (Low et al. 1998). Neither is rescaled or aligned.

    Parameters
    ----------
    reference
        The dose whose points are scored, and whose maximum sets the tolerance and the threshold. It is a
        `Dose`, the path of an RT Dose, a text plane or a detector array's file, or a plain 2D array.
    evaluated
        The dose in which a match is sought. Plain arrays come as a pair, on the same points and in the same
        unit. A masked array's masked points are unknown, and count against coverage.
    criteria
        By default 3 %/2 mm, global, above 10 % of the maximum.
    spacing_mm
        For plain arrays only: the distance between points, or that between rows and that between columns.
    cut, centre_mm, gy_per_unit
        For files only: the command's `--plane`, `--centre` and `--array-factor`.

    Returns
    -------
    GammaIndex

    Raises
    ------
    ComparisonError
        If the doses do not overlap, one is empty, or arrays differ in shape, hold NaN or lack a spacing.

    Examples
    --------
    >>> import numpy as np
    >>> planned = np.ones((40, 60))
    >>> epidverify.gamma_index(planned, 1.02 * planned, spacing_mm=1).pass_rate_percent
    100.0
    >>> strict = epidverify.GammaCriteria(dose_percent=1, distance_mm=1)
    >>> epidverify.gamma_index(planned, 1.02 * planned, strict, spacing_mm=1).passed
    False
    """
    criteria = checked(criteria, GammaCriteria, "criteria") or GammaCriteria()
    placed = [isinstance(each, Dose | str | PathLike) for each in (reference, evaluated)]
    for each in (reference, evaluated):
        if isinstance(each, PortalImage | Signal | Fluence):
            raise TypeError(f"a {type(each).__name__} is not a dose: convert_image gives an image's dose")
    if any(placed) and not all(placed):
        raise ComparisonError(
            "a plain array has no place beside a dose: give it one, as in Dose(grid, array)"
        )
    if all(placed) and spacing_mm is not None:
        raise ComparisonError("doses have their own spacing: leave out spacing_mm")
    first: Dose | Path
    second: Dose | Path
    if all(placed):
        first, second = (d if isinstance(d, Dose) else as_path(d, "a dose") for d in (reference, evaluated))
    else:
        first, second = _doses_of(reference, evaluated, spacing_mm, criteria)
    for dose, role in ((first, "reference"), (second, "evaluated")):
        if isinstance(dose, Dose):
            _check_size_of_values(dose, role)
    if centre_mm is not None and (np.shape(centre_mm) != (2,) or not np.isfinite(centre_mm).all()):
        raise ComparisonError(f"centre_mm is {centre_mm!r}: give the patient x and z in mm")
    factor = None if gy_per_unit is None else positive(gy_per_unit, "gy_per_unit")
    return GammaIndex(*gamma_with_map(first, second, criteria, checked(cut, Cut, "cut"), factor, centre_mm))


def _doses_of(
    reference: object, evaluated: object, spacing_mm: object, criteria: GammaCriteria
) -> tuple[Dose, Dose]:
    """Two arrays on one grid, with its centre at the origin and row 0 at −y."""
    first, second = _plane_of(reference, "reference"), _plane_of(evaluated, "evaluated")
    if first.shape != second.shape:
        raise ComparisonError(
            f"the arrays have the shapes {first.shape} and {second.shape}: give them on the same points, or "
            "give each its own grid, as in Dose(grid, array)"
        )
    (rows, columns), (dy_mm, dx_mm) = first.shape, _spacings_mm(spacing_mm)
    if max(rows * dy_mm, columns * dx_mm) <= criteria.distance_mm:
        raise ComparisonError(
            f"at this spacing the whole array lies within the {criteria.distance_mm:g} mm that gamma "
            "searches: give spacing_mm in mm"
        )
    grid = Grid(-dx_mm * (columns - 1) / 2, -dy_mm * (rows - 1) / 2, dx_mm, dy_mm, columns, rows)
    one, other = (
        Dose(grid, each.filled(0), np.ma.getmaskarray(each) if np.ma.is_masked(each) else None)
        for each in (first, second)
    )
    return one, other


def _plane_of(array: object, role: str) -> np.ma.MaskedArray:
    try:
        values: np.ma.MaskedArray = np.ma.asarray(array)
    except ValueError as error:
        raise ComparisonError(f"the {role} array's rows differ in length") from error
    if values.dtype.kind not in "iuf":
        raise TypeError(f"the {role} must be a Dose, a path or an array of real numbers")
    if values.ndim != 2 or min(values.shape) < 2:
        raise ComparisonError(
            f"the {role} array has the shape {values.shape}: give a plane of at least 2 × 2"
        )
    known = values.filled(0).astype(float)
    if count := np.count_nonzero(~np.isfinite(known)):
        raise ComparisonError(
            f"the {role} array is NaN or infinite at {count:,} of its points: if they were not measured, "
            "mask them with numpy.ma.masked_invalid, and they will count against coverage"
        )
    if np.abs(known).max() > _HIGHEST_VALUE:
        raise _out_of_range(role, float(np.abs(known).max()))
    return values


def _spacings_mm(spacing_mm: object) -> tuple[float, float]:
    if spacing_mm is None:
        raise ComparisonError("plain arrays have no spacing: give spacing_mm")
    given = spacing_mm.tolist() if isinstance(spacing_mm, np.ndarray) else spacing_mm
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2:
        raise ComparisonError(f"spacing_mm is {given!r}: give one number, or two for rows and columns")
    return positive(pair[0], "spacing_mm"), positive(pair[1], "spacing_mm")


def _check_size_of_values(dose: Dose, role: str) -> None:
    largest = float(np.abs(dose.gy).max(initial=0, where=True if dose.masked is None else ~dose.masked))
    if largest and not _LOWEST_MAXIMUM <= largest <= _HIGHEST_VALUE:
        raise _out_of_range(role, largest)


def _out_of_range(role: str, largest: float) -> ComparisonError:
    return ComparisonError(
        f"the {role} dose reaches {largest:g}, and gamma is exact from {_LOWEST_MAXIMUM:g} to "
        f"{_HIGHEST_VALUE:g}: give both doses in another unit, such as Gy"
    )
