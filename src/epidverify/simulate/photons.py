"""Photons in a body: rays for the primary beam, and a Monte Carlo of those that scatter toward the panel.

Compton scattering follows Klein and Nishina for free electrons. The cross-sections for absorption and for
pairs are Geant4's. Coherent scattering turns a photon so little that it is left in the primary beam.
Electrons are not followed, but their bremsstrahlung and their annihilation start where they did.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import PchipInterpolator, RectBivariateSpline

from epidverify.core.arrays import Floats
from epidverify.core.compiled import compiled, inlined
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.simulate.bodies import Point, VoxelBody
from epidverify.simulate.parts import SAD_MM
from epidverify.simulate.spectrum import attenuation, response, table_rows

_ELECTRON_MEV = 0.511
# Half the square of the classical electron radius, times the electrons in a mm³ of water.
_THOMSON_PER_MM = 2.81794e-12**2 / 2 * 3.3428e20
# The panel's copper stops softer photons.
_LEAST_MEV = 0.03
# Tables go in even steps of 1/E, since a Compton scattering adds to that.
_STEPS_PER_INVERSE_MEV = 500.0
# Scatter is computed at these places along x and y, scaled to the isocentre. It is smooth between them.
_NODES_MM = np.array([-175.0, -130, -92, -58, -28, 0, 28, 58, 92, 130, 175])
# The density is sampled in these steps: to find a collision, and on the way from there to the panel.
_FLIGHT_STEP_MM, _EXIT_STEP_MM = 4.0, 18.0
# A photon that promises less than this share of its history's first score plays Russian roulette.
_ROULETTE_SHARE = 0.6
# The promise is judged as if the panel lay at least this far off the photon's way, at 18°.
_TYPICAL_COSINE = 0.95
# An electron of T MeV radiates about this share of its energy in water, times T: typical from 1 to 6 MeV.
_YIELD_PER_MEV = 0.0037
# Its mean cosine falls as T / (T + 2mc²) to this power as it slows down: the usual rule is 0.3 Z.
_DEFLECTION_POWER = 2.0
# Toward the head, and upward, for each position of the patient.
_HEADWARD = {"HF": 1.0, "FF": -1.0}
_UPWARD = {"S": (0.0, -1.0, 0.0), "P": (0.0, 1.0, 0.0), "DR": (1.0, 0.0, 0.0), "DL": (-1.0, 0.0, 0.0)}


@dataclass(frozen=True)
class BodyPose:
    """How a body lies on the linac."""

    isocentre_mm: Point = (0.0, 0.0, 0.0)
    couch_deg: float = 0.0
    position: str = "HFS"

    @classmethod
    def of(cls, beam: Beam) -> "BodyPose":
        """What a plan leaves open is as in a made-up plan: head first, supine, and aimed at the origin."""
        return cls(
            beam.isocentre_mm or (0.0, 0.0, 0.0), beam.couch_deg or 0.0, beam.patient_position or "HFS"
        )

    def frames(self, gantry_deg: Floats) -> Floats:
        """For each angle, in the patient: the gantry's x and y, the beam's direction, and the source."""
        if self.position[:2] not in _HEADWARD or self.position[2:] not in _UPWARD:
            raise InputError(f"the virtual linac cannot place a patient in the position {self.position}")
        up, lengthwise = np.array(_UPWARD[self.position[2:]]), np.array([0, 0, _HEADWARD[self.position[:2]]])
        # The couch turns counter-clockwise seen from above, so that seen from it the gantry turns clockwise.
        turn = math.radians(self.couch_deg)
        to_gantry = math.cos(turn) * lengthwise - math.sin(turn) * np.cross(up, lengthwise)
        angle, right = np.radians(gantry_deg)[:, None], np.cross(to_gantry, up)
        to_source = np.cos(angle) * up + np.sin(angle) * right
        source_mm = self.isocentre_mm + SAD_MM * to_source
        along = np.broadcast_to(to_gantry, to_source.shape)
        return np.stack([np.cross(along, to_source), along, -to_source, source_mm], axis=1)


@dataclass(frozen=True, eq=False)
class SourceRays:
    """Lines from the source through places in the isocentre's plane, each at its sector's gantry angle."""

    sector: NDArray[np.intp]
    x_mm: Floats
    y_mm: Floats


@dataclass(frozen=True, eq=False)
class Histories:
    """Photons that stand for a whole beam. `photons` is how many each one counts for."""

    rays: SourceRays
    energy_mev: Floats
    photons: Floats


def _compton_per_mm(energy_mev: Floats) -> Floats:
    """Klein and Nishina's total cross-section, in water."""
    k = energy_mev / _ELECTRON_MEV
    log = np.log1p(2 * k)
    total = (
        (1 + k) / k**2 * (2 * (1 + k) / (1 + 2 * k) - log / k)
        + log / (2 * k)
        - (1 + 3 * k) / (1 + 2 * k) ** 2
    )
    return np.asarray(4 * np.pi * _THOMSON_PER_MM * total)


