import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from builders import SIX_MV, make_beam, real_plan
from pydicom.uid import RTPlanStorage
from typer.testing import CliRunner

from epidverify.api.commissioning_plan import write_commissioning_plan
from epidverify.cli.main import app
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient, Plan
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.write import item, plan_dataset

# Every supported plan of the public set, but for iplan-mlcy.
PLANS = {
    ("aS1200", 1000): "eclipse-10fff-hd120-arcs eclipse-10fff-sliding eclipse-6fff-arcs eclipse-mixed-energy "
    "eclipse-sliding pinnacle-hd120-arcs",
    ("aS1000", 1050): "eclipse-arcs-setup-beam eclipse-arcs eclipse-field-in-field "
    "eclipse-sliding-two-energies xio-static",
    ("Halcyon", None): "halcyon-arcs",
    ("iViewGT", None): "monaco-6fff-static monaco-arc monaco-conformal monaco-fraction-groups monaco-sliding "
    "monaco-sliding-nine-beams monaco-two-arcs pinnacle-40-pair-step-shoot pinnacle-agility-arcs "
    "pinnacle-agility-step-shoot raystation-agility-arcs raystation-agility-step-shoot",
}
PANEL_OF = {name: panel for panel, names in PLANS.items() for name in names.split()}
MIXED = ("monaco-conformal", "eclipse-mixed-energy", "eclipse-sliding-two-energies")


@pytest.fixture(scope="module", params=PANEL_OF)
def real(request, real_data, tmp_path_factory):
    template = real_data / "plans" / f"{request.param}.dcm"
    quality = real_plan(template).beams[0].quality if request.param in MIXED else None
    out = tmp_path_factory.mktemp("plan")
    return template, write_commissioning_plan(template, out, *PANEL_OF[request.param], quality)


def test_the_file_reads_back_as_the_beams_for_the_templates_linac(real):
    template, written = real
    source, back = real_plan(template).beams[0], read_plan(written.plan_path)
    assert not back.excluded
    assert written.minutes <= 30
    for beam, planned in zip(back.beams, written.plan.beams, strict=True):
        assert (beam.name, beam.machine_name, beam.quality) == (
            planned.name,
            source.machine_name,
            source.quality,
        )
        assert (beam.jaws_x_mm is None) == (source.jaws_x_mm is None)
        for name in ("cumulative_mu", "gantry_deg", "collimator_deg", "jaws_y_mm"):
            np.testing.assert_allclose(getattr(beam, name), getattr(planned, name), atol=1e-3)
        for index, (layer, wanted) in enumerate(zip(beam.layers, planned.layers, strict=True)):
            np.testing.assert_allclose(layer.boundaries_mm, source.layers[index].boundaries_mm)
            np.testing.assert_allclose([layer.bank1_mm, layer.bank2_mm], [wanted.bank1_mm, wanted.bank2_mm])


