"""The virtual linacs and their sisters. docs/simulator.md says what was fitted, and to what."""

from dataclasses import replace

import numpy as np

from epidverify.core.errors import InputError
from epidverify.core.image import PanelType
from epidverify.core.quality import BeamQuality
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.parts import Collimator, Head, Panel

_SIX_MV, _SIX_FFF = BeamQuality(6.0, False), BeamQuality(6.0, True)


def _boundaries_mm(*runs: tuple[int, float]) -> tuple[float, ...]:
    """From runs of (leaves, width), centred on the axis."""
    edges_mm = np.cumsum([0.0, *(width_mm for leaves, width_mm in runs for _ in range(leaves))])
    return tuple((edges_mm - edges_mm[-1] / 2).tolist())


_VARIAN_HEAD = Head(
    peak_energy_ratio=1.0,
    filter_iron_mm=26.0,
    plate_iron_mm=1.0,
    filter_distance_mm=110.0,
    horns=(1.0, 1.012, 1.027, 1.038, 1.048, 1.057, 1.065, 1.071, 1.075, 1.07, 1.05),
    fff_profile=(1.0, 0.975, 0.915, 0.845, 0.775, 0.71, 0.648, 0.592, 0.54, 0.495, 0.455, 0.42, 0.39, 0.36),
    spot_sigma_mm=(0.6, 0.6),
    filter_scatter=0.1,
    filter_core_mm=12.0,
    fff_scatter_ratio=0.35,
    monitor_backscatter=0.02,
    gy_per_mu=0.0095,
)

_AGILITY = VirtualLinac(
    model="agility",
    seed=0,
    machine_name="SimAgility",
    qualities=(_SIX_MV,),
    head=replace(
        _VARIAN_HEAD,
        peak_energy_ratio=1.1,
        filter_distance_mm=150.0,
        horns=(1.0, 1.017, 1.029, 1.038, 1.055, 1.058, 1.061, 1.056, 1.049, 0.99, 0.9),
        spot_sigma_mm=(0.7, 0.6),
        filter_scatter=0.085,
        filter_core_mm=15.0,
        monitor_backscatter=0.0,
    ),
    collimator=Collimator(
        boundaries_mm=_boundaries_mm((80, 5.0)),
        leaf_distance_mm=356.0,
        leaf_height_mm=68.0,
        tip_radius_mm=170.0,
        tip_offset_mm=-0.3,
        overlap_mm=0.9,
        overlap_fill=0.9,
        x_jaw_distance_mm=None,
        y_jaw_distance_mm=470.0,
        lag_s=0.02,
    ),
    panel=Panel(
        type=PanelType(1024, 1024, 0.4, "elekta-counts"),
        header="iviewgt",
        sid_mm=1600.0,
        slab="panel",
        signal_per_mu=12_000.0,
        glare=((0.6, 0.15), (8.0, 0.03), (50.0, 0.04)),
        arm_backscatter=0.0,
        ghosting=0.07,
        afterglow=1e-3,
        offset_mm=(0.4, -0.3),
        sag_mm=(0.3, 0.8),
        blocks=(2, 8),
        block_gain_sd=0.004,
        block_offset_sd=1e-4,
        dark_drift_sd=1e-4,
        noise_at_100_mu=0.002,
        dead_pixels=40,
        hot_pixels=2,
    ),
)

_CLINAC = VirtualLinac(
    model="clinac",
    seed=0,
    machine_name="SimClinac",
    qualities=(_SIX_MV,),
    head=_VARIAN_HEAD,
    collimator=Collimator(
        boundaries_mm=_boundaries_mm((10, 10.0), (40, 5.0), (10, 10.0)),
        leaf_distance_mm=510.0,
        leaf_height_mm=49.0,
        tip_radius_mm=80.0,
        tip_offset_mm=0.2,
        overlap_mm=0.9,
        overlap_fill=0.87,
        x_jaw_distance_mm=405.0,
        y_jaw_distance_mm=320.0,
        lag_s=0.03,
        thin_tip_offset_mm=0.08,
    ),
    panel=Panel(
        type=PanelType(768, 1024, 0.392, "CU"),
        header="c-series",
        sid_mm=987.0,
        slab="buildup",
        signal_per_mu=1.0,
        glare=((0.6, 0.15), (8.0, 0.02), (50.0, 0.02)),
        arm_backscatter=0.06,
        ghosting=0.06,
        afterglow=5e-4,
        offset_mm=(-0.4, 0.6),
        sag_mm=(0.3, 0.5),
        blocks=(1, 8),
        block_gain_sd=0.001,
        block_offset_sd=1e-4,
        dark_drift_sd=1e-4,
        noise_at_100_mu=0.002,
        dead_pixels=20,
        hot_pixels=1,
    ),
    has_array=True,
)

