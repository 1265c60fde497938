"""The engine's compiled loops, on a fan of rays from the source.

Arrays are indexed `[y, x, layer]`. Layers are at even distances along the beam's axis, and come last so
that the loops across the beam work on all of them at once. docs/patient-dose.md gives the equations.
"""

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats
from epidverify.core.compiled import compiled, inlined

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
# Bone has fewer electrons in each gram than water, and absorbs less from a megavoltage beam. It makes more
# pairs, and so attenuates more for each electron. Both effects are from the fit to Geant4's slabs, and grow
# from the density of soft tissue to that of ICRU 44's cortical bone.
_BONE_LOSS, _PAIRS = np.float32(0.045), np.float32(0.04)
# Bone scatters electrons back into the layer before it. Its own last layer lacks as much.
_BACKSCATTER = np.float32(0.04)
_SOFT_TISSUE, _CORTICAL_BONE = np.float32(1.1), np.float32(1.78)


@compiled
def attenuating(density: Floats) -> Floats:
    """The density of the water that attenuates as much as these electron densities do."""
    result = density.copy()
    flat = result.reshape(-1)
    for voxel in range(len(flat)):
        flat[voxel] *= _ONE + _PAIRS * _bone_share(flat[voxel])
    return result


@compiled
def trace(
    density: Floats, source: Floats, axes: Floats, slopes_x: Floats, slopes_y: Floats, layers_mm: Floats
) -> Floats:
    """The density in each cell. `source` and `axes` are in voxels, and the outermost voxels hold air.

    A last layer of water is added, against which the others are compared.
    """
    nz, ny, nx = density.shape
    flat, layers, step_mm = density.reshape(-1), len(layers_mm), layers_mm[1] - layers_mm[0]
    cells = np.zeros((len(slopes_y), len(slopes_x), layers + 1), np.float32)
    start, step, sizes = np.empty(3, np.float32), np.empty(3, np.float32), (nx, ny, nz)
    for iy in range(len(slopes_y)):
        for ix in range(len(slopes_x)):
            ray, enters, leaves = cells[iy, ix], 0.0, layers - 1.0
            ray[layers] = 1
            for axis in range(3):
                along = slopes_x[ix] * axes[0, axis] + slopes_y[iy] * axes[1, axis] + axes[2, axis]
                start[axis], step[axis] = source[axis] + along * layers_mm[0], along * step_mm
                rate = step[axis] if step[axis] != 0 else 1e-12
                low, high = (0.01 - start[axis]) / rate, (sizes[axis] - 1.01 - start[axis]) / rate
                enters, leaves = max(enters, min(low, high)), min(leaves, max(low, high))
            if enters > leaves:
                continue
            for layer in range(int(np.ceil(enters)), int(leaves) + 1):
                k = np.float32(layer)
                x, y, z = start[0] + k * step[0], start[1] + k * step[1], start[2] + k * step[2]
                ray[layer] = between_voxels(flat, nx, ny, x, y, z)
    return cells


@inlined
def _between(first: np.float32, second: np.float32, share: np.float32) -> np.float32:
    return first + share * (second - first)


@inlined
def between_voxels(flat: Floats, nx: int, ny: int, x: np.float32, y: np.float32, z: np.float32) -> np.float32:
    """A flattened volume's value at a place within it, counted in voxels."""
    row, plane, one = np.uint32(nx), np.uint32(nx * ny), np.uint32(1)
    i, j, m = np.int32(x), np.int32(y), np.int32(z)
    u, v, w = x - np.float32(i), y - np.float32(j), z - np.float32(m)
    at = np.uint32((m * ny + j) * nx + i)
    a = _between(flat[at], flat[at + one], u)
    b = _between(flat[at + row], flat[at + row + one], u)
    c = _between(flat[at + plane], flat[at + plane + one], u)
    d = _between(flat[at + plane + row], flat[at + plane + row + one], u)
    return _between(_between(a, b, v), _between(c, d, v), w)


@inlined
def _bone_share(density: np.float32) -> np.float32:
    return min(max((density - _SOFT_TISSUE) / (_CORTICAL_BONE - _SOFT_TISSUE), _ZERO), _ONE)


@inlined
def _decay(paths: np.float32) -> np.float32:
    """Near exp(−paths), and quick."""
    return _ONE / (_ONE + paths * (_ONE + _HALF * paths))


