"""`verify --reference`: each way in which the wrong dose could let a delivery pass."""

import hashlib
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from builders import SIX_MV, l_shaped_beam, make_beam
from clinic import Clinic, answers, edit_dicom, run
from dose_builders import mcc, monaco, phantom_plan, planning_dose, saved
from pypdf import PdfReader

from epidverify.api.verify import VerifyOptions, verify
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import discover
from epidverify.formats.doses.beam_doses import dose_files
from epidverify.formats.doses.phantom import StatedSetup
from epidverify.formats.doses.read import write_dose
from epidverify.predict.dose import predict_dose
from epidverify.predict.generic import generic_model
from epidverify.verify.reference import ReferenceOptions

MODEL = generic_model(SIX_MV, make_beam((0, 1)).layers).model_copy(update={"dose_is_nominal": False})
ELL, SQUARE = l_shaped_beam(gantry=40.0), make_beam(number=2, jaws_x=(-20, 20), jaws_y=(-20, 20))
GRID = Grid(-70, -50, 2, 2, 81, 91)
# The panel is small, so that each beam is judged quickly.
PIXELS = Grid(-59.5, -39.5, 1, 1, 140, 160)
SETUP = {"ssd_mm": 950, "depth_mm": 50}


@cache
def dose_of(beam, scale=1.0, grid=GRID):
    return Dose(grid, scale * predict_dose(beam, MODEL, grid).gy)


def depth_dose(isocentre_y_mm, depth_mm, down=1):
    """Each plane's share of the dose at the isocentre, which lies `depth_mm` under the surface."""
    below_mm = np.arange(-121, 22, 2.0)
    depths_mm = below_mm + depth_mm
    shares = np.exp(-0.005 * below_mm) * np.where(depths_mm < 0, 0, 1 - 0.7 * np.exp(-np.abs(depths_mm) / 4))
    return dict(sorted(zip(isocentre_y_mm + down * below_mm, shares, strict=True)))


class Case:
    def __init__(self, clinic, folder, beams=(ELL,)):
        self.clinic, self.delivery, self.doses = clinic, folder / "delivery", folder / "doses"
        self.plan = clinic.case(self.delivery, beams)
        self.doses.mkdir()

    def copy(self, beams=(ELL,), **how):
        return phantom_plan(self.clinic, self.doses, beams, **how)

    def plane(self, dose=None, name="plane", **header):
        return saved(self.doses / name, monaco(dose or dose_of(ELL), **header))

    def table(self, *rows):
        return saved(self.doses.parent / "table.csv", "\n".join(["file,plan,beam", *rows]))

    def verify(self, out=None, **stated):
        return self.clinic.verify(self.delivery, out, reference=ReferenceOptions([self.doses], **stated))

    def refusal(self, **stated):
        result = self.verify(**stated)
        beam = result.beams[0]
        assert (result.verdict, beam.pass_rate_percent, beam.reference) == ("not_evaluated", None, None)
        return beam.reasons[0]


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), offset_mm=(-2.0, 3.5), beam_model=MODEL, pixels=PIXELS)


@pytest.fixture
def case(clinic, tmp_path):
    return Case(clinic, tmp_path)


def test_the_reference_is_recorded_and_reported_with_the_users_word(case, tmp_path):
    file = case.plane()
    words = [
        "--reference",
        case.doses,
        "--reference-ssd",
        950,
        "--reference-depth",
        50,
        "--out",
        tmp_path / "o",
    ]
    done = run("verify", case.delivery, "--machine", case.clinic.folder, *words, "--json")
    result = json.loads(done.stdout)
    used, sha256 = result["beams"][0]["reference"], hashlib.sha256(file.read_bytes()).hexdigest()
    assert (done.exit_code, result["compared_with"]) == (0, "reference")
    assert (used["sha256"], used["paired_by"], used["setup_from_user"]) == (sha256, "content", True)
    assert "SSD 950 mm and depth 50 mm" in result["stated_by_user"][0]
    pdf = "".join(page.extract_text() for page in PdfReader(next(tmp_path.glob("o/**/*.pdf"))).pages)
    for text in (pdf, next(tmp_path.glob("o/**/*.html")).read_text(encoding="utf-8")):
        assert sha256 in text and "An SSD of 950 mm and a depth of 50 mm" in text


