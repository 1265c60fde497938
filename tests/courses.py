"""Courses on the made-up linac, behind a patient who is a map of thickness: quick, and exact by design."""

from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
from builders import make_beam
from clinic import Clinic

from epidverify.api.transit import TransitOptions, transit
from epidverify.core.grid import Grid

MONDAY = datetime(2025, 3, 3, 9, 0)
PER_MM = 0.0045
PANEL = Grid(-63.5, -63.5, 1, 1, 128, 128)


def placed(beam, **changes):
    return replace(beam, isocentre_mm=(0.0, 0.0, 0.0), couch_deg=0.0, patient_position="HFS", **changes)


def front(**options):
    return placed(make_beam((-40, 40), jaws_x=(-42, 42), jaws_y=(-40, 40), **options))


def side(**options):
    return placed(make_beam((-35, 10), jaws_x=(-37, 12), jaws_y=(-25, 40), gantry=90, number=2, **options))


def body_mm(x_mm, y_mm):
    """A round trunk, with a lung and a bone off its centre."""
    lung = 70 * np.exp(-((x_mm - 15) ** 2 + (y_mm + 10) ** 2) / 500)
    bone = 40 * np.exp(-((x_mm + 18) ** 2 + (y_mm - 15) ** 2) / 300)
    return 200 - x_mm**2 / 150 - lung + bone


def behind(thickness_mm=body_mm, output=1.0):
    def edit(values, grid):
        return values * output * np.exp(-PER_MM * thickness_mm(grid.x_mm, grid.y_mm[:, None]))

    return edit


class Treatment:
    """One plan in a folder, with a folder in it for each day."""

    def __init__(self, folder, beams=None, clinic=None, **plan_options):
        self.clinic = clinic or Clinic(folder / "machine", pixels=PANEL)
        self.folder, self.beams = folder / "course", beams or [front(), side()]
        self.plan = self.clinic.plan(self.folder, self.beams, **plan_options)

    def give(self, day, beams=None, edit=None, hours=0.0, name="", **header):
        """Each beam two minutes after the one before it."""
        for place, beam in enumerate(self.beams if beams is None else beams):
            time = MONDAY + timedelta(days=day - 1, hours=hours, minutes=2 * place)
            path = self.folder / f"day-{day}" / f"{self.plan.label}{name}-{hours}-{place}.dcm"
            self.clinic.deliver(path, self.plan, beam, edit or behind(), **({"taken_at": time} | header))
        return self

    def judge(self, out=None, **options):
        return transit([self.folder], self.clinic.folder, out, TransitOptions(**options))


def verdicts(results):
    return [
        result.verdict.value if result.needs_a_look or not result.reasons else "baseline"
        for result in results
    ]


def kinds(result):
    return [[finding.kind for finding in beam.findings] for beam in result.beams]


def codes(result):
    return {check.code for check in result.checks}
