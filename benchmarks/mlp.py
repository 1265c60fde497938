"""Times the mlp's training on 60 sliding-window beams of the virtual Clinac, and one conversion.

python benchmarks/mlp.py OUT [SEED]

OUT is the folder of `epidverify study mlp`. Its machine and beams are reused, or else made there first.
"""

import sys
import time
from pathlib import Path

from epidverify.convert.mlp import MlpConverter
from epidverify.core.progress import silent
from epidverify.jobs.executor import Executor
from epidverify.learn.examples import TrainingRun
from epidverify.learn.mlp.training import fit
from epidverify.studies.mlp.data import beams_of
from epidverify.studies.mlp.virtual import virtual_data_set


def main(out: Path, seed: int) -> None:
    with Executor() as executor:
        data = virtual_data_set(out, seed, 8, executor, silent)
    start = time.perf_counter()
    beams = beams_of(data, seed, silent)
    print(f"Reading, cleaning and pairing the study's files: {time.perf_counter() - start:.1f} s")
    for run in range(3):
        start, cpu = time.perf_counter(), time.process_time()
        fitted = fit(beams.on_arrays, beams.analytic, TrainingRun(seed=run))
        print(
            f"Training on {len(beams.on_arrays)} beams, {len(fitted.history)} epochs: "
            f"{time.perf_counter() - start:.1f} s, {time.process_time() - cpu:.1f} s of CPU"
        )
    converter, start = MlpConverter.from_files(fitted.files, beams.analytic), time.perf_counter()
    for case in beams.held_out:
        converter.dose_of(case.example.image, case.example.acquisition)
    print(f"Converting a cleaned image: {1000 * (time.perf_counter() - start) / len(beams.held_out):.0f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 3)
