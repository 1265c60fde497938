"""The real arcs of different days as a course. They crossed no patient, but repeat as real images do."""

import shutil

import pytest
from clinic import edit_dicom, new_uid, objections
from courses import kinds, verdicts

from epidverify.api.transit import transit


def weaker(dataset):
    dataset.RescaleSlope, dataset.RescaleIntercept = (
        f"{0.94 * float(each):.8g}" for each in (dataset.RescaleSlope, dataset.RescaleIntercept)
    )
    dataset.ContentDate, dataset.SOPInstanceUID = "20190107", new_uid()


@pytest.mark.parametrize("name", ["arc-fence", "dose-rate"])
def test_other_days_pass_against_the_first_and_a_weaker_image_does_not(
    real_data, truebeam_machine, tmp_path, name
):
    files = [
        file
        for part in ("verify", "commission")
        for file in (real_data / "truebeam/6x" / part).rglob(f"*.{name}.*")
    ]
    for image in (real_data / "truebeam/6x/verify" / f"{name}-2018-10-12").glob("RI.*"):
        edit_dicom(shutil.copyfile(image, tmp_path / image.name), weaker)
    *others, weak = transit([*files, tmp_path], truebeam_machine)
    assert verdicts(others) == ["baseline", "pass", "pass"]
    assert "dose_differs" in objections(weak) and weak.dose_ratio == pytest.approx(0.94, abs=0.01)
    assert {kind for own in kinds(weak) for kind in own} == {"output_or_tissue"}
