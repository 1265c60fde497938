"""What the scatter network learns from, and its file, so that the Monte Carlo need not run again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.machine.transit import Spectrum
from epidverify.patient.rays import Rays
from epidverify.patient.scatter import SCATTER_CELLS, ScatterScene


@dataclass(frozen=True, eq=False)
class ScatterExample:
    """A scene and its true `scatter`. Examples of one `body` are held out together.

    A panel that `has_build_up` sees less of the soft scatter than the usual one.
    """

    scene: ScatterScene
    scatter: Floats
    body: int
    has_build_up: bool


def save_examples(examples: Sequence[ScatterExample], path: Path) -> None:
    maps, numbers = [], []
    for each in examples:
        scene, spectrum = each.scene, each.scene.spectrum
        maps.append([each.scatter, scene.primary, *scene.lit.moments, *scene.body.moments])
        numbers.append(
            [spectrum.median_mev, spectrum.width, scene.sid_mm, scene.sad_mm, each.body, each.has_build_up]
        )
    np.savez(path, maps=np.array(maps, np.float32), numbers=np.array(numbers))


def load_examples(path: Path) -> list[ScatterExample]:
    with np.load(path) as stored:
        rows = zip(stored["maps"], stored["numbers"].tolist(), strict=True)
    examples = []
    for maps, (median_mev, width, sid_mm, sad_mm, body, has_build_up) in rows:
        lit, whole = (Rays(SCATTER_CELLS, moments) for moments in np.split(maps[2:], 2))
        scene = ScatterScene(
            maps[1], lit, whole, Spectrum(median_mev=median_mev, width=width), sid_mm, sad_mm
        )
        examples.append(ScatterExample(scene, maps[0], int(body), bool(has_build_up)))
    return examples
