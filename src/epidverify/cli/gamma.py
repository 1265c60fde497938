"""The `gamma` command."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer

from epidverify.cli import options as shared
from epidverify.cli.common import out
from epidverify.cli.dose_options import ArrayFactor
from epidverify.cli.output import errors_as, print_json, say, verdict_text
from epidverify.core.criteria import GammaCriteria

if TYPE_CHECKING:
    from epidverify.api.gamma import GammaResult
    from epidverify.formats.doses.read import Cut


def gamma(
    reference: Annotated[
        Path,
        typer.Argument(readable=False, help="The RT Dose, text plane or array file whose points are scored."),
    ],
    evaluated: Annotated[Path, typer.Argument(readable=False, help="The dose in which a match is sought.")],
    as_json: shared.AsJson = False,
    plane: Annotated[
        str | None,
        typer.Option(metavar="AXIS=MM", help="The plane of a 3D dose, by patient axis, as in y=50."),
    ] = None,
    centre: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="X Z",
            help="The patient x and z, in mm, of an array's or text plane's centre in an RT Dose.",
        ),
    ] = None,
    array_factor: ArrayFactor = None,
    criteria: shared.CriteriaText = None,
    local: shared.Local = None,
    threshold: shared.Threshold = None,
) -> None:
    """Compare two doses. Exit code: 0 pass, 1 review or fail, 3 not evaluated."""
    chosen = GammaCriteria.model_validate(shared.gamma_changes(criteria, local, threshold))
    cut = None if plane is None else _cut(plane)
    if centre and not all(abs(mm) < 1e4 for mm in centre):
        raise typer.BadParameter("give two positions in mm", param_hint="--centre")
    from epidverify.api import gamma as api

    with errors_as(as_json):
        result = api.gamma(reference, evaluated, chosen, cut, gy_per_unit=array_factor, centre_mm=centre)
    (print_json if as_json else _show)(result)
    raise typer.Exit(result.verdict.exit_code)


def _cut(text: str) -> "Cut":
    from epidverify.formats.doses.read import Cut

    found = re.fullmatch(r"\s*([xyz])\s*=\s*([+-]?[0-9]{1,6}(?:[.,][0-9]+)?)\s*(?:mm)?\s*", text.lower())
    if not found:
        raise typer.BadParameter("write the axis and the mm as in y=50", param_hint="--plane")
    return Cut(cast(Literal["x", "y", "z"], found[1]), float(found[2].replace(",", ".")))


def _show(result: "GammaResult") -> None:
    from epidverify.verify.checks.dose import rate_text

    rows = {
        "Criteria": str(result.criteria.gamma),
        "Pass rate": f"{rate_text(result.pass_rate_percent)} % of {result.points:,} points",
        "Gamma": f"mean {result.mean_gamma:.3f}, maximum {result.max_gamma:.2f}, "
        f"{result.above_1_5_percent:.1f} % above 1.5",
        "Coverage": f"{rate_text(result.coverage_percent)} %",
        "Dose ratio": "–" if result.dose_ratio is None else f"{result.dose_ratio:.3f}",
    }
    for name, text in rows.items():
        say(f"{name:<12}{text}")
    for note in result.notes:
        say(f"Note: {note}")
    out.print("Verdict:", verdict_text(result.verdict))
    for reason in result.reasons:
        say(f"  - {reason}")
