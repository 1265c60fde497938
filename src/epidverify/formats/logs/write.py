"""Writing logs in the linacs' own formats, for the virtual linacs. Each is signed as simulated if it is."""

import struct
from collections.abc import Sequence
from datetime import datetime

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.log import BeamLog, Positions
from epidverify.formats.logs import dynalog, samples, trajectory, trf
from epidverify.formats.logs.marks import SIMULATED, TRAJECTORY_MARK
from epidverify.formats.logs.samples import OUTWARD

_OPEN_JAW_MM = 200.0


def _outward_jaws_mm(positions: Positions, name: str, count: int) -> Floats:
    jaws_mm = getattr(positions, name)
    return np.full((count, 2), _OPEN_JAW_MM) if jaws_mm is None else np.asarray(OUTWARD * jaws_mm)


def _varian_deg(angles_deg: Floats | None, count: int) -> Floats:
    return np.full(count, 180.0) if angles_deg is None else (180 - angles_deg) % 360


def trajectory_log(logs: Sequence[BeamLog], version: str = "3.0") -> bytes:
    """One sub-beam for each log, which must be sampled every 20 ms. Version 4 names the patient and plan."""
    facts, tables, sub_beams, before_mu = logs[0].facts, [], b"", 0.0
    for index, log in enumerate(logs):
        tables.append(np.stack([_snapshots(log, side, index, before_mu) for side in (0, 1)], axis=2))
        name = log.facts.beam_name.encode("utf-7")[:31]
        sub_beams += struct.pack("<iffi", 2 * index, log.facts.set_to or 0, log.duration_s, index)
        sub_beams += name.ljust(32 if version < "3" else 512, b"\0")
        sub_beams += (SIMULATED.encode() * log.facts.simulated).ljust(32, b"\0")
        before_mu += log.facts.set_to or 0
    table, axes = np.concatenate(tables).astype("<f4"), [*range(10), 40, 41, 42, 50]
    edges_mm = np.zeros(0) if logs[0].leaf_edges_mm is None else logs[0].leaf_edges_mm
    models = trajectory.MLC_MODELS.items()
    model = next((number for number, mm in models if np.array_equal(samples.edges_of(mm), edges_mm)), -1)
    numbers = [trajectory.HEADER_BYTES, 20, len(axes), *axes, *[1] * 13, table.shape[1] - 13]
    numbers += [1, len(logs), 0, len(table), model]
    header = TRAJECTORY_MARK.ljust(16, b"\0") + version.encode().ljust(16, b"\0")
    header += struct.pack(f"<{len(numbers)}i", *numbers)
    if version >= "4":
        stated = {
            "Patient ID": facts.patient_id,
            "Plan UID": facts.plan_uid or "",
            "Energy": facts.quality or "",
        }
        header += "".join(f"{key}:\t{value}\r\n" for key, value in stated.items()).encode()
    content = (
        header[: trajectory.HEADER_BYTES].ljust(trajectory.HEADER_BYTES, b"\0") + sub_beams + table.tobytes()
    )
    return content + trajectory.checksum(content)


def _snapshots(log: BeamLog, side: int, index: int, before_mu: float) -> Floats:
    positions, count = (log.expected, log.actual)[side], len(log.meter)
    assert positions.leaves_mm is not None
    return np.column_stack(
        [
            _varian_deg(positions.collimator_deg, count),
            _varian_deg(positions.gantry_deg, count),
            _outward_jaws_mm(positions, "jaws_y_mm", count) / 10,
            _outward_jaws_mm(positions, "jaws_x_mm", count) / 10,
            100 + (np.zeros((count, 3)) if positions.couch_mm is None else positions.couch_mm / 10),
            _varian_deg(positions.couch_deg, count),
            before_mu + (log.expected_meter, log.meter)[side],
            2.0 * log.held,
            2 * index + np.linspace(0, 1, count),
            np.zeros((count, trajectory.CARRIAGES)),
            (positions.leaves_mm * OUTWARD[:, None] / 10)[:, ::-1].reshape(count, -1),
        ]
    )


