"""Portal images and the facts of their acquisition."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from epidverify.core.plan import Patient
from epidverify.core.planes import Signal
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile

# CU images keep the beam's profile; both kinds of counts are flattened by the flood field.
SignalUnit = Literal["CU", "varian-counts", "elekta-counts"]


@dataclass(frozen=True)
class PanelType:
    """A panel as it is read out. `pixel_mm` is measured on the panel."""

    rows: int
    columns: int
    pixel_mm: float
    signal_unit: SignalUnit

    def __str__(self) -> str:
        return f"{self.columns}×{self.rows} pixels of {self.pixel_mm:g} mm in {self.signal_unit}"


@dataclass(frozen=True)
class Setting:
    """Where gantry, collimator and jaws stood at the end of one exposure."""

    gantry_deg: float | None = None
    collimator_deg: float | None = None
    jaws_x_mm: tuple[float, float] | None = None
    jaws_y_mm: tuple[float, float] | None = None


@dataclass(frozen=True)
class Acquisition:
    """What an image's header says. A value is None where it is absent or known to be a placeholder.

    `meterset_trusted` is false on linacs whose header MU can be far from the MU delivered.
    An arc's `gantry_deg` is its last angle. `panel_centre_mm` is scaled to the isocentre.
    Of an image of several exposures, the MU are their sum, and the angles and jaws are the last one's.
    `exposures_mu` has each exposure's own MU, on linacs that write what was delivered.
    `energy_from_user` is true where `quality` rests on the user's word alone.
    `given_to_plan_uid` is the plan for whose beam the user paired the image, whatever `plan_uid` says.
    """

    source: SourceFile
    uid: str
    panel: PanelType
    sid_mm: float
    sad_mm: float = 1000.0
    patient: Patient = Patient()  # noqa: RUF009  (frozen)
    study_uid: str = ""
    machine_name: str = ""
    taken_at: datetime | None = None
    quality: BeamQuality | None = None
    plan_uid: str | None = None
    beam_number: int | None = None
    meterset_mu: float | None = None
    meterset_trusted: bool = False
    gantry_deg: float | None = None
    collimator_deg: float | None = None
    jaws_x_mm: tuple[float, float] | None = None
    jaws_y_mm: tuple[float, float] | None = None
    simulated: bool = False
    label: str = ""
    panel_centre_mm: tuple[float, float] = (0.0, 0.0)
    earlier_settings: tuple[Setting, ...] = ()
    exposures_mu: tuple[float | None, ...] = ()
    energy_from_user: bool = False
    given_to_plan_uid: str | None = None

    @property
    def settings(self) -> tuple[Setting, ...]:
        """Of each exposure, in order."""
        last = Setting(self.gantry_deg, self.collimator_deg, self.jaws_x_mm, self.jaws_y_mm)
        return *self.earlier_settings, last


@dataclass(frozen=True, eq=False)
class PortalImage:
    """One integrated image, on the panel's own pixels, placed where its header puts the panel."""

    acquisition: Acquisition
    signal: Signal


@dataclass(frozen=True, eq=False)
class StoredImage:
    """An image whose pixels stay on disk until `load` is called, which may raise InputError."""

    acquisition: Acquisition
    load: Callable[[], PortalImage]
