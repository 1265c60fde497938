"""Where the beam axis really lands on the panel, by gantry angle."""

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.image import Acquisition
from epidverify.core.plan import Beam

Harmonics = tuple[float, float, float, float, float]
HARMONIC_NAMES = ("mean", "cos g", "sin g", "cos 2g", "sin 2g")


def harmonics(gantry_deg: Floats) -> Floats:
    """One row of the terms in HARMONIC_NAMES for each angle."""
    g = np.radians(gantry_deg)
    return np.column_stack([np.ones_like(g), np.cos(g), np.sin(g), np.cos(2 * g), np.sin(2 * g)])


def _over_the_mu(beam: Beam) -> Floats:
    mu = (np.arange(720) + 0.5) / 720 * beam.meterset_mu
    return harmonics(np.interp(mu, beam.cumulative_mu, beam.gantry_deg))


def delivery_harmonics(beam: Beam | None, acquisition: Acquisition) -> Floats:
    """The terms for one image: at the header's angle for a static beam, else the plan's, weighted by MU."""
    if beam is not None and (beam.is_arc or acquisition.gantry_deg is None):
        return np.asarray(_over_the_mu(beam).mean(axis=0))
    if acquisition.gantry_deg is None:
        return np.asarray(np.eye(len(HARMONIC_NAMES))[0])
    return np.asarray(harmonics(np.array([acquisition.gantry_deg]))[0])


class PanelOffset(Record):
    """How far a field appears from where the header puts it, at the isocentre."""

    x_mm: Harmonics = (0.0, 0.0, 0.0, 0.0, 0.0)
    y_mm: Harmonics = (0.0, 0.0, 0.0, 0.0, 0.0)

    def during(self, beam: Beam | None, acquisition: Acquisition) -> tuple[float, float]:
        terms = delivery_harmonics(beam, acquisition)
        return float(terms @ self.x_mm), float(terms @ self.y_mm)

    def variance_during(self, beam: Beam) -> tuple[float, float]:
        """In mm², along x and y. It blurs the image of an arc."""
        if not beam.is_arc:
            return 0.0, 0.0
        terms = _over_the_mu(beam)
        return float(np.var(terms @ self.x_mm)), float(np.var(terms @ self.y_mm))