def dynalog_pair(log: BeamLog) -> tuple[bytes, bytes]:
    """The files of bank A and bank B. The log counts in MU, and must be sampled every 50 ms."""
    facts, actual, count = log.facts, log.actual, len(log.meter)
    assert facts.set_to and actual.leaves_mm is not None and log.expected.leaves_mm is not None
    # The MLC follows the gantry's own reading, and knows nothing of the MU in an arc.
    gantry, pairs = 10 * _varian_deg(log.expected.gantry_deg, count), actual.leaves_mm.shape[2]
    table = np.zeros((count, dynalog.FIRST_LEAF + 4 * pairs))
    table[:, dynalog.DOSE] = gantry if np.ptp(gantry) > 5 else dynalog.WHOLE_BEAM * log.meter / facts.set_to
    table[:, dynalog.HOLD], table[:, dynalog.BEAM_ON], table[:, dynalog.GANTRY] = (
        log.held,
        log.beam_on,
        gantry,
    )
    table[:, dynalog.COLLIMATOR] = 10 * _varian_deg(actual.collimator_deg, count)
    table[:, dynalog.Y_JAWS] = _outward_jaws_mm(actual, "jaws_y_mm", count)
    table[:, dynalog.X_JAWS] = _outward_jaws_mm(actual, "jaws_x_mm", count)
    patient_id = "" if "," in facts.patient_id else " ".join(facts.patient_id.splitlines())
    header = [
        "B",
        f"{SIMULATED * facts.simulated},,{patient_id}",
        f"{facts.plan_uid},{facts.beam_number}",
        *("102", str(pairs), "1"),
    ]
    files = []
    for side in (1, 0):
        for column, leaves_mm in enumerate((log.expected.leaves_mm, actual.leaves_mm)):
            table[:, dynalog.FIRST_LEAF + column :: 4] = (
                OUTWARD[side] * leaves_mm[:, side] / dynalog.TO_ISOCENTRE_MM
            )
        lines = (",".join(map(str, row)) for row in table.round().astype(int).tolist())
        files.append("".join(f"{line}\r\n" for line in (*header, *lines)).encode("latin-1", "replace"))
    return files[0], files[1]


def trf_log(logs: Sequence[BeamLog]) -> bytes:
    """Version 1, with one beam for each log, which must be of an Agility and sampled every 40 ms."""
    facts, tables = logs[0].facts, [_columns(log) for log in logs]
    tables[-1][trf.STATE][-1] = trf.ENDED_IN_FAULT if logs[-1].facts.stopped else trf.ENDED_WELL
    table = np.concatenate([np.column_stack(list(columns.values())) for columns in tables])
    texts = (
        f"{facts.started_at or datetime(2000, 1, 1):%y/%m/%d %H:%M:%S} Z",
        "+00:00",
        facts.beam_name[:50],
        SIMULATED if facts.simulated else facts.machine_name,
    )
    header = b"".join(bytes([len(text)]) + text.encode("latin-1", "replace") for text in texts)
    header += struct.pack("<dii", round(10 * sum(log.facts.set_to or 0 for log in logs)), 1, table.shape[1])
    header += b"".join(struct.pack("<2h", *item) for item in tables[0])
    return header + table.round().astype(int).astype("<i2").tobytes()


def _columns(log: BeamLog) -> dict[tuple[int, int], Floats]:
    def tenths(positions: Positions) -> Floats:
        assert positions.leaves_mm is not None
        angles_deg = np.column_stack([positions.gantry_deg, positions.collimator_deg])  # type: ignore[list-item]
        jaws_mm = _outward_jaws_mm(positions, "jaws_y_mm", len(angles_deg))
        return (
            10 * np.hstack([angles_deg, jaws_mm, positions.leaves_mm.reshape(len(angles_deg), -1)])
        ).round()

    actual, items = (
        tenths(log.actual),
        (trf.GANTRY, trf.COLLIMATOR, *trf.JAWS, *trf.LEAVES[0], *trf.LEAVES[1]),
    )
    errors = tenths(log.expected) - actual
    actual[:, :2] = (actual[:, :2] + 1800) % 3600 - 1800
    return {
        trf.STATE: np.where(log.held, trf.INTERSEGMENT, trf.RADIATION_ON).astype(float),
        trf.STEP_DOSE: 10 * log.meter,
        trf.RAW_DOSE: trf.RAW_PER_MU * log.meter,
        **{(item, trf.ACTUAL): column for item, column in zip(items, actual.T, strict=True)},
        **{(item, trf.ERROR): column for item, column in zip(items, errors.T, strict=True)},
    }
