"""The patient's part of one plan's verification. The engine is loaded only for a plan that needs it."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from epidverify.core.checks import Check
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import Progress
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel
from epidverify.match import Delivery
from epidverify.predict.choice import model_for
from epidverify.verify.configuration import Configuration
from epidverify.verify.delivery import CheckedDelivery
from epidverify.verify.measure import quality_of
from epidverify.verify.patient.files import DELIVERED_DOSE, NO_BODY, NO_DOSE, PLANNING_DOSE, not_checked
from epidverify.verify.patient.maps import PatientMaps
from epidverify.verify.patient.records import PatientDose

if TYPE_CHECKING:
    from epidverify.verify.patient.delivered import DeliveredBeam

ShowPatient = Callable[[PatientDose, PatientMaps], None]


class InPatient:
    """Keeps what the dose in the patient needs of each beam, so that no beam's planes need be kept."""

    def __init__(self, plan: Plan, config: Configuration) -> None:
        self._plan, self._config = plan, config
        self._qualities: dict[int, BeamQuality] = {}
        self._deliveries: dict[int, DeliveredBeam] = {}

    def keep(self, beam: Beam, delivery: Delivery, checked: CheckedDelivery) -> None:
        self._qualities[beam.number] = checked.doses.quality
        if not self._config.patient.is_empty:
            from epidverify.verify.patient.delivered import delivered_beam

            # The delivered dose then says that this beam is missing.
            with suppress(EpidVerifyError, ValueError):
                self._deliveries[beam.number] = delivered_beam(beam, delivery, checked, self._config)

    def checks(
        self, show: ShowPatient | None, progress: Progress
    ) -> tuple[tuple[Check, ...], PatientDose | None]:
        plan, config = self._plan, self._config
        if config.patient.is_empty and not any(plan.planning.of(beam).point_dose for beam in plan.beams):
            return (not_checked(PLANNING_DOSE, NO_DOSE), not_checked(DELIVERED_DOSE, NO_BODY)), None
        from epidverify.verify.patient.stage import patient_outcome

        limits = config.criteria.patient
        try:
            found = patient_outcome(
                plan, config.patient, self._model_of, config.body, limits, self._deliveries, progress
            )
        except (MemoryError, ArithmeticError, ValueError, IndexError, RuntimeError) as error:
            # Files that no check here foresaw must neither cost the beams their verdicts, nor pass.
            text = f"the dose in the patient could not be calculated ({type(error).__name__}: {error})"
            return (PLANNING_DOSE.review("crashed", text, "check it by other means, and report this"),), None
        if show and found.dose and found.maps:
            show(found.dose, found.maps)
        return found.checks, found.dose

    def _model_of(self, beam: Beam) -> BeamModel:
        """An image may have settled a quality that the plan leaves open."""
        quality = self._qualities.get(beam.number) or quality_of(beam, (), self._config)
        return model_for(self._config.machine, quality, beam)
