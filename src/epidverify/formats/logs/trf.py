"""Elekta's treatment record files (TRF), of the Agility head. Elekta does not publish the format."""

import re
import struct
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats
from epidverify.core.log import BeamLog, LogFacts, Positions
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.dicom import Unusable
from epidverify.formats.logs import samples
from epidverify.formats.logs.marks import SIMULATED
from epidverify.formats.logs.samples import COPY_AGAIN, OUTWARD

INTERVAL_S = 0.04
# A column is known by Elekta's numbers for an item and for one of its parts. Values are in tenths.
VALUE, ACTUAL, ERROR = 111, 129, 220
STATE, STEP_DOSE, RAW_DOSE, WEDGE = (2543, VALUE), (2238, VALUE), (2162, 101), (2541, VALUE)
GANTRY, COLLIMATOR = 2224, 2225
# Elekta calls the diaphragms X and the leaves Y, and numbers the leaves from +y.
JAWS = (2061, 2060)
LEAVES = (range(2459, 2379, -1), range(2539, 2459, -1))
INTERSEGMENT, RADIATION_ON, ENDED_WELL, ENDED_IN_FAULT = 41, 42, 46, 47
RAW_PER_MU = 64
_CLOSED, _WEDGE_IN = 16, 1
# For each version: the bytes of a sample's time stamp, and the type of its values.
_LAYOUTS = {1: (0, "<i2"), 2: (8, "<i2"), 3: (8, "<i2"), 4: (8, "<i4")}
_TRIED = (1, 3)
_MOST_COLUMNS = 1000
# Each beam's MU are rounded to a tenth.
_ROUNDING_MU = 0.15


@dataclass(frozen=True, eq=False)
class _Table:
    values: NDArray[Any]
    columns: dict[tuple[int, int], int]

    def of(self, *items: tuple[int, int]) -> Floats:
        if not self.columns.keys() >= set(items):
            raise Unusable("the log lacks a part of an Agility head, and no other head's log is read")
        return np.asarray(self.values[:, [self.columns[item] for item in items]], float)


def read_trf(source: SourceFile, content: bytes) -> list[BeamLog]:
    """One log for each beam. The linac sets its count of MU back to 0 between two beams."""
    facts, total_mu, table = _parsed(source, content)
    states, step_mu = table.of(STATE)[:, 0], table.of(STEP_DOSE)[:, 0] / 10
    if states[-1] not in (ENDED_WELL, ENDED_IN_FAULT, _CLOSED):
        raise Unusable(f"the log is cut short, since it ends before the linac ended the beam: {COPY_AGAIN}")
    if table.values.dtype.itemsize == 2:
        step_mu %= 2**16 / 10
    resets = np.flatnonzero((step_mu[1:] < step_mu[:-1]) & (step_mu[1:] <= 1) & (states[1:] != RADIATION_ON))
    if len(resets) >= limits.BEAMS:
        raise Unusable(f"the log is past the limit of {limits.BEAMS:,} beams")
    stretches = [slice(*ends) for ends in pairwise([0, *(resets + 1), len(states)])]
    stretches = [rows for rows in stretches if step_mu[rows].max() > 0] or stretches[:1]
    missing_mu = total_mu - sum(step_mu[rows][-1] for rows in stretches)
    rounding_mu = _ROUNDING_MU * len(stretches)
    if total_mu and missing_mu < -max(rounding_mu, 0.01 * total_mu):
        raise Unusable(f"the log is damaged, since its beams have more MU than its header: {COPY_AGAIN}")
    stopped = bool(ENDED_IN_FAULT in states or missing_mu > rounding_mu)
    return [
        _beam_log(
            replace(facts, index=index, stopped=stopped and rows is stretches[-1]),
            _Table(table.values[rows], table.columns),
            step_mu[rows],
            rows.start,
        )
        for index, rows in enumerate(stretches)
    ]


