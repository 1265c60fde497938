import json
import os
import subprocess
import sys

import pytest
from builders import l_shaped_beam, make_beam
from clinic import Clinic, edit_dicom, run

from epidverify.core.plan import Patient
from epidverify.core.quality import BeamQuality

SQUARE, ELL = make_beam(), l_shaped_beam(number=2)
LONG = make_beam(jaws_x=(-20, 20), jaws_y=(-180, 180), number=3)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"))


def objects(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def test_each_plan_has_one_line_and_the_worst_sets_the_exit_code(clinic, tmp_path):
    command = ("verify", tmp_path, "--machine", clinic.folder, "--json")
    clinic.case(tmp_path / "a", [SQUARE])
    assert run(*command).exit_code == 0
    plan = clinic.plan(tmp_path / "b", [SQUARE], patient=Patient("P2"))
    assert run(*command).exit_code == 3
    clinic.deliver(tmp_path / "b" / "1.dcm", plan, make_beam(mu=80.0))
    outcome = run(*command)
    first, second = objects(outcome)
    assert (outcome.exit_code, first["verdict"], second["verdict"]) == (1, "pass", "fail")
    fixed = "number verdict reasons converter pass_rate_percent mean_gamma points coverage_percent dose_ratio"
    assert set(first["beams"][0]) >= {*fixed.split(), "fit", "findings"}
    assert second["beams"][0]["dose_ratio"] == pytest.approx(0.8, abs=0.005)


def test_the_table_shows_verdict_and_reasons_and_names_as_text(clinic, tmp_path):
    clinic.case(tmp_path, [SQUARE, ELL], label="[red]\x1b[2J")
    (tmp_path / "2.dcm").unlink()
    shown = run("verify", tmp_path, "--machine", clinic.folder).stdout
    assert "[red]" in shown and "\x1b" not in shown
    assert "Verdict: NOT EVALUATED" in shown and "beam 2: no image" in shown


@pytest.mark.parametrize("mistake", ["path", "machine", "table", "empty"])
def test_an_error_is_one_json_object_and_leaves_no_folder(clinic, tmp_path, mistake):
    absent = tmp_path / "absent"
    words = [absent if mistake == "path" else tmp_path, "--machine"]
    words += [absent if mistake == "machine" else clinic.folder]
    words += ["--pairings", absent] if mistake == "table" else []
    outcome = run("verify", *words, "--json", "--out", tmp_path / "out")
    (result,) = objects(outcome)
    assert (outcome.exit_code, result["verdict"]) == (3, "not_evaluated")
    assert str(tmp_path) in result["reasons"][0] and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "words",
    [
        "--criteria 3",
        "--criteria 0/2",
        "--criteria 3mm/2%",
        "--threshold 100",
        "--threshold nan",
        "--quality six",
        "--scale-factor 0",
        "--nonsense",
    ],
)
def test_a_wrong_command_line_exits_2(clinic, tmp_path, words):
    outcome = run("verify", tmp_path, "--machine", clinic.folder, "--json", *words.split())
    assert (outcome.exit_code, outcome.stdout) == (2, "")


def test_criteria_and_pairings_reach_the_result(clinic, tmp_path):
    plan = clinic.plan(tmp_path, [SQUARE, make_beam(number=2)])
    for name in "ab":
        clinic.deliver(tmp_path / f"{name}.dcm", plan, SQUARE, beam_number=None)
    command = ("verify", tmp_path, "--machine", clinic.folder, "--json")
    assert run(*command).exit_code == 3
    (tmp_path / "pairs.csv").write_text("File;Beam\na.dcm;2\nb.dcm;1\n")
    criteria = ("--criteria", "2,5%/1mm", "--local", "--threshold", "20")
    (result,) = objects(run(*command, "--pairings", tmp_path / "pairs.csv", *criteria))
    assert result["verdict"] == "pass" and result["beams"][0]["images"][0]["file"].endswith("b.dcm")
    assert list(result["criteria"]["gamma"].values()) == [2.5, 1, 20, True]


def test_json_alone_does_not_import_the_report_libraries(clinic, tmp_path):
    clinic.case(tmp_path, [SQUARE])
    script = (
        "import sys; from epidverify.cli.main import app; app(standalone_mode=False); "
        "sys.exit(bool({'matplotlib', 'reportlab'} & set(sys.modules)))"
    )
    words = ["verify", tmp_path, "--machine", clinic.folder, "--json"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, check=True)
    assert json.loads(done.stdout)["verdict"] == "pass"


def test_a_console_that_lacks_a_names_letters_still_gets_the_verdict(clinic, tmp_path):
    clinic.plan(tmp_path, [SQUARE], patient=Patient("P1", "Ωμέγα"))
    script = "from epidverify.cli.main import app; app()"
    command = [sys.executable, "-c", script, "verify", tmp_path, "--machine", clinic.folder]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 3 and b"Verdict: NOT EVALUATED" in done.stdout


