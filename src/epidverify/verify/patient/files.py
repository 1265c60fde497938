"""Which dose, structures and CT are a plan's. A file that may be another's is never taken for its own."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from epidverify.core.checks import Check, CheckKind
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient, Plan
from epidverify.core.structures import StructureSet
from epidverify.formats import limits
from epidverify.formats.discovery import Inventory, Problem, problem_with
from epidverify.formats.doses.read import StoredDose
from epidverify.formats.doses.write import MAKER
from epidverify.formats.files import InputFile
from epidverify.formats.patients.ct import ct_slice_header, slices_by_frame
from epidverify.formats.patients.structures import structure_set_header
from epidverify.match.belonging import same_patient

OF_A_PLAN = ("PLAN", "FRACTION", "FRACTION_SESSION")
_SAME_FRAME = "export the plan, its dose, its structures and its CT together"


@dataclass(frozen=True)
class Refusal:
    """Why a file, or what needs it, cannot be used."""

    code: str
    text: str


PLANNING_DOSE, DELIVERED_DOSE = CheckKind("planning_dose"), CheckKind("delivered_dose")
NO_DOSE = Refusal("no_planning_dose", "there is no RT Dose of the whole plan")
NO_BODY = Refusal("no_body", "there are no structures and no CT")


def not_checked(kind: CheckKind, refusal: Refusal) -> Check:
    what = "the planning system's dose" if kind is PLANNING_DOSE else "the delivered dose in the patient"
    return kind.not_checked(refusal.code, f"{what} was not checked: {refusal.text}")


@dataclass(frozen=True)
class PatientFiles:
    """One plan's files, which are still unread. Where a kind is refused, its place holds the refusal.

    `doses` are each of the whole plan or, if `doses_add_up`, each of one beam. `unused` pairs the names of
    files that might have been this plan's with the reason that they are not.
    """

    frame_of_reference: str = ""
    doses: tuple[StoredDose, ...] | Refusal = NO_DOSE
    doses_add_up: bool = False
    structures: InputFile | Refusal | None = None
    ct: tuple[InputFile, ...] | Refusal = ()
    unused: tuple[tuple[str, str], ...] = ()

    @property
    def is_empty(self) -> bool:
        return self.doses == NO_DOSE and self.structures is None and not self.ct

    def input_lines(self) -> Iterator[str]:
        """All that a result rests on, so that a batch resumes only if none of it has changed."""
        yield f"patient {self.frame_of_reference} {self.unused}"
        for part in (self.doses, (self.structures,), self.ct):
            for each in part if isinstance(part, tuple) else (part,):
                line = repr(each.facts if isinstance(each, StoredDose) else each)
                if isinstance(each, InputFile):
                    line = each.name
                    with suppress(InputError):
                        line += hashlib.sha256(each.read(limits.OTHER_FILE_BYTES)).hexdigest()
                yield line


class PatientSearch:
    """The patients' files of one run. Headers are read once, and only when a plan needs them.

    If `ct_suffices`, as for a transit image, a CT that cannot be tied to the plan is refused even where
    there is no dose and no structure set.
    """

    def __init__(self, inventory: Inventory, ct_suffices: bool = False) -> None:
        self._inventory, self._ct_suffices = inventory, ct_suffices

    def files_of(self, plan: Plan) -> PatientFiles:
        unused: list[tuple[str, str]] = []
        doses, add_up = self._doses(plan, unused)
        frame = plan.planning.frame_of_reference
        if not frame and not isinstance(doses, Refusal):
            frame = doses[0].facts.frame_of_reference
        structures, frame = self._structures(plan, frame, unused)
        if not isinstance(doses, Refusal):
            for facts in (dose.facts for dose in doses if frame and dose.facts.frame_of_reference != frame):
                doses = _other_frame(facts.source.name)
        files = PatientFiles(frame, doses, add_up, structures)
        # The doses of single beams are mostly a phantom's, for --reference.
        if add_up and structures is None:
            files = replace(files, doses=NO_DOSE)
        if frame or self._ct_suffices:
            files = replace(files, ct=self._ct(plan.patient, frame, files, unused))
        return replace(files, unused=tuple(unused))

    def _doses(
        self, plan: Plan, unused: list[tuple[str, str]]
    ) -> tuple[tuple[StoredDose, ...] | Refusal, bool]:
        volumes = [dose for dose in self._inventory.doses if dose.facts.frames > 1]
        # Our own recalculation may lie among the inputs, and would always agree.
        volumes = [dose for dose in volumes if dose.facts.manufacturer != MAKER]
        referencing = [dose for dose in volumes if dose.facts.plan_uid == plan.uid]
        whole = [dose for dose in referencing if _is_of_whole(dose, plan)]
        of_beams = [dose for dose in referencing if dose.facts.summation == "BEAM"]
        numbers = sorted(number for dose in of_beams for number in dose.facts.beam_numbers)
        add_up = not whole and bool(numbers) and numbers == sorted(beam.number for beam in plan.beams)
        chosen = of_beams if add_up else whole
        for facts in (dose.facts for dose in chosen):
            if not same_patient(facts.patient.id, plan.patient.id):
                return _other_patient(facts.source.name, facts.patient), False
        plan_uids = {each.uid for each in self._inventory.plans}
        strangers = [
            dose.facts.source.name
            for dose in volumes
            if dose.facts.plan_uid not in plan_uids and dose.facts.summation not in ("BEAM", "BEAM_SESSION")
            if same_patient(dose.facts.patient.id, plan.patient.id)
        ]
        unused += [(name, "this dose does not reference the plan") for name in strangers]
        if chosen:
            return tuple(chosen), add_up
        for problem in self._inventory.problems:
            is_own = problem.plan_uid in (None, plan.uid) and same_patient(
                problem.patient_id, plan.patient.id
            )
            if problem.kind == "dose" and is_own:
                return Refusal("unusable_dose", str(problem)), False
        if strangers:
            return Refusal("dose_of_another_plan", f"{strangers[0]} does not reference this plan"), False
        if referencing:
            text = f"{referencing[0].facts.source.name} is not the dose of this whole plan, and of it alone"
            return Refusal("not_of_whole_plan", text), False
        return NO_DOSE, False

    @cached_property
    def _structure_sets(self) -> dict[InputFile, StructureSet | Problem]:
        headers: dict[InputFile, StructureSet | Problem] = {}
        for file in self._inventory.structure_sets:
            try:
                headers[file] = structure_set_header(file)
            except InputError as error:
                headers[file] = problem_with(file, "structures", error)
        return headers

    def _structures(
        self, plan: Plan, frame: str, unused: list[tuple[str, str]]
    ) -> tuple[InputFile | Refusal | None, str]:
        """The set that the plan references or, if it references none, the only one of its frame."""
        wanted = plan.planning.structure_set_uid
        sets = {file: each for file, each in self._structure_sets.items() if isinstance(each, StructureSet)}
        patients = {
            file: each for file, each in sets.items() if same_patient(each.patient.id, plan.patient.id)
        }
        if wanted:
            own = {file: each for file, each in sets.items() if each.uid == wanted}
        else:
            own = {
                file: each for file, each in patients.items() if frame and each.frame_of_reference == frame
            }
        elsewhere = {each.planning.structure_set_uid for each in self._inventory.plans if each is not plan}
        others = [each for file, each in patients.items() if file not in own and each.uid not in elsewhere]
        problems = (each for each in self._structure_sets.values() if isinstance(each, Problem))
        damaged = [each for each in problems if same_patient(each.patient_id, plan.patient.id)]
        unused += [(each.source.name, "the plan does not reference these structures") for each in others]
        unused += [(each.name, each.reason) for each in damaged]
        if len({each.source.sha256 for each in own.values()}) > 1:
            names = " and ".join(file.name for file in own)
            return Refusal(
                "several_structure_sets", f"{names} may each be the plan's structures: keep one"
            ), frame
        for file, header in own.items():
            if not same_patient(header.patient.id, plan.patient.id):
                return _other_patient(file.name, header.patient), frame
            if frame and header.frame_of_reference != frame:
                return _other_frame(file.name), frame
            return file, header.frame_of_reference
        for other in others:
            if frame and other.frame_of_reference != frame:
                return _other_frame(other.source.name), frame
            text = f"{other.source.name} is not the structure set that the plan references: export that one"
            return Refusal("structures_of_another_plan", text), frame
        return (Refusal("unusable_structures", str(damaged[0])) if damaged else None), frame

    @cached_property
    def _slices(self) -> dict[str, list[InputFile]]:
        return slices_by_frame(self._inventory.ct_slices)

    def _ct(
        self, patient: Patient, frame: str, files: PatientFiles, unused: list[tuple[str, str]]
    ) -> tuple[InputFile, ...] | Refusal:
        if frame and frame in self._slices:
            return tuple(self._slices[frame])
        if files.doses == NO_DOSE and files.structures is None and not self._ct_suffices:
            return ()
        for name, patient_id, refusal in self._stray_cts:
            if same_patient(patient_id, patient.id):
                if not frame:
                    text = f"the plan states no frame of reference, so {name} may be of another CT"
                    refusal = Refusal("other_frame", f"{text}: {_SAME_FRAME}")
                unused.append((name, refusal.text.removeprefix(f"{name}: ")))
                return refusal
        return ()

    @cached_property
    def _stray_cts(self) -> list[tuple[str, str | None, Refusal]]:
        """Of the CTs that are in no plan's frame, a slice's name, its patient's ID and why it is unusable."""
        planned = {plan.planning.frame_of_reference for plan in self._inventory.plans}
        firsts = [slices[0] for frame, slices in self._slices.items() if frame and frame not in planned]
        strays: list[tuple[str, str | None, Refusal]] = []
        # Slices without a frame need not be of one CT.
        for file in (*firsts, *self._slices.get("", ())):
            try:
                header = ct_slice_header(file)
            except InputError as error:
                problem = problem_with(file, "ct", error)
                strays.append((file.name, problem.patient_id, Refusal("unusable_ct", str(problem))))
                continue
            # A damaged slice that names nobody may be any plan's. A whole CT in another frame is not.
            if not header.frame_of_reference:
                text = f"{file.name}: it is cut short or states no frame of reference: {_SAME_FRAME}"
                strays.append((file.name, header.patient.id, Refusal("unusable_ct", text)))
            elif header.patient.id:
                strays.append((file.name, header.patient.id, _other_frame(f"the CT of {file.name}")))
        return strays


def _is_of_whole(dose: StoredDose, plan: Plan) -> bool:
    """A fraction group's dose is the plan's if there is only one group."""
    if dose.facts.summation == "PLAN":
        return True
    return dose.facts.summation in OF_A_PLAN and len({beam.fraction_group for beam in plan.beams}) == 1


def _other_frame(name: str) -> Refusal:
    return Refusal("other_frame", f"{name} is in another frame of reference than the plan: {_SAME_FRAME}")


def _other_patient(name: str, patient: Patient) -> Refusal:
    return Refusal("other_patient", f"{name} is of another patient ({patient.id}): {_SAME_FRAME}")


def names_of(doses: Sequence[StoredDose]) -> str:
    return " and ".join(dose.facts.source.name for dose in doses)
