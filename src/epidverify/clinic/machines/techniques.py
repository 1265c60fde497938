"""Named sets of criteria, such as SBRT and SRS, and the rules that choose one for a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, ValidationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotFound, check_seen, revision_of
from epidverify.clinic.machines.installed import installed_machines, read_back
from epidverify.clinic.machines.labels import in_labels, labelled, shown
from epidverify.clinic.store.case_files import retry_waiting, search_words
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.tables import LogEntry, TechniqueRow
from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Criteria, Record
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan

EVERY_MACHINE = "*"
CRITERIA_SET = CheckKind("criteria_set")


class Rule(Record):
    """A plan must meet every condition that is given. One that does not state a value meets none on it."""

    label_words: tuple[str, ...] = Field(default=(), title="The plan's label has one of")
    most_fractions: int | None = Field(default=None, ge=1, title="Fractions, at most")
    least_mu: float | None = Field(default=None, gt=0, title="MU of a fraction, at least")
    most_field_mm: float | None = Field(default=None, gt=0, title="Widest opening, at most (mm)")

    def admits(self, plan: Plan) -> bool:
        # With the spaces kept, "Lungs RS" does not hold "SRS".
        label = " ".join(search_words(plan.label))
        words = [" ".join(search_words(word)) for word in self.label_words]
        groups, fractions = {beam.fraction_group for beam in plan.beams}, _fractions_of(plan)
        mu = max((sum(b.meterset_mu for b in plan.beams if b.fraction_group == g) for g in groups), default=0)
        return (
            (not words or any(word and word in label for word in words))
            and (self.most_fractions is None or (fractions is not None and fractions <= self.most_fractions))
            and (self.least_mu is None or mu >= self.least_mu)
            and (self.most_field_mm is None or _widest_opening_mm(plan) <= self.most_field_mm)
        )


def _fractions_of(plan: Plan) -> int | None:
    """A boost is a fraction group of its own, and adds its fractions to the course."""
    groups = {beam.fraction_group: beam.fractions for beam in plan.beams}
    return sum(filter(None, groups.values())) if groups and all(groups.values()) else None


def _widest_opening_mm(plan: Plan) -> float:
    """The longer side of the rectangle around all that a beam leaves open, for the widest beam."""
    import numpy as np

    from epidverify.core.openings import strip_openings

    widths = []
    for beam in plan.beams:
        jaws = [np.inf if mm is None else np.ptp(mm) for mm in (beam.jaws_x_mm, beam.jaws_y_mm)]
        if beam.layers and (strips := strip_openings(beam)).is_open.any():
            used = np.flatnonzero(strips.is_open.any(axis=0))
            along = strips.high_mm[strips.is_open].max() - strips.low_mm[strips.is_open].min()
            across = strips.edges_mm[used[-1] + 1] - strips.edges_mm[used[0]]
            jaws = [along, min(across, jaws[beam.layers[0].axis == "x"])]
        widths.append(max(jaws))
    return float(max(widths, default=np.inf))


class Technique(Record):
    """`criteria` holds only the limits that differ from the machine's. The lowest `order` is tried first."""

    name: str = Field(min_length=1, max_length=40, pattern=r"^\w([\w .+-]*\w)?$")
    order: int = Field(default=1, ge=1, le=1000)
    rule: Rule = Rule()
    criteria: dict[str, Any] = Field(default_factory=dict)

    @property
    def revision(self) -> str:
        return revision_of(self)

    def applied_to(self, machines: Criteria) -> Criteria:
        try:
            return Criteria.model_validate(_merged(machines.model_dump(), self.criteria))
        except ValidationError as error:
            problem = error.errors()[0]
            cause = ": ".join(filter(None, [".".join(map(str, problem["loc"])), in_labels(problem["msg"])]))
            raise InputError(f"the criteria of {self.name} cannot be used: {in_labels(cause)}") from None

    def own_limits(self) -> dict[str, Any]:
        """By their paths, as in `gamma.dose_percent`."""
        return dict(_flattened(self.criteria))

    def described(self) -> str:
        rule = [f"{each.label} {shown(each.value)}" for each in labelled(self.rule).values() if each.value]
        labels = labelled(Criteria())
        limits = "; ".join(
            f"{labels[name].label} {shown(value)}" for name, value in self.own_limits().items()
        )
        return f"Conditions: {'; '.join(rule) or 'none'}. Its own limits: {limits or 'none'}."


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    inner = {k: v for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return {**base, **changes, **{key: _merged(base[key], part) for key, part in inner.items()}}


def _flattened(values: Mapping[str, Any], path: str = "") -> list[tuple[str, Any]]:
    return [
        pair
        for key, value in values.items()
        for pair in (_flattened(value, f"{path}{key}.") if isinstance(value, dict) else [(path + key, value)])
    ]


def _typed_like(given: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """A form sends numbers as text."""
    return {k: _typed_like(v, typed[k]) if isinstance(v, dict) else typed[k] for k, v in given.items()}


def all_techniques(session: Session) -> list[Technique]:
    techniques = (Technique.model_validate(row.settings) for row in session.scalars(select(TechniqueRow)))
    return sorted(techniques, key=lambda technique: (technique.order, technique.name))


def technique_of(plan: Plan, techniques: Sequence[Technique]) -> Technique | None:
    return next((technique for technique in techniques if technique.rule.admits(plan)), None)


def passed_over(plan: Plan, techniques: Sequence[Technique]) -> tuple[Check, ...]:
    """A check that names the set which the plan misses only because it does not state its fractions."""
    for technique in techniques if _fractions_of(plan) is None else ():
        if technique.rule.admits(plan):
            break
        if technique.rule.model_copy(update={"most_fractions": None}).admits(plan):
            text = f"the plan does not state its fractions, so the criteria {technique.name} were not applied"
            return (CRITERIA_SET.not_checked("no_fractions", text, criteria_set=technique.name),)
    return ()


def save_technique(store: Store, technique: Technique, by: str, seen: str | None = None) -> None:
    """It takes the place of one of the same name. `seen` is "new" where the caller knows of none."""
    with store.writing() as session:
        row = session.scalar(select(TechniqueRow).filter_by(name=technique.name.casefold()))
        if row and seen == "new":
            raise Conflict(f"there is already a set {technique.name}")
        check_seen(seen, Technique.model_validate(row.settings).revision if row else "new", "this set")
        machines = [
            each.machine for each in installed_machines(store, session) if each.machine and not each.retired
        ]
        for machine in machines:
            read_back(store, machine.model_copy(update={"criteria": technique.applied_to(machine.criteria)}))
        typed = technique.applied_to(machines[0].criteria if machines else Criteria()).model_dump(mode="json")
        technique = technique.model_copy(update={"criteria": _typed_like(technique.criteria, typed)})
        session.add(row := row or TechniqueRow(name=technique.name.casefold()))
        row.settings = technique.model_dump(mode="json")
        _note(session, by, "set a technique's criteria", f"{technique.name}. {technique.described()}")


def remove_technique(store: Store, name: str, by: str, seen: str | None = None) -> None:
    with store.writing() as session:
        row = session.scalar(select(TechniqueRow).filter_by(name=name.casefold()))
        if row is None:
            raise NotFound(f"there is no set {name}")
        technique = Technique.model_validate(row.settings)
        check_seen(seen, technique.revision, "this set")
        session.delete(row)
        _note(session, by, "removed a technique's criteria", technique.name)


def _note(session: Session, by: str, action: str, detail: str) -> None:
    session.add(LogEntry(user=by, action=action, machine=EVERY_MACHINE, detail=detail))
    retry_waiting(session)