@compiled
def _gather(
    source: Floats, density: Floats, scales: Floats, widths: Floats, along_x: bool, out: Floats
) -> None:
    """Average along one axis, with weights that fall exponentially with the mass between two cells.

    `widths` are in units of the exponential's range, and `scales` is the magnification of each layer.
    """
    ny, nx, layers = density.shape
    lines, count = (ny, nx) if along_x else (nx, ny)
    carried, passed = np.empty(layers, np.float32), np.empty((count, layers), np.float32)
    for line in range(lines):
        carried[:] = 0
        for cell in range(count):
            iy, ix = (line, cell) if along_x else (cell, line)
            own, mass, result, share = source[iy, ix], density[iy, ix], out[iy, ix], passed[cell]
            half_width = _HALF * widths[cell]
            for k in range(layers):
                share[k] = _decay(mass[k] * scales[k] * half_width)
            for k in range(layers):
                result[k] = _between(own[k], carried[k], share[k])
                carried[k] = _between(own[k], result[k], share[k])
        carried[:] = 0
        for cell in range(count - 1, -1, -1):
            iy, ix = (line, cell) if along_x else (cell, line)
            own, result, share = source[iy, ix], out[iy, ix], passed[cell]
            for k in range(layers):
                middle = _between(own[k], carried[k], share[k])
                carried[k] = _between(own[k], middle, share[k])
                result[k] = _HALF * (result[k] + middle)


@compiled
def superpose(
    density: Floats,
    mu: Floats,
    in_water: Floats,
    weights: Floats,
    term_weights: Floats,
    rows_per_layer: float,
    scales: Floats,
    widths_x_mm: Floats,
    widths_y_mm: Floats,
    across_mm: Floats,
    along_layers: Floats,
    drift: Floats,
    bone_layers: float,
    softening: Floats,
    neutral_row: float,
) -> Floats:
    """Each cell's dose, and the gain of the fluence's fine detail there, as `[y, x, layer, 2]`.

    `in_water[n]` is the fluence `mu` as the kernel's Gaussian n spreads it, and `weights[row, n]` is its
    weight at a depth. The last column is the detail's. Density acts through other terms: `term_weights[term]`
    by row, with ranges in water of `across_mm` and `along_layers`. The share `drift` of the loss along the
    beam goes by distance and not by mass. Electrons carry the effect of bone on for `bone_layers`. Off axis,
    the dose falls by `softening` for each row past `neutral_row`.
    """
    ny, nx, with_water = density.shape
    layers, gaussians = with_water - 1, len(in_water)
    rows = np.empty((ny, nx, layers), np.uint16)
    firsts, stops = np.zeros((ny, nx), np.int64), np.zeros((ny, nx), np.int64)
    fluence = np.empty_like(density)
    for iy in range(ny):
        for ix in range(nx):
            fluence[iy, ix] = mu[iy, ix]
            ray, depth, first, stop = density[iy, ix], 0.5, layers, 0
            for k in range(layers):
                step = ray[k] * (_ONE + _PAIRS * _bone_share(ray[k])) * rows_per_layer
                rows[iy, ix, k] = min(int(depth + 0.5 * step), len(weights) - 1)
                depth += step
                if ray[k] > 0:
                    first, stop = min(first, k), k + 1
            firsts[iy, ix], stops[iy, ix] = first, stop

    # What the density changes: each term's spread, less that in water, carried on down the beam.
    changes = np.zeros((ny, nx, layers), np.float32)
    halfway, spread = np.empty_like(density), np.empty_like(density)
    for term in range(len(term_weights)):
        _gather(fluence, density, scales, widths_x_mm / across_mm[term], True, halfway)
        _gather(halfway, density, scales, widths_y_mm / across_mm[term], False, spread)
        paths, in_air, weight = _HALF / along_layers[term], drift[term], term_weights[term]
        for iy in range(ny):
            for ix in range(nx):
                ray, own, row, change = density[iy, ix], spread[iy, ix], rows[iy, ix], changes[iy, ix]
                carried = _ZERO
                for cell in range(firsts[iy, ix], stops[iy, ix]):
                    layer = np.uint64(cell)
                    share, here = _decay(_between(ray[layer], _ONE, in_air) * paths), own[layer] - own[layers]
                    change[layer] += weight[row[layer]] * _between(here, carried, share)
                    carried = _between(here, carried, share * share)

    dose = np.empty((ny, nx, layers, 2), np.float32)
    inverse_square, water = _ONE / (scales * scales), np.empty(gaussians, np.float32)
    for iy in range(ny):
        for ix in range(nx):
            water[:] = in_water[:, iy, ix]
            ray, last_row, level, softer = density[iy, ix], -1, _ZERO, _ONE
            carried, paths = _ZERO, np.float32(0.5 / bone_layers)
            for k in range(layers):
                at = int(rows[iy, ix, k])
                if at != last_row:
                    last_row, level = at, _ZERO
                    for n in range(gaussians):
                        level += weights[at, n] * water[n]
                    softer = _decay(softening[iy, ix] * np.float32(at - neutral_row))
                bone = _bone_share(ray[k])
                back = _BACKSCATTER * (_bone_share(ray[k + 1]) - bone)
                if bone > 0 or carried > 1e-3:
                    share = _decay(ray[k] * paths)
                    bone, carried = _between(bone, carried, share), _between(bone, carried, share * share)
                factor = softer * inverse_square[k] * (_ONE - _BONE_LOSS * bone + back)
                # Air behind the body keeps the last change, since points at the skin are read from both.
                dose[iy, ix, k, 0] = factor * (level + changes[iy, ix, min(k, max(stops[iy, ix] - 1, 0))])
                dose[iy, ix, k, 1] = factor * weights[at, gaussians] * min(ray[k] * scales[k], _ONE)
    return dose


