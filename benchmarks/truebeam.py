"""Time commissioning, verification and the diagnosis on the public TrueBeam's files. Needs POSIX.

python benchmarks/truebeam.py DATA
"""

import sys
import tempfile
import time
from pathlib import Path

from measuring import measure

from epidverify.core.criteria import Criteria
from epidverify.core.grid import Grid
from epidverify.diagnose.diagnosis import PriorKnowledge, diagnose
from epidverify.formats.discovery import discover
from epidverify.formats.plans.read import read_plan
from epidverify.machine.folder import load_machine
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import fit_data_of, measure_image, panel_view_around, quality_of


def time_diagnosis(name, config, beam, measured=None) -> None:
    """Without a measured dose, the prediction stands in for a faultless one."""
    quality, machine = quality_of(beam, (), config), config.machine
    predicted = panel_view_around(
        measured.grid if measured else Grid.centred(190, 0.5), beam, quality, machine
    )
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        fit_data = fit_data_of(beam, quality, predicted, measured or predicted, machine)
        diagnose(fit_data, machine.spread(quality), Criteria(), PriorKnowledge())
        seconds.append(time.perf_counter() - start)
    print(f"Diagnosis of {name}: {sorted(seconds)[1]:.2f} s")


def main(data: Path) -> None:
    six = data / "truebeam" / "6x"
    with tempfile.TemporaryDirectory() as scratch:
        machine = Path(scratch) / "linac"
        measure("Commissioning from nine images", "commission", six / "commission", "--out", machine)
        reports = Path(scratch) / "reports"
        measure(
            "Two beams, both reports",
            "verify",
            six / "verify/dose-rate",
            "--machine",
            machine,
            "--out",
            reports,
        )
        config = Configuration(load_machine(machine).machine)
        for folder in ("verify/dose-rate", "faults/leaf-offsets", "faults/interrupted"):
            found = discover([six / folder])
            beam = found.plans[0].beams[0]
            image = next(each for each in found.images if each.acquisition.beam_number == beam.number)
            time_diagnosis(
                folder, config, beam, measure_image(image, quality_of(beam, (), config), beam, config).dose
            )
        arc = read_plan(data / "plans" / "pinnacle-hd120-arcs.dcm").beams[0]
        time_diagnosis(f"a patient's arc of {len(arc.cumulative_mu)} control points", config, arc)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
