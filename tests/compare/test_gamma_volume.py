import numpy as np
import pytest
from scipy import ndimage

from epidverify.compare.gamma_volume import gamma_of_volumes
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.volumes import DoseVolume, Voxels


def brute_force(point_mm, gy, evaluated, tolerance_gy, distance_mm, cap):
    """A lattice over the whole reach, and then finer ones around its best places."""
    axes = evaluated.voxels.axes_mm

    def around(centres_mm, reach_mm, steps):
        offsets = np.stack(np.meshgrid(*[np.linspace(-reach_mm, reach_mm, steps)] * 3), -1).reshape(-1, 3)
        places = np.clip(
            (centres_mm[:, None] + offsets).reshape(-1, 3), *np.array([a[[0, -1]] for a in axes]).T
        )
        indices = [np.interp(places[:, i], axes[i], np.arange(len(axes[i]))) for i in (2, 1, 0)]
        off = (ndimage.map_coordinates(evaluated.gy, indices, float, order=1) - gy) / tolerance_gy
        values = np.sqrt(off**2 + ((places - point_mm) ** 2).sum(axis=1) / distance_mm**2)
        return places[np.argsort(values)], values.min()

    _, reach = around(point_mm[None], cap * distance_mm, 13)
    reach_mm = min(reach, cap) * distance_mm
    places, best = around(point_mm[None], reach_mm, 27)
    for shrink in (10, 30, 90, 300):
        places, best = around(places[:16], reach_mm / shrink, 7)
    return min(best, cap)


@pytest.mark.parametrize(("seed", "local", "noise"), [(0, False, 0.0), (1, True, 0.01), (2, False, 0.05)])
def test_gamma_equals_a_brute_force_search(seed, local, noise):
    random = np.random.default_rng(seed)

    def blob(voxels, centre_mm):
        z, y, x = np.ix_(*voxels.axes_mm[::-1])
        squared = sum((mm - c) ** 2 / w for mm, c, w in zip((x, y, z), centre_mm, (90, 160, 60), strict=True))
        return np.exp(-squared) + random.normal(0, noise, voxels.shape)

    own = Voxels(np.arange(-12.0, 13, 3), np.arange(-10.0, 11, 2.5), np.arange(-8.0, 9, 4))
    uneven = Voxels(
        np.arange(-11.3, 16, 2), np.arange(-15.0, 16, 3), np.array([-12, -7, -4, -2, 0.5, 3, 9.0])
    )
    reference = DoseVolume(own, blob(own, (0, 0, 0)))
    evaluated = DoseVolume(uneven, 1.04 * blob(uneven, (1.5, -1, 0.5)))
    found = gamma_of_volumes(reference, evaluated, GammaCriteria(dose_percent=2, local=local))
    scored = ~np.isnan(found)
    assert (scored == (reference.gy > 0.1 * reference.gy.max())).all()
    points_mm, gy = own.points_mm(scored), reference.gy[scored]
    for index in random.choice(len(gy), 20, replace=False):
        tolerance_gy = 0.02 * (gy[index] if local else reference.gy.max())
        twin = brute_force(points_mm[index], gy[index], evaluated, tolerance_gy, 2, 3)
        assert found[scored][index] == pytest.approx(twin, abs=0.01)


def test_a_ramp_has_its_known_gamma_and_no_point_leaves_the_count():
    voxels = Voxels.covering(np.zeros(3), np.full(3, 20), 2.0)
    ramp = DoseVolume(voxels, np.broadcast_to(50 + 2.5 * voxels.x_mm, voxels.shape))
    found = gamma_of_volumes(ramp, DoseVolume(voxels, ramp.gy + 3), GammaCriteria())
    assert found[:, :, 1:] == pytest.approx(1 / np.hypot(1, 2.5 * 2 / 3), abs=0.008)
    far = DoseVolume(Voxels(voxels.x_mm + 500, voxels.y_mm, voxels.z_mm), ramp.gy)
    assert (gamma_of_volumes(ramp, far, GammaCriteria()) == 3).all()
    with pytest.raises(ComparisonError):
        gamma_of_volumes(ramp.scaled(0), ramp, GammaCriteria())
