"""The work of a verification as jobs: the doses that matching compares, and then each plan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from epidverify.core.errors import MachineError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.jobs.executor import Executor, JobError
from epidverify.jobs.input_lists import program_inputs
from epidverify.match import Matching, PlanMatch
from epidverify.match.belonging import same_patient
from epidverify.match.content import Thumbnail, thumbnail_of
from epidverify.match.matching import left_to_content
from epidverify.report.verification import Pages, log_pictures_of, pages_of, patient_picture_of, picture_of
from epidverify.verify.configuration import Configuration
from epidverify.verify.maps import BeamMaps
from epidverify.verify.match import likely_quality, match_files, rough_dose, rough_prediction
from epidverify.verify.patient.during_verify import ShowPatient
from epidverify.verify.patient.maps import PatientMaps
from epidverify.verify.patient.records import PatientDose
from epidverify.verify.plan import ShowBeam, verify_matched_plan
from epidverify.verify.result import BeamResult, PlanResult


@dataclass(frozen=True)
class SoftwareAndModels:
    """The software and the trained models as they were when a batch began. `machine` is absolute."""

    machine: Path
    inputs: Sequence[str]

    def check(self) -> None:
        if program_inputs(self.machine) != self.inputs:
            raise JobError(
                "a trained model or the software is not as when the batch began: run it again with --resume. "
                "On a cluster, every worker needs the same versions and the same files at the same paths"
            )


def match_in_jobs(
    inventory: Inventory,
    pairings: Mapping[str, int],
    config: Configuration,
    executor: Executor,
    progress: Progress,
) -> tuple[Matching, dict[Plan, str]]:
    """The matching of all files as one, and the plans that a crash in it has put in doubt, with its cause."""
    beams, images = left_to_content(inventory.plans, inventory.images, inventory.problems, pairings)
    analytic = config.analytic_only()
    jobs: dict[Beam | StoredImage, tuple[object, ...]] = {beam: (beam, None, analytic) for beam in beams}
    for image in images:
        with suppress(MachineError):  # which matching meets again, and reports
            jobs[image] = image, likely_quality(image, inventory.plans, config), analytic
    made: dict[Beam | StoredImage, Thumbnail | str] = {}
    doubted: dict[Plan, str] = {}
    for job in executor.run(_thumbnail, jobs, "Matching images with beams", progress):
        made[job.key] = str(job.error) if job.error else job.result()
        if isinstance(job.error, JobError) and isinstance(job.key, Beam):
            # A beam that drops out of the comparison would leave its image to a look-alike.
            owner = next(plan for plan in inventory.plans if job.key in plan.beams)
            cause = f"its images could not be compared with {owner.source.name}: {job.error}"
            rivals = (plan for plan in inventory.plans if same_patient(owner.patient.id, plan.patient.id))
            doubted |= {plan: cause for plan in rivals if not jobs.keys().isdisjoint(plan.beams)}
    return match_files(inventory, pairings, config, thumbnails=made), doubted


def _thumbnail(of: Beam | StoredImage, quality: BeamQuality, config: Configuration) -> Thumbnail:
    return thumbnail_of(
        rough_prediction(of, config) if isinstance(of, Beam) else rough_dose(of, quality, config)
    )


@dataclass(frozen=True)
class PlanJob:
    """One plan to verify, perhaps in a worker.

    The functions among its fields cannot travel, and serve only in the command's own process.
    """

    match: PlanMatch
    config: Configuration
    with_pages: bool
    expected: SoftwareAndModels | None = None
    on_maps: ShowBeam | None = None
    progress: Progress = silent
    on_patient_maps: ShowPatient | None = None
    on_log_pictures: Callable[[Mapping[int, bytes]], None] | None = None

    def run(self) -> tuple[PlanResult, Pages | None]:
        """Verify the plan, and draw its report. Of each beam's maps, only the picture is kept."""
        if self.expected:
            self.expected.check()
        pictures = {}
        patient_picture: bytes | None = None

        def show(beam: BeamResult, maps: BeamMaps) -> None:
            if self.with_pages:
                pictures[beam.number] = picture_of(beam, maps)
            if self.on_maps:
                self.on_maps(beam, maps)

        def show_patient(dose: PatientDose, maps: PatientMaps) -> None:
            nonlocal patient_picture
            if self.with_pages:
                patient_picture = patient_picture_of(dose, maps)
            if self.on_patient_maps:
                self.on_patient_maps(dose, maps)

        result = verify_matched_plan(self.match, self.config, show, self.progress, show_patient)
        if self.on_log_pictures:
            self.on_log_pictures(log_pictures_of(result, self.match))
        if not self.with_pages:
            return result, None
        return result, pages_of(result, pictures, log_pictures_of(result, self.match), patient_picture)
