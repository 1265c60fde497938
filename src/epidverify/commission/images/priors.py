"""Where the fit starts, and what it keeps where the images are silent."""

from collections.abc import Sequence

import numpy as np

from epidverify.commission.images.observation import Observation
from epidverify.commission.images.parameters import FLOOD, Models, Parameter
from epidverify.commission.water_view import output_factors
from epidverify.core.arrays import Floats
from epidverify.core.beams import open_field
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel
from epidverify.machine.curves import RadialCurve
from epidverify.machine.panel import PanelLayout, PanelModel
from epidverify.predict.aperture import thin_pairs
from epidverify.predict.signal import predict_signal

_KERNEL = {0.8: 0.5, 2.0: 0.08, 5.0: 0.06, 12.0: 0.06, 28.0: 0.06, 60.0: 0.06, 130.0: 0.05}
_FLOOD_KNOT_MM = 12.0
# The arm thickens toward the gantry, and is narrower than the panel.
_ARM_ALONG, _ARM_ACROSS = (0.0, 0.0, 0.0, 0.0, 0.1, 0.4, 0.7, 0.9, 1.0), (1.0, 0.9, 0.7, 0.5, 0.4)
_JAW_DEPTH_MM = 70.0
# The beam reaches about twice as far behind a tip of half the thickness as behind a whole one.
_TONGUE_RELIEF_MM = 0.8
_IVIEW_BLOCKS = ((1.0,) * 8,) * 2
_OUTPUT_SIDES_MM, _OUTPUT_SIGMA = (30, 60, 160, 280), 0.002


def has_arm_backscatter(acquisition: Acquisition) -> bool:
    """The aS500 and aS1000, known by their oblong shape, have no shield against their arm."""
    return acquisition.panel.rows != acquisition.panel.columns


def prior_head(beam: BeamModel, layers: Sequence[LeafLayer]) -> BeamModel:
    """With typical values for what a tank does not show, and neutral ones for each kind of leaf."""
    jaws = {
        name: getattr(beam, name).model_copy(update={"depth_mm": _JAW_DEPTH_MM})
        for name in ("jaws_x", "jaws_y")
    }
    pairs = layers[0].pairs if layers else 0
    leaves: dict[str, object] = {
        "tongue_relief_mm": _TONGUE_RELIEF_MM,
        "transmission_factor_by_pair": (1.0,) * pairs,
        "extra_offset_by_pair_mm": (0.0,) * pairs,
        "extra_gap_by_pair_mm": (0.0,) * pairs,
        "interleaf_extra_by_pair_mm": (0.0,) * pairs,
    }
    if layers and thin_pairs(layers[0]).any():
        leaves |= {"thin_leaf_gap_mm": 0.0, "thin_leaf_transmission": 1.0}
    if len(layers) > 1:
        leaves["second_layer_gap_mm"] = 0.0
    return beam.model_copy(update={**jaws, "leaves": beam.leaves.model_copy(update=leaves)})


def _prior_layout(acquisition: Acquisition) -> PanelLayout:
    if has_arm_backscatter(acquisition):
        return PanelLayout(arm_along=_ARM_ALONG, arm_across=_ARM_ACROSS)
    return PanelLayout() if acquisition.panel.signal_unit == "CU" else PanelLayout(block_gains=_IVIEW_BLOCKS)


