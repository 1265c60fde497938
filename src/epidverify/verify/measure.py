"""The measured and the predicted dose of a delivery, on the same points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from epidverify.compare.background import background_gy
from epidverify.convert.choice import Conversion
from epidverify.convert.cleaning import clean
from epidverify.convert.correction import corrected
from epidverify.core.arrays import Floats
from epidverify.core.criteria import Criteria
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition, StoredImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.threads import thread_pool
from epidverify.diagnose.fit_data import FitData, Predictions
from epidverify.machine.machine import Machine
from epidverify.match import Delivery, dose_of
from epidverify.predict.choice import model_for, panel_view_for
from epidverify.predict.dose import MARGIN_MM, predict_dose
from epidverify.predict.fluence import field_box
from epidverify.verify.configuration import Configuration
from epidverify.verify.result import Drift, ImageFile, JudgedImage


@dataclass(frozen=True, eq=False)
class ConvertedImage:
    """One image as dose, by the chosen converter and by the analytic one, without the panel's offset."""

    dose: Dose
    analytic: Dose
    image: JudgedImage
    conversion: Conversion


@dataclass(frozen=True, eq=False)
class DeliveryDoses:
    """The points of the measured and the analytic dose are among the predicted dose's.

    All have been corrected for `drift`, and for a background whose mean is `background_gy`. `image_alone` is
    the analytic dose without its correction from the plan, and `panel_view` is the prediction of that.
    """

    quality: BeamQuality
    predicted: Dose
    measured: Dose
    analytic: Dose
    panel_view: Dose
    image_alone: Dose
    images: tuple[ConvertedImage, ...]
    drift: Drift | None
    background_gy: float

    @property
    def correction_gy(self) -> Floats:
        return self.analytic.gy - self.image_alone.gy


def measure_and_predict(beam: Beam, delivery: Delivery, config: Configuration) -> DeliveryDoses:
    """Raises an EpidVerifyError if the images give no dose, or the machine was not commissioned for them."""
    quality = quality_of(beam, delivery.images, config)
    drift = config.drift.drift_for(delivery.images[-1], quality) if config.drift else None
    converted = {image: measure_image(image, quality, beam, config) for image in delivery.images}

    def whole(dose_in: Callable[[ConvertedImage], Dose]) -> Dose:
        dose = dose_of(delivery, lambda image: dose_in(converted[image]))
        return replace(dose, gy=dose.gy * drift.factor) if drift else dose

    alone = whole(lambda image: image.analytic)
    # A learned converter gives the dose in water by itself. It cannot be mixed with one that does not.
    learned = (
        whole(lambda image: image.dose) if all(each.conversion.model for each in converted.values()) else None
    )
    predicted, panel_view = _both_predictions(alone.grid, beam, quality, config.machine)
    dark_gy = _dark_gy(panel_view, alone, beam, quality, config.machine, config.criteria)
    alone = replace(alone, gy=alone.gy - dark_gy)
    learned = learned and replace(learned, gy=learned.gy - dark_gy)
    analytic = corrected(alone, predicted, panel_view, sag_mm2(beam, quality, config.machine))
    images = tuple(converted.values())
    return DeliveryDoses(
        quality,
        predicted,
        learned or analytic,
        analytic,
        panel_view,
        alone,
        images,
        drift,
        float(dark_gy.mean()),
    )


def without_shift(
    doses: DeliveryDoses, shift_mm: tuple[float, float], beam: Beam, machine: Machine
) -> DeliveryDoses:
    """The doses of a field that appeared this far from its place on the panel."""
    measured, alone = (
        dose.shifted(-shift_mm[0], -shift_mm[1]) for dose in (doses.measured, doses.image_alone)
    )
    predicted, panel_view = _both_predictions(alone.grid, beam, doses.quality, machine)
    analytic = corrected(alone, predicted, panel_view, sag_mm2(beam, doses.quality, machine))
    return replace(
        doses,
        predicted=predicted,
        measured=analytic if doses.measured is doses.analytic else measured,
        analytic=analytic,
        panel_view=panel_view,
        image_alone=alone,
    )


def _dark_gy(
    panel_view: Dose, alone: Dose, beam: Beam, quality: BeamQuality, machine: Machine, criteria: Criteria
) -> Floats:
    open_field_gy = beam.meterset_mu * machine.qualities[str(quality)].beam.gy_per_fluence_mu
    return background_gy(panel_view, alone, open_field_gy, criteria.corrections.background_percent)


