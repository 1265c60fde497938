"""Predicting the transit image of a beam, one sector of its arc at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import special

from epidverify.core.arrays import Floats
from epidverify.core.beams import open_field
from epidverify.core.compiled import compiled
from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import interpolate
from epidverify.core.threads import thread_pool
from epidverify.machine.beam import BeamModel
from epidverify.machine.machine import Machine
from epidverify.machine.transit import TransitModel
from epidverify.patient.beam_model import DEPTH_STEP_MM, SIGMAS_MM, kernel_weights
from epidverify.patient.body import Body
from epidverify.patient.geometry import mean_gantry_deg, sectors_of
from epidverify.patient.portal_dose import BLUR_MM, ChosenModel, transit_model_for
from epidverify.patient.prediction import (
    NO_CT,
    SHIFTS_MM,
    SURROUND,
    Doubt,
    IsocentreDose,
    Origin,
    PredictionFacts,
    TransitPrediction,
)
from epidverify.patient.rays import Absorber, PlacedBody, Slabs
from epidverify.patient.scatter import SCATTER_CELLS, physical_scatter
from epidverify.patient.scatter_network import ScatterNetwork, shipped_network
from epidverify.patient.sector import RAY_MM, Sector, SectorFluence, field_grid_of, over_response
from epidverify.predict.choice import panel_view_for

# The thickness that is assumed where there is no CT, and that `per_mm` is taken over.
TYPICAL_MM, _STEP_MM = 200.0, 5.0
# With less air than this behind the patient, the panel's cover would touch them.
_LEAST_GAP_MM = 50.0
# In MU times mm. Less scatters nothing that float32 could hold.
_NO_SOURCE = 1e-9
# A doubt is reported once it concerns this share of the field.
_DOUBT_SHARE = 0.02
# The field is where the open beam gives more than this share of its maximum.
_FIELD_SHARE = 0.2
# The spectrum predicts this much further than the thickest slab.
_BEYOND_SLABS_MM = 170.0
_RAY_DOUBTS = {
    "beyond_field_of_view": "passes where the body reaches the edge of the CT's field of view",
    "beyond_length": "passes beyond the end of the CT or of the body's contour",
    "along_couch": "runs along the couch, whose shape is not known without its structures",
    "beyond_slabs": "passes through much more water than the thickest slab",
}


@dataclass(frozen=True)
class TransitSetup:
    """One quality of a machine, with the panel at one distance. `seen` is the beam as the panel sees it."""

    seen: BeamModel
    chosen: ChosenModel
    sid_mm: float
    panel_softening: float
    network: ScatterNetwork | None
    blur_mm: float = BLUR_MM

    @classmethod
    def of(cls, beam: Beam, machine: Machine, quality: BeamQuality, sid_mm: float) -> "TransitSetup":
        calibration = machine.qualities[str(quality)].calibration
        if calibration is None:
            raise MachineError(f"{quality} has no panel calibration: commission it with images")
        blur_mm = math.sqrt(BLUR_MM**2 + np.mean(calibration.offset.variance_during(beam)))
        chosen, seen = transit_model_for(machine, quality, sid_mm), panel_view_for(machine, quality, beam)
        # A slab fit scales the network that it was made with, and no other.
        is_scaled = chosen.fit is None or chosen.model.network_sha256 == shipped_network().sha256
        network = shipped_network() if is_scaled else None
        return cls(seen, chosen, round(sid_mm), calibration.panel.softening, network, blur_mm)

    @property
    def model(self) -> TransitModel:
        return self.chosen.model

    def scatter_of(self, sector: Sector, sad_mm: float) -> tuple[Floats, bool]:
        """In MU on SCATTER_CELLS, and whether the network gave it."""
        scene = sector.scene(self.sid_mm, sad_mm, self.panel_softening)
        if scene.source.max() < _NO_SOURCE:
            return np.zeros(SCATTER_CELLS.shape, np.float32), False
        if scene.gap_mm < _LEAST_GAP_MM:
            raise InputError(
                f"a panel at {self.sid_mm:.0f} mm from the source would touch the patient: "
                "check that the image was taken through this patient, and its distance"
            )
        physical = physical_scatter(scene)
        learned = self.network.corrected(scene, physical) if self.network else None
        factors = self.model.physical_factors if learned is None else self.model.network_factors
        scatter = (physical if learned is None else learned) * factors.at(
            scene.typical(scene.lit.thickness_mm)
        )
        return scatter / over_response(self.panel_softening), learned is not None


def predict_transit(
    beam: Beam,
    machine: Machine,
    quality: BeamQuality,
    sid_mm: float,
    body: Body,
    bolus: frozenset[int] = frozenset(),
    files: Mapping[str, str] | None = None,
) -> TransitPrediction:
    """The portal dose of one fraction of a beam, as planned or as logged, with the panel at `sid_mm`.

    `bolus` holds the numbers of the beam's bolus structures. `files` is recorded in the origin.
    Raises an EpidVerifyError if the beam cannot be placed in the body, or the panel was never commissioned.
    """
    setup = TransitSetup.of(beam, machine, quality, sid_mm)
    couch_mm = 0.0 if body.couch else setup.model.couch_mm or 0.0
    placed = PlacedBody(beam, body, body.with_bolus(bolus), couch_mm)
    prediction = predict_behind(beam, setup, placed, Origin.of(beam, machine, quality, sid_mm, files or {}))
    couch = body.couch or ("none" if setup.model.couch_mm is None else "commissioned")
    doubts = list(prediction.facts.doubts)
    if not body.has_densities:
        doubts.append(Doubt(code=NO_CT, text="there is no CT, so lung, bone and gas count as water"))
    if couch == "none":
        doubts.append(Doubt(code="no_couch", text="neither structures nor slab images give the couch"))
    changes = {"couch": couch, "doubts": tuple(doubts), "notes": body.notes}
    return replace(prediction, facts=prediction.facts.model_copy(update=changes))


def predict_behind_water(
    beam: Beam, machine: Machine, quality: BeamQuality, sid_mm: float, thickness_mm: float = TYPICAL_MM
) -> TransitPrediction:
    """The same behind an even layer of water around the isocentre, for which no CT is needed."""
    origin = Origin.of(beam, machine, quality, sid_mm, {"water_mm": f"{thickness_mm:g}"})
    still = replace(beam, gantry_deg=np.zeros_like(beam.gantry_deg))
    water = Slabs(thickness_mm, thickness_mm / 2, side_mm=600, sad_mm=beam.sad_mm)
    return predict_behind(still, TransitSetup.of(beam, machine, quality, sid_mm), water, origin)


@lru_cache(maxsize=32)
def _change_per_mm(setup: TransitSetup, thickness_mm: float, field_mm: float) -> float:
    sides_mm = -field_mm / 2, field_mm / 2
    square = open_field(BeamQuality(0, None), sides_mm, sides_mm)
    fluence = SectorFluence.of(square, setup.seen, field_grid_of(square))
    axis, signals = Grid(0, 0, 1, 1, 1, 1), []
    for mm in (thickness_mm, thickness_mm + _STEP_MM):
        sector = Sector.of(fluence, Slabs(mm, mm / 2, side_mm=600), 0, setup.model)
        scatter, _ = setup.scatter_of(sector, square.sad_mm)
        signals.append(
            interpolate(sector.primary, sector.near.grid, axis) + interpolate(scatter, SCATTER_CELLS, axis)
        )
    return math.log((signals[1] / signals[0]).item()) / _STEP_MM


def change_per_mm(
    machine: Machine,
    quality: BeamQuality,
    sid_mm: float,
    thickness_mm: float = TYPICAL_MM,
    field_mm: float = 100,
) -> float:
    """The change of the logarithm of a square field's portal dose for one more mm of water: about −0.004."""
    # A panel that leaves no room for a patient took no transit image, and any usual distance serves.
    sid_mm = sid_mm if sid_mm > 1000 + thickness_mm / 2 + 2 * _LEAST_GAP_MM else 1500 + thickness_mm / 2
    return _change_per_mm(
        TransitSetup.of(open_field(quality), machine, quality, sid_mm), thickness_mm, field_mm
    )


