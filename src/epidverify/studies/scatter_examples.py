"""Examples for the scatter network: made-up bodies and apertures, and the virtual linac's Monte Carlo.

No real body or plan is among them, so that those remain for scoring.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import ndimage, optimize

from epidverify.core.arrays import Floats
from epidverify.core.beams import open_field
from epidverify.core.grid import Grid
from epidverify.core.planes import Fluence
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average, rotation_matrix
from epidverify.core.volumes import Voxels, resampled
from epidverify.learn.scatter.examples import ScatterExample
from epidverify.machine.transit import Spectrum, TransitModel
from epidverify.patient.body import VOXEL_MM, Body, Density
from epidverify.patient.prediction import SURROUND
from epidverify.patient.rays import PlacedBody
from epidverify.patient.scatter import SCATTER_CELLS
from epidverify.patient.scatter_network import RANGES, is_in_range
from epidverify.patient.sector import Incident, Sector, SectorFluence, radius_mm
from epidverify.simulate.bodies import VoxelBody, water_slabs
from epidverify.simulate.body_family import BODY_SITES, varied_body
from epidverify.simulate.catalogue import LINACS, virtual_linac
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.photons import BodyPose, transmitted
from epidverify.simulate.spectrum import RADII_MM, response
from epidverify.simulate.transit import scatter_sample

VIEWS_OF_A_BODY = 8
# The network averages over the noise, so many rough examples teach more than few exact ones.
_HISTORIES = 1500
# The sisters of this seed and later are for training alone.
_FIRST_SISTER = 1000
_QUALITIES = {"4x": 1, "6x": 6, "8x": 1, "10x": 3, "15x": 2, "18x": 1, "6fff": 5, "7fff": 1, "10fff": 3}
_SLAB_SHARE = 0.16
_APERTURE = Grid(-158.0, -158.0, 4.0, 4.0, 80, 80)


def body_for_prediction(body: VoxelBody) -> Body:
    """All of a simulated body's matter, as a CT without structures would give it."""
    own, electrons = body.matter
    low_mm, high_mm = np.array([mm[[0, -1]] for mm in own.axes_mm]).T
    voxels = Voxels.covering(low_mm - VOXEL_MM, high_mm + VOXEL_MM, VOXEL_MM)
    values = resampled(electrons, own, voxels)
    return Body("the simulated body", np.minimum(values, 1), Density(voxels, values), (), True, couch="ct")


def examples_of_body(index: int, seed: int) -> Iterator[ScatterExample]:
    """One body on one linac, from several directions and through a new aperture each."""
    random = np.random.default_rng([seed, index])
    weights = np.array(list(_QUALITIES.values()))
    quality = BeamQuality.parse(str(random.choice(list(_QUALITIES), p=weights / weights.sum())))
    sid_mm = random.uniform(*RANGES["sid_mm"]) if random.random() < 0.5 else random.uniform(1480, 1620)
    linac = virtual_linac(str(random.choice(list(LINACS))), _FIRST_SISTER + index, round(sid_mm))
    model, light, profile = _beam_of(linac, quality, random)
    is_slab = random.random() < _SLAB_SHARE
    body = _slabs(random) if is_slab else _patient(random)
    known = body_for_prediction(body)
    for view in range(VIEWS_OF_A_BODY):
        if is_slab:
            gantry_deg, couch_deg = (0.0 if view % 4 else random.uniform(0, 360)), 0.0
            isocentre_mm = random.uniform(-1, 1, 3) * (20, 140, 20)
        else:
            gantry_deg, couch_deg = random.uniform(0, 360), random.uniform(-90, 90) * (random.random() < 0.08)
            isocentre_mm = random.normal(0, 18, 3)
        x, y, z = isocentre_mm.tolist()
        mu = _aperture(random, is_slab) * np.interp(radius_mm(SURROUND), RADII_MM, profile).astype(np.float32)
        beam = replace(
            open_field(quality), isocentre_mm=(x, y, z), couch_deg=couch_deg, patient_position="HFS"
        )
        signal = mu * np.interp(radius_mm(SURROUND), RADII_MM, light).astype(np.float32)
        placed = PlacedBody(beam, known, known.density)
        scene = _sector(signal, placed, gantry_deg, model).scene(linac.panel.sid_mm, beam.sad_mm, 0.0)
        if scene.source.max() < 1e-3 or not is_in_range(scene):
            continue
        sample = scatter_sample(
            linac,
            Fluence(SURROUND, mu),
            body,
            gantry_deg,
            quality,
            SCATTER_CELLS,
            pose=BodyPose((x, y, z), couch_deg),
            histories=_HISTORIES,
            seed=int(random.integers(2**31)),
        )
        yield ScatterExample(scene, sample.scatter, index, linac.panel.slab == "buildup")


