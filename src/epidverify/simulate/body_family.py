"""A seeded family of made-up bodies, painted from ellipsoids and tubes. Their sizes span those of adults."""

from collections.abc import Callable

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.volumes import Voxels
from epidverify.simulate.bodies import Point, VoxelBody

_VOXEL_MM = 4.0
_LONG_MM = 1e4  # the half-length of a tube
# Ranges of electron density, relative to water.
_FAT, _MUSCLE, _LUNG, _SPONGY_BONE, _HARD_BONE = (
    (0.92, 0.97),
    (1.0, 1.05),
    (0.15, 0.4),
    (1.1, 1.3),
    (1.35, 1.7),
)


class _Painter:
    """Each shape covers what was painted before it."""

    def __init__(self, random: np.random.Generator, half_mm: Point) -> None:
        self.uniform = random.uniform
        self.voxels = Voxels.covering(-np.array(half_mm), np.array(half_mm), _VOXEL_MM)
        self.electrons = np.zeros(self.voxels.shape, np.float32)

    def paint(
        self, density: tuple[float, float], at_mm: Point, radii_mm: Point, power: float = 2, taper: float = 0
    ) -> None:
        """A power above 2 makes the section squarer. `taper` is its growth in 100 mm toward the head."""
        reach_mm = np.array(radii_mm) * (1 + 2.5 * abs(taper)) + _VOXEL_MM
        spans = [
            slice(*np.searchsorted(mm, (at - reach, at + reach)))
            for mm, at, reach in zip(self.voxels.axes_mm, at_mm, reach_mm, strict=True)
        ]
        x, y, z = (
            (mm[span] - at).astype(np.float32)
            for mm, span, at in zip(self.voxels.axes_mm, spans, at_mm, strict=True)
        )
        (a, b, c), z = map(float, radii_mm), z[:, None, None]
        section = (np.abs(x / a) ** power + np.abs(y[:, None] / b) ** power) ** (1 / power)
        size = np.hypot(section / (1 + taper * z / 100), z / c)
        cover = np.clip(0.5 + (1 - size) * min(a, b, c) / _VOXEL_MM, 0, 1)
        part = self.electrons[spans[2], spans[1], spans[0]]
        part += cover * (self.uniform(*density) - part)

    def trunk(self, a: float, b: float) -> None:
        power, taper, fat_mm = self.uniform(2, 3), self.uniform(-0.05, 0.05), self.uniform(4, 0.2 * b)
        self.paint(_FAT, (0, 0, 0), (a, b, _LONG_MM), power, taper)
        self.paint(_MUSCLE, (0, 0, 0), (a - fat_mm, b - fat_mm, _LONG_MM), power, taper)

    def spine(self, y_mm: float, radius_mm: float) -> None:
        self.paint((1.2, 1.45), (0, y_mm, 0), (radius_mm, 1.3 * radius_mm, _LONG_MM))
        self.paint(_MUSCLE, (0, y_mm + 0.4 * radius_mm, 0), (7, 7, _LONG_MM))

    def skull(self, z_mm: float) -> None:
        radii_mm = np.array([self.uniform(68, 84), self.uniform(88, 106), self.uniform(100, 120)])
        for density, inset_mm in ((_MUSCLE, 0), (_HARD_BONE, 5), (_MUSCLE, self.uniform(10, 14))):
            a, b, c = radii_mm - inset_mm
            self.paint(density, (0, -15, z_mm), (a, b, c))
        self.paint((0, 0.3), (0, -0.7 * radii_mm[1] - 15, z_mm - 35), (self.uniform(10, 30), 16, 18))

    def near(self, at_mm: Point, spread_mm: Point) -> Floats:
        return np.asarray(at_mm + self.uniform(-1, 1, 3) * spread_mm)


def _head_and_neck(random: np.random.Generator) -> _Painter:
    """The middle of the head is at z = 90 mm, and that of the neck at −50 mm."""
    body, uniform = _Painter(random, (240, 136, 216)), random.uniform
    radius_mm = uniform(48, 72)
    body.paint(_MUSCLE, (0, 5, -225), (uniform(170, 235), uniform(85, 120), uniform(105, 140)), 2.6)
    for side in (-1, 1):
        body.paint(_LUNG, (70 * side, 5, -230), (48, 55, 75))
    body.paint(_MUSCLE, (0, 10, -70), (radius_mm, radius_mm, 190))
    body.paint((1.2, 1.45), (0, 22, -100), (17, 20, 140))
    body.paint((0, 0.02), (0, 10 - 0.5 * radius_mm, -90), (uniform(7, 14), uniform(7, 12), 120))
    body.paint(_MUSCLE, (0, -45, 10), (55, 60, 40))
    body.paint(_HARD_BONE, (0, -60, 0), (42, 36, 13))
    body.skull(90)
    return body


