"""The fluence of a patient's arc, beside the meterset map of pymedphys."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from epidverify.core.beams import at_moments
from epidverify.core.grid import Grid
from epidverify.formats.plans.read import read_plan
from epidverify.predict.fluence import predict_fluence
from epidverify.predict.generic import generic_model
from rows.common import agreed, faster, growth, memory

CONTROL_POINTS = 178
# That of pymedphys, for a Millennium or an Agility and the options below.
GRID = Grid(-210, -200, 1, 1, 421, 401)


def prepare(setup):
    """The plan is public."""


def arc(data):
    beams = read_plan(Path(data, "plans", "eclipse-arcs.dcm")).beams
    return next(beam for beam in beams if len(beam.cumulative_mu) == CONTROL_POINTS)


def meterset_map(beam):
    """The call that makes it, and its grid."""
    from pymedphys import metersetmap

    layer = beam.layers[0]
    # It gives each row to the nearest leaf centre, which is wrong where leaves change width: so split them.
    widths_mm = np.diff(layer.boundaries_mm)
    parts = np.round(widths_mm / widths_mm.min()).astype(int)
    leaves_mm = np.repeat(np.stack([-layer.bank1_mm, layer.bank2_mm], axis=-1), parts, axis=1)
    options = {
        "leaf_pair_widths": (widths_mm.min(),) * parts.sum(),
        "max_leaf_gap": 420,
        "grid_resolution": 1,
    }
    axes = metersetmap.grid(**options)
    grid = Grid(axes["mlc"][0], axes["jaw"][0], 1, 1, len(axes["mlc"]), len(axes["jaw"]))
    return partial(
        metersetmap.calculate, beam.cumulative_mu, leaves_mm, beam.jaws_y_mm * [-1, 1], **options
    ), grid


def difference_percent(beam, theirs, grid):
    """The largest, without what pymedphys lacks: leaf effects, X jaws and a collimator angle."""
    from ideal import ideal_model

    bare = replace(beam, jaws_x_mm=None, collimator_deg=np.zeros_like(beam.collimator_deg))
    own = predict_fluence(bare, ideal_model(beside_transmission=0), grid).mu
    return 100 * np.abs(own - theirs).max() / theirs.max()


def ours(data, control_points):
    beam = at_moments(arc(data), np.linspace(0, CONTROL_POINTS - 1, int(control_points)))
    return partial(predict_fluence, beam, generic_model(beam.quality, beam.layers), GRID), lambda _: None


def of_pymedphys(data, folder):
    return meterset_map(arc(data))[0], partial(np.save, Path(folder, "pymedphys.npy"))


def lines(setup):
    peer = setup.time(of_pymedphys, setup.data, setup.folder, repeats=0)
    beam = arc(setup.data)
    percent = difference_percent(beam, np.load(setup.folder / "pymedphys.npy"), meterset_map(beam)[1])
    answers = agreed(percent < 0.1, f"within {percent:.2f} % of the maximum, with bare leaves")
    first = setup.first_run(ours, setup.data, CONTROL_POINTS)
    own, large = (setup.time(ours, setup.data, count) for count in (CONTROL_POINTS, 10 * CONTROL_POINTS))
    yield (
        "Fluence of a 178-point arc, 1 mm, full leaf model",
        "pymedphys's meterset map",
        answers,
        *faster(own.seconds, peer.seconds),
        memory(own, peer),
        growth(own.seconds, large.seconds, large.mb),
        first,
    )
