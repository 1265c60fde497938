"""The names at the top of the package, on a made-up linac."""

import ast
import doctest
import inspect
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import patients
import pytest
from builders import l_shaped_beam, make_beam
from clinic import Clinic, objections

import epidverify as ev
from epidverify.api.gamma import gamma
from epidverify.core.plan import Patient
from epidverify.formats.doses.write import write_dose
from epidverify.predict.fluence import predict_fluence

FUNCTIONS = [name for name in ev.__all__ if name.islower()]


@pytest.fixture
def clinic(tmp_path, monkeypatch):
    """The working folder holds `linac`, `export` with one L-shaped beam, and its predicted `dose.dcm`."""
    monkeypatch.chdir(tmp_path)
    clinic = Clinic(Path("linac"), offset_mm=(0.6, -0.4))
    clinic.case(Path("export"), [l_shaped_beam()])
    write_dose(Path("dose.dcm"), ev.predict_dose("export", "linac"), patient=Patient("P1"))
    return clinic


def first_script():
    (page,) = (Path(__file__).parents[2] / "docs").rglob("library.md")
    return re.search(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)[1]


def scaled(image, factor):
    return replace(image, signal=replace(image.signal, values=factor * image.signal.values))


def test_the_import_loads_nothing_else():
    code = "import sys, epidverify; print([m for m in sys.modules if m.startswith(('numpy', 'epidverify.'))])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"


def test_the_types_are_those_of_the_names():
    stub = ast.parse(Path(ev.__file__).with_suffix(".pyi").read_text())
    typed = {
        n.name: line.module for line in stub.body if isinstance(line, ast.ImportFrom) for n in line.names
    }
    assert typed == {name: getattr(ev, name).__module__ for name in ev.__all__}
    assert set(ev.__all__) <= set(dir(ev)) and not hasattr(ev, "read_plans")


@pytest.mark.parametrize(
    "name", [*FUNCTIONS, "BeamQuality", "Dose", "Grid", "ReadOptions", "ReferenceOptions"]
)
def test_each_function_gives_its_parameters_and_an_example_that_runs(clinic, name):
    if name == "dvh":
        folder = patients.write_patient(
            Path("patient"), plan := patients.plan_in_patient(patients.two_beams())
        )
        patients.write_planning_dose(folder / "RD.dcm", np.full(patients.DOSE_VOXELS.shape, 18), plan)
    function = getattr(ev, name)
    text = inspect.getdoc(function)
    described = {
        word for line in re.findall(r"^[a-z0-9_, ]+$", text, re.MULTILINE) for word in line.split(", ")
    }
    assert set(inspect.signature(function).parameters) <= described
    example = doctest.DocTestParser().get_doctest(text, {"epidverify": ev}, name, None, None)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


def test_the_first_script_of_the_manual_plots_a_gamma_map(clinic):
    script, names = first_script(), {}
    exec(script, names)
    assert len(script.splitlines()) <= 15
    assert names["gamma"].passed and Path("gamma.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("mu", "passes"), [(100, True), (106, False)])
def test_files_and_objects_get_the_commands_result(clinic, mu, passes):
    plan = ev.read_plan("export")
    clinic.deliver(Path("export/1.dcm"), plan, l_shaped_beam(mu=mu))
    expected = clinic.verify(Path("export"))
    from_files = ev.verify_plan("export", "linac")
    in_memory = ev.verify_plan([plan, ev.read_image(["export"])], ev.load_machine("linac"), out="reports")
    assert from_files.result == expected.model_copy(update={"verified_at": from_files.result.verified_at})
    assert (in_memory.result.beams, in_memory.result.checks) == (expected.beams, expected.checks)
    assert in_memory.passed is passes and len(in_memory.result.stated_by_user) == 2
    assert np.nanmax(in_memory.maps[1].gamma) == pytest.approx(expected.beams[0].max_gamma)
    assert in_memory.result.reports and all(Path(report).is_file() for report in in_memory.result.reports)
    with pytest.raises(TypeError):
        bool(in_memory)


def test_what_was_changed_in_memory_is_judged_and_recorded(clinic):
    plan, image, machine = ev.read_plan("export"), ev.read_image("export"), ev.load_machine("linac")
    assert "dose_differs" in objections(ev.verify_plan([plan, scaled(image, 1.06)], machine).result)
    other = replace(image, acquisition=replace(image.acquisition, patient=Patient("another")))
    assert not ev.verify_plan([plan, other], machine).passed
    renamed = replace(machine, machine=machine.machine.model_copy(update={"other_names": ("Linac 2",)}))
    assert len(ev.verify_plan("export", renamed).result.stated_by_user) == 1
    strict = ev.GammaCriteria(dose_percent=1)
    result = ev.verify_plan("export", machine, criteria=strict).result
    assert (result.criteria.gamma, result.machine_criteria) == (strict, machine.machine.criteria)


def test_copies_of_half_a_delivery_do_not_add_up(clinic):
    plan = ev.read_plan("export")
    half = ev.read_image(clinic.deliver(Path("export/1.dcm"), plan, l_shaped_beam(mu=50)))
    copy = replace(half, acquisition=replace(half.acquisition, uid="1.2.3"))
    for inputs in ([plan, half, copy], ["export", plan, copy]):
        (beam,) = ev.verify_plan(inputs, "linac").result.beams
        assert (beam.verdict, len(beam.images)) == ("fail", 1)


def test_one_verdict_never_stands_for_several_plans(clinic):
    other = clinic.plan(Path("export"), [make_beam()], name="other.dcm")
    for call in (lambda: ev.verify_plan("export", "linac"), lambda: ev.read_plan("export")):
        with pytest.raises(ev.InputError, match="2 plans"):
            call()
    chosen = ev.verify_plan("export", "linac", ev.VerifyOptions(only_plan=other.uid))
    assert (chosen.verdict, chosen.maps) == ("not_evaluated", {})
    assert len(ev.plot(chosen).axes) == 1
    assert [plan.uid == other.uid for plan in ev.read_plan(["export/plan.dcm", "export/other.dcm"])] == [0, 1]
    Path("export/other.dcm").write_bytes(Path("export/other.dcm").read_bytes()[:900])
    with pytest.raises(ev.InputError, match=r"other\.dcm"):
        ev.verify_plan("export", "linac")


def test_a_damaged_image_is_never_passed_over(clinic):
    Path("export/2.dcm").write_bytes(Path("export/1.dcm").read_bytes()[:5000])
    with pytest.raises(ev.InputError, match=r"2\.dcm"):
        ev.read_image(["export"])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: ev.read_plan("export/1.dcm"), ev.InputError),
        (lambda: ev.read_image("nowhere"), ev.InputError),
        (lambda: ev.read_image([]), ev.InputError),
        (lambda: ev.read_plan(""), ev.InputError),
        (lambda: ev.read_plan("export", {"quality": "6x"}), TypeError),
        (lambda: ev.read_dose("dose.dcm", ev.Cut("y", 50)), ev.InputError),
        (lambda: ev.load_machine("export"), ev.MachineError),
        (lambda: ev.predict_dose("export", "linac", number=2), ev.InputError),
        (lambda: ev.predict_dose("export", "linac", spacing_mm=0.001), ev.InputError),
        (lambda: ev.convert_image(np.ones((4, 4)), "linac"), TypeError),
        (lambda: ev.convert_image("export", "linac", converter="unet"), ev.MachineError),
        (lambda: ev.gamma_index("dose.dcm", ev.read_image("export")), TypeError),
        (lambda: ev.verify_plan([], "linac"), ev.InputError),
        (lambda: ev.verify_plan(["export", ev.read_dose("dose.dcm")], "linac"), TypeError),
        (lambda: ev.verify_plan("export", "linac", ev.VerifyOptions(only_plan="1.2")), ev.InputError),
        (lambda: ev.plot(np.ones((4, 4))), TypeError),
    ],
)
def test_a_mistake_is_refused(clinic, call, error):
    with pytest.raises(error):
        call()


