"""What the user can say where the files are silent."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from epidverify.core.quality import BeamQuality


@dataclass(frozen=True)
class ReadOptions:
    """What the user knows and the files leave open. It never overrides what a file states.

    Parameters
    ----------
    setup_beams
        The numbers of beams without MU that treat nobody.
    scale_factor
        Elekta's pixel scale factor, for the images that neither a tag nor `scale_factors` covers.
    scale_factors
        Elekta's pixel scale factor, by file name.
    quality
        The beam quality, where a file states none or does not say whether the beam is flattened.
    inverted
        Whether the pixels of a MOSAIQ re-export fall with dose.
    unity_centre_pixel
        The column and row, counted from 0, where a Unity's beam axis meets the stored image.

    Examples
    --------
    >>> options = epidverify.ReadOptions(quality=epidverify.BeamQuality.parse("6x"))
    >>> str(epidverify.read_plan("export", options).beams[0].quality)
    '6x'
    """

    setup_beams: Collection[int] = ()
    scale_factor: float | None = None
    scale_factors: Mapping[str, float] = field(default_factory=dict)
    quality: BeamQuality | None = None
    inverted: bool | None = None
    unity_centre_pixel: tuple[float, float] | None = None

    def settled(self, stated: BeamQuality | None) -> BeamQuality | None:
        """A file's beam quality, completed by the user's where the two agree."""
        if self.quality and (stated is None or (stated.fff is None and stated.admits(self.quality))):
            return self.quality
        return stated


NO_OPTIONS = ReadOptions()


def entry_for(name: str, entries: Iterable[str]) -> str | None:
    """The table entry for a file: the longest that ends its path, in any case and with either slash."""
    path = _tail(name)
    return max((entry for entry in entries if path.endswith(_tail(entry))), key=len, default=None)


@lru_cache(maxsize=2**14)
def _tail(path: str) -> str:
    # A Mac stores accents apart from their letters, and pasted names bring non-breaking spaces.
    path = unicodedata.normalize("NFKC", path)
    return "/" + path.strip().replace("\\", "/").removeprefix("./").lstrip("/").casefold()
