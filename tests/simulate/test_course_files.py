import json
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
from builders import l_shaped_beam
from typer.testing import CliRunner

from epidverify.api.simulate import Fault, simulate, virtual_linac
from epidverify.api.simulate_course import Mishap, PatientChange, simulate_course
from epidverify.cli.main import app
from epidverify.core.errors import InputError
from epidverify.formats.discovery import discover
from epidverify.formats.plans.write import write_plan
from epidverify.simulate.files import write_log
from epidverify.simulate.plans import plan_of

PLAN = plan_of([l_shaped_beam()], "L")
LINAC = virtual_linac("truebeam", sid_mm=1500)


def signals(folder):
    images = sorted(
        (stored.load() for stored in discover([folder]).images), key=lambda i: i.acquisition.taken_at
    )
    return np.array([np.sort(image.signal.values, axis=None)[-5000:-100].mean() for image in images]), images


def test_the_command_writes_a_course_with_each_mishap_in_its_own_fractions(tmp_path):
    write_plan(tmp_path / "RP.dcm", PLAN)
    options = [
        "--fractions",
        "3",
        "--body",
        "water=200",
        "--steady",
        "--change",
        "tissue=-10,from=2",
        "--error",
        "output=7,on=3",
    ]
    result = CliRunner().invoke(app, ["simulate", str(tmp_path / "RP.dcm"), "--out", str(tmp_path), *options])
    assert result.exit_code == 0, result.output
    levels, images = signals(tmp_path / "delivery")
    assert [(image.acquisition.taken_at.day, image.acquisition.sid_mm) for image in images] == [
        (day, 1500) for day in (6, 7, 8)
    ]
    assert levels[1:] / levels[:-1] == pytest.approx([1.1, 1.07], abs=0.015)
    truth = json.loads((tmp_path / "truth" / "fraction-03" / "errors.001.json").read_text(encoding="utf-8"))
    assert truth["changes"] == [{"kind": "tissue", "value": -10}]
    assert (truth["errors"], truth["setup_mm"]) == ([{"kind": "output", "value": 7}], [0, 0, 0])
    assert len(list((tmp_path / "logs").iterdir())) == 3


def test_a_made_up_body_and_its_own_ct_give_the_same_image(tmp_path):
    first = simulate_course(LINAC, tmp_path / "a", PLAN, 1, body="head=2", bolus_mm=10)
    second = simulate_course(LINAC, tmp_path / "b", first.delivery / "RP.dcm", 1, body=str(first.patient))
    assert second.patient is None
    assert signals(second.delivery)[0] == pytest.approx(signals(first.delivery)[0], rel=0.002)
    truth = json.loads((first.truth / "fraction-01" / "errors.001.json").read_text(encoding="utf-8"))
    assert 0 < np.abs(truth["setup_mm"]).max() < 8


def test_mishaps_are_read_as_typed():
    assert Mishap.parse(" Tissue = -10, FROM=3, side=Left", PatientChange) == Mishap(
        PatientChange(kind="tissue", value=-10, side="left"), 3
    )
    assert Mishap.parse("leaf_gap=1,on=2,beam=1", Fault) == Mishap(Fault.parse("leaf_gap=1,beam=1"), 2, 2)


@pytest.mark.parametrize(
    "text",
    [
        "tissue",
        "tissue=60",
        "tissue=nan",
        "tissue=1,5",
        "tissue=5,x=1",
        "tissue=5,side=top",
        "no_patient=1",
        "cough",
        "on=2",
        "shift=1,on=0",
        "shift=1,on=2,to=3",
        "shift=1,from=3,to=2",
        "shift=1,on=x",
        "shift=1,on=1,on=2",
        "shift=1,y=1,y=2",
    ],
)
def test_a_change_that_makes_no_sense_is_refused(text):
    with pytest.raises(InputError):
        Mishap.parse(text, PatientChange)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mishaps": [Mishap.parse("no_bolus", PatientChange)]}, "has none"),
        ({"mishaps": [Mishap.parse("gas=30,on=3", PatientChange)]}, "fraction 3"),
        ({"body": "knee"}, "knee"),
        ({"body": "water=900"}, "900"),
    ],
)
def test_a_course_that_cannot_be_given_leaves_no_files(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        simulate_course(LINAC, tmp_path, PLAN, 2, **options)
    assert not list(tmp_path.iterdir())


def test_a_slab_plan_is_delivered_through_the_slabs_that_its_beams_name(tmp_path):
    plan = plan_of([replace(PLAN.beams[0], name=name) for name in ("01 AIR F120", "02 S190 F120")], "slabs")
    levels, _ = signals(simulate(LINAC, tmp_path, plan).delivery)
    # The couch adds 8 mm, and Geant4 gives 0.33 behind 200 mm of water.
    assert levels[1] / levels[0] == pytest.approx(0.34, abs=0.015)


def test_dynalogs_of_one_beam_on_two_days_find_their_partners(tmp_path):
    for day, uid in ((6, "1.2.100000001"), (7, "1.2.100000002")):
        header = SimpleNamespace(uid=uid, taken_at=datetime(2025, 1, day))
        delivery = SimpleNamespace(beam=PLAN.beams[0], faults=(), image=SimpleNamespace(acquisition=header))
        write_log(tmp_path, virtual_linac("clinac"), PLAN, delivery)
    found = discover([tmp_path])
    assert (len(found.logs), found.problems) == (2, ())
