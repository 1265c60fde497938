"""The readers of logs: what they give for whole files, and that they refuse damaged ones."""

import binascii
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from log_samples import DYNALOG, NOON, TRAJECTORY, TRF, log_of, plan_of, record_of, saved_log, sliding

from epidverify.core.errors import InputError
from epidverify.formats import limits
from epidverify.formats.discovery import discover
from epidverify.formats.logs import write
from epidverify.formats.logs.trajectory import checksum

KINDS = {"trajectory": (TRAJECTORY, 10), "dynalog": (DYNALOG, 10), "trf": (TRF, 80)}


def read(folder, content=None):
    if content is not None:
        (folder / "any").write_bytes(content)
    found = discover([folder])
    assert found.problems == ()
    return [log.load() for log in found.logs]


def refused(folder):
    found = discover([folder])
    assert found.logs == () and found.problems and found.ignored == ()
    assert {problem.kind for problem in found.problems} <= {"log", "record"}
    return found.problems[0].reason


def resealed(content):
    return bytes(content[:-2]) + checksum(bytes(content[:-2]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_written_log_reads_back_under_any_name(kind, tmp_path):
    recorder, pairs = KINDS[kind]
    beam = sliding(pairs, arc_deg=30)
    # The jaws hide more of a mirrored opening, which tells a Dynalog's banks apart.
    for index, file in enumerate(saved_log(tmp_path, beam, recorder=recorder)):
        file.rename(tmp_path / f"{9 - index}.txt")
    (log,), written = read(tmp_path), log_of(beam, recorder=recorder)
    for side in ("expected", "actual"):
        for name, track in getattr(log, side).tracks().items():
            if name != "couch_mm":
                assert track == pytest.approx(getattr(getattr(written, side), name), abs=0.25)
    assert log.delivered == pytest.approx(30 if kind == "dynalog" else 40, abs=0.1)
    assert (log.facts.simulated, log.facts.stopped) == (True, False)


@pytest.mark.parametrize("version", ["2.1", "3.0", "4.0", "5.1"])
def test_each_sub_beam_is_a_log_of_its_own(version, tmp_path):
    beams = [sliding(mu=20), sliding(mu=30, number=2, gantry_deg=90)]
    logs = read(tmp_path, write.trajectory_log([log_of(beam, patient_id="P1") for beam in beams], version))
    assert [(log.facts.beam_name, log.facts.set_to) for log in logs] == [("Field_1", 20), ("Field_2", 30)]
    assert [log.meter[[0, -1]].tolist() for log in logs] == [[0, 20], [0, 30]]
    is_late = version >= "4"
    assert (logs[0].facts.patient_id, logs[0].facts.untried) == ("P1" * is_late, is_late)


def test_the_modified_scale_has_iec_angles(tmp_path):
    content = bytearray(write.trajectory_log([log_of(replace(sliding(gantry_deg=30), couch_deg=10.0))]))
    struct.pack_into("<i", content, 44 + 8 * 14, 2)
    (log,) = read(tmp_path, resealed(content))
    # The file's numbers are 150, 160 and 170.
    assert (log.actual.gantry_deg[0], log.actual.collimator_deg[0], log.actual.couch_deg[0]) == (
        150,
        160,
        190,
    )


@pytest.mark.parametrize("size", [0, 1, 32766, 32767, 32768, 100_000])
def test_the_fast_checksum_equals_the_plain_one(size):
    content = np.random.default_rng(size).bytes(size)
    assert checksum(content) == struct.pack("<H", binascii.crc_hqx(content, 0xFFFF))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_cut_log_is_never_a_beam_that_stopped(kind, share, tmp_path):
    recorder, pairs = KINDS[kind]
    file, *_ = saved_log(tmp_path, sliding(pairs), recorder=recorder)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    assert refused(tmp_path)


def test_logs_cut_between_two_samples_are_refused(tmp_path):
    (file,) = saved_log(tmp_path / "trf", sliding(80), recorder=TRF)
    file.write_bytes(file.read_bytes()[: -40 * 2 * 331])
    assert "before the linac ended" in refused(tmp_path / "trf")
    for file in saved_log(tmp_path / "dynalog", sliding(), recorder=DYNALOG):
        file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-40]))
    assert "with the beam on" in refused(tmp_path / "dynalog")


