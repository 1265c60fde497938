"""Training examples from a folder of plans and images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from epidverify.commission.images.pairing import whole_deliveries
from epidverify.convert.remembering import RememberingConverter
from epidverify.core.errors import EpidVerifyError, InputError, MachineError
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.formats.inputs import find_inputs
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.learn.examples import Example
from epidverify.learn.pairs import example_of
from epidverify.learn.scoring import Dropped
from epidverify.machine.folder import load_machine
from epidverify.machine.machine import Machine
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import match_files
from epidverify.verify.measure import quality_of

# Each takes about 12 MB of memory.
MOST_IMAGES = 500


@dataclass(frozen=True)
class Gathered:
    """The examples are of one beam quality, and their targets are the predicted doses."""

    machine: Machine
    quality: BeamQuality
    analytic: RememberingConverter
    examples: tuple[Example, ...]
    unused: tuple[Dropped, ...]


def gather_examples(
    paths: Sequence[Path],
    machine: Path,
    read: ReadOptions = NO_OPTIONS,
    pairings: Mapping[str, int] | None = None,
    progress: Progress = silent,
    sharing_table: Sequence[Path] = (),
) -> Gathered:
    """Every whole delivery of a planned beam, and every open field that its header describes."""
    config = Configuration(load_machine(machine).machine, read)
    inventory, _ = find_inputs(paths, read, progress, sharing_table)
    if len(inventory.images) > MOST_IMAGES:
        raise InputError(f"{len(inventory.images)} images: training takes at most {MOST_IMAGES}")
    progress("Matching images with beams", 0, 1)
    pairs, left = whole_deliveries(
        inventory, match_files(inventory, pairings or {}, config, equal_in_order=True)
    )
    unused = [Dropped(file.file, file.reason) for file in left]
    by_quality: dict[BeamQuality, list[Example]] = {}
    for done, pair in enumerate(pairs):
        progress("Predicting doses", done, len(pairs))
        name = pair.image.acquisition.source.name
        try:
            quality = quality_of(pair.beam, [pair.image], config)
            if read.quality and not quality.admits(read.quality):
                raise InputError(f"it is of {quality}")
            example = example_of(config.machine, quality, pair.plan_uid, pair.beam, pair.image.load())
            by_quality.setdefault(quality, []).append(example)
        except EpidVerifyError as error:
            unused.append(Dropped(name, str(error).removeprefix(f"{name}: ")))
    if not by_quality:
        cause = f". {unused[0].name}: {unused[0].reason}" if unused else ""
        raise InputError(f"{', '.join(map(str, paths))}: there is no portal image to train on{cause}")
    if len(by_quality) > 1:
        raise MachineError(f"the images are of {' and '.join(map(str, by_quality))}: give --quality")
    ((quality, examples),) = by_quality.items()
    panel = config.machine.calibration(quality, examples[0].acquisition).panel
    analytic = RememberingConverter(config.machine.qualities[str(quality)].beam, panel)
    return Gathered(config.machine, quality, analytic, tuple(examples), tuple(unused))