def sag_mm2(beam: Beam, quality: BeamQuality, machine: Machine) -> tuple[float, float]:
    calibration = machine.qualities[str(quality)].calibration
    return calibration.offset.variance_during(beam) if calibration else (0.0, 0.0)


def quality_of(beam: Beam | None, images: Sequence[StoredImage], config: Configuration) -> BeamQuality:
    """The one commissioned quality that agrees with the plan, the images and the user."""
    stated = [beam.quality if beam else None, *(image.acquisition.quality for image in images)]
    # In a plan of several energies, the user's word is about the beams of its own.
    energies, chosen = {quality.energy_mv for quality in stated if quality}, config.read.quality
    return config.machine.quality_for(*stated, chosen if chosen and energies <= {chosen.energy_mv} else None)


def measure_image(
    image: StoredImage, quality: BeamQuality, beam: Beam | None, config: Configuration
) -> ConvertedImage:
    """The beam gives the gantry angles for the panel's offset. The converter never sees it."""
    header = image.acquisition
    x_mm, y_mm = config.machine.calibration(quality, header).offset.during(beam, header)
    cleaned = clean(image.load())
    conversion = config.converters.convert(config.machine, quality, cleaned, header)
    record = JudgedImage(
        file=header.source.name,
        sha256=header.source.sha256,
        taken_at=header.taken_at,
        machine_name=header.machine_name,
        simulated=header.simulated,
        distance_mm=header.sid_mm,
        panel_offset_mm=(x_mm, y_mm),
        repaired_pixels=cleaned.repaired_pixels,
        masked_pixels=cleaned.masked_pixels,
    )
    dose, analytic = (each.shifted(-x_mm, -y_mm) for each in (conversion.dose, conversion.analytic))
    return ConvertedImage(dose, analytic, record, conversion)


def dose_in_water(image: ConvertedImage, quality: BeamQuality, beam: Beam | None, machine: Machine) -> Dose:
    """One image's dose. With its beam, the analytic converter's is corrected as in a verification."""
    if beam is None or image.conversion.model:
        return image.dose
    predicted, panel_view = _both_predictions(image.dose.grid, beam, quality, machine)
    dark_gy = _dark_gy(panel_view, image.dose, beam, quality, machine, machine.criteria)
    return corrected(
        replace(image.dose, gy=image.dose.gy - dark_gy),
        predicted,
        panel_view,
        sag_mm2(beam, quality, machine),
    )


def predict_around(measured: Grid, beam: Beam, quality: BeamQuality, machine: Machine) -> Dose:
    """On the measured points, and beyond them as far as the field reaches, so that coverage is honest."""
    grid, _ = measured.extended_to(field_box(beam).grown(MARGIN_MM))
    return predict_dose(beam, model_for(machine, quality, beam), grid)


def panel_view_around(measured: Grid, beam: Beam, quality: BeamQuality, machine: Machine) -> Dose:
    """What the analytic converter should make of the image alone, on the points of `predict_around`."""
    grid, _ = measured.extended_to(field_box(beam).grown(MARGIN_MM))
    return predict_dose(beam, panel_view_for(machine, quality, beam), grid)


def _both_predictions(measured: Grid, beam: Beam, quality: BeamQuality, machine: Machine) -> list[Dose]:
    if panel_view_for(machine, quality, beam) == model_for(machine, quality, beam):
        return [predict_around(measured, beam, quality, machine)] * 2
    with thread_pool() as pool:
        views = (predict_around, panel_view_around)
        return list(pool.map(lambda view: view(measured, beam, quality, machine), views))


def fit_data_of(
    beam: Beam,
    quality: BeamQuality,
    predicted: Dose,
    measured: Dose,
    machine: Machine,
    predictions: Predictions | None = None,
) -> FitData:
    """The panel's view of the prediction, and the analytic dose of the image alone, as the fit takes them."""
    calibration = machine.qualities[str(quality)].calibration
    offset = calibration.offset if calibration else None
    return FitData.of(beam, panel_view_for(machine, quality, beam), predicted, measured, offset, predictions)


def image_file(header: Acquisition) -> ImageFile:
    return ImageFile(file=header.source.name, sha256=header.source.sha256, taken_at=header.taken_at)
