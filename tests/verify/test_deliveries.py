"""Every giving of a beam is judged: at each panel position, in parts, stopped, or unreadable."""

import copy
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from builders import make_beam, times
from clinic import MORNING, SMALL_PANEL, Clinic, check_of, edit_dicom, objections

from epidverify.core.beams import between_mu
from epidverify.core.criteria import Criteria
from epidverify.core.quality import BeamQuality
from epidverify.machine.folder import save_machine

SQUARE = make_beam(gantry=90.0)
LONG = make_beam((-30, 30), jaws_x=(-30, 30), jaws_y=(-90, 90))


def swaying(sway_mm, half_width_mm):
    middle = np.linspace(-sway_mm, sway_mm, 11)[:, None] * np.ones(60)
    banks = (middle - half_width_mm, middle + half_width_mm)
    return make_beam(banks, mu=200.0, gantry=np.linspace(170, 32, 11))


ARC = swaying(30, 10)


@pytest.fixture(scope="module")
def varian(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("varian"), pixels=SMALL_PANEL)


@pytest.fixture(scope="module")
def elekta(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("elekta"), elekta=True, pixels=SMALL_PANEL)


def verified(clinic, folder, planned, *deliveries, first=None):
    """Each delivery is a beam, or a beam with changes to its image. `first` changes the first one's file."""
    plan = clinic.plan(folder, [planned])
    for index, delivery in enumerate(deliveries):
        beam, how = delivery if isinstance(delivery, tuple) else (delivery, {})
        clinic.deliver(folder / f"{index}.dcm", plan, beam, **how)
    if first:
        first(folder / "0.dcm")
    return clinic.verify(folder)


def at(y_mm):
    return {"pixels": SMALL_PANEL.shifted(0, y_mm), "panel_centre_mm": (0.0, y_mm)}


def half_shut(pairs):
    bank2_mm = np.array(LONG.layers[0].bank2_mm)
    bank2_mm[:, pairs] = 0
    return replace(LONG, layers=(replace(LONG.layers[0], bank2_mm=bank2_mm),))


def exposures(*items):
    """Each item is an MU and a gantry angle, either of which may be None."""

    def change(image):
        image.ExposureSequence = [copy.deepcopy(image.ExposureSequence[0]) for _ in items]
        for exposure, (mu, gantry_deg) in zip(image.ExposureSequence, items, strict=True):
            exposure.MetersetExposure, exposure.GantryAngle = mu, gantry_deg

    return lambda path: edit_dicom(path, change)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-5000])


def in_two_energies(path):
    exposures((60, 90), (40, 90))(path)
    edit_dicom(path, lambda image: setattr(image.ExposureSequence[1], "KVP", 10000))


@pytest.mark.parametrize(
    ("first", "verdict", "outcome"),
    [
        (LONG, "pass", "passed"),
        (half_shut(slice(30, 31)), "review", "review"),
        (half_shut(slice(37, 39)), "review", "review"),
        (half_shut(slice(29, 38)), "fail", "failed"),
    ],
)
def test_each_panel_position_is_judged_on_all_that_it_saw(varian, tmp_path, first, verdict, outcome):
    (beam,) = verified(varian, tmp_path, LONG, (first, at(-30.0)), (LONG, at(30.0))).beams
    assert (beam.verdict, beam.pass_rate_percent) == (verdict, 100)
    assert [check.outcome for check in beam.checks if check.name == "panel_position"] == [outcome, "passed"]


def test_a_bad_position_of_an_earlier_pair_is_not_lost(varian, tmp_path):
    pairs = (half_shut(slice(30, 31)), at(-30.0)), (LONG, at(30.0)), (LONG, at(-30.0)), (LONG, at(30.0))
    assert objections(verified(varian, tmp_path, LONG, *pairs)) == {"did_not_pass"}


@pytest.mark.parametrize("sway_mm", [1, 3, 6])
def test_an_aperture_that_hardly_moves_still_tells_parts_from_whole_arcs(elekta, tmp_path, sway_mm):
    arc = swaying(sway_mm, 30)
    (halves,) = verified(elekta, tmp_path / "halves", arc, times(arc, 0.5), times(arc, 0.5)).beams
    assert halves.verdict != "pass" and len(halves.images) < 2
    parts = between_mu(arc, 0, 100), between_mu(arc, 100, 200)
    assert verified(elekta, tmp_path / "parts", arc, *parts).verdict == "pass"


@pytest.mark.parametrize(
    ("items", "code"),
    [
        ([(100, 101), (100, 32)], "as_planned"),
        ([(199.5, 32.3), (0.5, 32)], "as_planned"),
        ([(100, 32), (100, 32)], "gantry_differs"),
        ([(100, 60), (100, 32)], "gantry_differs"),
        ([(None, 32), (None, 32)], "arc_ended_twice"),
        ([(100, None), (100, 32)], "not_in_header"),
    ],
)
def test_each_exposure_ends_where_its_mu_put_it(varian, tmp_path, items, code):
    (beam,) = verified(varian, tmp_path, ARC, ARC, first=exposures(*items)).beams
    assert check_of(beam, "gantry").code == code