@pytest.mark.parametrize("kind", KINDS)
def test_a_beam_that_stopped_is_read_as_one(kind, tmp_path):
    recorder, pairs = KINDS[kind]
    saved_log(tmp_path, sliding(pairs), "incomplete=25", recorder=recorder)
    (log,) = read(tmp_path)
    assert (log.facts.stopped, log.delivered) == (True, pytest.approx(0.75 if kind == "dynalog" else 30))


@pytest.mark.parametrize("column", [1, 3, 10, 12, 20])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_value_that_is_no_position_is_refused(column, value, tmp_path):
    content = bytearray(write.trajectory_log([log_of(sliding())]))
    struct.pack_into("<2f", content, 1024 + 560 + 8 * (35 * 100 + column), value, value)
    (tmp_path / "log").write_bytes(resealed(content))
    assert "damaged" in refused(tmp_path)


def test_a_changed_byte_and_a_truncated_log_are_refused(tmp_path):
    content = bytearray(write.trajectory_log([log_of(sliding())]))
    content[5000] ^= 1
    (tmp_path / "log").write_bytes(content)
    assert "checksum" in refused(tmp_path)
    struct.pack_into("<i", content, 44 + 8 * 14 + 8, 1)
    (tmp_path / "log").write_bytes(resealed(content))
    assert "linac cut the log short" in refused(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_log_past_the_limit_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOG_SAMPLES", 50)
    recorder, pairs = KINDS[kind]
    saved_log(tmp_path, sliding(pairs), recorder=recorder)
    assert "past the limit" in refused(tmp_path)


def test_a_dynalog_needs_its_own_partner(tmp_path):
    first = saved_log(tmp_path, sliding(), recorder=DYNALOG)
    second = saved_log(tmp_path, sliding(mu=30), recorder=DYNALOG, started_at=NOON.replace(hour=13))
    assert len(read(tmp_path)) == 2
    second[1].replace(first[1])
    second[0].unlink()
    assert "the other is missing" in refused(tmp_path)


def test_copies_count_once_and_archives_are_opened(tmp_path):
    files = saved_log(tmp_path, sliding(), recorder=DYNALOG) + saved_log(tmp_path, sliding())
    with zipfile.ZipFile(tmp_path / "0.zip", "w") as archive:
        for file in files:
            archive.write(file, file.name)
    assert sorted(log.facts.format for log in read(tmp_path)) == ["Dynalog", "trajectory log"]


def test_a_log_that_changes_after_it_was_found_is_not_used(tmp_path):
    saved_log(tmp_path, sliding())
    (found,) = discover([tmp_path]).logs
    saved_log(tmp_path, sliding(mu=41))
    with pytest.raises(InputError, match="changed"):
        found.load()


def test_a_treatment_record_gives_its_session(tmp_path):
    beam = sliding(arc_deg=30)
    (log,) = read(tmp_path, record := record_of(plan_of([beam]), 10, 25))
    assert (log.delivered, log.facts.stopped, log.facts.beam_number, log.facts.started_at) == (
        15,
        True,
        1,
        NOON,
    )
    assert log.expected_meter[log.beam_on].tolist() == [10, 15, 20, 25]
    assert log.actual.gantry_deg == pytest.approx(beam.gantry_deg)
    assert log.actual.leaves_mm[:, 1] == pytest.approx(beam.layers[0].bank2_mm, abs=0.01)
    (tmp_path / "any").write_bytes(record[:-300])
    assert refused(tmp_path)
