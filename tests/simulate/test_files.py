import json

import numpy as np
import pytest
from builders import l_shaped_beam
from typer.testing import CliRunner

from epidverify.api.simulate import LINACS, Fault, simulate, virtual_linac
from epidverify.cli.main import app
from epidverify.core.resample import interpolate
from epidverify.formats.beam_data.search import find_beam_data
from epidverify.formats.discovery import discover
from epidverify.formats.doses.read import read_dose
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.write import write_plan
from epidverify.simulate.plans import plan_of

PLAN = plan_of([l_shaped_beam()], "L")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("model", LINACS)
def test_a_delivery_reads_back_as_it_was_made(model, tmp_path):
    linac, faults = virtual_linac(model), [Fault.parse("incomplete=10")]
    written = simulate(linac, tmp_path, PLAN, faults=faults, seed=2)
    (made,) = linac.deliver_plan(PLAN, faults, 2)
    found = discover([written.delivery])
    assert (len(found.plans), found.doses, found.problems, found.ignored) == (1, (), (), ())

    (image,) = (stored.load() for stored in found.images)
    assert image.acquisition.simulated
    same = ("uid", "panel", "sid_mm", "patient", "taken_at", "machine_name", "plan_uid", "beam_number")
    for name in (*same, "meterset_mu", "meterset_trusted", "collimator_deg", "jaws_x_mm", "jaws_y_mm"):
        assert getattr(image.acquisition, name) == getattr(made.image.acquisition, name), name
    ours, theirs = made.image.signal, image.signal
    np.testing.assert_allclose(theirs.values, ours.values, atol=1e-4 * ours.values.max())
    np.testing.assert_allclose(theirs.grid.x_mm, ours.grid.x_mm, atol=1e-3)
    np.testing.assert_allclose(theirs.grid.y_mm, ours.grid.y_mm, atol=1e-3)

    dose = read_dose(written.truth / "RD.001.dcm")
    np.testing.assert_allclose(dose.gy, interpolate(made.dose.gy, made.dose.grid, dose.grid), atol=1e-5)
    truth = json.loads((written.truth / "errors.001.json").read_text(encoding="utf-8"))
    assert (truth["errors"], truth["delivered_mu"]) == ([{"kind": "incomplete", "value": 10}], 90)
    assert (written.array is not None) == (model == "clinac")


def test_a_seed_gives_the_same_files_again(tmp_path):
    for name in "ab":
        simulate(virtual_linac("clinac", 1), tmp_path / name, PLAN, seed=5, template=True)
    assert len(contents(tmp_path / "a")) == 6
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_the_array_file_has_a_scan_for_each_row_from_minus_y(tmp_path):
    written = simulate(virtual_linac("clinac"), tmp_path, plan_of([l_shaped_beam(collimator=0)], "L"))
    lines = (written.array / "001.mcc").read_text(encoding="utf-8").splitlines()
    gy = np.array([float(line.split()[1]) for line in lines if "#" in line]).reshape(27, 27)
    assert [line[-7:] for line in lines if "OFFAXIS_INPLANE" in line][:2] == ["-130.00", "-120.00"]
    assert gy[13 + 8, 13 + 2] > 0.7 > 0.1 > gy[13 + 2, 13 + 8]


def test_beam_data_and_the_template_are_read_by_the_product(tmp_path):
    result = CliRunner().invoke(app, ["simulate", "--beam-data", "--template", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["beam-data", "template"]
    assert [str(beam.quality) for beam in read_plan(tmp_path / "template" / "RP.dcm").beams] == ["6x", "6fff"]
    paths = [tmp_path / "beam-data"]
    measurements = find_beam_data(paths, discover(paths)).measurements
    outputs = {str(m.quality): m.gy_per_mu for m in measurements if hasattr(m, "gy_per_mu")}
    assert outputs == pytest.approx({"6x": 0.0095, "6fff": 0.0095}, rel=0.004)
    assert len(measurements) == 2 + 2 + 2 * 12


def test_the_command_delivers_a_plan_file_and_keeps_earlier_work(tmp_path):
    write_plan(tmp_path / "plan", PLAN)
    command = ["simulate", str(tmp_path / "plan"), "--linac", "clinac", "--out", str(tmp_path / "out")]
    assert CliRunner().invoke(app, command).exit_code == 0
    before = contents(tmp_path / "out")
    assert (tmp_path / "plan").read_bytes() in before.values()
    again = CliRunner().invoke(app, [*command, "--seed", "1"])
    assert (again.exit_code, contents(tmp_path / "out")) == (3, before)
    assert "there already" in again.output


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--site", "knee"], 3, "choose from head-and-neck"),
        (["--technique", "sliding-window", "--error", "output=2,beam=99"], 3, "no beam 99"),
        (["--technique", "sliding-window", "--linac", "agility", "--error", "jaw=2,side=X1"], 3, "no X jaws"),
        (["missing.dcm"], 3, "missing.dcm"),
        (["plan.dcm", "--site", "lung"], 2, "make a plan"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(tmp_path, options, code, message):
    result = CliRunner().invoke(
        app, ["simulate", "--out", str(tmp_path / "out"), *options], env={"COLUMNS": "200"}
    )
    assert result.exit_code == code
    assert message in result.output
    assert not list(tmp_path.iterdir())
