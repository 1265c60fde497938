"""The compiled loops that integrate moving leaves and jaws.

A strip is a band of the field, along the leaves' travel, in which the same leaves act throughout. At any
moment its transmission is a step function, so each moving edge is spread over its path in a difference
array and one cumulative sum gives the strip's profile.
"""

import math

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats
from epidverify.core.compiled import compiled, inlined

_JAW, _BANK1, _BANK2 = 0, 1, 2


@inlined
def _add_edge(curvature: Floats, start: float, end: float, jump: float) -> None:
    """Add a step that moves evenly from `start` to `end`, in pixels, to a profile's second differences."""
    last = len(curvature) - 4.0
    path = abs(end - start)
    low, high = min(max(min(start, end), 0.0), last), min(max(max(start, end), 0.0), last)
    if path < 1e-3:
        pixel = int(low)
        part = (low + high) / 2 - pixel
        curvature[pixel] += jump * (1 - part)
        curvature[pixel + 1] += jump * (2 * part - 1)
        curvature[pixel + 2] -= jump * part
        return
    # The time that the edge spends before the first pixel counts for all of them.
    before = jump * (min(max(start, end), 0.0) - min(start, end, 0.0)) / path
    curvature[0] += before
    curvature[1] -= before
    for position, slope in ((low, jump / path), (high, -jump / path)):
        pixel = int(position)
        part = position - pixel
        curvature[pixel] += slope * 0.5 * (1 - part) ** 2
        curvature[pixel + 1] += slope * (0.5 + part - part * part)
        curvature[pixel + 2] += slope * 0.5 * part * part


@inlined
def _profile(curvature: Floats, level: float, tip_fraction: float, tip_pixels: float, out: Floats) -> None:
    """Sum the edges of jaws and both banks, and let the beam die away behind the leaves' tips.

    Each running sum waits for its own last step, so they share one loop and the waits overlap.
    """
    jaw, bank1, bank2 = curvature[_JAW], curvature[_BANK1], curvature[_BANK2]
    keep = tip_pixels / (1 + tip_pixels)
    jaw_slope = slope1 = slope2 = value1 = value2 = 0.0
    tail = bank2[0]
    for pixel in range(len(out)):
        jaw_slope, slope1, slope2 = jaw_slope + jaw[pixel], slope1 + bank1[pixel], slope2 + bank2[pixel]
        level, value1, value2 = level + jaw_slope, value1 + slope1, value2 + slope2
        fresh = (1 - keep) * value2
        tail = fresh + keep * tail
        bank1[pixel] = (1 - keep) * value1
        jaw[pixel] = level + (1 - tip_fraction) * (value1 + value2) + tip_fraction * tail
    tail = value1
    for count in range(len(out)):
        back = np.uint64(len(out) - 1 - count)
        tail = bank1[back] + keep * tail
        out[back] = jaw[back] + tip_fraction * tail


@inlined
def _cut(before: float, after: float, times: Floats, count: int) -> int:
    """If a distance changes sign during a step, sort that moment into `times`. Return their new number."""
    if before * after >= 0:
        return count
    time, place = before / (before - after), count
    while times[place - 1] > time:
        times[place] = times[place - 1]
        place -= 1
    times[place] = time
    return count + 1


@compiled
def _between_jaws(y: float, low: float, high: float, sigma: float) -> float:
    if min(y - low, high - y) > 4 * sigma:
        return 1.0
    if min(y - low, high - y) < -4 * sigma:
        return 0.0
    scale = 1 / (math.sqrt(2.0) * sigma)
    return max(0.0, 0.5 * (math.erf((y - low) * scale) + math.erf((high - y) * scale)))


@compiled
def sweep_strips(
    step_mu: Floats,
    openings: Floats,
    strip_devices: NDArray[np.int64],
    strip_transmissions: Floats,
    strip_y: Floats,
    cross_jaws: Floats,
    cross_jaw_sigma: float,
    cross_jaw_transmission: float,
    jaw_sigma: float,
    tip_fraction: float,
    tip_length: float,
    pixels: int,
) -> Floats:
    """MU that reach each pixel of each strip. Every length is in pixels, and x counts from the first edge.

    `openings[device, control point]` is the interval that a device leaves open. Device 0 is the jaw pair
    along the strips; the others are leaf pairs. Each strip lists its devices, padded with −1, and what
    each transmits on either side. `cross_jaws[control point]` is the opening across the strips.
    """
    strips, most = strip_devices.shape
    result = np.empty((strips, pixels), np.float32)
    curvature = np.empty((3, pixels + 4))
    start, end, middle = np.empty(2 * most), np.empty(2 * most), np.empty(2 * most)
    times = np.empty(16 + 2 * most * most)
    for strip in range(strips):
        curvature[:] = 0.0
        devices = int((strip_devices[strip] >= 0).sum())
        transmissions, y = strip_transmissions[strip], strip_y[strip]
        blocked = transmissions[:devices, 0].prod()
        level = 0.0
        for step in range(len(step_mu)):
            if step_mu[step] == 0:
                continue
            # The step is cut wherever two edges cross, and as a jaw's penumbra passes over the strip.
            times[0], times[1], count = 0.0, 1.0, 2
            for side in range(2):
                if cross_jaws[step, side] == cross_jaws[step + 1, side]:
                    continue
                for sigmas in range(-3, 4):
                    mark = y + sigmas * cross_jaw_sigma
                    count = _cut(
                        cross_jaws[step, side] - mark, cross_jaws[step + 1, side] - mark, times, count
                    )
            for edge in range(2 * devices):
                start[edge] = openings[strip_devices[strip, edge // 2], step, edge % 2]
                end[edge] = openings[strip_devices[strip, edge // 2], step + 1, edge % 2]
                for other in range(edge):
                    count = _cut(start[edge] - start[other], end[edge] - end[other], times, count)
            for cut in range(count - 1):
                early, late = times[cut], times[cut + 1]
                now = (early + late) / 2
                low = cross_jaws[step, 0] + now * (cross_jaws[step + 1, 0] - cross_jaws[step, 0])
                high = cross_jaws[step, 1] + now * (cross_jaws[step + 1, 1] - cross_jaws[step, 1])
                between = _between_jaws(y, low, high, cross_jaw_sigma)
                mu = step_mu[step] * (late - early) * (between + (1 - between) * cross_jaw_transmission)
                level += mu * blocked
                for edge in range(2 * devices):
                    middle[edge] = start[edge] + now * (end[edge] - start[edge])
                for edge in range(2 * devices):
                    jump = mu * (1 - transmissions[edge // 2, edge % 2]) * (1 - 2 * (edge % 2))
                    for other in range(devices):
                        if other != edge // 2:
                            # Equal positions are ordered by device, so that no jump is lost or doubled.
                            here = middle[edge] + (1e-9 if other < edge // 2 else -1e-9)
                            jump *= (
                                transmissions[other, 0]
                                + (1 - transmissions[other, 0]) * (here > middle[2 * other])
                                - (1 - transmissions[other, 1]) * (here > middle[2 * other + 1])
                            )
                    half_path = abs(end[edge] - start[edge]) * (late - early) / 2
                    kind = _JAW if edge < 2 else _BANK1 + edge % 2
                    if kind == _JAW:
                        half_path = math.sqrt(half_path**2 + 3 * jaw_sigma**2)
                    _add_edge(curvature[kind], middle[edge] - half_path, middle[edge] + half_path, jump)
        _profile(curvature, level, tip_fraction, tip_length, result[strip])
    return result
