"""What the database keeps as JSON: a physicist's statements, and the request behind each version."""

from pydantic import Field

from epidverify.core.criteria import Record
from epidverify.core.quality import BeamQuality
from epidverify.formats.options import ReadOptions


class StatedReading(Record):
    """What a physicist says where the files are silent, as with the options of `verify`."""

    quality: str | None = Field(default=None, max_length=20)
    setup_beams: tuple[int, ...] = ()
    inverted: bool | None = None
    unity_centre: tuple[float, float] | None = None

    def options(self, scale_factors: dict[str, float] | None = None) -> ReadOptions:
        return ReadOptions(
            setup_beams=self.setup_beams,
            scale_factors=scale_factors or {},
            quality=BeamQuality.parse(self.quality) if self.quality else None,
            inverted=self.inverted,
            unity_centre_pixel=self.unity_centre,
        )


class Statements(Record):
    """A machine chosen by hand covers the `image_linacs` that were there to be seen, and no later ones."""

    reading: StatedReading = StatedReading()
    machine: str | None = None
    machine_chosen_by: str = ""
    image_linacs: tuple[str, ...] = ()
    times_asked: int = 0


class Input(Record):
    sha256: str
    title: str
    beam: int | None = None
    scale_factor: float | None = None


class Request(Record):
    """All that a result rests on but the machine's state. `remarks` go into the result."""

    plan_uid: str
    machine: str
    inputs: tuple[Input, ...]
    statements: Statements
    remarks: tuple[str, ...]
