"""One linac and its panel, and the rule that a model serves only what it was commissioned for."""

import hashlib
from datetime import datetime
from typing import Final, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from epidverify.core.criteria import Criteria, Record
from epidverify.core.errors import MachineError
from epidverify.core.image import Acquisition, PanelType
from epidverify.core.plan import Beam, LeafLayer, Maker
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel
from epidverify.machine.offset import PanelOffset
from epidverify.machine.panel import PanelModel
from epidverify.machine.spread import Spread
from epidverify.machine.transit import SlabFit

FORMAT_VERSION: Final = 2
DISTANCE_TOLERANCE_MM = 20.0


class Mlc(Record):
    axis: Literal["x", "y"]
    boundaries_mm: tuple[tuple[float, ...], ...]
    # Known only where the boundaries do not tell the head.
    maker: Maker | None = None

    @classmethod
    def of(cls, beam: Beam) -> "Mlc | None":
        if not beam.layers:
            return None
        boundaries = tuple(tuple(layer.boundaries_mm.tolist()) for layer in beam.layers)
        return cls(axis=beam.layers[0].axis, boundaries_mm=boundaries, maker=beam.layers[0].maker)

    def closed_layers(self) -> tuple[LeafLayer, ...]:
        return tuple(
            LeafLayer(self.axis, np.array(mm), closed := np.zeros((2, len(mm) - 1)), closed, self.maker)
            for mm in self.boundaries_mm
        )

    def is_like(self, other: "Mlc") -> bool:
        if self.axis != other.axis or str(self) != str(other):
            return False
        return bool(np.allclose(np.hstack(self.boundaries_mm), np.hstack(other.boundaries_mm), atol=0.05))

    def __str__(self) -> str:
        return " and ".join(
            f"{len(mm) - 1} pairs from {mm[0]:.0f} to {mm[-1]:.0f} mm" for mm in self.boundaries_mm
        )


class CommissioningRecord(Record):
    """How well the images supported a calibration. Every result that rests on it repeats what is weak.

    `images` were fitted. Of those, `modulated_images` had moving leaves, and `misfit_images` fit poorly.
    They showed so many different `apertures`, where that was recorded.
    """

    images: int
    modulated_images: int
    misfit_images: int
    left_out_images: int
    failed_panel_checks: tuple[str, ...]
    apertures: int | None = None


class Calibration(Record):
    """What portal images added to a beam quality's model. A machine of format 1 has no `record`."""

    panel: PanelModel
    offset: PanelOffset = PanelOffset()
    spread: Spread = Spread()
    distances_mm: tuple[float, ...] = Field(min_length=1)
    simulated: bool = False
    record: CommissioningRecord | None = None


class QualityModel(Record):
    """`calibration` is absent while a quality has beam data but no images.

    `slab_fits` has one fit for each panel distance at which slabs were imaged.
    """

    commissioned_at: datetime
    software_version: str
    input_sha256: tuple[str, ...] = ()
    beam: BeamModel
    calibration: Calibration | None = None
    slab_fits: tuple[SlabFit, ...] | None = None

    @property
    def sha256(self) -> str:
        """Of the values that `machine.toml` stores, but for the slab fits, which no other result rests on."""
        return self.model_copy(update={"slab_fits": None}).whole_sha256

    @property
    def whole_sha256(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_none=True).encode()).hexdigest()

    def slab_fit(self, sid_mm: float) -> SlabFit | None:
        """The fit for this panel distance, whether or not it still `holds`."""
        nearest = min(self.slab_fits or (), key=lambda fit: abs(fit.distance_mm - sid_mm), default=None)
        return nearest if nearest and abs(nearest.distance_mm - sid_mm) <= DISTANCE_TOLERANCE_MM else None

    def holds(self, fit: SlabFit) -> bool:
        """False once the model of the bare panel that a slab fit rests on has been replaced."""
        return fit.quality_sha256 == self.sha256


class Machine(Record):
    """`qualities` is keyed by names such as 6x and 6fff. `mlc` is absent until a plan has shown it.

    `other_names` are the further names by which files know this linac.
    """

    format_version: Literal[1, 2]
    name: str
    other_names: tuple[str, ...] = ()
    panel: PanelType | None = None
    mlc: Mlc | None = None
    criteria: Criteria = Criteria()
    qualities: dict[str, QualityModel]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        pairs = len(self.mlc.boundaries_mm[0]) - 1 if self.mlc else 0
        for key, model in self.qualities.items():
            if key != str(BeamQuality.parse(key)):
                raise ValueError(f"write the quality '{key}' as {BeamQuality.parse(key)}")
            lists = [values for name, values in model.beam.leaves if "by_pair" in name]
            if set(map(len, lists)) - {0, pairs}:
                raise ValueError(f"{key}: a list by leaf pair must be empty or hold {pairs} values")
        return self

    def is_called(self, name: str) -> bool:
        return name.strip().casefold() in (own.strip().casefold() for own in (self.name, *self.other_names))

    def quality_for(self, *stated: BeamQuality | None) -> BeamQuality:
        """The one commissioned quality that agrees with all that the plan, the image and the user state."""
        claims = [quality for quality in stated if quality is not None]
        fitting = [
            quality
            for quality in map(BeamQuality.parse, self.qualities)
            if all(quality.admits(claim) for claim in claims)
        ]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            choices = " or ".join(map(str, fitting))
            raise MachineError(f"the files do not say whether the beam is {choices}: give --quality")
        asked = " and ".join(dict.fromkeys(map(str, claims)))
        raise MachineError(
            f"the beam is stated as {asked}, but the machine is commissioned for "
            f"{', '.join(self.qualities)}: commission that quality too"
        )

    def spread(self, quality: BeamQuality) -> Spread:
        calibration = self.qualities[str(quality)].calibration
        return calibration.spread if calibration else Spread()

    def calibration(self, quality: BeamQuality, acquisition: Acquisition) -> Calibration:
        calibration, name = self.qualities[str(quality)].calibration, acquisition.source.name
        if calibration is None:
            raise MachineError(f"{name}: {quality} has no panel calibration: commission it with images")
        if acquisition.panel != self.panel:
            raise MachineError(
                f"{name}: its panel ({acquisition.panel}) is not the commissioned one ({self.panel}): "
                "use that panel's machine"
            )
        if min(abs(acquisition.sid_mm - mm) for mm in calibration.distances_mm) > DISTANCE_TOLERANCE_MM:
            known = ", ".join(f"{mm:.0f}" for mm in calibration.distances_mm)
            raise MachineError(
                f"{name}: the panel was at {acquisition.sid_mm:.0f} mm, but {quality} is commissioned "
                f"at {known} mm: commission again, with the earlier images and one at this distance"
            )
        if calibration.simulated and not acquisition.simulated:
            raise MachineError(
                f"{name}: a real image, but {quality} was commissioned on simulated ones: "
                "commission it on real ones"
            )
        return calibration
