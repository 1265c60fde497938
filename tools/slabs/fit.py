"""Fit the engine's carriers of energy to Geant4's lung and bone, and print them for patient/fan.py.

The chest phantom is left out, so that it can test the result. So are the photons' shares, which slabs
hardly constrain: they hold nearly all of the scatter.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import optimize

from epidverify.patient import fan

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
import slabs

# Each field's side, its weight, and the places across it.
FIELDS = ((10, 0.25, (0.0,)), (30, 1.0, (0.0, 10.0, 21.0)), (100, 1.0, (0.0, 42.0, 57.0)))
OFF_AXIS_WEIGHT = 0.4
# In % of dose, for each factor of e that a value moves from where it is now.
PRIOR = 4.0
TABLES = [("lung", 6), ("lung", 10), ("bone", 6), ("bone", 10), ("lung", 18)]
NEAR, FAR = fan._ELECTRONS
TPRS, RANGES_MM = fan._ELECTRON_MM
START = np.array([*NEAR, FAR.share, FAR.along, *RANGES_MM[1:4], *(each.across for each in fan._PHOTONS)])


def misfit(steps: np.ndarray) -> np.ndarray:
    *near, far_share, far_along, six_mm, ten_mm, eighteen_mm, short_mm, long_mm = (
        START * np.exp(steps)
    ).tolist()
    fan._ELECTRONS = fan._Carrier(*near), fan._Carrier(far_share, 1.0, far_along, near[-1])
    fan._PHOTONS = tuple(
        p._replace(across=mm) for p, mm in zip(fan._PHOTONS, (short_mm, long_mm), strict=True)
    )
    fan._ELECTRON_MM = TPRS, (RANGES_MM[0], six_mm, ten_mm, eighteen_mm, RANGES_MM[-1])
    fan._tables.cache_clear()
    errors = [PRIOR * steps]
    for phantom, megavolts in TABLES:
        depths_mm = slabs.table(phantom, megavolts)[0]
        for side_mm, weight, places_mm in FIELDS:
            true = np.array([slabs.monte_carlo(phantom, megavolts, side_mm, mm) for mm in places_mm]).T
            percent = (
                100 * (slabs.engine(phantom, megavolts, side_mm, depths_mm, places_mm) - true) / true[:, :1]
            )
            errors.append(
                (percent * weight * np.where(places_mm, OFF_AXIS_WEIGHT, 1))[depths_mm > 40].ravel()
            )
    return np.concatenate(errors)


if __name__ == "__main__":
    found = optimize.least_squares(
        misfit, np.zeros(len(START)), lambda steps: optimize.approx_fprime(steps, misfit, 0.02), max_nfev=4
    )
    misfit(found.x)
    for name in ("_ELECTRONS", "_PHOTONS", "_ELECTRON_MM"):
        print(name, np.round(getattr(fan, name), 3).tolist())
