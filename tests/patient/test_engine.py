from dataclasses import replace

import numpy as np
import pytest
from builders import SIX_MV, l_shaped_beam, make_beam
from patients import BODY, SLICES_MM, box, circle, cylinder_ct, placed, prism, structure_set
from scipy.spatial.transform import Rotation

from epidverify.core.beams import between_mu
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.structures import BodyOptions
from epidverify.core.volumes import Voxels, values_at
from epidverify.patient import transport
from epidverify.patient.beam_model import dose_in_water, reach_of, unexplained_fluence
from epidverify.patient.body import body_in_ct, body_of
from epidverify.patient.engine import BeamInPatient, dose_at
from epidverify.patient.geometry import BeamView, sectors_of
from epidverify.predict.dose import predict_dose
from epidverify.predict.generic import generic_model

MODEL = generic_model(SIX_MV, make_beam((0, 1)).layers)
AS_IS = BodyOptions()
CYLINDER = body_of(structure_set(BODY), None, AS_IS)
INSIDE_MM = np.random.default_rng(0).uniform(-28, 28, (300, 3))


def gy_of(beam, density=CYLINDER.density, points_mm=INSIDE_MM, extra=None):
    return dose_at(points_mm, [BeamInPatient(beam, MODEL, density, extra=extra)])


def test_under_a_flat_surface_the_dose_is_the_water_models():
    tank = prism("Body", "EXTERNAL", [box((-150, 150), (-100, 160))], np.arange(-150.0, 151, 10))
    beam, grid = placed(l_shaped_beam()), Grid(-60, -20, 1, 1, 140, 150)
    density = body_of(structure_set(tank), None, AS_IS).density
    x_mm, z_mm = (mm.ravel() for mm in np.meshgrid(grid.x_mm, grid.y_mm))
    for depth_mm in (12, 50, 200):
        further = (900 + depth_mm) / 1000
        ours = gy_of(
            beam, density, np.column_stack([x_mm * further, 0 * x_mm + depth_mm - 100, z_mm * further])
        )
        expected = dose_in_water(beam, MODEL, grid, depth_mm, 900 + depth_mm).ravel()
        in_field = expected > 0.9 * expected.max()
        assert ours[in_field].mean() == pytest.approx(expected[in_field].mean(), rel=0.006)
        assert np.abs(ours - expected).max() < 0.025 * expected.max()


@pytest.mark.parametrize(
    ("position", "gantry", "couch", "source", "toward_gantry"),
    [
        # The patient's left is +x, the back +y and the head +z.
        ("HFS", 0, 0, (0, -1, 0), (0, 0, 1)),
        ("HFS", 90, 0, (1, 0, 0), (0, 0, 1)),
        ("HFP", 0, 0, (0, 1, 0), (0, 0, 1)),
        ("HFP", 90, 0, (-1, 0, 0), (0, 0, 1)),
        ("FFS", 90, 0, (-1, 0, 0), (0, 0, -1)),
        ("FFP", 90, 0, (1, 0, 0), (0, 0, -1)),
        ("HFDR", 0, 0, (1, 0, 0), (0, 0, 1)),
        ("HFDL", 0, 0, (-1, 0, 0), (0, 0, 1)),
        ("FFDR", 0, 0, (1, 0, 0), (0, 0, -1)),
        ("FFDL", 0, 0, (-1, 0, 0), (0, 0, -1)),
        # The usual vertex beams.
        ("HFS", 90, 270, (0, 0, 1), (-1, 0, 0)),
        ("HFS", 270, 90, (0, 0, 1), (1, 0, 0)),
    ],
)
def test_a_beam_comes_from_where_iec_61217_says(position, gantry, couch, source, toward_gantry):
    view = BeamView.of(
        placed(make_beam(), patient_position=position, couch_deg=couch, isocentre_mm=(1, 2, 3)), gantry
    )
    assert view.source_mm == pytest.approx(1000 * np.array(source) + (1, 2, 3))
    assert view.axes[1] == pytest.approx(toward_gantry)
    assert np.cross(view.axes[0], view.axes[1]) == pytest.approx(source)


@pytest.mark.parametrize(
    ("position", "up", "to_gantry"), [("FFP", (0, 1, 0), (0, 0, -1)), ("HFDL", (-1, 0, 0), (0, 0, 1))]
)
def test_an_off_centre_field_lands_where_the_turns_of_iec_61217_put_it(position, up, to_gantry):
    field = make_beam((10, 22), jaws_x=(10, 22), jaws_y=(5, 15), collimator=25, gantry=50)
    beam = placed(field, patient_position=position, couch_deg=330.0, isocentre_mm=(3.0, -4.0, 2.0))
    # From the collimator to the gantry, the room and the couch, and then to the patient.
    to_couch = Rotation.from_euler("zyz", [25, 50, -330], degrees=True)
    places_mm = to_couch.apply([(16, 10, 0), (10, 10, 0), (22, 10, 0), (16, 5, 0), (16, 15, 0)])
    gy = gy_of(beam, points_mm=places_mm @ np.array([np.cross(to_gantry, up), to_gantry, up]) + (3, -4, 2))
    assert gy[0] > 0.6 and gy[1:] / gy[0] == pytest.approx(0.55, abs=0.1)


def test_a_turned_couch_is_a_turned_collimator_at_gantry_0():
    beam = placed(l_shaped_beam(collimator=-40), isocentre_mm=(-30.0, 0.0, -10.0))
    expected = gy_of(beam)
    turned = gy_of(replace(beam, couch_deg=40.0, collimator_deg=np.zeros(2)))
    assert expected.max() > 0.8 and np.abs(turned - expected).mean() < 0.004


