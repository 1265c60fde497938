"""A small panel, and beams for it, on which the paper's U-net trains in seconds."""

import numpy as np
from builders import MILLENNIUM, make_beam
from clinic import Clinic

from epidverify.core.grid import Grid

PIXELS = Grid(-63.5, -63.5, 1, 1, 128, 128)


def small_clinic(folder):
    return Clinic(folder, pixels=PIXELS)


def square(side_mm, **options):
    half = (-side_mm / 2, side_mm / 2)
    return make_beam(jaws_x=half, jaws_y=half, **options)


def modulated(seed, number=1):
    """Off centre, with leaves that move."""
    random = np.random.default_rng(seed)
    shape = (2, len(MILLENNIUM) - 1)
    banks = random.uniform(-26, -8, shape).round(1), random.uniform(2, 18, shape).round(1)
    return make_beam(banks, round(random.uniform(60, 100)), (-30, 22), (-15, 25), number=number)