def _absorption_per_mm(material: str, energy_mev: Floats) -> tuple[Floats, Floats, float]:
    """The photoelectric effect, pairs, and the material's electron density."""
    rows = np.array([row[1:] for row in table_rows("materials") if row[0] == material], float)
    electrons, nodes_mev, photoelectric, pairs = rows.T
    absorbed = np.exp(np.interp(np.log(energy_mev), np.log(nodes_mev), np.log(photoelectric)))
    return absorbed, np.interp(energy_mev, nodes_mev, pairs), float(electrons[0])


@cache
def _lines_per_mm() -> Floats:
    """At the spectrum's energies: water's attenuation, and what bone adds for each unit of density over 1."""
    energy_mev = attenuation()[0]
    *water, _ = _absorption_per_mm("water", energy_mev)
    photoelectric, pairs, electrons = _absorption_per_mm("bone", energy_mev)
    more = (photoelectric + pairs - electrons * sum(water)) / (electrons - 1)
    return np.array([_compton_per_mm(energy_mev) + sum(water), more], np.float32)


@cache
def _tables(slab: str) -> Floats:
    """By 1/E: water's attenuation, a photon's signal in the panel, and water's Compton and pair parts."""
    steps = np.arange(round(_STEPS_PER_INVERSE_MEV / _LEAST_MEV) + 1)
    energy_mev = np.minimum(_STEPS_PER_INVERSE_MEV / (steps + 0.5), attenuation()[0][-1])
    soft = np.array([(row[1], row[3]) for row in table_rows("response") if row[0] == slab], float)
    soft = soft[soft[:, 0] < attenuation()[0][0]]
    nodes_mev, at_nodes = np.r_[soft[:, 0], attenuation()[0]], np.r_[soft[:, 1], response(slab)]
    signal = energy_mev * np.exp(
        PchipInterpolator(np.log(nodes_mev), np.log(at_nodes + 1e-6))(np.log(energy_mev))
    )
    signal[-1] = 0
    compton, (absorbed, pairs, _) = _compton_per_mm(energy_mev), _absorption_per_mm("water", energy_mev)
    return np.column_stack([compton + absorbed + pairs, signal, compton, pairs]).astype(np.float32)


def _bremsstrahlung(energy_mev: Floats, tables: Floats, random: np.random.Generator) -> Floats:
    """One photon for each history, for what the electrons of its first collision radiate.

    Rows of its attenuation, its signal straight ahead for each mm of water and each steradian, and the rate
    at which that falls with 1 − cos.
    """
    share, slowed, emitted, kind = random.uniform(1e-6, 1, (4, len(energy_mev)))
    k, is_pair = energy_mev / _ELECTRON_MEV, (kind < 0.5) & (energy_mev > 3 * _ELECTRON_MEV)
    most_mev = energy_mev * 2 * k / (1 + 2 * k)
    kept = 1 - share * most_mev / energy_mev
    cosine = 1 - (1 / kept - 1) / k
    from_compton = (
        2 * np.pi * _THOMSON_PER_MM * (kept + 1 / kept - 1 + cosine**2) * most_mev / (k * energy_mev)
    )
    per_mm = np.where(is_pair, 2 * _absorption_per_mm("water", energy_mev)[1], from_compton)
    per_mm *= np.where(energy_mev > 3 * _ELECTRON_MEV, 2, 1)
    start_mev = share * np.where(is_pair, energy_mev - 2 * _ELECTRON_MEV, most_mev)
    # It radiates in proportion to the energy that it has left, evenly over all energies up to that.
    left_mev, pair_mev = start_mev * np.sqrt(slowed), 2 * _ELECTRON_MEV
    recoil = np.where(is_pair, 1, (1 + 1 / k) * np.sqrt(start_mev / (start_mev + pair_mev)))
    deflection = (left_mev / start_mev * (start_mev + pair_mev) / (left_mev + pair_mev)) ** _DEFLECTION_POWER
    speed = np.sqrt(left_mev * (left_mev + pair_mev)) / (left_mev + _ELECTRON_MEV)
    mean = recoil * deflection * speed
    # The lobe exp(rate × cos) that has about this mean cosine.
    rate, photon_mev = mean * (3 - mean**2) / (1 - mean**2), emitted * left_mev
    row = tables[np.minimum(_STEPS_PER_INVERSE_MEV / photon_mev, len(tables) - 1).astype(np.intp)]
    signal = per_mm * _YIELD_PER_MEV * start_mev**2 / photon_mev * row[:, 1]
    return np.column_stack([row[:, 0], signal * rate / (-2 * np.pi * np.expm1(-2 * rate)), rate])


