"""The options for doses from outside: `verify`'s reference, `train`'s targets and arrays' factors."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from epidverify.verify.reference import ReferenceOptions

_REFERENCE, _TARGETS = "The planning system's dose", "Measured or calculated targets"
_SSD_HELP, _DEPTH_HELP = (f"The {name} in mm, for files that state none." for name in ("SSD", "depth"))


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1e6:
        raise typer.BadParameter(
            "give a positive number" + ("" if math.isnan(value) else ", under a million")
        )
    return value


ArrayFactor = Annotated[
    float | None,
    typer.Option(
        "--array-factor", callback=_positive, help="Gy for each count, for arrays with no dose calibration."
    ),
]

Reference = Annotated[
    list[Path] | None,
    typer.Option(
        "--reference",
        metavar="PATH",
        help="Compare with these doses instead of the prediction: RT Doses with their plan, or Monaco or XiO "
        "planes. Repeat for more.",
        rich_help_panel=_REFERENCE,
    ),
]
ReferenceSsd = Annotated[
    float | None,
    typer.Option("--reference-ssd", "--ssd", callback=_positive, help=_SSD_HELP, rich_help_panel=_REFERENCE),
]
ReferenceDepth = Annotated[
    float | None,
    typer.Option(
        "--reference-depth", "--depth", callback=_positive, help=_DEPTH_HELP, rich_help_panel=_REFERENCE
    ),
]
ReferenceTable = Annotated[
    Path | None,
    typer.Option(
        "--reference-table", help="A table with the columns file, plan, beam.", rich_help_panel=_REFERENCE
    ),
]

Targets = Annotated[
    list[Path] | None,
    typer.Option(
        "--targets",
        metavar="PATH",
        help="Train on these array files or planning-system doses and not on the prediction. Repeatable.",
        rich_help_panel=_TARGETS,
    ),
]
TargetSsd = Annotated[
    float | None,
    typer.Option("--target-ssd", "--ssd", callback=_positive, help=_SSD_HELP, rich_help_panel=_TARGETS),
]
TargetDepth = Annotated[
    float | None,
    typer.Option("--target-depth", "--depth", callback=_positive, help=_DEPTH_HELP, rich_help_panel=_TARGETS),
]
TargetTable = Annotated[
    Path | None,
    typer.Option(
        "--target-table",
        help="A table with the columns file, image or file, plan, beam.",
        rich_help_panel=_TARGETS,
    ),
]


def require_paths(option: str, paths: Sequence[Path] | None, *others: object) -> None:
    """An option that describes doses would be passed over in silence without them."""
    if not paths and any(other is not None for other in others):
        raise typer.BadParameter(
            f"an SSD, depth, factor or table describes the doses of {option}: give it too"
        )


def reference_options(
    paths: Sequence[Path] | None, ssd_mm: float | None, depth_mm: float | None, table: Path | None
) -> "ReferenceOptions | None":
    require_paths("--reference", paths, ssd_mm, depth_mm, table)
    if not paths:
        return None
    from epidverify.verify.reference import ReferenceOptions

    return ReferenceOptions(tuple(paths), ssd_mm, depth_mm, table)
