"""For commissioning: sharing images among beams that look alike, by their level and their order in time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.match.deliveries import Parts
from epidverify.match.ledger import Slot

# An image's dose over a beam's, in units that need not be known.
Level = Callable[[Beam, Sequence[StoredImage]], float]
Ties = dict[tuple[Slot, ...], list[Parts]]

# Wide enough for ghosting at a few MU, and for a generic model's error.
_LEVEL_FACTOR = 1.2


def split_by_level(ties: Ties, level: Level, usual_level: float) -> Ties:
    """Tell the steps of an MU series apart, so that a repeat or a missed step does not shift the rest."""
    split: Ties = defaultdict(list)
    for tied, deliveries in ties.items():
        fitting = [
            tuple(slot for slot in tied if _close(level(slot.beam, parts), usual_level))
            for parts in deliveries
        ]
        usable = len({_aperture(slot.beam) for slot in tied}) == 1 and all(fitting)
        for parts, slots in zip(deliveries, fitting, strict=True):
            split[slots if usable else tied].append(parts)
    return split


def in_order(tied: tuple[Slot, ...], deliveries: list[Parts]) -> Iterator[tuple[Slot, Parts]]:
    """Each delivery with its beam, or nothing if the order leaves a choice that matters."""
    times = {parts[-1].acquisition.taken_at for parts in deliveries} - {None}
    one_each = len(times) == len(deliveries) == len(tied) and len({slot.plan for slot in tied}) == 1
    beams = [slot.beam for slot in tied]
    interchangeable = len({(_aperture(b), b.quality, b.meterset_mu, *b.gantry_deg) for b in beams}) == 1
    if one_each or interchangeable:
        for index, parts in enumerate(deliveries):
            yield tied[min(index, len(tied) - 1)], parts


def _close(level: float, usual: float) -> bool:
    return level > 0 and usual > 0 and abs(math.log(level / usual)) <= math.log(_LEVEL_FACTOR)


def _aperture(beam: Beam) -> tuple[bytes | None, ...]:
    banks = [bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm)]
    parts = [beam.cumulative_mu / beam.meterset_mu, beam.collimator_deg, beam.jaws_x_mm, beam.jaws_y_mm]
    return tuple(None if part is None else np.round(part, 4).tobytes() for part in (*parts, *banks))
