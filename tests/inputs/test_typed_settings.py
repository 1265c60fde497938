"""machine.toml and options as people type them, with what fuzzing found."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from builders import make_beam
from clinic import Clinic, run
from dicom_builders import l_pixels, save, varian_image

from epidverify.core.errors import InputError, MachineError
from epidverify.core.plan import Patient
from epidverify.core.quality import BeamQuality
from epidverify.formats.images.read import read_image
from epidverify.formats.options import entry_for
from epidverify.machine.folder import MACHINE_FILE, load_machine

LIMIT = "pass_percent = 95.0"


def retyped(folder, old, new, encoding="utf-8", sample=None):
    text = ((sample or Clinic(folder).folder) / MACHINE_FILE).read_text(encoding="utf-8")
    assert old in text
    (folder / MACHINE_FILE).write_text(text.replace(old, new), encoding=encoding, newline="\r\n")
    return folder


def test_a_machine_saved_by_notepad_reads_the_same(tmp_path):
    folder = retyped(tmp_path, LIMIT, "\n# Ours\n\tpass_percent=97  ", "utf-8-sig")
    assert load_machine(folder).machine.criteria.pass_percent == 97


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (LIMIT, "pass_percent = 97,5", "97,5.*decimal point"),
        (LIMIT, "pass_percent = 97 %", "no unit"),
        (LIMIT, "Pass_Percent = 97", "unknown key criteria.Pass_Percent"),
        (LIMIT, "pass_percent = nan", "criteria.pass_percent"),
        (LIMIT, "pass_percent = " + "9" * 5000, "digits"),
        (LIMIT, "pass_percent = " + "[" * 5000, "nested"),
        ("coverage_percent = 99.0", "coverage_percent = 0.99", "as a percentage"),
        ("[criteria.gamma]", "[Criteria.gamma]", "unknown key Criteria"),
        ("other_names", "other_name", "unknown key other_name"),
    ],
    ids=lambda text: text[:25],
)
def test_mistyped_criteria_are_refused_with_the_cause(tmp_path, old, new, cause):
    with pytest.raises(MachineError, match=f"{MACHINE_FILE}: .*{cause}"):
        load_machine(retyped(tmp_path, old, new))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[criteria]", '[mlc]\naxis = "x"\nboundaries_mm = []\n[criteria]', "mlc.boundaries_mm"),
        ("[criteria]", '[mlc]\naxis = "x"\nboundaries_mm = [[5, 0]]\n[criteria]', "mlc.boundaries_mm"),
        ("qualities.6x", "qualities.6X", "write the quality '6X' as 6x"),
    ],
    ids=lambda text: text[:25],
)
def test_a_mistyped_machine_without_a_seal_is_refused_with_the_cause(tmp_path, old, new, cause):
    with pytest.raises(MachineError, match=f"{MACHINE_FILE}: .*{cause}"):
        load_machine(retyped(tmp_path, old, new, sample=Path(__file__).parents[1] / "machine/format-1"))


@pytest.mark.parametrize(
    "text", ["0x", "9" * 400 + "x", "6" + " " * 100_000 + "y"], ids=["zero", "huge", "long"]
)
def test_no_beam_has_such_a_quality(text):
    with pytest.raises(InputError, match="not a beam quality"):
        BeamQuality.parse(text)


def test_a_description_that_starts_like_an_energy_of_zero_is_passed_over(tmp_path):
    path = save(varian_image(l_pixels(), RTImageDescription="0xFFF"), tmp_path / "RI")
    assert read_image(path).acquisition.quality == BeamQuality(6, None)


def test_a_typed_name_finds_its_file_however_accents_and_spaces_are_stored():
    assert (
        entry_for("export/Mu\u0308ller 1.dcm", ["m\u00fcller\u00a01.dcm", "2.dcm"])
        == "m\u00fcller\u00a01.dcm"
    )


def test_an_endless_plane_position_is_a_wrong_command_line():
    assert run("gamma", "a", "b", "--plane", "y=" + "9" * 400).exit_code == 2


def test_a_code_page_without_greek_takes_every_commands_help_and_paths(tmp_path):
    clinic = Clinic(tmp_path / "linac")
    plan = clinic.plan(tmp_path / "γ", [make_beam((-20, 20))], patient=Patient("Ω", "Ω"))
    clinic.deliver(tmp_path / "γ" / "1.dcm", plan, plan.beams[0])
    script = """
from epidverify.cli.main import app
for command in app.registered_commands:
    app([command.callback.__name__.replace("_", "-"), "--help"], standalone_mode=False)
planning = "commissioning-plan \\u03b3/plan.dcm --panel aS1200 --sid 1000 --out"
for words in ("inspect", "simulate --template --out", planning):
    app([*words.split(), "\\u03b3"], standalone_mode=False)
"""
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert b"Instructions: ?" in done.stdout and "280×260".encode("cp1252") in done.stdout
