"""Times the virtual linac: one image with its true dose, and the 221 beams of Dal Bosco et al. (2023).

python benchmarks/simulate.py
"""

import time

import numpy as np

from epidverify.core.complexity import plan_complexity
from epidverify.core.plan import Beam
from epidverify.simulate import paper_plans
from epidverify.simulate.catalogue import LINACS
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.plans import TECHNIQUES, make_plan


def seconds(linac: VirtualLinac, beam: Beam) -> float:
    start = time.perf_counter()
    linac.deliver(beam)
    return time.perf_counter() - start


def main() -> None:
    for linac in LINACS.values():
        print(f"{linac.model}: first image, with calibration, {seconds(linac, linac.open_field(100)):.2f} s")
        for technique in TECHNIQUES:
            beams = make_plan(linac, "head-and-neck", technique).beams
            print(f"  {technique}: slowest beam {max(seconds(linac, beam) for beam in beams):.2f} s")

    linac, start = LINACS["agility"], time.perf_counter()
    plans = [
        *paper_plans.training_plans(linac, used_only=False),
        *paper_plans.control_plans(linac, used_only=False),
    ]
    pairs = list(zip(paper_plans.TRAINING + paper_plans.CONTROL, plans, strict=True))
    misses = [abs(plan_complexity(plan.beams) - row[3]) for row, plan in pairs if row[3] is not None]
    print(f"{len(plans)} plans made in {time.perf_counter() - start:.0f} s")
    print(f"  complexity against the appendix: mean miss {np.mean(misses):.3f}, largest {max(misses):.3f}")
    beams = [beam for row, plan in pairs for beam in plan.beams[: row[4]]]
    beams += [linac.open_field(side_mm) for side_mm in (15, 50, 80, 100, 150, 200)]
    times = [seconds(linac, beam) for beam in beams]
    print(f"{len(beams)} beams delivered in {sum(times):.0f} s; slowest {max(times):.2f} s")


if __name__ == "__main__":
    main()