def validator_errors(path, folder):
    """Halcyon's private class is unknown to dciodvfy, which would then check nothing."""
    dataset = pydicom.dcmread(path, force=True)
    if dataset.SOPClassUID != RTPlanStorage:
        dataset.SOPClassUID = RTPlanStorage
        dataset.save_as(path := folder / "standard.dcm", enforce_file_format=True)
    run = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace", check=False)
    assert "RTPlan" in run.stderr.split(), run.stderr
    return set(re.findall(r"Error.*", run.stderr))


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy (Debian's dicom3tools) is not installed")
def test_dciodvfy_finds_no_error_that_the_template_lacks(real, tmp_path):
    template, written = real
    errors = validator_errors(written.plan_path, tmp_path)
    assert not errors or errors <= validator_errors(template, tmp_path)


def test_real_plans_that_cannot_serve_are_refused(real_data, tmp_path):
    for name, cause in (
        ("iplan-mlcy.dcm", "26 pairs along Y"),
        ("unsupported/electron.dcm", "electron"),
        ("eclipse-mixed-energy.dcm", "choose one with --quality"),
    ):
        with pytest.raises(InputError, match=f"{name.split('/')[-1]}.*{cause}"):
            write_commissioning_plan(real_data / "plans" / name, tmp_path / "out", "aS1000", 1000)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def template(tmp_path):
    """A made-up patient's plan, with the word SECRET wherever an identity could hide."""
    beams = tuple(
        replace(make_beam((-10, 10), number=number, quality=quality), name="SECRET")
        for number, quality in ((1, SIX_MV), (2, BeamQuality(10, True)))
    )
    patient = Patient("SECRET", "SECRET^Ann")
    dataset = plan_dataset(Plan(SourceFile(""), "1.2.3.987654", "SECRET", patient, "1.2.4.987654", beams))
    dataset.ReferencedStructureSetSequence = [item(ReferencedSOPInstanceUID="1.2.5.987654")]
    dataset.ReferencedDoseSequence = [item(ReferencedSOPInstanceUID="1.2.6.987654")]
    for beam, rate in zip(dataset.BeamSequence, ("400", "2400"), strict=True):
        beam.BeamDescription, beam.ManufacturerModelName = "SECRET", "TDS"
        beam.ControlPointSequence[0].DoseRateSet = rate
        for holder in (dataset, beam, beam.BeamLimitingDeviceSequence[0], beam.ControlPointSequence[0]):
            holder.private_block(0x3253, "SECRET", create=True).add_new(1, "LO", "SECRET")
        beam.BeamLimitingDeviceSequence[0].RTBeamLimitingDeviceType = "X"
        beam.BeamLimitingDeviceSequence[0].SourceToBeamLimitingDeviceDistance = "406"
    dataset.save_as(path := tmp_path / "template.dcm", enforce_file_format=True)
    return path


def run(template, out, *options):
    panel = ["--panel", "as1200", "--sid", "1500"]
    return CliRunner().invoke(app, ["commissioning-plan", str(template), "--out", str(out), *panel, *options])


def test_nothing_of_the_patient_is_written(template, tmp_path):
    assert run(template, tmp_path / "out", "--quality", "6x").exit_code == 0
    files = sorted((tmp_path / "out").iterdir())
    assert [file.name for file in files] == ["commissioning-6x.dcm", "commissioning-6x.txt"]
    assert not any(re.search(rb"SECRET|\.987654", file.read_bytes()) for file in files)
    dataset = pydicom.dcmread(files[0])
    assert (dataset.PatientID, dataset.ApprovalStatus) == ("EPIDQA", "UNAPPROVED")
    assert not any(element.is_private for element in dataset.iterall())
    sheet = files[1].read_text(encoding="utf-8")
    assert all(beam.BeamName in sheet for beam in dataset.BeamSequence)
    assert "1500 mm from the source" in sheet


@pytest.mark.parametrize(
    ("quality", "rate", "mode"),
    [("6x", 400, "STANDARD"), ("10fff", 2400, "NON_STANDARD"), ("18x", None, "STANDARD")],
)
def test_each_quality_takes_its_own_dose_rate(template, tmp_path, quality, rate, mode):
    assert run(template, tmp_path, "--quality", quality).exit_code == 0
    for beam in pydicom.dcmread(tmp_path / f"commissioning-{quality}.dcm").BeamSequence:
        first = beam.ControlPointSequence[0]
        assert (first.NominalBeamEnergy, first.get("DoseRateSet")) == (
            BeamQuality.parse(quality).energy_mv,
            rate,
        )
        assert (beam.PrimaryFluenceModeSequence[0].FluenceMode, beam.ManufacturerModelName) == (mode, "TDS")


def test_devices_keep_the_templates_types_where_those_can_hold_the_field(template, tmp_path):
    run(template, tmp_path, "--quality", "6x")
    beams = {b.BeamName[3:]: b for b in pydicom.dcmread(tmp_path / "commissioning-6x.dcm").BeamSequence}
    jaws = [beams[name].BeamLimitingDeviceSequence[0] for name in ("Square 80", "L at 30")]
    assert [(j.RTBeamLimitingDeviceType, j.SourceToBeamLimitingDeviceDistance) for j in jaws] == [
        ("X", 406),
        ("ASYMX", 406),
    ]
    assert [beams[name].BeamType for name in ("Fence", "Gap 5")] == ["STATIC", "DYNAMIC"]


def test_a_second_run_has_new_uids_and_never_overwrites(template, tmp_path):
    first, second = (write_commissioning_plan(template, tmp_path / n, "aS500", 1400, SIX_MV) for n in "ab")
    assert first.plan.uid != second.plan.uid
    again = run(template, tmp_path / "a", "--quality", "6x")
    assert (again.exit_code, "exists" in again.output) == (3, True)
    assert read_plan(first.plan_path).uid == first.plan.uid


def test_bad_input_gets_one_message_and_writes_nothing(template, tmp_path):
    for path, options, cause in (
        (template, [], "10fff and 6x"),
        (template, ["--quality", "six"], "not a beam quality"),
        (tmp_path, [], "folder"),
        (tmp_path / "absent.dcm", [], "absent.dcm"),
    ):
        result = run(path, tmp_path / "out", *options)
        assert (result.exit_code, cause in result.output) == (3, True), result.output
    assert list(tmp_path.iterdir()) == [template]
