"""Varian's trajectory logs, of the TrueBeam family and the Halcyon. docs/logs.md describes the format."""

import binascii
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.log import BeamLog, LogFacts, Positions
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.dicom import Unusable
from epidverify.formats.logs import samples
from epidverify.formats.logs.marks import SIMULATED, name_hints
from epidverify.formats.logs.samples import COPY_AGAIN, OUTWARD

HEADER_BYTES = 1024
COLLIMATOR, GANTRY, Y1, Y2, X1, X2 = range(6)
COUCH_TRANSLATIONS, COUCH = (6, 7, 8), 9
MU, HOLD, CONTROL_POINT, MLC = 40, 41, 42, 50
MLC_MODELS = {0: samples.MILLENNIUM_80, 2: samples.MILLENNIUM_120, 3: samples.HD_120, 6: samples.HALCYON}
CARRIAGES = 2
# The others are Varian's own scale, without and with the couch measured from the isocentre.
_MODIFIED_IEC, _SCALES = 2, (1, 2, 3)
_MOST_AXES = 64
_CRC_PERIOD = 2**15 - 1
# The expected MU step back by up to 0.05 MU when a beam is stopped.
_JITTER_MU = 0.5
# A beam that ends normally gives its MU to within 0.05.
_SHORT_MU = 0.2


@dataclass(frozen=True)
class _Header:
    version: str
    interval_s: float
    widths: dict[int, int]
    scale: int
    sub_beams: int
    snapshots: int
    mlc_model: int
    metadata: dict[str, str]

    @property
    def sub_beam_bytes(self) -> int:
        return 80 if self.version < "3" else 560


@dataclass(frozen=True)
class _SubBeam:
    control_point: int
    mu: float | None
    name: str
    simulated: bool = False


def read_trajectory_log(source: SourceFile, content: bytes) -> list[BeamLog]:
    """One log for each sub-beam that was begun."""
    header = _header(content)
    start, columns = HEADER_BYTES + header.sub_beams * header.sub_beam_bytes, sum(header.widths.values())
    size = start + 8 * columns * header.snapshots + 2
    if len(content) != size:
        how = "cut short" if len(content) < size else "damaged"
        raise Unusable(f"the log is {how}: it has {len(content):,} bytes instead of {size:,}: {COPY_AGAIN}")
    if checksum(memoryview(content)[:-2]) != content[-2:]:
        raise Unusable(f"the log is damaged or was edited, since its checksum is wrong: {COPY_AGAIN}")
    table = np.frombuffer(content, "<f4", 2 * columns * header.snapshots, start).reshape(-1, columns, 2)
    ends = np.cumsum(list(header.widths.values()))
    axes = {axis: table[:, end - n : end] for (axis, n), end in zip(header.widths.items(), ends, strict=True)}
    if not all((np.abs(axes[axis]) <= limits.BEAM_MU).all() for axis in (MU, HOLD, CONTROL_POINT)):
        raise Unusable(
            f"the log is damaged, since its MU or its state are no number, or out of range: {COPY_AGAIN}"
        )
    facts = _facts(source, header)
    return [
        _beam_log(
            replace(facts, index=index),
            header,
            sub_beam,
            {a: v[rows] for a, v in axes.items()},
            rows,
            base_mu,
        )
        for index, (sub_beam, rows, base_mu) in enumerate(_stretches(_sub_beams(content, header), axes))
    ]


def checksum(content: bytes | memoryview) -> bytes:
    """CRC-16-CCITT from 0xFFFF. Byte by byte it would take half the time of reading a log.

    The polynomial's period is _CRC_PERIOD, so blocks of that many bytes can be added up first, modulo 2.
    """
    start = len(content) % _CRC_PERIOD
    crc = binascii.crc_hqx(content[:start], 0xFFFF)
    if len(content) > start:
        blocks = np.frombuffer(content, np.uint8, offset=start).reshape(-1, _CRC_PERIOD)
        crc = binascii.crc_hqx(np.bitwise_xor.reduce(blocks).tobytes(), crc)
    return struct.pack("<H", crc)


