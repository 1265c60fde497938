"""Beam qualities."""

import re
from dataclasses import dataclass

from epidverify.core.errors import InputError

_QUALITY = r"0?([1-9][0-9]?(?:[.,][0-9]{1,3})?)\s*+(x|mv)?[\s_-]*(fff)?"


@dataclass(frozen=True)
class BeamQuality:
    """A photon beam's energy and filter. A machine has one model for each quality.

    Parameters
    ----------
    energy_mv
        The nominal energy.
    fff
        True without a flattening filter, False with one, and None where a file does not say.

    Examples
    --------
    >>> epidverify.BeamQuality.parse("6X-FFF")
    BeamQuality(energy_mv=6.0, fff=True)
    """

    energy_mv: float
    fff: bool | None

    @classmethod
    def parse(cls, text: str) -> "BeamQuality":
        """Read `6x`, `6 MV`, `6fff` or `6X-FFF`."""
        found = re.fullmatch(_QUALITY, text.strip(), re.IGNORECASE)
        if not found or not (found[2] or found[3]):
            raise InputError(f"'{text}' is not a beam quality: write it as 6x or 6fff")
        return cls(float(found[1].replace(",", ".")), bool(found[3]))

    def admits(self, other: "BeamQuality") -> bool:
        """Whether nothing that the two state sets them apart."""
        same_filter = self.fff is None or other.fff is None or self.fff == other.fff
        return self.energy_mv == other.energy_mv and same_filter

    def __str__(self) -> str:
        return f"{self.energy_mv:g}" + {True: "fff", False: "x", None: " MV"}[self.fff]
