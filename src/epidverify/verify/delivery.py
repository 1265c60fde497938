"""Running every check on one delivery of a beam."""

from dataclasses import dataclass, replace

from epidverify.compare.statistics import Comparison
from epidverify.core.checks import Check, Outcome
from epidverify.core.errors import ComparisonError
from epidverify.core.plan import Beam, Plan
from epidverify.diagnose.diagnosis import Diagnosis, PriorKnowledge, diagnose
from epidverify.diagnose.fit_data import Predictions
from epidverify.match import Delivery
from epidverify.match.header_check import check_headers, trusted_mu
from epidverify.verify.checks.absolute_dose import absolute_dose_check, correction_checks
from epidverify.verify.checks.commissioning import LEAVES_NOT_COMMISSIONED, commissioning_check
from epidverify.verify.checks.converter import SecondOpinion, second_opinion
from epidverify.verify.checks.dose import comparison_checks, uncorrected_dose_check
from epidverify.verify.checks.energy import energy_check
from epidverify.verify.checks.findings import FIT, finding_checks
from epidverify.verify.checks.gantry import as_delivered, gantry_checks
from epidverify.verify.checks.identity import identity_checks
from epidverify.verify.checks.positions import position_checks
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import DeliveryDoses, fit_data_of, measure_and_predict, without_shift
from epidverify.verify.scoring import GammaReference


@dataclass(frozen=True, eq=False)
class CheckedDelivery:
    """The checks, and what they were made from. The measured dose was scored against `gamma_reference`."""

    checks: tuple[Check, ...]
    doses: DeliveryDoses
    diagnosis: Diagnosis
    gamma_reference: GammaReference
    comparison: Comparison
    opinion: SecondOpinion


def check_delivery(
    plan: Plan,
    planned: Beam,
    delivery: Delivery,
    config: Configuration,
    predictions: Predictions | None = None,
) -> CheckedDelivery:
    """Measure, predict, fit, compare and check. A new check of a delivery joins the list at the end.

    Raises an EpidVerifyError if the images give no dose. Deliveries of one beam may share `predictions`.
    """
    machine, criteria = config.machine, config.criteria

    # Measure and predict.
    beam = as_delivered(planned, delivery, criteria)
    doses = measure_and_predict(beam, delivery, config)
    headers = [[image.acquisition for image in parts] for parts in delivery.positions]

    # Fit what differed. The fit must first know whether the prediction can be trusted.
    commissioning = commissioning_check(machine.qualities[str(doses.quality)], beam, criteria.model)
    energy = energy_check(beam, delivery, doses, config)
    known = PriorKnowledge(
        delivered_mu=trusted_mu(headers[-1]) if len(set(map(trusted_mu, headers))) == 1 else None,
        energy=energy.outcome == Outcome.PASSED,
        leaves=commissioning.code != LEAVES_NOT_COMMISSIONED,
        model_holds=not (energy.is_objection or commissioning.is_objection),
    )
    diagnosis, of_fit = _fitted(beam, doses, known, config, predictions)
    if diagnosis.shift_mm:
        doses = without_shift(doses, diagnosis.shift_mm, beam, machine)

    # Compare the doses.
    gamma_reference = GammaReference.of(
        doses.predicted, config.reference.for_beam(planned, doses.quality) if config.reference else None
    )
    comparison = gamma_reference.compare(doses.measured, doses.analytic, criteria)
    gap_percent = diagnosis.gap_effect_percent

    # Check.
    of_dose = comparison_checks(comparison, criteria, gap_percent)
    if doses.drift:
        of_dose.append(uncorrected_dose_check(comparison, doses.drift.factor, criteria.dose))
    if not known.leaves and beam.is_modulated:
        of_dose = [_on_typical_leaves(check) for check in of_dose]
    opinion = second_opinion(
        doses.images, gamma_reference.dose, gamma_reference.scorable(doses.analytic), criteria, gap_percent
    )
    simulated = all(each.image.simulated for each in doses.images)
    brief = replace(config, finds_detectable=False)
    checks = (
        *identity_checks(plan, [image.acquisition for image in delivery.images], machine, criteria),
        commissioning,
        absolute_dose_check(machine.qualities[str(doses.quality)], beam, doses.predicted),
        *correction_checks(doses),
        energy,
        *of_fit,
        *of_dose,
        *gamma_reference.checks(doses.measured, simulated, machine.criteria, gap_percent),
        *opinion.checks,
        *check_headers(beam, headers, criteria.tolerances),
        *gantry_checks(planned, delivery, criteria),
        *position_checks(
            delivery, lambda alone: check_delivery(plan, planned, alone, brief).checks, criteria
        ),
    )
    return CheckedDelivery(checks, doses, diagnosis, gamma_reference, comparison, opinion)


def _fitted(
    beam: Beam,
    doses: DeliveryDoses,
    known: PriorKnowledge,
    config: Configuration,
    predictions: Predictions | None,
) -> tuple[Diagnosis, list[Check]]:
    """Without a fit, a beam keeps its gamma but cannot pass.

    The fit takes the analytic dose: its sigmas were found with it, and no training has shaped it.
    """
    spread = config.machine.spread(doses.quality)
    try:
        data = fit_data_of(
            beam, doses.quality, doses.panel_view, doses.image_alone, config.machine, predictions
        )
        diagnosis = diagnose(data, spread, config.criteria, known, config.finds_detectable)
    except ComparisonError as error:
        return Diagnosis(), [FIT.review("not_fitted", str(error), "move the panel under the field")]
    if not known.model_holds:
        text = "no cause was sought, since the prediction itself may be wrong"
        return diagnosis, [FIT.not_checked("model_in_doubt", text)]
    return diagnosis, finding_checks(diagnosis.findings)


def _on_typical_leaves(check: Check) -> Check:
    """With leaves that were never commissioned, a poor gamma is no proof of a wrong delivery."""
    if not check.is_objection:
        return check
    step = "commission the leaves before you judge the delivery by this"
    return check.model_copy(update={"outcome": Outcome.REVIEW, "next_step": step})
