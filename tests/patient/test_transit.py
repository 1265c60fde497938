"""The prediction of a transit image: its rays, its scatter, its maps and its file."""

import zipfile
from dataclasses import replace

import geant4_transit
import numpy as np
import pytest
from builders import SIX_MV, l_shaped_beam, make_beam
from clinic import SMALL_PANEL, Clinic
from patients import BODY, box, circle, cylinder_ct, placed, prism, structure_set
from scipy import optimize

from epidverify.core.beams import between_mu
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.structures import BodyOptions
from epidverify.core.volumes import CtVolume, Voxels, values_at
from epidverify.machine.transit import SlabFit, Spectrum
from epidverify.patient.body import body_in_ct, body_of
from epidverify.patient.geometry import BeamView
from epidverify.patient.portal_dose import ChosenModel, portal_dose, transit_model_for
from epidverify.patient.prediction import Origin, TransitPrediction
from epidverify.patient.rays import PlacedBody, Slabs
from epidverify.patient.scatter import SCATTER_CELLS, physical_scatter
from epidverify.patient.scatter_network import shipped_network
from epidverify.patient.sector import Sector, SectorFluence, field_grid_of
from epidverify.patient.transit import (
    TransitSetup,
    change_per_mm,
    predict_behind,
    predict_behind_water,
    predict_transit,
)
from epidverify.predict.signal import predict_signal

GRID, AXIS = Grid.centred(70, 2), Grid(0, 0, 1, 1, 1, 1)
FIELD = placed(make_beam(jaws_x=(-60, 60), jaws_y=(-20, 20)))
# Neither a flip nor a turn maps this body onto itself.
LUMP = prism("Bone", "ORGAN", [circle(14, (20, -15))], [0.0, 8, 16], density=1.8)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("machine"), pixels=SMALL_PANEL, offset_mm=(1.3, -2.0))


@pytest.fixture(scope="module")
def body():
    return body_of(structure_set(BODY, LUMP), None, BodyOptions())


def with_fit(machine, couch_mm=0.0, distance_mm=1500, network_sha256=None):
    stored = machine.qualities["6x"]
    changes = {"couch_mm": couch_mm, "network_sha256": network_sha256 or shipped_network().sha256}
    fit = SlabFit(
        commissioned_at=stored.commissioned_at,
        software_version="0",
        quality_sha256=stored.sha256,
        distance_mm=distance_mm,
        images=17,
        thickest_mm=280,
        largest_residual_percent=0,
        model=transit_model_for(machine, SIX_MV, 1500).model.model_copy(update=changes),
    )
    return machine.model_copy(update={"qualities": {"6x": stored.model_copy(update={"slab_fits": (fit,)})}})


def codes(prediction):
    return {doubt.code for doubt in prediction.facts.doubts}


@pytest.mark.parametrize(
    ("gantry", "couch", "position"), [(0, 0, "HFS"), (235, 40, "FFP"), (100, 300, "HFDR")]
)
def test_rays_agree_with_small_steps_along_each(body, gantry, couch, position):
    beam = replace(FIELD, isocentre_mm=(6.0, -9.0, 4.0), couch_deg=couch, patient_position=position)
    grid, view = Grid(-31, -17, 13, 9, 6, 5), BeamView.of(beam, gantry)
    rays = PlacedBody(beam, body, body.density).rays(gantry, grid)
    past_mm = np.arange(-120, 120, 0.25) + 0.125
    for (iy, ix), thickness_mm in np.ndenumerate(rays.thickness_mm):
        along = np.array([grid.x_mm[ix] / 1000, grid.y_mm[iy] / 1000, 1]) @ view.axes
        points_mm = view.source_mm + (1000 + past_mm[:, None]) * along
        steps_mm = np.nan_to_num(values_at(body.density.attenuating, body.density.voxels, points_mm)) / 4
        assert thickness_mm == pytest.approx(steps_mm.sum() * np.linalg.norm(along), abs=0.6)
        assert rays.upstream_mm[iy, ix] == pytest.approx(steps_mm[past_mm < 0].sum(), abs=0.6)
        assert rays.centre_mm[iy, ix] == pytest.approx(np.average(past_mm, weights=steps_mm), abs=0.6)


def test_without_a_patient_it_predicts_the_bare_panels_portal_dose(clinic):
    beam = l_shaped_beam(collimator=70)
    header = clinic.acquisition(None, beam, sid_mm=1500)
    signal = predict_signal(
        beam, clinic.beam_model, clinic.panel_model, header, Grid.centred(110, 0.7), (1.3, -2)
    )
    measured = portal_dose(PortalImage(header, signal), clinic.machine, SIX_MV, beam)
    expected = predict_behind_water(beam, clinic.machine, SIX_MV, 1500, 0).expected(measured.grid).gy
    assert np.abs(measured.gy - expected).max() < 0.03 * expected.max()
    assert measured.gy.sum() == pytest.approx(expected.sum(), rel=0.003)


