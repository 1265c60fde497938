"""Matching images to beams with a machine's help, which makes the doses that content is compared by."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from epidverify.core.errors import MachineError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.match import ContentSimilarity, Matching, match_images
from epidverify.match.belonging import same_patient
from epidverify.match.content import Thumbnails
from epidverify.match.logs import with_logs
from epidverify.predict.choice import panel_view_for
from epidverify.predict.dose import field_grid, predict_dose
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import measure_image, quality_of

# The prediction here only tells the beams apart, for which less than the narrowest leaf is enough.
_SPACING_MM = 2.0


def match_files(
    inventory: Inventory,
    pairings: Mapping[str, int],
    config: Configuration,
    *,
    equal_in_order: bool = False,
    thumbnails: Thumbnails | None = None,
) -> Matching:
    """As `match_images`. `thumbnails` are those that were made beforehand, as by a batch's workers."""

    def measured(image: StoredImage) -> Dose:
        return rough_dose(image, likely_quality(image, inventory.plans, config), config)

    matching = match_images(
        inventory.plans,
        inventory.images,
        inventory.problems,
        similarity=ContentSimilarity(partial(rough_prediction, config=config), measured, made=thumbnails),
        pairings=pairings,
        equal_in_order=equal_in_order,
        session_hours=config.criteria.session_hours,
    )
    return with_logs(matching, inventory.logs, inventory.problems, config.criteria.session_hours)


def rough_prediction(beam: Beam, config: Configuration) -> Dose:
    model = panel_view_for(config.machine, quality_of(beam, (), config), beam)
    return predict_dose(beam, model, field_grid(beam, _SPACING_MM))


def rough_dose(image: StoredImage, quality: BeamQuality, config: Configuration) -> Dose:
    return measure_image(image, quality, None, config.analytic_only()).dose


def likely_quality(image: StoredImage, plans: Sequence[Plan], config: Configuration) -> BeamQuality:
    """Good enough to recognise an image that states none. It is judged with its own beam's."""
    for plan in plans:
        for beam in plan.beams if same_patient(image.acquisition.patient.id, plan.patient.id) else ():
            with suppress(MachineError):
                return quality_of(beam, [image], config)
    return quality_of(None, [image], config)