def test_predict_names_what_it_cannot_do_and_writes_the_rest(clinic, tmp_path):
    clinic.plan(tmp_path, [SQUARE, ELL, LONG])
    edit_dicom(tmp_path / "plan.dcm", lambda plan: setattr(plan.BeamSequence[1], "RadiationType", "ELECTRON"))
    outcome = run("predict", tmp_path / "plan.dcm", "--machine", clinic.folder, "--out", tmp_path / "out")
    assert outcome.exit_code == 3 and "beam 2 (Beam 2): NOT WRITTEN: electron" in outcome.stdout
    assert sorted(path.name[-10:] for path in (tmp_path / "out").iterdir()) == ["beam-1.dcm", "beam-3.dcm"]
    assert outcome.stdout.count("electronics") == 1 and "280 × 260 mm" in outcome.stdout


def test_predict_says_what_a_generic_model_assumes(clinic, tmp_path):
    clinic.plan(tmp_path, [make_beam(quality=BeamQuality(6, None))])
    command = ("predict", tmp_path / "plan.dcm", "--out", tmp_path / "out")
    shown = run(*command).stdout
    assert "generic model" in shown and "rests on" in shown and "so flattened was assumed" in shown
    assert "was assumed" not in run(*command, "--quality", "6fff").stdout


def test_predict_convert_and_gamma_agree_with_verify(clinic, tmp_path):
    plan = clinic.plan(tmp_path / "case", [ELL])
    clinic.deliver(tmp_path / "case" / "1.dcm", plan, l_shaped_beam(number=2, mu=102.0))
    for command in ("predict", "convert"):
        assert (
            run(command, tmp_path / "case", "--machine", clinic.folder, "--out", tmp_path / command).exit_code
            == 0
        )
    (predicted,), (measured,) = (tmp_path / "predict").iterdir(), (tmp_path / "convert").iterdir()
    outcome = run("gamma", predicted, measured, "--json")
    (result,), (beam,) = objects(outcome), clinic.verify(tmp_path / "case").beams
    assert (outcome.exit_code, result["verdict"]) == (0, "pass")
    assert result["dose_ratio"] == pytest.approx(beam.dose_ratio, abs=0.002)
    assert result["mean_gamma"] == pytest.approx(beam.mean_gamma, abs=0.03)
    assert run("gamma", predicted, measured, "--criteria", "1/0.5").exit_code == 1
    outcome = run("gamma", predicted, tmp_path / "case" / "plan.dcm", "--json")
    assert (outcome.exit_code, objects(outcome)[0]["verdict"]) == (3, "not_evaluated")


def test_gamma_takes_a_plane_of_a_volume(clinic, tmp_path):
    clinic.plan(tmp_path, [ELL])
    run("predict", tmp_path / "plan.dcm", "--out", tmp_path / "out")
    (plane,), volume = (tmp_path / "out").iterdir(), tmp_path / "volume.dcm"
    volume.write_bytes(plane.read_bytes())

    def add_half_as_much(dose):
        dose.PixelData += (dose.pixel_array // 2).tobytes()
        dose.NumberOfFrames, dose.GridFrameOffsetVector = 2, [0, 10]

    edit_dicom(volume, add_half_as_much)
    assert "--plane" in run("gamma", plane, volume).stderr
    (result,) = objects(run("gamma", plane, volume, "--plane", "y=5", "--json"))
    assert result["dose_ratio"] == pytest.approx(0.75, abs=1e-4)


def test_convert_keeps_images_of_one_name_apart_and_names_the_unusable(clinic, tmp_path):
    for folder, sid_mm in (("a", 1000.0), ("b", 1000.0), ("c", 1200.0)):
        clinic.deliver(tmp_path / "in" / folder / "1.dcm", None, SQUARE, sid_mm=sid_mm)
    outcome = run("convert", tmp_path / "in", "--machine", clinic.folder, "--out", tmp_path / "out")
    assert outcome.exit_code == 3 and "1200 mm" in outcome.stdout
    assert len(list((tmp_path / "out").iterdir())) == 2


@pytest.mark.parametrize("commissioned", [True, False])
def test_inspect_matches_and_says_what_is_missing(tmp_path, commissioned):
    elekta, case = Clinic(tmp_path / "linac", elekta=True), tmp_path / "case"
    elekta.case(case, [SQUARE, ELL, LONG])
    (case / "3.dcm").unlink()
    (case / "notes.txt").write_text("hello")
    machine = ["--machine", elekta.folder] if commissioned else []
    outcome = run("inspect", case, "--json", *machine)
    plan, first, second, notes = objects(outcome)
    assert outcome.exit_code == 0
    assert (first["beam_number"], second["beam_number"], notes["kind"]) == (1, 2, "other")
    assert "no image" in plan["beams"][2]["missing"] and "electronics" in plan["beams"][2]["warnings"][0]
    (case / "3.dcm").write_bytes(b"")
    outcome = run("inspect", case, *machine)
    assert outcome.exit_code == 3 and "problem: it is damaged" in outcome.stdout
