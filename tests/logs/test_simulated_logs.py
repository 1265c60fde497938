"""The virtual linacs' logs: which errors they show, and that `verify` can tie them to their images."""

import numpy as np
import pytest
from log_samples import log_of, plan_of, sliding

from epidverify.api.simulate import Fault, simulate, virtual_linac
from epidverify.core.errors import InputError
from epidverify.formats.discovery import discover
from epidverify.match import match_images
from epidverify.match.logs import with_logs
from epidverify.simulate.faults import with_fault


@pytest.mark.parametrize(
    ("fault", "expects_it", "does_it"),
    [
        ("leaf=2,pair=4,side=X2", False, False),
        ("leaf_gap=2", False, False),
        ("jaw=3,side=Y2", False, False),
        ("collimator=3", False, False),
        ("output=9,start=10,end=60", False, False),
        ("leaf=2,pair=4,side=X2,origin=motion", False, True),
        ("leaf_gap=2,start=10,end=20", False, True),
        ("gantry_lag=2", False, True),
        ("leaf=2,pair=4,side=X2,origin=PLAN", True, True),
        ("replanned=1", True, True),
    ],
)
def test_a_log_shows_only_what_the_linac_knows(fault, expects_it, does_it):
    sound, faulty = (log_of(sliding(arc_deg=30), *faults) for faults in ([], [fault]))

    def differs(side):
        tracks = getattr(faulty, side).tracks()
        return any(
            np.abs(own - tracks[name]).max() > 0.5 for name, own in getattr(sound, side).tracks().items()
        )

    assert (differs("expected"), differs("actual"), faulty.delivered) == (expects_it, does_it, 40)


def test_a_gantry_lags_only_in_an_arc_and_ends_in_its_place():
    late = with_fault(sliding(arc_deg=-40), Fault.parse("gantry_lag=3"))
    assert np.interp([0, 20, 40], late.cumulative_mu, late.gantry_deg) == pytest.approx([350, 333, 310])
    with pytest.raises(InputError):
        with_fault(sliding(), Fault.parse("gantry_lag=3"))


def test_a_simulated_log_is_of_its_simulated_image(tmp_path):
    made = simulate(virtual_linac("clinac"), tmp_path, plan_of([sliding(mu=10, travel_mm=5)]), logs=True)
    found = discover([made.delivery, made.logs])
    (plan,) = with_logs(match_images(found.plans, found.images), found.logs, found.problems, 2).plans
    assert [logged.facts.format for logged in plan.beams[0].latest.logs] == ["Dynalog"]