def predict_behind(beam: Beam, setup: TransitSetup, absorber: Absorber, origin: Origin) -> TransitPrediction:
    grid, model = field_grid_of(beam), setup.model
    total: dict[str, Floats] = defaultdict(lambda: np.zeros((), np.float32))
    with thread_pool() as pool:
        # Added in a fixed order, so that the result does not depend on the threads.
        for sums in pool.map(lambda part: _sums(part[1], setup, absorber, grid), sectors_of(beam)):
            for name, values in sums.items():
                total[name] = total[name] + values
    maps = Grid.covering(grid.box.grown(-RAY_MM), RAY_MM)
    primary = np.maximum(total["primary"], 1e-20)
    unsure = {code: total[code] / primary for code in _RAY_DOUBTS if code in total}
    in_field = total["open"] >= _FIELD_SHARE * total["open"].max()
    shares = {code: float(share[in_field].mean()) for code, share in unsure.items()}
    scatter = float(total["scatter"][0].sum())
    network_share = round(float(total["by_network"]) / scatter, 3) if scatter else 0.0
    doubts = list(_doubts(setup, shares))
    if scatter and 1 - network_share >= _DOUBT_SHARE:
        doubts.append(_physical_doubt(setup, 100 * (1 - network_share)))
    facts = PredictionFacts(
        origin=origin,
        standing=setup.chosen.standing,
        network_share=network_share,
        couch="none",
        isocentre=_isocentre(total, maps, setup.seen),
        doubts=tuple(doubts),
        field=grid.shifted(*model.offset_mm),
        maps=maps.shifted(*model.offset_mm),
    )

    def in_gy(name: str, onto: Grid) -> Floats:
        return total[name] * model.gain.on(onto) * np.float32(setup.seen.gy_per_fluence_mu)

    return TransitPrediction(
        facts,
        field_gy=np.maximum(in_gy("field", grid), 0),
        surround_gy=np.maximum(in_gy("surround", SURROUND), 0),
        scatter_gy=in_gy("scatter", SCATTER_CELLS),
        thickness_mm=total["thickness"] / primary,
        per_mm=np.log(np.maximum(total["thicker"], 1e-20) / primary) / _STEP_MM,
        log_shifts=np.log(np.maximum(total["shifted"], 1e-20) / primary),
        unsure=np.minimum(sum(unsure.values(), np.zeros(maps.shape, np.float32)), 1),
    )


