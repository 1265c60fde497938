"""Made-up patients: targets and organs as ellipsoids, and the fluence that a planner would want for them."""

from dataclasses import dataclass

import numpy as np

from epidverify.core.arrays import Floats

# Centre and semi-axes in mm (across the patient, toward the head, upward), then a weight:
# a target's share of the prescription, or the share of the fluence that an organ is spared.
Ellipsoid = tuple[float, float, float, float, float, float, float]
_MARGIN_MM = 5.0


@dataclass(frozen=True)
class Site:
    """`beams`, `segments` and `complexity` span the plans of that site in Dal Bosco et al. (2023)."""

    targets: tuple[Ellipsoid, ...]
    organs: tuple[Ellipsoid, ...]
    beams: tuple[int, int]
    segments: tuple[int, int]
    complexity: tuple[float, float]


SITES = {
    "head-and-neck": Site(
        ((0, 35, 10, 35, 38, 30, 1), (42, -25, -5, 20, 62, 24, 0.8), (-42, -25, -5, 20, 58, 24, 0.8),
         (0, -25, 5, 40, 52, 18, 0.75)),
        ((0, 0, -35, 9, 150, 9, 0.8), (52, 40, 0, 13, 22, 15, 0.7), (0, -40, 25, 14, 22, 14, 0.7)),
        (5, 7), (5, 14), (0.44, 0.73),
    ),
    "prostate": Site(
        ((0, -8, 0, 33, 32, 28, 1), (0, 24, -14, 38, 20, 15, 0.85)),
        ((0, 0, -38, 16, 70, 15, 0.7), (0, 42, 24, 36, 28, 30, 0.5)),
        (6, 7), (6, 14), (0.48, 0.73),
    ),
    "lung": Site(
        ((12, -8, 0, 34, 38, 32, 1), (-22, 24, 8, 20, 24, 18, 1)),
        ((-42, 0, -42, 9, 150, 9, 0.8), (-35, -48, 30, 40, 36, 36, 0.5)),
        (5, 7), (4, 10), (0.54, 0.70),
    ),
    "brain": Site(
        ((0, 5, 0, 34, 32, 42, 1), (10, -14, 18, 24, 24, 24, 1)),
        ((-24, -36, -10, 13, 26, 13, 0.7), (-8, -30, 48, 18, 7, 8, 0.7)),
        (6, 7), (5, 8), (0.63, 0.69),
    ),
    "breast": Site(
        ((0, 0, 0, 70, 88, 42, 1),),
        ((-20, -15, -52, 45, 55, 25, 0.4),),
        (2, 2), (3, 4), (0.75, 0.9),  # the paper gives no usable score for these
    ),
    "stomach": Site(
        ((15, 10, 10, 55, 55, 42, 1), (-25, -28, -5, 38, 42, 28, 1)),
        ((58, -45, -48, 24, 48, 24, 0.7), (-62, -50, -48, 24, 48, 24, 0.7), (-85, 45, 5, 55, 55, 60, 0.4)),
        (7, 7), (8, 8), (0.49, 0.51),
    ),
    "kidney": Site(
        ((0, 0, 0, 33, 54, 32, 1),),
        ((-52, 0, -18, 9, 150, 9, 0.8), (20, 10, 52, 40, 55, 24, 0.4)),
        (7, 7), (5, 5), (0.7, 0.75),
    ),
    "mediastinum": Site(
        ((0, 0, 0, 30, 82, 28, 1), (16, 38, 12, 40, 30, 24, 1)),
        ((0, 0, -48, 9, 150, 9, 0.8), (22, -55, 42, 45, 42, 35, 0.6)),
        (7, 7), (7, 10), (0.30, 0.64),
    ),
    "rectum": Site(
        ((0, -18, -14, 42, 62, 36, 1), (42, 32, 10, 22, 48, 28, 0.9), (-42, 32, 10, 22, 48, 28, 0.9)),
        ((0, -12, 52, 36, 32, 28, 0.6), (0, 62, 40, 34, 36, 36, 0.7)),
        (5, 7), (8, 19), (0.55, 0.60),
    ),
}  # fmt: skip


def smooth_noise(random: np.random.Generator, x: Floats, y: Floats) -> Floats:
    """A random field of unit variance that changes over about one unit of x and y."""
    waves = zip(random.normal(size=(16, 2)), random.uniform(0, 2 * np.pi, 16), strict=True)
    return np.asarray(sum(np.cos(kx * x + ky * y + phase) for (kx, ky), phase in waves) / np.sqrt(8))


class Anatomy:
    """One patient of a site, with every structure moved and resized a little."""

    def __init__(self, site: Site, random: np.random.Generator) -> None:
        size = random.uniform(0.82, 1.1) * np.array([random.choice([-1, 1]), 1, 1])

        def varied(structures: tuple[Ellipsoid, ...]) -> Floats:
            values = np.array(structures, dtype=float)
            values[:, :3] = values[:, :3] * size + random.normal(0, 3, (len(values), 3))
            values[:, 3:6] *= np.abs(size) * random.uniform(0.88, 1.12, (len(values), 3))
            return values

        self._targets, self._organs = varied(site.targets), varied(site.organs)
        self._targets[:, 3:6] += _MARGIN_MM

    def seen_from(
        self, gantry_deg: float, collimator_deg: float, x_mm: Floats, y_mm: Floats
    ) -> tuple[Floats, Floats]:
        """At points of the collimator's frame: the targets' weight, and the share that the organs allow."""
        gantry, turn = np.radians([gantry_deg, collimator_deg])
        across_mm, along_mm = (
            x_mm * np.cos(turn) - y_mm * np.sin(turn),
            x_mm * np.sin(turn) + y_mm * np.cos(turn),
        )

        def thickness(structure: Floats) -> Floats:
            x, y, z, a, b, c, _ = structure
            centre, half = (
                x * np.cos(gantry) - z * np.sin(gantry),
                np.hypot(a * np.cos(gantry), c * np.sin(gantry)),
            )
            inside = 1 - ((across_mm - centre) / half) ** 2 - ((along_mm - y) / b) ** 2
            return np.asarray(np.sqrt(np.maximum(inside, 0)))

        target = np.max([t[6] * (thickness(t) > 0) for t in self._targets], axis=0)
        return target, np.prod([1 - organ[6] * thickness(organ) for organ in self._organs], axis=0)
