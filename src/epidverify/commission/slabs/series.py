"""Which images were taken through slabs, and through which. The plan says so, and never the image's level."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from epidverify.commission.images.pairing import Pair, Unused, pair_images
from epidverify.commission.slabs.plan import SLAB_PATIENT, is_closed, names_slabs, slabs_mm
from epidverify.core.errors import InputError
from epidverify.core.image import Acquisition
from epidverify.core.plan import Plan
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.machine.machine import Machine

# The panel's drive repeats its height better than this.
_SAME_DISTANCE_MM = 5.0


@dataclass(frozen=True, eq=False)
class SlabSeries:
    """The images of one slab plan, of which each open field has at least one."""

    plan: Plan
    quality: BeamQuality
    sid_mm: float
    pairs: tuple[Pair, ...]


def _is_slab_plan(plan: Plan) -> bool:
    return plan.patient.id == SLAB_PATIENT.id or any(names_slabs(beam.name) for beam in plan.beams)


def _is_slab_image(header: Acquisition) -> bool:
    return header.patient.id == SLAB_PATIENT.id or names_slabs(header.label)


def holds_slabs(inventory: Inventory) -> bool:
    """Whether there are images of slabs. Without their plan they would pass for open fields: that raises."""
    headers = [image.acquisition for image in inventory.images]
    if plans := [plan for plan in inventory.plans if _is_slab_plan(plan)]:
        uids, patients = {plan.uid for plan in plans}, {plan.patient.id for plan in plans}
        others = {plan.uid for plan in inventory.plans} - uids
        return any(
            _is_slab_image(each)
            or each.plan_uid in uids
            or (each.patient.id in patients and each.plan_uid not in others)
            for each in headers
        )
    for header in filter(_is_slab_image, headers):
        raise InputError(
            f"{header.source.name} is an image of the slab plan, which is not among the files: put the plan "
            "beside its images, and commission them in a run of their own"
        )
    return False


def slab_series(
    inventory: Inventory, pairings: Mapping[str, int], machine: Machine, chosen: BeamQuality | None
) -> tuple[list[SlabSeries], tuple[Unused, ...]]:
    """Each slab plan with its images, and why other files were not used."""
    for plan in inventory.plans:
        if not _is_slab_plan(plan):
            raise InputError(
                f"{plan.source.name} is no slab plan, but lies among images of slabs: commission the bare "
                "panel first, and then the slabs in a run of their own"
            )
        for beam in plan.beams:
            slabs_mm(beam)
    pairing = pair_images(inventory, pairings)
    unused, by_plan = list(pairing.unused), defaultdict(list)
    for quality, pairs in pairing.by_quality.items():
        for pair in pairs:
            if pair.plan_uid:
                by_plan[pair.plan_uid, quality].append(pair)
            else:
                unused.append(Unused(pair.image.acquisition.source.name, "it is of no beam of the slab plan"))
    plans, found = {plan.uid: plan for plan in inventory.plans}, list[SlabSeries]()
    for (uid, quality), paired in by_plan.items():
        pairs = _whole(plans[uid], paired, unused)
        distances_mm = sorted(pair.image.acquisition.sid_mm for pair in pairs)
        if distances_mm[-1] - distances_mm[0] > _SAME_DISTANCE_MM:
            raise InputError(
                f"{plans[uid].source.name}: its images were taken at {distances_mm[0]:.0f} to "
                f"{distances_mm[-1]:.0f} mm: give the images of one panel distance in each run"
            )
        series = SlabSeries(
            plans[uid],
            machine.quality_for(quality, chosen),
            round(distances_mm[len(pairs) // 2]),
            tuple(pairs),
        )
        if twin := next((each for each in found if each.quality == series.quality), None):
            both = f"{twin.plan.source.name} and {series.plan.source.name}"
            raise InputError(f"{both} are both slab plans of {quality}: give one in each run")
        found.append(series)
    if not found:
        cause = f" {unused[0].file}: {unused[0].reason}" if unused else ""
        raise InputError(f"no image of the slab plan can be used.{cause}")
    idle = [plan for plan in inventory.plans if all(plan is not each.plan for each in found)]
    return found, (*unused, *(Unused(plan.source.name, "no usable image is of this plan") for plan in idle))


def _whole(plan: Plan, pairs: list[Pair], unused: list[Unused]) -> list[Pair]:
    """The closed leaves' faint images may match no beam. The fit then keeps the generic value for leakage."""
    missing = [beam for beam in plan.beams if all(pair.beam is not beam for pair in pairs)]
    if needed := [beam.name for beam in missing if not is_closed(beam)]:
        cause = f". Not used: {unused[0].file}: {unused[0].reason}" if unused else ""
        raise InputError(
            f"{plan.source.name}: the fit needs an image of every open field, and has none of "
            f"{', '.join(needed)}{cause}"
        )
    lone = [pair for pair in pairs if missing and is_closed(pair.beam)]
    unused += [Unused(p.image.acquisition.source.name, f"{missing[0].name} has no image") for p in lone]
    return [pair for pair in pairs if pair not in lone]