def prior_panel(beam: BeamModel, quality: BeamQuality, acquisition: Acquisition, pixels: Grid) -> PanelModel:
    """A typical panel, with the response that calibrating it in this beam's flood field would give."""
    plain = PanelModel(
        signal_per_mu=1.0,
        kernel_sigmas_mm=tuple(_KERNEL),
        kernel_weights=tuple(_KERNEL.values()),
        flood=RadialCurve(),
        softening=0.04 if quality.fff else 0.13,
        flood_distance_mm=acquisition.sid_mm,
        layout=_prior_layout(acquisition),
    )
    half_x_mm, half_y_mm = pixels.nx * pixels.dx_mm / 2, pixels.ny * pixels.dy_mm / 2
    grid = Grid.centred(max(half_x_mm, half_y_mm), 4.0)
    flood_field = open_field(quality, (-200, 200), (-200, 200))
    flood = predict_signal(flood_field, beam, plain, acquisition, grid).values
    radii_mm = np.arange(0, min(np.hypot(half_x_mm, half_y_mm) + _FLOOD_KNOT_MM, 230), _FLOOD_KNOT_MM)
    diagonal = np.interp(radii_mm, np.sqrt(2) * grid.x_mm, np.diagonal(flood))
    # Varian's calibration puts the beam's profile back after the flood field has taken it out.
    response = (beam.off_axis.at(radii_mm) if acquisition.panel.signal_unit == "CU" else 1) / diagonal
    on_panel_mm = radii_mm * acquisition.sid_mm / acquisition.sad_mm
    curve = RadialCurve(radii_mm=tuple(on_panel_mm), values=tuple(response / response[0]))
    return plain.model_copy(update={"flood": curve})


def unit_correction(observations: Sequence[Observation]) -> RadialCurve:
    """A neutral correction that reaches as far off axis as some field does; beyond, it stays constant."""
    reach_mm = 0.0
    for observation in observations:
        grid, pixels, acquisition = observation.grid, observation.pixels, observation.acquisition
        radius_mm = np.hypot(grid.x_mm - pixels.x_mm.mean(), grid.y_mm[:, None] - pixels.y_mm.mean())
        reach_mm = max(reach_mm, radius_mm[observation.image > 0.5 * observation.peak].max())
    radii_mm = np.arange(0, reach_mm + 1, _FLOOD_KNOT_MM) * acquisition.sid_mm / acquisition.sad_mm
    return RadialCurve(radii_mm=tuple(radii_mm), values=(1.0,) * len(radii_mm))


def prior_covariance(parameters: list[Parameter], prior: Models, layers: Sequence[LeafLayer]) -> Floats:
    """Values are independent, except that the off-axis response is smooth, and 1 on the axis."""
    covariance = np.diag([parameter.sigma**2 for parameter in parameters])
    knots = [index for index, parameter in enumerate(parameters) if parameter.path[:-1] == FLOOD]
    radii_mm = _FLOOD_KNOT_MM * np.arange(len(knots) + 1)
    apart_mm = radii_mm[:, None] - radii_mm
    smooth = sum(
        size**2 * np.exp(-0.5 * (apart_mm / length_mm) ** 2)
        for size, length_mm in ((0.1, 150), (0.01, 40), (0.002, 8))
    )
    change = np.hstack([-np.ones((len(knots), 1)), np.eye(len(knots))])
    covariance[np.ix_(knots, knots)] = change @ smooth @ change.T
    if not prior.beam.from_beam_data:
        return covariance
    # A panel shows the shape of head scatter better than a tank, but the tank's output factors must stay.
    slopes = _output_slopes(parameters, prior, layers)
    shared = covariance @ slopes
    spread = slopes.T @ shared + _OUTPUT_SIGMA**2 * np.eye(len(_OUTPUT_SIDES_MM))
    return np.asarray(covariance - shared @ np.linalg.solve(spread, shared.T))


def _output_slopes(parameters: list[Parameter], prior: Models, layers: Sequence[LeafLayer]) -> Floats:
    def outputs(model: BeamModel) -> Floats:
        return np.log(output_factors(model, _OUTPUT_SIDES_MM, layers))

    before, slopes = outputs(prior.beam), np.zeros((len(parameters), len(_OUTPUT_SIDES_MM)))
    for row, parameter in zip(slopes, parameters, strict=True):
        if "head_scatter" in parameter.path or parameter.path[-1] in ("source_distance_mm", "depth_mm"):
            step = 0.3 * parameter.sigma
            moved = prior.with_values([(parameter.path, prior.value(parameter.path) + step)])
            row[:] = (outputs(moved.beam) - before) / step
    return slopes
