"""Damage, followed through `verify`: the same dose or no verdict, and never a traceback."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from builders import SIX_MV, make_beam
from clinic import Clinic, run
from dicom_builders import removals, save
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epidverify.core.criteria import Verdict
from epidverify.core.errors import EpidVerifyError
from epidverify.core.grid import Grid
from epidverify.formats.discovery import discover
from epidverify.predict.generic import generic_model
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import match_files
from epidverify.verify.measure import measure_and_predict

BANK = np.array([[-15.0, -10], [0, 5]])
BEAM = make_beam((BANK, BANK + 12), jaws_y=(-10, 10), collimator=20, boundaries=np.array([-10.0, 0, 10]))
HEADERS = {"truebeam": {}, "c-series": {"meterset_trusted": False}, "elekta": {}}


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    """A clinic with a small panel, and a folder with a beam that is 1 % over, so that its dose is its own."""
    root, elekta = tmp_path_factory.mktemp("case"), request.param == "elekta"
    pixels = Grid(-44.5 + (0 if elekta else 5), -39.5, 1, 1, 90, 80)
    clinic = Clinic(root / "linac", elekta, (1.0, -1.0), generic_model(SIX_MV, BEAM.layers), pixels)
    folder = root / "export"
    delivered = replace(BEAM, cumulative_mu=1.01 * BEAM.cumulative_mu)
    header = HEADERS[request.param] | {"meterset_mu": 100.0}
    clinic.deliver(folder / "image.dcm", clinic.plan(folder, [BEAM]), delivered, **header)
    return clinic, folder


def dose_or_none(clinic, folder):
    with suppress(EpidVerifyError):
        result = clinic.verify(folder)
        for beam in result.beams:
            if beam.verdict != "not_evaluated":
                return beam.dose_ratio, beam.mean_gamma, beam.predicted_max_gy, beam.points
        assert result.verdict == "not_evaluated"
    return None


def doses_to_judge(clinic, folder):
    """Digests of the two doses that `verify` goes on to compare, which is what takes its time."""
    config = Configuration(clinic.machine)
    with suppress(EpidVerifyError):
        for match in (
            beam for plan in match_files(discover([folder]), {}, config).plans for beam in plan.beams
        ):
            if match.latest:
                doses = measure_and_predict(match.beam, match.latest, config)
                return tuple(
                    (dose.grid, hash(dose.gy.tobytes())) for dose in (doses.predicted, doses.measured)
                )
    assert dose_or_none(clinic, folder) is None
    return None


@pytest.mark.parametrize(
    ("case", "name"),
    [("truebeam", "image.dcm"), ("elekta", "image.dcm"), ("elekta", "plan.dcm")],
    indirect=["case"],
)
def test_without_any_one_tag_the_dose_is_the_same_or_not_evaluated(case, name):
    folder = case[1]
    expected, dataset = doses_to_judge(*case), pydicom.dcmread(folder / name)
    assert dose_or_none(*case)[0] == pytest.approx(1.01, abs=0.005)
    outcomes = set()
    try:
        for tag in removals(dataset):
            save(dataset, folder / name)
            if tag == "XRayImageReceptorTranslation":
                # The panel is then taken as centred, and it was moved by more than the shift tolerance.
                assert case[0].verify(folder).verdict != "pass"
                continue
            outcomes.add(doses := doses_to_judge(*case))
            assert doses in (None, expected), tag
    finally:
        save(dataset, folder / name)
    assert outcomes == {None, expected}


def numeric_elements(dataset):
    return [element for element in dataset.iterall() if element.VR == "DS" and element.VM]


@pytest.mark.parametrize("case", ["truebeam"], indirect=True)
@settings(max_examples=12)
@example(name="plan.dcm", share=0, value=1e300)
@example(name="image.dcm", share=0.99, value=1e30)
@given(
    name=st.sampled_from(["plan.dcm", "image.dcm"]),
    share=st.floats(0, 0.999),
    value=st.sampled_from([0, 1e-30, 0.05, 9.9, 1900, -1e5, 1e30, 1e300]),
)
def test_an_absurd_number_gives_a_verdict_or_a_message(case, name, share, value):
    path = case[1] / name
    whole, dataset = path.read_bytes(), pydicom.dcmread(path)
    elements = numeric_elements(dataset)
    element = elements[int(share * len(elements))]
    element.value = [*element.value[:-1], value] if element.VM > 1 else value
    try:
        save(dataset, path)
        dose = dose_or_none(*case)
    finally:
        path.write_bytes(whole)
    assert dose is None or np.isfinite(dose[1:]).all()


@pytest.mark.parametrize("case", ["c-series"], indirect=True)
@settings(max_examples=12)
@given(
    name=st.sampled_from(["plan.dcm", "image.dcm"]),
    changes=st.lists(st.tuples(st.integers(132, 1400), st.integers(0, 255)), max_size=3),
    kept=st.none() | st.integers(0, 1400),
)
def test_corrupt_or_cut_files_give_an_exit_code_and_a_verdict(case, name, changes, kept):
    clinic, folder = case
    whole = (folder / name).read_bytes()
    content = bytearray(whole)
    for place, value in changes:
        content[place % len(content)] = value
    try:
        (folder / name).write_bytes(content[:kept])
        outcome = run("verify", folder, "--machine", clinic.folder, "--json")
    finally:
        (folder / name).write_bytes(whole)
    verdict = Verdict(json.loads(outcome.stdout)["verdict"])
    assert outcome.exit_code == verdict.exit_code
    if kept is not None and name == "image.dcm":
        assert verdict == "not_evaluated"
