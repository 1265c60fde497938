"""The model for a beam, from a machine."""

from epidverify.core.errors import MachineError
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel
from epidverify.machine.machine import Machine, Mlc
from epidverify.predict.generic import with_typical_leaves


def model_for(machine: Machine, quality: BeamQuality, beam: Beam) -> BeamModel:
    """Refuses another MLC than the commissioned one. Where no plan has shown one, its leaves are typical."""
    model, mlc = machine.qualities[str(quality)].beam, Mlc.of(beam)
    if machine.mlc is None:
        return with_typical_leaves(model, quality, beam.layers)
    if mlc and not mlc.is_like(machine.mlc):
        raise MachineError(
            f"the plan's MLC ({mlc}) is not the commissioned one ({machine.mlc}): use that linac's machine"
        )
    return model


def panel_view_for(machine: Machine, quality: BeamQuality, beam: Beam) -> BeamModel:
    """The model that predicts what the analytic converter makes of the beam's image alone."""
    model, calibration = model_for(machine, quality, beam), machine.qualities[str(quality)].calibration
    return calibration.panel.seen(model, beam.meterset_mu) if calibration else model
