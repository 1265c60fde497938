"""With a CT, the first fraction is judged too. The images are the prediction, changed by hand."""

import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import pytest
from clinic import Clinic, edit_dicom, objections
from courses import MONDAY, PANEL, Treatment, codes, front, kinds, verdicts
from patients import circle, prism

from epidverify.core.grid import Grid
from epidverify.core.plan import Patient, Planning
from epidverify.core.structures import BodyOptions, DensityTable
from epidverify.core.volumes import CtVolume, Voxels
from epidverify.formats.patients.write import write_ct, write_structures
from epidverify.formats.plans.write import write_plan
from epidverify.machine.folder import save_machine
from epidverify.machine.machine import Machine
from epidverify.machine.transit import SlabFit, generic_transit_model
from epidverify.patient.body import body_in_ct
from epidverify.patient.scatter_network import shipped_network
from epidverify.patient.transit import predict_transit
from epidverify.verify.transit import predictions


def ct_of(left_mm=0.0, hu=0):
    """A round body with a ball of lung and one of bone, in 4 mm voxels."""
    voxels = Voxels(*(np.arange(-half, half + 1, 4.0) for half in (120, 100, 88)))
    z, y, x = np.ix_(voxels.z_mm, voxels.y_mm, voxels.x_mm - left_mm)
    values = np.where(x**2 / 100**2 + y**2 / 80**2 + 0 * z < 1, hu, -1000)
    values[(x - 18) ** 2 + y**2 + (z + 10) ** 2 < 24**2] = -750
    values[(x + 20) ** 2 + y**2 + (z - 15) ** 2 < 18**2] = 1200
    return CtVolume(voxels, values.astype(np.int16))


class WithCt(Treatment):
    def __init__(self, folder, slabs=True):
        super().__init__(folder, [front()], Clinic(folder / "machine", elekta=True, pixels=PANEL))
        self.plan = replace(self.plan, planning=Planning("2.25.77"))
        write_plan(self.folder / "plan.dcm", self.plan)
        self.write(ct_of())
        model = self.clinic.machine.qualities["6x"]
        fit = SlabFit(
            commissioned_at=datetime(2025, 1, 1, tzinfo=UTC),
            software_version="0",
            quality_sha256=model.sha256,
            distance_mm=1600,
            images=1,
            thickest_mm=280,
            largest_residual_percent=0,
            model=generic_transit_model(model.beam, False).model_copy(
                update={"network_sha256": shipped_network().sha256}
            ),
        )
        qualities = {"6x": model.model_copy(update={"slab_fits": (fit,)})}
        self.machine = self.clinic.machine.model_copy(update={"qualities": qualities})
        if slabs:
            save_machine(self.machine, self.clinic.folder)

    def write(self, ct):
        (self.folder / "CT").mkdir(exist_ok=True)
        write_ct(self.folder / "CT", ct, self.plan)

    @property
    def slices(self):
        return sorted((self.folder / "CT").iterdir())

    def outline(self, plan):
        body = prism("Body", "EXTERNAL", [circle(1) * (100, 80)], ct_of().voxels.z_mm)
        write_structures(self.folder / "rs.dcm", (body,), plan)
        return self.folder / "rs.dcm"

    def through(self, day, output=1.0, left_mm=0.0):
        share = _transmission(self.machine.model_dump_json(), left_mm)
        return self.give(day, edit=lambda values, _: values * output * share)


@cache
def _transmission(machine_json, left_mm):
    body = body_in_ct(ct_of(left_mm), BodyOptions())
    made = predict_transit(front(), Machine.model_validate_json(machine_json), front().quality, 1600, body)
    return made.expected(PANEL).gy / made.without_patient(PANEL).gy


def test_the_first_fraction_is_judged_and_only_one_that_passed_is_a_baseline(tmp_path):
    results = (
        WithCt(tmp_path).through(1, 1.08).through(2, 0.965).through(3, 1.035).through(4, left_mm=12).judge()
    )
    assert [each.compared_with for each in results] == ["prediction"] * 4
    assert [each.verdict == "pass" for each in results] == [False, True, False, False]
    assert [each.is_baseline for each in results] == [False, True, False, False]
    assert kinds(results[0]) == [["output_or_tissue"]]
    assert {check.name for check in results[2].checks if check.is_objection} == {"baseline"}
    (shift,) = results[3].beams[0].findings
    assert shift.kind == "patient_shift" and shift.values["left_mm"] == pytest.approx(12, abs=2.5)


def test_without_slabs_the_prediction_passes_nothing_but_finds_a_missing_patient(tmp_path):
    course = WithCt(tmp_path, slabs=False).give(1, edit=lambda values, _: values).through(2).through(3)
    results = course.judge()
    assert verdicts(results) == ["not_evaluated", "baseline", "pass"]
    assert kinds(results[0]) == [["no_patient"]] and "dose_differs" in objections(results[0])
    assert results[2].compared_with == "baseline" and "no_slab_fit" in codes(results[2])


def test_a_prediction_is_used_again_only_while_its_inputs_are_the_same(tmp_path, monkeypatch):
    made, course, kept = [], WithCt(tmp_path).through(1), tmp_path / "kept"
    monkeypatch.setattr(predictions, "predict_transit", lambda *a: made.append(1) or predict_transit(*a))

    def judged(**options):
        (result,) = course.judge(predictions=kept, **options)
        return len(made), result.dose_ratio

    count, ratio = judged()
    shutil.move(course.folder / "CT", course.folder / "moved")
    assert (count, judged()) == (1, (1, ratio))
    next(kept.iterdir()).write_bytes(b"cut")
    assert judged() == (2, ratio)
    table = DensityTable((-1000, 0, 1200), (0, 1.2, 2), "denser")
    count, other = judged(body=BodyOptions(table=table))
    assert count == 3 and other > ratio + 0.05
    shutil.rmtree(course.folder / "moved")
    course.write(ct_of(hu=-200))
    count, other = judged()
    assert count == 4 and other < ratio - 0.05


