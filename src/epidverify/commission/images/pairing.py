"""Which beam each commissioning image shows: a plan's, or the open field that its header describes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from epidverify.convert.cleaning import clean
from epidverify.core.beams import open_field
from epidverify.core.criteria import Tolerances
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.match import ContentSimilarity, Matching, match_images
from epidverify.match.header_check import check_headers
from epidverify.predict.dose import field_grid, predict_dose
from epidverify.predict.generic import generic_model


@dataclass(frozen=True, eq=False)
class Pair:
    """An open field that only its header describes has no `plan_uid`."""

    beam: Beam
    image: StoredImage
    plan_uid: str = ""


@dataclass(frozen=True)
class Unused:
    file: str
    reason: str


@dataclass
class Pairing:
    by_quality: dict[BeamQuality, list[Pair]] = field(default_factory=lambda: defaultdict(list))
    unused: list[Unused] = field(default_factory=list)


def pair_images(inventory: Inventory, pairings: Mapping[str, int]) -> Pairing:
    """Every repeat is used. Before the panel's scale is known, only an image's shape can match it."""
    similarity = ContentSimilarity(_generic_dose, _signal_as_dose, absolute=False)
    matching = match_images(
        inventory.plans, inventory.images, similarity=similarity, pairings=pairings, equal_in_order=True
    )
    pairs, unused = whole_deliveries(inventory, matching)
    pairing = Pairing(unused=unused)
    for pair in pairs:
        stated = (pair.beam.quality, pair.image.acquisition.quality)
        if quality := next((quality for quality in stated if quality and quality.fff is not None), None):
            pairing.by_quality[quality].append(pair)
        else:
            reason = "no file says whether the beam is flattened: give --quality, as in 6x or 6fff"
            pairing.unused.append(Unused(pair.image.acquisition.source.name, reason))
    return pairing


def whole_deliveries(inventory: Inventory, matching: Matching) -> tuple[list[Pair], list[Unused]]:
    """The images that show all of a known beam, as planned, and why the other files do not."""
    pairs, unused = [], [Unused(problem.name, problem.reason) for problem in inventory.problems]

    def leave(image: StoredImage, reason: str) -> None:
        unused.append(Unused(image.acquisition.source.name, reason))

    for plan, match in ((each.plan, beam) for each in matching.plans for beam in each.beams):
        for delivery in match.repeats:
            for image in delivery.images:
                if len(delivery.images) > 1:
                    leave(image, "it is part of an interrupted beam")
                elif wrong := [
                    check
                    for check in check_headers(match.beam, [[image.acquisition]], Tolerances())
                    if check.is_objection
                ]:
                    leave(image, wrong[0].text)
                else:
                    pairs.append(Pair(match.beam, image, plan.uid))
    known_plans = {plan.uid for plan in inventory.plans}
    for unmatched in matching.unmatched:
        facts = unmatched.image.acquisition
        if facts.plan_uid in known_plans:
            leave(unmatched.image, unmatched.reason)
        elif facts.jaws_x_mm and facts.jaws_y_mm and facts.meterset_mu and facts.quality:
            angle_deg = round(facts.collimator_deg or 0, 1)
            beam = open_field(facts.quality, facts.jaws_x_mm, facts.jaws_y_mm, facts.meterset_mu, angle_deg)
            pairs.append(Pair(beam, unmatched.image))
        else:
            lacking = "its header lacks the jaws, MU or quality of an open field, so it needs its plan"
            leave(unmatched.image, f"{unmatched.reason}; {lacking}")
    return pairs, unused


def _generic_dose(beam: Beam) -> Dose:
    return predict_dose(beam, generic_model(beam.quality, beam.layers), field_grid(beam, 2.0))


def _signal_as_dose(image: StoredImage) -> Dose:
    signal = clean(image.load()).rebinned(2.0)
    return Dose(signal.grid, signal.values, signal.masked)
