"""The options that several commands share, and what they turn into."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.formats.options import ReadOptions

_GAMMA, _READING, _MANY = "Gamma", "Where the files are silent", "Many jobs"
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

Quality = Annotated[
    str | None,
    typer.Option("--quality", help="The beam quality, as in 6x or 6fff.", rich_help_panel=_READING),
]
SetupBeams = Annotated[
    list[int] | None,
    typer.Option(
        "--setup-beam",
        help="A beam without MU that treats nobody. Repeat for more.",
        rich_help_panel=_READING,
    ),
]
ScaleFactor = Annotated[
    float | None,
    typer.Option(
        "--scale-factor",
        help="Elekta's pixel scale factor, for images that have none.",
        rich_help_panel=_READING,
    ),
]
ScaleFactors = Annotated[
    Path | None,
    typer.Option(
        "--scale-factors", help="A table with the columns file, scale_factor.", rich_help_panel=_READING
    ),
]
Inverted = Annotated[
    bool | None,
    typer.Option(
        "--inverted/--not-inverted",
        help="Whether a MOSAIQ re-export's pixels fall with dose.",
        rich_help_panel=_READING,
    ),
]
UnityCentre = Annotated[
    tuple[float, float] | None,
    typer.Option(
        "--unity-centre",
        metavar="COLUMN ROW",
        help="The pixel, counted from 0, on a Unity's beam axis.",
        rich_help_panel=_READING,
    ),
]
Pairings = Annotated[
    Path | None,
    typer.Option("--pairings", help="A table with the columns file, beam.", rich_help_panel=_READING),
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


def read_options(
    quality: str | None = None,
    setup_beams: list[int] | None = None,
    scale_factor: float | None = None,
    scale_factors: Path | None = None,
    inverted: bool | None = None,
    unity_centre: tuple[float, float] | None = None,
) -> ReadOptions:
    """A wrong option is a wrong command line. A table that cannot be read raises InputError."""
    from epidverify.formats.inputs import read_scale_factors

    try:
        stated = None if quality is None else BeamQuality.parse(quality)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--quality") from None
    if scale_factor is not None and not 0 < scale_factor < math.inf:
        raise typer.BadParameter("give a positive number", param_hint="--scale-factor")
    if unity_centre and not all(map(math.isfinite, unity_centre)):
        raise typer.BadParameter("give two numbers", param_hint="--unity-centre")
    return ReadOptions(
        setup_beams=tuple(setup_beams or ()),
        scale_factor=scale_factor,
        scale_factors=read_scale_factors(scale_factors) if scale_factors else {},
        quality=stated,
        inverted=inverted,
        unity_centre_pixel=unity_centre,
    )


def pairings_from(table: Path | None) -> dict[str, int]:
    from epidverify.formats.inputs import read_pairings

    return read_pairings(table) if table else {}
