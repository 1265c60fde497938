"""Which files count for a plan's dose in the patient, and what the checks then say.

The planning system's dose here is the engine's own. tests/real/test_patients.py has real ones.
"""

import shutil
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from builders import SIX_MV, make_beam, times
from clinic import SMALL_PANEL, Clinic, answers, check_of, edit_dicom, run
from dicom_builders import dataset
from log_samples import NOON, saved_log, sliding
from patients import (
    BODY,
    DOSE_VOXELS,
    SLICES_MM,
    STRUCTURES,
    circle,
    cylinder_ct,
    numbered,
    placed,
    plan_in_patient,
    prism,
    two_beams,
    write_patient,
    write_planning_dose,
)

import epidverify
from epidverify.core.plan import Patient
from epidverify.formats.discovery import discover
from epidverify.formats.patients.write import write_structures
from epidverify.formats.plans.write import write_plan
from epidverify.predict.dose import Phantom, axis_dose_gy
from epidverify.predict.generic import generic_model
from epidverify.report import patient as wording
from epidverify.verify.patient.files import PatientSearch
from epidverify.verify.result import PlanResult

PLAN = plan_in_patient(two_beams())


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    model = generic_model(SIX_MV, PLAN.beams[0].layers).model_copy(update={"dose_is_nominal": False})
    return Clinic(tmp_path_factory.mktemp("linac"), beam_model=model, pixels=SMALL_PANEL)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The plan, its structures, its CT and its dose, and that dose's values."""
    folder = write_patient(tmp_path_factory.mktemp("export"), PLAN, ct=cylinder_ct())
    write_planning_dose(folder / "RD.dcm", np.ones(DOSE_VOXELS.shape), PLAN)
    gy = epidverify.recalculate_plan(folder).dose.gy
    write_planning_dose(folder / "RD.dcm", gy, PLAN)
    return folder, gy


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported[0], tmp_path / "export")


@pytest.fixture
def gy(exported):
    return exported[1]


def planning(folder, clinic=None):
    found = epidverify.recalculate_plan(folder, clinic and clinic.folder)
    return found.verdict, check_of(found.result, "planning_dose").code


def with_tags(path, **tags):
    edit_dicom(path, lambda stored: stored.update(tags))


def test_the_command_writes_reports_and_a_dose_that_is_never_taken_for_the_planning_systems(
    folder, clinic, gy
):
    done = run("recalculate", folder, "--machine", clinic.folder, "--out", folder / "out", "--json")
    result = PlanResult.model_validate_json(done.stdout)
    assert (done.exit_code, check_of(result, "planning_dose").code) == (0, "agrees")
    assert [each.role for each in result.patient.files] == ["dose", "structures", "ct"]
    assert [file.rpartition(".")[2] for file in result.reports] == ["html", "pdf", "json", "dcm"]
    (written,) = discover([folder / "out"]).doses
    volume = written.load_volume()
    assert (
        volume.voxels.is_like(DOSE_VOXELS)
        and volume.gy == pytest.approx(gy, abs=0.001)
        and volume.gy[0, 0, 0] == 0
    )
    (folder / "RD.dcm").unlink()
    assert planning(folder) == ("not_evaluated", "no_planning_dose")
    # A run that gives no dose leaves none of an earlier run.
    write_plan(folder / "RP.dcm", replace(PLAN, beams=(replace(PLAN.beams[0], patient_position=None),)))
    assert run("recalculate", folder, "--out", folder / "out").exit_code == 3
    assert not list((folder / "out").glob("*.dcm"))


@pytest.mark.parametrize(
    ("factor", "summation", "with_gy", "in_nominal_gy"),
    [
        (1.1, "PLAN", "low_pass_rate", "shape_agrees"),
        (0.5, "PLAN", "level_differs", "level_differs"),
        (0.1, "PLAN", "level_contradicts_tags", "level_contradicts_tags"),
        (0.1, "FRACTION_SESSION", "agrees", "shape_agrees"),
        (1.0, "FRACTION_SESSION", "level_contradicts_tags", "level_contradicts_tags"),
        (1.0, "FRACTION", "agrees", "shape_agrees"),
    ],
)
def test_the_level_is_judged_and_never_silently_rescaled(
    folder, clinic, gy, factor, summation, with_gy, in_nominal_gy
):
    with_tags(write_planning_dose(folder / "RD.dcm", gy * factor, PLAN), DoseSummationType=summation)
    for machine, code in ((clinic.folder, with_gy), (None, in_nominal_gy)):
        result = epidverify.recalculate_plan(folder, machine).result
        assert check_of(result, "planning_dose").code == code
        assert (result.verdict == "pass") == code.endswith("agrees")
        assert ("planning_dose_level", "nominal_gy") in answers(result) or code != "shape_agrees"
        assert ("multiplied" in wording.table_caption(result.patient)) == (result.patient.scale != 1)
        assert any("fraction" in note for note in result.patient.notes) or summation == "PLAN"


