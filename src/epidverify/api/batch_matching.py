"""Matching a whole archive as one, with the doses that matching by content needs made by the workers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from epidverify.api.executor import Executor, JobError
from epidverify.api.plan_job import Settings, working_in
from epidverify.core.errors import EpidVerifyError, MachineError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import Progress
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.match import Matching, match_images
from epidverify.match.content import Thumbnail, thumbnail_of
from epidverify.match.ledger import same_patient
from epidverify.verify.bench import Bench


def match_archive(
    bench: Bench, inventory: Inventory, settings: Settings, executor: Executor, progress: Progress
) -> tuple[Matching, dict[Plan, str]]:
    """The same as `Bench.match`, and the plans whose matching a crash has put in doubt, with its cause."""
    pairings = settings.options.pairings
    beams, images = _compared(inventory, pairings)
    jobs: dict[Beam | StoredImage, tuple[Any, ...]] = {beam: (settings, beam, None) for beam in beams}
    for image in images:
        with suppress(MachineError):  # which matching meets again, and reports
            jobs[image] = settings, image, bench.likely_quality(image, inventory.plans)
    made: dict[Beam | StoredImage, Thumbnail | str] = {}
    doubted: dict[Plan, str] = {}
    for outcome in executor.run(_thumbnail, jobs, "Matching images with beams", progress):
        made[outcome.key] = str(outcome.error) if outcome.error else outcome.result()
        if isinstance(outcome.error, JobError) and isinstance(outcome.key, Beam):
            # A beam that drops out of the comparison would leave its image to a look-alike.
            owner = next(plan for plan in inventory.plans if outcome.key in plan.beams)
            cause = f"its images could not be compared with {owner.source.name}: {outcome.error}"
            rivals = (plan for plan in inventory.plans if same_patient(owner.patient.id, plan))
            doubted |= {plan: cause for plan in rivals if not beams.keys().isdisjoint(plan.beams)}
    return bench.match(inventory, pairings, thumbnails=made), doubted


def _compared(
    inventory: Inventory, pairings: Mapping[str, int]
) -> tuple[dict[Beam, None], dict[StoredImage, None]]:
    """What matching would compare, from a run in which no comparison succeeds."""
    beams: dict[Beam, None] = {}
    images: dict[StoredImage, None] = {}

    def note(beam: Beam, image: StoredImage) -> float:
        beams[beam] = images[image] = None
        raise EpidVerifyError

    match_images(inventory.plans, inventory.images, inventory.problems, similarity=note, pairings=pairings)
    return beams, images


def _thumbnail(settings: Settings, of: Beam | StoredImage, quality: BeamQuality) -> Thumbnail:
    with working_in(settings) as verifier:
        bench = verifier.judge.bench
        return thumbnail_of(
            bench.rough_prediction(of) if isinstance(of, Beam) else bench.rough_dose(of, quality)
        )