def test_gamma_is_against_the_reference_and_the_fit_against_the_prediction(case):
    planning_dose(case.doses / "RD", dose_of(ELL, 1.08), case.copy(SourceToSurfaceDistance=950), 1)
    result = case.verify()
    (beam,) = result.beams
    assert (beam.verdict, beam.reference.setup_from_user, result.stated_by_user) == ("fail", False, ())
    assert beam.dose_ratio == pytest.approx(1 / 1.08, abs=0.01)
    assert abs(beam.fit["output_percent"].value) < 0.5


@pytest.mark.parametrize(
    ("position", "signs"),
    [("HFS", (1, 1, 1)), ("FFS", (-1, 1, -1)), ("HFP", (-1, -1, 1)), ("FFP", (1, -1, -1))],
)
def test_a_volume_of_all_fractions_is_cut_at_the_isocentre(case, position, signs):
    (sx, down, sz), dose = signs, dose_of(ELL, 25)
    grid = replace(GRID, x0_mm=min(sx * GRID.x_mm) + 12, y0_mm=min(sz * GRID.y_mm) - 31)
    plan = case.copy(isocentre=(12, -180, -31), position=position, fractions=25)
    planning_dose(
        case.doses / "RD", Dose(grid, dose.gy[::sz, ::sx]), plan, 1, slices=depth_dose(-180, 50, down)
    )
    (beam,) = case.verify(ssd_mm=950).beams
    assert (beam.verdict, beam.pass_rate_percent, beam.reference.fractions) == ("pass", 100, 25)
    assert beam.dose_ratio == pytest.approx(1, abs=0.008)


@pytest.mark.parametrize("depth_mm", [100, 58, 35])
def test_a_volume_belies_a_wrong_ssd(case, depth_mm):
    planning_dose(case.doses / "RD", dose_of(ELL), case.copy(), 1, slices=depth_dose(0, depth_mm))
    assert "its SSD is not 950 mm" in case.refusal(**SETUP)


@pytest.mark.parametrize(
    ("beam", "cause"),
    [
        (l_shaped_beam(collimator=0), "collimator at 0°, not 30°"),
        (l_shaped_beam(mu=102), "102.0 MU, not 100.0"),
        (l_shaped_beam(quality=BeamQuality(10, False)), "is 10x, not 6x"),
        (l_shaped_beam(quality=BeamQuality(6, True)), "is 6fff, not 6x"),
        (replace(ELL, layers=(replace(ELL.layers[0], bank2_mm=ELL.layers[0].bank2_mm + 0.5),)), "other leaf"),
        (replace(ELL, jaws_y_mm=ELL.jaws_y_mm + 1), "other jaw"),
    ],
)
def test_the_dose_of_another_beam_is_refused_even_if_it_would_pass(case, beam, cause):
    planning_dose(case.doses / "RD", dose_of(ELL), case.copy([beam]), 1)
    assert cause in case.refusal(**SETUP)
    assert cause in case.refusal(**SETUP, table=case.table("RD,,1"))


@pytest.mark.parametrize(
    ("plan_tags", "dose_tags", "stated", "cause"),
    [
        ({"GantryAngle": 40}, {}, SETUP, "gantry at 40°"),
        ({"PatientSupportAngle": 2}, {}, SETUP, "couch"),
        ({"position": "HFDR"}, {}, SETUP, "HFDR"),
        ({}, {}, {}, "does not state its SSD: give it in mm with --reference-ssd"),
        ({}, {}, {"ssd_mm": 900, "depth_mm": 100}, "100 mm deep at an SSD of 900 mm"),
        ({}, {}, {"ssd_mm": 950, "depth_mm": 40}, "--reference-depth says 40"),
        ({"SourceToSurfaceDistance": 900}, {}, SETUP, "its SSD is 900 mm, and --reference-ssd says 950"),
        ({}, {"y_mm": 4}, SETUP, "54 mm deep"),
        ({}, {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}, SETUP, "axial"),
        ({}, {"DoseUnits": "RELATIVE"}, SETUP, "export it in Gy"),
        ({}, {"DoseType": "EFFECTIVE"}, SETUP, "physical dose"),
        ({}, {"PatientID": "P2"}, SETUP, "another patient"),
        ({}, {"PixelSpacing": [10, 10]}, SETUP, "10 mm apart"),
        ({}, {"ReferencedRTPlanSequence": []}, SETUP, "not among the files"),
        ({"beams": [ELL, SQUARE]}, {"DoseSummationType": "PLAN"}, SETUP, "sum of 2 beams"),
        ({"fractions": None}, {}, SETUP, "all fractions"),
        ({"fractions": 25}, {}, SETUP, "0.04 times its dose"),
        ({"isocentre": (40, 0, 0)}, {}, SETUP, "does not look like"),
    ],
)
def test_another_geometry_is_refused_with_the_cause(case, plan_tags, dose_tags, stated, cause):
    planning_dose(case.doses / "RD", dose_of(ELL), case.copy(**plan_tags), 1, **dose_tags)
    assert cause in case.refusal(**stated)


