"""The signal that a fluence should leave on the panel."""

from dataclasses import replace

from epidverify.core.arrays import Floats
from epidverify.core.filtering import convolve
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.plan import Beam
from epidverify.core.planes import Fluence, Signal
from epidverify.machine.beam import BeamModel
from epidverify.machine.panel import PanelModel
from epidverify.predict.fluence import predict_fluence


def spread_in_panel(fluence: Fluence, model: PanelModel, acquisition: Acquisition, panel: Grid) -> Floats:
    """Fluence on the panel, blurred by its kernel, in MU. What misses the panel does not scatter into it."""
    spread = convolve(fluence.mu, fluence.grid, model.kernel(acquisition))
    return model.arm.added_to(spread, fluence.grid, acquisition, panel)


def predict_signal(
    beam: Beam,
    beam_model: BeamModel,
    panel_model: PanelModel,
    acquisition: Acquisition,
    panel: Grid,
    offset_mm: tuple[float, float] = (0.0, 0.0),
) -> Signal:
    """The image on the pixels `panel`, where the field appears `offset_mm` from its true place."""
    beam = replace(beam, collimator_deg=beam.collimator_deg + panel_model.rotation_deg)
    seen = panel_model.seen(beam_model, beam.meterset_mu)
    fluence = predict_fluence(
        beam, seen, panel.scaled(1 / panel_model.enlargement).shifted(-offset_mm[0], -offset_mm[1])
    )
    spread = spread_in_panel(Fluence(panel, fluence.mu), panel_model, acquisition, panel)
    kept = seen.gy_per_fluence_mu / beam_model.gy_per_fluence_mu / panel_model.fluence_scale
    signal = kept * spread * panel_model.response(panel, acquisition, panel)
    return Signal(panel, signal * panel_model.kept(signal / panel_model.open_signal_per_mu(acquisition)))
