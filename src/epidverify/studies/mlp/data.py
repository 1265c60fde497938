"""A data set's beams, paired with their doses and split by plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from epidverify.api.train import gather_examples
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.core.errors import InputError
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress
from epidverify.learn.examples import Example
from epidverify.learn.scoring import Dropped
from epidverify.learn.splits import folds_by_plan
from epidverify.learn.targets import TargetOptions, TargetRow, with_targets

_TEST_ONE_IN = 4


@dataclass(frozen=True)
class DataSet:
    """`sites` holds each site's plans and images. Without `references`, the prediction is the reference.

    `faulty_doses` are planning doses with an error built in, which only a simulation has.
    """

    machine: Path
    sites: Mapping[str, Sequence[Path]]
    arrays: Sequence[Path]
    references: Sequence[Path] = ()
    faulty_doses: Sequence[Path] = ()
    options: TargetOptions = field(default_factory=TargetOptions)
    pairings: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class HeldOutBeam:
    """Both doses are in the gantry frame."""

    site: str
    example: Example
    reference: Dose
    faulty: Dose | None


@dataclass(frozen=True, eq=False)
class Beams:
    """`on_arrays` and `on_faulty_doses` are the same training images, with different targets."""

    analytic: AnalyticConverter
    on_arrays: tuple[Example, ...]
    on_faulty_doses: tuple[Example, ...]
    held_out: tuple[HeldOutBeam, ...]
    pairing: tuple[TargetRow, ...]
    left_out: tuple[Dropped, ...]

    @property
    def simulated(self) -> bool:
        return any(
            each.acquisition.simulated for each in (*self.on_arrays, *(h.example for h in self.held_out))
        )


def sites_of(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Each path is a site, and is called by its name."""
    sites: dict[str, list[Path]] = {}
    for path in paths:
        sites.setdefault(path.resolve().stem, []).append(path)
    return sites


def beams_of(data: DataSet, seed: int, progress: Progress) -> Beams:
    """A quarter of each site's beams, in whole plans, is held out. Only the others need an array file."""
    every = [path for paths in data.sites.values() for path in paths]
    gathered = {
        site: gather_examples(paths, data.machine, data.options.read, data.pairings, progress, every)
        for site, paths in data.sites.items()
    }
    if len(qualities := {str(each.quality) for each in gathered.values()}) > 1:
        raise InputError(f"the sites' images are of {' and '.join(sorted(qualities))}: give --quality")
    tested: dict[Example, str] = {}
    for site, each in gathered.items():
        tested |= dict.fromkeys(folds_by_plan(each.examples, _TEST_ONE_IN, seed)[0], site)
    # A plan may lie in the folders of two sites.
    test_plans = {example.plan for example in tested}
    examples = [example for each in gathered.values() for example in each.examples]
    if all(example.plan in test_plans for example in examples):
        raise InputError("the study needs two plans or more of a site: one to train on and one to test")
    options = replace(data.options, plans_in=[path for paths in data.sites.values() for path in paths])

    def paired(paths: Sequence[Path], options: TargetOptions) -> tuple[list[Example], list[TargetRow]]:
        progress("Pairing doses with images", 0, 1)
        return with_targets(examples, paths, options) if paths else ([], [])

    on_arrays, pairing = paired(data.arrays, options)
    on_faulty, _ = paired(data.faulty_doses, replace(options, table=None))
    on_references, reference_pairing = paired(data.references, replace(options, table=None))
    references, faulty = _doses(on_references if data.references else examples), _doses(on_faulty)
    held_out = tuple(
        HeldOutBeam(site, example, references[example.image], faulty.get(example.image))
        for example, site in tested.items()
        if example.image in references
    )
    training = tuple(example for example in on_arrays if example.plan not in test_plans)
    for beams, lack, rows in (
        (training, "no training beam has an array file", pairing),
        (held_out, "no test beam has a reference dose", reference_pairing),
    ):
        if not beams:
            causes = [f". {row.file}: {row.reason}" for row in rows if row.file and row.reason]
            raise InputError(lack + "".join(causes[:1]))
    return Beams(
        analytic=next(iter(gathered.values())).analytic,
        on_arrays=training,
        on_faulty_doses=tuple(example for example in on_faulty if example.plan not in test_plans),
        held_out=held_out,
        pairing=(*pairing, *reference_pairing),
        left_out=tuple(dropped for each in gathered.values() for dropped in each.unused),
    )


def _doses(examples: Sequence[Example]) -> dict[CleanImage, Dose]:
    return {example.image: example.in_gantry_frame(example.target.dose) for example in examples}
