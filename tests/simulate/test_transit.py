from dataclasses import replace

import numpy as np
import pytest
from builders import l_shaped_beam
from geant4_transit import SquareThroughBody, at_phosphor

from epidverify.core.beams import between_mu
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.planes import Fluence
from epidverify.core.quality import BeamQuality
from epidverify.core.volumes import CtVolume, Voxels, values_at
from epidverify.patient.geometry import BeamView
from epidverify.simulate.bodies import VoxelBody, water_slabs
from epidverify.simulate.body_family import BODY_SITES, varied_body
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.detector import on_axis
from epidverify.simulate.faults import Fault
from epidverify.simulate.photons import BodyPose, SourceRays, paths_mm
from epidverify.simulate.thorax import thorax_body
from epidverify.simulate.transit import deliver_transit, scatter_sample, transit_truth

LINAC = virtual_linac("truebeam", sid_mm=1500)
SQUARE = SquareThroughBody("water-200", 0, "6x", 1500, 200).beam()
THORAX = thorax_body()


def water_mm(body, gantry_deg=0.0, x_mm=0.0, y_mm=0.0, until_mm=2000.0):
    ray = SourceRays(np.zeros(1, np.intp), np.array([x_mm]), np.array([y_mm]))
    return float(paths_mm(body, BodyPose().frames(np.array([gantry_deg])), ray, until_mm)[0, 0])


@pytest.mark.parametrize(
    ("body", "gantry_deg", "field_mm"),
    [("water-300", 0, 200), ("water-100", 0, 200), ("thorax+couch", 45, 150)],
)
def test_primary_and_scatter_agree_with_geant4(body, gantry_deg, field_mm):
    cells = list(at_phosphor(SquareThroughBody(body, gantry_deg, "6x", 1500, field_mm)))
    assert len(cells) >= 4
    for cell, primary, scatter in cells:
        assert primary == pytest.approx(cell.primary, rel=0.005)
        assert scatter == pytest.approx(cell.scatter, rel=0.05)
        assert primary + scatter == pytest.approx(cell.primary + cell.scatter, rel=0.008)


@pytest.mark.parametrize("position", ["HFS", "HFP", "FFS", "FFP", "HFDR", "HFDL", "FFDR", "FFDL"])
def test_the_simulator_and_the_engine_place_a_patient_alike(position):
    beam = replace(SQUARE, isocentre_mm=(10.0, -20.0, 30.0), couch_deg=25.0, patient_position=position)
    view, (frame,) = BeamView.of(beam, 130.0), BodyPose.of(beam).frames(np.array([130.0]))
    np.testing.assert_allclose(frame, [*view.axes, view.source_mm], atol=1e-9)


@pytest.mark.parametrize("site", BODY_SITES)
def test_rays_find_what_small_steps_find(site):
    body, random = varied_body(site, 3).on_couch(), np.random.default_rng(1)
    voxels, electrons = body.matter
    assert values_at(electrons, voxels, np.zeros((1, 3)))[0] > 0.1
    for gantry_deg, x_mm, y_mm in random.uniform((0, -60, -60), (360, 60, 60), (4, 3)):
        across, along, forward, source_mm = BodyPose().frames(np.array([gantry_deg]))[0]
        toward = x_mm * across + y_mm * along + 1000 * forward
        points_mm = source_mm + np.arange(500, 1500, 0.25)[:, None] * toward / np.linalg.norm(toward)
        slowly_mm = 0.25 * np.nansum(values_at(electrons, voxels, points_mm))
        assert water_mm(body, gantry_deg, x_mm, y_mm) == pytest.approx(slowly_mm, abs=0.6)


def test_each_change_alters_the_water_on_its_own_rays():
    front_to_back_mm, side_to_side_mm = water_mm(THORAX), water_mm(THORAX, 90)
    assert (front_to_back_mm, side_to_side_mm) == pytest.approx((220.4, 205.7), abs=0.3)
    assert water_mm(THORAX.on_couch()) - front_to_back_mm == pytest.approx(7.7, abs=0.1)
    assert water_mm(THORAX.on_couch().absent()) == pytest.approx(7.7, abs=0.1)
    assert water_mm(THORAX.absent()) == 0
    np.testing.assert_array_equal(THORAX.with_tissue(0).matter[1], THORAX.matter[1])
    for mm in (-9.3, 0.7, 15.0):
        assert water_mm(THORAX.with_tissue(mm)) - front_to_back_mm == pytest.approx(2 * mm, abs=0.2)
    # At gantry 90 the source is on the patient's left.
    thinner = THORAX.with_tissue(-10, "left")
    assert water_mm(thinner, 90) - side_to_side_mm == pytest.approx(-10, abs=0.2)
    assert water_mm(thinner, 90, until_mm=1000) - side_to_side_mm / 2 == pytest.approx(-10, abs=0.2)
    covered = THORAX.with_bolus(8, width_mm=60)
    assert water_mm(covered, until_mm=1000) == pytest.approx(113, abs=0.2)
    assert water_mm(covered, y_mm=50) == pytest.approx(water_mm(THORAX, y_mm=50), abs=0.01)
    assert water_mm(covered.without_bolus()) == pytest.approx(front_to_back_mm, abs=0.01)
    gassy = THORAX.with_gas(40, (0, 0, 50))
    assert water_mm(gassy, y_mm=50) - water_mm(THORAX, y_mm=50) == pytest.approx(-40, abs=0.5)
    assert water_mm(gassy.shifted(z_mm=-50)) - front_to_back_mm == pytest.approx(-40, abs=0.5)
    assert water_mm(THORAX.shifted(x_mm=97)) == pytest.approx(170 - 120 * 0.74, abs=0.5)


