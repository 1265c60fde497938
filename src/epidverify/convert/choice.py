"""The converter for an image, from a machine."""

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.converter import Converter
from epidverify.core.errors import MachineError
from epidverify.core.image import Acquisition
from epidverify.core.quality import BeamQuality
from epidverify.machine.machine import Machine


def converter_for(
    machine: Machine, quality: BeamQuality, acquisition: Acquisition, name: str | None = None
) -> Converter:
    """Refuses an image from a panel or a distance that was not commissioned."""
    if name not in (None, "analytic"):
        raise MachineError(f"the machine has no converter '{name}' for {quality}: it has 'analytic'")
    calibration = machine.calibration(quality, acquisition)
    return AnalyticConverter(machine.qualities[str(quality)].beam, calibration.panel)