def _header(content: bytes) -> _Header:
    if len(content) < HEADER_BYTES:
        raise Unusable(f"the log is cut short in its header: {COPY_AGAIN}")
    version = content[16:32].split(b"\0")[0].decode("latin-1").strip()
    if not re.fullmatch(r"2\.1|[345]\.[0-9]", version):
        raise Unusable(f"trajectory logs of version {version!r} are not read, only those from 2.1 to 5")
    damaged = Unusable(f"the log's header is damaged: {COPY_AGAIN}")
    header_bytes, interval_ms, count = struct.unpack_from("<3i", content, 32)
    if header_bytes != HEADER_BYTES or not 1 <= interval_ms <= 1000 or not 1 <= count <= _MOST_AXES:
        raise damaged
    numbers = struct.unpack_from(f"<{2 * count + 5}i", content, 44)
    widths = dict(zip(numbers[:count], numbers[count : 2 * count], strict=True))
    scale, sub_beams, truncated, snapshots, mlc_model = numbers[2 * count :]
    if len(widths) < count or min(widths.values()) < 1 or not 0 <= sub_beams <= limits.BEAMS:
        raise damaged
    if truncated:
        raise Unusable("the linac cut the log short, as it does after 20 minutes: check the beam another way")
    if scale not in _SCALES:
        raise Unusable(f"the log's axis scale is {scale}, and only 1, 2 and 3 are known")
    if not widths.keys() >= {COLLIMATOR, GANTRY, MU, HOLD, CONTROL_POINT, MLC}:
        raise Unusable("the log lacks the gantry, the collimator, the MU or the leaves")
    if widths[MLC] % 2 or not CARRIAGES < widths[MLC] <= CARRIAGES + 2 * limits.LEAF_PAIRS:
        raise damaged
    samples.check_samples(snapshots)
    text = content[64 + 8 * count : HEADER_BYTES].decode("utf-8", "replace") if version >= "4" else ""
    lines = (line.partition(":") for line in text.split("\0")[0].splitlines())
    metadata = {key.strip().lower(): value.strip() for key, _, value in lines}
    return _Header(version, interval_ms / 1000, widths, scale, sub_beams, snapshots, mlc_model, metadata)


def _facts(source: SourceFile, header: _Header) -> LogFacts:
    named_for, started_at = name_hints(source.name)
    quality = None
    # The header has one energy, which says nothing sure about each of several beams.
    with suppress(InputError):
        quality = BeamQuality.parse(header.metadata.get("energy", "")) if header.sub_beams <= 1 else None
    return LogFacts(
        (source,),
        "trajectory log",
        header.version,
        untried=header.version >= "4" or header.scale != 1,
        patient_id=header.metadata.get("patient id", ""),
        plan_uid=header.metadata.get("plan uid") or None,
        quality=quality,
        started_at=started_at,
        time_from_name=started_at is not None,
        named_for=named_for,
    )


def _sub_beams(content: bytes, header: _Header) -> list[_SubBeam]:
    found: list[_SubBeam] = []
    for start in range(0, header.sub_beams * header.sub_beam_bytes, header.sub_beam_bytes):
        block = content[HEADER_BYTES + start : HEADER_BYTES + start + header.sub_beam_bytes]
        control_point, mu = struct.unpack_from("<if", block)
        if not 0 <= mu <= limits.BEAM_MU or (found and control_point <= found[-1].control_point):
            raise Unusable(f"the log's list of beams is damaged: {COPY_AGAIN}")
        name = block[16:-32].split(b"\0")[0].decode("utf-7", "replace")
        name = name.encode(errors="replace").decode()
        found.append(_SubBeam(control_point, mu, name, block[-32:].startswith(SIMULATED.encode())))
    return found or [_SubBeam(0, None, "")]


