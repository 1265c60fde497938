from dataclasses import replace

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam

from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.simulate.beam_data import measure_with_array
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.faults import Fault
from epidverify.simulate.plans import plan_of
from epidverify.simulate.timing import lagging

AGILITY, CLINAC, TRUEBEAM = map(virtual_linac, ("agility", "clinac", "truebeam"))


def at(plane, x_mm, y_mm, half_mm=2):
    values = plane.gy if hasattr(plane, "gy") else plane.values
    rows, columns = abs(plane.grid.y_mm - y_mm) < half_mm, abs(plane.grid.x_mm - x_mm) < half_mm
    return float(np.median(values[np.ix_(rows, columns)]))


def centre_mm(signal):
    rows, columns = np.nonzero(signal.values > 0.5 * np.percentile(signal.values, 99.9))
    return np.array([signal.grid.x_mm[columns].mean(), signal.grid.y_mm[rows].mean()])


def turned(x, y, degrees):
    point = (x + 1j * y) * np.exp(1j * np.radians(degrees))
    return point.real, point.imag


@pytest.mark.parametrize("linac", [AGILITY, CLINAC, TRUEBEAM], ids=lambda linac: linac.model)
def test_an_l_turns_counter_clockwise_in_the_image_and_in_water(linac):
    delivery = linac.deliver(l_shaped_beam(collimator=30))
    for plane in (delivery.dose, delivery.image.signal):
        foot, stem, notch = (at(plane, *turned(*point, 30)) for point in ((60, 20), (20, 80), (55, 60)))
        assert stem == pytest.approx(foot, rel=0.08)
        assert max(notch, at(plane, *turned(60, 20, -30))) < 0.15 * foot


def test_leaves_along_y_shape_the_transposed_field():
    beam = l_shaped_beam(collimator=0)
    layers = (replace(beam.layers[0], axis="y"),)
    along_y = replace(beam, layers=layers, jaws_x_mm=beam.jaws_y_mm, jaws_y_mm=beam.jaws_x_mm)
    np.testing.assert_allclose(CLINAC.dose(along_y).gy, CLINAC.dose(beam).gy.T, atol=1e-3)


def test_a_turning_collimator_sweeps_a_slit():
    dose = CLINAC.dose(make_beam(jaws_x=(0, 80), jaws_y=(-2, 2), collimator=[0, 20]))
    assert at(dose, *turned(60, 0, 5)) == pytest.approx(at(dose, *turned(60, 0, 15)), rel=0.05)
    assert at(dose, *turned(60, 0, -10)) < 0.1 * at(dose, *turned(60, 0, 10))


def test_the_reference_field_gives_the_calibrated_dose_and_signal():
    delivery = TRUEBEAM.deliver(TRUEBEAM.open_field(100))
    assert at(delivery.dose, 0, 0) == pytest.approx(0.95, rel=0.005)
    assert at(delivery.image.signal, 0, 0) == pytest.approx(1.0, rel=0.005)


def test_the_flood_field_erases_the_horns_on_elekta_but_cu_keep_the_profile():
    elekta = AGILITY.deliver(AGILITY.open_field(276))
    assert at(elekta.dose, 80, 0) > 1.01 * at(elekta.dose, 0, 0)
    assert np.std([at(elekta.image.signal, x, 40) for x in range(-110, 111, 20)]) < 0.006 * at(
        elekta.image.signal, 0, 40
    )
    fff = TRUEBEAM.deliver(TRUEBEAM.open_field(300, quality=BeamQuality(6, True))).image.signal
    assert 0.7 < at(fff, 100, 0) / at(fff, 0, 0) < 0.82


def test_short_beams_read_low_on_the_old_panel():
    short, long = (
        at(AGILITY.deliver(AGILITY.open_field(100, mu=mu)).image.signal, 0, 0, 8) / mu for mu in (3, 200)
    )
    assert 0.94 < short / long < 0.98


def test_the_arm_tilts_the_as1000s_image():
    """The flood field holds more backscatter than a small field does, so the gantry's side reads low."""
    no_arm = replace(CLINAC, panel=replace(CLINAC.panel, arm_backscatter=0.0))
    beam = make_beam(jaws_x=(-15, 15), jaws_y=(-100, 100))
    tilted, level = (linac.deliver(beam).image.signal for linac in (CLINAC, no_arm))
    ratio = [at(tilted, 0, y_mm) / at(level, 0, y_mm) for y_mm in (-80, 80)]
    assert 0.94 < ratio[1] / ratio[0] < 0.98


