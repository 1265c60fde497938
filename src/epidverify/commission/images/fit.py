"""Fitting one beam quality to its images, leaving out those that cannot be right."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from epidverify.commission.images.assessment import Assessment, assess
from epidverify.commission.images.held_out import held_out_spread
from epidverify.commission.images.observation import Observation, aperture_of, observe
from epidverify.commission.images.pairing import Pair
from epidverify.commission.images.parameters import Models, parameters
from epidverify.commission.images.priors import has_arm_backscatter, prior_head, prior_panel, unit_correction
from epidverify.commission.images.solver import Solution, solve
from epidverify.commission.images.start import first_guess, ghosting_mu, panel_rotation_deg
from epidverify.commission.images.summary import FittedValue, leaves_in_water, summarised
from epidverify.commission.panel_checks import PanelCheck, check_panel
from epidverify.commission.water_view import beam_in_water, known_response, with_chamber_leaves
from epidverify.convert.cleaning import CleanImage, clean
from epidverify.core.criteria import Verdict
from epidverify.core.errors import InputError
from epidverify.core.plan import LeafLayer
from epidverify.core.progress import Progress
from epidverify.core.quality import BeamQuality
from epidverify.core.threads import thread_pool
from epidverify.machine.beam import BeamModel
from epidverify.machine.machine import DISTANCE_TOLERANCE_MM, Calibration, CommissioningRecord
from epidverify.machine.offset import PanelOffset
from epidverify.machine.panel import PanelModel
from epidverify.machine.spread import Spread
from epidverify.predict.dose import reference_gy_per_mu, with_reference_dose
from epidverify.predict.generic import with_typical_leaves

_LARGEST_ROTATION_DEG = 1.0
_MOST_FITS = 3


@dataclass(frozen=True, eq=False)
class ImageFit:
    beam: BeamModel
    calibration: Calibration
    values: tuple[FittedValue, ...]
    images: tuple[Assessment, ...]
    checks: tuple[PanelCheck, ...]


def fit_images(
    pairs: Sequence[Pair],
    quality: BeamQuality,
    beam: BeamModel,
    mlc: Sequence[LeafLayer],
    offset: PanelOffset,
    progress: Progress,
) -> ImageFit:
    """`beam` and `offset` are the priors, but the leaves start as is typical of the machine's `mlc`.

    The beam's reference dose is kept, and so are its other doses in a tank if they rest on beam data.
    """
    cleaned = {}
    for done, pair in enumerate(pairs):
        progress(f"Reading the {quality} images", done, len(pairs))
        cleaned[pair] = clean(pair.image.load())
    used, layers = list(pairs), max((pair.beam.layers for pair in pairs), key=len)
    # The images are fitted with the beam as the panel sees it. Its view in water follows afterwards.
    response = known_response(quality, layers)
    start = with_typical_leaves(beam, quality, mlc)
    if not any(pair.beam.layers and pair.beam.is_modulated for pair in pairs):
        # Still fields do not show the leaves, so they can neither replace nor contradict the chamber.
        start = with_chamber_leaves(start, quality, mlc)
    seen = prior_head(response.seen(start), layers)
    for _ in range(_MOST_FITS):
        observations, prior = _prepared({pair: cleaned[pair] for pair in used}, quality, seen, offset)
        free = parameters(prior, observations, has_arm_backscatter(observations[0].acquisition))
        solution = solve(observations, free, prior, progress, f"Fitting {quality} to {len(used)} images")
        scaled = with_reference_dose(solution.models.beam, reference_gy_per_mu(beam))
        solution = replace(solution, models=solution.models.model_copy(update={"beam": scaled}))
        assessments = _assessed(cleaned, used, solution, progress)
        wrong = sorted(
            (pair for pair in used if assessments[pair].cannot_be_right),
            key=lambda pair: -assessments[pair].statistics.mean_gamma,
        )
        if all(assessments[pair].misfit for pair in used) and not wrong:
            break
        if not wrong:
            apertures = defaultdict(list)
            for place, pair in enumerate(used):
                apertures[aperture_of(pair.beam)].append(place)
            fitted = {pair: cleaned[pair] for pair in used}
            spread = held_out_spread(fitted, list(apertures.values()), solution, progress)
            checks = check_panel(each.seen for each in assessments.values() if each.seen)
            record = CommissioningRecord(
                images=len(used),
                modulated_images=sum(bool(pair.beam.layers) and pair.beam.is_modulated for pair in used),
                misfit_images=sum(assessments[pair].misfit is not None for pair in used),
                left_out_images=len(pairs) - len(used),
                failed_panel_checks=tuple(check.name for check in checks if check.verdict == Verdict.FAIL),
                apertures=len(apertures),
            )
            in_water, response = beam_in_water(scaled, beam, quality, layers)
            calibration = _calibration(solution.models, observations, spread, record)
            panel = calibration.panel.model_copy(update={"spectrum": response})
            return ImageFit(
                beam=in_water.model_copy(update={"rests_on": _rests_on(beam, len(used))}),
                calibration=calibration.model_copy(update={"panel": panel}),
                values=(*summarised(free, prior, solution), *leaves_in_water(in_water, quality, layers)),
                images=tuple(assessments.values()),
                checks=checks,
            )
        # A wrong image also drags right ones off, so only the worst go at first.
        worst_gamma = assessments[wrong[0]].statistics.mean_gamma
        wrong = [pair for pair in wrong if assessments[pair].statistics.mean_gamma > 0.5 * worst_gamma]
        used = [pair for pair in used if pair not in wrong]
        if 2 * len(used) <= len(pairs):
            break
    misfits = "; ".join(f"{each.file} ({each.misfit})" for each in assessments.values() if each.misfit)
    raise InputError(
        f"{quality}: too few images agree with each other and their plans to commission from: {misfits}. "
        "Check that each was delivered whole, and give the plan of any field that leaves shaped"
    )


def _rests_on(prior: BeamModel, images: int) -> str:
    if prior.from_beam_data:
        return prior.rests_on
    return f"{images} portal image{'s' * (images > 1)}, and a generic model for the dose in water"


def _prepared(
    cleaned: dict[Pair, CleanImage], quality: BeamQuality, beam: BeamModel, offset: PanelOffset
) -> tuple[list[Observation], Models]:
    repeats = Counter(aperture_of(pair.beam) for pair in cleaned)

    def observed(panel: PanelModel) -> list[Observation]:
        def one(pair: Pair) -> Observation:
            return observe(
                pair.beam, pair.image.acquisition, cleaned[pair], panel, repeats[aperture_of(pair.beam)]
            )

        with thread_pool() as pool:
            return list(pool.map(one, cleaned))

    first = next(iter(cleaned))
    panel = prior_panel(beam, quality, first.image.acquisition, cleaned[first].signal.grid)
    observations = observed(panel)
    prior = first_guess(observations, Models(beam=beam, panel=panel, offset=offset))
    rotation_deg = panel_rotation_deg(observations, prior)
    if abs(rotation_deg) > _LARGEST_ROTATION_DEG:
        # More than a panel's mounting explains, so it is left to show as a misfit.
        rotation_deg = 0.0
    found = {
        "rotation_deg": rotation_deg,
        "flood_correction": unit_correction(observations),
        "ghosting_mu": ghosting_mu(observations),
    }
    panel = prior.panel.model_copy(update=found)
    return observed(panel), prior.model_copy(update={"panel": panel})


def _assessed(
    cleaned: dict[Pair, CleanImage], used: list[Pair], solution: Solution, progress: Progress
) -> dict[Pair, Assessment]:
    own = dict(zip(used, solution.own, strict=True))
    assessments = {}
    with thread_pool() as pool:
        pending = {
            pair: pool.submit(assess, pair, image, solution.models, own.get(pair))
            for pair, image in cleaned.items()
        }
        for done, (pair, assessment) in enumerate(pending.items()):
            progress("Checking the fit", done, len(cleaned))
            assessments[pair] = assessment.result()
    return assessments


def _calibration(
    models: Models, observations: Sequence[Observation], spread: Spread, record: CommissioningRecord
) -> Calibration:
    distances_mm: list[float] = []
    for sid_mm in np.sort([observation.acquisition.sid_mm for observation in observations]):
        if not distances_mm or sid_mm - distances_mm[-1] > DISTANCE_TOLERANCE_MM / 2:
            distances_mm.append(round(float(sid_mm)))
    return Calibration(
        panel=models.panel,
        offset=models.offset,
        spread=spread,
        distances_mm=tuple(distances_mm),
        simulated=any(observation.acquisition.simulated for observation in observations),
        record=record,
    )
