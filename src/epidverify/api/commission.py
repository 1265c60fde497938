"""The `commission` command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epidverify.commission import update
from epidverify.commission.beam_data import BeamDataFit, stage
from epidverify.commission.images.fit import ImageFit, fit_images
from epidverify.commission.images.pairing import Pair, Pairing, Unused, pair_images
from epidverify.commission.plans import imaged_plans, used_plans
from epidverify.commission.replacement import NotReplaced, Replacement, compare_fits
from epidverify.commission.slabs.fit import FittedSlabs, compare_slab_fits, fit_slabs
from epidverify.commission.slabs.series import holds_slabs, slab_series
from epidverify.core.errors import InputError, MachineError
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.formats.beam_data import BeamData, DoseSetup, find_beam_data
from epidverify.formats.discovery import Inventory
from epidverify.formats.inputs import find_inputs
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.folder import MACHINE_FILE, load_machine, locked, save_machine
from epidverify.machine.machine import Machine
from epidverify.predict.dose import ISOCENTRE_PLANE, Phantom
from epidverify.report.commissioning import commissioning_page
from epidverify.report.commissioning_beam_data import beam_data_page
from epidverify.report.commissioning_slabs import slab_page, slab_report_name

MOST_IMAGES = 120
_NO_IMAGE = "no usable image is of this plan"


@dataclass(frozen=True)
class CommissionOptions:
    """How to commission.

    `reference_gy` is the measured dose of 100 MU on the axis of the 100 mm square, in `phantom`.
    `same_linac` adds the images' linac names to the machine's. With `replace`, a fit replaces the stored one
    even if it rests on less or moves the doses.
    """

    read: ReadOptions = NO_OPTIONS
    pairings: Mapping[str, int] = field(default_factory=dict)
    reference_gy: float | None = None
    phantom: Phantom = ISOCENTRE_PLANE
    dose_setup: DoseSetup = field(default_factory=DoseSetup)
    same_linac: bool = False
    replace: bool = False


@dataclass(frozen=True)
class Commissioning:
    machine: Machine
    image_fits: Mapping[BeamQuality, ImageFit]
    unused: tuple[Unused, ...]
    reports: tuple[Path, ...]
    beam_data_fits: Mapping[BeamQuality, BeamDataFit] = field(default_factory=dict)
    beam_data_notes: tuple[str, ...] = ()
    replaced: tuple[BeamQuality, ...] = ()
    replacements: tuple[Replacement, ...] = ()
    slab_fits: tuple[FittedSlabs, ...] = ()

    @property
    def outdated_slab_fits(self) -> list[str]:
        """A sentence for each slab fit that this run's model of the bare panel has put out of use."""
        models = {q: self.machine.qualities[str(q)] for q in (*self.beam_data_fits, *self.image_fits)}
        return [
            f"The slab fit of {quality} at {fit.distance_mm:.0f} mm rests on the earlier model, so no "
            "transit image can pass against its prediction until you commission the slab images again."
            for quality, model in models.items()
            for fit in model.slab_fits or ()
        ]


def commission(
    paths: Sequence[Path], out: Path, options: CommissionOptions | None = None, progress: Progress = silent
) -> Commissioning:
    """Fit each beam quality that the files show, and add it to the machine in `out`.

    Nothing is written unless every quality could be fitted. A fit that rests on less than the stored one,
    or moves its doses, raises `NotReplaced` unless the options ask for it. Runs for different qualities
    may share `out`. Images of slabs are fitted in a run of their own.
    """
    options = options or CommissionOptions()
    existing = _stored(out)
    inventory, _ = find_inputs(paths, options.read, progress)
    if len(inventory.images) > MOST_IMAGES:
        raise InputError(f"{len(inventory.images)} images: commissioning takes at most {MOST_IMAGES} at once")
    progress("Matching images with beams", 0, 1)
    if holds_slabs(inventory):
        return _with_slabs(inventory, paths, existing, out, options, progress)
    pairing = pair_images(inventory, options.pairings)
    data = find_beam_data(paths, inventory, options.read.quality, options.dose_setup)
    _check_usable(pairing, data, paths, options)
    pairs = [pair for each in pairing.by_quality.values() for pair in each]
    plans = used_plans(inventory, pairs, data, existing)
    unused = (*pairing.unused, *(Unused(p.source.name, _NO_IMAGE) for p in inventory.plans if p not in plans))
    machine = start = _with_linac(existing, out, plans, pairs, options.same_linac)
    stage.check_suits_mlc(machine, existing, data.qualities)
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
        mlc, offset = update.layers_of(machine), update.prior_offset(machine)
        fit = fits[quality] = fit_images(own_pairs, quality, prior, mlc, offset, progress)
        hashes = [plan.source.sha256 for plan in imaged_plans(plans, own_pairs)]
        hashes += [pair.image.acquisition.source.sha256 for pair in own_pairs]
        if prior.from_beam_data or quality in data_fits:
            hashes += machine.qualities[str(quality)].input_sha256
        machine = update.with_quality(machine, quality, fit.beam, fit.calibration, hashes)
    fitted = list(dict.fromkeys([*data_fits, *fits]))
    replacements = {q: compare_fits(start, machine, q) for q in fitted if str(q) in start.qualities}
    if not options.replace and any(each.objections for each in replacements.values()):
        raise NotReplaced(list(replacements.values()))
    for quality, fit in fits.items():
        progress("Writing the report", 0, 1)
        page = commissioning_page(machine, quality, fit, unused, replacements.get(quality))
        reports[f"commissioning-{quality}.html"] = page.encode()
    with locked(out):
        if (present := _stored(out)) and present != existing:
            _check_untouched(fitted, existing, present, out)
            joined = _with_linac(present, out, plans, pairs, options.same_linac)
            # Either run may be the one that showed the MLC.
            stage.check_suits_mlc(joined, present, data.qualities)
            stage.check_suits_mlc(joined, machine, ())
            machine = _merged(machine, fitted, joined)
        save_machine(machine, out, reports)
    written = tuple(out / name for name in reports)
    replaced = tuple(quality for quality in fits if quality in replacements)
    return Commissioning(
        machine, fits, unused, written, data_fits, data.notes, replaced, tuple(replacements.values())
    )


