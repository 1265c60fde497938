"""The service's look-ups of a plan's files agree with each other, and with the command line's rule."""

from itertools import product

from sqlalchemy import select

from epidverify.clinic.store.case_files import cases_of, files_of
from epidverify.clinic.store.tables import Case, File
from epidverify.match.belonging import may_belong, may_belong_in_archive


def test_a_file_is_found_for_every_plan_that_it_may_belong_to_and_reopens_each(desk):
    with desk.store.writing() as session:
        cases = [Case(patient_key=key, plan_uid=uid) for key, uid in product(["", "a", "b"], ["1", "2"])]
        files = [
            File(sha256=f"{kind} {key} {uid}", name="", source="", kind=kind, patient_key=key, plan_uid=uid)
            for kind, key, uid in product(["image", "unknown"], ["", "a", "b", "c"], ["", "1", "2", "3"])
        ]
        session.add_all([*cases, *files])
        session.flush()
        own = {case: files_of(session, case) for case in cases}
        reopened = {file: session.scalars(select(Case).where(cases_of(file))).all() for file in files}
        for case, file in product(cases, files):
            belongs = may_belong_in_archive(
                file.patient_key, file.plan_uid, case.patient_key, {case.plan_uid}
            )
            belongs &= not file.is_nameless
            assert (file in own[case]) == belongs
            assert (case in reopened[file]) == belongs


def test_only_in_an_archive_does_a_plan_without_a_patient_leave_other_patients_files_alone():
    assert may_belong("P1", None, "", {"1"}) and not may_belong_in_archive("P1", None, "", {"1"})
    assert may_belong_in_archive("P1", "1", "", {"1"}) and may_belong_in_archive("p1", None, "P1", {"1"})