def _stretches(sub_beams: list[_SubBeam], axes: dict[int, Any]) -> Iterator[tuple[_SubBeam, slice, float]]:
    """Each sub-beam's samples, and the MU of those before it, which the meter carries on from."""
    control_points, mu = np.maximum.accumulate(axes[CONTROL_POINT][:, 0, 0]), axes[MU][:, 0, 1]
    later = np.searchsorted(control_points, [each.control_point for each in sub_beams[1:]]).tolist()
    before_mu = 0.0
    for sub_beam, first, end in zip(sub_beams, [0, *later], [*later, len(mu)], strict=True):
        if end > first:
            carries_on = mu[first] >= before_mu - 1
            # The sample before a beam's first holds the reading from which it began.
            first -= bool(first and mu[first - 1] <= mu[first])
            yield sub_beam, slice(first, end), before_mu if carries_on else 0.0
        before_mu += sub_beam.mu or 0.0


def _beam_log(
    facts: LogFacts, header: _Header, sub_beam: _SubBeam, axes: dict[int, Any], rows: slice, base_mu: float
) -> BeamLog:
    expected_mu, mu = (axes[MU][:, 0, side].astype(float) - base_mu for side in (0, 1))
    mu = samples.rising(mu, _JITTER_MU)
    held, time_s = axes[HOLD][:, 0, 1] != 0, header.interval_s * np.arange(len(mu))
    pairs = (header.widths[MLC] - CARRIAGES) // 2
    widths_mm = MLC_MODELS.get(header.mlc_model, ())
    is_known = sum(map(len, widths_mm)) == pairs
    if pairs == sum(map(len, samples.HALCYON)):
        widths_mm, is_known = samples.HALCYON, True
    started_at = facts.started_at and facts.started_at + timedelta(seconds=header.interval_s * rows.start)
    facts = replace(
        facts,
        set_to=sub_beam.mu,
        stopped=bool(sub_beam.mu and mu[-1] < sub_beam.mu - _SHORT_MU),
        beam_name=sub_beam.name,
        started_at=started_at,
        simulated=sub_beam.simulated,
    )
    return BeamLog(
        facts,
        time_s,
        mu,
        expected_mu,
        samples.slack_of(expected_mu, 0.5, 0.005),
        samples.beam_is_on(mu, held, header.interval_s),
        held,
        _positions(axes, 0, header.scale),
        _positions(axes, 1, header.scale),
        layer_pairs=tuple(map(len, widths_mm)) if is_known else (pairs,),
        leaf_edges_mm=samples.edges_of(widths_mm) if is_known else None,
    )


def _positions(axes: dict[int, Any], side: int, scale: int) -> Positions:
    """`side` is 0 for the expected values and 1 for the actual. Lengths are in cm, and positive outward."""

    def columns(*wanted: int) -> Floats | None:
        if not axes.keys() >= set(wanted):
            return None
        return np.stack([axes[axis][:, 0, side] for axis in wanted], axis=1, dtype=float)

    def angle(axis: int, iec_sense: int = 1) -> Floats:
        stated_deg = axes[axis][:, 0, side].astype(float)
        return samples.unwrapped(iec_sense * stated_deg if scale == _MODIFIED_IEC else 180 - stated_deg)

    def jaws(*pair: int) -> Floats | None:
        return None if (cm := columns(*pair)) is None else 10 * OUTWARD * cm

    # A couch without some axis has a huge number in its place.
    couch = (*COUCH_TRANSLATIONS, COUCH)
    has_couch = all(axis in axes and (np.abs(axes[axis]) < 1e4).any() for axis in couch)
    couch_cm = columns(*COUCH_TRANSLATIONS) if has_couch else None
    # Bank A comes first, and is X2.
    leaves_cm = axes[MLC][:, CARRIAGES:, side]
    leaves_cm = leaves_cm.reshape(len(leaves_cm), 2, -1)[:, ::-1]
    return Positions(
        gantry_deg=angle(GANTRY),
        collimator_deg=angle(COLLIMATOR),
        couch_deg=angle(COUCH, -1) if has_couch else None,
        # The modified scale writes a small negative translation as nearly 1000 cm.
        couch_mm=None if couch_cm is None else 10 * ((couch_cm + 500) % 1000 - 500),
        jaws_x_mm=jaws(X1, X2),
        jaws_y_mm=jaws(Y1, Y2),
        leaves_mm=leaves_cm * (10 * OUTWARD[:, None]).astype(np.float32),
    )
