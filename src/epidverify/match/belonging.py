"""Which plans a file may be of. The command line and the service both go by this rule."""

from collections.abc import Collection


def same_patient(first_id: str | None, second_id: str | None) -> bool:
    """Whether nothing sets the two apart."""
    return not first_id or not second_id or first_id.casefold() == second_id.casefold()


def may_belong(
    file_patient_id: str | None, file_plan_uid: str | None, patient_id: str, plan_uids: Collection[str | None]
) -> bool:
    """A file that references a plan is that plan's. One that references none may be of any of its patient's.

    `plan_uids` are the plan's own, and any that the images which the user gave to it reference.
    """
    return file_plan_uid in plan_uids if file_plan_uid else same_patient(file_patient_id, patient_id)
