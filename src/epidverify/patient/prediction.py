"""The prediction of one beam's transit image, and its file.

It holds all that is needed to say what changed in a fraction, so the CT is read once for a course.
"""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np
from pydantic import Field

from epidverify import __version__
from epidverify.core.arrays import Floats, read_only
from epidverify.core.checks import Value
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average, interpolate
from epidverify.machine.machine import Machine
from epidverify.patient.portal_dose import Standing
from epidverify.patient.scatter import SCATTER_CELLS
from epidverify.patient.scatter_network import shipped_network
from epidverify.storage import staged_folder

FORMAT_VERSION: Final = 1
# The patient's shifts for which the change is stored, along each axis. 0 lies between them.
SHIFTS_MM = (-15.0, -10.0, -5.0, 5.0, 10.0, 15.0)
# The code of the doubt about a body that was filled with water.
NO_CT = "no_ct"
# Around the field there is only the head's scatter and leakage, for which these pixels do.
SURROUND = Grid(-252.0, -252.0, 8.0, 8.0, 64, 64)
# Ten times the maps of the largest field.
_MOST_BYTES = 60_000_000
# The steps in which the maps are stored. Doses are stored in 1/2¹⁵ of their maximum.
_STEPS = {"thickness_mm": 0.1, "per_mm": 2e-6, "log_shifts": 1e-3, "unsure": 0.01}