@pytest.mark.parametrize(("mu", "outcome"), [(120, "review"), (60, "not_checked")])
def test_exposures_that_state_more_than_the_plan_object_though_one_is_silent(varian, tmp_path, mu, outcome):
    (beam,) = verified(varian, tmp_path, SQUARE, SQUARE, first=exposures((mu, 90), (None, 90))).beams
    assert check_of(beam, "mu").outcome == outcome


@pytest.mark.parametrize(
    ("start_deg", "end_deg", "stated_deg", "code"),
    [(180.1, 539.9, 180.1, "ends_alike"), (180, 540, 180, "ends_alike"), (181, 539, 179, "as_planned")],
)
def test_an_arc_whose_ends_are_alike_is_not_checked(varian, tmp_path, start_deg, end_deg, stated_deg, code):
    full = replace(ARC, gantry_deg=np.linspace(start_deg, end_deg, 11))
    (beam,) = verified(varian, tmp_path, full, (full, {"gantry_deg": stated_deg})).beams
    assert (check_of(beam, "gantry").code, beam.verdict) == (code, "pass")


@pytest.mark.parametrize(
    ("how", "first"), [({}, cut_short), ({}, in_two_energies), ({"quality": BeamQuality(10, False)}, None)]
)
def test_a_good_repeat_does_not_undo_a_delivery_that_cannot_be_read(varian, tmp_path, how, first):
    result = verified(varian, tmp_path, SQUARE, (SQUARE, how), SQUARE, first=first)
    assert (result.verdict, objections(result)) == ("review", {"earlier_file_unusable"})
    assert check_of(result, "earlier_files").values["file"] == str(tmp_path / "0.dcm")


def test_a_delivery_at_the_wrong_energy_has_a_next_step(varian, tmp_path):
    (beam,) = verified(varian, tmp_path, SQUARE, (SQUARE, {"quality": BeamQuality(10, False)})).beams
    assert check_of(beam, "image").next_step


@pytest.mark.parametrize("mu", [3, 20, 60])
def test_an_early_stop_is_recognised_without_mu(elekta, tmp_path, mu):
    result = verified(elekta, tmp_path, ARC, between_mu(ARC, 0, mu), ARC)
    assert result.verdict == "pass"
    assert check_of(result.beams[0], "earlier_delivery").values["stop_mu"] == pytest.approx(mu, rel=0.02)


@pytest.mark.parametrize(
    ("planned", "first"),
    [
        (ARC, times(ARC, 0.1)),
        (ARC, times(between_mu(ARC, 0, 60), 1.1)),
        (ARC, between_mu(ARC, 100, 130)),
        (SQUARE, times(SQUARE, 0.2)),
        (swaying(3, 30), times(swaying(3, 30), 0.3)),
    ],
)
def test_a_wrong_delivery_is_not_taken_for_a_stop(elekta, tmp_path, planned, first):
    assert verified(elekta, tmp_path, planned, first, planned).verdict == "review"


def test_a_stop_that_was_never_made_good_does_not_pass(elekta, tmp_path):
    assert verified(elekta, tmp_path, ARC, ARC, between_mu(ARC, 0, 3)).verdict == "fail"


@pytest.mark.parametrize("mu", [5, 195])
def test_a_part_of_a_few_mu_is_added(elekta, tmp_path, mu):
    (beam,) = verified(elekta, tmp_path, ARC, between_mu(ARC, 0, mu), between_mu(ARC, mu, 200)).beams
    assert (beam.verdict, len(beam.images)) == ("pass", 2)


def test_a_few_mu_do_not_make_up_for_a_whole_delivery_that_was_low(elekta, tmp_path):
    (beam,) = verified(elekta, tmp_path, ARC, between_mu(ARC, 0, 4), times(ARC, 0.965)).beams
    assert beam.verdict != "pass" and len(beam.images) == 1


@pytest.mark.parametrize("linac", ["varian", "elekta"])
def test_a_resumed_part_is_judged_from_where_the_beam_had_stopped(request, tmp_path, linac):
    clinic, parts = request.getfixturevalue(linac), (between_mu(ARC, 0, 70), between_mu(ARC, 70, 150))
    result = verified(clinic, tmp_path / "resumed", ARC, *parts, ARC)
    stops = [check.values for check in result.beams[0].checks if check.name == "earlier_delivery"]
    assert result.verdict == "pass"
    assert [stop[key] for stop in stops for key in ("from_mu", "stop_mu")] == pytest.approx(
        [0, 70, 70, 150], abs=1
    )
    skipped = verified(clinic, tmp_path / "skipped", ARC, parts[0], between_mu(ARC, 90, 170), ARC)
    assert skipped.verdict == "review"


@pytest.mark.parametrize(("hours", "verdict"), [(2, "fail"), (4, "pass")])
def test_the_length_of_a_session_is_among_the_criteria(varian, tmp_path, hours, verdict):
    clinic = copy.copy(varian)
    clinic.folder = tmp_path / "linac"
    save_machine(varian.machine.model_copy(update={"criteria": Criteria(session_hours=hours)}), clinic.folder)
    late = (between_mu(ARC, 70, 200), {"taken_at": MORNING + timedelta(hours=3)})
    result = verified(clinic, tmp_path / "x", ARC, (between_mu(ARC, 0, 70), {"taken_at": MORNING}), late)
    assert (result.verdict, result.criteria.session_hours) == (verdict, hours)
