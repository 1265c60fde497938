"""A made-up linac whose images come from the product's own forward model: quick, and exact by design."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count

import pydicom
from builders import SIX_MV, make_beam
from typer.testing import CliRunner

from epidverify.api.verify import VerifyOptions, verify
from epidverify.cli.main import app
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition, PanelType, PortalImage
from epidverify.core.plan import Patient, Plan
from epidverify.core.planes import Signal
from epidverify.core.source import SourceFile
from epidverify.formats.images.write import write_image
from epidverify.formats.plans.write import write_plan
from epidverify.machine.curves import RadialCurve
from epidverify.machine.folder import save_machine
from epidverify.machine.machine import Calibration, Machine, QualityModel
from epidverify.machine.offset import PanelOffset
from epidverify.machine.panel import PanelModel
from epidverify.predict.generic import generic_model
from epidverify.predict.signal import predict_signal

PATIENT = Patient("P1", "Test^Phantom")
MORNING = datetime(2025, 3, 4, 8, 0)
# It holds a 100 mm square, with a third of the pixels of the usual panel.
SMALL_PANEL = Grid(-79.5, -79.5, 1, 1, 160, 160)
_numbers = count(1)


def edit_dicom(path, change):
    """`change(dataset)` edits the file in place."""
    dataset = pydicom.dcmread(path)
    change(dataset)
    dataset.save_as(path)


def run(*words):
    """The command line, in this process. A bug fails the test."""
    outcome = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert "epidverify itself failed" not in outcome.output
    return outcome


def new_uid():
    return f"2.25.{next(_numbers)}"


class Clinic:
    """Saves its machine in `folder`. The panel is 280 mm wide and 260 mm high at the isocentre."""

    def __init__(self, folder, elekta=False, offset_mm=(0.0, 0.0), beam_model=None, pixels=None):
        self.sid_mm, self.offset_mm = (1600.0 if elekta else 1000.0), offset_mm
        self.pixels = pixels or Grid(-139.5, -129.5, 1, 1, 280, 260)
        self.panel = PanelType(*self.pixels.shape, self.sid_mm / 1000, "elekta-counts" if elekta else "CU")
        self.beam_model = beam_model or generic_model(SIX_MV, make_beam((0, 1)).layers)
        self.panel_model = PanelModel(
            signal_per_mu=0.01,
            kernel_sigmas_mm=(3.0, 20.0),
            kernel_weights=(0.1, 0.1),
            flood=RadialCurve(),
            softening=0.0,
            flood_distance_mm=self.sid_mm,
        )
        offset = PanelOffset(x_mm=(offset_mm[0], 0, 0, 0, 0), y_mm=(offset_mm[1], 0, 0, 0, 0))
        model = QualityModel(
            commissioned_at=datetime(2025, 1, 1, tzinfo=UTC),
            software_version="0",
            beam=self.beam_model,
            calibration=Calibration(
                panel=self.panel_model, offset=offset, distances_mm=(self.sid_mm,), simulated=True
            ),
        )
        self.machine = Machine(format_version=1, name="Linac", panel=self.panel, qualities={"6x": model})
        self.folder = folder
        save_machine(self.machine, folder)

    def verify(self, folder, out=None, **options):
        """The one result for the folder."""
        (result,) = verify([folder], self.folder, out, VerifyOptions(**options))
        return result

    def plan(self, folder, beams, label="Plan", patient=PATIENT, name="plan.dcm"):
        """Write a plan, and return it."""
        folder.mkdir(parents=True, exist_ok=True)
        plan = Plan(SourceFile(name), new_uid(), label, patient, new_uid(), tuple(beams))
        write_plan(folder / name, plan)
        return plan

    def acquisition(self, plan, beam, **header):
        """A header that tells the truth about `beam`, but for the fields given. Later calls are later."""
        truthful = Acquisition(
            source=SourceFile(""),
            uid=new_uid(),
            panel=self.panel,
            sid_mm=self.sid_mm,
            patient=plan.patient if plan else PATIENT,
            study_uid=plan.study_uid if plan else new_uid(),
            machine_name="Linac",
            taken_at=MORNING + timedelta(seconds=next(_numbers)),
            quality=beam.quality,
            plan_uid=plan.uid if plan else None,
            beam_number=beam.number if plan else None,
            meterset_mu=beam.meterset_mu,
            meterset_trusted=True,
            gantry_deg=beam.gantry_deg[-1] % 360,
            collimator_deg=beam.collimator_deg[-1] % 360,
            jaws_x_mm=tuple(beam.jaws_x_mm[-1]),
            jaws_y_mm=tuple(beam.jaws_y_mm[-1]),
            simulated=True,
        )
        return replace(truthful, **header)

    def deliver(self, path, plan, beam, edit=None, pixels=None, **header):
        """Write the image of `beam`, which need not be the plan's. `edit(values, grid)` changes it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        facts, grid = self.acquisition(plan, beam, **header), pixels or self.pixels
        signal = predict_signal(beam, self.beam_model, self.panel_model, facts, grid, self.offset_mm)
        if edit:
            signal = Signal(grid, edit(signal.values.copy(), grid))
        write_image(path, PortalImage(facts, signal))
        return path

    def case(self, folder, beams, **plan_options):
        """A plan, with a faultless image of each beam as `1.dcm`, `2.dcm` and so on."""
        plan = self.plan(folder, beams, **plan_options)
        for beam in beams:
            self.deliver(folder / f"{beam.number}.dcm", plan, beam)
        return plan


def check_of(result, name):
    """The one check of this name."""
    (check,) = (check for check in result.checks if check.name == name)
    return check


def answers(result):
    """The values of each check, by its name and code."""
    return {(check.name, check.code): check.values for check in result.checks}


def objections(result):
    """The codes of the checks that ask for a review, or fail."""
    return {check.code for check in result.checks if check.is_objection}