def _sums(part: Beam, setup: TransitSetup, absorber: Absorber, grid: Grid) -> dict[str, Floats]:
    """What one sector adds to each of the prediction's sums."""
    gantry_deg, model = mean_gantry_deg([part]), setup.model
    fluence = SectorFluence.of(part, setup.seen, grid, setup.blur_mm)
    sector = Sector.of(fluence, absorber, gantry_deg, model)
    near, primary, thickness_mm = fluence.near, np.maximum(sector.primary, 0), sector.near.thickness_mm
    scatter, by_network = setup.scatter_of(sector, part.sad_mm)
    thicker = near.behind(model, thickness_mm + np.float32(_STEP_MM))
    # The scatter's source is the primary times its thickness.
    source = float((primary * thickness_mm).sum())
    growth = float((thicker * (thickness_mm + _STEP_MM)).sum()) / source - 1 if source > 0 else 0.0
    head = interpolate(near.head_scatter, near.grid, grid) * np.float32(model.head_scatter_scale)
    centre_mm = float((primary * sector.near.moments[1]).sum()) / source if source > 0 else 0.0
    moves_mm = np.multiply.outer(absorber.axes(gantry_deg).T, SHIFTS_MM).transpose(0, 2, 1)
    shifted = _shifted(
        primary,
        model.spectrum.transmission(thickness_mm),
        moves_mm.reshape(-1, 3) / (part.sad_mm + centre_mm),
        near.grid.x0_mm / RAY_MM,
        near.grid.y0_mm / RAY_MM,
        part.sad_mm / RAY_MM,
    )
    sums = {
        "field": np.array([fluence.fine + head, sector.fine_primary()]),
        "surround": np.array([fluence.wide.total(model), sector.wide_primary]),
        "scatter": np.array([scatter, scatter * growth / _STEP_MM]),
        "by_network": scatter.sum() * by_network,
        "open": near.total(model),
        "primary": primary,
        "thickness": primary * thickness_mm,
        "thicker": thicker,
        "shifted": shifted.reshape(3, len(SHIFTS_MM), *primary.shape),
        "isocentre": _at_isocentre(sector, setup.seen),
    }
    for code, rays in absorber.unsure(gantry_deg, SURROUND).items():
        sums[code] = primary * interpolate(rays, SURROUND, near.grid)
    if setup.chosen.fit:
        sums["beyond_slabs"] = primary * (thickness_mm > setup.chosen.fit.thickest_mm + _BEYOND_SLABS_MM)
    return sums


