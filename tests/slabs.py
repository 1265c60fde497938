"""Parallel beams through slabs: Geant4's dose from the tables of tools/slabs, and the engine's."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize

from epidverify.core.grid import Grid
from epidverify.core.planes import Fluence
from epidverify.core.quality import BeamQuality
from epidverify.core.volumes import Voxels, edges_of
from epidverify.patient.body import VOXEL_MM, Density
from epidverify.patient.fan import fan_dose
from epidverify.patient.geometry import BeamView
from epidverify.predict.generic import generic_model

TABLES = Path(__file__).parent / "patient" / "slabs"
BUILD_UP_MM = {6: 15, 10: 25, 18: 35}
LAYER_MM = 5
# From this far away, a beam is parallel.
FAR_MM = 300_000.0
GRID = Grid.centred(80, 1.0)


@cache
def table(phantom, megavolts):
    """Each layer's depth and density, the rings' outer radii, and each ring's dose."""
    header, *rows = (TABLES / f"{phantom}-{megavolts}.csv").read_text().split()
    values = np.array([row.split(",") for row in rows], float)
    return values[:, 0], values[:, 1], np.array(header.split(",")[2:], float), values[:, 2:]


@cache
def monte_carlo(phantom, megavolts, side_mm, off_axis_mm=0.0):
    """The dose in each layer of a square field: each ring counts by the share of it that is in the field."""
    _, _, outer_mm, rings = table(phantom, megavolts)
    radii_mm = np.linspace(np.r_[0, outer_mm[:-1]], outer_mm, 21)[1::2]
    points = radii_mm[..., None] * np.exp(2j * np.pi * (np.arange(360) + 0.5) / 360) + off_axis_mm
    return rings @ (np.maximum(abs(points.real), abs(points.imag)) < side_mm / 2).mean(axis=(0, 2))


def square(side_mm):
    lit = np.diff(np.clip(GRID.x_edges_mm, -side_mm / 2, side_mm / 2))
    return Fluence(GRID, np.outer(lit, lit))


@cache
def commissioned(megavolts):
    """A model fitted to Geant4's water alone, as a clinic's is to its tank: depth doses and outputs."""
    depths_mm, sides_mm, layers = (
        table("water", megavolts)[0],
        (10, 20, 30, 50, 100, 150),
        np.arange(8, 40, 3),
    )
    measured = np.array([monte_carlo("water", megavolts, side) for side in sides_mm])
    measured = (measured[:, layers - 1] + measured[:, layers] + measured[:, np.minimum(layers + 1, 39)]) / 3
    # The share of each spatial frequency in the dose at a field's centre.
    edges = np.r_[0, np.geomspace(1e-3, 6, 150)]
    k = np.linspace(0, 1, 500) ** 2 * 3
    along = [
        np.gradient(k) * side * np.sinc(k * side / 2 / np.pi) / np.pi * np.exp(-(k**2) / 24)
        for side in sides_mm
    ]
    shares = [np.histogram(np.hypot(k, k[:, None]), edges, weights=np.outer(a, a))[0] for a in along]
    frequencies = (edges[:-1] + edges[1:]) / 2
    names = (
        "tpr_20_10",
        "primary_range_scale",
        "scatter_weight_scale",
        "scatter_range_scale",
        "attenuation_per_m",
        "core_scale",
        "scatter_growth_per_m",
    )

    generic = generic_model(BeamQuality(megavolts, False))
    on_the_axis = {"off_axis_attenuation_per_m": 0.0}

    def water_of(values):
        return generic.water.model_copy(
            update=dict(zip(names, values[1:].tolist(), strict=True)) | on_the_axis
        )

    start = np.array([measured.max(), {6: 0.67, 10: 0.73, 18: 0.78}[megavolts], 1, 1, 1, 0, 1, 0])

    def misfit(values):
        kernels = [water_of(values).kernel(mm).transfer(frequencies) for mm in depths_mm[layers]]
        errors = (values[0] * np.array(shares) @ np.array(kernels).T / measured - 1) / 0.01
        return np.r_[errors.ravel(), ((values - start)[1:] / [0.02, 0.3, 0.2, 0.3, 0.3, 0.2, 1])]

    found = optimize.least_squares(misfit, start, x_scale=[start[0], 0.1, 1, 1, 1, 1, 1, 1]).x
    return generic.model_copy(update={"water": water_of(found), "gy_per_fluence_mu": found[0]})


@cache
def slab_density(phantom, megavolts):
    """The beam enters at y = 0, and travels along y."""
    densities = np.r_[table(phantom, megavolts)[1], np.ones(10)]
    voxels = Voxels.covering(np.array([-130, -5, -130]), np.array([130, 255, 130]), VOXEL_MM)
    mass = np.interp(
        edges_of(voxels.y_mm), LAYER_MM * np.arange(51), np.r_[0, np.cumsum(densities) * LAYER_MM]
    )
    across = np.abs(voxels.x_mm) < 127
    return Density(voxels, across[:, None, None] * (np.diff(mass) / VOXEL_MM)[:, None] * across)


def engine(phantom, megavolts, side_mm, depths_mm, off_axis_mm):
    """`[depth, place]`, each as the mean over a layer of the tables' thickness."""
    view = BeamView(np.array([0, -FAR_MM, 0]), np.array([[1.0, 0, 0], [0, 0, 1], [0, 1, 0]]), FAR_MM)
    y, x, within = np.meshgrid(depths_mm, off_axis_mm, np.linspace(-2, 2, 5), indexing="ij")
    points_mm = np.column_stack([x.ravel(), (y + within).ravel(), 0 * x.ravel()])
    gy = fan_dose(square(side_mm), commissioned(megavolts), view, slab_density(phantom, megavolts), points_mm)
    return gy.reshape(x.shape).mean(axis=2)


class Agreement(NamedTuple):
    """For each layer beyond the build-up: the local difference, and whether it is within 3 % or 2 mm."""

    depths_mm: np.ndarray
    percent: np.ndarray
    agrees: np.ndarray


def on_axis(phantom, megavolts, side_mm):
    depths_mm = table(phantom, megavolts)[0]
    beyond = depths_mm > BUILD_UP_MM[megavolts]
    true, shifts_mm = monte_carlo(phantom, megavolts, side_mm)[beyond], np.linspace(-2, 2, 9)
    ours = engine(phantom, megavolts, side_mm, (depths_mm[beyond, None] + shifts_mm).ravel(), [0.0])
    percent = 100 * (ours.reshape(len(true), -1) / true[:, None] - 1)
    is_near = (percent.min(axis=1) <= 0) & (percent.max(axis=1) >= 0)
    return Agreement(depths_mm[beyond], percent[:, 4], (np.abs(percent[:, 4]) <= 3) | is_near)