def _in_voxels(body: VoxelBody, frames: Floats) -> tuple[Floats, Floats, Floats]:
    """The densities, the voxels in a mm along each axis, and the frames with the first voxel as origin."""
    voxels, electrons = body.matter
    moved = frames.copy()
    moved[:, 3] -= [mm[0] for mm in voxels.axes_mm]
    return electrons, 1 / body.spacing_mm, moved


def _directions(frames: Floats, rays: SourceRays) -> Floats:
    across, along, forward = np.moveaxis(frames[rays.sector, :3], 1, 0)
    toward = across * rays.x_mm[:, None] + along * rays.y_mm[:, None] + forward * SAD_MM
    return np.ascontiguousarray(toward / np.sqrt(rays.x_mm**2 + rays.y_mm**2 + SAD_MM**2)[:, None])


@inlined
def _span(place: float, rate: float, size: int, first: float, last: float) -> tuple[float, float]:
    """Narrow the part of a line that lies between the outermost voxels' centres, by one axis."""
    mm_per_voxel = 1 / (rate if abs(rate) > 1e-12 else 1e-12)
    low, high = -place * mm_per_voxel, (size - 1.001 - place) * mm_per_voxel
    return max(first, min(low, high)), min(last, max(low, high))


@compiled
def _paths(electrons: Floats, per_mm: Floats, sources: Floats, directions: Floats, until_mm: float) -> Floats:
    nz, ny, nx = electrons.shape
    found, longest = np.zeros((len(sources), 2), np.float32), 1 / max(per_mm[0], per_mm[1], per_mm[2])
    for ray in range(len(sources)):
        x0, y0, z0 = sources[ray, 0] * per_mm[0], sources[ray, 1] * per_mm[1], sources[ray, 2] * per_mm[2]
        u, v, w = (
            directions[ray, 0] * per_mm[0],
            directions[ray, 1] * per_mm[1],
            directions[ray, 2] * per_mm[2],
        )
        first, last = _span(x0, u, nx, 0.0, until_mm)
        first, last = _span(y0, v, ny, first, last)
        first, last = _span(z0, w, nz, first, last)
        if last <= first:
            continue
        steps = int((last - first) / longest) + 1
        step, water, over = (last - first) / steps, 0.0, 0.0
        for index in range(steps):
            mm = first + (index + 0.5) * step
            x, y, z = x0 + u * mm, y0 + v * mm, z0 + w * mm
            i, j, k = np.uint32(x), np.uint32(y), np.uint32(z)
            x, y, z = x - i, y - j, z - k
            a = electrons[k, j, i] + x * (electrons[k, j, i + 1] - electrons[k, j, i])
            b = electrons[k, j + 1, i] + x * (electrons[k, j + 1, i + 1] - electrons[k, j + 1, i])
            c = electrons[k + 1, j, i] + x * (electrons[k + 1, j, i + 1] - electrons[k + 1, j, i])
            d = electrons[k + 1, j + 1, i] + x * (electrons[k + 1, j + 1, i + 1] - electrons[k + 1, j + 1, i])
            density = (1 - z) * (a + y * (b - a)) + z * (c + y * (d - c))
            water, over = water + density, over + max(density - 1, 0.0)
        found[ray, 0], found[ray, 1] = water * step, over * step
    return found


def paths_mm(body: VoxelBody, frames: Floats, rays: SourceRays, until_mm: float = 2 * SAD_MM) -> Floats:
    """For each ray, up to this far from the source: the integrals of the density and of its part over 1."""
    electrons, per_mm, frames = _in_voxels(body, frames)
    return _paths(electrons, per_mm, frames[rays.sector, 3], _directions(frames, rays), until_mm)


