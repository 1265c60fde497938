"""Commissioning into a folder that holds a machine: nothing is lost, and an earlier fit comes back."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer
from beam_data_samples import TABLE
from builders import SIX_MV, make_beam
from clinic import Clinic, run
from service.harness import Desk
from typer.testing import CliRunner

from epidverify.api.commission import CommissionOptions, commission
from epidverify.api.restore_machine import restore_machine
from epidverify.cli import restore_machine as restore_command
from epidverify.commission.replacement import NotReplaced, compare_fits
from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamDataRecord, ChamberLeaves
from epidverify.machine.folder import MACHINE_FILE, load_machine, locked, save_machine
from epidverify.machine.machine import Mlc
from epidverify.machine.spectrum import SpectralResponse
from epidverify.predict.generic import generic_model

PIXELS = Grid(-49.5, -49.5, 1, 1, 100, 100)
SQUARE = make_beam(jaws_x=(-25, 25), jaws_y=(-25, 25))
SAMPLES = Path(__file__).parents[1] / "machine"
HEADER, *ROWS = TABLE.splitlines()


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing takes longer than these small fits."""
    for name in ("_residuals", "_panel", "png_of"):
        monkeypatch.setattr(f"epidverify.report.commissioning.{name}", lambda *_, **__: b"")
    monkeypatch.setattr("epidverify.api.commission.beam_data_page", lambda *_: "beam data")
    monkeypatch.setattr("epidverify.report.commissioning_pdf.commissioning_pdf", lambda page: page.encode())


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("truth"), pixels=PIXELS)


@pytest.fixture(scope="module")
def first(clinic, tmp_path_factory):
    """A machine from one open field."""
    folder = tmp_path_factory.mktemp("first")
    commission([clinic.deliver(folder / "open.dcm", None, SQUARE)], folder / "linac")
    return folder / "linac"


@pytest.fixture
def linac(first, tmp_path):
    return shutil.copytree(first, tmp_path / "linac")


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        (tmp_path / "table.csv").write_text("\n".join([HEADER, *rows]))
        return tmp_path / "table.csv"

    return write


def stored(folder):
    return load_machine(folder).machine


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.*ml")}


def restore(*words):
    app = typer.Typer()
    app.command()(restore_command.restore_machine)
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def meanwhile(other_run):
    """A progress function that does `other_run` once, after the folder has been read."""
    waiting = [other_run]
    return lambda task, done, total: task.startswith("Fitting") and waiting and waiting.pop()()


def test_two_runs_for_different_qualities_are_both_kept(clinic, table, tmp_path):
    out, image = tmp_path / "linac", clinic.deliver(tmp_path / "open.dcm", None, SQUARE)
    clinic.plan(tmp_path / "plan", [make_beam((-5, 5))])

    def other_run():
        commission([table(ROWS[1].replace("6x", "10x")), tmp_path / "plan"], out)
        text = (out / MACHINE_FILE).read_text()
        (out / MACHINE_FILE).write_text(text.replace("pass_percent = 95.0", "pass_percent = 97"))

    commission([image], out, progress=meanwhile(other_run))
    machine = stored(out)
    assert (list(machine.qualities), machine.criteria.pass_percent) == (["10x", "6x"], 97)
    assert (machine.panel, machine.mlc) == (clinic.panel, Mlc.of(make_beam((-5, 5))))
    assert machine.qualities["6x"].beam.leaves == generic_model(SIX_MV, make_beam((-5, 5)).layers).leaves


def test_the_slower_of_two_runs_for_one_quality_is_refused(table, tmp_path):
    out, second = tmp_path / "linac", lambda: commission([table(ROWS[1].replace("8125", "8"))], out)
    with pytest.raises(MachineError, match="another run changed 6x"):
        commission([table(ROWS[1])], out, progress=meanwhile(second))
    assert not (out / "history").exists()


def test_a_run_saves_only_while_it_holds_the_folder(table, linac, monkeypatch):
    def save(*_):
        with locked(linac, wait_s=0):
            pass

    monkeypatch.setattr("epidverify.api.commission.save_machine", save)
    with pytest.raises(MachineError, match="another run is saving"):
        commission([table(ROWS[4])], linac)


