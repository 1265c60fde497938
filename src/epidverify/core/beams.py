"""Beams made from other beams, or from a field size."""

from dataclasses import replace

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality


def at_moments(beam: Beam, moments: Floats) -> Beam:
    """The beam with new control points at these ascending, fractional control point indices."""
    lower = np.minimum(moments.astype(int), len(beam.cumulative_mu) - 2)

    def between(values: Floats) -> Floats:
        part = (moments - lower).reshape(-1, *[1] * (values.ndim - 1))
        return np.asarray(values[lower] + part * (values[lower + 1] - values[lower]))

    cumulative_mu = np.maximum.accumulate(between(beam.cumulative_mu))
    return replace(
        beam,
        cumulative_mu=cumulative_mu - cumulative_mu[0],
        gantry_deg=between(beam.gantry_deg),
        collimator_deg=between(beam.collimator_deg),
        jaws_x_mm=None if beam.jaws_x_mm is None else between(beam.jaws_x_mm),
        jaws_y_mm=None if beam.jaws_y_mm is None else between(beam.jaws_y_mm),
        layers=tuple(
            replace(layer, bank1_mm=between(layer.bank1_mm), bank2_mm=between(layer.bank2_mm))
            for layer in beam.layers
        ),
    )


def between_mu(beam: Beam, first_mu: float, last_mu: float) -> Beam:
    """The part of a beam between two readings of its meterset."""
    first, last = np.interp([first_mu, last_mu], beam.cumulative_mu, np.arange(len(beam.cumulative_mu)))
    return at_moments(beam, np.array([first, *range(int(first) + 1, int(np.ceil(last))), last]))


def is_step_and_shoot(beam: Beam) -> bool:
    """Whether leaves and jaws stand still whenever the beam is on, as they also do in a static field."""
    banks = [bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm)]
    tracks = [track for track in (*banks, beam.jaws_x_mm, beam.jaws_y_mm) if track is not None]
    return all(np.abs(np.diff(track, axis=0))[beam.step_mu > 0].max() < 0.1 for track in tracks)


def open_field(
    quality: BeamQuality,
    jaws_x_mm: tuple[float, float] = (-50.0, 50.0),
    jaws_y_mm: tuple[float, float] = (-50.0, 50.0),
    mu: float = 100.0,
    collimator_deg: float = 0.0,
) -> Beam:
    """A static field that only the jaws shape; by default the 100 mm reference square."""
    return Beam(
        number=0,
        name=f"{jaws_x_mm[1] - jaws_x_mm[0]:.0f}×{jaws_y_mm[1] - jaws_y_mm[0]:.0f} mm open",
        machine_name="",
        quality=quality,
        cumulative_mu=np.array([0.0, mu]),
        gantry_deg=np.zeros(2),
        collimator_deg=np.full(2, collimator_deg),
        jaws_x_mm=np.array([jaws_x_mm] * 2),
        jaws_y_mm=np.array([jaws_y_mm] * 2),
    )