class Origin(Record):
    """What a prediction came from. A stored one is good for as long as its origin equals the present one.

    `files` are hashes, or any other text that tells one body from another, by their role.
    """

    software_version: str
    beam_sha256: str
    quality_sha256: str
    slab_fit_sha256: str | None
    network_sha256: str
    sid_mm: int
    files: dict[str, str]

    @classmethod
    def of(
        cls, beam: Beam, machine: Machine, quality: BeamQuality, sid_mm: float, files: Mapping[str, str]
    ) -> "Origin":
        tracks = [beam.cumulative_mu, beam.gantry_deg, beam.collimator_deg, beam.jaws_x_mm, beam.jaws_y_mm]
        tracks += [
            mm for layer in beam.layers for mm in (layer.boundaries_mm, layer.bank1_mm, layer.bank2_mm)
        ]
        facts = beam.sad_mm, beam.isocentre_mm, beam.couch_deg, beam.patient_position
        digest = hashlib.sha256(json.dumps([*facts, [layer.axis for layer in beam.layers]]).encode())
        for track in tracks:
            digest.update(b"none" if track is None else track.tobytes())
        fit = machine.qualities[str(quality)].slab_fit(sid_mm)
        return cls(
            software_version=__version__,
            beam_sha256=digest.hexdigest(),
            quality_sha256=machine.qualities[str(quality)].sha256,
            slab_fit_sha256=hashlib.sha256(fit.model_dump_json().encode()).hexdigest() if fit else None,
            network_sha256=shipped_network().sha256,
            sid_mm=round(sid_mm),
            files=dict(sorted(files.items())),
        )

    @property
    def key(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class Doubt(Record):
    """Something that makes a prediction less sure. docs/transit-prediction.md lists the codes."""

    code: str
    text: str
    values: dict[str, Value] = Field(default_factory=dict)


class IsocentreDose(Record):
    """One fraction of the beam at the isocentre, by the water kernel along the central ray.

    `per_mm` is the share by which the dose changes for one more mm of water before the isocentre, which is
    negative beyond the build-up. `upstream_share` of the central ray's thickness lies there. The isocentre
    `is_in_field` if its fluence is at least a third of the beam's highest. If it is not, all but `gy`
    are of the brightest ray, in the same plane.
    """

    gy: float
    per_mm: float
    depth_mm: float
    upstream_share: float
    is_in_field: bool


class PredictionFacts(Record):
    """`network_share` of the scatter came from the network, and the rest from the physical model.

    `couch` says where the couch came from. `notes` say what the body's density rests on.
    """

    format_version: Literal[1] = FORMAT_VERSION
    origin: Origin
    standing: Standing
    network_share: float
    couch: Literal["structures", "ct", "commissioned", "none"]
    isocentre: IsocentreDose
    doubts: tuple[Doubt, ...] = ()
    notes: tuple[str, ...] = ()
    field: Grid
    maps: Grid

    @property
    def can_pass(self) -> bool:
        """A generic model errs by as much as the limits allow, so agreement with it proves nothing."""
        return self.standing == "commissioned"


@dataclass(frozen=True, eq=False)
class TransitPrediction:
    """One beam's portal dose behind the patient. The methods give each quantity on any grid.

    `field_gy` and `surround_gy` hold the dose with nothing in the beam and the primary, in and around the
    field. `scatter_gy` holds the scatter and its change for each mm of water. The other arrays lie on
    `facts.maps`, and are means over the gantry angles, weighted by the primary. `log_shifts` is the
    logarithm of the primary's factor, by patient axis and SHIFTS_MM.
    """

    facts: PredictionFacts
    field_gy: Floats
    surround_gy: Floats
    scatter_gy: Floats
    thickness_mm: Floats
    per_mm: Floats
    log_shifts: Floats
    unsure: Floats

    def __post_init__(self) -> None:
        maps = self.facts.maps.shape
        shapes = dict.fromkeys(_STEPS, maps) | {
            "field_gy": (2, *self.facts.field.shape),
            "surround_gy": (2, *SURROUND.shape),
            "scatter_gy": (2, *SCATTER_CELLS.shape),
            "log_shifts": (3, len(SHIFTS_MM), *maps),
        }
        for name, shape in shapes.items():
            values = read_only(getattr(self, name), np.float32)
            if values.shape != shape or not np.isfinite(values).all():
                raise ValueError(f"{name} does not fill its grid with numbers")
            object.__setattr__(self, name, values)

    def expected(self, grid: Grid) -> Dose:
        """What `portal_dose` should make of the image."""
        return Dose(grid, self.primary(grid).gy + self.scatter(grid).gy)

    def without_patient(self, grid: Grid) -> Dose:
        """With nothing in the beam, not even the couch."""
        return self._joined(0, grid)

    def primary(self, grid: Grid) -> Dose:
        return self._joined(1, grid)

    def scatter(self, grid: Grid) -> Dose:
        return Dose(grid, interpolate(self.scatter_gy[0], SCATTER_CELLS, grid))

    def thickness_on(self, grid: Grid) -> Floats:
        """Of patient and couch, in mm of water."""
        return interpolate(self.thickness_mm, self.facts.maps, grid)

    def unsure_on(self, grid: Grid) -> Floats:
        """The share of the primary whose rays are in doubt."""
        return interpolate(self.unsure, self.facts.maps, grid)

    def gy_per_mm(self, grid: Grid) -> Floats:
        """The change of the expected dose for one more mm of water, the scatter's gain included."""
        primary = self.primary(grid).gy * interpolate(self.per_mm, self.facts.maps, grid)
        return primary + interpolate(self.scatter_gy[1], SCATTER_CELLS, grid)

    def shift_factor(self, grid: Grid, shift_mm: tuple[float, float, float]) -> Floats:
        """The primary's factor for a patient who lies this far along DICOM's x, y and z, up to 15 mm each.

        The factors of the three axes are multiplied, which is not exact where an edge runs aslant.
        """
        middle = len(SHIFTS_MM) // 2
        knots_mm = np.insert(SHIFTS_MM, middle, 0)
        weights = [[np.interp(mm, knots_mm, one) for one in np.eye(len(knots_mm))] for mm in shift_mm]
        log_factor = np.tensordot(np.delete(weights, middle, axis=1).astype(np.float32), self.log_shifts, 2)
        return interpolate(np.exp(log_factor), self.facts.maps, grid)

    def _joined(self, part: int, grid: Grid) -> Dose:
        field = self.facts.field
        covered = area_average(np.ones(field.shape, np.float32), field, grid)
        around = interpolate(self.surround_gy[part], SURROUND, grid) * (1 - covered)
        return Dose(grid, area_average(self.field_gy[part], field, grid) + around)

    def save(self, path: Path) -> None:
        """Write a zip of whole numbers, as differences along each row, which compress well."""
        arrays: dict[str, Floats] = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        stored: dict[str, Any] = {"facts": np.frombuffer(self.facts.model_dump_json().encode(), np.uint8)}
        for name, values in arrays.items():
            largest = np.abs(values).max(axis=(-2, -1), keepdims=True).clip(1e-30)
            step = np.array(_STEPS[name], np.float32) if name in _STEPS else largest / (2**15 - 1)
            whole = np.rint(values / step).clip(1 - 2**15, 2**15 - 1).astype(np.int16)
            stored |= {name: np.diff(whole, prepend=np.int16(0)), f"{name}_step": step}
        with staged_folder(path.parent) as stage, (stage / path.name).open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **stored)

    @classmethod
    def load(cls, path: Path) -> "TransitPrediction":
        """Raises an InputError for a file that is damaged, or is of a later format."""
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise ValueError("it is too large")
            with np.load(io.BytesIO(path.read_bytes())) as stored:
                if sum(member.file_size for member in stored.zip.infolist()) > _MOST_BYTES:
                    raise ValueError("it is too large")
                facts = json.loads(stored["facts"].tobytes())
                if facts["format_version"] > FORMAT_VERSION:
                    raise InputError(
                        f"{path}: this prediction is from a later epidverify: upgrade to read it"
                    )
                arrays = [
                    np.cumsum(stored[each.name], axis=-1, dtype=np.int16) * stored[f"{each.name}_step"]
                    for each in fields(cls)[1:]
                ]
            return cls(PredictionFacts.model_validate(facts), *arrays)
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{path}: not a whole transit prediction: delete it, and predict again"
            ) from error
