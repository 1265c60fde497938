"""Sorting a beam's images into deliveries: repeats, interrupted parts and panel positions."""

import math
from collections.abc import Sequence
from datetime import timedelta
from itertools import pairwise

import numpy as np

from epidverify.core.beams import between_mu
from epidverify.core.errors import EpidVerifyError
from epidverify.core.image import Acquisition, StoredImage
from epidverify.core.plan import Beam
from epidverify.match.content import ContentSimilarity
from epidverify.match.ledger import time_of
from epidverify.match.result import Delivery
from epidverify.match.stops import OWN_SIMILARITY, shows_only

Parts = tuple[StoredImage, ...]

WHOLE_SIMILARITY = 0.9
MOST_PARTS = 4
_GAIN = 0.03
_SAME_PLACE_MM = 5.0
# Halfway between an image of the whole beam and one of the part's own stretch.
_LEAST_CONTRAST = 0.5
_HALVINGS = 9


def into_deliveries(
    beam: Beam, images: Sequence[StoredImage], content: ContentSimilarity | None, session: timedelta
) -> list[Parts]:
    """Oldest first. Working back from the latest, images are added only where they make up the beam."""
    left, deliveries = sorted(images, key=time_of), list[Parts]()
    while left:
        runs = (tuple(left[-count:]) for count in range(2, min(len(left), MOST_PARTS) + 1))
        parts = next((run for run in runs if make_up(beam, run, content, session)), (left[-1],))
        deliveries.insert(0, parts)
        del left[-len(parts) :]
    return deliveries


def make_up(beam: Beam, parts: Parts, content: ContentSimilarity | None, session: timedelta) -> bool:
    """Whether the images are the pieces of one interrupted delivery."""
    facts = [part.acquisition for part in parts]
    if not all(_one_session(a, b, session) and _same_place(a, b) for a, b in pairwise(facts)):
        return False
    # One image exported in two encodings escapes the search for copies, and must not be added to itself.
    if len({(part.uid, part.taken_at, part.meterset_mu) for part in facts}) < len(facts):
        return False
    metersets = [part.meterset_mu for part in facts if part.meterset_mu is not None]
    if len(metersets) == len(parts):
        planned, tolerance = beam.meterset_mu, max(1.0, 0.01 * beam.meterset_mu)
        miss = abs(sum(metersets) - planned)
        last_is_whole = abs(metersets[-1] - planned) <= min(tolerance, 0.01 * planned)
        if miss <= tolerance and miss < abs(max(metersets) - planned) and not last_is_whole:
            ends_mu = np.cumsum(metersets) * planned / sum(metersets)
            return not beam.is_modulated or _each_shows_its_part(beam, parts, ends_mu.tolist(), content)
        if all(part.meterset_trusted for part in facts):
            return False
    if content is None:
        return False
    try:
        whole = content.together(beam, parts)
        if whole < WHOLE_SIMILARITY:
            return False
        rests = [parts[:i] + parts[i + 1 :] for i in range(len(parts))]
        gains = [whole - content.together(beam, rest) for rest in rests]
        if min(gains) <= 0:
            return False
        ends_mu = _ends_by_level(beam, parts, content)
        # A few MU gain little, and would gain as much beside a whole delivery that was too low.
        return _each_shows_its_part(beam, parts, ends_mu, content) and all(
            content.shape(beam, parts) > content.shape(beam, rest)
            and shows_only(between_mu(beam, *stretch_mu), beam, [part], content)
            for part, rest, gain, stretch_mu in zip(parts, rests, gains, pairwise([0, *ends_mu]), strict=True)
            if gain < _GAIN
        )
    except EpidVerifyError:
        return False


def _each_shows_its_part(
    beam: Beam, parts: Parts, ends_mu: Sequence[float], content: ContentSimilarity | None
) -> bool:
    """Two whole deliveries at half the MU also add up to the beam, but each shows all of it."""
    if content is None or not (np.diff([0, *ends_mu]) > 0).all():
        return False
    try:
        for part, stretch_mu in zip(parts, pairwise([0, *ends_mu]), strict=True):
            stretch = between_mu(beam, *stretch_mu)
            if content.shape(stretch, [part]) < OWN_SIMILARITY:
                return False
            contrast = content.contrast(stretch, beam, part, parts)
            if contrast is not None and contrast <= _LEAST_CONTRAST:
                return False
    except EpidVerifyError:
        return False
    return True


