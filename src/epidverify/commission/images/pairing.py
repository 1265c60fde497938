"""Which beam each commissioning image shows: a plan's, or the open field that its header describes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from epidverify.convert.cleaning import clean
from epidverify.core.criteria import Tolerances
from epidverify.core.delivery import open_field
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.match import ContentSimilarity, match_images
from epidverify.match.header_check import check_headers
from epidverify.predict.dose import field_grid, predict_dose
from epidverify.predict.generic import generic_model


@dataclass(frozen=True, eq=False)
class Pair:
    beam: Beam
    image: StoredImage


@dataclass(frozen=True)
class Unused:
    file: str
    reason: str


@dataclass
class Pairing:
    by_quality: dict[BeamQuality, list[Pair]] = field(default_factory=lambda: defaultdict(list))
    unused: list[Unused] = field(default_factory=list)

    def add(self, beam: Beam, image: StoredImage) -> None:
        stated = [quality for quality in (beam.quality, image.acquisition.quality) if quality]
        quality = next((quality for quality in stated if quality.fff is not None), None)
        if quality is None:
            self.leave(image, "no file says whether the beam is flattened: give --quality, as in 6x or 6fff")
        else:
            self.by_quality[quality].append(Pair(beam, image))

    def leave(self, image: StoredImage, reason: str) -> None:
        self.unused.append(Unused(image.acquisition.source.name, reason))


def pair_images(inventory: Inventory, pairings: Mapping[str, int]) -> Pairing:
    """Every repeat is used. Before the panel's scale is known, only an image's shape can match it."""
    similarity = ContentSimilarity(_generic_dose, _signal_as_dose, absolute=False)
    matching = match_images(
        inventory.plans, inventory.images, similarity=similarity, pairings=pairings, equal_in_order=True
    )
    pairing = Pairing(unused=[Unused(problem.name, problem.reason) for problem in inventory.problems])
    for match in (beam for plan in matching.plans for beam in plan.beams):
        for delivery in match.repeats:
            for image in delivery.images:
                if len(delivery.images) > 1:
                    pairing.leave(image, "it is part of an interrupted beam")
                elif objections := check_headers(match.beam, [[image.acquisition]], Tolerances()).objections:
                    pairing.leave(image, objections[0].reason)
                else:
                    pairing.add(match.beam, image)
    known_plans = {plan.uid for plan in inventory.plans}
    for unmatched in matching.unmatched:
        facts = unmatched.image.acquisition
        if facts.plan_uid in known_plans:
            pairing.leave(unmatched.image, unmatched.reason)
        elif facts.jaws_x_mm and facts.jaws_y_mm and facts.meterset_mu and facts.quality:
            angle_deg = round(facts.collimator_deg or 0, 1)
            beam = open_field(facts.quality, facts.jaws_x_mm, facts.jaws_y_mm, facts.meterset_mu, angle_deg)
            pairing.add(beam, unmatched.image)
        else:
            lacking = "its header lacks the jaws, MU or quality of an open field, so it needs its plan"
            pairing.leave(unmatched.image, f"{unmatched.reason}; {lacking}")
    return pairing


def _generic_dose(beam: Beam) -> Dose:
    return predict_dose(beam, generic_model(beam.quality, beam.layers), field_grid(beam, 2.0))


def _signal_as_dose(image: StoredImage) -> Dose:
    signal = clean(image.load()).rebinned(2.0)
    return Dose(signal.grid, signal.values, signal.masked)