def test_a_prediction_on_a_small_panels_points_still_holds_the_field(clinic):
    part = ev.Grid(10, 10, 1, 1, 30, 30)
    predicted = ev.predict_dose("export", "linac", grid=part)
    found = ev.gamma_index(predicted, ev.Dose(part, predicted.gy[predicted.grid.place_of(part)]))
    assert found.pass_rate_percent == 100 and "field_not_covered" in objections(found.result)


def test_a_generic_model_comes_with_a_warning():
    with pytest.warns(UserWarning, match="generic"):
        one, two = ev.predict_dose([make_beam(mu=100), make_beam(mu=200)], spacing_mm=4)
    np.testing.assert_allclose(two.gy, 2 * one.gy, atol=1e-5)


def test_gamma_of_files_and_of_doses_is_the_commands(clinic):
    measured = ev.convert_image("export", "linac")
    write_dose(Path("measured.dcm"), measured, patient=Patient("P1"))
    expected = gamma(Path("dose.dcm"), Path("measured.dcm"))
    assert ev.gamma_index("dose.dcm", "measured.dcm").result == expected
    for found in (ev.gamma_index("dose.dcm", measured), ev.gamma_index(ev.read_dose("dose.dcm"), measured)):
        assert found.passed and found.result.mean_gamma == pytest.approx(expected.mean_gamma, abs=1e-3)


def test_the_measured_fluence_is_the_delivered_one(clinic):
    beam = l_shaped_beam()
    measured = ev.measure_fluence("export", "linac", beam)
    expected = predict_fluence(beam, clinic.beam_model, measured.grid).mu
    inside, grid = expected > 0.95 * expected.max(), measured.grid
    assert np.median(measured.mu[inside] / expected[inside]) == pytest.approx(1, abs=0.005)
    for mm in np.meshgrid(grid.x_mm, grid.y_mm):
        assert np.average(mm, weights=measured.mu) == pytest.approx(
            np.average(mm, weights=expected), abs=0.15
        )


def test_every_plane_is_plotted_as_seen_from_the_source(clinic):
    image, dose = ev.read_image("export"), ev.read_dose("dose.dcm")
    found = ev.gamma_index(dose, dose)
    for what in (image, image.signal, ev.measure_fluence(image, "linac"), found, found.map, dose):
        figure = ev.plot(what)
        assert figure.axes[0].images[0].origin == "lower"
    box = dose.grid.box
    assert (*figure.axes[0].get_xlim(), *figure.axes[0].get_ylim()) == tuple(vars(box).values())
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_real_arc(real_data, truebeam_machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(truebeam_machine, "linac")
    folder, names = real_data / "truebeam/6x/verify/arc-fence-2018-10-05", {}
    Path("export").mkdir()
    shutil.copyfile(folder / "RP.arc-fence.dcm", "export/plan.dcm")
    shutil.copyfile(folder / "RI.arc-fence.0.dcm", "export/1.dcm")
    exec(first_script(), names)
    assert names["gamma"].passed
    verification = ev.verify_plan([ev.read_plan("export"), names["image"]], "linac")
    assert verification.passed
    assert verification.result.beams == ev.verify_plan("export", "linac").result.beams
