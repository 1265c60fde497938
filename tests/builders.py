"""Small made-up beams for tests."""

from dataclasses import replace
from functools import cache

import numpy as np

from epidverify.core.plan import Beam, LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.formats.plans.read import read_plan

SIX_MV = BeamQuality(6, False)
MILLENNIUM = np.concatenate([np.arange(-200, -100, 10), np.arange(-100, 100, 5), np.arange(100, 201, 10)])


def make_beam(
    banks=None,
    mu=100.0,
    jaws_x=(-50, 50),
    jaws_y=(-50, 50),
    collimator=0.0,
    gantry=0.0,
    boundaries=MILLENNIUM,
    number=1,
    quality=SIX_MV,
):
    """`banks` is (X1, X2), each broadcast to control points × pairs; `mu` is total or cumulative."""
    points = len(mu) if np.ndim(mu) else max([2, *(len(b) for b in banks or () if np.ndim(b) == 2)])

    def each_point(values, *shape):
        return None if values is None else np.broadcast_to(np.asarray(values, float), (points, *shape))

    pairs = len(boundaries) - 1
    layers = () if banks is None else (LeafLayer("x", boundaries, *(each_point(b, pairs) for b in banks)),)
    return Beam(
        number=number,
        name=f"Beam {number}",
        machine_name="Linac",
        quality=quality,
        cumulative_mu=np.asarray(mu, float) if np.ndim(mu) else np.linspace(0, mu, points),
        gantry_deg=each_point(gantry),
        collimator_deg=each_point(collimator),
        jaws_x_mm=each_point(jaws_x, 2),
        jaws_y_mm=each_point(jaws_y, 2),
        layers=layers,
    )


def l_shaped_beam(collimator=30.0, **options):
    """In the collimator frame: a foot at x 10..70, y 10..30, and a stem at x 10..30, y 30..90."""
    centres = (MILLENNIUM[:-1] + MILLENNIUM[1:]) / 2
    bank2 = np.select([(centres > 10) & (centres < 30), (centres > 30) & (centres < 90)], [70.0, 30.0], -20.0)
    bank1 = np.where(bank2 > 0, 10.0, -20.0)
    return make_beam((bank1, bank2), jaws_x=(0, 80), jaws_y=(0, 100), collimator=collimator, **options)


@cache
def real_plan(path):
    """A plan of the public set, whose files never change. Many tests read them all."""
    return read_plan(path)


def times(beam, factor):
    return replace(beam, cumulative_mu=beam.cumulative_mu * factor)
