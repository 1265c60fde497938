"""What a report says of the dose in the patient, worded once for the terminal, the HTML and the PDF."""

from collections.abc import Callable

from epidverify.compare.dvh import DoseStatistics
from epidverify.core.checks import Outcome
from epidverify.report.content import Column, Fact, Listing
from epidverify.verify.patient.records import PatientDose, StructureDoses
from epidverify.verify.result import PlanResult

TITLE = "Dose in the patient"
DOSE_NAMES = {"planning": "TPS", "recalculated": "recalculated", "delivered": "delivered"}
_FILE_NAMES = {"dose": "TPS dose", "structures": "Structures", "ct": "CT"}
_ANSWERS = {"planning_dose": "Planning system", "delivered_dose": TITLE}
_MOST_TARGETS, _MOST_SHOWN = 4, 9
_MEASURES: dict[str, Callable[[DoseStatistics], float]] = {
    "Mean": lambda dose: dose.mean_gy,
    "D95": lambda dose: dose.d95_gy,
    "Maximum": lambda dose: dose.max_gy,
}


def unit(dose: PatientDose) -> str:
    return "nominal Gy" if dose.dose_is_nominal and dose.scale == 1 else "Gy"


def dose_keys(dose: PatientDose) -> list[str]:
    return [key for key in DOSE_NAMES if any(getattr(each, key) for each in dose.structures)]


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def headline(result: PlanResult) -> list[Fact]:
    """For the first page. An objection is among the verdict's reasons, and is not repeated."""
    if (dose := result.patient) is None:
        return []
    fractions = " + ".join(map(str, dose.fractions))
    course = f"{fractions or 'an unknown number of'} fraction{'s' * (fractions != '1')}"
    targets = "; ".join(
        f"{each.gy:g} Gy" + f" to {each.target}" * bool(each.target) for each in dose.prescriptions
    )
    facts = [
        Fact("Prescription", f"{targets}, in {course}" if targets else f"not stated in the plan; {course}")
    ]
    if not dose.fractions:
        facts.append(Fact("One fraction", "The doses here are of one fraction, and not of the course."))
    if not dose.has_ct:
        facts.append(Fact("No CT", "The body is water, except where a structure has a density."))
    passed = (check for check in result.checks if check.name in _ANSWERS and check.outcome == Outcome.PASSED)
    return [*(Fact(_ANSWERS[check.name], sentence(check.text)) for check in passed), *facts]


def listings(dose: PatientDose) -> list[Listing]:
    return [Listing("How it was calculated", dose.notes)] if dose.notes else []


def shown(dose: PatientDose) -> list[StructureDoses]:
    """The structures in the figure, which numbers them from 1: the main targets, and the hottest organs."""
    dosed = [
        each for each in dose.structures if each.recalculated and (each.is_target or each.name != dose.body)
    ]
    targets = sorted(
        (each for each in dosed if each.is_target), key=lambda s: (s.kind != "PTV", -s.volume_cc)
    )
    # A structure that is nearly as hot as the targets throughout is an aid to planning, and no organ.
    aids_gy = 0.7 * max((each.recalculated.mean_gy for each in targets if each.recalculated), default=0)
    organs = [(each.recalculated, each) for each in dosed if each.recalculated and not each.is_target]
    organs.sort(key=lambda pair: (not pair[1].is_usual_organ, pair[0].mean_gy > aids_gy, -pair[0].mean_gy))
    return [*targets[:_MOST_TARGETS], *(each for _, each in organs)][:_MOST_SHOWN]


def columns() -> list[Column]:
    return [Column("Structure", numeric=False), Column("cm³"), *map(Column, _MEASURES)]


def rows(dose: PatientDose) -> list[tuple[str, ...]]:
    """Those in the figure come first, with their numbers."""
    first, keys = shown(dose), dose_keys(dose)
    ordered = [*first, *(each for each in dose.structures if not any(each is other for other in first))]

    def cells(index: int, each: StructureDoses) -> tuple[str, ...]:
        doses = [found for key in keys if (found := getattr(each, key))]
        part = f" ({each.covered_percent:.0f} % of it)" if each.covered_percent < 95 else ""
        return (
            f"({index}) " * (index <= len(first)) + each.name + part,
            f"{each.volume_cc:.{1 if each.volume_cc >= 1 else 2}f}",
            *(
                " / ".join(f"{measure(found):.2f}" for found in doses) or "–"
                for measure in _MEASURES.values()
            ),
        )

    return [cells(index, each) for index, each in enumerate(ordered, 1)]


def table_caption(dose: PatientDose) -> str:
    span = "the whole course" if dose.fractions else "one fraction"
    scaled = f"Ours were multiplied by {dose.scale:.3f} to take the TPS's level. " * (dose.scale != 1)
    return (
        f"In {unit(dose)} for {span}: {' / '.join(DOSE_NAMES[key] for key in dose_keys(dose))}. {scaled}"
        "The maximum is that of 0.03 cm³. Only the part of a structure in the body and the dose grid counts."
    )


FIGURE_CAPTION = (
    "Planes through the high dose. L, P and H mark the patient's left, posterior and head. Differences are "
    "in % of the maximum dose. The table names the numbered structures."
)


def provenance(dose: PatientDose) -> list[Fact]:
    return [
        fact
        for each in dose.files
        for fact in (
            Fact(_FILE_NAMES[each.role], each.file),
            Fact(f"{_FILE_NAMES[each.role]} SHA-256", each.sha256),
        )
    ]