def test_the_field_appears_where_the_sagging_panel_puts_it():
    square = AGILITY.open_field(60)
    upright, inverted = (AGILITY.deliver(replace(square, gantry_deg=np.full(2, angle))) for angle in (0, 180))
    shifted = AGILITY.deliver(square, [Fault.parse("shift=3,y=-2")])
    for delivery in (upright, inverted, shifted):
        np.testing.assert_allclose(centre_mm(delivery.image.signal), delivery.axis_mm, atol=0.15)
    np.testing.assert_allclose(np.subtract(upright.axis_mm, inverted.axis_mm), (0, 1.6), atol=1e-6)
    np.testing.assert_allclose(np.subtract(shifted.axis_mm, upright.axis_mm), (3, -2))
    np.testing.assert_array_equal(shifted.dose.gy, upright.dose.gy)


def test_errors_reach_the_image_and_the_true_dose_of_their_own_beam_only():
    beam = make_beam((-20, 20))
    good = CLINAC.deliver(beam)
    bad = CLINAC.deliver(beam, map(Fault.parse, ["output=3", "leaf=10,pair=31,side=X2", "output=50,beam=2"]))
    assert at(bad.dose, 0, -20) / at(good.dose, 0, -20) == pytest.approx(1.03, abs=0.002)
    assert at(bad.image.signal, 0, -20) / at(good.image.signal, 0, -20) == pytest.approx(1.03, abs=0.003)
    assert at(bad.dose, 26, 2.5, 1) > 3 * at(good.dose, 26, 2.5, 1)
    assert bad.image.acquisition.meterset_mu == 100
    assert len(bad.faults) == 2


def test_seeds_repeat_and_vary():
    beam = make_beam((-20, 20))
    first, again, other = (CLINAC.deliver(beam, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.image.signal.values, again.image.signal.values)
    assert first.image.acquisition.uid == again.image.acquisition.uid != other.image.acquisition.uid
    assert 0 < abs(at(other.dose, 0, 0) / at(first.dose, 0, 0) - 1) < 0.01
    assert virtual_linac("clinac", 4) == virtual_linac("clinac", 4)
    assert virtual_linac("clinac", 4).collimator != virtual_linac("clinac", 5).collimator


def test_a_farther_panel_reads_less_and_sees_the_same_field():
    signal = virtual_linac("truebeam", sid_mm=1500).deliver(TRUEBEAM.open_field(100)).image.signal
    assert at(signal, 0, 0) == pytest.approx(1 / 1.5**2, rel=0.006)
    assert at(signal, 47, 0, 1) > 0.5 * at(signal, 0, 0) > at(signal, 53, 0, 1)


def test_the_array_averages_over_its_chambers():
    dose = CLINAC.dose(make_beam(jaws_x=(-20, 61), jaws_y=(-50, 30)))
    array = measure_with_array(CLINAC, dose)
    under_chamber = dose.gy[np.ix_(abs(dose.grid.y_mm + 20) < 2.5, abs(dose.grid.x_mm - 60) < 2.5)]
    assert array.gy[11, 19] == pytest.approx(under_chamber.mean(), rel=0.012)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: virtual_linac("tomotherapy"), "agility, clinac, truebeam, halcyon"),
        (lambda: virtual_linac("clinac", sid_mm=float("nan")), "950 to 1800"),
        (lambda: CLINAC.deliver(make_beam(quality=BeamQuality(2.5, False))), "4 to 20 MV"),
        (lambda: CLINAC.dose(make_beam(), 60), "no kernel for 60"),
    ],
)
def test_what_cannot_be_simulated_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_image_holds_a_ghost_of_the_one_before_it():
    plan = plan_of([AGILITY.open_field(100, mu=1000), AGILITY.open_field(20, mu=10)], "ghost")
    _, second = AGILITY.deliver_plan(plan)
    alone = AGILITY.deliver(plan.beams[1])
    ghost = at(second.image.signal, 35, 0) - at(alone.image.signal, 35, 0)
    assert ghost == pytest.approx(1000 * AGILITY.panel.signal_per_mu * AGILITY.panel.afterglow, rel=0.1)


def test_the_upper_jaws_have_the_wider_penumbra():
    dose = CLINAC.dose(CLINAC.open_field(60))
    assert at(dose, 0, 32, 0.5) > 1.05 * at(dose, 32, 0, 0.5)


def test_moving_leaves_lag_and_catch_up_while_the_beam_is_off():
    places = np.array([[0.0], [25.0], [50.0], [50.0]])
    late = lagging(make_beam((places, places + 10), [0, 5, 5, 10]), 0.04).layers[0]
    assert late.bank1_mm[:, 0] == pytest.approx([0, 24, 50, 50])