def test_an_arc_is_the_sum_of_its_parts_each_at_its_own_angle(clinic, body):
    banks = np.array([[-45.0], [15.0]]), np.array([[-25.0], [35.0]])
    arc = placed(make_beam(banks, jaws_y=(-15, 15), gantry=[60, 84]), isocentre_mm=(10.0, 20.0, 8.0))
    whole = predict_transit(arc, clinic.machine, SIX_MV, 1500, body).primary(GRID).gy
    parts = [between_mu(arc, mu, mu + 25) for mu in range(0, 100, 25)]
    stills = [replace(part, gantry_deg=np.full(2, part.gantry_deg.mean())) for part in parts]
    summed = sum(
        predict_transit(each, clinic.machine, SIX_MV, 1500, body).primary(GRID).gy for each in stills
    )
    at_one_angle = predict_transit(
        replace(arc, gantry_deg=np.full(2, 72.0)), clinic.machine, SIX_MV, 1500, body
    )
    assert (
        np.abs(whole - summed).max()
        < 0.012 * whole.max()
        < np.abs(whole - at_one_angle.primary(GRID).gy).max()
    )


# Along z, all the change is at the lump's flat ends, which the rays graze: the worst case for a moved shadow.
@pytest.mark.parametrize(("shift_mm", "most"), [((7, 0, 0), 0.2), ((0, -12, 0), 0.2), ((0, 0, 5), 0.4)])
def test_the_stored_shifts_give_the_prediction_of_a_moved_patient(clinic, body, shift_mm, most):
    beam = replace(FIELD, gantry_deg=np.full(2, 50.0), couch_deg=15.0)
    planned = predict_transit(beam, clinic.machine, SIX_MV, 1500, body)
    moved = replace(beam, isocentre_mm=tuple(-float(mm) for mm in shift_mm))
    before, after = (
        planned.primary(GRID).gy,
        predict_transit(moved, clinic.machine, SIX_MV, 1500, body).primary(GRID).gy,
    )
    missed = before * planned.shift_factor(GRID, shift_mm) - after
    assert np.linalg.norm(missed) < most * np.linalg.norm(before - after)


def test_the_change_for_each_mm_is_that_of_more_water(clinic):
    square = make_beam()
    thin, thick = (predict_behind_water(square, clinic.machine, SIX_MV, 1500, mm) for mm in (200, 210))
    true = np.log(thick.expected(AXIS).gy / thin.expected(AXIS).gy).item() / 10
    assert (thin.gy_per_mm(AXIS) / thin.expected(AXIS).gy).item() == pytest.approx(true, rel=0.05)
    assert change_per_mm(clinic.machine, SIX_MV, 1500) == pytest.approx(true, rel=0.02)
    assert thin.thickness_on(AXIS).item() == pytest.approx(200)
    # Half of the 10 mm lie before the isocentre.
    isocentre = thin.facts.isocentre
    assert (isocentre.depth_mm, isocentre.upstream_share) == pytest.approx((100, 0.5))
    assert thick.facts.isocentre.gy / isocentre.gy - 1 == pytest.approx(5 * isocentre.per_mm, rel=0.05)
    assert 0.7 < isocentre.gy < 0.9


def test_a_blocked_isocentre_takes_its_slope_from_the_field(clinic):
    found = predict_behind_water(make_beam(jaws_x=(30, 80)), clinic.machine, SIX_MV, 1500).facts.isocentre
    assert not found.is_in_field
    assert found.gy < 0.05
    assert -0.0045 < found.per_mm < -0.003


def test_the_couch_comes_from_structures_or_from_commissioning_and_never_from_both(clinic, body):
    couch = prism("Couch", "SUPPORT", [box((-80, 80), (55, 75))], density=0.2)
    drawn = body_of(structure_set(BODY, LUMP, couch), None, BodyOptions())
    measured = with_fit(clinic.machine, couch_mm=9)
    found = {
        (prediction := predict_transit(FIELD, machine, SIX_MV, 1500, each)).facts.couch: prediction
        for machine, each in ((clinic.machine, body), (measured, body), (measured, drawn))
    }
    more_mm = {
        name: (each.thickness_on(AXIS) - found["none"].thickness_on(AXIS)).item()
        for name, each in found.items()
    }
    assert more_mm == pytest.approx({"none": 0, "commissioned": 9, "structures": 4}, abs=0.2)
    assert "no_couch" in codes(found["none"]) - codes(found["commissioned"])