def test_a_course_that_loses_its_prediction_does_not_go_on_against_an_unchecked_baseline(tmp_path):
    course, out = WithCt(tmp_path).through(1, 1.1), tmp_path / "out"
    earlier = course.judge(out)
    course.through(2, 1.1).through(3, 1.1)
    save_machine(course.clinic.machine, course.clinic.folder)
    for results in (course.judge(earlier=earlier), course.judge(out)):
        assert all(each.needs_a_look and "prediction_lost" in codes(each) for each in results)
    assert verdicts(course.judge(earlier=earlier, baseline=2)) == ["baseline", "pass"]


def test_a_missing_baseline_is_missed_beside_a_prediction_too(tmp_path):
    course = WithCt(tmp_path).through(1, 0.965)
    earlier = course.judge(predictions=tmp_path / "kept")
    shutil.rmtree(course.folder / "day-1")
    (result,) = course.through(2, 1.035).judge(predictions=tmp_path / "kept", earlier=earlier)
    assert result.verdict == "not_evaluated" and "baseline_missing" in codes(result)


def test_a_ct_that_cannot_be_used_does_not_leave_the_course_to_its_baseline(tmp_path):
    course, out = WithCt(tmp_path).through(1, 1.1).through(2, 1.1), tmp_path / "out"
    course.slices[20].unlink()
    assert are_lost(course.judge(out))
    assert verdicts(course.judge(baseline=1)) == ["baseline", "pass"]
    shutil.rmtree(course.folder / "CT")
    assert verdicts(course.judge(out)) == ["baseline", "pass"]
    assert "Held before" in next(out.glob("*.html")).read_text()


def are_lost(results):
    return bool(results) and all(each.needs_a_look and "prediction_lost" in codes(each) for each in results)


def cut(file, length):
    file.write_bytes(file.read_bytes()[:length])


@pytest.mark.parametrize("fault", ["other frame", "no frame", "plan without frame", "cut", "one UID"])
def test_a_ct_that_may_be_the_plans_is_not_taken_for_no_ct(tmp_path, fault):
    course = WithCt(tmp_path).through(1, 1.1).through(2, 1.1)
    for file in course.slices:
        if fault in ("other frame", "no frame"):
            uid = "2.25.999" if fault == "other frame" else ""
            edit_dicom(file, lambda dataset, uid=uid: setattr(dataset, "FrameOfReferenceUID", uid))
        elif fault == "cut":
            cut(file, 600)
    if fault == "plan without frame":
        write_plan(course.folder / "plan.dcm", replace(course.plan, planning=Planning()))
    if fault == "one UID":
        copy = shutil.copy(course.slices[22], course.folder / "CT" / "zz.dcm")
        assert verdicts(course.judge()) == ["fail", "fail"]
        edit_dicom(copy, lambda dataset: setattr(dataset, "PixelData", bytes(len(dataset.PixelData))))
    assert are_lost(course.judge())


def test_a_body_of_water_does_not_take_the_place_of_the_ct(tmp_path):
    course, out = WithCt(tmp_path).through(1), tmp_path / "out"
    course.plan = replace(course.plan, planning=Planning("2.25.77", "2.25.78"))
    write_plan(course.folder / "plan.dcm", course.plan)
    course.outline(course.plan)
    earlier = course.judge(out)
    assert verdicts(earlier) == ["pass"]
    course.through(2)
    for file in course.slices:
        cut(file, 600)
    assert are_lost(course.judge())
    shutil.rmtree(course.folder / "CT")
    assert are_lost(course.judge(out)) and are_lost(course.judge(earlier=earlier))
    assert not any("prediction_lost" in codes(each) for each in course.judge())


def test_a_panel_that_moves_from_the_slabs_distance_loses_the_prediction_in_the_first_run(tmp_path):
    course, pitch = WithCt(tmp_path).through(1, 1.1), 1600 / 1630
    share = _transmission(course.machine.model_dump_json(), 0.0)
    for day in (2, 3):
        course.clinic.deliver(
            course.folder / f"day-{day}" / "image.dcm",
            course.plan,
            front(),
            lambda values, _: values * 1.1 * share,
            Grid(-63.5 * pitch, -63.5 * pitch, pitch, pitch, 128, 128),
            sid_mm=1630.0,
            taken_at=MONDAY + timedelta(days=day - 1),
        )
    assert are_lost(course.judge()[1:])


def test_another_patients_damaged_files_do_not_hold_a_course(tmp_path):
    course = WithCt(tmp_path).through(1).through(2)
    shutil.rmtree(course.folder / "CT")
    other = replace(course.plan, patient=Patient("OTHER", "O^P"), planning=Planning("2.25.88", "2.25.89"))
    course.plan = other
    course.write(ct_of())
    for file, tag in ((course.outline(other), b"\x06\x30\x10\x00"), (course.slices[0], b"\x20\x00\x0e\x00")):
        cut(file, file.read_bytes().index(tag) + 10)
    assert verdicts(course.judge()) == ["baseline", "pass"]
