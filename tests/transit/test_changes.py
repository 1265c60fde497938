"""What changed: a cause is named only where the images show it."""

from dataclasses import replace

import numpy as np
import pytest
from builders import times
from courses import MONDAY, PER_MM, Treatment, behind, body_mm, front, kinds, placed, side
from log_samples import sliding

from epidverify.core.criteria import Verdict
from epidverify.verify.transit.course import drift_of
from epidverify.verify.transit.result import FractionResult


def changed(tmp_path, edit, beams=None, before=body_mm):
    course = Treatment(tmp_path, beams or [front()])
    return course.give(1, edit=behind(before)).give(2, edit=edit).judge()[1]


def tangential_mm(x_mm, y_mm):
    return 4 * np.sqrt(np.maximum(50**2 - (x_mm + 35) ** 2, 0)) + 0 * y_mm


@pytest.mark.parametrize("edit", [behind(output=1.07), behind(lambda x, y: body_mm(x, y) - 15)])
def test_output_and_an_even_loss_of_tissue_are_not_told_apart(tmp_path, edit):
    result = changed(tmp_path, edit, [front(), side()])
    assert kinds(result) == [["output_or_tissue"]] * 2
    sizes, dose = result.beams[0].findings[0].values, result.isocentre_dose
    assert sizes == {"output_percent": pytest.approx(7, abs=0.2), "tissue_mm": pytest.approx(-15, abs=2.5)}
    assert (dose.low_percent, dose.high_percent) == pytest.approx((0, 7), abs=0.2)


def test_the_part_of_a_field_that_misses_the_patient_tells_them_apart(tmp_path):
    output = changed(tmp_path / "a", behind(tangential_mm, 1.07), before=tangential_mm)
    thinner = changed(tmp_path / "b", behind(lambda x, y: 0.9 * tangential_mm(x, y)), before=tangential_mm)
    assert (kinds(output), kinds(thinner)) == ([["output"]], [["tissue"]])
    assert output.isocentre_dose.percent == pytest.approx(7, abs=0.2)
    assert thinner.needs_a_look and thinner.beams[0].findings[0].value == pytest.approx(-17, abs=4)


def test_another_beam_that_did_not_change_rules_the_output_out(tmp_path):
    course = Treatment(tmp_path).give(1).give(2, [side()], hours=0.1)
    result = course.give(2, [front()], behind(lambda x, y: body_mm(x, y) + 20)).judge()[1]
    assert kinds(result) == [["tissue"], []]
    assert result.beams[0].findings[0].value == pytest.approx(20, abs=3)


@pytest.mark.parametrize(("position", "word"), [("HFS", "left"), ("FFS", "right")])
def test_tissue_is_placed_on_the_patients_side(tmp_path, position, word):
    beams = [replace(front(), patient_position=position)]
    result = changed(tmp_path, behind(lambda x, y: body_mm(x, y) - 20 * (x > 0)), beams)
    (finding,) = result.beams[0].findings
    assert finding.value == pytest.approx(-20, abs=4) and finding.place_mm == pytest.approx((20, 0), abs=3)
    assert f"less tissue over the {word} half" in finding.text


@pytest.mark.parametrize(("position", "sign"), [("HFS", 1), ("FFS", -1)])
def test_a_shift_is_given_in_the_patients_directions(tmp_path, position, sign):
    beams = [replace(front(), patient_position=position)]
    result = changed(tmp_path, behind(lambda x, y: body_mm(x - 9, y + 5)), beams)
    (finding,) = result.beams[0].findings
    expected = {"left_mm": 9 * sign, "posterior_mm": 0, "superior_mm": -5 * sign}
    assert finding.kind == "patient_shift" and finding.values == pytest.approx(expected, abs=1.5)
    assert ("to the left" in finding.text) == (sign > 0) and "along the beam" not in finding.text


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_other_mu_in_a_modulated_beam_are_not_called_tissue(tmp_path, factor):
    beams = [placed(sliding()), side()]
    result = Treatment(tmp_path, beams).give(1).give(2, [times(beams[0], factor), side()]).judge()[1]
    assert kinds(result) == [["delivery"], []]
    assert result.beams[0].findings[0].value == pytest.approx(100 * (factor - 1), abs=0.5)


def test_more_mu_behind_more_tissue_give_no_figure_for_the_isocentre(tmp_path):
    course = Treatment(tmp_path, [front()]).give(1)
    result = course.give(2, [times(front(), 1.08)], behind(lambda x, y: body_mm(x, y) + 17)).judge()[1]
    assert result.needs_a_look and result.isocentre_dose is None


def test_one_oblique_beam_does_not_say_along_which_axis_the_patient_moved(tmp_path):
    result = changed(tmp_path, behind(lambda x, y: body_mm(x - 9, y)), [front(gantry=50)])
    (finding,) = result.beams[0].findings
    assert finding.kind == "patient_shift" and "along the beam" in finding.text


def test_no_patient_in_the_beam(tmp_path):
    result = changed(tmp_path, behind(lambda x, y: 8 + 0 * x * y))
    assert (result.verdict, kinds(result), result.isocentre_dose) == ("fail", [["no_patient"]], None)


def test_stripes_are_no_anatomy(tmp_path):
    result = changed(tmp_path, behind(lambda x, y: body_mm(x, y) - 0.2 / PER_MM * (y % 10 < 5) + 10))
    assert set(kinds(result)[0]) <= {"unexplained", "other_field"} and result.isocentre_dose is None


def test_a_wrong_leaf_gap_is_not_called_tissue(tmp_path):
    beam = placed(sliding())
    wider = replace(beam, layers=tuple(replace(m, bank2_mm=m.bank2_mm + 2) for m in beam.layers))
    result = Treatment(tmp_path, [beam]).give(1).give(2, [wider]).judge()[1]
    assert result.needs_a_look and not {"tissue", "patient_shift"} & set(kinds(result)[0])


@pytest.mark.parametrize(
    ("percents", "drift"),
    [
        ([0, 1, 2, 3, 4], 4),
        ([0, 0.3, -0.2, 0.1, 0, 0, -1, -2, -3, -4], -4),
        ([0, 1, 2, 4], None),
        ([0, 0.5, 1, 1.5, 2], None),
        ([0, 0.1, -0.1, 0, 0.1, 9], None),
        ([0, 4, -3, 4, -2, 4], None),
    ],
)
def test_only_a_steady_change_is_a_drift(percents, drift):
    shared = {"verdict": Verdict.PASS, "reasons": (), "started_at": MONDAY, "compared_with": "prediction"}
    results = [
        FractionResult(**shared, fraction=n, dose_ratio=1 + p / 100) for n, p in enumerate(percents, 1)
    ]
    found = drift_of(results, 3)
    assert (found and found.percent) == pytest.approx(drift, abs=1)
