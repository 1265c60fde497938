"""What a beam's image, fit and log say that the patient would have been given."""

from contextlib import suppress
from dataclasses import dataclass, replace

from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam
from epidverify.core.planes import Fluence
from epidverify.diagnose.causes import delivered
from epidverify.machine.machine import Machine
from epidverify.match import Delivery
from epidverify.patient.beam_model import unexplained_fluence
from epidverify.predict.choice import model_for, panel_view_for
from epidverify.verify.checks.gantry import GANTRY, as_delivered, gantry_checks
from epidverify.verify.configuration import Configuration
from epidverify.verify.delivery import CheckedDelivery
from epidverify.verify.measure import DeliveryDoses
from epidverify.verify.patient.records import Spread

# An image in water cannot show what these do in a patient.
_UNSEEN = {GANTRY.name: "was given at another gantry angle", "energy": "may have had another energy"}


@dataclass(frozen=True, eq=False)
class DeliveredBeam:
    """A beam as the log or the fit says that it was given, and the fluence that its image shows beyond that.

    `lacks` says what this leaves out, if anything. The dose can then ask for a review, but cannot pass.
    """

    beam: Beam
    extra: Fluence
    spread: Spread
    lacks: str = ""


def delivered_beam(
    planned: Beam, delivery: Delivery, checked: CheckedDelivery, config: Configuration
) -> DeliveredBeam:
    """The image has the last word on how much went where. The log or the fit only say at which angle."""
    named, imaged = checked.diagnosis.named, as_delivered(planned, delivery, config.criteria)
    logged = None
    # A beam that was measured with the gantry collapsed will treat at its planned angles.
    if imaged is planned and delivery.logs:
        with suppress(EpidVerifyError):  # The log's own check reports it.
            logged = delivery.as_logged()
    beam = logged or delivered(planned, named.values, named.stuck_mm)
    imaged = beam if imaged is planned else delivered(imaged, named.values, named.stuck_mm)
    is_explained = bool(named.stuck_mm) or any(cause.kind != "shift" for cause in named.freed)
    spread: Spread = "log" if logged else "findings" if is_explained else "planned_fluence"
    objected = {check.name for check in checked.checks if check.is_objection}
    # A log accounts for a wrong angle only if it has the angle that the image states.
    if logged and not any(check.is_objection for check in gantry_checks(logged, delivery, config.criteria)):
        objected.discard(GANTRY.name)
    lacks = next((text for name, text in _UNSEEN.items() if name in objected), "")
    if checked.comparison.statistics.coverage_percent < config.criteria.coverage_percent:
        lacks = "did not fit on the panel"
    extra = _beyond(imaged, checked.doses, config.machine)
    return DeliveredBeam(beam, extra, spread if planned.is_arc else "one_angle", lacks)


def _beyond(beam: Beam, doses: DeliveryDoses, machine: Machine) -> Fluence:
    """The analytic dose was corrected for the planned beam's leakage, which a faulty beam does not have."""
    if doses.measured is not doses.analytic:
        return unexplained_fluence(doses.measured, beam, model_for(machine, doses.quality, beam))
    window = doses.predicted.grid.place_of(doses.analytic.grid)
    seen = replace(doses.analytic, gy=doses.analytic.gy - (doses.predicted.gy - doses.panel_view.gy)[window])
    return unexplained_fluence(seen, beam, panel_view_for(machine, doses.quality, beam))
