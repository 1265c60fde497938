"""Judging one plan's fractions from a script, by the stages and checks of the `transit` command."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike

from epidverify.api import transit as api
from epidverify.api.transit import TransitOptions
from epidverify.core.errors import InputError
from epidverify.core.image import PortalImage
from epidverify.core.plan import Plan
from epidverify.library.answers import Answer
from epidverify.library.arguments import StrPath, as_path, checked
from epidverify.library.verification import remarks_on, sources_of
from epidverify.machine.folder import StoredMachine
from epidverify.report import course as wording
from epidverify.verify.result import Judged
from epidverify.verify.transit.result import FractionResult
from epidverify.verify.verdict import decide


@dataclass(frozen=True, eq=False, repr=False)
class CourseVerification(Answer):
    """The verdict on each fraction of one plan.

    Attributes
    ----------
    result
        The worst of all fractions. A baseline is `not_evaluated`, so a course with one has not `passed`.
    fractions
        In order of time, as `epidverify transit --json` prints them.
    """

    _noun = "course"

    result: Judged
    fractions: tuple[FractionResult, ...]

    @property
    def held(self) -> tuple[FractionResult, ...]:
        """The fractions that need a look. Being the baseline is no reason for one."""
        return tuple(each for each in self.fractions if each.needs_a_look)

    def __repr__(self) -> str:
        lines = (f"{wording.fraction_title(each)}: {wording.verdict_name(each)}" for each in self.fractions)
        return "\n  ".join([wording.standing(self.fractions)[1], *lines])


def verify_course(
    inputs: StrPath | Iterable[Plan | PortalImage | StrPath],
    machine: StoredMachine | StrPath,
    options: TransitOptions | None = None,
    *,
    out: StrPath | None = None,
) -> CourseVerification:
    """Judge each fraction of one plan by the images that were taken through the patient.

    Parameters
    ----------
    inputs
        A file, folder or archive, or a list that may also hold a plan and images in memory. With the
        planning CT or structures among them, the images are predicted too.
    machine
        The commissioned machine, or its folder.
    options
        The command's options, such as the baseline. Their `only_plan` chooses among several plans, by UID.
    out
        A folder for the HTML, PDF and JSON reports, and for the predictions.

    Returns
    -------
    CourseVerification
        A fraction that cannot be judged raises nothing: it is `not_evaluated`.

    Raises
    ------
    EpidVerifyError
        If the inputs hold no plan or several, if the machine cannot be read, or if there is nothing to judge.

    Examples
    --------
    >>> course = epidverify.verify_course("export", "linac")
    >>> [(each.fraction, each.is_baseline, str(each.verdict)) for each in course.fractions]
    [(1, True, 'not_evaluated')]
    >>> course.held
    ()
    """
    sources, given = sources_of(inputs), checked(options, TransitOptions, "options") or TransitOptions()
    given = replace(
        given,
        baseline=as_path(own, "the baseline") if isinstance(own := given.baseline, str | PathLike) else own,
        predictions=None if given.predictions is None else as_path(given.predictions, "predictions"),
        remarks=(*given.remarks, *remarks_on(sources, machine)),
    )
    linac = machine if isinstance(machine, StoredMachine) else as_path(machine, "machine")
    fractions = api.transit(sources, linac, None if out is None else as_path(out, "out"), given)
    if len(plans := {each.plan.uid for each in fractions if each.plan}) > 1:
        raise InputError(f"the inputs hold {len(plans)} plans: choose one with TransitOptions(only_plan=UID)")
    if not fractions:
        raise InputError("the inputs hold no fraction of that plan that is still to be judged")
    checks = tuple(check for each in fractions for check in each.checks)
    verdict, reasons = decide(checks)
    return CourseVerification(Judged(verdict=verdict, reasons=reasons, checks=checks), tuple(fractions))