def _head(random: np.random.Generator) -> tuple[_Painter, Floats]:
    body = _head_and_neck(random)
    return body, body.near((0, -15, 105), (40, 55, 45))


def _neck(random: np.random.Generator) -> tuple[_Painter, Floats]:
    body = _head_and_neck(random)
    return body, body.near((0, 0, -35), (25, 25, 45))


def _chest(random: np.random.Generator) -> tuple[_Painter, float, float]:
    a = random.uniform(140, 205)
    b = a * random.uniform(0.58, 0.78)
    body = _Painter(random, (1.12 * a + 20, 1.12 * b + 50, 200))
    body.trunk(a, b)
    lung, base_mm = body.uniform(*_LUNG), body.uniform(-20, 40)
    for side in (-1, 1):
        at_mm, (x, y, z) = (0.45 * a * side, 0, base_mm), body.near((0.33 * a, 0.68 * b, 135), (6, 8, 25))
        body.paint(_SPONGY_BONE, at_mm, (x + 6, y + 6, z + 6), 2.4)
        body.paint((lung, lung), at_mm, (x, y, z), 2.4)
    heart_mm = body.uniform(42, 62)
    body.paint(_MUSCLE, (20, -0.25 * b, base_mm - 45), (heart_mm, 0.85 * heart_mm, heart_mm))
    body.spine(0.55 * b, body.uniform(16, 21))
    return body, a, b


def _thorax(random: np.random.Generator) -> tuple[_Painter, Floats]:
    body, a, b = _chest(random)
    x, y, z = at_mm = body.near((0, 0, 10), (0.55 * a, 0.45 * b, 60))
    radius_mm = body.uniform(8, 30)
    body.paint(_MUSCLE, (x, y, z), (radius_mm, radius_mm, radius_mm))
    return body, at_mm


def _breast(random: np.random.Generator) -> tuple[_Painter, Floats]:
    body, a, b = _chest(random)
    chest, radius_mm = body.electrons.copy(), body.uniform(45, 75)
    for side in (-1, 1):
        body.paint(_FAT, (0.55 * a * side, -0.8 * b, 0), (1.1 * radius_mm, 0.9 * radius_mm, 1.2 * radius_mm))
    # The breasts lie on the chest's wall, and do not reach into the lungs.
    x_mm, y_mm, _ = body.voxels.axes_mm
    within = np.hypot(x_mm / a, y_mm[:, None] / b) < 0.93
    body.electrons = np.where(within, chest, body.electrons)
    return body, body.near((0.58 * a * random.choice([-1, 1]), -0.8 * b, 0), (15, 15, 25))


def _pelvis(random: np.random.Generator) -> tuple[_Painter, Floats]:
    a = random.uniform(150, 230)
    b = a * random.uniform(0.55, 0.75)
    body = _Painter(random, (1.12 * a, 1.12 * b, 200))
    body.trunk(a, b)
    hip_mm = body.uniform(80, 98)
    for side in (-1, 1):
        body.paint(_SPONGY_BONE, (hip_mm * side, 10, 75), (14, 55, 65))
        body.paint((1.2, 1.4), (hip_mm * side, 0, 0), (28, 28, 28))
        body.paint(_HARD_BONE, ((hip_mm + 25) * side, 5, -130), (15, 15, 130))
    body.paint(_SPONGY_BONE, (0, 0.55 * b, 130), (32, 22, 110))
    body.paint(_SPONGY_BONE, (0, -0.5 * b, -15), (45, 10, 18))
    for _ in range(random.integers(5)):
        (x, y, z), (p, q, r) = body.near((0, 0, 60), (55, 0.4 * b, 90)), body.uniform(8, 26, 3)
        body.paint((0, 0.05), (x, y, z), (p, q, r))
    return body, body.near((0, 0, 20), (35, 0.3 * b, 50))


BODY_SITES: dict[str, Callable[[np.random.Generator], tuple[_Painter, Floats]]] = {
    "head": _head,
    "neck": _neck,
    "thorax": _thorax,
    "breast": _breast,
    "pelvis": _pelvis,
}


def varied_body(site: str, seed: int) -> VoxelBody:
    """A body without a couch. The origin is a likely isocentre for that site."""
    if site not in BODY_SITES:
        raise InputError(f"there is no made-up body '{site}': choose from {', '.join(BODY_SITES)}")
    painter, isocentre_mm = BODY_SITES[site](np.random.default_rng([list(BODY_SITES).index(site), seed]))
    return VoxelBody(painter.voxels, painter.electrons.clip(0)).shifted(*-isocentre_mm)
