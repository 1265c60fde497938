"""A beam and its image, made into a training example."""

from epidverify.convert.cleaning import clean
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.core.readings import Readings
from epidverify.learn.examples import Example
from epidverify.machine.machine import Machine
from epidverify.predict.choice import model_for
from epidverify.predict.dose import predict_dose

_TARGET_SPACING_MM = 0.5


def example_of(
    machine: Machine,
    quality: BeamQuality,
    plan: str,
    beam: Beam,
    image: PortalImage,
    target: Readings | None = None,
) -> Example:
    """`target` is in the gantry frame. Without one, it is the predicted dose all over the panel."""
    facts, cleaned = image.acquisition, clean(image)
    offset = machine.calibration(quality, facts).offset
    x_mm, y_mm = offset.during(beam, facts)
    if target is None:
        panel = Grid.covering(cleaned.signal.grid.box.grown(2.0), _TARGET_SPACING_MM)
        predicted = predict_dose(beam, model_for(machine, quality, beam), panel.shifted(-x_mm, -y_mm))
        target = Readings(predicted, _TARGET_SPACING_MM)
    return Example(
        facts.source.name,
        plan,
        beam,
        cleaned,
        facts,
        (x_mm, y_mm),
        target.shifted(x_mm, y_mm),
        offset.variance_during(beam),
    )
