"""The log that a virtual linac keeps. It shows faults of the plan and of motion, and no wrong calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import reduce

import numpy as np
from scipy.signal import lfilter

from epidverify.core.arrays import Floats
from epidverify.core.log import BeamLog, LogFacts, LogFormat, Positions
from epidverify.core.plan import Beam, LeafLayer, Plan
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.logs import write
from epidverify.formats.logs.marks import in_a_name
from epidverify.simulate.faults import Fault, at_points, with_fault
from epidverify.simulate.linac import SimulatedDelivery, VirtualLinac
from epidverify.simulate.timing import step_seconds


@dataclass(frozen=True)
class Recorder:
    """A kind of log, and how well its linac follows. The figures are set by the real logs of each kind.

    When a part changes its speed, it falls behind by that change times its `inertia`, and then catches up.
    """

    format: LogFormat
    interval_s: float
    leaf_noise_mm: float
    leaf_inertia_s: float = 0.0
    gantry_inertia_s: float = 0.03


_RECORDERS = {
    "truebeam": Recorder("trajectory log", 0.02, 0.01),
    "c-series": Recorder("Dynalog", 0.05, 0.03),
    "iviewgt": Recorder("TRF", 0.04, 0.08, leaf_inertia_s=0.06, gantry_inertia_s=0.25),
}
_CATCHES_UP_S = 0.3
# With the beam off: before it, after it, and at the least for each move.
_PAUSE_S = 0.3
_DRAWN_BACK_MM = 200.0
_AGILITY_PAIRS = (80,)
# A real TrueBeam names its log up to 73 s before the image's time.
_NAMED_BEFORE = timedelta(seconds=60)


def log_files(linac: VirtualLinac, plan: Plan, delivery: SimulatedDelivery) -> dict[str, bytes]:
    """The delivery's log by file name. There is none for an MLC that the linac's format cannot hold."""
    beam, header, recorder = delivery.beam, delivery.image.acquisition, _RECORDERS[linac.panel.header]
    pairs = tuple(layer.pairs for layer in beam.layers)
    if beam.layers and beam.layers[0].axis != "x":
        return {}
    if (recorder.format == "TRF" and pairs != _AGILITY_PAIRS) or (recorder.format == "Dynalog" and pairs[1:]):
        return {}
    if not beam.layers:
        boundaries_mm = np.array(linac.collimator.boundaries_mm)
        bank_mm = np.full((len(beam.cumulative_mu), len(boundaries_mm) - 1), _DRAWN_BACK_MM)
        beam = replace(beam, layers=(LeafLayer("x", boundaries_mm, -bank_mm, bank_mm),))
    log = recorded(beam, delivery.faults, recorder, linac.collimator.lag_s, int(header.uid[-9:]))
    assert header.taken_at
    started_at = header.taken_at - _NAMED_BEFORE
    log = replace(
        log, facts=replace(log.facts, patient_id=plan.patient.id, plan_uid=plan.uid, started_at=started_at)
    )
    patient, time = in_a_name(plan.patient.id), f"{started_at:%Y%m%d%H%M%S}"
    if recorder.format == "Dynalog":
        files = write.dynalog_pair(log)
        return {f"{bank}{time}_{patient}.dlg": content for bank, content in zip("AB", files, strict=True)}
    if recorder.format == "TRF":
        return {f"{time}.trf": write.trf_log([log])}
    # Only the later versions have two layers of leaves.
    return {
        f"{patient}_beam {beam.number}_{time}.bin": write.trajectory_log([log], "4.0" if pairs[1:] else "3.0")
    }


def recorded(planned: Beam, faults: Sequence[Fault], recorder: Recorder, lag_s: float, seed: int) -> BeamLog:
    """The beam as a linac logs it, whose leaves follow `lag_s` late. The beam must have leaves."""
    loaded = reduce(with_fault, (fault for fault in faults if fault.lies_in == "plan"), planned)
    moved = reduce(with_fault, (fault for fault in faults if fault.lies_in == "motion"), loaded)
    seconds = step_seconds(loaded)
    seconds = np.where(loaded.step_mu > 0, seconds, np.maximum(seconds, _PAUSE_S))
    points_s = _PAUSE_S + np.append(0, seconds.cumsum())
    is_stopped = moved.meterset_mu < loaded.meterset_mu - 1e-6
    end_s = (
        float(np.interp(moved.meterset_mu, loaded.cumulative_mu, points_s)) if is_stopped else points_s[-1]
    )
    time_s = np.arange(0, end_s + _PAUSE_S, recorder.interval_s)
    clock_s = np.minimum(time_s, end_s)
    points = np.interp(clock_s, points_s, np.arange(len(points_s)))
    mu = at_points(loaded.cumulative_mu, points)
    is_on = (time_s > _PAUSE_S) & (time_s < end_s) & (np.append(loaded.step_mu, 0)[points.astype(int)] > 0)
    expected = _positions(loaded, points)

    def faulty(late_s: float) -> Positions:
        """Where `moved` has the parts, for the MU that had been given this long before."""
        then_mu = np.interp(clock_s - late_s, points_s, loaded.cumulative_mu) + 1e-7
        return _positions(moved, np.interp(then_mu, moved.cumulative_mu, np.arange(len(moved.cumulative_mu))))

    actual = replace(faulty(0), leaves_mm=faulty(lag_s).leaves_mm).tracks()
    for name, meant in expected.tracks().items():
        on = is_on.reshape(-1, *[1] * (meant.ndim - 1))
        inertia_s = {"leaves_mm": recorder.leaf_inertia_s, "gantry_deg": recorder.gantry_inertia_s}.get(
            name, 0
        )
        actual[name] = np.where(on, actual[name] - _behind(meant, on, inertia_s, recorder.interval_s), meant)
    noise_mm = np.random.default_rng(seed).normal(0, recorder.leaf_noise_mm, actual["leaves_mm"].shape)
    actual["leaves_mm"] = actual["leaves_mm"] + noise_mm
    facts = LogFacts(
        (SourceFile(f"simulated log of beam {planned.number}"),),
        recorder.format,
        set_to=loaded.meterset_mu,
        stopped=is_stopped,
        beam_number=planned.number,
        beam_name=planned.name,
        quality=BeamQuality(loaded.quality.energy_mv, bool(loaded.quality.fff)),
        simulated=True,
    )
    edges_mm = np.hstack([[layer.boundaries_mm[:-1], layer.boundaries_mm[1:]] for layer in planned.layers])
    pairs = tuple(layer.pairs for layer in planned.layers)
    return BeamLog(
        facts, time_s, mu, mu, 0 * mu, is_on, ~is_on, expected, Positions(**actual), pairs, edges_mm
    )


def _behind(track: Floats, is_on: Floats, inertia_s: float, interval_s: float) -> Floats | float:
    if not inertia_s:
        return 0.0
    speeds = np.diff(track, axis=0, prepend=track[:1]) * (is_on * np.roll(is_on, 1, axis=0)) / interval_s
    kept = np.exp(-interval_s / _CATCHES_UP_S)
    return np.asarray(inertia_s * lfilter([1, -1], [1, -kept], speeds, axis=0))


def _positions(beam: Beam, points: Floats) -> Positions:
    leaves_mm = np.concatenate([np.stack([a.bank1_mm, a.bank2_mm], axis=1) for a in beam.layers], axis=2)
    at_control_points = Positions(
        gantry_deg=beam.gantry_deg,
        collimator_deg=beam.collimator_deg,
        couch_deg=np.full(len(leaves_mm), beam.couch_deg or 0.0),
        jaws_x_mm=beam.jaws_x_mm,
        jaws_y_mm=beam.jaws_y_mm,
        leaves_mm=leaves_mm,
    )
    return at_control_points.mapped(lambda track: at_points(track, points))
