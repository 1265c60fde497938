"""The `restore-machine` command."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from epidverify.commission.beam_data.stage import fitted_for_other_head, with_leaves_of_new_mlc
from epidverify.core.errors import MachineError
from epidverify.core.quality import BeamQuality
from epidverify.machine.folder import HISTORY, MACHINE_FILE, load_machine, locked, save_machine
from epidverify.machine.machine import Machine, QualityModel


@dataclass(frozen=True)
class Version:
    """An earlier `machine.toml`, named by its folder in `history/`. `problem` says why it is unreadable."""

    name: str
    machine: Machine | None
    problem: str = ""


@dataclass(frozen=True)
class Restored:
    """`qualities` are the fits that came back. With `whole`, the criteria and the names came back too."""

    version: str
    machine: Machine
    qualities: tuple[str, ...]
    whole: bool


def earlier_versions(folder: Path) -> list[Version]:
    """The versions that a machine folder has kept, the latest first."""
    versions = []
    for file in sorted((folder / HISTORY).glob(f"*/{MACHINE_FILE}"), reverse=True):
        try:
            versions.append(Version(file.parent.name, load_machine(file.parent).machine))
        except MachineError as error:
            versions.append(Version(file.parent.name, None, str(error)))
    if not versions:
        raise MachineError(f"{folder}: there is no earlier version in {HISTORY}")
    return versions


def restore_machine(folder: Path, version: str | None = None, quality: BeamQuality | None = None) -> Restored:
    """Bring back earlier fits with their reports; by default those that the last commissioning replaced.

    The criteria, the names and the other qualities stay, unless the present file cannot be read.
    What is replaced goes to `history/`, so a second call undoes the first.
    """
    earlier_versions(folder)  # Refuses a mistyped folder before the lock would create it.
    with locked(folder):
        versions, present = earlier_versions(folder), None
        if version not in (None, *(each.name for each in versions)):
            raise MachineError(f"{folder}: there is no version '{version}' in {HISTORY}")
        with suppress(MachineError):
            present = load_machine(folder).machine
        for each in versions:
            if version not in (None, each.name):
                continue
            if each.machine is None:
                # A damaged file that an earlier restore set aside is no version to go back to.
                if version:
                    raise MachineError(each.problem)
                continue
            if fits := _fits_to_restore(each.machine, present, quality):
                base = present or each.machine
                machine = base.model_copy(update={"qualities": base.qualities | fits})
                _save(machine, fits, folder, each.name)
                return Restored(each.name, machine, tuple(fits), whole=present is None)
    where, of = f"version {version}" if version else HISTORY, f" of {quality}" if quality else ""
    raise MachineError(f"{folder}: {where} holds no readable fit{of} that differs from the present one")


def _fits_to_restore(
    earlier: Machine, present: Machine | None, quality: BeamQuality | None
) -> dict[str, QualityModel]:
    if present is None:
        return earlier.qualities
    same_mlc = not earlier.mlc or (present.mlc and present.mlc.is_like(earlier.mlc))
    if not same_mlc or earlier.panel not in (None, present.panel):
        return {}
    fits = with_leaves_of_new_mlc(earlier.model_copy(update={"mlc": present.mlc}), earlier).qualities
    unsuited = fitted_for_other_head(present, earlier)
    return {
        key: fit
        for key, fit in fits.items()
        if fit != present.qualities.get(key)
        and key not in unsuited
        and (quality is None or key == str(quality))
    }


def _save(machine: Machine, fits: Mapping[str, QualityModel], folder: Path, version: str) -> None:
    """A version's report is in the history of the first change that replaced it, or else still in place."""
    since = [each for each in sorted((folder / HISTORY).iterdir()) if each.name >= version]
    reports: dict[str, bytes | None] = {}
    for report in {report.name for place in (*since, folder) for report in place.glob("*.html")}:
        kind, _, key = report.removesuffix(".html").rpartition("-")
        if key in machine.qualities and key not in fits:
            continue
        fit, slabs = fits.get(key), re.fullmatch(r"slabs-(\d+)", kind)
        if slabs:
            is_described = fit and any(round(f.distance_mm) == int(slabs[1]) for f in fit.slab_fits or ())
        elif kind in ("commissioning", "beam-data"):
            is_described = fit and bool(
                fit.calibration if kind == "commissioning" else fit.beam.from_beam_data
            )
        else:
            continue
        if not is_described:
            reports[report] = None
        elif kept := [place / report for place in since if (place / report).is_file()]:
            reports[report] = kept[0].read_bytes()
    save_machine(machine, folder, reports)
