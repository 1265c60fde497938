"""A folder of clinical plans as a study's beams, each on a virtual linac that has the plan's MLC."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from epidverify.api.commission import commission
from epidverify.api.commissioning_plan import write_commissioning_plan
from epidverify.api.simulate import simulate
from epidverify.commission.delivery_limits import recognise_mlc
from epidverify.core.beams import is_step_and_shoot
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import discover
from epidverify.formats.plans.write import write_plan
from epidverify.machine.folder import MACHINE_FILE, load_machine
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.plans import plan_of
from epidverify.storage import staged_folder
from epidverify.studies.linacs import PANELS, CommissionedLinac, StudyBeam


@dataclass(frozen=True)
class Installation:
    """A sister of a virtual linac with the MLC of `template`, in the qualities that the plans use."""

    model: str
    seed: int
    mlc: str
    qualities: tuple[BeamQuality, ...]
    template: Beam = field(compare=False)

    def __str__(self) -> str:
        return f"{self.model} with {self.mlc}"

    @property
    def folder_name(self) -> str:
        return "-".join(map(str, (self.model, self.seed, self.mlc.split()[0], *self.qualities)))

    def commissioned(self, machines: Path) -> CommissionedLinac:
        """From the commissioning plan's images and the beam data. A machine in `machines` is reused."""
        linac = virtual_linac(self.model, self.seed)
        boundaries_mm = tuple(self.template.layers[0].boundaries_mm.tolist())
        linac = replace(
            linac, qualities=self.qualities, collimator=replace(linac.collimator, boundaries_mm=boundaries_mm)
        )
        name = self.folder_name
        if not (machines / name / MACHINE_FILE).exists():
            with tempfile.TemporaryDirectory() as scratch, staged_folder(machines / name) as stage:
                for quality in self.qualities:
                    self._commission(linac, quality, Path(scratch, str(quality)), stage)
        return CommissionedLinac(linac, load_machine(machines / name).machine)

    def _commission(self, linac: VirtualLinac, quality: BeamQuality, work: Path, machine: Path) -> None:
        work.mkdir()
        template = replace(self.template, quality=quality, machine_name=linac.machine_name)
        write_plan(work / "template.dcm", plan_of([template], "template"))
        plan = write_commissioning_plan(work / "template.dcm", work, PANELS[self.model], linac.panel.sid_mm)
        images = simulate(linac, work / "images", plan.plan_path).delivery
        data = simulate(replace(linac, qualities=(quality,)), work / "data", beam_data=True).beam_data
        commission([path for path in (images, data) if path], machine)


@dataclass(frozen=True)
class PlanBeams:
    """`left_out` says which beams no virtual linac can be commissioned for, and why."""

    beams: list[tuple[Installation, StudyBeam]]
    left_out: list[str]


def beams_in(folder: Path, seed: int, most_of_a_plan: int | None = None) -> PlanBeams:
    """The treatment beams of the plans in a folder, without its subfolders. The linacs serve them all."""
    if not folder.is_dir():
        raise InputError(f"{folder}: this is not a folder: give --plans a folder of RT Plans")
    plans = discover(sorted(file for file in folder.iterdir() if file.is_file())).plans
    cases: dict[tuple[str, str], dict[StudyBeam, bool]] = defaultdict(dict)
    left_out = []
    for place, plan in enumerate(plans):
        name = Path(plan.source.name).stem
        left_out += [f"{name}, beam {b.number}: {b.reason}" for b in plan.excluded if not b.skipped]
        count = min(len(plan.beams), most_of_a_plan or len(plan.beams))
        chosen = np.linspace(0, len(plan.beams) - 1, count).round()
        for index, beam in enumerate(plan.beams):
            # A plan that does not say is delivered flattened.
            beam = replace(beam, quality=BeamQuality(beam.quality.energy_mv, bool(beam.quality.fff)))
            try:
                mlc = recognise_mlc(beam)
            except InputError:
                left_out.append(f"{name}, beam {beam.number}: no commissioning plan is written for its MLC")
                continue
            beam_seed = 1_000_000 * seed + 1000 * place + index
            case = StudyBeam(
                _technique(beam),
                beam.quality,
                beam,
                beam_seed,
                f"{name}-{plan.source.sha256[:6]}-{beam.number}",
            )
            cases[linac_model_for(mlc.name, mlc.panels, beam.quality), mlc.name][case] = index in chosen
    beams = []
    for (model, mlc_name), own in cases.items():
        qualities = tuple(sorted({case.quality for case in own}, key=lambda q: (q.energy_mv, q.fff)))
        installation = Installation(model, seed, mlc_name, qualities, next(iter(own)).beam)
        beams += [(installation, case) for case, is_chosen in own.items() if is_chosen]
    if not beams:
        raise InputError(f"{folder}: it holds no plan that a virtual linac can deliver")
    return PlanBeams(beams, left_out)


def linac_model_for(mlc: str, panels: tuple[str, ...], quality: BeamQuality) -> str:
    for model in ("agility", "halcyon"):
        if PANELS[model] in panels:
            return model
    return "clinac" if mlc.startswith("Millennium") and not quality.fff else "truebeam"


def _technique(beam: Beam) -> str:
    if beam.is_arc:
        return "arc"
    if not beam.is_modulated:
        return "static"
    return "step-and-shoot" if is_step_and_shoot(beam) else "sliding-window"