def test_a_ct_with_fine_pixels_and_uneven_slices_keeps_its_water():
    voxels = Voxels(
        np.arange(-30.0, 30.5), np.arange(-40.0, 40.5, 0.8), np.array([-20.0, -15, -10, -8, -6, 0, 9])
    )
    hu = np.where(np.abs(voxels.y_mm[:, None] - 0.4) < 20, 0, -1000) * np.ones(voxels.shape)
    body = VoxelBody.from_ct(CtVolume(voxels, hu.astype(np.int16)))
    assert water_mm(body) == pytest.approx(40, abs=0.1)
    assert water_mm(VoxelBody.from_ct(body.ct())) == pytest.approx(40, abs=0.1)


def test_with_nothing_in_the_beam_the_image_is_that_of_the_bare_panel():
    beam = l_shaped_beam()
    bare, through = LINAC.deliver(beam), deliver_transit(LINAC, beam, THORAX.absent())
    assert through.isocentre_gy == 0
    sums = [each.image.signal.values.sum() / (100 + each.output_percent) for each in (bare, through)]
    assert sums[1] == pytest.approx(sums[0], rel=0.01)
    assert np.corrcoef(bare.image.signal.values.ravel(), through.image.signal.values.ravel())[0, 1] > 0.999


def test_an_image_is_its_truth_with_noise_and_repeats_with_its_seed():
    body, faults = water_slabs(200), [Fault.parse("output=7")]
    truth, first = transit_truth(LINAC, SQUARE, body, faults), deliver_transit(LINAC, SQUARE, body, faults, 4)
    middle = (slice(400, 800),) * 2
    expected = (truth.primary.values + truth.scatter.values)[middle].mean() * (1 + first.output_percent / 100)
    assert first.image.signal.values[middle].mean() == pytest.approx(expected, rel=0.003)
    assert truth.isocentre_gy == pytest.approx(1.07 * on_axis(LINAC.dose(SQUARE, 100).gy), rel=0.005)
    again, moved = (deliver_transit(LINAC, SQUARE, each, faults, 4) for each in (body, body.shifted(y_mm=5)))
    np.testing.assert_array_equal(again.image.signal.values, first.image.signal.values)
    assert again.image.acquisition.uid == first.image.acquisition.uid != moved.image.acquisition.uid
    assert moved.isocentre_gy / first.isocentre_gy == pytest.approx(1.013, abs=0.003)


def test_an_arc_is_the_sum_of_its_sectors():
    still = LINAC.open_field(60)
    arc = replace(still, gantry_deg=np.array([40.0, 50.0]), jaws_x_mm=np.array([[-50.0, 0], [0, 50]]))
    whole = transit_truth(LINAC, arc, THORAX)
    halves = [replace(between_mu(arc, mu, mu + 50), gantry_deg=np.full(2, 42.5 + mu / 10)) for mu in (0, 50)]
    parts = [transit_truth(LINAC, half, THORAX) for half in halves]
    for name, share in (("primary", 0.02), ("scatter", 0.03)):
        added = sum(getattr(part, name).values for part in parts)[500:690]
        np.testing.assert_allclose(getattr(whole, name).values[500:690], added, atol=share * added.max())
    assert whole.isocentre_gy == pytest.approx(sum(part.isocentre_gy for part in parts), rel=0.005)


def test_a_sample_scatters_toward_where_its_fluence_is():
    grid, quality = Grid.centred(120, 10), BeamQuality(6.0, False)
    fluence = Fluence(grid, np.outer(grid.y_mm < -55, np.abs(grid.x_mm - 30) < 15) * 2.0)
    sample = scatter_sample(LINAC, fluence, water_slabs(100), 0, quality, grid, histories=500)
    row, column = np.unravel_index(sample.scatter.argmax(), grid.shape)
    assert (grid.x_mm[column], grid.y_mm[row]) == pytest.approx((30, -90), abs=11)
    assert sample.thickness_mm[12, 12] == pytest.approx(100, abs=0.1)
    assert sample.open[row, column] == pytest.approx(2, rel=0.15)
    assert 0.5 < sample.primary[row, column] / sample.open[row, column] < 0.6
    closed = scatter_sample(LINAC, Fluence(grid, 0 * fluence.mu), water_slabs(100), 0, quality, grid)
    assert not closed.scatter.any()


def test_a_panel_with_no_room_for_a_patient_is_refused():
    with pytest.raises(InputError, match="1300 mm"):
        deliver_transit(virtual_linac("truebeam"), SQUARE, THORAX)
