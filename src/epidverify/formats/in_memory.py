"""Plans and images that a script holds in memory, as further inputs beside those found in files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from epidverify.core.image import Acquisition, PortalImage, StoredImage
from epidverify.core.plan import Plan
from epidverify.core.source import SourceFile
from epidverify.formats.discovery import Inventory, plan_key

Source = Path | Plan | PortalImage


def paths_among(sources: Sequence[Source]) -> list[Path]:
    return [each for each in sources if not isinstance(each, Plan | PortalImage)]


def stored(image: PortalImage) -> StoredImage:
    """The image in the form that matching and measuring take."""
    return StoredImage(image.acquisition, partial(_itself, image))


def with_objects(inventory: Inventory, sources: Sequence[Source]) -> Inventory:
    """The inventory with the plans and images among `sources`.

    Copies are dropped, as among files: two copies of half a delivery must never add up to a whole one.
    """
    plans, images, copies = list(inventory.plans), list(inventory.images), list(inventory.duplicates)
    for each in sources:
        if isinstance(each, Plan):
            if same_plan := next((plan for plan in plans if plan_key(plan) == plan_key(each)), None):
                copies.append((each.source.name, same_plan.source.name))
            else:
                plans.append(each)
        elif isinstance(each, PortalImage):
            if same_image := next((image for image in images if _is_copy(each, image)), None):
                copies.append((each.acquisition.source.name, same_image.acquisition.source.name))
            else:
                images.append(stored(_named_apart(each, images)))
    return replace(inventory, plans=tuple(plans), images=tuple(images), duplicates=tuple(copies))


def _itself(image: PortalImage) -> PortalImage:
    return image


def _is_copy(image: PortalImage, other: StoredImage) -> bool:
    def anonymous(header: Acquisition) -> Acquisition:
        return replace(header, source=SourceFile(""), uid="")

    return anonymous(image.acquisition) == anonymous(other.acquisition) and np.array_equal(
        image.signal.values, other.load().signal.values
    )


def _named_apart(image: PortalImage, others: Sequence[StoredImage]) -> PortalImage:
    """Results and pairings know an image by its name, which no two files share."""
    source, taken = image.acquisition.source, {other.acquisition.source.name for other in others}
    own = source.name or "image"
    name = next(name for n in count(1) if (name := own if n == 1 else f"{own} ({n})") not in taken)
    return replace(image, acquisition=replace(image.acquisition, source=replace(source, name=name)))