def test_a_wrong_shape_or_a_cold_target_needs_a_review_even_in_nominal_gy(folder, gy):
    write_planning_dose(folder / "RD.dcm", gy[:, :, ::-1], PLAN)
    assert planning(folder) == ("review", "low_pass_rate")
    z, y, x = np.ix_(*DOSE_VOXELS.axes_mm[::-1])
    write_planning_dose(
        folder / "RD.dcm", gy * np.where((np.hypot(x, y) < 13) & (abs(z) < 13), 1.08, 1), PLAN
    )
    assert planning(folder) == ("review", "target_differs")


def wedged(stored):
    stored.BeamSequence[1].NumberOfWedges = 1


@pytest.mark.parametrize(
    ("files", "change", "code"),
    [
        ("RD.dcm", {"FrameOfReferenceUID": "1.2.3"}, "other_frame"),
        ("RD.dcm", {"PatientID": "other"}, "other_patient"),
        (
            "RD.dcm",
            {"ReferencedRTPlanSequence": [dataset(ReferencedSOPInstanceUID="1.2.3")]},
            "dose_of_another_plan",
        ),
        ("RD.dcm", {"DoseSummationType": "MULTI_PLAN"}, "not_of_whole_plan"),
        ("RD.dcm", {"DoseUnits": "RELATIVE"}, "unusable_dose"),
        ("RD.dcm", {"DoseType": "EFFECTIVE"}, "unusable_dose"),
        ("RD.dcm", {"PixelData": b"\0\0"}, "unusable_dose"),
        ("RS.dcm", {"SOPInstanceUID": "1.2.3"}, "structures_of_another_plan"),
        ("RS.dcm", {"PatientID": "other"}, "other_patient"),
        (
            "RS.dcm",
            lambda d: d.StructureSetROISequence[0].update({"ReferencedFrameOfReferenceUID": "1.2"}),
            "other_frame",
        ),
        ("RS.dcm", lambda d: d.pop("RTROIObservationsSequence"), "unusable_structures"),
        ("CT.*", {"FrameOfReferenceUID": "1.2.3"}, "other_frame"),
        ("CT.*", {"PatientID": "other"}, "unusable_ct"),
        ("CT.005.dcm", None, "unusable_ct"),
        ("CT.011.dcm", None, "unusable_ct"),
        ("RP.dcm", wedged, "not_calculated"),
        ("RP.dcm", lambda d: d.BeamSequence[0].update({"NumberOfBoli": 1}), "not_calculated"),
        (
            "RP.dcm",
            lambda d: d.BeamSequence[0].ControlPointSequence[0].update({"TableTopPitchAngle": 3}),
            "not_calculated",
        ),
        (
            "RP.dcm",
            lambda d: d.FractionGroupSequence[0].update({"NumberOfFractionsPlanned": None}),
            "unknown_fractions",
        ),
    ],
)
def test_a_file_that_is_not_the_plans_or_not_whole_gives_no_verdict(folder, files, change, code):
    for path in folder.glob(files):
        if change is None:
            path.unlink()
        else:
            edit_dicom(path, change if callable(change) else lambda stored: stored.update(change))
    assert planning(folder) == ("not_evaluated", code)


def test_two_doses_must_be_alike_and_those_of_beams_count_only_alone_and_complete(folder, clinic, gy):
    write_planning_dose(folder / "again.dcm", gy, PLAN)
    for number in (1, 2):
        group = dataset(ReferencedBeamSequence=[dataset(ReferencedBeamNumber=number)])
        reference = dataset(ReferencedSOPInstanceUID=PLAN.uid, ReferencedFractionGroupSequence=[group])
        path = write_planning_dose(folder / f"beam-{number}.dcm", gy * number / 3, PLAN)
        with_tags(path, DoseSummationType="BEAM", ReferencedRTPlanSequence=[reference])
    assert planning(folder, clinic) == ("pass", "agrees")
    write_planning_dose(folder / "again.dcm", gy * 1.02, PLAN)
    assert planning(folder, clinic) == ("not_evaluated", "several_doses")
    for name in ("again.dcm", "RD.dcm"):
        (folder / name).unlink()
    assert planning(folder, clinic) == ("pass", "agrees")
    (folder / "beam-1.dcm").unlink()
    assert planning(folder, clinic) == ("not_evaluated", "not_of_whole_plan")