def _with_slabs(
    inventory: Inventory,
    paths: Sequence[Path],
    existing: Machine | None,
    out: Path,
    options: CommissionOptions,
    progress: Progress,
) -> Commissioning:
    """Add the slab fits to a machine, of which all else stays as it is."""
    data = find_beam_data(paths, inventory, options.read.quality, options.dose_setup)
    if data or options.reference_gy is not None:
        raise InputError(
            "slab images are commissioned alone: give beam data and --reference-dose in a run before"
        )
    if existing is None:
        raise MachineError(
            f"{out}: slabs are added to a machine, and there is none: commission the bare panel first"
        )
    series, unused = slab_series(inventory, options.pairings, existing, options.read.quality)
    pairs = [pair for each in series for pair in each.pairs]
    machine = _with_linac(existing, out, inventory.plans, pairs, options.same_linac)
    fits, replacements, reports = [], [], dict[str, bytes | None]()
    for each in series:
        fitted = fit_slabs(each, machine, progress)
        stored = machine.qualities[str(each.quality)].slab_fit(each.sid_mm)
        replacement = compare_slab_fits(each.quality, stored, fitted.fit) if stored else None
        if stored:
            reports[slab_report_name(each.quality, stored)] = None
        machine = update.with_slab_fit(machine, each.quality, fitted.fit)
        page = slab_page(machine, fitted, unused, replacement)
        reports[slab_report_name(each.quality, fitted.fit)] = page.encode()
        fits.append(fitted)
        replacements += [replacement] if replacement else []
    if not options.replace and any(each.objections for each in replacements):
        raise NotReplaced(replacements)
    qualities = [each.quality for each in series]
    with locked(out):
        if (present := _stored(out)) and present != existing:
            _check_untouched(qualities, existing, present, out)
            machine = _merged(machine, qualities, _with_linac(present, out, (), pairs, options.same_linac))
        save_machine(machine, out, reports)
    written = tuple(out / name for name, page in reports.items() if page)
    return Commissioning(
        machine, {}, unused, written, replacements=tuple(replacements), slab_fits=tuple(fits)
    )


def _stored(out: Path) -> Machine | None:
    return load_machine(out).machine if (out / MACHINE_FILE).exists() else None


def _with_linac(
    stored: Machine | None, out: Path, plans: Sequence[Plan], pairs: Sequence[Pair], same_linac: bool
) -> Machine:
    """The stored machine, or a new one, with the names, the MLC and the panel that the files show."""
    beams, unnamed = [beam for plan in plans for beam in plan.beams], out.resolve().name
    names = [pair.image.acquisition.machine_name for pair in pairs] + [beam.machine_name for beam in beams]
    machine = stored or update.new_machine(unnamed)
    # Beam data names no linac, so the folder's name stands in until a plan or an image gives one.
    if machine.name == unnamed and not (machine.panel or machine.mlc):
        machine = machine.model_copy(update={"name": next(filter(None, names), unnamed)})
    machine = update.with_hardware(update.with_names(machine, pairs, same_linac), beams, pairs)
    return stage.with_leaves_of_new_mlc(machine, stored)


def _check_untouched(fitted: Sequence[BeamQuality], before: Machine | None, now: Machine, out: Path) -> None:
    for key in map(str, fitted):
        if now.qualities.get(key) != (before.qualities.get(key) if before else None):
            raise MachineError(
                f"{out}: another run changed {key} while this one was fitting it, so this fit was not "
                "saved: commission again to compare the two"
            )


def _merged(own: Machine, fitted: Sequence[BeamQuality], present: Machine) -> Machine:
    """This run's fits, in the machine that another run or an editor has saved meanwhile."""
    fits = stage.with_leaves_of_new_mlc(own.model_copy(update={"mlc": present.mlc}), own).qualities
    return present.model_copy(
        update={"qualities": present.qualities | {str(q): fits[str(q)] for q in fitted}}
    )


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
