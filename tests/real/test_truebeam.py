"""A real TrueBeam, fitted on its `commission` folders alone."""

import shutil
from statistics import mean

import numpy as np
import pydicom
import pytest
from clinic import check_of, edit_dicom, objections, run

from epidverify.api.commission import commission
from epidverify.api.verify import VerifyOptions, verify

ARCS = ["dose-rate", "leaf-speed-2018-10-12"]


@pytest.fixture
def copy_of(real_data, tmp_path):
    def copy(name):
        return shutil.copytree(
            real_data / "truebeam" / name, tmp_path / "case", copy_function=shutil.copyfile
        )

    return copy


def arc_of(folder, machine):
    """Only the arc, which is beam 0, keeps its image."""
    for image in folder.glob("RI.*.1.dcm"):
        folder.chmod(0o755)
        image.unlink()
    return verify([folder], machine)[0].beams[0]


def strip_header(folder):
    def strip(image):
        for dataset in (image, *image.ExposureSequence):
            for name in ["MetersetExposure", "ExposureTime", "BeamLimitingDeviceSequence", "GantryAngle"]:
                dataset.pop(name, None)
            dataset.pop("BeamLimitingDeviceAngle", None)

    for path in folder.glob("RI.*"):
        edit_dicom(path, strip)


def edit_plan(folder, mu_percent=0.0, gap_mm=0.0, collimator_deg=0.0):
    (path,) = folder.glob("RP.*")
    plan = pydicom.dcmread(path)
    reference, points = (
        plan.FractionGroupSequence[0].ReferencedBeamSequence[0],
        plan.BeamSequence[0].ControlPointSequence,
    )
    reference.BeamMeterset = f"{reference.BeamMeterset * (1 + mu_percent / 100):.4f}"
    points[0].BeamLimitingDeviceAngle = collimator_deg
    for device in (device for point in points for device in point.BeamLimitingDevicePositionSequence):
        if device.RTBeamLimitingDeviceType == "MLCX":
            banks = np.reshape(device.LeafJawPositions, (2, -1)) + np.array([[-0.5], [0.5]]) * gap_mm
            device.LeafJawPositions = [f"{mm:.3f}" for mm in banks.ravel()]
    plan.save_as(path)


def test_every_proper_delivery_passes(real_data, truebeam_machine):
    folders = sorted(real_data.glob("truebeam/*/verify/*"))
    beams = [beam for folder in folders for beam in verify([folder], truebeam_machine)[0].beams]
    assert len(beams) == 15
    assert [beam.verdict for beam in beams] == ["pass"] * 15
    assert not any(beam.findings for beam in beams)
    assert mean(beam.pass_rate_percent for beam in beams) >= 99.5
    for beam in beams:
        # A fence's dose moves by 1 % for about 0.02 mm of gap; docs/validation.md gives the figures.
        assert beam.dose_ratio == pytest.approx(1, abs=0.04 if "PF" in beam.name else 0.02)


def test_the_tighter_criterion_holds_on_an_aperture_that_was_not_fitted(real_data, truebeam_machine):
    options = VerifyOptions(gamma={"dose_percent": 2})
    (result,) = verify(
        [real_data / "truebeam/6x/verify/dose-rate-2018-10-05"], truebeam_machine, None, options
    )
    assert min(beam.pass_rate_percent for beam in result.beams) >= 95


@pytest.mark.parametrize("arc", ARCS)
@pytest.mark.parametrize(
    "edit", [{"mu_percent": 5}, {"mu_percent": -5}, {"gap_mm": 2}, {"collimator_deg": 5}]
)
def test_an_edited_plan_does_not_pass_without_the_header(copy_of, truebeam_machine, arc, edit):
    folder = copy_of(f"6x/verify/{arc}")
    strip_header(folder)
    edit_plan(folder, **edit)
    beam = arc_of(folder, truebeam_machine)
    assert beam.verdict in ("review", "fail") and not beam.header_checked


@pytest.mark.parametrize("arc", ARCS)
def test_the_fit_follows_an_edited_plan(copy_of, truebeam_machine, arc):
    folder = copy_of(f"6x/verify/{arc}")
    (path,) = folder.glob("RP.*")
    original, before = path.read_bytes(), arc_of(folder, truebeam_machine).fit
    for edit, key, within in (("gap_mm", "leaf_gap_mm", 0.1), ("mu_percent", "output_percent", 0.5)):
        for size in np.array([1, -1]) * (0.5 if edit == "gap_mm" else 2):
            path.write_bytes(original)
            edit_plan(folder, **{edit: size})
            moved = arc_of(folder, truebeam_machine).fit[key].value - before[key].value
            assert moved == pytest.approx(-size, abs=within), (edit, size)


def test_the_interrupted_arc_is_found_from_the_image_alone(copy_of, truebeam_machine):
    folder = copy_of("6x/faults/interrupted")
    strip_header(folder)
    beam = arc_of(folder, truebeam_machine)
    assert beam.verdict in ("review", "fail")
    assert (beam.findings[0].kind, beam.findings[0].value) == ("incomplete", pytest.approx(-8.2, abs=2))


