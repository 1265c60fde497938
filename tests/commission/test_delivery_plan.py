import itertools
from dataclasses import astuple, replace

import numpy as np
import pytest
from builders import MILLENNIUM, make_beam
from hypothesis import given
from hypothesis import strategies as st

from epidverify.commission.delivery_limits import placed_panel, recognise_mlc
from epidverify.commission.delivery_plan import commissioning_beams, linac_minutes
from epidverify.commission.panel_checks import PanelObservation, check_panel
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.openings import open_rectangle, strip_openings
from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.predict.dose import predict_dose
from epidverify.predict.generic import generic_model

HD120 = np.concatenate([np.arange(-110, -40, 5), np.arange(-40, 40, 2.5), np.arange(40, 111, 5)])


def linac(boundaries, **options):
    return make_beam((0, 10), boundaries=boundaries, gantry=45, collimator=10, **options)


def halcyon():
    layers = tuple(linac(np.arange(-side, side + 1, 10)).layers[0] for side in (140, 145))
    return replace(linac(MILLENNIUM), layers=layers, quality=BeamQuality(6, True))


SETUPS = {
    "agility": (linac(np.arange(-200, 201, 5), jaws_x=None), placed_panel("iViewGT")),
    "40-pair": (linac(np.arange(-200, 201, 10)), placed_panel("iViewGT")),
    "millennium": (linac(MILLENNIUM), placed_panel("aS1000", 1000)),
    "hd120": (linac(HD120), placed_panel("aS1200", 1000)),
    "halcyon": (halcyon(), placed_panel("Halcyon")),
}
each_linac = pytest.mark.parametrize("name", SETUPS)


def square_sides(beams):
    boxes = [astuple(box) for beam in beams if (box := open_rectangle(beam))]
    return sorted({x1 - x0 for x0, x1, y0, y1 in boxes if x1 - x0 == y1 - y0})


def assert_deliverable(beam, mlc, mu_per_min):
    for layer in beam.layers:
        one, two = layer.bank1_mm, layer.bank2_mm
        assert min(one.min(), -two.max()) >= -mlc.reach_mm
        assert max(one.max(), -two.min()) <= mlc.overtravel_mm
        assert max(np.ptp(one), np.ptp(two)) <= mlc.span_mm
        parked = (two == -mlc.reach_mm) & (mlc.name == "Halcyon")
        assert (two - one)[~parked].min(initial=np.inf) >= mlc.min_gap_mm
        if not mlc.interdigitates:
            assert min((two[:, 1:] - one[:, :-1]).min(), (two[:, :-1] - one[:, 1:]).min()) >= mlc.min_gap_mm
        on = beam.step_mu > 0
        travel_mm = np.abs(np.diff(np.hstack([one, two]), axis=0)).max(axis=1)[on]
        assert (travel_mm <= mlc.speed_mm_per_s * beam.step_mu[on] / mu_per_min * 60).all()
        assert abs(beam.jaws_y_mm).max() <= layer.boundaries_mm[-1]
    for jaws_mm in (beam.jaws_x_mm, beam.jaws_y_mm):
        if jaws_mm is not None:
            assert abs(jaws_mm).max() <= 200
            assert (jaws_mm * [-1, 1] > 0).all(), "a jaw crosses the axis"


def reach_mm(beam):
    """How far the open beam reaches along the gantry's x and y."""
    if beam.layers:
        edges, low, high, is_open = strip_openings(beam)
        edges = np.clip(edges, *beam.jaws_y_mm[0])
        corners = np.array([(x + 1j * y)[is_open] for x in (low, high) for y in (edges[:-1], edges[1:])])
    else:
        corners = np.add.outer(beam.jaws_x_mm[0], 1j * beam.jaws_y_mm[0])
    corners = corners * np.exp(1j * np.radians(beam.collimator_deg[0]))
    return abs(corners.real).max(initial=0), abs(corners.imag).max(initial=0)


@each_linac
@pytest.mark.parametrize("mu_per_min", [300, 600, 2400])
def test_every_beam_keeps_to_the_limits(name, mu_per_min):
    template, panel = SETUPS[name]
    beams = commissioning_beams(template, panel, mu_per_min)
    for beam in beams:
        assert_deliverable(beam, recognise_mlc(template), mu_per_min)
        assert len(beam.name) <= 16
    assert [beam.number for beam in beams] == list(range(1, len(beams) + 1))
    assert linac_minutes(beams, mu_per_min) <= 30


@pytest.mark.parametrize(
    ("name", "largest"),
    [("agility", 260), ("40-pair", 260), ("millennium", 290), ("hd120", 390), ("halcyon", 270)],
)
def test_the_squares(name, largest):
    assert square_sides(commissioning_beams(*SETUPS[name])) == [10, 15, 30, 50, 80, 100, 150, 200, largest]