@pytest.mark.parametrize(
    ("position", "gantry", "enters_first"), [("HFS", 0, False), ("HFP", 0, False), ("FFDL", 180, True)]
)
def test_the_measured_couch_lies_under_the_patient_in_any_position(body, position, gantry, enters_first):
    beam = replace(FIELD, patient_position=position)
    without, with_couch = (PlacedBody(beam, body, body.density, mm).rays(gantry, AXIS) for mm in (0, 8))
    assert (with_couch.thickness_mm - without.thickness_mm).item() == pytest.approx(8, abs=0.01)
    assert (with_couch.upstream_mm - without.upstream_mm).item() == pytest.approx(8 * enters_first, abs=0.01)


def test_only_a_slab_fit_that_holds_at_this_distance_may_pass(clinic, body):
    fitted = with_fit(clinic.machine)
    again = fitted.qualities["6x"].model_copy(update={"software_version": "1"})
    cases = {
        "commissioned": (fitted, 1515),
        "no_slab_fit": (clinic.machine, 1500),
        "other_distance": (fitted, 1600),
        "slab_fit_outdated": (fitted.model_copy(update={"qualities": {"6x": again}}), 1500),
    }
    for standing, (machine, sid_mm) in cases.items():
        found = predict_transit(FIELD, machine, SIX_MV, sid_mm, body)
        assert (found.facts.standing, found.facts.can_pass) == (standing, standing == "commissioned")
        assert codes(found) - {"no_couch"} == {standing, "no_ct"} - {"commissioned"}


def test_rays_beyond_the_ct_are_in_doubt(clinic):
    machine, drawn = with_fit(clinic.machine), structure_set(BODY)
    whole, long = cylinder_ct(), placed(make_beam(jaws_y=(-20, 70)))
    narrow = CtVolume(Voxels(whole.voxels.x_mm[12:], *whole.voxels.axes_mm[1:]), whole.hu[:, :, 12:])
    longer = cylinder_ct(np.arange(-64.0, 65, 8))
    phantom = CtVolume(
        longer.voxels, np.where(np.abs(longer.voxels.z_mm)[:, None, None] > 41, -1000, longer.hu)
    )

    def predicted(beam, ct):
        return predict_transit(beam, machine, SIX_MV, 1500, body_of(drawn, ct, BodyOptions()))

    assert codes(predicted(FIELD, whole)) == codes(predicted(long, phantom)) == set()
    assert codes(predicted(long, longer)) == codes(cut := predicted(long, whole)) == {"beyond_length"}
    assert cut.unsure_on(Grid(0, 20, 1, 40, 1, 2)).ravel().tolist() == pytest.approx([0, 1])
    assert codes(side := predicted(FIELD, narrow)) == {"beyond_field_of_view"}
    assert side.unsure_on(Grid(-42, 0, 84, 1, 2, 1)).ravel().tolist() == pytest.approx([1, 0])


def test_a_round_field_of_view_is_found_and_a_tight_crop_is_none():
    voxels = Voxels(np.arange(-59.0, 60, 2), np.arange(-59.0, 60, 2), np.arange(-8.0, 9, 8))
    x_mm, y_mm = voxels.x_mm, voxels.y_mm[:, None]

    def found(tissue):
        hu = np.broadcast_to(np.where(tissue, 0, -1000).astype(np.int16), voxels.shape)
        return body_in_ct(CtVolume(voxels, hu), BodyOptions())

    cut = found((np.hypot(x_mm - 25, y_mm - 25) < 35) & (np.hypot(x_mm, y_mm) < 60))
    assert cut.density.voxels.points_mm(cut.unseen)[:, :2].min() > 0
    assert found((np.abs(x_mm) < 58) & (np.abs(y_mm) < 58)).unseen is None
    assert cut.couch == "ct"


def test_a_panel_in_the_patient_is_refused(clinic, body):
    with pytest.raises(InputError, match="would touch the patient"):
        predict_transit(FIELD, clinic.machine, SIX_MV, 1000, body)


def test_the_network_gives_way_and_says_so(clinic, body):
    cases = (
        (clinic.machine, 1500),
        (clinic.machine, 1900),
        (with_fit(clinic.machine, network_sha256="0"), 1500),
    )
    found = [predict_transit(FIELD, machine, SIX_MV, sid_mm, body) for machine, sid_mm in cases]
    assert [each.facts.network_share for each in found] == [1, 0, 0]
    assert ["physical_scatter" in codes(each) for each in found] == [False, True, True]
    assert 0.002 < abs((found[0].scatter(AXIS).gy / found[2].scatter(AXIS).gy).item() - 1) < 0.25


