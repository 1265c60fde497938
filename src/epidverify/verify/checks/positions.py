"""Each place of the panel is a giving of the beam. A join keeps one image where two overlap."""

from collections.abc import Callable, Iterator, Sequence

from epidverify.core.checks import Check, CheckKind, Outcome
from epidverify.core.criteria import Criteria, PatchLimits, Verdict
from epidverify.core.errors import EpidVerifyError
from epidverify.match import Delivery
from epidverify.verify.checks.commissioning import COMMISSIONING
from epidverify.verify.checks.dose import COVERAGE, PATCH, UNPLANNED
from epidverify.verify.verdict import decide, verdict_of

POSITION = CheckKind("panel_position")
# The joined images, or the latest delivery, answer for the model and for what one image did not see.
_NOT_OF_THE_DELIVERY = (COVERAGE.name, COMMISSIONING.name)
_OFF_THE_PANEL = ("high_dose_not_covered", "not_fitted")


def against_delivery(checks: Sequence[Check]) -> list[Check]:
    """The gravest checks that speak against the delivery itself."""
    own = [check for check in checks if check.name not in _NOT_OF_THE_DELIVERY]
    verdict = decide(own)[0]
    return [check for check in own if verdict_of(check) == verdict != Verdict.PASS]


def position_checks(
    delivery: Delivery, checks_of: Callable[[Delivery], Sequence[Check]], criteria: Criteria
) -> Iterator[Check]:
    """Where images were joined, one check for each position, judged alone on all that it saw.

    Near its edge a panel reads a few percent low, so only a gross fault counts there.
    """
    for parts in delivery.positions if len(delivery.positions) > 1 else ():
        file = parts[-1].acquisition.source.name
        which = f"the image at one panel position ({file})"
        try:
            whole, inner = (checks_of(Delivery((parts,), without_edge=cut)) for cut in (False, True))
        except EpidVerifyError as error:
            text = f"{which} could not be judged alone ({error})"
            yield POSITION.review("position_not_judged", text, "deliver the beam there again", file=file)
            continue
        checks = [check for check in inner if not _is_of_the_unseen(check, criteria)]
        checks += [check for check in whole if _is_gross(check, criteria.patches)]
        if not (against := against_delivery(checks)):
            yield POSITION.passed("passed", f"{which} passed alone", file=file)
            continue
        worst = against[0]
        answer = POSITION.failed if worst.outcome == Outcome.FAILED else POSITION.review
        text = f"{which} did not pass alone ({worst.text})"
        codes = tuple(dict.fromkeys(check.code for check in against))
        yield answer("position_did_not_pass", text, worst.next_step, file=file, codes=codes)


def _is_of_the_unseen(check: Check, criteria: Criteria) -> bool:
    """The scatter that the panel missed leaves a faint slope, which a fit cannot put down to anything."""
    peak_percent = check.values.get("value") if check.code == "unexplained" else None
    is_faint = isinstance(peak_percent, float) and abs(peak_percent) < criteria.tolerances.unexplained_percent
    return is_faint or check.code in _OFF_THE_PANEL


def _is_gross(check: Check, limits: PatchLimits) -> bool:
    is_severe = check.name == PATCH.name and check.values.get("above_gamma") == limits.severe_gamma
    return is_severe or check.name == UNPLANNED.name