def transmitted(paths: Floats) -> Floats:
    """The share that passes, for each of `paths_mm` and each of the spectrum's energies."""
    return np.asarray(np.exp(-paths @ _lines_per_mm()))


@inlined
def _row(inverse_mev: float, tables: Floats) -> int:
    return min(int(inverse_mev * _STEPS_PER_INVERSE_MEV), len(tables) - 1)


@inlined
def _compton(inverse_mev: float, cosine: float) -> tuple[float, float]:
    """The new 1/E, and the chance of that scattering for each mm of water and each steradian."""
    after = inverse_mev + (1 - cosine) / _ELECTRON_MEV
    kept = inverse_mev / after
    return after, _THOMSON_PER_MM * kept * (kept * kept + 1 - kept * (1 - cosine * cosine))


@inlined
def _water_along(
    electrons: Floats,
    per_mm: Floats,
    at: Point,
    direction: Point,
    step_mm: float,
    jitter: float,
    until_mm: float,
) -> tuple[float, float]:
    """Go along a line until this much water is passed, or all. Returns the water, and how far that was."""
    nz, ny, nx = electrons.shape
    x, y, z = at[0] * per_mm[0], at[1] * per_mm[1], at[2] * per_mm[2]
    u, v, w = direction[0] * per_mm[0], direction[1] * per_mm[1], direction[2] * per_mm[2]
    first, last = _span(x, u, nx, 0.0, 2 * SAD_MM)
    first, last = _span(y, v, ny, first, last)
    first, last = _span(z, w, nz, first, last)
    mm, water = first + jitter * step_mm, 0.0
    while mm < last:
        i, j, k = np.uint32(x + 0.5 + u * mm), np.uint32(y + 0.5 + v * mm), np.uint32(z + 0.5 + w * mm)
        water += electrons[k, j, i] * step_mm
        if water > until_mm:
            return until_mm, mm + (1 - jitter) * step_mm - (water - until_mm) / electrons[k, j, i]
        mm += step_mm
    return water, mm


