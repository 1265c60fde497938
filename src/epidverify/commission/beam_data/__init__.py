"""A beam model from the clinic's own beam data. docs/beam-data.md has the method."""

from epidverify.commission.beam_data.comparison import Comparisons, compare
from epidverify.commission.beam_data.fit import BeamDataFit, fit_beam_data

__all__ = ["BeamDataFit", "Comparisons", "compare", "fit_beam_data"]
