"""An off-centre L at collimator 30°, against coordinates worked out by hand.

A point (u, v) of the collimator lands at x = 0.866 u − 0.5 v, y = 0.5 u + 0.866 v. Files are read and drawn
with pydicom alone.
"""

import numpy as np
import pydicom
import pytest
from builders import l_shaped_beam
from clinic import Clinic, edit_dicom, run
from ideal import ideal_model
from matplotlib.path import Path as Outline

from epidverify.machine.folder import save_machine
from epidverify.machine.machine import Mlc
from epidverify.predict.dose import with_reference_dose

CORNERS = [(3.66, 13.66), (55.62, 43.66), (45.62, 60.98), (10.98, 40.98), (-19.02, 92.94), (-36.34, 82.94)]
FOOT, STEM, NOTCH, CENTROID = (41.96, 47.32), (-22.68, 79.28), (13.30, 76.96), (5.98, 49.64)
OFFSET_MM = (3.0, -4.0)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    # Leaves that end where they are planned: a real gap widens the stem more than the foot.
    model = with_reference_dose(ideal_model(), 0.01)
    clinic = Clinic(tmp_path_factory.mktemp("linac"), offset_mm=OFFSET_MM, beam_model=model)
    # A machine that knows no MLC would use typical leaves instead of these.
    save_machine(clinic.machine.model_copy(update={"mlc": Mlc.of(l_shaped_beam())}), clinic.folder)
    return clinic


def assert_is_the_l(values, x_mm, y_mm):
    def at(x, y):
        return values[np.abs(y_mm - y).argmin(), np.abs(x_mm - x).argmin()] / values.max()

    assert min(at(*FOOT), at(*STEM)) > 0.85
    assert max(at(*NOTCH), at(-FOOT[0], FOOT[1]), at(FOOT[0], -FOOT[1])) < 0.1
    rows, columns = np.nonzero(values > values.max() / 2)
    assert (x_mm[columns].mean(), y_mm[rows].mean()) == pytest.approx(CENTROID, abs=0.3)


def assert_dose_is_the_l(folder, plan):
    (path,) = folder.glob("*.dcm")
    dose = pydicom.dcmread(path)
    assert list(dose.ImageOrientationPatient) == [1, 0, 0, 0, 0, -1]
    reference = dose.ReferencedRTPlanSequence[0]
    assert reference.ReferencedSOPInstanceUID == plan.uid
    assert reference.ReferencedFractionGroupSequence[0].ReferencedBeamSequence[0].ReferencedBeamNumber == 1
    (x0, _, z0), (dz, dx) = dose.ImagePositionPatient, dose.PixelSpacing
    gy = dose.pixel_array * float(dose.DoseGridScaling)
    assert 0.7 < gy.max() < 1.0
    assert_is_the_l(gy, x0 + dx * np.arange(dose.Columns), z0 - dz * np.arange(dose.Rows))


def stored_positions(image):
    """Row 0 is at the gantry's side, and the field appears displaced by the panel's offset."""
    x0, y0 = image.RTImagePosition
    return x0 + np.arange(image.Columns) - OFFSET_MM[0], y0 - np.arange(image.Rows) - OFFSET_MM[1]


def test_the_written_prediction(clinic, tmp_path):
    plan = clinic.plan(tmp_path, [l_shaped_beam()])
    assert (
        run("predict", tmp_path / "plan.dcm", "--out", tmp_path / "out", "--machine", clinic.folder).exit_code
        == 0
    )
    assert_dose_is_the_l(tmp_path / "out", plan)


def test_the_written_image(clinic, tmp_path):
    clinic.case(tmp_path, [l_shaped_beam()])
    image = pydicom.dcmread(tmp_path / "1.dcm")
    assert_is_the_l(image.pixel_array, *stored_positions(image))


def test_an_image_drawn_by_hand_converts_to_the_l_and_passes_unless_flipped(clinic, tmp_path):
    case = tmp_path / "case"
    plan = clinic.case(case, [l_shaped_beam()])

    def draw(image):
        x_mm, y_mm = np.meshgrid(*stored_positions(image))
        inside = Outline(CORNERS).contains_points(np.column_stack([x_mm.ravel(), y_mm.ravel()]))
        noise = np.random.default_rng(0).integers(0, 50, inside.size)
        image.PixelData = (60000 * inside + 500 + noise).astype("<u2").tobytes()

    edit_dicom(case / "1.dcm", draw)
    assert run("convert", case, "--machine", clinic.folder, "--out", tmp_path / "out").exit_code == 0
    assert_dose_is_the_l(tmp_path / "out", plan)
    # The drawing lacks the panel's scatter, so only its place is held to the usual criterion.
    place_only = {"dose_percent": 10, "threshold_percent": 20}
    assert clinic.verify(case, gamma=place_only).beams[0].pass_rate_percent > 99
    edit_dicom(
        case / "1.dcm", lambda image: setattr(image, "PixelData", image.pixel_array[:, ::-1].tobytes())
    )
    assert clinic.verify(case, gamma=place_only).verdict == "fail"