def test_another_patients_files_change_nothing_and_a_changed_slice_is_not_resumed(folder):
    def inputs():
        return list(PatientSearch(found := discover([folder])).files_of(found.plans[0]).input_lines())

    before = inputs()
    other = replace(plan_in_patient(two_beams()), patient=Patient("P2"))
    write_planning_dose(
        write_patient(folder / "z", other, ct=cylinder_ct()) / "RD.dcm", np.ones(DOSE_VOXELS.shape), other
    )
    assert inputs() == before
    with_tags(folder / "CT.003.dcm", RescaleIntercept=-1000)
    assert inputs() != before


def delivered(clinic, folder, beams, **header):
    for beam in beams:
        clinic.deliver(folder / f"{beam.number}.dcm", PLAN, beam, **header)
    return clinic.verify(folder)


def test_verify_adds_both_checks_and_says_what_a_fault_does_to_the_target(folder, clinic):
    result = delivered(clinic, folder, PLAN.beams)
    assert (result.verdict, check_of(result, "planning_dose").code) == ("pass", "agrees")
    assert answers(result)["delivered_dose", "as_planned"]["mean_percent"] == pytest.approx(0, abs=0.2)
    result = delivered(clinic, folder, [times(PLAN.beams[1], 0.9)], meterset_mu=100.0)
    assert answers(result)["delivered_dose", "target_moved"]["mean_percent"] == pytest.approx(-5, abs=0.3)
    result = delivered(clinic, folder, [replace(PLAN.beams[1], gantry_deg=np.full(2, 270.0))])
    assert check_of(result, "delivered_dose").code == "not_in_image"
    (folder / "2.dcm").unlink()
    result = clinic.verify(folder)
    assert (
        check_of(result, "delivered_dose").code == "beam_not_measured"
        and result.patient.pass_rate_percent == 100
    )


def test_a_rise_in_an_organ_needs_a_review_though_the_target_is_as_planned(folder, clinic):
    organ = prism("Nerve", "CONTROL", [circle(3, (23, -28))])
    write_structures(folder / "RS.dcm", numbered(*STRUCTURES, organ), PLAN)
    wider = placed(make_beam((-20, 24), jaws_x=(-25, 25), jaws_y=(-20, 20)))
    check = check_of(delivered(clinic, folder, [wider, PLAN.beams[1]]), "delivered_dose")
    assert (check.code, check.values["organ"]) == ("organ_rose", "Nerve") and "Nerve" in check.text
    assert abs(check.values["mean_percent"]) < 1 and check.values["organ_percent"] > 20


def test_a_log_puts_an_arcs_dose_at_its_true_angles_unless_the_image_contradicts_it(tmp_path):
    arc = placed(sliding(arc_deg=16, travel_mm=10, gantry_deg=0))
    model, turned = generic_model(SIX_MV, arc.layers), replace(arc, gantry_deg=arc.gantry_deg + 90)
    linac, plan = Clinic(tmp_path / "linac", beam_model=model, pixels=SMALL_PANEL), plan_in_patient([arc])
    folder = write_patient(tmp_path / "export", replace(plan, beams=(turned,)))
    true = {s.name: s.recalculated for s in epidverify.recalculate_plan(folder).result.patient.structures}
    write_plan(folder / "RP.dcm", plan)
    linac.deliver(folder / "RI.dcm", plan, turned, taken_at=NOON + timedelta(seconds=30))
    saved_log(folder, arc, "gantry=90", plan_uid=plan.uid)
    found = linac.verify(folder).patient
    cord = next(each for each in found.structures if each.name == "Cord")
    assert found.spread == {1: "log"} and cord.recalculated.mean_gy > 3 * true["Cord"].mean_gy
    for each in found.structures:
        assert each.delivered.mean_gy == pytest.approx(true[each.name].mean_gy, rel=0.02)
    saved_log(folder, arc, plan_uid=plan.uid)
    assert check_of(linac.verify(folder), "delivered_dose").code == "not_in_image"