@given(
    st.sampled_from(["millennium", "hd120", "40-pair"]),
    st.sampled_from([("aS500", 401.4, 301.1), ("aS1200", 399.8, 399.8)]),
    st.floats(950, 1800),
)
def test_no_beam_reaches_the_electronics_at_any_distance(name, panel, sid_mm):
    template = SETUPS[name][0]
    beams = commissioning_beams(template, placed_panel(panel[0], sid_mm), 600)
    half_mm = np.array(panel[1:]) / 2 * 1000 / sid_mm
    reached_mm = np.max([reach_mm(beam) for beam in beams], axis=0)
    assert (reached_mm <= half_mm - 4).all()
    assert (reached_mm >= np.minimum(half_mm - 9, 200)).all()
    assert {15, 80, 100} <= set(square_sides(beams))
    for beam in beams:
        assert_deliverable(beam, recognise_mlc(template), 600)


@each_linac
def test_the_images_can_be_told_apart_and_serve_every_panel_check(name):
    template, panel = SETUPS[name]
    model = generic_model(template.quality, template.layers)
    beams = commissioning_beams(template, panel)
    doses = [predict_dose(beam, model, Grid.centred(200, 4)) for beam in beams]
    checks = check_panel(PanelObservation(b, d, d, (0, 0)) for b, d in zip(beams, doses, strict=True))
    assert [check.status for check in checks] == ["pass"] * 4
    assert checks[2].detail.endswith("0°, 90°, 180°, 270°")
    shapes = {open_rectangle(b) or b.name: d.gy.ravel() for b, d in zip(beams, doses, strict=True)}
    for one, other in itertools.combinations(shapes.values(), 2):
        assert one @ other / np.linalg.norm(one) / np.linalg.norm(other) < 0.92


@each_linac
def test_the_two_combs_fill_each_other(name):
    beam = next(beam for beam in commissioning_beams(*SETUPS[name]) if "Tongue" in beam.name)
    _, low, high, is_open = strip_openings(beam)
    first, second = (is_open & (low < 0) & (high > 0))[[0, 2]][:, is_open[0]]
    assert (first != second).all()
    assert np.count_nonzero(np.diff(first)) == 11


def test_x_jaws_that_an_agility_lacks_stay_open():
    beams = commissioning_beams(linac(np.arange(-200, 201, 5)), placed_panel("iViewGT"))
    assert all((beam.jaws_x_mm == [-200, 200]).all() for beam in beams)


def test_a_halcyon_closes_one_layer_at_a_time():
    closed = commissioning_beams(*SETUPS["halcyon"])[:2]
    shut = [[bool((layer.bank1_mm == layer.bank2_mm).all()) for layer in beam.layers] for beam in closed]
    assert shut == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("template", "panel", "message"),
    [
        (make_beam(), "aS1200", "no MLC"),
        (linac(np.arange(-80, 81, 4)), "aS1200", "40 pairs along X"),
        (linac(MILLENNIUM, jaws_x=None), "aS1200", "lacks that head's X jaws"),
        (SETUPS["agility"][0], "aS1200", "no aS1200 panel"),
        (
            replace(make_beam(), layers=(LeafLayer("y", MILLENNIUM, np.zeros((2, 60)), np.ones((2, 60))),)),
            "aS1200",
            "60 pairs along Y",
        ),
    ],
)
def test_a_head_with_unknown_limits_is_refused(template, panel, message):
    with pytest.raises(InputError, match=message):
        commissioning_beams(template, placed_panel(panel, 1000))


def test_a_dose_rate_too_low_for_half_an_hour_is_refused():
    with pytest.raises(InputError, match="past the limit of 30"):
        commissioning_beams(*SETUPS["millennium"], 100)


@pytest.mark.parametrize(
    ("name", "sid_mm", "message"),
    [
        ("aS2000", 1000, "choose from"),
        ("as 1000", None, "state its distance"),
        ("aS1200", 150, "not 150 mm"),
        ("aS1200", float("nan"), "not nan mm"),
        ("iview-gt", 1000, "1570 to 1610"),
    ],
)
def test_a_wrong_panel_or_distance_is_refused(name, sid_mm, message):
    with pytest.raises(InputError, match=message):
        placed_panel(name, sid_mm)


@pytest.mark.parametrize("name", ["agility", "millennium", "hd120"])
def test_neighbours_in_the_staggered_gap_lead_by_each_distance(name):
    beam = next(beam for beam in commissioning_beams(*SETUPS[name]) if "Staggered" in beam.name)
    layer = beam.layers[0]
    seen = np.abs(layer.boundaries_mm[:-1] + layer.boundaries_mm[1:]) / 2 < 60
    assert ((layer.bank2_mm - layer.bank1_mm)[:, seen] == 20).all()
    assert set(np.abs(np.diff(layer.bank1_mm[:, seen])).ravel()) == {0, 2, 4, 8}
