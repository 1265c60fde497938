"""What the database keeps as JSON: a physicist's statements, and the request behind each version."""

import re

from pydantic import Field

from epidverify.clinic.store.folder import safe_name
from epidverify.clinic.store.tables import File
from epidverify.core.checks import Check
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.core.structures import DEFAULT_TABLE, BodyOptions, DensityTable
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

    def __str__(self) -> str:
        parts = [
            self.quality and f"the beam quality is {self.quality}",
            self.setup_beams and f"the setup beams are {', '.join(map(str, self.setup_beams))}",
            self.inverted is not None and f"MOSAIQ pixels {'fall' if self.inverted else 'rise'} with dose",
            self.unity_centre and "Unity's axis is at column {:g}, row {:g}".format(*self.unity_centre),
        ]
        return "; ".join(str(part) for part in parts if part) or "nothing"


class StatedReference(Record):
    """Gamma is to be taken against the planning system's doses. The lengths serve files that state none."""

    ssd_mm: float | None = Field(default=None, gt=0, lt=10_000)
    depth_mm: float | None = Field(default=None, gt=0, lt=10_000)

    def __str__(self) -> str:
        lengths = [
            f", {name} {mm:g} mm" for name, mm in (("SSD", self.ssd_mm), ("depth", self.depth_mm)) if mm
        ]
        return "the planning system's doses" + "".join(lengths)


class StatedBody(Record):
    """What a physicist says of the patient. Each of `densities` reads as in "Lung = 0.25"."""

    body: str | None = Field(default=None, max_length=64)
    densities: tuple[str, ...] = ()

    def options(self, table: DensityTable = DEFAULT_TABLE) -> BodyOptions:
        densities = {}
        for entry in self.densities:
            name, _, value = (part.strip() for part in entry.rpartition("="))
            if not name or name in densities or not re.fullmatch(r"[0-9]*[.,]?[0-9]+", value):
                raise InputError(f"“{entry}”: give each structure once, with its density, as in Lung = 0.25")
            densities[name] = float(value.replace(",", "."))
        return BodyOptions(self.body and self.body.strip(), densities, table)

    def __str__(self) -> str:
        return "; ".join([*[f"the body is {self.body}"] * bool(self.body), *self.densities]) or "nothing"


class Statements(Record):
    """A machine chosen by hand covers the `image_linacs` that were there to be seen, and no later ones."""

    reading: StatedReading = StatedReading()
    machine: str | None = None
    machine_chosen_by: str = ""
    image_linacs: tuple[str, ...] = ()
    times_asked: int = 0
    reference: StatedReference | None = None
    correct_drift: bool = False
    patient: StatedBody = StatedBody()


class Input(Record):
    """`names` are given for a log, which is read under them."""

    sha256: str
    title: str
    beam: int | None = None
    scale_factor: float | None = None
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, file: File) -> "Input":
        names = (file.name, *file.facts.get("twin", ())) if file.kind == "log" else ()
        return cls(
            sha256=file.sha256,
            title=file.title,
            beam=file.paired_beam,
            scale_factor=file.scale_factor,
            names=tuple(map(safe_name, names)),
        )


class Request(Record):
    """All that a result rests on but the machine's state. `remarks` and `checks` go into the result.

    `references` are the planning system's doses with their plans, and `open_fields` correct the drift.
    """

    plan_uid: str
    machine: str
    inputs: tuple[Input, ...]
    statements: Statements
    remarks: tuple[str, ...]
    references: tuple[Input, ...] = ()
    open_fields: tuple[Input, ...] = ()
    checks: tuple[Check, ...] = ()
