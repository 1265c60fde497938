"""The options that say what the files leave open, declared once for every command that reads files."""

import functools
import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.formats.options import ReadOptions

Command = Callable[..., None]


def _option(flag: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, help=text, metavar=metavar, rich_help_panel="Where the files are silent")


@dataclass(frozen=True)
class Reading:
    """What the user typed. A field added here becomes an option of each command with `reading_options`."""

    quality: Annotated[str | None, _option("--quality", "The beam quality, as in 6x or 6fff.")] = None
    setup_beam: Annotated[
        list[int] | None, _option("--setup-beam", "A beam without MU that treats nobody. Repeat for more.")
    ] = None
    scale_factor: Annotated[
        float | None, _option("--scale-factor", "Elekta's pixel scale factor, for images that have none.")
    ] = None
    scale_factors: Annotated[
        Path | None, _option("--scale-factors", "A table with the columns file, scale_factor.")
    ] = None
    inverted: Annotated[
        bool | None,
        _option("--inverted/--not-inverted", "Whether a MOSAIQ re-export's pixels fall with dose."),
    ] = None
    unity_centre: Annotated[
        tuple[float, float] | None,
        _option("--unity-centre", "The pixel, counted from 0, on a Unity's beam axis.", "COLUMN ROW"),
    ] = None
    pairings: Annotated[Path | None, _option("--pairings", "A table with the columns file, beam.")] = None

    def options(self) -> ReadOptions:
        """A wrong option is a wrong command line. A table that cannot be read raises InputError."""
        from epidverify.formats.inputs import read_scale_factors

        quality = parsed_quality(self.quality)
        if self.scale_factor is not None and not 0 < self.scale_factor < math.inf:
            raise typer.BadParameter("give a positive number", param_hint="--scale-factor")
        if self.unity_centre and not all(map(math.isfinite, self.unity_centre)):
            raise typer.BadParameter("give two numbers", param_hint="--unity-centre")
        return ReadOptions(
            setup_beams=tuple(self.setup_beam or ()),
            scale_factor=self.scale_factor,
            scale_factors=read_scale_factors(self.scale_factors) if self.scale_factors else {},
            quality=quality,
            inverted=self.inverted,
            unity_centre_pixel=self.unity_centre,
        )

    def beam_numbers(self) -> dict[str, int]:
        """The table of `--pairings`, by file name."""
        from epidverify.formats.inputs import read_pairings

        return read_pairings(self.pairings) if self.pairings else {}


NOT_GIVEN = Reading()


def reading_options(
    only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Show a command's parameter `reading` to typer as the fields of `Reading`, in its place.

    `only` and `without` name fields, for a command that has no use for all of them.
    """
    fields = [
        field
        for name, field in inspect.signature(Reading).parameters.items()
        if name in (only or [name]) and name not in without
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_fields(**typed: Any) -> None:
            reading = Reading(**{field.name: typed.pop(field.name) for field in fields})
            command(**typed, reading=reading)

        own = inspect.signature(command).parameters.values()
        shown = [
            each for parameter in own for each in (fields if parameter.name == "reading" else [parameter])
        ]
        vars(with_fields)["__signature__"] = inspect.Signature(shown)
        with_fields.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
        return with_fields

    return decorate


def parsed_quality(text: str | None) -> BeamQuality | None:
    """The value of `--quality`."""
    try:
        return None if text is None else BeamQuality.parse(text)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--quality") from None
