"""Whether a delivery's images are of this linac, this patient and this plan."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime, time, timedelta

from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Criteria
from epidverify.core.image import Acquisition
from epidverify.core.plan import Plan
from epidverify.machine.machine import Machine

_LINAC, _PATIENT, _DATE = CheckKind("linac"), CheckKind("patient"), CheckKind("date")
# The imager and the planning system each have a clock, and one may miss summer time.
_CLOCKS_DIFFER = timedelta(hours=1, minutes=10)


def identity_checks(
    plan: Plan, images: Sequence[Acquisition], machine: Machine, criteria: Criteria
) -> list[Check]:
    return [_linac(images, machine), _patient(plan, images), _date(plan, images, criteria.image_older_days)]


def _linac(images: Sequence[Acquisition], machine: Machine) -> Check:
    names = [image.machine_name for image in images]
    if other := next((name for name in names if name.strip() and not machine.is_called(name)), None):
        return _LINAC.review(
            "other_linac",
            f"the image was taken on {other}, and the machine is {machine.name}",
            "use that linac's machine or, if it is the same linac, add the name to the machine's other names",
            image_linac=other,
            machine=machine.name,
        )
    if not all(name.strip() for name in names):
        return _LINAC.not_checked("not_in_header", "the image does not name its linac")
    return _LINAC.passed("same_linac", f"the image was taken on {names[-1]}", image_linac=names[-1])


def _patient(plan: Plan, images: Sequence[Acquisition]) -> Check:
    """Matching has refused any image with another ID. The other patient's name is not shown."""
    is_known = True
    for image in images:
        has_id, is_referenced = bool(image.patient.id and plan.patient.id), image.plan_uid == plan.uid
        own, planned = _words(image.patient.name), _words(plan.patient.name)
        if not (has_id and is_referenced) and not (_is_among(own, planned) or _is_among(planned, own)):
            return _PATIENT.review(
                "other_patient_name",
                f"{image.source.name} has another patient's name than the plan",
                "export this patient's own image",
                file=image.source.name,
            )
        is_known &= has_id or is_referenced or sum(len(word) > 1 for word in own & planned) > 1
    if is_known:
        return _PATIENT.passed("same_patient", "the image is of the plan's patient")
    return _PATIENT.not_checked("not_in_header", "the image and the plan share no patient's ID or full name")


def _words(name: str) -> set[str]:
    """Systems differ in case, accents, punctuation and the order of a name's parts."""
    letters = (c for c in unicodedata.normalize("NFKD", name.casefold()) if not unicodedata.combining(c))
    return set(re.findall(r"[^\s^=,.\-_]+", "".join(letters).replace("'", "")))


def _is_among(words: set[str], others: set[str]) -> bool:
    """An initial stands for any of the other words."""
    initials = {word[0] for word in others - words}
    return words <= others | initials


def _date(plan: Plan, images: Sequence[Acquisition], most_days: int) -> Check:
    """An image that does not reference its plan may be of an earlier plan that looks alike."""
    unreferenced = [image for image in images if image.plan_uid != plan.uid]
    if not unreferenced:
        return _DATE.passed("plan_referenced", "the image references this plan")
    times = [image.taken_at for image in unreferenced if image.taken_at]
    if plan.changed_on and times:
        first, changed = min(times), datetime.combine(plan.changed_on, plan.changed_time or time.min)
        older_days = (plan.changed_on - first.date()).days
        if older_days > most_days or (not most_days and changed - first > _CLOCKS_DIFFER):
            return _DATE.review(
                "image_older_than_plan",
                f"the image is of {first:%Y-%m-%d %H:%M}, before the plan's last change on {plan.changed_on}"
                + (f" at {plan.changed_time:%H:%M}" if plan.changed_time else ""),
                "deliver the plan as it is now",
                older_days=older_days,
            )
    latest = plan.changed_on and datetime.combine(plan.changed_on, plan.changed_time or time.max)
    if not latest or len(times) < len(unreferenced) or min(times) < latest:
        text = "the image does not reference the plan, and the dates do not show that it is the later"
        return _DATE.not_checked("no_date", text)
    return _DATE.passed("taken_after_plan", "the image is not older than the plan")
