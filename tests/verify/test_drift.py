from datetime import timedelta

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam
from clinic import MORNING, Clinic, check_of, edit_dicom

from epidverify.core.quality import BeamQuality

OPEN, ELL = make_beam(), l_shaped_beam()


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), offset_mm=(1.0, -1.0))


def times(gain):
    return lambda values, grid: values * gain


def corrected(clinic, folder, gain=1.0, field=OPEN, **header):
    """The result of a right delivery on a panel that reads `gain` times too high."""
    plan = clinic.plan(folder, [ELL])
    clinic.deliver(folder / "1.dcm", plan, ELL, times(gain))
    daily = clinic.deliver(folder / "daily.dcm", None, field, times(gain), **header)
    return clinic.verify(folder, reference_images=[daily])


def test_drift_is_corrected_only_on_request(clinic, tmp_path):
    result = corrected(clinic, tmp_path, 0.975)
    assert result.verdict == "pass"
    assert result.beams[0].drift.percent == pytest.approx(-2.5, abs=0.2)
    assert result.beams[0].dose_ratio == pytest.approx(1, abs=0.003)
    (beam,) = clinic.verify(tmp_path).beams
    assert beam.drift is None and beam.dose_ratio == pytest.approx(0.975, abs=0.003)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"gain": 1.04}, "commission again"),
        ({"gain": 0.96}, "commission again"),
        ({"taken_at": MORNING - timedelta(days=2)}, "24 hours"),
        ({"taken_at": None}, "24 hours"),
        ({"meterset_trusted": False}, "no trustworthy jaws and MU"),
        ({"field": make_beam(jaws_x=(-10, 10), jaws_y=(-10, 10))}, "at least 40"),
        ({"field": make_beam((-50, 30))}, "shape of its open field"),
    ],
)
def test_a_doubtful_reference_is_refused(clinic, tmp_path, how, cause):
    result = corrected(clinic, tmp_path, **how)
    assert result.verdict == "not_evaluated" and cause in result.reasons[0]


def test_a_reference_does_not_excuse_more_than_the_largest_limit(clinic, tmp_path):
    plan = clinic.plan(tmp_path, [ELL])
    clinic.deliver(tmp_path / "1.dcm", plan, ELL, times(1.053))
    daily = clinic.deliver(tmp_path / "daily.dcm", None, OPEN, times(1.028))
    (beam,) = clinic.verify(tmp_path, reference_images=[daily]).beams
    assert check_of(beam, "dose").outcome == "passed"
    check = check_of(beam, "uncorrected_dose")
    assert (check.outcome, check.values["difference_percent"]) == ("review", pytest.approx(5.3, abs=0.2))


def test_an_image_is_never_its_own_reference(clinic, tmp_path):
    clinic.case(tmp_path / "case", [OPEN])
    copy = tmp_path / "copy.dcm"
    copy.write_bytes((tmp_path / "case" / "1.dcm").read_bytes())
    edit_dicom(copy, lambda image: setattr(image, "ImageComments", "exported again"))
    assert clinic.verify(tmp_path / "case", reference_images=[copy]).verdict == "not_evaluated"


def test_the_nearest_reference_of_the_beams_quality_is_used(clinic, tmp_path):
    clinic.case(tmp_path / "case", [ELL])
    daily = tmp_path / "daily"
    clinic.deliver(daily / "old.dcm", None, OPEN, times(1.02), taken_at=MORNING - timedelta(hours=20))
    clinic.deliver(daily / "10x.dcm", None, OPEN, times(1.02), quality=BeamQuality(10, False))
    clinic.deliver(daily / "today.dcm", None, OPEN)
    (beam,) = clinic.verify(tmp_path / "case", reference_images=[daily]).beams
    assert beam.drift.reference.file.endswith("today.dcm")


def test_a_plan_stands_in_for_a_silent_header_if_its_field_is_open(tmp_path):
    elekta, case = Clinic(tmp_path / "linac", elekta=True), tmp_path / "case"
    elekta.deliver(case / "1.dcm", elekta.plan(case, [ELL]), ELL, times(1.02))
    sweep = make_beam((np.array([[-60.0], [40.0]]), np.array([[-40.0], [60.0]])))
    beams = []
    for field in (OPEN, sweep):
        daily = tmp_path / "daily"
        elekta.deliver(daily / "1.dcm", elekta.plan(daily, [field]), field, times(1.02))
        beams += elekta.verify(case, reference_images=[daily]).beams
    assert beams[0].drift.percent == pytest.approx(2, abs=0.2)
    assert beams[1].verdict == "not_evaluated" and "still, open field" in beams[1].reasons[0]
