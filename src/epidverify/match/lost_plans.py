"""Files that are too damaged to say what they were, and that may have been a plan."""

from collections.abc import Mapping

from epidverify.formats.discovery import Inventory, Problem
from epidverify.formats.options import entry_for
from epidverify.match.belonging import may_belong


def may_be_plans(inventory: Inventory, pairings: Mapping[str, int], report_lost: bool) -> list[Problem]:
    """Those files, if a plan is missed: some image has none, or the plan of a standing report is gone."""
    unknown = [problem for problem in inventory.problems if problem.kind == "unknown"]
    # A file that is known to be a damaged plan already keeps the run from passing.
    if not unknown or any(problem.kind == "plan" for problem in inventory.problems):
        return []
    headers = (image.acquisition for image in inventory.images)
    is_missed = report_lost or any(
        not any(may_belong(h.patient.id, h.plan_uid, plan.patient.id, {plan.uid}) for plan in inventory.plans)
        for h in headers
        if entry_for(h.source.name, pairings) is None
    )
    return unknown if is_missed else []
