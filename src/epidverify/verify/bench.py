"""A machine set up to give the two doses of a beam, on the same points."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from epidverify.compare.diagnosis.predictions import Predictions
from epidverify.compare.diagnosis.scene import Scene
from epidverify.convert.choice import Conversion, Converters
from epidverify.convert.cleaning import clean
from epidverify.core.errors import MachineError
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition, StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.machine.machine import Machine
from epidverify.machine.spread import Spread
from epidverify.match import ContentSimilarity, Matching, match_images
from epidverify.match.content import Thumbnails
from epidverify.match.ledger import Slot, same_patient
from epidverify.predict.choice import model_for
from epidverify.predict.dose import MARGIN_MM, field_grid, predict_dose
from epidverify.predict.fluence import field_box
from epidverify.verify.result import ImageFile, JudgedImage, ModelUsed

_MATCHING_SPACING_MM = 2.0


@dataclass(frozen=True, eq=False)
class Measurement:
    """The doses are in the gantry frame: the panel's offset has been taken out."""

    dose: Dose
    analytic: Dose
    image: JudgedImage
    conversion: Conversion


@dataclass(frozen=True)
class Bench:
    """`quality` is the user's choice, if any."""

    machine: Machine
    quality: BeamQuality | None = None
    converters: Converters = field(default_factory=Converters)

    @property
    def qualities(self) -> list[BeamQuality]:
        return list(map(BeamQuality.parse, self.machine.qualities))

    def analytic_only(self) -> "Bench":
        return replace(self, converters=Converters())

    def quality_of(self, beam: Beam | None, images: Sequence[StoredImage] = ()) -> BeamQuality:
        stated = [beam.quality if beam else None, *(image.acquisition.quality for image in images)]
        # In a plan of several energies, the user's word is about the beams of its own.
        energies = {quality.energy_mv for quality in stated if quality}
        applies = self.quality is not None and energies <= {self.quality.energy_mv}
        return self.machine.quality_for(*stated, self.quality if applies else None)

    def model_used(self, quality: BeamQuality) -> ModelUsed:
        model = self.machine.qualities[str(quality)]
        return ModelUsed(
            quality=str(quality),
            sha256=model.sha256,
            commissioned_at=model.commissioned_at,
            rests_on=model.beam.rests_on,
            dose_is_nominal=model.beam.dose_is_nominal,
            simulated=model.calibration is not None and model.calibration.simulated,
        )

    def measure(self, image: StoredImage, quality: BeamQuality, beam: Beam | None) -> Measurement:
        """The beam gives the gantry angles for the panel's offset. The converter never sees it."""
        facts = image.acquisition
        offset = self.machine.calibration(quality, facts).offset
        cleaned = clean(image.load())
        conversion = self.converters.convert(self.machine, quality, cleaned, facts)
        x_mm, y_mm = offset.during(beam, facts)
        record = JudgedImage(
            **image_file(facts).model_dump(),
            machine_name=facts.machine_name,
            simulated=facts.simulated,
            distance_mm=facts.sid_mm,
            panel_offset_mm=(x_mm, y_mm),
            repaired_pixels=cleaned.repaired_pixels,
            masked_pixels=cleaned.masked_pixels,
        )
        dose, analytic = (each.shifted(-x_mm, -y_mm) for each in (conversion.dose, conversion.analytic))
        return Measurement(dose, analytic, record, conversion)

    def predict(self, beam: Beam, quality: BeamQuality, measured: Grid) -> Dose:
        """On the measured points, and beyond them as far as the field reaches, so that coverage is honest."""
        grid, _ = measured.extended_to(field_box(beam).grown(MARGIN_MM))
        return predict_dose(beam, model_for(self.machine, quality, beam), grid)

    def scene(
        self,
        beam: Beam,
        quality: BeamQuality,
        predicted: Dose,
        measured: Dose,
        kept: Predictions | None = None,
    ) -> Scene:
        calibration = self.machine.qualities[str(quality)].calibration
        offset = calibration.offset if calibration else None
        return Scene.of(beam, model_for(self.machine, quality, beam), predicted, measured, offset, kept)

    def spread(self, quality: BeamQuality) -> Spread:
        calibration = self.machine.qualities[str(quality)].calibration
        return calibration.spread if calibration else Spread()

    def rough_prediction(self, beam: Beam) -> Dose:
        model = model_for(self.machine, self.quality_of(beam), beam)
        return predict_dose(beam, model, field_grid(beam, _MATCHING_SPACING_MM))

    def rough_dose(self, image: StoredImage, quality: BeamQuality) -> Dose:
        return self.analytic_only().measure(image, quality, None).dose

    def match(
        self,
        inventory: Inventory,
        pairings: Mapping[str, int],
        equal_in_order: bool = False,
        thumbnails: Thumbnails | None = None,
    ) -> Matching:
        def measured(image: StoredImage) -> Dose:
            return self.rough_dose(image, self.likely_quality(image, inventory.plans))

        similarity = ContentSimilarity(self.rough_prediction, measured, made=thumbnails)
        return match_images(
            inventory.plans,
            inventory.images,
            inventory.problems,
            similarity=similarity,
            pairings=pairings,
            equal_in_order=equal_in_order,
        )

    def likely_quality(self, image: StoredImage, plans: Sequence[Plan]) -> BeamQuality:
        """Good enough to recognise an image that states none. It is judged with its own beam's."""
        for plan in plans:
            for beam in plan.beams if same_patient(image.acquisition.patient.id, plan) else ():
                with suppress(MachineError):
                    return self.quality_of(beam, [image])
        return self.quality_of(None, [image])


def image_file(facts: Acquisition) -> ImageFile:
    return ImageFile(file=facts.source.name, sha256=facts.source.sha256, taken_at=facts.taken_at)


def beams_by_image(matching: Matching) -> dict[StoredImage, Slot]:
    """Every matched image's beam, whether or not it is of the latest delivery."""
    return {
        image: Slot(plan.plan, match.beam)
        for plan in matching.plans
        for match in plan.beams
        for delivery in match.repeats
        for image in delivery.images
    }