def test_a_target_is_never_left_out_unseen(folder):
    ptv = STRUCTURES[1]
    others = (
        replace(ptv, kind="ORGAN"),
        replace(ptv, name="PTV ring", kind="ORGAN"),
        prism("GTV", "GTV", [circle(3)], SLICES_MM[4:7]),
        prism("Nodes", "CTV", [circle(8, (0, -50))], SLICES_MM[4:7]),
    )
    write_structures(folder / "RS.dcm", numbered(BODY, *others), PLAN)
    result = epidverify.recalculate_plan(folder).result
    assert {each.name for each in result.patient.structures if each.is_target} == {"PTV", "GTV", "Nodes"}
    assert answers(result)["structures", "target_not_covered"]["covered_percent"] == pytest.approx(50, abs=12)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (prism("Skin", "ORGAN", [circle(50), circle(44)]), {}),
        (BODY, {"body": "Cord"}),
        (BODY, {"densities": {"Body": 0}}),
    ],
)
def test_a_body_that_cannot_be_the_patients_is_refused(tmp_path, body, options):
    structures = (body, *STRUCTURES[1:]) if options else (body,)
    write_planning_dose(
        write_patient(tmp_path, PLAN, structures) / "RD.dcm", np.ones(DOSE_VOXELS.shape), PLAN
    )
    result = epidverify.recalculate_plan(tmp_path, body=epidverify.BodyOptions(**options)).result
    assert (result.verdict, check_of(result, "planning_dose").code) == ("not_evaluated", "no_body")


def test_the_dose_of_one_fraction_is_never_called_that_of_the_course(folder):
    edit_dicom(folder / "RP.dcm", lambda d: d.FractionGroupSequence[0].pop("NumberOfFractionsPlanned"))
    result = epidverify.recalculate_plan(folder).result
    assert result.patient.fractions == () and "one fraction" in wording.table_caption(result.patient)
    assert not any("in 1 fraction" in fact.text for fact in wording.headline(result))


def test_doubled_mu_that_are_delivered_perfectly_do_not_pass(folder, clinic):
    doubled = tuple(times(beam, 2) for beam in PLAN.beams)
    write_plan(folder / "RP.dcm", replace(PLAN, beams=doubled))
    result = delivered(clinic, folder, doubled)
    assert [beam.verdict for beam in result.beams] == ["pass", "pass"]
    assert (result.verdict, check_of(result, "planning_dose").code) == ("review", "level_differs")


def test_a_bad_ct_holds_up_only_the_check_that_needs_it(folder, clinic):
    path = folder / "CT.005.dcm"
    path.write_bytes(path.read_bytes()[:3000])
    result = delivered(clinic, folder, PLAN.beams)
    assert (result.verdict, check_of(result, "delivered_dose").code) == ("pass", "as_planned")
    assert (
        check_of(result, "planning_dose").code == "unusable_ct"
        and path.name in check_of(result, "planning_dose").text
    )


@pytest.mark.parametrize(
    ("factor", "depth", "with_gy", "in_nominal_gy"),
    [
        (1.0, {"BeamDosePointEquivalentDepth": 70}, "agrees", "nominal_gy"),
        (0.85, {"BeamDosePointEquivalentDepth": 70}, "point_dose_differs", "nominal_gy"),
        (0.85, {"BeamDosePointDepth": 70}, "agrees", "nominal_gy"),
        (0.5, {"BeamDosePointDepth": 70}, "point_dose_differs", "point_dose_differs"),
        (0.5, {}, None, None),
    ],
)
def test_the_plans_own_dose_is_checked_where_it_has_a_point_and_a_depth(
    tmp_path, clinic, factor, depth, with_gy, in_nominal_gy
):
    beam = placed(make_beam((-20, 20), gantry=90, jaws_x=(-25, 25), jaws_y=(-20, 20)))
    write_plan(tmp_path / "RP.dcm", plan_in_patient([beam]))
    stated = {
        "BeamDose": round(factor * axis_dose_gy(beam, clinic.beam_model, Phantom(70, 910)), 4),
        "BeamDoseSpecificationPoint": [20, 0, 0],
    }
    edit_dicom(
        tmp_path / "RP.dcm",
        lambda d: d.FractionGroupSequence[0].ReferencedBeamSequence[0].update(stated | depth),
    )
    for machine, code in ((clinic.folder, with_gy), (None, in_nominal_gy)):
        checks = {
            check.name: check.code for check in epidverify.recalculate_plan(tmp_path, machine).result.checks
        }
        assert (checks["planning_dose"], checks.get("beam_dose")) == ("no_planning_dose", code)


def test_the_demos_phantom_shows_a_right_plan_and_what_a_fault_does(demo_folder):
    results = [
        PlanResult.model_validate_json(f.read_bytes()) for f in (demo_folder / "reports").glob("*.json")
    ]
    (result,) = (each for each in results if each.patient)
    assert check_of(result, "planning_dose").code == "agrees" and result.patient.has_ct
    assert check_of(result, "delivered_dose").values["mean_percent"] > 1