def _sector(signal: Floats, placed: PlacedBody, gantry_deg: float, model: TransitModel) -> Sector:
    """The signal is even within each pixel of SURROUND, but the rays within one differ."""
    near = area_average(signal, SURROUND, _APERTURE)
    parts = [Incident(grid, mu, 0 * mu, 0 * mu) for grid, mu in ((_APERTURE, near), (SURROUND, signal))]
    rays = (placed.rays(gantry_deg, grid) for grid in (_APERTURE, SURROUND))
    return Sector(SectorFluence(_APERTURE, near, parts[0], parts[1], 1.0), next(rays), next(rays), model)


def _beam_of(
    linac: VirtualLinac, quality: BeamQuality, random: np.random.Generator
) -> tuple[TransitModel, Floats, Floats]:
    """A model as slabs would fit it, and by radius the panel's signal for each MU and the beam's profile."""
    spectrum = linac.treatment_head(quality).spectrum
    signal = spectrum.primary * response(linac.panel.slab)
    depths_mm, radii_mm = np.array([50.0, 120, 200, 290]), np.array([0, 40, 80, 120])
    kept = (
        transmitted(np.column_stack([depths_mm, 0 * depths_mm]))
        @ signal[radii_mm].T
        / signal[radii_mm].sum(1)
    )
    # Slabs settle the spectrum's width only loosely.
    typical_width = (0.82 if quality.fff else 0.72) * random.uniform(0.85, 1.15)

    def model_of(values: Floats) -> TransitModel:
        median_mev, width, softening, bend = values.tolist()
        fitted = Spectrum(median_mev=median_mev, width=width)
        return TransitModel(spectrum=fitted, softening=softening, softening_bend=bend, leakage_factor=1)

    def misses(values: Floats) -> Floats:
        model = model_of(values)
        own = model.spectrum.transmission(np.outer(depths_mm, model.off_axis_factor(radii_mm.astype(float))))
        return np.append(np.log(own / kept), 0.1 * (values[1] - typical_width))

    start, bounds = (
        np.array([2.5, typical_width, 0.05, 0.01]),
        ([0.5, 0.3, -0.15, -0.15], [14, 1.5, 0.4, 0.15]),
    )
    found = optimize.least_squares(misses, start, bounds=bounds, diff_step=3e-3, max_nfev=12).x
    light = signal.sum(axis=1) / spectrum.dose_profile / signal[0].sum()
    return model_of(found), light, spectrum.dose_profile


def _slabs(random: np.random.Generator) -> VoxelBody:
    thickness_mm = random.uniform(5, 420)
    slabs = water_slabs(thickness_mm)
    return slabs.on_couch() if random.random() < 0.7 else slabs


def _patient(random: np.random.Generator) -> VoxelBody:
    """Some are larger or smaller, and some are only a contour filled with water."""
    body = varied_body(str(random.choice(list(BODY_SITES))), int(random.integers(2**31)))
    sizes = random.uniform(0.75, 1.15) * random.uniform(0.92, 1.08, 3)
    voxels = Voxels(*(mm * size for mm, size in zip(body.voxels.axes_mm, sizes, strict=True)))
    tissue = body.tissue
    if random.random() < 0.25:
        tissue = np.array([ndimage.binary_fill_holes(plane > 0.5) for plane in tissue], np.float32)
    body = VoxelBody(voxels, tissue)
    return body.on_couch() if random.random() < 0.7 else body


def _aperture(random: np.random.Generator, is_slab: bool) -> Floats:
    """Rectangles, rounded shapes and scattered openings, with leakage and a halo like the head's scatter."""
    turn_deg = 0.0 if random.random() < (0.7 if is_slab else 0.3) else random.uniform(0, 180)
    x_mm, y_mm = np.tensordot(rotation_matrix(turn_deg), np.meshgrid(SURROUND.x_mm, SURROUND.y_mm), 1)
    halves_mm = np.minimum(np.exp(random.uniform(np.log(14), np.log(135)) + random.normal(0, 0.25, 2)), 140)
    centre_mm = random.normal(0, 25, 2) * (random.random() < 0.55)
    u, v = np.abs(x_mm - centre_mm[0]) / halves_mm[0], np.abs(y_mm - centre_mm[1]) / halves_mm[1]
    jaws = np.clip((1 - u) * halves_mm[0] / 8 + 0.5, 0, 1) * np.clip((1 - v) * halves_mm[1] / 8 + 0.5, 0, 1)
    kind = random.random()
    if kind < (0.6 if is_slab else 0.25):
        opened = jaws
    elif kind < 0.4:
        opened = jaws * (np.hypot(u, v) < 1.05)
    else:
        noise = ndimage.gaussian_filter(random.normal(size=SURROUND.shape), random.uniform(0.8, 4, 2))
        lowest = np.quantile(noise[jaws > 0.3], random.uniform(0.1, 0.95))
        opened = jaws * np.clip((noise - lowest) / noise.std() * random.uniform(0.7, 6), 0, 1)
    halo = ndimage.gaussian_filter(opened, random.uniform(3, 9), mode="constant") * random.uniform(0.02, 0.1)
    leakage = random.uniform(0.002, 0.02) * (jaws - opened)
    return np.asarray(opened + leakage + halo, np.float32)
