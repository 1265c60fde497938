"""The criteria by the labels that users see, for their form and for the log of their changes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from epidverify.core.criteria import Criteria, Record

_GENERAL = "Verdict and practice"
_GENERAL_MEANING = (
    "A pass rate between the two limits needs a review. Give a collapsed gantry angle only if all QA beams "
    "are delivered at that one angle. The age limit is for an image that does not reference its plan."
)


@dataclass(frozen=True)
class Limit:
    """One value of the criteria. `name` is its path, as in `gamma.dose_percent`."""

    name: str
    label: str
    value: object
    required: bool


@dataclass(frozen=True)
class LimitGroup:
    title: str
    meaning: str
    fields: tuple[Limit, ...]


def groups_of(
    record: Record, title: str = _GENERAL, meaning: str = _GENERAL_MEANING, path: str = ""
) -> Iterator[LimitGroup]:
    """The record's own values, and then those of each record within it."""
    own: list[Limit] = []
    inner: list[LimitGroup] = []
    for name, field in type(record).model_fields.items():
        value, label = getattr(record, name), field.title or name
        if isinstance(value, Record):
            inner += groups_of(value, label, field.description or "", f"{path}{name}.")
        else:
            own.append(Limit(path + name, label, value, field.default not in (None, "")))
    yield LimitGroup(title, meaning, tuple(own))
    yield from inner


def labelled(record: Record) -> dict[str, Limit]:
    """Each value by its path. The label names its group too, as two groups can share one."""
    return {
        limit.name: replace(limit, label=f"{group.title}: {limit.label}") if "." in limit.name else limit
        for group in groups_of(record)
        for limit in group.fields
    }


def shown(value: object) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(map(shown, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str("none" if value in (None, "") else value)


def changes_between(old: Record, new: Record) -> str:
    pairs = zip(labelled(old).values(), labelled(new).values(), strict=True)
    changes = (f"{a.label} from {shown(a.value)} to {shown(b.value)}" for a, b in pairs if a.value != b.value)
    return "; ".join(changes) or "no change"


def in_labels(message: str) -> str:
    """With each limit's label in place of its name."""
    labels = {name: f"“{limit.label}”" for name, limit in labelled(Criteria()).items()}
    return re.sub(
        r"(?:criteria\.)?([a-z_.]*[_.][a-z0-9_]+)", lambda name: labels.get(name[1], name[0]), message
    ).removeprefix("Value error, ")
