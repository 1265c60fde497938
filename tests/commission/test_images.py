"""Commissioning from images that a known model made, so that the right answers are known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from builders import make_beam
from clinic import Clinic, run

from epidverify.commission.images.forward import OWN
from epidverify.commission.images.parameters import GAIN, Acts, Models, Parameter
from epidverify.commission.images.solver import _Unknowns
from epidverify.core.grid import Grid
from epidverify.machine.folder import load_machine
from epidverify.predict.dose import Phantom, reference_gy_per_mu
from epidverify.predict.generic import generic_model

PIXELS = Grid(-74.5, -74.5, 1, 1, 150, 150)


def square(side, **options):
    return make_beam(jaws_x=(-side / 2, side / 2), jaws_y=(-side / 2, side / 2), **options)


def sweep(gap, number):
    banks = ([[-50], [40]], [[-50 + gap], [40 + gap]])
    return make_beam(banks, jaws_x=(-40, 40), jaws_y=(-30, 30), number=number)


@pytest.fixture
def clinic(tmp_path):
    return Clinic(tmp_path / "truth", offset_mm=(-0.8, 1.7), pixels=PIXELS)


@pytest.fixture
def open_field(clinic, tmp_path):
    return clinic.deliver(tmp_path / "in" / "open.dcm", None, square(80))


def model_in(folder):
    return load_machine(folder).machine.qualities["6x"]


def test_one_open_field_is_enough_and_the_report_says_what_was_assumed(clinic, open_field, tmp_path):
    result = run("commission", open_field, "--out", tmp_path / "linac")
    assert result.exit_code == 0 and "Gy are nominal" in result.stdout
    offset = model_in(tmp_path / "linac").calibration.offset
    assert offset.during(None, clinic.acquisition(None, square(80))) == pytest.approx((-0.8, 1.7), abs=0.05)
    page = " ".join((tmp_path / "linac" / "commissioning-6x.html").read_text(encoding="utf-8").split())
    assert "assumed" in page.partition("<td>Leaf gap</td>")[2].partition("</tr>")[0]
    assert "fitted" in page.partition("<td>Signal for each MU</td>")[2].partition("</tr>")[0]
    clinic.folder = tmp_path / "linac"
    clinic.case(tmp_path / "case", [square(60)])
    assert clinic.verify(tmp_path / "case").verdict == "pass"


def test_it_finds_the_leaf_gap_and_leaves_out_a_wrong_image(clinic, open_field, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # the other fits have one thread in a parallel run
    leaves = clinic.beam_model.leaves
    wider = leaves.model_copy(update={"gap_mm": leaves.gap_mm + 0.4})
    clinic.beam_model = clinic.beam_model.model_copy(update={"leaves": wider})
    clinic.case(tmp_path / "in", [sweep(2, 1), sweep(10, 2)])
    clinic.deliver(tmp_path / "in" / "weak.dcm", None, square(50, mu=90), meterset_mu=100.0)
    clinic.deliver(tmp_path / "in" / "small.dcm", None, square(30))
    result = run("commission", tmp_path / "in", "--out", tmp_path / "linac")
    (left_out,) = [line for line in result.stdout.splitlines() if "left out" in line]
    assert "weak.dcm" in left_out
    fitted = model_in(tmp_path / "linac")
    dosimetric_mm = [
        each.gap_mm + 2 * each.tip_fraction * each.tip_length_mm + np.mean(each.extra_gap_by_pair_mm or 0)
        for each in (fitted.calibration.panel.seen(fitted.beam, 100).leaves, wider)
    ]
    assert dosimetric_mm[0] == pytest.approx(dosimetric_mm[1], abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_what_all_images_read_alike_is_the_gain_and_not_their_own_output(clinic, seed):
    calibration = model_in(clinic.folder).calibration
    prior = Models(beam=clinic.beam_model, panel=calibration.panel, offset=calibration.offset)
    images = [SimpleNamespace(beam=square(80), acquisition=clinic.acquisition(None, square(80)))] * 4
    gain = Parameter("Gain", "", GAIN, Acts.RESPONSE, 0.5 * prior.value(GAIN))
    unknowns = _Unknowns(images, [gain], prior)
    point = np.concatenate([[0], np.random.default_rng(seed).normal(-1.5, 0.2, 4 * len(OWN))])

    def signals(point):
        return unknowns.models(point).value(GAIN) * (1 + unknowns.own(point)[:, 0])

    assert unknowns.own(unknowns.anchored(point))[:, 0].mean() == pytest.approx(0, abs=1e-5)
    assert signals(unknowns.anchored(point)) == pytest.approx(signals(point), rel=1e-4)


def test_a_measured_dose_outlives_recommissioning_and_the_old_version_is_kept(open_field, tmp_path):
    machine, geometry = tmp_path / "linac", ("--reference-depth", 100, "--reference-ssd", 900)
    run("commission", open_field, "--out", machine, "--reference-dose", 0.8, *geometry)
    first = (machine / "machine.toml").read_bytes()
    run("commission", open_field, "--out", machine)
    beam = model_in(machine).beam
    assert not beam.dose_is_nominal
    assert reference_gy_per_mu(beam, Phantom(100, 900)) == pytest.approx(0.008, rel=2e-3)
    assert [path.read_bytes() for path in machine.glob("history/*/machine.toml")] == [first]


def test_a_reference_dose_in_the_wrong_unit_leaves_no_machine(open_field, tmp_path):
    result = run("commission", open_field, "--out", tmp_path / "linac", "--reference-dose", 93)
    assert result.exit_code == 3 and "check its unit" in result.stderr
    assert not (tmp_path / "linac").exists()


def test_images_that_contradict_each_other_are_refused(clinic, open_field, tmp_path):
    clinic.deliver(tmp_path / "in" / "half.dcm", None, square(80, mu=50), meterset_mu=100.0)
    result = run("commission", tmp_path / "in", "--out", tmp_path / "linac")
    assert result.exit_code == 3 and "too few images agree" in result.stderr
    assert not (tmp_path / "linac").exists()


def test_another_panel_is_not_added_to_a_machine(clinic, tmp_path):
    other = Clinic(tmp_path / "other").deliver(tmp_path / "wide.dcm", None, square(80))
    before = (clinic.folder / "machine.toml").read_bytes()
    result = run("commission", other, "--out", clinic.folder)
    assert result.exit_code == 3 and "wide.dcm" in result.stderr and "panel" in result.stderr
    assert (clinic.folder / "machine.toml").read_bytes() == before


def test_an_image_whose_header_contradicts_its_plan_is_not_the_baseline(clinic, tmp_path):
    plan = clinic.plan(tmp_path / "in", [square(80)])
    clinic.deliver(tmp_path / "in" / "short.dcm", plan, square(80, mu=90))
    result = run("commission", tmp_path / "in", "--out", tmp_path / "linac")
    assert result.exit_code == 3 and "90.0 MU" in result.stderr


def test_a_twin_linac_does_not_overwrite_the_machine(clinic, tmp_path):
    twin = clinic.deliver(tmp_path / "twin.dcm", None, square(80), machine_name="Twin")
    result = run("commission", twin, "--out", clinic.folder)
    assert result.exit_code == 3 and "--same-linac" in result.stderr


@pytest.mark.parametrize(("maker", "transmission"), [("Elekta", 0.11), ("Varian", 0.002)])
def test_a_head_of_40_pairs_keeps_its_makers_x_jaws(tmp_path, maker, transmission):
    beam = square(60, banks=(-60, 60), boundaries=np.arange(-200.0, 201, 10))
    beam = replace(beam, layers=(replace(beam.layers[0], maker=maker),))
    truth = Clinic(tmp_path / "truth", beam_model=generic_model(beam.quality, beam.layers), pixels=PIXELS)
    truth.case(tmp_path / "in", [beam])
    run("commission", tmp_path / "in", "--out", tmp_path / "linac")
    assert model_in(tmp_path / "linac").beam.jaws_x.transmission == pytest.approx(transmission, rel=0.2)