def test_a_killed_run_leaves_no_lock(linac):
    script = """import pathlib, sys
from epidverify.machine.folder import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, linac], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(MachineError, match="another run is saving"), locked(linac, wait_s=0):
            pass
        holder.kill()
    with locked(linac, wait_s=5):
        assert list(stored(linac).qualities) == ["6x"]


def test_a_fit_that_moves_the_dose_replaces_only_on_request_and_can_be_undone(clinic, linac, table, tmp_path):
    before, earlier = files_in(linac), stored(linac).qualities["6x"]
    high = clinic.deliver(tmp_path / "high.dcm", None, SQUARE, lambda values, _: 1.03 * values)
    held = run("commission", high, "--out", linac)
    assert held.exit_code == 3 and "--replace" in held.stderr and "97.1 %" in held.stdout
    assert files_in(linac) == before

    assert run("commission", high, "--out", linac, "--replace").exit_code == 0
    later, report = stored(linac).qualities["6x"], (linac / "commissioning-6x.html").read_bytes()
    assert later.calibration.panel.signal_per_mu == pytest.approx(1.03 * signal_of(earlier), 1e-3)
    assert b"It replaced that one on request" in report
    assert (linac / "commissioning-6x.pdf").read_bytes() == report

    commission([table(ROWS[4])], linac)
    text = (linac / MACHINE_FILE).read_text()
    (linac / MACHINE_FILE).write_text(text.replace("pass_percent = 95.0", "pass_percent = 97"))
    assert "Restored 6x" in restore(linac).stdout
    machine = stored(linac)
    assert (machine.qualities["6x"], machine.criteria.pass_percent) == (earlier, 97)
    assert list(machine.qualities) == ["6x", "10fff"]
    assert files_in(linac)["commissioning-6x.html"] == before["commissioning-6x.html"]

    restore(linac)
    assert (stored(linac).qualities["6x"], files_in(linac)["commissioning-6x.html"]) == (later, report)
    oldest = min((linac / "history").iterdir()).name
    assert oldest in restore(linac, "--list").stdout
    assert restore(linac, oldest, "--quality", "10fff").exit_code == 3
    assert restore(linac, oldest).exit_code == 0 and stored(linac).qualities["6x"] == earlier


def signal_of(fit):
    return fit.calibration.panel.signal_per_mu


def test_more_images_and_a_small_drift_need_no_request_but_going_back_does(clinic, linac, tmp_path):
    for side in (25, 35):
        beam = make_beam(jaws_x=(-side, side), jaws_y=(-side, side))
        clinic.deliver(tmp_path / f"in/{side}.dcm", None, beam, lambda values, _: 1.01 * values)
    commission([tmp_path / "in"], linac, CommissionOptions(reference_gy=0.85))
    assert stored(linac).qualities["6x"].calibration.record.images == 2
    with pytest.raises(NotReplaced) as held:
        commission([tmp_path / "in/35.dcm"], linac)
    assert held.value.replacements[0].objections == [
        "Images: 1 against 2",
        "Different apertures: 1 against 2",
    ]


def changed(model, path, change):
    name, _, rest = path.partition(".")
    value = getattr(model, name)
    return model.model_copy(update={name: changed(value, rest, change) if rest else change(value)})


@pytest.mark.parametrize(
    ("path", "change", "objection"),
    [
        ("calibration.panel.signal_per_mu", lambda signal: 1.018 * signal, None),
        ("calibration.panel.signal_per_mu", lambda signal: 0.978 * signal, "measured dose: 102.2 %"),
        ("calibration.panel.tilt_per_100_mm", lambda _: (0.1, 0), "square, measured dose"),
        ("beam.leaves.gap_mm", lambda mm: mm + 0.5, "sweeping gap, predicted dose"),
        ("calibration.distances_mm", lambda _: (1500,), "Panel distances: 1500 mm against 1000 mm"),
        ("calibration.offset.y_mm", lambda _: (5, 0, 0, 0, 0), "Panel offset"),
        ("calibration.record.images", lambda _: 1, "Images: 1 against 2"),
    ],
)
def test_what_speaks_against_replacing_a_fit_of_format_1(path, change, objection):
    old, new = (stored(SAMPLES / name) for name in ("commissioned-1", "format-2"))
    for machine in (old, new):
        leaves = "beam.leaves.extra_gap_by_pair_mm", lambda _: (0.0,) * 12
        machine.qualities["6x"] = changed(machine.qualities["6x"], *leaves)
    new.qualities["6x"] = changed(new.qualities["6x"], path, change)
    objections = compare_fits(old, new, SIX_MV).objections
    assert objection in objections[0] if objection else objections == []


@pytest.mark.parametrize("sample", ["commissioned-1", "format-2"])
def test_less_beam_data_replaces_only_on_request(table, tmp_path, sample):
    linac = shutil.copytree(SAMPLES / sample, tmp_path / "linac")
    with pytest.raises(NotReplaced) as held:
        commission([table(ROWS[4])], linac)
    assert held.value.replacements[0].objections == ["Beam data, outputs: 1 against 2"]


CHAMBER = ChamberLeaves(transmission_percent=1.5, dosimetric_gap_mm=0.0, depth_mm=50, ssd_mm=950)


@pytest.mark.parametrize(
    ("change", "objections"),
    [
        ({}, []),
        ({"smallest_field_mm": 5.0}, []),
        ({"smallest_field_mm": 30.0}, ["Beam data, smallest field: 30 mm against 10 mm"]),
        ({"smallest_field_mm": None}, ["Beam data, smallest field: none against 10 mm"]),
        (
            {"chamber": None},
            [
                "Chamber's leaf transmission: none against 1.5 %",
                "Chamber's dosimetric leaf gap: none against 0 mm",
            ],
        ),
    ],
)
def test_losing_small_fields_or_the_chambers_leaves_speaks_against_replacing(change, objections):
    record = BeamDataRecord(outputs=5, smallest_field_mm=10, chamber=CHAMBER)
    old, new = (stored(SAMPLES / "format-2") for _ in range(2))
    for machine, data in ((old, record), (new, record.model_copy(update=change))):
        beam = machine.qualities["6x"].beam.model_copy(update={"beam_data": data, "from_beam_data": True})
        machine.qualities["6x"] = machine.qualities["6x"].model_copy(
            update={"beam": beam, "calibration": None}
        )
    assert compare_fits(old, new, SIX_MV).objections == objections


def test_the_step_to_waters_view_moves_both_doses_and_not_their_ratio():
    old, new = (stored(SAMPLES / "format-2") for _ in range(2))
    fit = changed(old.qualities["6x"], "beam.leaves.extra_gap_by_pair_mm", lambda _: (0.0,) * 12)
    response = SpectralResponse(leaves=0.65, scatter=1, gap_mm=0.3)
    old.qualities["6x"] = changed(fit, "calibration.panel.spectrum", lambda _: None)
    in_water = changed(fit, "beam", response.inverse().seen)
    new.qualities["6x"] = changed(in_water, "calibration.panel.spectrum", lambda _: response)
    assert [text.partition(":")[0] for text in compare_fits(old, new, SIX_MV).objections] == [
        "10 mm sweeping gap, measured dose",
        "10 mm sweeping gap, predicted dose",
    ]


def test_beam_data_is_fitted_again_once_a_plan_shows_that_leaves_shaped_it(clinic, table, tmp_path):
    out, agility = tmp_path / "linac", make_beam((-5, 5), boundaries=np.arange(-200.0, 201, 5))
    commission([table(*ROWS[:2])], out)
    clinic.plan(tmp_path / "plan", [agility])
    with pytest.raises(InputError, match="beam data of 6x was fitted without a plan"):
        commission([table(ROWS[4]), tmp_path / "plan"], out)
    machine = commission([table(*ROWS[:2]), tmp_path / "plan"], out).machine
    assert machine.qualities["6x"].beam.jaws_x == generic_model(SIX_MV, agility.layers).jaws_x
    with pytest.raises(MachineError, match="no readable fit"):
        restore_machine(out)


def test_another_measured_dose_replaces_only_on_request(table, tmp_path):
    commission([table(ROWS[1])], tmp_path / "linac")
    with pytest.raises(NotReplaced) as held:
        commission([table(ROWS[1].replace("8125", "8512"))], tmp_path / "linac")
    assert [text.partition(":")[0] for text in held.value.replacements[0].objections] == [
        "Reference dose at 50 mm"
    ]


@pytest.mark.parametrize(
    ("files", "objection"),
    [
        ("commission/RI.open-100.dcm", "Leaves: typical against fitted"),
        ("faults/leaf-offsets", "square, measured dose"),
    ],
)
def test_the_real_machine_is_not_replaced_by_one_image(
    real_data, truebeam_machine, tmp_path, files, objection
):
    linac = shutil.copytree(truebeam_machine, tmp_path / "linac")
    stray = real_data / "plans/monaco-arc.dcm"
    with pytest.raises(NotReplaced) as held:
        commission([real_data / "truebeam/6x" / files, stray], linac)
    objections = held.value.replacements[0].objections
    assert objections[0] == "Images: 1 against 9" and any(objection in text for text in objections)
    assert files_in(linac) == files_in(truebeam_machine)


def test_a_damaged_machine_is_restored_whole_and_kept(linac, table):
    before = files_in(linac)
    assert "no earlier version" in restore(linac).stderr
    commission([table(ROWS[4])], linac)
    (linac / MACHINE_FILE).write_text("format_version = 2\n")
    assert "Check its criteria" in restore(linac).stdout
    assert files_in(linac) == before
    assert max(linac.glob("history/*/machine.toml")).read_text() == "format_version = 2\n"
    assert "no version '..'" in restore(linac, "..").stderr


def test_images_follow_beam_data_and_restoring_takes_their_report_away(clinic, table, tmp_path):
    out = tmp_path / "room-1"
    commission([table(*ROWS[:2])], out)
    machine = commission([clinic.deliver(tmp_path / "open.dcm", None, SQUARE)], out).machine
    assert (machine.name, machine.qualities["6x"].beam.from_beam_data) == ("Linac", True)
    assert restore_machine(out, quality=BeamQuality(6, False)).machine.qualities["6x"].calibration is None
    assert sorted(files_in(out)) == ["beam-data-6x.html", MACHINE_FILE]


def test_a_linac_keeps_the_other_name_that_it_was_given(clinic, linac, tmp_path):
    renamed = clinic.deliver(tmp_path / "a.dcm", None, SQUARE, machine_name="TB1")
    assert run("commission", renamed, "--out", linac, "--same-linac").exit_code == 0
    again = clinic.deliver(tmp_path / "b.dcm", None, SQUARE, machine_name="tb1")
    assert commission([again], linac).machine.other_names == ("TB1",)


@pytest.mark.parametrize(
    ("name", "rows", "gives_mlc"),
    [("Linac", [], False), ("Other", ROWS[1:2], False), ("Linac", ROWS[1:2], True)],
)
def test_a_plan_without_images_shows_only_the_mlc_of_beam_data(
    clinic, table, tmp_path, name, rows, gives_mlc
):
    beam = replace(make_beam((-5, 5)), machine_name=name)
    clinic.plan(tmp_path / "in", [beam], patient=Patient("P2", "Other"))
    clinic.deliver(tmp_path / "in/open.dcm", None, SQUARE)
    done = commission([tmp_path / "in", *([table(*rows)] if rows else [])], tmp_path / "linac")
    assert done.machine.mlc == (Mlc.of(beam) if gives_mlc else None)
    assert [Path(each.file).name for each in done.unused] == ([] if gives_mlc else ["plan.dcm"])
    assert len(done.machine.qualities["6x"].input_sha256) == 1 + len(rows)


def test_the_service_sets_criteria_only_while_it_holds_the_folder(first, tmp_path, monkeypatch):
    desk = Desk(tmp_path / "data", first)
    folder = desk.store.folder.machines / "one"

    def save(machine, place):
        with pytest.raises(MachineError, match="another run"), locked(folder, wait_s=0):
            pass
        save_machine(machine, place)

    monkeypatch.setattr("epidverify.clinic.machines.installed.save_machine", save)
    with desk.store:
        desk.account("boss", "administrator").post("/api/machines/one/criteria", json={"pass_percent": 97})
    assert stored(folder).criteria.pass_percent == 97