def _parsed(source: SourceFile, content: bytes) -> tuple[LogFacts, float, _Table]:
    texts, at = [], 0
    for _ in range(4):
        texts.append(content[at + 1 : at + 1 + content[at]].decode("latin-1"))
        at += 1 + content[at]
    date, zone, field, machine = texts
    tenths_mu, version, count = struct.unpack_from("<dii", content, at)
    if version not in _LAYOUTS:
        raise Unusable(f"TRF logs of version {version} are not read, only those from 1 to 4")
    offset = re.fullmatch(r"([+-])([01][0-9]):([0-5][0-9])", zone)
    if not (offset and 1 <= count <= _MOST_COLUMNS and 0 <= tenths_mu <= 10 * limits.BEAM_MU):
        raise Unusable(f"the log's header is damaged: {COPY_AGAIN}")
    items = list(struct.iter_unpack("<2h", content[at + 16 : at + 16 + 4 * count]))
    at += 16 + 4 * count
    stamp_bytes, kind = _LAYOUTS[version]
    row = np.dtype([("stamp", "u1", (stamp_bytes,)), ("values", kind, (count,))])
    if len(content) < at or (len(content) - at) % row.itemsize:
        raise Unusable(f"the log is cut short in a sample: {COPY_AGAIN}")
    samples.check_samples((len(content) - at) // row.itemsize)
    table = _Table(
        np.frombuffer(content, row, offset=at)["values"], {item: i for i, item in enumerate(items)}
    )
    ahead = int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3]))
    facts = LogFacts(
        (source,),
        "TRF",
        str(version),
        untried=version not in _TRIED,
        beam_name=field,
        machine_name=machine,
        started_at=datetime.strptime(date.replace("-", "/"), "%y/%m/%d %H:%M:%S Z") + ahead,
        simulated=machine == SIMULATED,
    )
    return facts, tenths_mu / 10, table


def _beam_log(facts: LogFacts, table: _Table, step_mu: Floats, first_row: int) -> BeamLog:
    mu = samples.rising(step_mu, _ROUNDING_MU)
    # The raw count is finer, and leaves steer by it. It wraps, and drifts a little from the MU that count.
    beyond_mu = (table.of(RAW_DOSE)[:, 0] / RAW_PER_MU - mu + 512) % 1024 - 512
    fine_mu = np.maximum.accumulate(mu + beyond_mu) if np.abs(beyond_mu).max() < 1 else mu
    held = table.of(STATE)[:, 0] != RADIATION_ON
    beam_on = samples.beam_is_on(fine_mu, held, INTERVAL_S)
    actual, errors = _positions(table, ACTUAL), _positions(table, ERROR).tracks()
    for name in ("gantry_deg", "collimator_deg"):
        actual = replace(actual, **{name: samples.unwrapped(actual.tracks()[name])})
    facts = replace(
        facts,
        set_to=None if facts.stopped else float(mu[-1]),
        wedged=WEDGE in table.columns and bool((table.of(WEDGE)[beam_on] == _WEDGE_IN).any()),
        started_at=facts.started_at and facts.started_at + timedelta(seconds=INTERVAL_S * int(first_row)),
    )
    return BeamLog(
        facts,
        INTERVAL_S * np.arange(len(mu)),
        mu,
        fine_mu,
        samples.slack_of(fine_mu, 2, 0.06),
        beam_on,
        held,
        Positions(**{name: track + errors[name] for name, track in actual.tracks().items()}),
        actual,
        layer_pairs=(len(LEAVES[0]),),
        leaf_edges_mm=samples.edges_of(samples.AGILITY),
    )


def _positions(table: _Table, part: int) -> Positions:
    """The actual values, or the errors, which are the expected values less the actual."""

    def of(*items: int) -> Floats:
        return table.of(*((item, part) for item in items)) / 10

    return Positions(
        gantry_deg=of(GANTRY)[:, 0],
        collimator_deg=of(COLLIMATOR)[:, 0],
        jaws_y_mm=OUTWARD * of(*JAWS),
        leaves_mm=np.stack([of(*bank) for bank in LEAVES], axis=1),
    )
