"""Which of the given plans may tell commissioning about the linac. An export often holds others' too."""

from collections.abc import Sequence

from epidverify.commission.images.pairing import Pair
from epidverify.core.plan import Plan
from epidverify.formats.beam_data import BeamData
from epidverify.formats.discovery import Inventory
from epidverify.machine.machine import Machine


def imaged_plans(plans: Sequence[Plan], pairs: Sequence[Pair]) -> list[Plan]:
    return [plan for plan in plans if any(pair.beam in plan.beams for pair in pairs)]


def used_plans(
    inventory: Inventory, pairs: Sequence[Pair], data: BeamData, machine: Machine | None
) -> list[Plan]:
    """The plans of the images and of the RT Doses, and with beam data those that are there to show the MLC.

    Where images say which linac this is, a plan without images must name that linac.
    """
    dosed = {dose.facts.plan_uid for dose in inventory.doses if dose.facts.source in data.sources}
    imaged = imaged_plans(inventory.plans, pairs)
    used = imaged + [plan for plan in inventory.plans if plan.uid in dosed and plan not in imaged]
    others = [plan for plan in inventory.plans if plan not in used]
    if not data:
        return used
    if not pairs and not (machine and machine.panel and not machine.mlc):
        return used + others
    if (machine and machine.mlc) or any(beam.layers for plan in used for beam in plan.beams):
        return used
    names = [pair.image.acquisition.machine_name for pair in pairs]
    names += [machine.name, *machine.other_names] if machine else []
    known = {name.strip().casefold() for name in names} - {""}
    return used + [p for p in others if any(b.machine_name.strip().casefold() in known for b in p.beams)]
