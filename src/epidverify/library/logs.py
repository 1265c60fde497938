"""Judging a linac's logs from a script, by the checks of the `logs` command."""

from collections.abc import Iterable
from dataclasses import dataclass

from epidverify.api import logs as api
from epidverify.library.answers import Answer
from epidverify.library.arguments import StrPath, as_path, is_many
from epidverify.library.reading import load_machine
from epidverify.machine.folder import StoredMachine
from epidverify.report.logs import NO_DOSE, title
from epidverify.verify.result import Judged, LogResult
from epidverify.verify.verdict import decide


@dataclass(frozen=True, eq=False, repr=False)
class LogVerification(Answer):
    """The verdict on some logs. No dose was measured for it.

    Attributes
    ----------
    result
        The worst verdict, with the reasons and checks of all beams.
    beams
        One result for each giving of a beam, as `epidverify logs --json` prints them.
    """

    _noun = "verification"

    result: Judged
    beams: tuple[LogResult, ...]

    def __repr__(self) -> str:
        beams = [f"  {title(beam)}: {beam.verdict}" for beam in self.beams]
        return "\n".join(
            [str(self.verdict), *beams, *(f"  - {r}" for r in self.result.reasons), f"  {NO_DOSE}"]
        )


def verify_logs(
    inputs: StrPath | Iterable[StrPath],
    machine: StoredMachine | StrPath | None = None,
    *,
    out: StrPath | None = None,
) -> LogVerification:
    """Judge deliveries by the linac's logs alone, against their plans if these are among the inputs.

    Parameters
    ----------
    inputs
        A file, folder or archive, or a list of them.
    machine
        A machine or its folder, whose limits then take the place of the defaults.
    out
        A folder for the HTML, PDF and JSON reports.

    Returns
    -------
    LogVerification
        A file that cannot be read raises nothing: it has a result of its own, which is `not_evaluated`.
        So has a beam that has no log, where others of its fraction have one.

    Raises
    ------
    EpidVerifyError
        If the inputs hold no log of a treatment beam.

    Examples
    --------
    >>> epidverify.verify_logs("export")
    Traceback (most recent call last):
    epidverify.core.errors.InputError: export: there is no log of a treatment beam
    """
    paths = [as_path(each, "an input") for each in (inputs if is_many(inputs) else [inputs])]  # type: ignore[union-attr]
    criteria = None
    if machine is not None:
        stored = machine if isinstance(machine, StoredMachine) else load_machine(as_path(machine, "machine"))
        criteria = stored.machine.criteria
    beams = api.check_logs(paths, None if out is None else as_path(out, "out"), criteria)
    checks = tuple(check for beam in beams for check in beam.checks)
    verdict, reasons = decide(checks)
    return LogVerification(Judged(verdict=verdict, reasons=reasons, checks=checks), tuple(beams))