@pytest.mark.parametrize(
    ("scale", "header", "stated", "cause"),
    [
        (1, {}, {}, "states no SSD or depth"),
        (1, {}, {"ssd_mm": 950}, "--reference-depth"),
        (1, {"QAssd": 900, "QAdepth": 100}, SETUP, "its SSD is 900 mm"),
        (1, {"PlaneDesc": "T: 0.00 cm"}, SETUP, "axial"),
        (1, {"PatientID": "P2"}, SETUP, "another patient"),
        (1, {"DoseUnits": " %, (100%) , 90.0 cGy, Rel"}, SETUP, "relative"),
        (25, {}, SETUP, "25 times its dose"),
    ],
)
def test_a_text_plane_is_refused_with_the_cause(case, scale, header, stated, cause):
    case.plane(dose_of(ELL, scale), **header)
    reason = case.refusal(**stated)
    assert cause in reason and "P2" not in reason


def test_a_beam_without_a_reference_is_not_evaluated_and_the_others_are(clinic, tmp_path):
    case = Case(clinic, tmp_path, [ELL, SQUARE])
    planning_dose(case.doses / "RD", dose_of(SQUARE), case.copy([replace(SQUARE, number=7)]), 7)
    saved(case.doses / "array", mcc())
    result = case.verify(**SETUP)
    assert [beam.verdict for beam in result.beams] == ["not_evaluated", "pass"]
    assert "no reference dose" in result.reasons[0] and "array" in result.unused_files[0].reason


def test_two_doses_of_one_beam_need_the_table_unless_they_agree(case):
    plan = case.copy()
    planning_dose(case.doses / "beam", dose_of(ELL), plan, 1)
    planning_dose(case.doses / "sum", dose_of(ELL), plan, None, DoseSummationType="PLAN")
    assert case.verify(**SETUP).verdict == "pass"
    planning_dose(case.doses / "newer", dose_of(ELL, 1.08), plan, 1)
    assert "both claim" in case.refusal(**SETUP)
    (beam,) = case.verify(**SETUP, table=case.table("newer,Plan,1")).beams
    assert (beam.verdict, beam.reference.paired_by) == ("fail", "table")
    with pytest.raises(InputError, match="line 2: there is no dose or array file newest"):
        case.verify(**SETUP, table=case.table("newest,Plan,1"))


def test_the_table_may_name_a_copy(case):
    case.plane()
    case.plane(name="same")
    (beam,) = case.verify(**SETUP, table=case.table("same,,1")).beams
    assert (beam.verdict, beam.reference.paired_by) == ("pass", "table")


def test_one_patients_row_leaves_anothers_dose_alone(clinic, tmp_path):
    case = Case(clinic, tmp_path)
    case.plane(name="first", PatientID=case.plan.patient.id)
    clinic.case(case.delivery / "other", [ELL], patient=Patient("P2", "Other"))
    case.plane(name="second", PatientID="P2")
    reference = ReferenceOptions([case.doses], **SETUP, table=case.table("first,Plan,1"))
    results = verify([case.delivery], clinic.folder, options=VerifyOptions(reference=reference))
    assert sorted(result.beams[0].reference.paired_by for result in results) == ["content", "table"]


def test_a_refused_file_in_the_table_is_not_replaced_by_another(case):
    case.plane()
    case.plane(name="named", PlaneDesc="S: 0.00 cm")
    assert "sagittal" in case.refusal(**SETUP, table=case.table("named,,1"))


def test_beams_that_look_alike_tie(clinic, tmp_path):
    case = Case(clinic, tmp_path, [ELL, l_shaped_beam(number=2, mu=101)])
    case.plane()
    assert "looks like both" in case.refusal(**SETUP)


@pytest.mark.parametrize("how", ["cropped", "zero"])
def test_what_the_reference_does_not_reach_counts_against_coverage(case, how):
    whole, rows = dose_of(ELL), np.count_nonzero(GRID.y_mm < 84)
    cropped = Dose(replace(GRID, ny=rows), whole.gy[:rows])
    dose = cropped if how == "cropped" else Dose(GRID, whole.gy * (GRID.y_mm < 84)[:, None])
    planning_dose(case.doses / "RD", dose, case.copy(), 1)
    (beam,) = case.verify(**SETUP).beams
    lit = whole.gy > 0.1 * whole.gy.max()
    assert beam.verdict == "review"
    assert beam.coverage_percent == pytest.approx(100 * lit[:rows].sum() / lit.sum(), abs=2)
    assert beam.coverage_percent < 97


