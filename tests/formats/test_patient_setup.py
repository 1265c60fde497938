"""A beam's isocentre, couch angle and patient position."""

from dataclasses import replace

import pydicom
import pytest
from builders import make_beam, real_plan
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.plan import Patient, Plan
from epidverify.core.source import SourceFile
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.template import read_template, write_from_template
from epidverify.formats.plans.write import write_plan

MM = st.integers(-9000, 9000).map(lambda tenths: tenths / 10)
SETUPS = st.tuples(st.tuples(MM, MM, MM), st.integers(0, 359), st.sampled_from(["HFS", "FFP", None]))
TURNED = (10.5, -20.0, 300.0), 270, "FFS"


def setup_of(beam):
    return beam.isocentre_mm, beam.couch_deg, beam.patient_position


def written(path, setups):
    beams = [
        replace(make_beam(number=number), isocentre_mm=mm, couch_deg=deg, patient_position=position)
        for number, (mm, deg, position) in enumerate(setups, 1)
    ]
    write_plan(path, Plan(SourceFile(""), "1.2", "Plan", Patient("P1"), "1.3", tuple(beams)))
    return path


@given(st.lists(SETUPS, min_size=1, max_size=3))
def test_each_beam_keeps_its_own(tmp_path_factory, setups):
    plan = read_plan(written(tmp_path_factory.mktemp("plan") / "RP", setups))
    assert list(map(setup_of, plan.beams)) == setups


@pytest.mark.parametrize(
    ("point", "keyword", "value", "lost"),
    [
        (0, "IsocenterPosition", None, 0),
        (0, "IsocenterPosition", [1, 2], 0),
        (1, "IsocenterPosition", [10.5, -20, 310], 0),
        (0, "PatientSupportAngle", None, 1),
        (1, "PatientSupportAngle", 280, 1),
        (1, "PatientSupportAngle", -90, None),
    ],
)
def test_a_value_that_is_missing_damaged_or_moving_is_unknown(tmp_path, point, keyword, value, lost):
    dataset = pydicom.dcmread(written(tmp_path / "RP", [TURNED]))
    setattr(dataset.BeamSequence[0].ControlPointSequence[point], keyword, value)
    dataset.save_as(tmp_path / "RP")
    (beam,) = read_plan(tmp_path / "RP").beams
    assert setup_of(beam) == tuple(None if place == lost else each for place, each in enumerate(TURNED))


def test_a_commissioning_plan_takes_none_of_its_templates(tmp_path):
    template = read_template(written(tmp_path / "RP", [TURNED]))
    write_from_template(tmp_path / "QA", template, [template.beam], "QA")
    assert setup_of(read_plan(tmp_path / "QA").beams[0]) == ((0, 0, 0), 0, "HFS")


def test_clinical_plans(real_data):
    for path in sorted((real_data / "plans").glob("*.dcm")):
        dataset = pydicom.dcmread(path, force=True)
        entries = {entry.BeamNumber: entry for entry in dataset.BeamSequence}
        positions = {s.PatientSetupNumber: s.PatientPosition for s in dataset.PatientSetupSequence}
        for beam in real_plan(path).beams:
            entry = entries[beam.number]
            first, position = entry.ControlPointSequence[0], positions[entry.ReferencedPatientSetupNumber]
            expected = tuple(first.IsocenterPosition), first.PatientSupportAngle % 360, position
            assert setup_of(beam) == expected, path.name