@inlined
def _uniform(state: NDArray[np.uint64]) -> float:
    """Knuth's 64-bit linear congruential generator. Its upper bits are enough for this."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return float((state[0] >> np.uint64(32)) + 0.5) / 2.0**32


@inlined
def _scattered(inverse_mev: float, direction: Point, state: NDArray[np.uint64]) -> tuple[float, Point]:
    """One Compton scattering. The new energy is drawn from 1/E, and then kept as Klein and Nishina ask."""
    while True:
        kept = math.pow(1 + 2 / (_ELECTRON_MEV * inverse_mev), -_uniform(state))
        cosine = 1 - (1 / kept - 1) * inverse_mev * _ELECTRON_MEV
        if 2 * _uniform(state) < kept * kept + 1 - kept * (1 - cosine * cosine):
            break
    u, v, w = direction
    sine, turn = math.sqrt(max(1 - cosine * cosine, 0.0)), 2 * math.pi * _uniform(state)
    a, b, side = sine * math.cos(turn), sine * math.sin(turn), math.sqrt(u * u + v * v) + 1e-12
    turned = (
        u * cosine + (u * w * a - v * b) / side,
        v * cosine + (v * w * a + u * b) / side,
        w * cosine - side * a,
    )
    return inverse_mev / kept, turned


@compiled
def _transport(
    electrons: Floats,
    per_mm: Floats,
    tables: Floats,
    frames: Floats,
    nodes: Floats,
    sectors: NDArray[np.intp],
    directions: Floats,
    energy_mev: Floats,
    photons: Floats,
    radiated: Floats,
    state: NDArray[np.uint64],
) -> Floats:
    """The signal at each node. Every collision is forced, and scores what it is expected to send to each."""
    signal = np.zeros(nodes.shape[1])
    annihilation = _row(1 / _ELECTRON_MEV, tables)
    depth_share = _uniform(state)
    for history in range(len(photons)):
        sector, inverse_mev, weight = sectors[history], 1 / energy_mev[history], photons[history]
        at = frames[sector, 3, 0], frames[sector, 3, 1], frames[sector, 3, 2]
        direction = directions[history, 0], directions[history, 1], directions[history, 2]
        depth_share, least = (depth_share + 0.6180339887498949) % 1, 0.0
        while True:
            row, jitter = _row(inverse_mev, tables), _uniform(state)
            water_mm, _ = _water_along(electrons, per_mm, at, direction, _FLIGHT_STEP_MM, jitter, np.inf)
            if water_mm <= 0:
                break
            # Deep collisions are rarer but less hidden from the panel, so the first is spread evenly.
            if least == 0:
                depth_mm = depth_share * water_mm
                weight *= water_mm * math.exp(-tables[row, 0] * depth_mm)
            else:
                collides = 1 - math.exp(-tables[row, 0] * water_mm)
                depth_mm = -math.log(1 - collides * _uniform(state)) / tables[row, 0]
                weight *= collides / tables[row, 0]
            _, mm = _water_along(electrons, per_mm, at, direction, _FLIGHT_STEP_MM, jitter, depth_mm)
            at = at[0] + direction[0] * mm, at[1] + direction[1] * mm, at[2] + direction[2] * mm

            from_pairs = tables[row, 3] * tables[annihilation, 1] / (2 * math.pi)
            for node in range(len(signal)):
                x, y, z = (
                    nodes[sector, node, 0] - at[0],
                    nodes[sector, node, 1] - at[1],
                    nodes[sector, node, 2] - at[2],
                )
                nearness = 1 / math.sqrt(x * x + y * y + z * z)
                out = x * nearness, y * nearness, z * nearness
                cosine = out[0] * direction[0] + out[1] * direction[1] + out[2] * direction[2]
                after, chance = _compton(inverse_mev, cosine)
                leaving = _row(after, tables)
                water_mm, _ = _water_along(electrons, per_mm, at, out, _EXIT_STEP_MM, jitter, np.inf)
                score = chance * tables[leaving, 1] * math.exp(-tables[leaving, 0] * water_mm)
                if from_pairs > 0:
                    score += from_pairs * math.exp(-tables[annihilation, 0] * water_mm)
                if least == 0:
                    fall = radiated[history, 0] * water_mm + radiated[history, 2] * (1 - cosine)
                    score += radiated[history, 1] * math.exp(-fall)
                signal[node] += weight * score * nearness * nearness

            if least == 0:
                after, chance = _compton(inverse_mev, _TYPICAL_COSINE)
                least = _ROULETTE_SHARE * weight * chance * tables[_row(after, tables), 1] + 1e-300
            weight *= tables[row, 2]
            inverse_mev, direction = _scattered(inverse_mev, direction, state)
            forward = frames[sector, 2]
            cosine = forward[0] * direction[0] + forward[1] * direction[1] + forward[2] * direction[2]
            after, chance = _compton(inverse_mev, min(cosine, _TYPICAL_COSINE))
            promise = weight * chance * tables[_row(after, tables), 1] / tables[_row(inverse_mev, tables), 0]
            if _uniform(state) * least > promise:
                break
            weight *= max(least / promise, 1.0)
    return signal


def scatter_signal(
    body: VoxelBody, frames: Floats, histories: Histories, slab: str, sid_mm: float, onto: Grid, seed: int
) -> Floats:
    """What the body scatters into the phosphor, as energy fluence at the isocentre times its response."""
    electrons, per_mm, frames = _in_voxels(body, frames)
    x_mm, y_mm = (mm.ravel() for mm in np.meshgrid(_NODES_MM, _NODES_MM))
    on_panel_mm = np.column_stack([x_mm, y_mm, np.full(len(x_mm), SAD_MM)]) * sid_mm / SAD_MM
    nodes_mm = on_panel_mm @ frames[:, :3] + frames[:, 3:]
    rays, tables, random = histories.rays, _tables(slab), np.random.default_rng([12, seed])
    source = rays.sector, _directions(frames, rays), histories.energy_mev, histories.photons
    radiated, state = _bremsstrahlung(histories.energy_mev, tables, random), random.integers(2**63, size=1)
    signal = _transport(
        electrons, per_mm, tables, frames, nodes_mm, *source, radiated, state.astype(np.uint64)
    )
    if not signal.all():
        return np.zeros(onto.shape, np.float32)
    at_nodes = np.log(signal * (sid_mm / SAD_MM) ** 2).reshape(len(_NODES_MM), -1)
    # Beyond the outermost nodes, which no panel reaches, their values continue.
    return np.asarray(
        np.exp(RectBivariateSpline(_NODES_MM, _NODES_MM, at_nodes)(onto.y_mm, onto.x_mm)), np.float32
    )
