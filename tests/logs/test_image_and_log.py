"""Logs in `verify`, `inspect` and batches. The images come from the product's own forward model."""

from dataclasses import replace
from datetime import timedelta
from functools import reduce

import numpy as np
import pytest
from clinic import Clinic, answers, check_of, objections
from log_samples import DYNALOG, NOON, log_of, saved_log, sliding

from epidverify.api.batch import verify_batch
from epidverify.api.inspect import inspect
from epidverify.core.beams import between_mu
from epidverify.core.grid import Grid
from epidverify.formats.discovery import discover
from epidverify.formats.logs import write
from epidverify.match import match_images
from epidverify.match.logs import with_logs
from epidverify.predict.generic import generic_model
from epidverify.simulate.faults import Fault, with_fault

ARC = replace(sliding(arc_deg=40, travel_mm=20), collimator_deg=np.zeros(9))
SILENT = dict.fromkeys(["meterset_mu", "gantry_deg", "collimator_deg", "jaws_x_mm", "jaws_y_mm"])
SOON, DAY = NOON + timedelta(seconds=30), timedelta(days=1)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    model = generic_model(ARC.quality, ARC.layers)
    return Clinic(
        tmp_path_factory.mktemp("linac"), beam_model=model, pixels=Grid(-69.5, -59.5, 1, 1, 140, 120)
    )


def imaged(clinic, folder, *faults, **header):
    plan = clinic.plan(folder, [ARC])
    given = reduce(with_fault, map(Fault.parse, faults), ARC)
    clinic.deliver(folder / "image.dcm", plan, given, **{"taken_at": SOON} | header)
    return plan


def beam_match(folder):
    found = discover([folder])
    return with_logs(match_images(found.plans, found.images), found.logs, found.problems, 2).plans[0].beams[0]


def test_a_log_settles_what_the_header_does_not_state(clinic, tmp_path):
    imaged(clinic, tmp_path, **SILENT)
    saved_log(tmp_path, ARC)
    (beam,) = (result := clinic.verify(tmp_path, tmp_path / "out")).beams
    assert (result.verdict, beam.origins, beam.logged_pass_rate_percent) == ("pass", (), 100)
    assert {check_of(beam, name).code for name in ("mu", "jaws", "collimator", "gantry")} == {"in_log"}
    assert beam.logs[0].images == (str(tmp_path / "image.dcm"),) and beam.header_checked == ()
    assert next((tmp_path / "out").glob("*.html")).read_text("utf-8").count("data:image/png") == 2


@pytest.mark.parametrize(
    "log",
    [
        {"started_at": NOON - DAY},
        {"started_at": NOON + timedelta(minutes=20)},
        {"named_for": "P2"},
        {"version": "4.0", "patient_id": "P2"},
        {"simulated": False},
    ],
)
def test_a_log_of_another_time_or_patient_is_not_the_images(log, clinic, tmp_path):
    imaged(clinic, tmp_path)
    saved_log(tmp_path, ARC, **log)
    assert beam_match(tmp_path).latest.logs == ()


def test_another_days_log_settles_nothing_and_its_fault_counts(clinic, tmp_path):
    imaged(clinic, tmp_path, **SILENT)
    saved_log(tmp_path, ARC, "incomplete=30", started_at=NOON - DAY)
    (beam,) = clinic.verify(tmp_path).beams
    assert (beam.verdict, check_of(beam, "mu").outcome) == ("pass", "not_checked")
    assert {("other_logs", "stopped"), ("log", "no_log_of_image")} <= answers(beam).keys()
    saved_log(tmp_path, ARC, "incomplete=20", started_at=NOON + DAY)
    assert objections(clinic.verify(tmp_path)) == {"did_not_pass"}


def test_the_last_digits_of_the_mu_tie_a_renamed_log_to_its_image(clinic, tmp_path):
    imaged(clinic, tmp_path, meterset_mu=40.012)
    for name, mu in (("own", 40.012), ("other", 40.0124)):
        log = log_of(ARC)
        (tmp_path / name).write_bytes(write.trajectory_log([replace(log, meter=log.meter * mu / 40)]))
    match = beam_match(tmp_path)
    assert [logged.facts.name for logged in (*match.latest.logs, *match.other_logs)] == [
        str(tmp_path / name) for name in ("own", "other")
    ]


def test_round_mu_tie_no_log_to_an_image(clinic, tmp_path):
    imaged(clinic, tmp_path)
    saved_log(tmp_path, ARC)[0].rename(tmp_path / "log")
    assert beam_match(tmp_path).latest.logs == ()


@pytest.mark.parametrize(("offset_min", "logs", "linked"), [(-4, 2, [1, 1]), (0, 1, [1, 0]), (-4, 1, [0, 0])])
def test_repeats_are_paired_in_order_or_on_one_clock(offset_min, logs, linked, clinic, tmp_path):
    plan = imaged(clinic, tmp_path)
    clinic.deliver(tmp_path / "repeat.dcm", plan, ARC, taken_at=SOON + timedelta(minutes=3))
    for index in range(logs):
        saved_log(tmp_path, ARC, seed=index, started_at=NOON + timedelta(minutes=offset_min + 3 * index))
    match = beam_match(tmp_path)
    assert [len(delivery.logs) for delivery in (*match.earlier, match.latest)] == linked
    times = [
        logged.facts.started_at for delivery in (*match.earlier, match.latest) for logged in delivery.logs
    ]
    assert times == sorted(times)