def test_unplanned_dose_beyond_the_reference_is_seen(case):
    def with_patch(values, grid):
        return values + 0.6 * values.max() * (np.hypot(grid.x_mm, grid.y_mm[:, None] + 25) < 6)

    case.clinic.deliver(case.delivery / "1.dcm", case.plan, ELL, with_patch)
    planning_dose(case.doses / "RD", dose_of(ELL, grid=replace(GRID, y0_mm=-6)), case.copy(), 1)
    (beam,) = case.verify(**SETUP).beams
    assert beam.verdict != "pass" and "unplanned_dose" in {finding.kind for finding in beam.findings}


def test_an_earlier_plan_does_not_pass_against_its_own_text_plane(case):
    earlier = l_shaped_beam(mu=107)
    case.clinic.deliver(case.delivery / "1.dcm", case.plan, earlier, meterset_mu=None)
    case.plane(dose_of(earlier))
    (beam,) = case.verify(**SETUP).beams
    assert (beam.verdict, beam.pass_rate_percent) == ("review", 100)
    assert answers(beam)["reference", "dose_differs"]["difference_percent"] == pytest.approx(7, abs=0.5)


def test_own_doses_serve_but_never_one_converted_from_the_image(case):
    assert run("convert", case.delivery, "--machine", case.clinic.folder, "--out", case.doses).exit_code == 0
    assert "converted from a portal image" in case.refusal(**SETUP)
    run("predict", case.delivery / "plan.dcm", "--machine", case.clinic.folder, "--out", case.doses / "p")
    assert case.verify().verdict == "pass"


def test_an_own_dose_of_another_plan_is_refused(case):
    write_dose(case.doses / "RD", dose_of(ELL), patient=Patient("P1"), plan_uid="2.25.0", beam_number=1)
    assert "another plan" in case.refusal(**SETUP)


def test_a_dose_and_plan_in_different_frames_are_refused(case):
    plan = case.copy()
    edit_dicom(
        case.doses / plan.source.name, lambda content: setattr(content, "FrameOfReferenceUID", "2.25.1")
    )
    planning_dose(case.doses / "RD", dose_of(ELL), plan, 1)
    assert "FrameOfReferenceUID" in case.refusal(**SETUP)


def test_nominal_gray_cannot_be_compared(tmp_path):
    case = Case(Clinic(tmp_path / "linac", pixels=PIXELS), tmp_path)
    case.plane()
    assert "nominal" in case.refusal(**SETUP)


def test_options_without_doses_are_errors(case):
    assert (
        run("verify", case.delivery, "--machine", case.clinic.folder, "--reference-ssd", 950).exit_code == 2
    )
    with pytest.raises(InputError, match="no dose to compare with"):
        case.verify()


@pytest.mark.parametrize(
    ("ssd_mm", "cause"), [(1000, "0 mm deep at an SSD of 1000"), (950, "SSD is not 950")]
)
def test_the_real_phantom_has_its_surface_at_the_isocentre(real_data, ssd_mm, cause):
    files, _ = dose_files(discover([real_data / "doses/eclipse-phantom"]), StatedSetup(ssd_mm), {})
    assert len(files) == 2
    for file in files:
        with pytest.raises(InputError, match=cause):
            file.load(1000.0)


def test_the_real_phantom_is_cut_50_mm_deep_once_the_isocentre_is_there(real_data, tmp_path):
    plan = tmp_path / "RP.dcm"
    plan.write_bytes((real_data / "doses/eclipse-phantom/RP.dcm").read_bytes())
    edit_dicom(
        plan, lambda p: setattr(p.BeamSequence[0].ControlPointSequence[0], "IsocenterPosition", [0, -50, 0])
    )
    found = discover([plan, real_data / "doses/eclipse-phantom/RD.10x.dcm"])
    dose = dose_files(found, StatedSetup(950), {})[0][0].load(1000.0).readings.dose
    middle = dose.gy[np.abs(dose.grid.y_mm) < 2][:, np.abs(dose.grid.x_mm) < 2]
    assert middle.mean() == pytest.approx(0.9214, abs=0.001)
