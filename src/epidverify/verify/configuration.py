"""What every plan of a run is verified with."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from epidverify.convert.choice import Converters
from epidverify.core.criteria import Criteria
from epidverify.core.quality import BeamQuality
from epidverify.core.structures import BodyOptions
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.machine import Machine
from epidverify.verify.patient.files import PatientFiles
from epidverify.verify.result import MachineUsed

if TYPE_CHECKING:
    from epidverify.verify.drift import DriftReferences
    from epidverify.verify.reference import ReferenceDoses


@dataclass(frozen=True)
class Configuration:
    """With the defaults, it is the machine's analytic converter and its own criteria.

    Attributes
    ----------
    read
        What the user said where the files are silent.
    machine_used
        Where the machine came from, for the record.
    changed_criteria
        The user's, in place of the machine's.
    drift
        The day's open fields, by which the panel's drift is corrected.
    reference
        One patient's doses from the planning system, which then take the prediction's place in gamma.
    patient
        One plan's dose, structures and CT.
    body
        What the user said of the patient.
    remarks
        What else the user said that bears on the result.
    finds_detectable
        Whether to seek the smallest errors that each beam would have shown, which takes time.
    """

    machine: Machine
    read: ReadOptions = NO_OPTIONS
    converters: Converters = field(default_factory=Converters)
    machine_used: MachineUsed | None = None
    changed_criteria: Criteria | None = None
    drift: "DriftReferences | None" = None
    reference: "ReferenceDoses | None" = None
    remarks: tuple[str, ...] = ()
    finds_detectable: bool = True
    patient: PatientFiles = field(default_factory=PatientFiles)
    body: BodyOptions = field(default_factory=BodyOptions)

    @property
    def criteria(self) -> Criteria:
        return self.changed_criteria or self.machine.criteria

    @property
    def qualities(self) -> list[BeamQuality]:
        return list(map(BeamQuality.parse, self.machine.qualities))

    def analytic_only(self) -> "Configuration":
        return Configuration(self.machine, self.read)