@pytest.mark.parametrize(
    "change", [{"isocentre_mm": None}, {"patient_position": None}, {"isocentre_mm": (0, -2000, 0)}]
)
def test_a_beam_that_has_no_place_in_the_patient_is_refused(change):
    with pytest.raises(InputError):
        gy_of(placed(make_beam(), **change))


def test_an_arcs_sectors_hold_its_mu_and_its_dose_is_that_of_many_still_beams():
    banks = np.linspace(-20, 5, 4)[:, None], np.linspace(-5, 25, 4)[:, None]
    arc = placed(
        make_beam(banks, mu=[0, 10, 10, 60], gantry=[350, 361, 362, 378], jaws_x=(-30, 30), jaws_y=(-20, 20))
    )
    sectors = list(sectors_of(arc))
    assert sum(part.meterset_mu for _, part in sectors) == pytest.approx(60)
    assert max(np.ptp(part.gantry_deg) for _, part in sectors) <= 4 + 1e-6
    parts = [between_mu(arc, mu, mu + 5) for mu in range(0, 60, 5)]
    still = [replace(p, gantry_deg=np.full_like(p.gantry_deg, p.mean_over_mu(p.gantry_deg))) for p in parts]
    expected = sum(map(gy_of, still))
    assert np.abs(gy_of(arc) - expected).max() < 0.02 * expected.max()


@pytest.mark.parametrize("gantry", [30.0, [0.0, 16.0]])
def test_a_measured_difference_reaches_the_dose_at_its_size(gantry):
    planned, wider = (
        placed(make_beam((-mm, mm), gantry=gantry, jaws_x=(-30, 30), jaws_y=(-20, 20))) for mm in (10, 12)
    )
    extra = unexplained_fluence(
        predict_dose(wider, MODEL, Grid.covering(reach_of(wider), 0.5)), planned, MODEL
    )
    before, expected = gy_of(planned), gy_of(wider)
    assert (gy_of(planned, extra=extra) - before).sum() == pytest.approx((expected - before).sum(), rel=0.03)


def test_gathering_equals_a_sum_over_cells_and_keeps_an_even_fluence_in_any_density():
    random = np.random.default_rng(1)
    source, density = (random.uniform(0.2, 1.5, (1, 30, 2)).astype(np.float32) for _ in range(2))
    widths, scales, out = np.full(30, 0.2, np.float32), np.ones(2, np.float32), np.empty_like(source)
    transport._gather(source, density, scales, widths, True, out)
    edges = np.r_[0, np.cumsum(density[0, :, 0] * widths)]
    apart = edges - (edges[:-1, None] + edges[1:, None]) / 2
    assert out[0, :, 0] == pytest.approx(
        np.diff(np.sign(apart) * -np.expm1(-abs(apart)) / 2) @ source[0, :, 0], abs=0.003
    )
    transport._gather(np.ones_like(source), density, scales, 10 * widths, True, out)
    assert out[0, 10:20] == pytest.approx(1, abs=0.001)


def density_at(density, *points_mm):
    return values_at(density.values, density.voxels, np.array(points_mm, float))


def test_overrides_bolus_and_couch_take_their_places():
    drawn = structure_set(
        prism("Skin", "ORGAN", [box((-40, 40), (-21, 20))]),
        prism("Lung", "ORGAN", [circle(15)], density=0.5),
        prism("Tumour", "GTV", [circle(6)], density=1.1),
        prism("Bolus", "BOLUS", [box((-20, 20), (-31, -21))]),
        prism("Couch", "SUPPORT", [box((-60, 60), (30, 45))], density=0.3),
    )
    body = body_of(drawn, None, BodyOptions(densities={"lung": 0.25}))
    places_mm = (30, 0, 0), (10, 0, 0), (0, 0, 0), (50, 37.5, 0), (0, -25, 0)
    assert density_at(body.density, *places_mm) == pytest.approx([1, 0.25, 1.1, 0.3, 0], abs=0.01)
    # No seam where the bolus meets the skin.
    assert density_at(body.with_bolus(frozenset({4})), (0, -25, 0), (0, -20, 0)) == pytest.approx(1, abs=0.01)
    line = Voxels(np.array([0.0, 1]), np.array([-22.0, -20, -17, -15]), np.array([0.0, 1]))
    assert body.holds(line)[0, :, 0].tolist() == [False, True, True, True]
    assert body.holds(line, 5)[0, :, 0].tolist() == [False, False, False, True]
    for refused in (
        lambda: body.with_bolus(frozenset({9})),
        lambda: body_of(drawn, None, BodyOptions(densities={"Lungs": 1})),
    ):
        with pytest.raises(InputError):
            refused()


def test_the_body_is_typed_or_named_or_chosen_and_never_guessed():
    other = prism("Outer", "ORGAN", [circle(30)])
    assert (
        body_of(structure_set(replace(other, name="BODY"), replace(BODY, name="A")), None, AS_IS).name == "A"
    )
    assert body_of(structure_set(other, BODY), None, BodyOptions(body="outer")).name == "Outer"
    for structures in ([other], [BODY, replace(other, kind="EXTERNAL")], [prism("Body", "", [circle(4000)])]):
        with pytest.raises(InputError):
            body_of(structure_set(*structures), None, AS_IS)


def test_a_ct_of_water_gives_the_dose_of_its_contour_and_must_be_as_long():
    beam = placed(make_beam((-20, 20), gantry=40, jaws_y=(-20, 20)))
    for body in (body_of(structure_set(BODY), cylinder_ct(), AS_IS), body_in_ct(cylinder_ct(), AS_IS)):
        assert gy_of(beam, body.density) == pytest.approx(gy_of(beam), abs=0.005)
    with pytest.raises(InputError, match="the CT runs from"):
        body_of(structure_set(BODY), cylinder_ct(SLICES_MM[1:]), AS_IS)