@compiled
def _shifted(
    primary: Floats, transmission: Floats, moves: Floats, x0: float, y0: float, sad: float
) -> Floats:
    """The primary behind a body that has moved, whose shadow moves and shrinks with it.

    Each row of `moves` is along the gantry frame's x, y and the beam, over the body's distance from the
    source. The other lengths are in pixels.
    """
    ny, nx = primary.shape
    before = primary / transmission
    shifted = np.empty((len(moves), ny, nx), np.float32)
    columns, along_x, line = np.empty(nx, np.uint32), np.empty(nx, np.float32), np.empty(nx, np.float32)
    for move in range(len(moves)):
        for ix in range(nx):
            x = min(max(ix + (x0 + ix) * moves[move, 2] - sad * moves[move, 0], 0.0), nx - 1.001)
            columns[ix], along_x[ix] = int(x), x - int(x)
        for iy in range(ny):
            y = min(max(iy + (y0 + iy) * moves[move, 2] - sad * moves[move, 1], 0.0), ny - 1.001)
            lower, upper, share = transmission[int(y)], transmission[int(y) + 1], np.float32(y - int(y))
            for ix in range(nx):
                line[ix] = lower[ix] + share * (upper[ix] - lower[ix])
            for ix in range(nx):
                left, right = line[columns[ix]], line[columns[ix] + np.uint32(1)]
                shifted[move, iy, ix] = before[iy, ix] * (left + along_x[ix] * (right - left))
    return shifted


_kernel_weights = lru_cache(maxsize=8)(kernel_weights)


def _at_isocentre(sector: Sector, seen: BeamModel) -> Floats:
    """At the isocentre, and beside it in the middle of the field's brightest part."""
    row, column = np.unravel_index(sector.fluence.wide.direct.argmax(), SURROUND.shape)
    points_mm = (0.0, 0.0), (SURROUND.x_mm[column], SURROUND.y_mm[row])
    return np.array([_dose_at(Grid(x, y, 1, 1, 1, 1), sector, seen) for x, y in points_mm])


def _dose_at(point: Grid, sector: Sector, seen: BeamModel) -> list[float]:
    """The dose in MU, the same a little deeper, and the dose times the depth and the whole thickness."""
    box = sector.near.grid.box
    is_near = box.x_min_mm < point.x0_mm < box.x_max_mm and box.y_min_mm < point.y0_mm < box.y_max_mm
    rays, incident = (sector.near, sector.fluence.near) if is_near else (sector.wide, sector.fluence.wide)
    grid = rays.grid
    depth_mm, whole_mm = (interpolate(mm, grid, point).item() for mm in (rays.upstream_mm, rays.thickness_mm))
    along_x, along_y = (
        np.diff(special.ndtr(mm / np.maximum(SIGMAS_MM, 1e-3)[:, None]))
        for mm in (grid.x_edges_mm - point.x0_mm, grid.y_edges_mm - point.y0_mm)
    )
    spread = ((along_y @ incident.total(sector.model)) * along_x).sum(axis=1)
    weights = _kernel_weights(seen)
    rows = np.minimum(np.rint((depth_mm + np.array([0, _STEP_MM])) / DEPTH_STEP_MM), len(weights) - 1)
    dose, deeper = weights[rows.astype(int)] @ spread
    return [dose, deeper, dose * depth_mm, dose * whole_mm]


def _isocentre(total: Mapping[str, Floats], maps: Grid, seen: BeamModel) -> IsocentreDose:
    on_axis, beside = np.maximum(total["isocentre"], 1e-20).tolist()
    is_in_field = interpolate(total["open"], maps, Grid(0, 0, 1, 1, 1, 1)).item() >= total["open"].max() / 3
    dose, deeper, depth, whole = on_axis if is_in_field else beside
    return IsocentreDose(
        gy=on_axis[0] * seen.gy_per_fluence_mu,
        per_mm=math.log(deeper / dose) / _STEP_MM,
        depth_mm=depth / dose,
        upstream_share=depth / whole,
        is_in_field=bool(is_in_field),
    )


def _doubts(setup: TransitSetup, shares: Mapping[str, float]) -> Iterator[Doubt]:
    generic = {
        "no_slab_fit": "the machine was not commissioned with slabs",
        "slab_fit_outdated": "the bare panel was commissioned again after the slabs",
        "other_distance": f"no slabs were imaged with the panel at {setup.sid_mm:.0f} mm",
    }
    if cause := generic.get(setup.chosen.standing):
        yield Doubt(code=setup.chosen.standing, text=f"{cause}, so the transit model is generic")
    for code, share in shares.items():
        if share >= _DOUBT_SHARE:
            text = f"{100 * share:.0f} % of the field {_RAY_DOUBTS[code]}"
            yield Doubt(code=code, text=text, values={"field_percent": round(100 * share, 1)})


def _physical_doubt(setup: TransitSetup, percent: float) -> Doubt:
    cause = (
        "the beam is outside the network's range" if setup.network else "the slab fit is for another network"
    )
    text = f"the physical model gave {percent:.0f} % of the scatter, as {cause}"
    return Doubt(code="physical_scatter", text=text, values={"scatter_percent": round(percent, 1)})