def test_leaves_that_were_really_off_are_named(real_data, truebeam_machine):
    (beam,) = verify([real_data / "truebeam/6x/faults/leaf-offsets"], truebeam_machine)[0].beams
    found = {(finding.leaf_pair, finding.bank): finding.value for finding in beam.findings}
    assert found == pytest.approx({(30, "X1"): -0.5, (30, "X2"): -0.5, (35, "X1"): -0.5}, abs=0.25)


def test_a_patch_outside_the_field_does_not_pass(copy_of, truebeam_machine):
    def add_patch(image):
        pixels = image.pixel_array.copy()
        pixels[550:640, 60:150] += pixels[595, 595] // 4
        image.PixelData = pixels.tobytes()

    folder = copy_of("6x/verify/dose-rate")
    edit_dicom(folder / "RI.dose-rate.0.dcm", add_patch)
    beam = arc_of(folder, truebeam_machine)
    assert beam.verdict in ("review", "fail") and "unplanned_dose" in [f.kind for f in beam.findings]


def test_a_missing_image_is_not_evaluated(real_data, truebeam_machine):
    folder = real_data / "truebeam/6x/verify/dose-rate"
    result = run(
        "verify", folder / "RP.dose-rate.dcm", folder / "RI.dose-rate.1.dcm", "--machine", truebeam_machine
    )
    assert result.exit_code == 3 and "NOT EVALUATED" in result.stdout


def test_a_shift_that_the_header_repeats_is_taken_out(real_data, truebeam_machine):
    (beam,) = verify([real_data / "truebeam/6x/hard/panel-offset-in-header"], truebeam_machine)[0].beams
    assert (beam.verdict, [finding.kind for finding in beam.findings]) == ("pass", ["shift"])
    assert beam.background_taken_out_gy / beam.predicted_max_gy == pytest.approx(0.015, abs=0.005)
    assert beam.shift_taken_out_mm == pytest.approx((0.47, -1.66), abs=0.2)


def test_a_signal_beyond_the_mlc_is_not_called_output(real_data, truebeam_machine):
    (beam,) = verify([real_data / "truebeam/6x/hard/jaws-at-mlc-edge"], truebeam_machine)[0].beams
    assert (beam.verdict, beam.findings) == ("pass", ())
    assert beam.fit["output_percent"].value == pytest.approx(0, abs=2)


def test_a_mirrored_arc_does_not_pass(copy_of, truebeam_machine):
    def mirror(plan):
        for point in plan.BeamSequence[0].ControlPointSequence:
            point.GantryAngle = f"{(360 - point.GantryAngle) % 360:.3f}"
            if point.get("GantryRotationDirection") == "CC":
                point.GantryRotationDirection = "CW"

    folder = copy_of("6x/verify/leaf-speed-2018-10-12")
    edit_dicom(folder / "RP.leaf-speed.dcm", mirror)
    beam = arc_of(folder, truebeam_machine)
    assert beam.verdict == "review"
    assert check_of(beam, "gantry").values == pytest.approx(
        {"planned_deg": 328, "delivered_deg": 32}, abs=0.1
    )


def test_a_fence_that_is_9_percent_low_does_not_pass(copy_of, truebeam_machine):
    def weaken(image):
        image.RescaleSlope = f"{image.RescaleSlope * 0.91:.8g}"
        image.RescaleIntercept = f"{image.RescaleIntercept * 0.91:.8g}"

    folder = copy_of("6x/verify/arc-fence-2018-10-12")
    edit_dicom(folder / "RI.arc-fence.0.dcm", weaken)
    check = check_of(arc_of(folder, truebeam_machine), "dose")
    assert (check.outcome, check.values["difference_percent"]) == ("review", pytest.approx(-6.4, abs=0.7))
    assert 3.3 < check.values["limit_percent"] < 5


def test_a_machine_from_open_fields_blames_no_leaf(real_data, tmp_path):
    commission(sorted(real_data.glob("truebeam/6x/commission/RI.open-*")), tmp_path)
    arc, open_field = verify([real_data / "truebeam/6x/verify/leaf-speed-2018-10-12"], tmp_path)[0].beams
    assert (arc.verdict, arc.findings) == ("review", ()) and "leaves_not_commissioned" in objections(arc)
    assert (open_field.verdict, check_of(open_field, "commissioning").code) == ("pass", "weak")


@pytest.mark.parametrize("arc", ["leaf-speed-2018-10-12", "dose-rate"])
def test_leaves_that_are_offset_from_the_jaws_do_not_pass(copy_of, truebeam_machine, arc):
    def move_leaves(plan):
        for point in (point for beam in plan.BeamSequence for point in beam.ControlPointSequence):
            for device in point.get("BeamLimitingDevicePositionSequence", []):
                if device.RTBeamLimitingDeviceType == "MLCX":
                    device.LeafJawPositions = [round(mm - 1.6, 3) for mm in device.LeafJawPositions]

    folder = copy_of(f"6x/verify/{arc}")
    edit_dicom(next(folder.glob("RP.*")), move_leaves)
    beam = arc_of(folder, truebeam_machine)
    assert beam.verdict != "pass" and [finding.kind for finding in beam.findings] == ["bank", "bank"]
