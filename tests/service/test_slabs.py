"""Images of slabs make no patient's case, and are commissioned as a draft."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from service.harness import SQUARE, STRIP, send

from epidverify.api import commission
from epidverify.clinic.intake.receiver import THIS_COMPUTER, receiving
from epidverify.commission.slabs.fit import FittedSlabs
from epidverify.commission.slabs.plan import SLAB_PATIENT
from epidverify.core.plan import Patient
from epidverify.machine.transit import SlabFit, generic_transit_model

BEAMS = [replace(SQUARE, name="01 AIR F50"), replace(STRIP, name="02 S110 F20")]


@pytest.fixture
def quick_slab_fit(monkeypatch):
    """The generic model stands in for the fit, which has tests of its own."""

    def fit_slabs(series, machine, _):
        bare = machine.qualities[str(series.quality)]
        fit = SlabFit(
            commissioned_at=datetime.now(UTC),
            software_version="0",
            quality_sha256=bare.sha256,
            distance_mm=series.sid_mm,
            images=len(series.pairs),
            thickest_mm=110,
            largest_residual_percent=0,
            model=(model := generic_transit_model(bare.beam, False)),
        )
        return FittedSlabs(series.quality, fit, model, ())

    monkeypatch.setattr(commission, "fit_slabs", fit_slabs)
    monkeypatch.setattr(commission, "slab_page", lambda *_: "<p>slabs</p>")


@pytest.mark.parametrize("patient", [SLAB_PATIENT, Patient("QA1", "Physics")])
def test_slabs_that_come_by_dicom_make_no_case_and_give_a_draft(
    desk, linac, tmp_path, quick_slab_fit, patient
):
    linac.case(tmp_path / "in", BEAMS, patient=patient)
    with receiving(desk.store, "127.0.0.1", 0, THIS_COMPUTER) as port:
        assert set(send(port, [tmp_path / "in" / name for name in ("1.dcm", "plan.dcm", "2.dcm")])) == {0}
    desk.work()
    assert desk.get("plans", show="all")["total"] == desk.get("files")["total"] == 0 and desk.notices() == []
    assert "Commission these slabs" in desk.client.get("/machines").text

    def fits():
        return desk.get("machines")[0]["machine"]["qualities"]["6x"]["slab_fits"]

    assert desk.post("slab-commissionings", machine="one", image=9).status_code == 404
    desk.do("slab-commissionings", machine="one", image=3)
    assert desk.get("jobs/1")["outcome"]["draft"] == "open" and fits() is None
    desk.do("jobs/1/draft", desk.boss, accept=True)
    assert [fit["images"] for fit in fits()] == [2] and "At 1000 mm" in desk.client.get("/machines/one").text
    assert desk.commission("one", tmp_path / "in")["outcome"]["draft"] == "open"
