"""The options that several commands share, and what they turn into."""

import re
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from epidverify.core.criteria import GammaCriteria

_GAMMA, _MANY = "Gamma", "Many jobs"
_NUMBER = r"\s*([0-9]+(?:[.,][0-9]+)?)\s*"

Paths = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...", readable=False, help="Files, folders or archives, searched by content."
    ),
]
MachineFolder = Annotated[Path, typer.Option("--machine", help="The folder that `commission` wrote.")]
OptionalMachine = Annotated[
    Path | None, typer.Option("--machine", help="The folder that `commission` wrote.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line, and nothing else.")]
ConverterName = Annotated[
    str | None,
    typer.Option(
        "--converter", metavar="NAME", help="analytic, unet, unet-paper or mlp (default: the machine's)."
    ),
]

Resume = Annotated[
    bool,
    typer.Option(
        "--resume", help="Keep the reports in --out whose inputs are unchanged.", rich_help_panel=_MANY
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        "--workers", min=1, help="Processes to work in (default: one for each core).", rich_help_panel=_MANY
    ),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler", metavar="ADDRESS", help="Work on this Dask cluster instead.", rich_help_panel=_MANY
    ),
]

CriteriaText = Annotated[
    str | None,
    typer.Option("--criteria", metavar="%/MM", help="Dose and distance, as in 3/2.", rich_help_panel=_GAMMA),
]
Local = Annotated[
    bool | None,
    typer.Option(
        "--local/--global", help="Take the % of each point's dose, or of the maximum.", rich_help_panel=_GAMMA
    ),
]
Threshold = Annotated[
    float | None,
    typer.Option("--threshold", help="Score points above this % of the maximum.", rich_help_panel=_GAMMA),
]


def gamma_changes(
    criteria: str | None, local: bool | None, threshold: float | None
) -> dict[str, float | bool]:
    """The fields of GammaCriteria that the user set."""
    changes: dict[str, float | bool] = {}
    if criteria is not None:
        found = re.fullmatch(rf"{_NUMBER}%?\s*/{_NUMBER}(?:mm)?\s*", criteria, re.IGNORECASE)
        if not found:
            raise typer.BadParameter("write the percentage and the mm as in 3/2", param_hint="--criteria")
        changes["dose_percent"], changes["distance_mm"] = (float(n.replace(",", ".")) for n in found.groups())
    if local is not None:
        changes["local"] = local
    if threshold is not None:
        changes["threshold_percent"] = threshold
    try:
        GammaCriteria.model_validate(changes)
    except ValidationError as error:
        problem = error.errors()[0]
        option = "--threshold" if problem["loc"] == ("threshold_percent",) else "--criteria"
        raise typer.BadParameter(f"{problem['loc'][0]}: {problem['msg']}", param_hint=option) from None
    return changes
