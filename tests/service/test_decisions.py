"""Who may approve what, with which reason, and what stays in sight afterwards."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from service.harness import SQUARE, WHY, overdose

from epidverify.clinic.store.tables import Case
from epidverify.machine.folder import save_machine


def decisions(desk):
    return [(d["user"], d["decision"]) for v in desk.get("plans/1")["versions"] for d in v["decisions"]]


def test_a_rejection_stays_in_sight_after_a_repeat_and_its_approval_needs_a_reason(
    desk, linac, passed, tmp_path
):
    desk.decide(decision="rejected", comment="do not treat", by=desk.kim).raise_for_status()
    first = desk.pdf_text()
    assert desk.get("plans/1")["state"] == "rejected" and first.index("REJECTED") < first.index("PASS")
    assert "badge pass" not in desk.client.get("/?show=all").text
    desk.upload(linac.deliver(tmp_path / "again.dcm", passed, SQUARE))
    assert "do not treat" in desk.client.get("/plans/1").text.partition("<section")[0]
    desk.work()
    assert desk.state() == ("pass", None, 2) and desk.get("plans")["rows"][0]["rejected_by"] == "kim"
    assert desk.decide(2).status_code == 400
    desk.decide(2, comment=WHY, reason="repeated").raise_for_status()
    assert all(words in desk.pdf_text(2) for words in ("Version 1 rejected by kim", "do not treat", WHY))
    assert desk.get("plans/1")["versions"][0]["decisions"][0]["reason"] == "repeated"


@pytest.mark.parametrize("seen", [0, None])
def test_an_approval_never_overturns_a_rejection_unseen(desk, passed, seen):
    desk.decide(decision="rejected", comment="wrong plan", by=desk.kim).raise_for_status()
    assert desk.decide(comment=WHY, seen=seen).status_code == 409
    assert desk.decide(comment=WHY, seen=1).status_code == 204
    assert decisions(desk) == [("pat", "approved"), ("kim", "rejected")]


def test_of_two_at_once_one_decides_and_a_double_click_counts_once(desk, passed):
    def decide(client, decision):
        return desk.decide(decision=decision, comment=WHY, by=client, seen=0).status_code

    with ThreadPoolExecutor(4) as people:
        statuses = list(people.map(decide, [desk.client, desk.kim] * 2, ["approved", "rejected"] * 2))
    assert sorted(statuses) == [204, 204, 409, 409] and len(decisions(desk)) == 1


def test_a_fail_is_approved_only_in_words_and_its_pdf_opens_with_the_verdict(desk, failed):
    for comment in ("", ".", "ok", "1234567890", "aaaaaaaaaa", "x" * 601):
        assert desk.decide(comment=comment, reason="measured").status_code == 400, comment
    assert desk.decide(comment=WHY, reason="a whim").status_code == 422
    assert desk.decide(comment="重新测量", reason="measured").status_code == 204
    first = desk.pdf_text()
    assert first.index("FAIL") < first.index("APPROVED IN SPITE")


def test_a_machine_can_require_a_second_person_for_all_but_a_pass(desk, linac, failed, tmp_path):
    desk.do("machines/one/practice", desk.boss, second_person=True)
    assert [desk.decide(comment=words).status_code for words in (WHY, WHY, f"{WHY} twice")] == [204, 204, 409]
    assert desk.state() == ("fail", None, 1) and "NOT YET APPROVED" in desk.pdf_text()
    desk.decide(decision="rejected", comment="no", by=desk.kim).raise_for_status()
    # After a rejection, the earlier first approval no longer counts.
    desk.decide(comment=WHY, by=desk.boss, seen=2).raise_for_status()
    assert desk.state() == ("fail", None, 1)
    desk.decide(comment=WHY).raise_for_status()
    assert desk.state() == ("fail", "approved", 1) and desk.get("plans/1")["decided_by"] == "pat"
    linac.case(tmp_path / "next", [SQUARE])
    desk.upload(tmp_path / "next")
    desk.work()
    assert desk.decide(plan=2).is_success and desk.state(2) == ("pass", "approved", 1)


@pytest.mark.parametrize("judged", [True, False])
def test_setting_a_failure_aside_gives_no_easier_approval(desk, linac, passed, tmp_path, judged):
    desk.do("machines/one/practice", desk.boss, second_person=True)
    (bad,) = desk.upload(linac.deliver(tmp_path / "bad.dcm", passed, SQUARE, overdose))
    if judged:
        desk.work()
    desk.do(f"files/{bad}/aside", reason="x")
    version = 2 + judged
    assert desk.state() == ("pass", None, version) and desk.decide(version).status_code == 400
    desk.decide(version, comment=WHY).raise_for_status()
    assert desk.state() == ("pass", None, version)
    assert desk.client.get("/plans/1").text.count("rejection reservation") == 1 + judged
    for text in (
        desk.get("plans/1")["summary"],
        desk.pdf_text(version),
        desk.get("log")["rows"][0]["detail"],
    ):
        assert ("Version 2 did not pass" in text) == judged


def test_another_machine_does_not_shed_the_second_person(desk, linac, failed):
    desk.do("machines/one/practice", desk.boss, second_person=True)
    with desk.store.writing() as session:
        session.get_one(Case, 1).machine = "two"
    save_machine(linac.machine.model_copy(update={"name": "Twin"}), desk.store.folder.machines / "two")
    assert desk.decide(comment=WHY).is_success and desk.state() == ("fail", None, 1)


@pytest.mark.parametrize("change", ["retired", "replaced"])
def test_a_pass_by_a_model_that_is_out_of_use_needs_a_reason(desk, linac, passed, change):
    if change == "retired":
        desk.do("machines/one/retirement", desk.boss, retired=True)
    else:
        models = {
            q: m.model_copy(update={"software_version": "9"}) for q, m in linac.machine.qualities.items()
        }
        save_machine(
            linac.machine.model_copy(update={"qualities": models}), desk.store.folder.machines / "one"
        )
    assert [desk.decide(comment=words).status_code for words in ("", WHY)] == [400, 204]


def test_an_approval_acknowledges_each_notice_as_it_is_now(desk, passed, tmp_path):
    keys = []
    for name, content in (("a.dcm", b""), ("b.zip", b"PK\x03\x04 cut")):
        (tmp_path / name).write_bytes(content)
        desk.upload(tmp_path / name)
        keys.append([notice["key"] for notice in desk.get("plans/1")["notices"]])
    assert [desk.decide(acknowledged=each).status_code for each in ([], *keys)] == [409, 409, 204]
    assert "a.dcm" in desk.get("log")["rows"][0]["detail"]


def test_a_hand_match_does_not_cancel_a_set_aside(desk, passed):
    desk.do("files/1/aside", desk.kim, reason="couch in the beam")
    assert desk.post("files/1/pairing", plan=1, beam=1).status_code == 409
    assert desk.get("files", show="aside")["total"] == 1
