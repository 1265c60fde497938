"""Clinical plans on virtual linacs. The images are simulated.

`machines/` holds what `commission` made of each linac, as `studies.real_plans.Installation` commissions it.
"""

from dataclasses import replace
from pathlib import Path

import pytest
from builders import real_plan
from clinic import check_of, objections

from epidverify.commission.delivery_limits import placed_panel
from epidverify.commission.delivery_plan import commissioning_beams
from epidverify.core.quality import BeamQuality
from epidverify.machine.folder import load_machine
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.faults import Fault
from epidverify.studies.linacs import CommissionedLinac, StudyBeam

MACHINES = Path(__file__).parent / "machines"
LINACS = {
    "agility": ("agility", 4),
    "clinac": ("clinac", 4),
    "hd120": ("truebeam", 4),
    "halcyon": ("halcyon", 4),
}


@pytest.fixture
def beam_of(real_data):
    def read(name, index=0):
        beam = real_plan(real_data / "plans" / f"{name}.dcm").beams[index]
        return replace(beam, quality=BeamQuality(beam.quality.energy_mv, bool(beam.quality.fff)))

    return read


def judged(name, beam, *faults, qualities=None):
    machine = load_machine(MACHINES / name).machine
    if qualities:
        machine = machine.model_copy(update={"qualities": {key: machine.qualities[key] for key in qualities}})
    linac, case = (
        CommissionedLinac(virtual_linac(*LINACS[name]), machine),
        StudyBeam("", beam.quality, beam, 0),
    )
    delivery = linac.deliver(case, list(map(Fault.parse, faults)))
    return linac.verified(case, delivery, delivery.image.acquisition)[0]


def kinds(beam):
    return [finding.kind for finding in beam.findings if finding.kind != "unplanned_dose"]


@pytest.mark.parametrize(
    ("linac", "plan", "index"),
    [
        ("halcyon", "halcyon-arcs", 1),
        ("clinac", "eclipse-sliding", 0),
        ("clinac", "xio-static", 0),
        ("agility", "monaco-conformal", 0),
    ],
)
def test_a_faultless_beam_has_no_finding(beam_of, linac, plan, index):
    beam = judged(linac, beam_of(plan, index))
    assert beam.findings == () and objections(beam) <= {"field_not_covered"}


def test_closed_leaves_have_no_gap(beam_of):
    closed = commissioning_beams(beam_of("pinnacle-hd120-arcs"), placed_panel("aS1200", 1000))[0]
    beam = judged("hd120", closed)
    assert set(kinds(beam)) <= {"unexplained"} and "leaf_gap_mm" not in beam.fit


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("leaf_lag=5", ["leaf_lag"]),
        ("jaw_tracking", ["jaw_tracking"]),
        ("frozen_leaves=50", ["unexplained"]),
        ("leaf_gap=3,start=45,end=55", []),
    ],
)
def test_a_fault_of_an_arc_gets_its_own_cause_or_none(beam_of, fault, expected):
    beam = judged("hd120", beam_of("pinnacle-hd120-arcs"), fault)
    assert kinds(beam) == expected
    assert beam.verdict != "pass" or abs(check_of(beam, "dose").values["difference_percent"]) < 1.5


def test_two_errors_within_tolerance_do_not_pass_together(beam_of):
    beam = judged("agility", beam_of("monaco-two-arcs"), "output=1.8", "leaf_gap=0.45")
    check = check_of(beam, "dose")
    assert (check.outcome, check.values["difference_percent"]) == ("review", pytest.approx(4, abs=0.4))


@pytest.mark.parametrize("faults", [(), ("output=-10",), ("energy=10",)])
def test_a_wrong_energy_is_told_from_a_wrong_output(beam_of, faults):
    beam = judged("agility", beam_of("monaco-sliding-nine-beams"), *faults)
    assert ("other_quality_fits" in objections(beam)) == ("energy=10" in faults)
    assert kinds(beam) == ["output"] * ("output=-10" in faults)
    assert (beam.verdict == "pass") == (not faults) == (check_of(beam, "energy").outcome == "passed")


def test_with_one_quality_the_energy_is_not_checked_but_its_dose_is(beam_of):
    beam = judged("agility", beam_of("monaco-sliding-nine-beams"), "energy=10", qualities=["6x"])
    assert (beam.verdict, check_of(beam, "energy").outcome) == ("fail", "not_checked")
    assert all(finding.kind != "output" or "energy" in finding.text for finding in beam.findings)


@pytest.mark.parametrize("plan", ["eclipse-sliding", "xio-static"])
def test_an_offset_of_the_leaves_is_not_taken_out_as_the_panels_shift(beam_of, plan):
    offset = judged("clinac", beam_of(plan), "bank=1.8,side=X1", "bank=1.8,side=X2")
    assert (offset.verdict, offset.shift_taken_out_mm) == ("review", None)
    # In the sliding window the fit may withhold the cause, but it must not name another.
    if plan == "xio-static" or kinds(offset) != ["unexplained"]:
        assert kinds(offset) == ["bank", "bank"]
        assert [finding.value for finding in offset.findings] == pytest.approx([1.8, 1.8], abs=0.3)
    shifted = judged("clinac", beam_of(plan), "shift=1.6")
    assert (shifted.verdict, kinds(shifted)) == ("pass", ["shift"])
