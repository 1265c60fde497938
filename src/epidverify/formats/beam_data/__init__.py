"""A clinic's tank scans, output factors and open-field doses. docs/beam-data.md has the formats."""

from epidverify.formats.beam_data.measurements import (
    BeamData,
    DepthDose,
    LeafReadings,
    OpenField,
    Outputs,
    Profile,
)
from epidverify.formats.beam_data.open_doses import DoseSetup
from epidverify.formats.beam_data.search import find_beam_data

__all__ = [
    "BeamData",
    "DepthDose",
    "DoseSetup",
    "LeafReadings",
    "OpenField",
    "Outputs",
    "Profile",
    "find_beam_data",
]
