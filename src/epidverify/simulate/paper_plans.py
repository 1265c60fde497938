"""Step-and-shoot plans like those in the appendix of Dal Bosco et al., J Appl Clin Med Phys 24:e13923."""

from collections.abc import Iterator

from epidverify.core.plan import Plan
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.plans import make_plan, plan_of

# Site, beams, mean segments in a beam, the plan's modulation complexity score, and how many beams were used.
Row = tuple[str, int, int, float | None, int]

TRAINING: tuple[Row, ...] = (
    ("head-and-neck", 7, 9, 0.67, 5), ("head-and-neck", 7, 13, 0.47, 5), ("head-and-neck", 7, 5, 0.57, 7),
    ("prostate", 7, 6, 0.7, 6), ("prostate", 7, 14, 0.49, 6), ("prostate", 7, 7, 0.66, 6),
    ("prostate", 7, 14, 0.48, 7), ("head-and-neck", 6, 8, 0.56, 5), ("stomach", 7, 8, 0.49, 6),
    ("lung", 5, 10, 0.54, 4), ("breast", 2, 3, None, 2), ("head-and-neck", 5, 7, 0.73, 5),
    ("lung", 6, 9, 0.65, 6), ("head-and-neck", 6, 9, 0.63, 6), ("kidney", 7, 5, 0.73, 7),
    ("brain", 6, 5, 0.63, 5), ("prostate", 6, 8, 0.73, 6), ("head-and-neck", 7, 14, 0.44, 7),
    ("prostate", 7, 7, 0.66, 5), ("head-and-neck", 5, 7, 0.63, 4), ("head-and-neck", 5, 7, 0.7, 4),
    ("mediastinum", 7, 7, 0.64, 6), ("head-and-neck", 5, 9, 0.71, 4), ("lung", 7, 4, 0.7, 3),
    ("head-and-neck", 5, 11, 0.68, 3), ("prostate", 7, 8, 0.55, 7), ("head-and-neck", 7, 6, 0.71, 7),
    ("breast", 2, 4, None, 1), ("brain", 7, 8, 0.67, 6), ("prostate", 7, 6, 0.69, 6),
    ("head-and-neck", 5, 7, 0.68, 4), ("rectum", 5, 19, 0.6, 4), ("head-and-neck", 7, 13, 0.45, 6),
    ("prostate", 7, 8, 0.73, 5), ("stomach", 7, 8, 0.51, 5), ("rectum", 7, 8, 0.55, 5),
)  # fmt: skip
CONTROL: tuple[Row, ...] = (
    ("breast", 2, 3, None, 2), ("prostate", 6, 8, 0.63, 2), ("prostate", 7, 10, 0.51, 1),
    ("mediastinum", 7, 10, 0.3, 7), ("brain", 6, 6, 0.69, 6), ("head-and-neck", 5, 12, 0.6, 5),
    ("lung", 6, 8, 0.58, 6),
)  # fmt: skip


def _plans(linac: VirtualLinac, rows: tuple[Row, ...], first_seed: int, used_only: bool) -> Iterator[Plan]:
    for seed, (site, beams, segments, score, used) in enumerate(rows, first_seed):
        plan = make_plan(linac, site, seed=seed, beams=beams, segments=segments, complexity=score)
        yield plan_of(plan.beams[:used], plan.source.name) if used_only else plan


def training_plans(linac: VirtualLinac, seed: int = 0, used_only: bool = True) -> Iterator[Plan]:
    """The 36 plans of its table 2, cut to the 186 beams that were used."""
    return _plans(linac, TRAINING, 100 * seed + 1000, used_only)


def control_plans(linac: VirtualLinac, seed: int = 0, used_only: bool = True) -> Iterator[Plan]:
    """The 7 plans of its table 3, cut to the 29 beams that were used. No patient is also in training."""
    return _plans(linac, CONTROL, 100 * seed + 1050, used_only)
