"""Files that only their file meta can tell apart: DICOMDIRs, deflated files and enhanced images."""

import numpy as np
import pytest
from dicom_builders import dataset, edited, instance, l_pixels, plan_dataset, save, varian_image
from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread, uid

from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.formats import limits
from epidverify.formats.discovery import discover
from epidverify.formats.doses.read import read_dose, write_dose
from epidverify.formats.images.read import read_image
from epidverify.formats.plans.read import read_plan

L = l_pixels((40, 48), 5)


def deflated(made):
    made.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return made


def with_long_sequence(made, keyword, records=120):
    """Of undefined length, so that it must be parsed to its end, which lies past the first 8 kB."""
    uids = [uid.generate_uid(entropy_srcs=[str(n)]) for n in range(3 * records)]
    setattr(made, keyword, [dataset(RelatedGeneralSOPClassUID=uids[n::records]) for n in range(records)])
    made[keyword].is_undefined_length = True
    for record in made[keyword].value:
        record.is_undefined_length_sequence_item = True
    return made


@pytest.mark.parametrize("records", [0, 120])
def test_a_dicomdir_is_ignored(tmp_path, records):
    index = instance(uid.MediaStorageDirectoryStorage, ..., SOPClassUID=..., SOPInstanceUID=...)
    index.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path = save(with_long_sequence(index, "DirectoryRecordSequence", records), tmp_path / "DICOMDIR")
    assert (path.stat().st_size > 8192) == bool(records)
    found = discover([tmp_path])
    assert (found.ignored, found.problems) == ((str(path),), ())


@pytest.mark.parametrize("packed", [deflated, lambda made: made])
def test_a_long_first_sequence_hides_no_class(tmp_path, packed):
    made = {
        "RS": instance(uid.RTStructureSetStorage, "RTSTRUCT"),
        "RP": plan_dataset(),
        "RI": varian_image(L),
    }
    for name, each in made.items():
        save(packed(with_long_sequence(each, "LanguageCodeSequence", 400)), tmp_path / name)
    found = discover([tmp_path])
    assert (len(found.plans), len(found.images), found.problems) == (1, 1, ())
    assert found.ignored == (str(tmp_path / "RS"),)


def test_deflated_files_give_the_same_numbers(tmp_path):
    plain = read_image(save(varian_image(L), tmp_path / "plain")).signal
    signal = read_image(save(deflated(varian_image(L)), tmp_path / "RI")).signal
    assert signal.grid == plain.grid and np.array_equal(signal.values, plain.values)
    plan = plan_dataset(SpecificCharacterSet="ISO_IR 192", PatientName="山田^太郎")
    plan = read_plan(save(deflated(plan), tmp_path / "RP"))
    assert (plan.beams[0].meterset_mu, plan.patient.name) == (100, "山田^太郎")
    write_dose(tmp_path / "RD", Dose(Grid(0, 0, 1, 1, 48, 40), L), plan_uid="1.2", beam_number=1)
    save(deflated(dcmread(tmp_path / "RD")), tmp_path / "RD")
    np.testing.assert_allclose(read_dose(tmp_path / "RD").gy, L, atol=1e-4)


def test_a_deflated_file_is_not_inflated_past_the_limit(tmp_path, monkeypatch):
    path = save(deflated(varian_image(L)), tmp_path / "RI")
    monkeypatch.setitem(limits.FILE_BYTES, "image", path.stat().st_size + 1000)
    with pytest.raises(InputError, match="inflates past the limit"):
        read_image(path)


@given(share=st.floats(0, 0.99))
def test_a_deflated_image_cut_short_may_be_a_delivery(tmp_path_factory, share):
    path = save(deflated(varian_image(L)), tmp_path_factory.getbasetemp() / "deflated.dcm")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    (problem,) = discover([path]).problems
    assert problem.may_be_delivery and problem.patient_id in (None, "P1")


@pytest.mark.parametrize("sop_class", [uid.EnhancedRTImageStorage, uid.EnhancedContinuousRTImageStorage])
def test_an_enhanced_image_is_refused_by_its_class_and_may_be_a_delivery(tmp_path, sop_class):
    image = edited(varian_image(L), SOPClassUID=sop_class, RescaleType=..., Modality=...)
    (problem,) = discover([save(image, tmp_path / "RI")]).problems
    assert "Enhanced RT Image" in problem.reason
    assert (problem.kind, problem.patient_id, problem.may_be_delivery) == ("image", "P1", True)
