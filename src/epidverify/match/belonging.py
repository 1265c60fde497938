"""Which plans a file may be of. The command line and the service both go by this rule."""

from collections.abc import Collection


def patient_key(patient_id: str | None) -> str:
    """What is equal for all spellings of one patient's ID. It is empty for a file that names no patient."""
    return (patient_id or "").casefold()


def same_patient(first_id: str | None, second_id: str | None) -> bool:
    """Whether nothing sets the two apart."""
    return not first_id or not second_id or patient_key(first_id) == patient_key(second_id)


def may_belong(
    file_patient_id: str | None, file_plan_uid: str | None, patient_id: str, plan_uids: Collection[str | None]
) -> bool:
    """A file that references a plan is that plan's. One that references none may be of any of its patient's.

    `plan_uids` are the plan's own, and any that the images which the user gave to it reference.
    """
    return file_plan_uid in plan_uids if file_plan_uid else same_patient(file_patient_id, patient_id)


def may_belong_in_archive(
    file_patient_id: str | None, file_plan_uid: str | None, patient_id: str, plan_uids: Collection[str | None]
) -> bool:
    """As `may_belong`, among all of a clinic's files, which nobody chose for this plan.

    There, a plan that names no patient would otherwise claim every patient's files.
    """
    if file_patient_id and not patient_id and not file_plan_uid:
        return False
    return may_belong(file_patient_id, file_plan_uid, patient_id, plan_uids)
