"""The paper's beams on the virtual Clinac, written as the files that a clinic would bring."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from epidverify.core.progress import Progress
from epidverify.formats.doses.write import write_dose
from epidverify.formats.plans.write import write_plan
from epidverify.jobs.executor import Executor
from epidverify.simulate import files
from epidverify.simulate.beam_data import on_millimetre_grid
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.faults import Fault, with_fault
from epidverify.simulate.plans import make_plan, plan_of
from epidverify.storage import staged_folder
from epidverify.studies.linacs import commissioned
from epidverify.studies.mlp.data import DataSet

LINAC = "clinac"
SITES = {"prostate": "prostate", "nasopharynx": "head-and-neck"}
BEAMS_IN_A_PLAN = 5
GAP_ERROR_MM = 1.0
_FAULTY = "faulty"
# Staged files move in by name, so this one comes last.
_WHOLE = "whole.txt"


def virtual_data_set(out: Path, seed: int, plans: int, executor: Executor, progress: Progress) -> DataSet:
    """`plans` of each site. What `out` holds already is reused."""
    commissioned(LINAC, seed, out / "machines", progress)
    root = out.resolve() / "data" / f"{LINAC}-{seed}"
    folders = {site: [root / site / f"plan-{index}" for index in range(plans)] for site in SITES}
    jobs = {
        folder: (folder, seed, site, index)
        for site, own in folders.items()
        for index, folder in enumerate(own)
        if not (folder / _WHOLE).exists()
    }
    for outcome in list(executor.run(deliver_plan, jobs, "Delivering plans", progress)):
        outcome.result()

    def each(kind: str) -> list[Path]:
        return [folder / kind for own in folders.values() for folder in own]

    return DataSet(
        machine=out / "machines" / f"{LINAC}-{seed}",
        sites={site: [folder / files.DELIVERY for folder in own] for site, own in folders.items()},
        arrays=each(files.ARRAY),
        references=each(files.TRUTH),
        faulty_doses=each(_FAULTY),
    )


def deliver_plan(folder: Path, seed: int, site: str, index: int) -> None:
    """At gantry zero. The faulty planning dose is the simulator's own but for the gap, its only error."""
    linac, plan_seed = virtual_linac(LINAC, seed), 1000 * seed + 2 * index + list(SITES).index(site)
    made = make_plan(linac, SITES[site], "sliding-window", plan_seed, beams=BEAMS_IN_A_PLAN)
    beams = [replace(beam, gantry_deg=np.zeros_like(beam.gantry_deg)) for beam in made.beams]
    plan = plan_of(beams, f"{site}-{index}")
    with staged_folder(folder) as stage:
        for name in (_FAULTY, files.DELIVERY):
            (stage / name).mkdir()
        (stage / _WHOLE).write_text("All of this plan is delivered.\n", encoding="utf-8")
        write_plan(stage / files.DELIVERY / "RP.dcm", plan)
        for delivery in linac.deliver_plan(plan, (), plan_seed):
            files.write_delivery(stage, linac, plan, delivery)
            faulty = linac.dose(with_fault(delivery.beam, Fault(kind="leaf_gap", value=GAP_ERROR_MM)))
            write_dose(
                stage / _FAULTY / f"RD.{delivery.beam.number:03d}.dcm",
                on_millimetre_grid(faulty),
                patient=plan.patient,
                study_uid=plan.study_uid,
                plan_uid=plan.uid,
                beam_number=delivery.beam.number,
                comment="SIMULATED with a wrong leaf gap, 50 mm deep, SSD 950 mm",
            )
