"""A learned converter in `verify`: when it is used, and what keeps it from a wrong pass."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from builders import make_beam
from clinic import Clinic, answers, objections, run
from made_models import filter_files, install, smoothing

from epidverify.core.errors import MachineError
from epidverify.machine.folder import save_machine

BEAM = make_beam((-30, 30))
LOOSE = {"rms_percent": 100, "peak_percent": 100}


@pytest.fixture
def clinic(tmp_path):
    return Clinic(tmp_path / "linac")


@pytest.fixture
def case(clinic, tmp_path):
    clinic.case(tmp_path / "case", [BEAM])
    return tmp_path / "case"


def only_beam(clinic, case, **options):
    (beam,) = clinic.verify(case, **options).beams
    return beam


def test_the_default_model_gives_the_dose_and_the_analytic_one_the_fit(clinic, case):
    install(clinic, filter_files(gain=1.01))
    learned, plain = only_beam(clinic, case), only_beam(clinic, case, converter="analytic")
    assert (learned.verdict, learned.converter, plain.converter) == ("pass", "unet", "analytic")
    assert learned.dose_ratio / plain.dose_ratio == pytest.approx(1.01, abs=1e-4)
    assert learned.fit == plain.fit
    assert learned.learned_model.analytic_mean_gamma == plain.mean_gamma
    assert learned.learned_model.disagreement_peak_percent == pytest.approx(1, abs=0.02)
    assert plain.learned_model is None


@pytest.mark.parametrize("lack", ["accepted", "beats_analytic"])
def test_a_model_that_did_not_earn_it_is_used_only_by_name(clinic, case, lack):
    install(clinic, filter_files(), **{lack: False})
    assert only_beam(clinic, case).converter == "analytic"
    assert only_beam(clinic, case, converter="unet").converter == "unet"


def test_disagreement_beyond_validation_goes_to_review(clinic, case):
    install(clinic, filter_files(gain=1.022))
    beam = only_beam(clinic, case)
    assert (beam.verdict, beam.pass_rate_percent) == ("review", 100)
    assert objections(beam) == {"converters_differ"}


@pytest.mark.parametrize("accepted", [True, False])
def test_a_model_that_hides_an_output_error_cannot_pass_it(clinic, tmp_path, accepted):
    gain = 1.06
    install(clinic, filter_files(gain=1 / gain), most_disagreement=LOOSE, accepted=accepted)
    plan = clinic.plan(tmp_path / "case", [BEAM])
    clinic.deliver(tmp_path / "case/1.dcm", plan, BEAM, lambda values, _: values * gain)
    beam = only_beam(clinic, tmp_path / "case", converter="unet")
    assert (beam.verdict, beam.pass_rate_percent) == ("review", 100)
    assert answers(beam)["converter", "dose_differs"]["difference_percent"] == pytest.approx(6, abs=0.5)


def test_a_model_that_smooths_a_leaf_away_does_not_hide_it_from_the_fit(clinic, tmp_path):
    install(clinic, filter_files(smoothing(21)), most_disagreement=LOOSE)
    plan, bank = clinic.plan(tmp_path / "case", [BEAM]), np.full(60, 30.0)
    bank[30] += 2
    clinic.deliver(tmp_path / "case/1.dcm", plan, make_beam((-30, bank)))
    beam = only_beam(clinic, tmp_path / "case")
    (finding,) = (finding for finding in beam.findings if finding.kind == "leaf")
    assert beam.verdict != "pass"
    assert (finding.leaf_pair, finding.value) == (31, pytest.approx(2, abs=0.2))


@pytest.mark.parametrize(
    ("valid", "cause"),
    [
        ({"field_y_mm": (-40, 120)}, "the field's edge in y"),
        ({"area_cm2": (1, 20)}, "the field's area"),
        ({"peak_gy": (2, 3)}, "the highest dose"),
        ({"distance_mm": (1480, 1520)}, "the panel's distance"),
    ],
)
def test_an_image_out_of_range_falls_to_the_analytic_converter(clinic, case, valid, cause):
    install(clinic, filter_files(gain=1.01), valid)
    beam = only_beam(clinic, case, converter="unet")
    assert (beam.converter, beam.learned_model) == ("analytic", None)
    assert f"the analytic converter took the place of unet: {cause}" in beam.notes[0]


def test_recommissioning_retires_a_model(clinic, case):
    install(clinic, filter_files())
    again = clinic.machine.qualities["6x"].model_copy(update={"commissioned_at": datetime.now(UTC)})
    save_machine(clinic.machine.model_copy(update={"qualities": {"6x": again}}), clinic.folder)
    by_default, by_name = only_beam(clinic, case), only_beam(clinic, case, converter="unet")
    assert (by_default.converter, by_name.verdict) == ("analytic", "not_evaluated")
    assert "train it again" in by_default.notes[0]
    assert "train it again" in by_name.reasons[0]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("network.onnx", b"other", "not the file that was tested"),
        ("model.toml", b"format_version = 3", "from a later epidverify"),
        ("model.toml", b"\xff", "not as `train` wrote it"),
    ],
)
def test_a_damaged_model_judges_nothing(clinic, case, file, content, cause):
    install(clinic, filter_files())
    (clinic.folder / "models/6x/unet" / file).write_bytes(content)
    beam = only_beam(clinic, case)
    assert beam.verdict == "not_evaluated"
    assert cause in beam.reasons[0]
    assert only_beam(clinic, case, converter="analytic").verdict == "pass"


def test_a_model_that_lost_its_record_is_not_passed_over(clinic, case):
    install(clinic, filter_files())
    (clinic.folder / "models/6x/unet/model.toml").unlink()
    beam = only_beam(clinic, case)
    assert beam.verdict == "not_evaluated"
    assert "model.toml" in beam.reasons[0]


def test_a_training_image_is_no_independent_check(clinic, case):
    (image,) = only_beam(clinic, case).images
    install(clinic, filter_files(), image_sha256=(image.sha256,))
    assert any("unet was trained on this image" in note for note in only_beam(clinic, case).notes)


def test_a_converter_that_is_not_there_is_named(clinic, case):
    assert "run `train --model mlp`" in only_beam(clinic, case, converter="mlp").reasons[0]
    with pytest.raises(MachineError, match="choose from analytic, unet"):
        clinic.verify(case, converter="../unet")


def test_a_replaced_model_is_kept(clinic):
    first = filter_files(gain=1.01)
    install(clinic, first)
    install(clinic, filter_files())
    (kept,) = clinic.folder.glob("history/*/models/6x/unet/modulation.safetensors")
    assert kept.read_bytes() == first[kept.name]


def test_convert_warns_of_disagreement(clinic, case, tmp_path):
    install(clinic, filter_files(gain=1.05))
    shown = run("convert", case, "--machine", clinic.folder, "--out", tmp_path / "doses").output
    assert "by the unet converter" in shown
    assert "unet and the analytic converter differ" in shown


def test_verify_needs_no_torch_and_sends_no_telemetry(clinic, case):
    install(clinic, filter_files())
    script = """
import os, sys
class Watch:
    def find_spec(self, name, *rest):
        if name == "torch" or (name == "onnxruntime" and os.environ.get("ORT_DISABLE_TELEMETRY") != "1"):
            raise SystemExit(f"imported {name}")
sys.meta_path.insert(0, Watch())
from epidverify.cli.main import app
app()
"""
    words = [sys.executable, "-c", script, "verify", case, "--machine", clinic.folder, "--json"]
    done = subprocess.run(words, capture_output=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "0"})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["beams"][0]["converter"] == "unet"