def test_scatter_is_proportional_to_the_mu_and_follows_the_field(clinic):
    setup, beam = (
        TransitSetup.of(FIELD, clinic.machine, SIX_MV, 1500),
        make_beam(jaws_x=(40, 90), jaws_y=(-70, -20)),
    )
    sector = Sector.of(
        SectorFluence.of(beam, setup.seen, field_grid_of(beam)), Slabs(150, 75), 0, setup.model
    )
    scene = sector.scene(1500, 1000, 0)
    brighter = replace(scene, primary=scene.primary * 50)
    for model in (physical_scatter, lambda each: shipped_network().corrected(each, physical_scatter(each))):
        scatter = model(scene)
        np.testing.assert_allclose(model(brighter), 50 * scatter, rtol=1e-3)
        row, column = np.unravel_index(scatter.argmax(), scatter.shape)
        assert (SCATTER_CELLS.x_mm[column], SCATTER_CELLS.y_mm[row]) == pytest.approx((65, -45), abs=17)


def test_water_agrees_with_geant4_once_the_spectrum_is_known(clinic):
    """Only the spectrum is fitted, to the primary in the smallest field. The scatter is the network's own."""
    on_axis = {
        (float(each.body[6:]), each.field_mm): next(cell for cell in cells if cell.x_mm == 0)
        for each, cells in geant4_transit.reference().items()
        if each.body[6:].isdigit() and (each.quality, each.sid_mm) == ("6x", 1500)
    }
    fitted_mm = np.array([100.0, 200, 300])

    def misses(values):
        kept = Spectrum(median_mev=values[0], width=values[1]).transmission(fitted_mm)
        return kept / [on_axis[mm, 50].primary for mm in fitted_mm] - 1

    median_mev, width = optimize.least_squares(misses, [2, 0.7], bounds=(0.3, (9, 1.5)), diff_step=3e-3).x
    setup = TransitSetup.of(FIELD, clinic.machine, SIX_MV, 1500)
    changes = {"spectrum": Spectrum(median_mev=median_mev, width=width), "head_scatter_factor": 1}
    setup = replace(setup, chosen=ChosenModel(setup.model.model_copy(update=changes), "commissioned"))
    origin = Origin.of(FIELD, clinic.machine, SIX_MV, 1500, {})
    for thickness_mm, side_mm in ((150, 100), (250, 200)):
        sides, cell = (-side_mm / 2, side_mm / 2), on_axis[thickness_mm, side_mm]
        found = predict_behind(
            make_beam(jaws_x=sides, jaws_y=sides), setup, Slabs(thickness_mm, thickness_mm / 2), origin
        )
        bare, whole, scatter = (
            cell.mean_of(f(GRID).gy, GRID) for f in (found.without_patient, found.expected, found.scatter)
        )
        assert whole / bare == pytest.approx(cell.primary + cell.scatter, rel=0.02)
        assert scatter / bare == pytest.approx(cell.scatter, rel=0.08)


def test_the_file_gives_the_prediction_back_and_a_damaged_one_is_refused(clinic, body, tmp_path):
    made, path = (
        predict_transit(FIELD, clinic.machine, SIX_MV, 1500, body, files={"ct": "ab"}),
        tmp_path / "p",
    )
    made.save(path)
    read = TransitPrediction.load(path)
    assert read.facts == made.facts
    np.testing.assert_allclose(read.expected(GRID).gy, made.expected(GRID).gy, atol=1e-4)
    np.testing.assert_allclose(read.gy_per_mm(GRID), made.gy_per_mm(GRID), atol=3e-6)
    np.testing.assert_allclose(*(each.shift_factor(GRID, (3, -8, 15)) for each in (read, made)), rtol=2e-3)
    content = path.read_bytes()
    with zipfile.ZipFile(tmp_path / "other", "w") as other:
        other.writestr("facts.txt", "")
    flipped = content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]
    for damaged in (b"", b"text", content[:-50], flipped, (tmp_path / "other").read_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="not a whole transit prediction"):
            TransitPrediction.load(path)
    replace(made, facts=made.facts.model_copy(update={"format_version": 2})).save(path)
    with pytest.raises(InputError, match="later epidverify"):
        TransitPrediction.load(path)


def test_the_origin_changes_with_all_that_a_prediction_rests_on(clinic):
    usual = {
        "beam": FIELD,
        "machine": clinic.machine,
        "quality": SIX_MV,
        "sid_mm": 1500,
        "files": {"ct": "a"},
    }
    changes = [
        {},
        {"beam": replace(FIELD, isocentre_mm=(0.0, 0.0, 1.0))},
        {"beam": replace(FIELD, cumulative_mu=FIELD.cumulative_mu * 1.01)},
        {"machine": with_fit(clinic.machine)},
        {"machine": with_fit(clinic.machine, couch_mm=5)},
        {"sid_mm": 1510},
        {"files": {"ct": "b"}},
    ]
    assert len({Origin.of(**usual | change).key for change in changes}) == len(changes)
    assert Origin.of(**usual | {"beam": replace(FIELD, name="renamed")}) == Origin.of(**usual)