# Its leaves, profiles, spot and glare come from tools/calibrate_simulator.py.
_TRUEBEAM = VirtualLinac(
    model="truebeam",
    seed=0,
    machine_name="SimTrueBeam",
    qualities=(_SIX_MV, _SIX_FFF),
    head=replace(
        _VARIAN_HEAD,
        horns=(1.0, 1.015, 1.032, 1.047, 1.052, 1.049, 1.056, 1.062, 1.066, 1.061, 1.042),
        fff_profile=(1.0, 0.974, 0.91, 0.833, 0.756, 0.682, 0.622, 0.569, 0.519, 0.475, 0.437, 0.403, 0.375),
        spot_sigma_mm=(0.43, 0.43),
    ),
    collimator=replace(
        _CLINAC.collimator,
        boundaries_mm=_boundaries_mm((14, 5.0), (32, 2.5), (14, 5.0)),
        leaf_height_mm=52.0,
        tip_radius_mm=114.0,
        tip_offset_mm=-0.346,
        thin_tip_offset_mm=0.058,
        overlap_mm=0.8,
        overlap_fill=0.856,
        jaw_transmission=0.0011,
        lag_s=0.003,
        frame_mm=2.0,
    ),
    panel=Panel(
        type=PanelType(1190, 1190, 0.336, "CU"),
        header="truebeam",
        sid_mm=1000.0,
        slab="panel",
        signal_per_mu=0.01,
        glare=((0.6, 0.742), (8.0, 0.109), (50.0, 0.059)),
        arm_backscatter=0.0,
        ghosting=0.0175,
        afterglow=1e-4,
        offset_mm=(-0.3, 1.75),
        sag_mm=(0.1, 0.45),
        blocks=(1, 10),
        block_gain_sd=0.0005,
        block_offset_sd=3e-4,
        dark_drift_sd=3e-4,
        noise_at_100_mu=0.0015,
        dead_pixels=5,
        hot_pixels=2,
    ),
)

# It has no jaws. Its two layers of leaves are half a leaf apart, and its panel does not move.
_HALCYON = replace(
    _TRUEBEAM,
    model="halcyon",
    machine_name="SimHalcyon",
    qualities=(_SIX_FFF,),
    head=replace(_TRUEBEAM.head, spot_sigma_mm=(0.45, 0.45), fff_scatter_ratio=0.25, monitor_backscatter=0.0),
    collimator=Collimator(
        boundaries_mm=_boundaries_mm((28, 10.0)),
        second_boundaries_mm=_boundaries_mm((29, 10.0)),
        leaf_distance_mm=390.0,
        leaf_height_mm=62.0,
        tip_radius_mm=234.0,
        tip_offset_mm=-0.25,
        overlap_mm=0.8,
        overlap_fill=0.85,
        x_jaw_distance_mm=None,
        y_jaw_distance_mm=None,
        lag_s=0.003,
        jaw_transmission=0.0,
    ),
    panel=replace(
        _TRUEBEAM.panel,
        type=PanelType(1280, 1280, 0.336, "CU"),
        sid_mm=1540.0,
        signal_per_mu=0.004,
        sag_mm=(0.1, 0.1),
        block_offset_sd=1e-4,
        dark_drift_sd=1e-4,
    ),
)

LINACS = {linac.model: linac for linac in (_AGILITY, _CLINAC, _TRUEBEAM, _HALCYON)}
MAX_SEED = 9999  # keeps a sister's name within DICOM's 16 characters


def _sister(linac: VirtualLinac, seed: int) -> VirtualLinac:
    random = np.random.default_rng([list(LINACS).index(linac.model), seed])

    def plus(value: float, limit: float) -> float:
        return value + float(random.uniform(-limit, limit))

    def near(value: float, share: float) -> float:
        return plus(value, abs(value) * share)

    head, leaves, panel = linac.head, linac.collimator, linac.panel
    horn_ratio, fff_power = near(1.0, 0.2), near(1.0, 0.03)
    return replace(
        linac,
        seed=seed,
        machine_name=f"{linac.machine_name}{seed}",
        head=replace(
            head,
            peak_energy_ratio=near(head.peak_energy_ratio, 0.03),
            horns=tuple(1 + (value - 1) * horn_ratio for value in head.horns),
            fff_profile=tuple(value**fff_power for value in head.fff_profile),
            spot_sigma_mm=(near(head.spot_sigma_mm[0], 0.25), near(head.spot_sigma_mm[1], 0.25)),
            filter_scatter=near(head.filter_scatter, 0.1),
            filter_core_mm=near(head.filter_core_mm, 0.15),
            gy_per_mu=near(head.gy_per_mu, 0.01),
        ),
        collimator=replace(
            leaves,
            leaf_height_mm=near(leaves.leaf_height_mm, 0.02),
            tip_offset_mm=plus(leaves.tip_offset_mm, 0.15),
            overlap_mm=near(leaves.overlap_mm, 0.15),
            lag_s=near(leaves.lag_s, 0.3),
            jaw_offset_mm=plus(leaves.jaw_offset_mm, 0.3),
        ),
        panel=replace(
            panel,
            signal_per_mu=near(panel.signal_per_mu, 0.01 if panel.type.signal_unit == "CU" else 0.15),
            glare=tuple((near(mm, 0.2), plus(share, min(0.3 * share, 0.03))) for mm, share in panel.glare),
            arm_backscatter=near(panel.arm_backscatter, 0.25),
            ghosting=near(panel.ghosting, 0.3),
            offset_mm=(plus(0, 1.0), plus(0, 1.75)),
            sag_mm=(near(panel.sag_mm[0], 0.5), near(panel.sag_mm[1], 0.5)),
        ),
    )


def virtual_linac(model: str, seed: int = 0, sid_mm: float | None = None) -> VirtualLinac:
    """One of LINACS. Seed 0 is the nominal machine, and any other is a sister of it."""
    if model.lower() not in LINACS:
        raise InputError(f"there is no virtual linac '{model}': choose from {', '.join(LINACS)}")
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"a virtual linac's seed is from 0 to {MAX_SEED}, not {seed}")
    linac = LINACS[model.lower()]
    linac = _sister(linac, seed) if seed else linac
    if sid_mm is None:
        return linac
    if not 950 <= sid_mm <= 1800:
        raise InputError(f"the panel can stand 950 to 1800 mm from the source, not {sid_mm:g} mm")
    signal_per_mu = linac.panel.signal_per_mu * (linac.panel.sid_mm / sid_mm) ** 2
    return replace(linac, panel=replace(linac.panel, sid_mm=float(sid_mm), signal_per_mu=signal_per_mu))
