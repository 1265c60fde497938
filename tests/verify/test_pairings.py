from builders import make_beam
from clinic import Clinic


def test_the_repeat_of_an_image_paired_by_hand_is_not_overlooked(tmp_path):
    clinic, case = Clinic(tmp_path / "linac"), tmp_path / "case"
    clinic.plan(case, [make_beam()])
    copy = clinic.plan(tmp_path / "elsewhere", [make_beam()])
    clinic.deliver(case / "first.dcm", copy, make_beam())
    assert clinic.verify(case, pairings={"first.dcm": 1}).verdict == "pass"
    clinic.deliver(case / "again.dcm", copy, make_beam(mu=115))
    result = clinic.verify(case, pairings={"first.dcm": 1})
    assert result.verdict == "review" and "again.dcm" in result.reasons[0]
