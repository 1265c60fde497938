"""Which stretch of a beam an image shows, where the beam stopped and the header has no MU."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from scipy.optimize import brentq

from epidverify.core.beams import between_mu
from epidverify.core.errors import EpidVerifyError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.match.content import ContentSimilarity
from epidverify.match.result import Stretch

OWN_SIMILARITY = 0.85
# Without this lead in shape over the whole beam, an image may as well be all of it at a low output.
_CLEAR_LEAD = 0.05
_LEAST_MU, _RESOLUTION_MU = 0.1, 0.01


def shows_only(stretch: Beam, beam: Beam, images: Sequence[StoredImage], content: ContentSimilarity) -> bool:
    """Whether the images have the shape of this stretch, and clearly not that of the whole beam."""
    return content.shape(stretch, images) >= max(OWN_SIMILARITY, content.shape(beam, images) + _CLEAR_LEAD)


def stretches(
    beam: Beam, deliveries: Sequence[Sequence[StoredImage]], content: ContentSimilarity | None
) -> Iterator[Stretch | None]:
    """For each delivery, oldest first, its stretch if it stopped: from 0 MU, or from the stop before it."""
    stretch: Stretch | None = None
    for images in deliveries:
        resumed_mu, stretch = stretch[1] if stretch else None, None
        if content and content.absolute:
            with suppress(EpidVerifyError):
                starts_mu = (0.0,) if resumed_mu is None else (0.0, resumed_mu)
                stretch = _best_stretch(beam, images, starts_mu, content)
        yield stretch


def _best_stretch(
    beam: Beam, images: Sequence[StoredImage], starts_mu: Sequence[float], content: ContentSimilarity
) -> Stretch | None:
    if content.shape(beam, images) + _CLEAR_LEAD > 1:
        return None
    scores = {}
    for start_mu in starts_mu:
        if (end_mu := _end_mu(beam, images, start_mu, content)) is not None:
            part = between_mu(beam, start_mu, end_mu)
            if shows_only(part, beam, images, content):
                scores[start_mu, end_mu] = content.together(part, images)
    return max(scores, key=scores.__getitem__, default=None)


def _end_mu(
    beam: Beam, images: Sequence[StoredImage], start_mu: float, content: ContentSimilarity
) -> float | None:
    """Where the beam would have stopped, for the dose that the images hold."""

    @cache
    def excess(end_mu: float) -> float:
        return content.filled(between_mu(beam, start_mu, end_mu), images) - 1

    low_mu, high_mu = start_mu + _LEAST_MU, beam.meterset_mu
    if low_mu >= high_mu or not excess(low_mu) < 0 < excess(high_mu):
        return None
    return float(brentq(excess, low_mu, high_mu, xtol=_RESOLUTION_MU))
