from dataclasses import replace

import numpy as np
import pytest
from builders import SIX_MV, l_shaped_beam, make_beam

from epidverify.commission.panel_checks import PanelObservation, check_panel
from epidverify.core.beams import open_field
from epidverify.core.criteria import Verdict
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.formats.images.read import read_image

GRID = Grid(-119.5, -119.0, 1.0, 2.0, 240, 120)
X, Y = np.meshgrid(GRID.x_mm, GRID.y_mm)


def seen(side=100, mu=100, gain=1.0, offset=(0.0, 0.0), gantry=0.0, masked=None, beam=None):
    """A peaked field, like an FFF beam's, so that a misplaced comparison shows."""

    def dose(x, y):
        return 0.01 * mu * (np.maximum(abs(x), abs(y)) < side / 2) * np.exp(-np.hypot(x, y) / 150)

    jaws = (-side / 2, side / 2)
    beam = beam or make_beam(mu=mu, jaws_x=jaws, jaws_y=jaws, gantry=gantry)
    measured = Dose(GRID, gain * dose(X - offset[0], Y - offset[1]), masked)
    return PanelObservation(beam, measured, Dose(GRID, dose(X, Y)), offset)


def checked(name, *observations):
    return next(check for check in check_panel(observations) if check.name == name)


def test_a_perfect_panel_passes_all_four():
    checks = check_panel([seen(200), seen(), seen(), seen(mu=10), seen(mu=300)])
    assert [c.name for c in checks] == ["linearity", "uniformity", "position", "repeatability"]
    assert [(c.status, c.limit, c.images) for c in checks] == [("pass", 2, n) for n in (4, 4, 5, 2)]


def test_without_open_fields_nothing_is_measured():
    sweep = make_beam(([[-50], [0]], [[0], [50]]))
    arc = make_beam(gantry=[0, 90])
    for beam in (l_shaped_beam(), sweep, arc, make_beam((70, 70))):
        checks = check_panel([seen(beam=beam)] * 3)
        assert {(c.status, c.verdict, c.value) for c in checks} == {
            ("not measured", Verdict.NOT_EVALUATED, None)
        }


def test_a_low_reading_at_few_mu_fails_linearity():
    check = checked("linearity", seen(mu=10, gain=0.97), seen(), seen(mu=300, gain=1.01))
    assert (check.status, check.value) == ("fail", pytest.approx(3, abs=1e-3))
    assert "-3.0 % at 10 MU" in check.detail


@pytest.mark.parametrize(
    "images",
    [
        [{"mu": 10}, {}],
        [{"mu": 90}, {}, {"mu": 110}],
        [{"mu": 10, "side": 50}, {}, {"mu": 300}],
    ],
)
def test_linearity_needs_a_range_of_mu_in_one_field(images):
    assert checked("linearity", *(seen(**options) for options in images)).status == "not measured"


def test_a_bright_patch_fails_uniformity_unless_it_is_masked():
    patch = (X > 10) & (X < 30) & (Y > -30) & (Y < -10)
    check = checked("uniformity", seen(200), seen(gain=1 + 0.03 * patch))
    assert (check.status, check.value) == ("fail", pytest.approx(3, abs=1e-3))
    assert checked("uniformity", seen(200), seen(gain=1 + 0.03 * patch, masked=patch)).status == "pass"


def test_uniformity_ignores_output_and_position():
    assert checked("uniformity", seen(200, gain=1.1, offset=(5.0, -4.0)), seen()).value < 0.01


def test_one_size_cannot_show_uniformity():
    assert checked("uniformity", seen(200), seen(200), seen(50)).status == "not measured"


def test_sag_fails_position():
    check = checked("position", seen(offset=(0.3, 0.4)), seen(offset=(1.5, -2.0), gantry=180))
    assert (check.status, check.value) == ("fail", 2.5)
    assert "gantry 180°" in check.detail


def test_position_needs_a_field_that_was_located_on_the_panel():
    assert checked("position", seen(260), replace(seen(), offset_mm=None)).status == "not measured"


def test_drift_fails_repeatability_whatever_shapes_the_field():
    by_leaves = make_beam((-50, 50), jaws_x=None, number=7)
    check = checked("repeatability", seen(gain=0.985), seen(), seen(gain=1.015, beam=by_leaves))
    assert (check.status, check.value, check.images) == ("fail", pytest.approx(3, abs=1e-3), 3)


def test_other_mu_or_angles_are_no_repeats():
    assert checked("repeatability", seen(), seen(mu=50), seen(gantry=90)).status == "not measured"


def test_empty_images_fail():
    checks = check_panel([seen(gain=0, **o) for o in ({"side": 200}, {}, {}, {"mu": 10}, {"mu": 300})])
    assert {c.status for c in checks if c.name != "position"} == {"fail"}


def test_a_real_as1200_is_linear(real_data):
    observations = []
    for path in sorted((real_data / "images" / "linearity").iterdir()):
        image = read_image(path)
        header = image.acquisition
        beam = open_field(SIX_MV, header.jaws_x_mm, header.jaws_y_mm, float(path.name[:3]))
        # The raw signal stands for the dose, so that no fitted correction helps.
        raw = Dose(image.signal.grid, image.signal.values)
        observations.append(PanelObservation(beam, raw, raw, None))
    check = checked("linearity", *observations)
    assert (check.status, check.images) == ("pass", 5)
    assert check.value == pytest.approx(0.39, abs=0.05)