@compiled
def read_off(
    dose: Floats,
    detail: Floats,
    cells_x: Floats,
    cells_y: Floats,
    points_mm: NDArray[np.float32],
    to_fan: Floats,
    origin: Floats,
    detail_origin: Floats,
) -> Floats:
    """The dose at points in the patient.

    `to_fan` takes a point (x, y, z, 1) to three numbers. The first two over the third, less `origin`, are
    its pixel; the third less `origin` is its layer. `cells_x` and `cells_y` give the cell of each pixel.
    """
    ny, nx, layers, _ = dose.shape
    gy = np.zeros(len(points_mm), np.float32)
    place = np.empty(3, np.float32)
    for point in range(len(points_mm)):
        px, py, pz = points_mm[point, 0], points_mm[point, 1], points_mm[point, 2]
        for axis in range(3):
            place[axis] = to_fan[axis, 0] * px + to_fan[axis, 1] * py + to_fan[axis, 2] * pz + to_fan[axis, 3]
        u, v, z = place[0] / place[2] - origin[0], place[1] / place[2] - origin[1], place[2] - origin[2]
        if not (0 <= u < len(cells_x) - 1 and 0 <= v < len(cells_y) - 1 and 0 <= z < layers - 1):
            continue
        iu, iv, k = np.uint32(u), np.uint32(v), np.uint32(z)
        x = _between(cells_x[iu], cells_x[iu + 1], u - np.float32(iu))
        y = _between(cells_y[iv], cells_y[iv + 1], v - np.float32(iv))
        ix, iy = np.uint32(min(int(x), nx - 2)), np.uint32(min(int(y), ny - 2))
        x, y, z = x - np.float32(ix), y - np.float32(iy), z - np.float32(k)
        gy[point] = _in_cell(dose, iy, ix, k, 0, x, y, z)
        u, v = u - detail_origin[0], v - detail_origin[1]
        if 0 <= u < detail.shape[1] - 1 and 0 <= v < detail.shape[0] - 1:
            iu, iv = np.uint32(u), np.uint32(v)
            u, v = u - np.float32(iu), v - np.float32(iv)
            near = _between(detail[iv, iu], detail[iv, iu + 1], u)
            far = _between(detail[iv + 1, iu], detail[iv + 1, iu + 1], u)
            gy[point] += _between(near, far, v) * _in_cell(dose, iy, ix, k, 1, x, y, z)
    return gy


@inlined
def _in_cell(
    dose: Floats,
    iy: np.uint32,
    ix: np.uint32,
    k: np.uint32,
    part: int,
    x: np.float32,
    y: np.float32,
    z: np.float32,
) -> np.float32:
    a = _between(dose[iy, ix, k, part], dose[iy, ix, k + 1, part], z)
    b = _between(dose[iy, ix + 1, k, part], dose[iy, ix + 1, k + 1, part], z)
    c = _between(dose[iy + 1, ix, k, part], dose[iy + 1, ix, k + 1, part], z)
    d = _between(dose[iy + 1, ix + 1, k, part], dose[iy + 1, ix + 1, k + 1, part], z)
    return _between(_between(a, b, x), _between(c, d, x), y)
