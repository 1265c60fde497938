"""Splits by plan: beams of one plan resemble each other, so they would flatter a held-out score."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from epidverify.learn.examples import Example


def folds_by_plan(examples: Sequence[Example], folds: int, seed: int) -> list[list[Example]]:
    """Parts of about equal size that share no plan. With fewer plans than `folds`, each plan is one."""
    sizes = Counter(example.plan for example in examples)
    plans = list(sizes)
    parts: list[list[Example]] = [[] for _ in range(min(folds, len(plans)))]
    for index in np.random.default_rng(seed).permutation(len(plans)):
        min(parts, key=len).extend(example for example in examples if example.plan == plans[index])
    return parts


def without(examples: Sequence[Example], held_out: Sequence[Example]) -> list[Example]:
    left = set(held_out)
    return [example for example in examples if example not in left]
