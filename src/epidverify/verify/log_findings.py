"""What differs in a log, as findings: which part, by how much and when. docs/logs.md gives the rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from epidverify.compare.logs import Differences, sustained
from epidverify.core.arrays import Floats, Mask
from epidverify.core.criteria import LogLimits
from epidverify.core.log import BeamLog, Origin
from epidverify.verify.result import LogFinding

# A difference from the plan must last this long, which leaves out the sample at which a segment ends.
_PLAN_S = 0.1
# A leaf at rest must be off for this long, since one that has just arrived is still settling.
_LEAF_S = 0.5
# The gantry of a real Elekta arc is up to 1.5° off as its speed changes, for less than a second each time.
# So any part but a leaf must be off for longer, or for 5 % of the beam, or by several times its limit.
_MOTION_S, _GROSS = 1.5, 3.0
# A leaf is at rest if its expected place has not changed by this much, for as long before and after.
_AT_REST_MM = 0.1
# A leaf that is seldom exposed counts as exposed for this share of the beam, and as right in the rest.
_LEAST_EXPOSED_SHARE = 0.1
# A smaller difference is listed from this share of its limit. Real plans and logs agree within 0.16 mm.
_LISTED_SHARE = {"plan": 0.3, "motion": 0.7}
# A leaf lags if its error is this well correlated with the opposite of its speed.
_LAG_CORRELATION = 0.7
_THROUGHOUT_SHARE = 0.9
# A real couch stood 1.4 mm from its expected height, so its place may be off by this many times its drift.
_COUCH_PLACE = 5.0
# The dose changes by about the same share as the gap. A wide field's edges are judged leaf by leaf.
_LEAST_GAP_SHARE = 0.01
# That is 0.5 mm by default, as for an image. Real logs have their mean gap right within 0.04 mm.
_GAP_OF_LEAF_LIMIT = 0.5


@dataclass(frozen=True)
class LeafStatistics:
    """Of the worst leaf."""

    rms_mm: float
    p95_mm: float
    max_mm: float


@dataclass(frozen=True, eq=False)
class BeamOnSamples:
    """The samples of a log at which the beam was on, as `log`, and what they are judged by."""

    log: BeamLog
    limits: LogLimits
    interval_s: float

    @classmethod
    def of(cls, whole: BeamLog, limits: LogLimits) -> "BeamOnSamples":
        interval_s = whole.duration_s / (len(whole.time_s) - 1) if whole.facts.is_sampled else np.inf
        return cls(whole.at(whole.beam_on), limits, interval_s)

    def kept_up(self, values: Floats, seconds: float) -> Floats:
        """A very short beam need be off for only a tenth of its time."""
        return sustained(values, min(round(seconds / self.interval_s), len(values) // 10))

    def against_plan(self, found: Differences) -> Iterator[LogFinding]:
        yield from self._of_single_parts(found, "plan")
        if (sure_mm := found.sure.leaves_mm) is None or (plain_mm := found.plain.leaves_mm) is None:
            return
        listed_mm = _LISTED_SHARE["plan"] * self.limits.leaf_mm
        for side, pair in np.argwhere(np.abs(sure_mm).max(axis=0) >= listed_mm):
            sure = sure_mm[:, side, pair]
            is_past = bool(self.kept_up(sure, _PLAN_S) >= self.limits.leaf_mm)
            if is_past or self.kept_up(sure, _LEAF_S) >= listed_mm:
                rows = np.abs(sure) >= np.abs(sure).max() / 2
                value_mm = _typical(plain_mm[rows, side, pair])
                name, where = self._leaf(side, pair)
                origin = self._off_plan_origin("leaves_mm")
                text = f"{_had(name, origin)} {_too_far(value_mm, side, 2)} than planned"
                yield self._finding("leaf", origin, value_mm, "mm", text, is_past, rows, **where)

    def _off_plan_origin(self, name: str) -> Origin | None:
        """A log with only one position of a part does not tell whether the linac meant it to be there."""
        return None if getattr(self.log.expected, name) is getattr(self.log.actual, name) else "plan"

    def against_expected(self, found: Differences) -> tuple[list[LogFinding], LeafStatistics | None]:
        findings = list(self._of_single_parts(found, "motion"))
        if (errors_mm := found.plain.leaves_mm) is None or found.exposed is None:
            return findings, None
        limits, sizes_mm = self.limits, np.abs(errors_mm)
        counts = np.maximum(found.exposed.sum(axis=0), np.ceil(_LEAST_EXPOSED_SHARE * len(errors_mm)))
        rms_mm = np.sqrt(np.einsum("ijk,ijk->jk", errors_mm, errors_mm, dtype=float) / counts)
        # Hidden samples are 0, and so come first.
        ranks = len(errors_mm) - 1 - (0.05 * counts).astype(int)
        ordered_mm = np.sort(np.moveaxis(sizes_mm, 0, -1), axis=-1)
        p95_mm, max_mm = ordered_mm[:, np.arange(len(ranks)), ranks], ordered_mm[:, :, -1]
        least_mm = min(limits.leaf_mm, _LISTED_SHARE["motion"] * limits.leaf_rms_mm, limits.leaf_p95_mm)
        for side, pair in np.argwhere(max_mm >= least_mm):
            statistics = LeafStatistics(*(float(mm[side, pair]) for mm in (rms_mm, p95_mm, max_mm)))
            if finding := self._moving_leaf(side, pair, errors_mm[:, side, pair], statistics):
                findings.append(finding)
        return findings, LeafStatistics(float(rms_mm.max()), float(p95_mm.max()), float(max_mm.max()))

    def gap(self, found: Differences, origin: Origin) -> Iterator[LogFinding]:
        """Leaves that are each within their limit can together change a narrow window's dose by 10 %."""
        errors_mm, exposed, leaves_mm = found.plain.leaves_mm, found.exposed, self.log.expected.leaves_mm
        if errors_mm is None or leaves_mm is None or exposed is None or not exposed.any():
            return
        # Larger differences are single leaves' findings, or belong to the sample at which a segment ends.
        most_mm = 2 * self.limits.leaf_mm
        wider_mm = float((errors_mm[:, 1] - errors_mm[:, 0])[exposed].clip(-most_mm, most_mm).mean())
        gap_mm = float((leaves_mm[:, 1] - leaves_mm[:, 0])[exposed].mean())
        if abs(wider_mm) >= max(_GAP_OF_LEAF_LIMIT * self.limits.leaf_mm, _LEAST_GAP_SHARE * gap_mm):
            cause = self._off_plan_origin("leaves_mm") if origin == "plan" else origin
            how = f"{abs(wider_mm):.2f} mm {'wider' if wider_mm > 0 else 'narrower'} on average"
            name = "the gaps between the leaves"
            text = f"{_had(name, cause)} {how} than planned"
            text = f"{name} were {how} than expected" if origin == "motion" else text
            yield self._finding("leaf_gap", cause, wider_mm, "mm", text, True, np.any(exposed, 1))

    def couch_place(self) -> Iterator[LogFinding]:
        """A couch that stood far from its expected place from the start."""
        actual_mm, expected_mm = self.log.actual.couch_mm, self.log.expected.couch_mm
        if actual_mm is None or expected_mm is None:
            return
        apart_mm = _peak(actual_mm[0] - expected_mm[0])
        if abs(apart_mm) >= _COUCH_PLACE * self.limits.couch_mm:
            text = f"the couch stood {abs(apart_mm):.1f} mm from where the linac expected it"
            yield self._finding("couch", "motion", apart_mm, "mm", text, True, self.log.beam_on)

    def meter_against_expected(self, tolerance: float) -> Iterator[LogFinding]:
        """MU that ran ahead of the motion, or behind it."""
        apart_mu = self.log.meter - self.log.expected_meter
        if self.log.facts.format == "trajectory log" and self.kept_up(apart_mu, _MOTION_S) >= tolerance:
            rows = np.abs(apart_mu) >= tolerance
            value_mu = _peak(apart_mu)
            text = (
                f"the MU were up to {abs(value_mu):.1f} {'ahead of' if value_mu > 0 else 'behind'} the motion"
            )
            yield self._finding("mu", "motion", value_mu, "MU", text, True, rows)

    def _moving_leaf(self, side: int, pair: int, errors_mm: Floats, own: LeafStatistics) -> LogFinding | None:
        limits, leaves_mm = self.limits, self.log.expected.leaves_mm
        assert leaves_mm is not None
        expected_mm = leaves_mm[:, side, pair]
        is_past = own.rms_mm >= limits.leaf_rms_mm or own.p95_mm >= limits.leaf_p95_mm
        is_kept_up = self.kept_up(errors_mm, _LEAF_S) >= limits.leaf_mm
        if not is_past and is_kept_up:
            is_past = bool(self.kept_up(errors_mm * self._at_rest(expected_mm), _LEAF_S) >= limits.leaf_mm)
        if not (is_past or is_kept_up or own.rms_mm >= _LISTED_SHARE["motion"] * limits.leaf_rms_mm):
            return None
        rows, value_mm = np.abs(errors_mm) >= max(own.p95_mm, own.max_mm / 2) / 2, _peak(errors_mm)
        # A step from one segment to the next, with the beam off, is no speed.
        speeds = np.gradient(expected_mm)[rows].clip(-1, 1) if len(expected_mm) > 1 else np.zeros(1)
        size = float(np.linalg.norm(speeds) * np.linalg.norm(errors_mm[rows]))
        lagged = bool(size and -float(speeds @ errors_mm[rows]) > _LAG_CORRELATION * size)
        name, where = self._leaf(side, pair)
        how = f"lagged by up to {abs(value_mm):.1f} mm" if lagged else f"was up to {_too_far(value_mm, side)}"
        how += "" if lagged else " than expected"
        text = f"{name} {how} ({own.rms_mm:.1f} mm RMS)"
        return self._finding("leaf", "motion", value_mm, "mm", text, is_past, rows, lagged=lagged, **where)

    def _at_rest(self, expected_mm: Floats) -> Mask:
        samples = max(round(_LEAF_S / self.interval_s), 1)
        around_mm = sliding_window_view(np.pad(expected_mm, samples, mode="edge"), 2 * samples + 1)
        return np.asarray(np.ptp(around_mm, axis=1) < _AT_REST_MM)

    def _of_single_parts(self, found: Differences, origin: Origin) -> Iterator[LogFinding]:
        limits = self.limits
        parts: dict[str, tuple[Any, float, tuple[str, ...]]] = {
            "gantry_deg": ("gantry", limits.gantry_deg, ("",)),
            "collimator_deg": ("collimator", limits.collimator_deg, ("",)),
            "couch_deg": ("couch", limits.couch_deg, ("",)),
            "couch_mm": ("couch", limits.couch_mm, ("", "", "")),
            "jaws_x_mm": ("jaw", limits.jaw_mm, ("X1", "X2")),
            "jaws_y_mm": ("jaw", limits.jaw_mm, ("Y1", "Y2")),
        }
        plain = found.plain.tracks()
        for name, sure in found.sure.tracks().items():
            if name not in parts:
                continue
            (part, limit, sides), sure = parts[name], sure.reshape(len(sure), -1)
            sizes = self.kept_up(sure, _PLAN_S)
            if origin == "motion":
                often = np.percentile(np.abs(sure), 95, axis=0)
                sizes = np.max([sizes / _GROSS, often, self.kept_up(sure, _MOTION_S)], axis=0)
            for column, size in enumerate(sizes):
                if size < max(_LISTED_SHARE[origin], 0.5) * limit:
                    continue
                rows = np.abs(sure[:, column]) >= size / 2
                values = plain[name].reshape(len(sure), -1)[rows, column]
                value = _typical(values) if origin == "plan" else _peak(values)
                unit, side = name.rpartition("_")[2], sides[column] or None
                cause = self._off_plan_origin(name) if origin == "plan" else origin
                text = self._single_text(part, cause, value, unit, side)
                yield self._finding(part, cause, value, unit, text, bool(size >= limit), rows, side=side)

    def _single_text(
        self, part: str, origin: Origin | None, value: float, unit: str, side: str | None
    ) -> str:
        size = f"{abs(value):.1f}{'°' if unit == 'deg' else ' mm'}"
        if side:
            how = _too_far(value, int(side[1]) - 1)
            if origin != "motion":
                return f"{_had(f'the {side} jaw', origin)} {how} than planned"
            return f"the {side} jaw was up to {how} than expected"
        if origin != "motion":
            return f"{_had(f'the {part}', origin)} {size} from its planned angle"
        if part == "gantry" and self._is_arc:
            return f"the gantry was up to {size} out of step with the MU"
        return f"the couch moved by up to {size}" if unit == "mm" else f"the {part} was up to {size} off"

    @property
    def _is_arc(self) -> bool:
        return self.log.expected.gantry_deg is not None and bool(np.ptp(self.log.expected.gantry_deg) > 2)

    def _leaf(self, side: int, column: int) -> tuple[str, dict[str, Any]]:
        ends = np.cumsum(self.log.layer_pairs)
        layer = int(np.searchsorted(ends, column, side="right"))
        pair = int(column - ends[layer] + self.log.layer_pairs[layer]) + 1
        name = f"X{side + 1} leaf {pair}" + f" of layer {layer + 1}" * (len(ends) > 1)
        return name, {
            "side": f"X{side + 1}",
            "leaf_pair": pair,
            "layer": layer + 1 if len(ends) > 1 else None,
        }

    def _finding(
        self,
        part: Any,
        origin: Origin | None,
        value: float,
        unit: str,
        text: str,
        is_past: bool,
        rows: Mask,
        **more: Any,
    ) -> LogFinding:
        log, ends = self.log, np.flatnonzero(rows)[[0, -1]]
        shares = (log.meter[ends] - log.meter[0]) / log.delivered if log.delivered else np.array([0.0, 1.0])
        if shares[1] - shares[0] >= _THROUGHOUT_SHARE:
            when = ""
        elif self._is_arc and log.expected.gantry_deg is not None:
            when = " between {}° and {}°".format(*(round(deg) % 360 for deg in log.expected.gantry_deg[ends]))
        elif log.facts.meter == "mu":
            when = " between {:.1f} and {:.1f} MU".format(*log.meter[ends])
        else:
            when = " between {:.0f} and {:.0f} % of the beam".format(*100 * shares)
        return LogFinding(
            part=part,
            origin=origin,
            value=round(value, 3),
            unit=unit,
            text=text + when,
            past_tolerance=is_past,
            from_percent=round(100 * float(shares[0]), 1),
            to_percent=round(100 * float(shares[1]), 1),
            **more,
        )


def _had(part: str, origin: Origin | None) -> str:
    return f"the linac expected {part} to be" if origin else f"the log has {part}"


def _peak(values: Floats) -> float:
    return float(values[np.abs(values).argmax()])


def _typical(values: Floats) -> float:
    """The value of median size, so that differences of both signs do not cancel."""
    return float(values[np.argsort(np.abs(values))[len(values) // 2]])


def _too_far(value_mm: float, side: int, digits: int = 1) -> str:
    """Out is away from the opposite side, which opens the field."""
    return f"{abs(value_mm):.{digits}f} mm further {'out' if (value_mm > 0) == bool(side) else 'in'}"
