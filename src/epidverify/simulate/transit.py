"""Transit images: the virtual linac's beam through a body and onto its panel.

The beam that leaves the head is kept from one fraction to the next, whole and by sectors of the arc.
Its way through the body, primary and scatter alike, is computed anew for each body.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats
from epidverify.core.beams import at_moments
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose, Fluence, Signal
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average, interpolate
from epidverify.simulate.bodies import VoxelBody
from epidverify.simulate.detector import Incident, binned
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import (
    DEPTHS_MM,
    OUTPUT_SD_PERCENT,
    Emission,
    SimulatedDelivery,
    VirtualLinac,
    distorted,
    output_factor,
)
from epidverify.simulate.parts import COARSE, FINE, SAD_MM
from epidverify.simulate.photons import BodyPose, Histories, SourceRays, paths_mm, scatter_signal, transmitted
from epidverify.simulate.spectrum import GROUPS, RADII_MM, Spectrum, attenuation, by_group, response, rings

NEAREST_PANEL_MM = 1300.0
SECTOR_DEG = 5.0
# The scatter's noise is then about 1 % of itself.
HISTORIES = 6000
# What is faint, and the head's scatter, are traced on a sparse grid. An arc averages over many.
_SPARSE = Grid(-252.0, -252.0, 8.0, 8.0, 64, 64)
_SPARSE_IN_ARCS = Grid(-248.0, -248.0, 16.0, 16.0, 32, 32)
# Of a sector's brightest pixel. In an arc, what passes through the leaves is faint.
_FAINT, _FAINT_IN_ARCS = 0.002, 0.04
_GROUP_OF = np.concatenate([np.full(len(attenuation()[0][group]), i) for i, group in enumerate(GROUPS)])
# The dose at the isocentre is that of the fluence averaged within this radius, which four pixels fill.
_POINT_MM = 3.0


@dataclass(frozen=True, eq=False)
class TransitDelivery(SimulatedDelivery):
    """`dose` is still that in water without the body. `isocentre_gy` is the dose in the body.

    It comes from the kernels in water at the isocentre's radiological depth, and is 0 with nothing above it.
    """

    isocentre_gy: float


@dataclass(frozen=True, eq=False)
class TransitTruth:
    """Images without noise or ghosting: with no body, of what passes the body, and of what it scatters.

    They have the image's own pixels and unit, and their grid is where those pixels truly lie in the beam.
    """

    open: Signal
    primary: Signal
    scatter: Signal
    isocentre_gy: float


@dataclass(frozen=True, eq=False)
class ScatterSample:
    """What the phosphor absorbs, before glare and the flood field. 1 MU of open beam on the axis gives 1."""

    grid: Grid
    open: Floats
    primary: Floats
    scatter: Floats
    thickness_mm: Floats


@dataclass(frozen=True, eq=False)
class _Sectors:
    """A beam by gantry angle, as rays that carry a signal by energy.

    The first rays are the bright pixels of COARSE, at the flat indices `bright`. The rest are all pixels of
    `sparse` in each sector. `faint` is the primary beam on those, and `stray` the head's scatter.
    `depth_gy` is each sector's dose on the axis at each of DEPTHS_MM.
    """

    gantry_deg: Floats
    rays: SourceRays
    bright: NDArray[np.intp]
    signal: Floats
    sparse: Grid
    faint: Floats
    stray: Floats
    histories: Histories
    depth_gy: Floats


def deliver_transit(
    linac: VirtualLinac,
    beam: Beam,
    body: VoxelBody,
    faults: Iterable[Fault] = (),
    seed: int = 0,
    day_percent: float = 0.0,
) -> TransitDelivery:
    """Deliver one beam through a body. The seed sets the day, the noise and the beam's own change of output.

    `day_percent` is a further change of output that is no error.
    """
    faults = tuple(fault for fault in faults if fault.beam in (None, beam.number))
    random = np.random.default_rng([linac.seed, 9, seed, abs(beam.number)])
    output_percent = float(random.normal(day_percent, OUTPUT_SD_PERCENT))
    factor = np.float32(output_factor(output_percent, faults))
    emission, sectors = _prepared(linac, beam, _shaping(faults))
    passed, scattered, gy = _through(linac, emission, sectors, body)
    arriving = Incident(passed.primary * factor, (passed.scatter + scattered) * factor)
    mark = float(arriving.scatter.sum(dtype=float))
    image = linac.image_of(replace(emission, faults=faults), arriving, random, seed, mark)
    dose = Dose(FINE, emission.dose.gy * factor)
    return TransitDelivery(
        beam, image, dose, faults, emission.mu, output_percent, 0.0, emission.axis_mm, gy * float(factor)
    )


def deliver_fraction(
    linac: VirtualLinac,
    plan: Plan,
    body: VoxelBody,
    faults: Sequence[Fault] = (),
    seed: int = 0,
    day_percent: float = 0.0,
) -> Iterator[TransitDelivery]:
    """Deliver each beam in turn through a body, on the day that the seed sets."""
    return linac.in_turn(
        plan, faults, seed, lambda beam: deliver_transit(linac, beam, body, faults, seed, day_percent)
    )


def transit_truth(
    linac: VirtualLinac, beam: Beam, body: VoxelBody, faults: Iterable[Fault] = ()
) -> TransitTruth:
    """What `deliver_transit` shows on average, in its parts."""
    faults = tuple(fault for fault in faults if fault.beam in (None, beam.number))
    emission, sectors = _prepared(linac, beam, _shaping(faults))
    passed, scattered, gy = _through(linac, emission, sectors, body)
    imager, factor = linac.imager(emission.actual.quality), output_factor(0.0, faults)
    parts = emission.incident, passed, Incident(np.zeros_like(passed.primary), scattered)
    signals = [imager.expected(part, np.array(emission.axis_mm)) for part in parts]
    bare, primary, scatter = (replace(signal, values=signal.values * factor) for signal in signals)
    return TransitTruth(bare, primary, scatter, gy * factor)


def scatter_sample(
    linac: VirtualLinac,
    fluence: Fluence,
    body: VoxelBody,
    gantry_deg: float,
    quality: BeamQuality,
    onto: Grid,
    *,
    pose: BodyPose = BodyPose(),  # noqa: B008  (frozen)
    histories: int = HISTORIES // 2,
    seed: int = 0,
) -> ScatterSample:
    """Any fluence through a body, without the head and the panel's read-out: quick enough to train on.

    The linac gives the spectrum, the phosphor and the panel's distance. The fluence holds the beam's profile.
    """
    _check_clearance(linac)
    spectrum, slab = linac.treatment_head(quality).spectrum, linac.panel.slab
    shape = spectrum.primary / spectrum.dose_profile[:, None] / (spectrum.primary[0] @ response(slab))
    frames = pose.frames(np.array([gantry_deg]))
    cells, rays = _pixels(fluence.grid), _pixels(onto)
    is_lit = fluence.mu.ravel() > 0
    cells = SourceRays(cells.sector[is_lit], cells.x_mm[is_lit], cells.y_mm[is_lit])
    energy = (
        fluence.mu.ravel()[is_lit, None] * shape[_radii(cells)] * (fluence.grid.dx_mm * fluence.grid.dy_mm)
    )
    widths_mm = np.broadcast_to((fluence.grid.dx_mm, fluence.grid.dy_mm), (len(energy), 2))
    drawn = _drawn(cells, widths_mm, energy, histories, seed)
    scatter = scatter_signal(body, frames, drawn, slab, linac.panel.sid_mm, onto, seed)
    paths = paths_mm(body, frames, rays)
    signal = (
        area_average(fluence.mu, fluence.grid, onto).reshape(-1, 1) * shape[_radii(rays)] * response(slab)
    )
    planes = signal.sum(axis=1), (signal * transmitted(paths)).sum(axis=1), paths[:, 0]
    bare, primary, thickness_mm = (plane.reshape(onto.shape).astype(np.float32) for plane in planes)
    return ScatterSample(onto, bare, primary, scatter, thickness_mm)


def _check_clearance(linac: VirtualLinac) -> None:
    if linac.panel.sid_mm < NEAREST_PANEL_MM:
        raise InputError(
            f"the panel is {linac.panel.sid_mm:g} mm from the source, which leaves no room for a patient: "
            f"move it to {NEAREST_PANEL_MM:g} mm or more"
        )


def _shaping(faults: tuple[Fault, ...]) -> tuple[Fault, ...]:
    """All but errors of the whole output, which only scale the beam."""
    return tuple(fault for fault in faults if fault.kind != "output" or not fault.lasts_throughout)


def _pixels(grid: Grid, sectors: int = 1) -> SourceRays:
    sector, y_mm, x_mm = np.meshgrid(np.arange(sectors), grid.y_mm, grid.x_mm, indexing="ij")
    return SourceRays(sector.ravel(), x_mm.ravel(), y_mm.ravel())


def _radii(rays: SourceRays) -> NDArray[np.intp]:
    """Indices into RADII_MM."""
    return np.minimum(np.hypot(rays.x_mm, rays.y_mm).round().astype(np.intp), len(RADII_MM) - 1)


def _drawn(cells: SourceRays, widths_mm: Floats, energy: Floats, count: int, seed: int) -> Histories:
    """Photons of equal energy from pixels that hold `energy[pixel, line]`, spread evenly over both."""
    random, cumulative = np.random.default_rng([10, seed]), np.append(0, energy.T.cumsum(dtype=float))
    count = count if cumulative[-1] > 0 else 0
    chosen = np.searchsorted(
        cumulative, (np.arange(count) + 1 - random.random(count)) / count * cumulative[-1]
    )
    line, cell = np.divmod(chosen - 1, max(len(energy), 1))
    x_mm, y_mm = (widths_mm[cell] * random.uniform(-0.5, 0.5, (count, 2))).T
    energy_mev = attenuation()[0][line]
    rays = SourceRays(cells.sector[cell], cells.x_mm[cell] + x_mm, cells.y_mm[cell] + y_mm)
    return Histories(rays, energy_mev, cumulative[-1] / (count * energy_mev))


def _parts(beam: Beam) -> list[Beam]:
    """The beam cut wherever its gantry has turned through another sector."""
    turned_deg = np.append(0, np.abs(np.diff(beam.gantry_deg)).cumsum())
    count = max(round(turned_deg[-1] / SECTOR_DEG), 1)
    points = np.arange(len(turned_deg))
    cuts = np.r_[0, np.interp(turned_deg[-1] * np.arange(1, count) / count, turned_deg, points), points[-1]]
    mu = np.interp(cuts, points, beam.cumulative_mu)
    return [
        at_moments(beam, np.r_[first, points[(points > first) & (points < last)], last])
        for (first, last), step_mu in zip(pairwise(cuts), np.diff(mu), strict=True)
        if step_mu > 1e-9 * beam.meterset_mu
    ]


@lru_cache(maxsize=16)
def _prepared(linac: VirtualLinac, beam: Beam, faults: tuple[Fault, ...]) -> tuple[Emission, _Sectors]:
    """All that does not depend on the body."""
    _check_clearance(linac)
    emission = linac.emit(beam, faults, 0.0, 0.0, np.random.default_rng([linac.seed, 11]))
    actual, parts = emission.actual, _parts(emission.actual)
    head, per_unit = linac.treatment_head(actual.quality), response(linac.panel.slab)
    sparse, faint_share = (_SPARSE_IN_ARCS, _FAINT_IN_ARCS) if actual.is_arc else (_SPARSE, _FAINT)
    bright, bright_mu, faint_mu, stray_mu, depth_dose = [], [], [], [], []
    for part in parts:
        incident = distorted(head.emit(part), faults) if actual.is_arc else emission.incident
        mu = np.array([binned(group) for group in incident.primary]).reshape(len(GROUPS), -1)
        depth_dose.append(_toward_axis(head.spectrum) @ np.append(mu, incident.scatter))
        bright.append(np.flatnonzero(mu[-1] > faint_share * mu[-1].max()))
        bright_mu.append(mu[:, bright[-1]].T)
        mu[:, bright[-1]] = 0
        faint_mu.append([area_average(group.reshape(COARSE.shape), COARSE, sparse).ravel() for group in mu])
        stray_mu.append(area_average(incident.scatter, COARSE, sparse).ravel())

    rows, columns = np.divmod(np.concatenate(bright), COARSE.nx)
    wide, count = _pixels(sparse, len(parts)), len(rows)
    rays = SourceRays(
        np.r_[np.repeat(np.arange(len(parts)), list(map(len, bright))), wide.sector],
        np.r_[COARSE.x_mm[columns], wide.x_mm],
        np.r_[COARSE.y_mm[rows], wide.y_mm],
    )
    primary_mu = np.concatenate([*bright_mu, np.hstack(faint_mu).T]).clip(0)
    primary = (primary_mu[:, _GROUP_OF] * head.spectrum.primary[_radii(rays)]).astype(np.float32)
    stray = np.outer(np.concatenate(stray_mu).clip(0), head.spectrum.scatter).astype(np.float32)
    width_mm = np.where(np.arange(len(primary)) < count, COARSE.dx_mm, sparse.dx_mm)[:, None]
    energy = (primary + np.pad(stray, ((count, 0), (0, 0)))) * width_mm**2
    signal = primary * per_unit.astype(np.float32)
    return emission, _Sectors(
        np.array([part.mean_over_mu(part.gantry_deg) for part in parts]),
        rays,
        np.concatenate(bright),
        signal[:count],
        sparse,
        signal[count:],
        stray * per_unit.astype(np.float32),
        _drawn(rays, width_mm.repeat(2, axis=1), energy, HISTORIES, 0),
        np.array(depth_dose) * linac.gy_per_unit(actual.quality),
    )


@lru_cache(maxsize=4)
def _toward_axis(spectrum: Spectrum) -> Floats:
    """What water absorbs on the axis at each depth, from each pixel of each group and then of the scatter."""
    pixels, by_depth = _pixels(COARSE), []
    for depth_mm in DEPTHS_MM:
        outer_mm, deposits = rings(f"water-{depth_mm}")
        within = np.pad(deposits.cumsum(axis=1)[:, outer_mm >= _POINT_MM], ((0, 0), (1, 0)))
        outer_mm = outer_mm[outer_mm >= _POINT_MM]
        ring = np.searchsorted(outer_mm, np.hypot(pixels.x_mm, pixels.y_mm))
        whole = np.diff(np.pi * outer_mm**2, prepend=0) / COARSE.dx_mm**2
        shares = (np.diff(within) / np.where(outer_mm < COARSE.x_mm[-1], np.bincount(ring), whole)).T[ring]
        by_depth.append(
            np.append(by_group(shares * spectrum.primary[_radii(pixels)]), shares @ spectrum.scatter)
        )
    return np.array(by_depth, np.float32)


def _through(
    linac: VirtualLinac, emission: Emission, sectors: _Sectors, body: VoxelBody
) -> tuple[Incident, Floats, float]:
    """What passes, what is scattered (in MU of the head's scatter, for the same light), and the dose."""
    frames = BodyPose.of(emission.actual).frames(sectors.gantry_deg)
    count, sparse = len(sectors.bright), sectors.sparse
    shares = transmitted(paths_mm(body, frames, sectors.rays))

    def spread(signal: Floats) -> Floats:
        """The sum over the sectors, from the sparse grid to COARSE."""
        return interpolate(signal.reshape(-1, *sparse.shape).sum(axis=0), sparse, COARSE)

    def on_coarse(bright: Floats, faint: Floats) -> Floats:
        return np.asarray(
            np.bincount(sectors.bright, bright, COARSE.nx * COARSE.ny).reshape(COARSE.shape) + spread(faint)
        )

    # Where no sector is bright or faint, each sector counts alike.
    faint = sectors.faint + 1e-6 * sectors.stray
    before = zip(by_group(sectors.signal), by_group(faint), strict=True)
    after = zip(by_group(sectors.signal * shares[:count]), by_group(faint * shares[count:]), strict=True)
    primary = np.array(
        [
            group * interpolate(_ratio(on_coarse(*passed), on_coarse(*whole)), COARSE, FINE)
            for group, passed, whole in zip(emission.incident.primary, after, before, strict=True)
        ]
    )
    stray_share = _ratio(
        spread((sectors.stray * shares[count:]).sum(axis=1)), spread(sectors.stray.sum(axis=1))
    )
    panel, spectrum = linac.panel, linac.treatment_head(emission.actual.quality).spectrum
    scattered = scatter_signal(body, frames, sectors.histories, panel.slab, panel.sid_mm, COARSE, 0)
    scattered /= spectrum.scatter @ response(panel.slab)
    passed = Incident(primary, emission.incident.scatter * stray_share)
    return passed, scattered, _isocentre_gy(sectors, body, frames)


def _ratio(passed: Floats, whole: Floats) -> Floats:
    return np.divide(passed, whole, out=np.ones(whole.shape, np.float32), where=whole > 0)


def _isocentre_gy(sectors: _Sectors, body: VoxelBody, frames: Floats) -> float:
    """Between the kernels' depths the dose falls exponentially, and beyond them it goes on so."""
    on_axis = SourceRays(np.arange(len(frames)), np.zeros(len(frames)), np.zeros(len(frames)))
    depth_mm, known_mm = paths_mm(body, frames, on_axis, SAD_MM)[:, 0], np.array(DEPTHS_MM)
    above = np.searchsorted(known_mm[1:-1], depth_mm)
    shallow, deep = (sectors.depth_gy[on_axis.sector, above + step] for step in (0, 1))
    part = ((depth_mm - known_mm[above]) / np.diff(known_mm)[above]).clip(0)
    return float((shallow * (deep / shallow) ** part)[depth_mm > 0].sum())