def _ends_by_level(beam: Beam, parts: Parts, content: ContentSimilarity) -> list[float]:
    """The MU at which each part would have ended, for the share of the dose that it holds."""
    whole_level, ends_mu = content.level(beam, parts), []
    for count in range(1, len(parts)):
        share, low_mu, high_mu = content.level(beam, parts[:count]) / whole_level, 0.0, beam.meterset_mu
        for _ in range(_HALVINGS):
            middle_mu = (low_mu + high_mu) / 2
            is_short = content.share(between_mu(beam, 0, middle_mu), beam) < share
            low_mu, high_mu = (middle_mu, high_mu) if is_short else (low_mu, middle_mu)
        ends_mu.append((low_mu + high_mu) / 2)
    return [*ends_mu, beam.meterset_mu]


def with_positions_joined(beam: Beam, singles: Sequence[Parts], session: timedelta) -> list[Delivery]:
    """Oldest first. A field that runs off the panel takes in that session's latest at each other place."""
    left, deliveries = list(singles), list[Delivery]()
    while left:
        chosen = [left[-1]]
        latest = chosen[0][-1].acquisition
        for parts in () if _fits_on_panel(beam, latest) else reversed(left[:-1]):
            facts = parts[-1].acquisition
            new_place = not any(_same_place(facts, other[-1].acquisition) for other in chosen)
            if new_place and _one_session(facts, latest, session):
                chosen.insert(0, parts)
        deliveries.insert(0, Delivery(tuple(chosen)))
        left = [parts for parts in left if parts not in chosen]
    return deliveries


def order_is_unknown(latest: Parts, other: Parts) -> bool:
    times = (latest[-1].acquisition.taken_at, other[-1].acquisition.taken_at)
    return None in times or times[0] == times[1]


def _one_session(first: Acquisition, second: Acquisition, session: timedelta) -> bool:
    if (first.panel, first.machine_name) != (second.panel, second.machine_name):
        return False
    if first.taken_at is None or second.taken_at is None:
        return first.taken_at is second.taken_at
    return abs(first.taken_at - second.taken_at) <= session


def _same_place(first: Acquisition, second: Acquisition) -> bool:
    apart_mm = math.dist(first.panel_centre_mm, second.panel_centre_mm)
    return max(apart_mm, abs(first.sid_mm - second.sid_mm)) <= _SAME_PLACE_MM


def _fits_on_panel(beam: Beam, facts: Acquisition) -> bool:
    """Whether the rectangle about the open jaws and leaves, with its penumbra, lies on the panel."""
    spans = {"x": [-math.inf, math.inf], "y": [-math.inf, math.inf]}

    def narrow(axis: str, low: float, high: float) -> None:
        spans[axis] = [max(spans[axis][0], low - 5), min(spans[axis][1], high + 5)]

    for axis, jaws in (("x", beam.jaws_x_mm), ("y", beam.jaws_y_mm)):
        if jaws is not None:
            narrow(axis, jaws.min(), jaws.max())
    for layer in beam.layers:
        is_open = layer.bank2_mm > layer.bank1_mm
        if is_open.any():
            pairs = np.flatnonzero(is_open.any(axis=0))
            narrow(layer.axis, layer.bank1_mm[is_open].min(), layer.bank2_mm[is_open].max())
            narrow("y" if layer.axis == "x" else "x", *layer.boundaries_mm[[pairs[0], pairs[-1] + 1]])
    if not np.isfinite(list(spans.values())).all():
        return False
    corners = np.array([complex(x, y) for x in spans["x"] for y in spans["y"]])
    turned = corners[:, None] * np.exp(1j * np.radians(beam.collimator_deg)) - complex(*facts.panel_centre_mm)
    half_pixel_mm = facts.panel.pixel_mm * facts.sad_mm / facts.sid_mm / 2
    return bool(
        np.abs(turned.real).max() <= half_pixel_mm * facts.panel.columns
        and np.abs(turned.imag).max() <= half_pixel_mm * facts.panel.rows
    )