def test_a_log_never_passes_a_beam_without_an_image(clinic, tmp_path):
    clinic.plan(tmp_path, [ARC])
    saved_log(tmp_path, ARC)
    (beam,) = (result := clinic.verify(tmp_path)).beams
    assert (result.verdict, beam.verdict, beam.logs[0].verdict) == ("not_evaluated", "not_evaluated", "pass")


@pytest.mark.parametrize(
    ("fault", "code", "origin"),
    [
        ("leaf_lag=1,pair=4,side=X1", "shown_by_log", "motion"),
        ("leaf=-2,pair=4,side=X1,origin=plan", "shown_by_log", "plan"),
        ("leaf=-2,pair=4,side=X1", "not_in_log", "calibration"),
        ("gantry_lag=3", "image_passed", "motion"),
    ],
)
def test_a_fault_is_put_down_to_its_origin(fault, code, origin, clinic, tmp_path):
    imaged(clinic, tmp_path, fault)
    saved_log(tmp_path, ARC, fault)
    (beam,) = clinic.verify(tmp_path).beams
    assert (beam.verdict != "pass", check_of(beam, "log_and_image").code, beam.origins) == (
        True,
        code,
        (origin,),
    )


def test_a_dynalog_cannot_tell_other_mu_from_a_wrong_output(clinic, tmp_path):
    imaged(clinic, tmp_path, "meterset=4", **SILENT)
    saved_log(tmp_path, ARC, "meterset=4", recorder=DYNALOG)
    (beam,) = clinic.verify(tmp_path).beams
    assert (check_of(beam, "log_and_image").code, beam.origins) == ("not_in_log", ())


def test_another_energy_in_the_log_is_not_put_down_to_a_calibration(clinic, tmp_path):
    imaged(clinic, tmp_path, "meterset=4.5", **SILENT)
    saved_log(tmp_path, ARC, "energy=10", version="4.0")
    (beam,) = clinic.verify(tmp_path).beams
    assert (check_of(beam, "log_and_image").code, beam.origins) == ("shown_by_log", ("plan",))


def test_a_damaged_or_stray_log_stays_in_sight(clinic, tmp_path):
    imaged(clinic, tmp_path)
    (file,) = saved_log(tmp_path, replace(sliding(travel_mm=-20), name="Other"))
    assert objections(clinic.verify(tmp_path)) == {"log_of_no_beam"}
    file.write_bytes(file.read_bytes()[:-9])
    result = clinic.verify(tmp_path)
    assert (objections(result), [each.file for each in result.unused_files]) == (
        {"log_of_no_beam"},
        [str(file)],
    )


def test_an_interrupted_delivery_has_two_images_and_two_logs(clinic, tmp_path):
    plan, rest = clinic.plan(tmp_path, [ARC]), between_mu(ARC, 24, 40)
    clinic.deliver(tmp_path / "1.dcm", plan, between_mu(ARC, 0, 24), taken_at=SOON)
    clinic.deliver(tmp_path / "2.dcm", plan, rest, taken_at=SOON + timedelta(minutes=20))
    saved_log(tmp_path, ARC, "incomplete=40")
    saved_log(tmp_path, rest, started_at=NOON + timedelta(minutes=20))
    (beam,) = clinic.verify(tmp_path).beams
    assert (beam.verdict, [(len(log.files), len(log.images)) for log in beam.logs]) == ("pass", [(2, 2)])


def test_the_beam_as_logged_has_the_true_angles_and_leaves(clinic, tmp_path):
    imaged(clinic, tmp_path)
    saved_log(tmp_path, ARC, "gantry_lag=5,start=25,end=75", "leaf=3,pair=4,side=X2,start=25,end=75")
    logged = beam_match(tmp_path).latest.as_logged()
    at = [
        np.interp([5, 20], logged.cumulative_mu, t)
        for t in (logged.gantry_deg, logged.layers[0].bank2_mm[:, 3])
    ]
    assert logged.meterset_mu == pytest.approx(40)
    assert np.array(at) == pytest.approx(np.array([[355, 365], [0.5, 11]]), abs=0.1)


def test_inspect_and_resuming_see_logs(clinic, tmp_path):
    folder, out = tmp_path / "export", tmp_path / "out"
    imaged(clinic, folder)

    def resumed():
        batch = verify_batch([folder], clinic.folder, out, resume=True)
        return batch.reused, batch.results[0].verdict

    assert resumed() == (0, "pass")
    saved_log(folder, ARC)
    assert [resumed(), resumed()] == [(0, "pass"), (1, "pass")]
    saved_log(folder, ARC, "gantry_lag=3")
    assert resumed() == (0, "review")
    (log,) = (file for file in inspect([folder]) if file.kind == "log")
    assert (log.beam_number, log.images) == (1, (str(folder / "image.dcm"),))
