"""The `gamma` command."""

from pathlib import Path
from typing import Literal

from epidverify import __version__
from epidverify.compare.statistics import GammaStatistics, compare
from epidverify.core.criteria import Criteria, GammaCriteria, Verdict
from epidverify.core.errors import ComparisonError, InputError
from epidverify.core.source import SourceFile
from epidverify.formats.discovery import discover
from epidverify.formats.dose import Cut, DosePlane, check_comparable
from epidverify.verify.result import Finding
from epidverify.verify.rules import decide, finding_objections, gamma_objections, unplanned_findings


class GammaResult(GammaStatistics):
    format_version: Literal[1] = 1
    verdict: Verdict
    reasons: tuple[str, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    reference: SourceFile
    evaluated: SourceFile
    criteria: Criteria
    software_version: str = __version__


def gamma(
    reference: Path, evaluated: Path, criteria: GammaCriteria | None = None, cut: Cut | None = None
) -> GammaResult:
    """Compare two RT Doses as they are, with the default limits of a verdict. `cut` is for volumes."""
    limits = Criteria(gamma=criteria or GammaCriteria())
    first, second = _plane(reference, cut), _plane(evaluated, cut)
    if cut and first.facts.frames == second.facts.frames == 1:
        raise InputError(f"{reference} and {evaluated} are single planes: leave out --plane")
    notes = check_comparable(first, second)
    try:
        comparison = compare(first.dose, second.dose, limits.gamma)
    except ComparisonError as error:
        raise ComparisonError(f"{reference} against {evaluated}: {error}") from error
    findings = unplanned_findings(comparison.unplanned)
    verdict, reasons = decide(
        [*gamma_objections(comparison.statistics, limits), *finding_objections(findings)]
    )
    return GammaResult(
        **comparison.statistics.model_dump(),
        verdict=verdict,
        reasons=reasons,
        findings=tuple(findings),
        notes=tuple(notes),
        reference=first.facts.source,
        evaluated=second.facts.source,
        criteria=limits,
    )


def _plane(path: Path, cut: Cut | None) -> DosePlane:
    inventory = discover([path])
    if unreadable := [problem for problem in inventory.problems if problem.kind in ("dose", "unknown")]:
        raise InputError(str(unreadable[0]))
    if len(inventory.doses) != 1:
        raise InputError(
            f"{path}: it holds {len(inventory.doses) or 'no'} RT Doses: name one DICOM RT Dose. "
            "`predict` and `convert` make them from plans and images"
        )
    dose = inventory.doses[0]
    if dose.facts.frames > 1 and cut is None:
        raise InputError(
            f"{dose.facts.source.name}: it is a volume of {dose.facts.frames} frames: "
            "choose a plane by its patient axis and mm, as in --plane y=50"
        )
    return dose.load(cut if dose.facts.frames > 1 else None)
