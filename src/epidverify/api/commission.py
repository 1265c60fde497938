"""The `commission` command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epidverify.api.inputs import find_inputs
from epidverify.commission import update
from epidverify.commission.images.fit import ImageFit, fit_images
from epidverify.commission.images.pairing import Pairing, Unused, pair_images
from epidverify.core.errors import InputError
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.folder import MACHINE_FILE, load_machine, save_machine
from epidverify.machine.machine import Machine
from epidverify.predict.dose import ISOCENTRE_PLANE, Phantom
from epidverify.report.commissioning import commissioning_page

MOST_IMAGES = 120


@dataclass(frozen=True)
class CommissionOptions:
    """`reference_gy` is the measured dose of 100 MU on the axis of the 100 mm square, in `phantom`."""

    read: ReadOptions = NO_OPTIONS
    pairings: Mapping[str, int] = field(default_factory=dict)
    reference_gy: float | None = None
    phantom: Phantom = ISOCENTRE_PLANE


@dataclass(frozen=True)
class Commissioning:
    machine: Machine
    image_fits: Mapping[BeamQuality, ImageFit]
    unused: tuple[Unused, ...]
    reports: tuple[Path, ...]


def commission(
    paths: Sequence[Path], out: Path, options: CommissionOptions | None = None, progress: Progress = silent
) -> Commissioning:
    """Fit each beam quality that the files show, and add it to the machine in `out`.

    Nothing is written unless every quality could be fitted.
    """
    options = options or CommissionOptions()
    existing = load_machine(out).machine if (out / MACHINE_FILE).exists() else None
    inventory, _ = find_inputs(paths, options.read, progress)
    if len(inventory.images) > MOST_IMAGES:
        raise InputError(f"{len(inventory.images)} images: commissioning takes at most {MOST_IMAGES} at once")
    progress("Matching images with beams", 0, 1)
    pairing = pair_images(inventory, options.pairings)
    _check_usable(pairing, paths, options)
    pairs = [pair for each in pairing.by_quality.values() for pair in each]
    names = [name for pair in pairs for name in (pair.image.acquisition.machine_name, pair.beam.machine_name)]
    machine = existing or update.new_machine(next(filter(None, names), out.resolve().name))
    machine = update.with_hardware(machine, [beam for plan in inventory.plans for beam in plan.beams], pairs)
    fits, reports = {}, {}
    for quality, own_pairs in pairing.by_quality.items():
        prior = update.prior_beam(machine, quality)
        if options.reference_gy is not None:
            prior = update.with_measured_dose(prior, options.reference_gy / 100, options.phantom)
        fit = fits[quality] = fit_images(own_pairs, quality, prior, update.prior_offset(machine), progress)
        sources = [plan.source for plan in inventory.plans] + [p.image.acquisition.source for p in own_pairs]
        hashes = [source.sha256 for source in sources]
        machine = update.with_quality(machine, quality, fit.beam, fit.calibration, hashes)
        progress("Writing the report", 0, 1)
        page = commissioning_page(machine, quality, fit, pairing.unused)
        reports[f"commissioning-{quality}.html"] = page.encode()
    save_machine(machine, out, reports)
    return Commissioning(machine, fits, tuple(pairing.unused), tuple(out / name for name in reports))


def _check_usable(pairing: Pairing, paths: Sequence[Path], options: CommissionOptions) -> None:
    if not pairing.by_quality and pairing.unused:
        raise InputError(f"no image can be used. {pairing.unused[0].file}: {pairing.unused[0].reason}")
    if not pairing.by_quality:
        raise InputError(f"{', '.join(map(str, paths))}: there is no portal image to commission from")
    if options.reference_gy is not None and len(pairing.by_quality) > 1:
        qualities = ", ".join(map(str, pairing.by_quality))
        raise InputError(
            f"--reference-dose is for one quality, but the files hold {qualities}: give each alone"
        )
