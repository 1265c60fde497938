"""Pairing dose files with beams: by the user's table, by the references in a file, or by content.

Content is compared with the prediction and never with an image, so a faulty delivery cannot choose its dose.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from epidverify.core.errors import EpidVerifyError
from epidverify.formats.doses.beam_doses import BeamDose, DoseFile
from epidverify.match.belonging import same_patient
from epidverify.match.dose_content import CLOSE, NotPairedError, Recipient, by_content, checked_score, leads
from epidverify.match.dose_likeness import difference, probe_of
from epidverify.match.dose_table import DoseRow

Method = Literal["table", "references", "content"]
_METHODS: tuple[Method, ...] = ("table", "references", "content")


@dataclass(frozen=True, eq=False)
class PairedDose:
    """`margin` is the lead in likeness over the next beam, where content decided."""

    file: DoseFile
    dose: BeamDose
    method: Method
    likeness: float
    margin: float | None = None


@dataclass(frozen=True, eq=False)
class Refusal:
    """`meant_for` is empty where the file's beam is unknown. `reason` does not repeat the name."""

    file: DoseFile
    reason: str
    meant_for: tuple[Recipient, ...] = ()


@dataclass
class DosePairing:
    paired: dict[Recipient, PairedDose] = field(default_factory=dict)
    refusals: list[Refusal] = field(default_factory=list)


def pair_doses(
    files: Sequence[DoseFile], recipients: Sequence[Recipient], table: Mapping[str, Sequence[DoseRow]]
) -> DosePairing:
    """`table` has the rows of each file that it names. A beam that it names takes no other file."""
    pairing, claims = DosePairing(), defaultdict[Recipient, list[PairedDose]](list)
    for file in files:
        try:
            for recipient, claim in _claims(file, recipients, table.get(file.source.name, ())):
                claims[recipient].append(claim)
        except NotPairedError as refused:
            pairing.refusals.append(Refusal(file, refused.reason, refused.meant_for))
    patients = {file.source.name: file.patient_id for file in files}
    reserved = {
        each
        for name, rows in table.items()
        for row in rows
        for each in _named(row, recipients)
        if same_patient(patients.get(name, ""), each.patient_id)
    }
    for recipient, rivals in claims.items():
        winner = _winner([c for c in rivals if c.method == "table" or recipient not in reserved])
        if winner:
            pairing.paired[recipient] = winner
        for claim in rivals:
            if claim is not winner:
                reason = _why_lost(claim, winner, rivals, recipient, recipient in reserved)
                pairing.refusals.append(Refusal(claim.file, reason, (recipient,)))
    return pairing


def _named(row: DoseRow, recipients: Sequence[Recipient]) -> list[Recipient]:
    return [each for each in recipients if row.names(each.plan_names, each.beam.number, each.images)]


def _claims(
    file: DoseFile, recipients: Sequence[Recipient], rows: Sequence[DoseRow]
) -> list[tuple[Recipient, PairedDose]]:
    own = [each for each in recipients if same_patient(file.patient_id, each.patient_id)]
    if not own:
        raise NotPairedError("it is of another patient")
    if file.plan_uid:
        own = _referenced(file, own)
    if rows:
        own = [each for row in rows for each in _tabled(row, recipients, own)]
    is_known = bool(rows or file.plan_uid)
    if not (fitting := [each for each in own if file.energy_mv in (None, each.beam.quality.energy_mv)]):
        raise NotPairedError(f"it is of another energy, {file.energy_mv:g} MV", own if is_known else ())
    try:
        dose = file.load(fitting[0].beam.sad_mm)
    except EpidVerifyError as error:
        raise NotPairedError(
            str(error).removeprefix(f"{file.source.name}: "), own if is_known else ()
        ) from None
    probe, margin = probe_of(dose.readings, file.is_array), None
    if not is_known:
        fitting, margin = by_content(probe, fitting)
    method: Method = "table" if rows else "references" if is_known else "content"
    return [
        (each, PairedDose(file, dose, method, checked_score(probe, each), margin))
        for each in dict.fromkeys(fitting)
    ]


def _referenced(file: DoseFile, recipients: Sequence[Recipient]) -> list[Recipient]:
    """A dose is of the beam that it references, and of the beam that this is a copy of, on a phantom."""
    numbered = [each for each in recipients if each.beam.number == file.beam_number]
    direct = [each for each in numbered if each.plan_uid == file.plan_uid]
    if file.beam is None:
        if not direct:
            raise NotPairedError(
                "it references another plan, or no beam of this one: add its plan, or remove it"
            )
        return direct
    equal = [each for each in recipients if difference(file.beam, each.beam) is None]
    if not equal:
        if likely := direct or [each for each in recipients if each.beam.name == file.beam.name] or numbered:
            cause = difference(file.beam, likely[0].beam)
            raise NotPairedError(
                f"it was calculated for a beam that {cause}: copy the plan's beam as it is", likely
            )
        raise NotPairedError("it was calculated for a beam that is not in the plan: remove it")
    if is_own_plan := [each for each in equal if each.plan_uid == file.plan_uid]:
        equal = [each for each in equal if each in direct or each not in is_own_plan]
    # Where a plan repeats an aperture, each copy has its own dose.
    with_number = {each.plan_uid for each in equal if each in numbered}
    return [each for each in equal if each in numbered or each.plan_uid not in with_number]


def _tabled(row: DoseRow, recipients: Sequence[Recipient], possible: Sequence[Recipient]) -> list[Recipient]:
    named, where = _named(row, recipients), f"line {row.row.line} of {row.row.file}"
    if not named:
        raise NotPairedError(f"{where} names no image or beam that is here: correct it")
    if not (agreeing := [each for each in named if each in possible]):
        raise NotPairedError(f"it says that it is of another patient, plan or beam than {where} does", named)
    if len({each.key for each in agreeing}) > 1:
        raise NotPairedError(f"{where} fits several beams: add the plan, or the image's folder", agreeing)
    return agreeing


def _winner(claims: Sequence[PairedDose]) -> PairedDose | None:
    """Likeness may set aside another beam's dose, but never chooses between two doses of one beam."""
    if not claims:
        return None
    best, *others = sorted(claims, key=lambda claim: (_METHODS.index(claim.method), -claim.likeness))
    rivals = [other for other in others if other.method == best.method and not _agree(best, other)]
    if best.method == "content":
        rivals = [r for r in rivals if r.likeness >= CLOSE or not leads(best.likeness, r.likeness)]
    return None if rivals else best


def _agree(first: PairedDose, second: PairedDose) -> bool:
    """As the sum of a plan's only beam does with that beam's own dose."""
    one, other = first.dose.readings.dose, second.dose.readings.dose
    return one.grid == other.grid and np.allclose(one.gy, other.gy, rtol=0, atol=1e-3 * one.gy.max())


def _why_lost(
    claim: PairedDose,
    winner: PairedDose | None,
    rivals: Sequence[PairedDose],
    recipient: Recipient,
    is_reserved: bool,
) -> str:
    if winner:
        return f"{winner.file.source.name} was taken for {recipient.title}"
    if is_reserved and claim.method != "table":
        return f"the table names another file for {recipient.title}"
    other = next(rival for rival in rivals if rival is not claim).file.source.name
    return f"it and {other} both claim {recipient.title}, and differ: remove one, or name one in a table"
