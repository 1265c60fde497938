"""The `commission` command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epidverify.api.inputs import find_inputs
from epidverify.commission import update
from epidverify.commission.beam_data import BeamDataFit, stage
from epidverify.commission.images.fit import ImageFit, fit_images
from epidverify.commission.images.pairing import Pairing, Unused, pair_images
from epidverify.core.errors import InputError
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.formats.beam_data import BeamData, DoseSetup, find_beam_data
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.folder import MACHINE_FILE, load_machine, save_machine
from epidverify.machine.machine import Machine
from epidverify.predict.dose import ISOCENTRE_PLANE, Phantom
from epidverify.report.commissioning import commissioning_page
from epidverify.report.commissioning_beam_data import beam_data_page

MOST_IMAGES = 120


@dataclass(frozen=True)
class CommissionOptions:
    """`reference_gy` is the measured dose of 100 MU on the axis of the 100 mm square, in `phantom`."""

    read: ReadOptions = NO_OPTIONS
    pairings: Mapping[str, int] = field(default_factory=dict)
    reference_gy: float | None = None
    phantom: Phantom = ISOCENTRE_PLANE
    dose_setup: DoseSetup = field(default_factory=DoseSetup)
    same_linac: bool = False


@dataclass(frozen=True)
class Commissioning:
    machine: Machine
    image_fits: Mapping[BeamQuality, ImageFit]
    unused: tuple[Unused, ...]
    reports: tuple[Path, ...]
    beam_data_fits: Mapping[BeamQuality, BeamDataFit] = field(default_factory=dict)
    beam_data_notes: tuple[str, ...] = ()
    replaced: tuple[BeamQuality, ...] = ()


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
    data = find_beam_data(paths, inventory, options.read.quality, options.dose_setup)
    _check_usable(pairing, data, paths, options)
    pairs = [pair for each in pairing.by_quality.values() for pair in each]
    names = [pair.image.acquisition.machine_name for pair in pairs]
    names += [beam.machine_name for plan in inventory.plans for beam in plan.beams]
    machine = existing or update.new_machine(next(filter(None, names), out.resolve().name))
    if not options.same_linac:
        update.check_same_linac(machine, pairs)
    machine = update.with_hardware(machine, [beam for plan in inventory.plans for beam in plan.beams], pairs)
    machine = stage.with_leaves_of_new_mlc(machine, existing)
    stage.check_can_add(machine, data, pairing.by_quality, options.reference_gy is not None)
    reference = None if options.reference_gy is None else (options.reference_gy / 100, options.phantom)
    data_fits, fits, reports = {}, {}, {}
    for quality in data.qualities:
        data_fit = data_fits[quality] = stage.fit_for_machine(machine, data, quality, reference, progress)
        hashes = [source.sha256 for source in data_fit.sources]
        machine = update.with_quality(machine, quality, data_fit.model, None, hashes)
        reports[f"beam-data-{quality}.html"] = beam_data_page(machine.name, data_fit, data.notes).encode()
    for quality, own_pairs in pairing.by_quality.items():
        prior = update.prior_beam(machine, quality)
        if options.reference_gy is not None:
            prior = update.with_measured_dose(prior, options.reference_gy / 100, options.phantom)
        fit = fits[quality] = fit_images(own_pairs, quality, prior, update.prior_offset(machine), progress)
        sources = [plan.source for plan in inventory.plans] + [p.image.acquisition.source for p in own_pairs]
        hashes = [source.sha256 for source in sources]
        if prior.from_beam_data or quality in data_fits:
            hashes += machine.qualities[str(quality)].input_sha256
        machine = update.with_quality(machine, quality, fit.beam, fit.calibration, hashes)
        progress("Writing the report", 0, 1)
        page = commissioning_page(machine, quality, fit, pairing.unused)
        reports[f"commissioning-{quality}.html"] = page.encode()
    save_machine(machine, out, reports)
    written = tuple(out / name for name in reports)
    replaced = tuple(quality for quality in fits if existing and str(quality) in existing.qualities)
    return Commissioning(machine, fits, tuple(pairing.unused), written, data_fits, data.notes, replaced)


def _check_usable(
    pairing: Pairing, data: BeamData, paths: Sequence[Path], options: CommissionOptions
) -> None:
    if not pairing.by_quality and pairing.unused:
        raise InputError(f"no image can be used. {pairing.unused[0].file}: {pairing.unused[0].reason}")
    if not pairing.by_quality and not data:
        cause = f". {data.notes[0]}" if data.notes else ""
        places = ", ".join(map(str, paths))
        raise InputError(f"{places}: there is no portal image or beam data to commission from{cause}")
    found = dict.fromkeys([*pairing.by_quality, *data.qualities])
    if options.reference_gy is not None and len(found) > 1:
        qualities = ", ".join(map(str, found))
        raise InputError(
            f"--reference-dose is for one quality, but the files hold {qualities}: give each alone"
        )
