"""The criteria by the labels that users see, for their form and for the log of their changes."""

from collections.abc import Iterator
from dataclasses import dataclass

from epidverify.core.criteria import Record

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
            own.append(Limit(path + name, label, value, field.default is not None))
    yield LimitGroup(title, meaning, tuple(own))
    yield from inner
