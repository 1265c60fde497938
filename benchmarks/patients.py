"""The accuracy of the dose in the patient, for docs/patient-dose.md.

python benchmarks/patients.py real DATA     against five planning systems' doses
python benchmarks/patients.py slabs         against Geant4
python benchmarks/patients.py solids        DVHs against analytic ones
python benchmarks/patients.py deliveries [--linac NAME] [--work DIR]     faults on the virtual linac
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

import epidverify as ev
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import silent
from epidverify.formats.images.write import write_image
from epidverify.formats.plans.write import write_plan
from epidverify.simulate.faults import Fault, with_fault
from epidverify.simulate.plans import make_plan
from epidverify.simulate.thorax import SITE, on_thorax, write_planning_dose, write_thorax
from epidverify.studies.linacs import commissioned
from epidverify.verify.result import PlanResult

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import slabs
import solids

CASES = {
    "brain-three-isocentres": {},
    "head-bolus": {},
    "phantom-arcs": {},
    "neck": {},
    "breast": {"Lt Lung": 0.25},
}


def real(data: Path) -> None:
    from epidverify.compare.gamma_volume import gamma_of_volumes

    print("| Case | Ours over theirs | 3 %/2 mm | 2 %/2 mm | Worst target's mean |\n|---|---|---|---|---|")
    for name, densities in CASES.items():
        found = ev.recalculate_plan(data / "patients" / name, body=ev.BodyOptions(densities=densities))
        dose, maps, strict = found.result.patient, found.maps, ev.GammaCriteria(dose_percent=2)
        gamma = gamma_of_volumes(
            maps.doses["planning"], maps.doses["recalculated"], strict, ~np.isnan(maps.gamma)
        )
        print(
            f"| `{name}` | {dose.dose_ratio:.3f} | {dose.pass_rate_percent:.1f} "
            f"| {100 * (gamma[~np.isnan(gamma)] <= 1).mean():.1f} "
            f"| {found.result.checks[0].values['target_mean_percent']:+.1f} % |",
            flush=True,
        )


def in_slabs() -> None:
    print("| Phantom | MV | Field | Layers within 3 % or 2 mm | RMS | Largest |\n|---|---|---|---|---|---|")
    for file in sorted(slabs.TABLES.glob("*.csv")):
        phantom, megavolts = file.stem.split("-")
        for side_mm in (10, 30, 100):
            found = slabs.on_axis(phantom, int(megavolts), side_mm)
            worst = np.abs(found.percent).argmax()
            print(
                f"| {phantom} | {megavolts} | {side_mm} mm | {found.agrees.sum()} of {len(found.agrees)} "
                f"| {np.sqrt(np.mean(found.percent**2)):.1f} % "
                f"| {found.percent[worst]:+.1f} % at {found.depths_mm[worst]:g} mm |"
            )


def in_solids() -> None:
    print("Errors in % of volume, mean, D95 and D5")
    for case in solids.CASES:
        for slices_mm in (solids.SLICES_MM, solids.BETWEEN_MM)[: 1 + (case[:2] == ("cylinder", "y"))]:
            percents = 100 * (solids.measured(*case, slices_mm) / solids.analytic(*case) - 1)
            print(
                "{} along {}, gradient along {},".format(*case),
                f"first slice at {slices_mm[0]:g} mm:",
                percents.round(1),
            )


def target_gy(result: PlanResult, dose: str) -> float:
    return getattr(next(each for each in result.patient.structures if each.name == "PTV"), dose).mean_gy


def really_given(beam: Beam, faults: list[Fault]) -> Beam:
    own = [fault for fault in faults if fault.beam in (None, beam.number)]
    output = np.prod([1 + fault.value / 100 for fault in own if fault.kind == "output"])
    beam = reduce(with_fault, (fault for fault in own if fault.kind != "output"), beam)
    return replace(beam, cumulative_mu=beam.cumulative_mu * output)


def deliveries(name: str, work: Path) -> None:
    linac, machine = commissioned(name, 0, work, silent).linac, work / f"{name}-0"
    middle = len(linac.collimator.boundaries_mm) // 2
    faults = ("", "output=-4", "leaf_gap=1.5", f"leaf=6,pair={middle},side=X2", "incomplete=70,beam=1")

    def verified(folder: Path, plan: Plan, errors: list[Fault]) -> PlanResult:
        write_plan(folder / "RP.dcm", plan)
        for delivery in linac.deliver_plan(plan, errors, seed=3):
            write_image(folder / f"RI.{delivery.beam.number}.dcm", delivery.image)
        return ev.verify_plan(folder, machine).result

    print(
        "| Plan | Error | Reported | From the faulty plan | Largest rise elsewhere | Spread by |\n"
        + "|---" * 6
        + "|"
    )
    for technique, beams in (("sliding-window", 3), ("arc", 1)):
        plan = on_thorax(make_plan(linac, SITE, technique, seed=1, beams=beams))
        with tempfile.TemporaryDirectory() as scratch:
            write_thorax(folder := Path(scratch), plan)
            for text in faults:
                errors = [Fault.parse(text)] if text else []
                result = verified(folder, plan, errors)
                true_gy = planned_gy = target_gy(result, "recalculated")
                if errors:
                    write_plan(
                        folder / "RP.dcm",
                        replace(plan, beams=tuple(really_given(b, errors) for b in plan.beams)),
                    )
                    true_gy = target_gy(ev.recalculate_plan(folder, machine).result, "recalculated")
                reported, true = (
                    100 * (gy / planned_gy - 1) for gy in (target_gy(result, "delivered"), true_gy)
                )
                spread = ", ".join(sorted(set(result.patient.spread.values())))
                rise = next(c for c in result.checks if c.name == "delivered_dose").values["organ_percent"]
                print(
                    f"| {technique} | {text or 'none'} | {reported:+.2f} % | {true:+.2f} % "
                    f"| {rise:+.1f} % | {spread} |",
                    flush=True,
                )
            if technique != "arc":
                write_planning_dose(folder, plan, linac)
                for factor in (1, 2):
                    scaled = tuple(
                        replace(beam, cumulative_mu=factor * beam.cumulative_mu) for beam in plan.beams
                    )
                    result = verified(folder, replace(plan, beams=scaled), [])
                    check = next(check for check in result.checks if check.name == "planning_dose")
                    print(f"| {technique} | {factor} × MU in the plan | {result.verdict}: {check.text} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("real", "slabs", "solids", "deliveries"))
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared/data"))
    parser.add_argument("--linac", default="truebeam")
    parser.add_argument("--work", type=Path, default=Path("build/patients"), help="keeps the machine")
    given = parser.parse_args()
    {
        "real": lambda: real(given.data),
        "slabs": in_slabs,
        "solids": in_solids,
        "deliveries": lambda: deliveries(given.linac, given.work),
    }[given.what]()
