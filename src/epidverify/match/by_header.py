"""Matching by what the header or the user says. MU, jaws and angles play no part: the verdict checks them."""

import re
from collections.abc import Sequence

from epidverify.core.image import StoredImage
from epidverify.core.plan import Plan
from epidverify.match.belonging import same_patient
from epidverify.match.ledger import Claim, Ledger, Slot, name_of, same_quality, slots_of

_CHECK_QUALITY = "look in the linac's record for the energy, and deliver the beam as planned"
_GIVE_PLAN = "give its plan too, if it is to be verified"


def match_by_header(
    image: StoredImage, plans: Sequence[Plan], paired: int | None, ledger: Ledger
) -> list[Slot]:
    """Record the image's beam, or why it has none. Where only its content can say, return the candidates."""
    facts = image.acquisition
    own = [plan for plan in plans if same_patient(facts.patient.id, plan.patient.id)]
    referenced = [plan for plan in own if plan.uid == (facts.given_to_plan_uid or facts.plan_uid)]
    if not own:
        ledger.reject(
            image, f"no plan was given for its patient, {facts.patient.id or 'who has no ID'}", _GIVE_PLAN
        )
    elif paired is not None:
        _match_as_paired(image, referenced or own, paired, ledger)
    elif facts.plan_uid and not referenced:
        others = any(plan.uid == facts.plan_uid for plan in plans)
        whose = "belongs to another patient" if others else "is not among the files"
        ledger.reject(image, f"it references the plan {facts.plan_uid}, which {whose}", _GIVE_PLAN)
    else:
        return _match_by_reference(image, referenced or own, ledger)
    return []


def _match_as_paired(image: StoredImage, plans: list[Plan], number: int, ledger: Ledger) -> None:
    facts, slots = image.acquisition, [slot for slot in slots_of(plans) if slot.beam.number == number]
    if len(slots) == 1:
        differs = facts.beam_number not in (None, number) or facts.plan_uid not in (None, slots[0].plan.uid)
        note = f"{name_of(image)} was paired by the user, against its header" if differs else None
        _claim(slots[0], Claim(image, "user", note=note), ledger)
    elif slots:
        reason = f"it is paired with beam {number}, which several plans have"
        ledger.reject(image, reason, "give one plan at a time", slots)
    else:
        reason = f"it is paired with beam {number}, which is not a beam that can be evaluated"
        ledger.reject(image, reason, "correct the pairing", slots_of(plans), blocks=False)


def _match_by_reference(image: StoredImage, plans: list[Plan], ledger: Ledger) -> list[Slot]:
    facts, slots = image.acquisition, slots_of(plans)
    numbered = [slot for slot in slots if slot.beam.number == facts.beam_number]
    labelled = [slot for slot in slots if facts.plan_uid and _names(facts.label, slot.beam.name)]
    excluded = [beam for plan in plans for beam in plan.excluded if beam.number == facts.beam_number]
    if len(labelled) == 1 and labelled != numbered:
        # A C-series can write the wrong number, and labels the image with the right beam's name.
        note = (
            f"{name_of(image)} references beam {facts.beam_number}, but its label, {facts.label}, "
            f"names beam {labelled[0].beam.number}"
        )
        _claim(labelled[0], Claim(image, "header", note=None if facts.beam_number is None else note), ledger)
    elif len(numbered) == 1 and not excluded and (facts.plan_uid or len(plans) == 1):
        _claim(numbered[0], Claim(image, "header"), ledger)
    elif excluded and not numbered:
        reason = f"it is of beam {excluded[0].number}, which is left out: {excluded[0].reason}"
        ledger.reject(image, reason, "")
    elif facts.plan_uid and len(slots) == 1 and not plans[0].excluded:
        _claim(slots[0], Claim(image, "header", note=unknown_number_note(image, slots[0])), ledger)
    elif candidates := [slot for slot in numbered or slots if same_quality(image, slot.beam)]:
        return candidates
    else:
        reason = f"no beam that can be evaluated has its quality, {facts.quality or 'unstated'}"
        ledger.reject(image, reason, _CHECK_QUALITY, slots if facts.plan_uid else ())
    return []


def unknown_number_note(image: StoredImage, slot: Slot) -> str | None:
    number = image.acquisition.beam_number
    return None if number in (None, slot.beam.number) else f"{name_of(image)} references beam {number}"


def _claim(slot: Slot, claim: Claim, ledger: Ledger) -> None:
    facts = claim.image.acquisition
    if same_quality(claim.image, slot.beam):
        ledger.claims[slot].append(claim)
    else:
        reason = f"it was taken at {facts.quality}, but {slot} is {slot.beam.quality}"
        own = [slot] if facts.plan_uid or claim.method == "user" else []
        ledger.reject(claim.image, reason, _CHECK_QUALITY, own, is_of_beam=True)


def _names(label: str, beam_name: str) -> bool:
    """Varian's label is the beam's name, with or without counters such as "-1_1_17"."""
    wordy = any(character.isalpha() for character in beam_name)
    return wordy and re.fullmatch(re.escape(beam_name) + r"(-\d+_[\d_]*)?", label) is not None
