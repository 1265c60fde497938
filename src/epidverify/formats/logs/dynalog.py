"""Varian's Dynalogs, of the C-series: two text files a beam, one for each bank of leaves."""

import hashlib
import re
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epidverify.core.log import BeamLog, LogFacts, Positions
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.dicom import Unusable
from epidverify.formats.logs import samples
from epidverify.formats.logs.marks import SIMULATED, base_name, name_hints
from epidverify.formats.logs.samples import COPY_AGAIN, OUTWARD

INTERVAL_S = 0.05
WHOLE_BEAM = 25000
# From hundredths of a millimetre at the leaves, which lie 510 mm from the source, to mm at the isocentre.
TO_ISOCENTRE_MM = 1000 / 510 / 100
# The columns. From FIRST_LEAF on, each leaf has four: expected, actual, and the control points' around them.
DOSE, SEGMENT, HOLD, BEAM_ON = range(4)
GANTRY, COLLIMATOR, Y_JAWS, X_JAWS = 6, 7, slice(8, 10), slice(10, 12)
SHARED_COLUMNS, FIRST_LEAF = 12, 14
_HEADER_LINES = 6
# One way round must leave this many times less of the opening behind the X jaws than the other.
_CLEAR_RATIO, _LEAST_HIDDEN_MM = 5.0, 2.0


@dataclass(frozen=True, eq=False)
class Bank:
    """One file of a pair. Both have the same `key`."""

    source: SourceFile
    header: tuple[str, ...]
    table: NDArray[Any]

    @property
    def key(self) -> str:
        shared = np.ascontiguousarray(self.table[:, :SHARED_COLUMNS])
        return hashlib.sha256(repr(self.header).encode() + shared.tobytes()).hexdigest()


def read_bank(source: SourceFile, content: bytes) -> Bank:
    *lines, body = content.removeprefix(b"\xef\xbb\xbf").split(b"\n", _HEADER_LINES)
    header = tuple(line.decode("latin-1").strip() for line in lines)
    if header[0] != "B":
        raise Unusable(f"Dynalogs of version {header[0]} are not read, only those of version B")
    samples.check_samples(body.count(b"\n"))
    pairs = int(header[4])
    if not 1 <= pairs <= limits.LEAF_PAIRS:
        raise Unusable(f"the log's header is damaged: {COPY_AGAIN}")
    if not body.endswith(b"\n"):
        raise Unusable(f"the log is cut short in a line: {COPY_AGAIN}")
    try:
        table = np.loadtxt(BytesIO(body), np.int32, None, ",", ndmin=2)
    except ValueError as error:
        raise Unusable(f"the log is damaged, since a line is not all whole numbers: {COPY_AGAIN}") from error
    if table.shape[1] != FIRST_LEAF + 4 * pairs:
        raise Unusable(f"the log is damaged, since its lines do not hold {pairs} leaves: {COPY_AGAIN}")
    samples.check_samples(len(table))
    if table[-1, BEAM_ON] and table[-1, DOSE] != WHOLE_BEAM:
        raise Unusable(f"the log is cut short, since it ends with the beam on: {COPY_AGAIN}")
    return Bank(source, header, table)


def in_order(first: Bank, second: Bank) -> tuple[Bank, Bank]:
    """Bank A and bank B: by their names or, failing that, as puts the opening between the X jaws."""
    letters = "".join(base_name(bank.source.name)[:1].upper() for bank in (first, second))
    same_rest = base_name(first.source.name)[1:] == base_name(second.source.name)[1:]
    if same_rest and letters in ("AB", "BA"):
        return (first, second) if letters == "AB" else (second, first)
    as_given, swapped = _behind_jaws_mm(first, second), _behind_jaws_mm(second, first)
    if max(as_given, swapped) < max(_CLEAR_RATIO * min(as_given, swapped), _LEAST_HIDDEN_MM):
        raise Unusable(
            "nothing tells which file of this Dynalog is of bank A: give both the names that the linac gave"
        )
    return (first, second) if as_given < swapped else (second, first)


def _leaves_mm(a: Bank, b: Bank, column: int) -> NDArray[Any]:
    """Bank A is X2, and both are positive outward."""
    banks = np.stack([bank.table[:, FIRST_LEAF + column :: 4] for bank in (b, a)], axis=1)
    return np.asarray(banks * OUTWARD[:, None] * TO_ISOCENTRE_MM)


def _behind_jaws_mm(a: Bank, b: Bank) -> float:
    """The summed length of the leaves' openings that the X jaws would cover, as a mean over time."""
    leaves_mm, jaws_mm = _leaves_mm(a, b, 0), OUTWARD * a.table[:, X_JAWS]
    shown_mm = leaves_mm.clip(jaws_mm[:, :1, None], jaws_mm[:, 1:, None])
    return float((np.diff(leaves_mm, axis=1) - np.diff(shown_mm, axis=1)).clip(0).sum() / len(leaves_mm))


def read_dynalog(a: Bank, b: Bank) -> BeamLog:
    table = a.table.astype(float)
    # Whatever the header says of the scale, the angles are on Varian's own.
    gantry_deg, collimator_deg = (samples.unwrapped(180 - table[:, at] / 10) for at in (GANTRY, COLLIMATOR))
    is_arc = bool((table[:, DOSE] == table[:, GANTRY]).all() and np.ptp(gantry_deg) > 0)
    if is_arc:
        meter = samples.rising(np.abs(gantry_deg - gantry_deg[0]), 1.0)
    else:
        meter = samples.rising(table[:, DOSE] / WHOLE_BEAM, 0.001)
    if not is_arc and meter[-1] > 1.1:
        raise Unusable(f"the log is damaged, since its dose runs past the beam's end: {COPY_AGAIN}")
    held = table[:, HOLD] != 0
    expected = Positions(
        gantry_deg,
        collimator_deg,
        jaws_x_mm=OUTWARD * table[:, X_JAWS],
        jaws_y_mm=OUTWARD * table[:, Y_JAWS],
        leaves_mm=_leaves_mm(a, b, 0),
    )
    facts = replace(
        _facts(a, b),
        meter="gantry" if is_arc else "share",
        set_to=None if is_arc else 1.0,
        stopped=not is_arc and bool(meter[-1] < 0.999),
    )
    pairs = _leaves_mm(a, b, 0).shape[2]
    return BeamLog(
        facts,
        INTERVAL_S * np.arange(len(table)),
        meter,
        meter,
        samples.slack_of(meter, 2, 0.1 if is_arc else 1 / WHOLE_BEAM),
        # The MLC learns a sample late that a segment has ended, and by then expects the next one.
        (table[:, BEAM_ON] != 0) & ~held,
        held,
        expected,
        replace(expected, leaves_mm=_leaves_mm(a, b, 1)),
        layer_pairs=(pairs,),
    )


def _facts(a: Bank, b: Bank) -> LogFacts:
    """The header has `family name,first name,ID` and `UID,beam number`, or a file's name for the plan."""
    patient, plan = a.header[1].split(","), re.fullmatch(r"([0-9.]{3,64}),\s*([0-9]{1,9})", a.header[2])
    named_for, started_at = name_hints(a.source.name)
    return LogFacts(
        (a.source, b.source),
        "Dynalog",
        a.header[0],
        patient_id=patient[-1].strip() if len(patient) >= 3 else "",
        plan_uid=plan[1] if plan else None,
        beam_number=int(plan[2]) if plan else None,
        started_at=started_at,
        time_from_name=started_at is not None,
        named_for=named_for,
        simulated=patient[0] == SIMULATED,
    )
