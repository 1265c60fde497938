"""One log's figure: each leaf's error against time, and the gantry against the MU."""

import numpy as np
from matplotlib import colormaps
from PIL import Image

from epidverify.compare.logs import against_expected, against_plan, turn_deg
from epidverify.core.arrays import Floats
from epidverify.core.criteria import LogLimits
from epidverify.core.log import BeamLog
from epidverify.match.logged import LoggedBeam, LogPart
from epidverify.report.drawing import DPI, Panel, Span, round_ticks
from epidverify.report.figure import UNMEASURED, WIDTH_IN

HEIGHT_IN = 4.5
_COLUMNS, _CURVE_POINTS = 500, 400
_PLANNED_LINE, _LOGGED_LINE = ("#9fb0c3", 2.4), ("#b33c00", 0.8)


def log_figure(logged: LoggedBeam, limits: LogLimits) -> Image.Image | None:
    """None for a log with nothing to draw. May raise InputError."""
    parts = [(part, log) for part in logged.parts if (log := part.log.load()).beam_on.any()]
    if not parts or not logged.facts.is_sampled:
        return None
    sheet = Image.new("RGB", (round(WIDTH_IN * DPI), round(HEIGHT_IN * DPI)), "white")
    errors_mm = np.concatenate([_leaf_errors_mm(logged, part, log) for part, log in parts])
    _draw_leaves(sheet, errors_mm, sum(log.duration_s for _, log in parts), 2 * limits.leaf_mm)
    _draw_gantry(sheet, logged, parts, limits.gantry_deg)
    return sheet


def _leaf_errors_mm(logged: LoggedBeam, part: LogPart, log: BeamLog) -> Floats:
    """From the plan, where it is there. NaN while the beam is off, or a pair is closed or covered."""
    found = [against_expected(log, logged.beam)]
    found += [against_plan(log, logged.beam, part.placement)] if logged.beam else []
    errors_mm = sum(each.sure.leaves_mm for each in found if each.sure.leaves_mm is not None)
    exposed = np.any([each.exposed for each in found if each.exposed is not None], axis=0)
    return np.where((exposed & log.beam_on[:, None])[:, None], errors_mm, np.nan)


def _draw_leaves(sheet: Image.Image, errors_mm: Floats, duration_s: float, most_mm: float) -> None:
    # Each column shows the largest error of its samples, so that a brief one is not averaged away.
    starts = np.unique(np.linspace(0, len(errors_mm) - 1, _COLUMNS).astype(int))
    high_mm, low_mm = (each.reduceat(errors_mm, starts) for each in (np.fmax, np.fmin))
    shown_mm = np.where(high_mm >= -low_mm, high_mm, low_mm)
    colours, limits = colormaps["RdBu_r"].with_extremes(bad=UNMEASURED), (-most_mm, most_mm)
    pairs = np.flatnonzero(~np.isnan(shown_mm).all(axis=(0, 1)))
    first, last = (pairs[0], pairs[-1]) if len(pairs) else (0, shown_mm.shape[2] - 1)
    shown_mm, x, y = shown_mm[:, :, first : last + 1], (0.0, duration_s), (first + 0.5, last + 1.5)
    for side, left_in in enumerate((0.55, 3.75)):
        panel = Panel(sheet, (left_in, 2.35, 2.85, 1.9), x, y)
        rows = max(round(1.9 * DPI / shown_mm.shape[2]), 1)
        panel.image(shown_mm[:, side].T.repeat(rows, axis=0), colours, limits)
        panel.frame(f"Error of the leaves of bank X{side + 1}")
        panel.x_axis(round_ticks(x, 6), "time (s)")
        panel.y_axis([tick for tick in round_ticks(y, 7) if tick[0] % 1 == 0], "" if side else "leaf pair")
    scale = Panel(sheet, (6.7, 2.35, 0.09, 1.9), (0, 1), limits)
    scale.image(np.linspace(*limits, colours.N)[:, None], colours, limits)
    scale.frame()
    scale.y_axis(round_ticks(limits, 4), "mm toward X2", on_right=True)


def _draw_gantry(
    sheet: Image.Image, logged: LoggedBeam, parts: list[tuple[LogPart, BeamLog]], limit_deg: float
) -> None:
    beam, tracks = logged.beam, []
    for part, whole in parts:
        log = whole.at(whole.beam_on)
        actual_deg, meant_deg = log.actual.gantry_deg, log.expected.gantry_deg
        assert actual_deg is not None and meant_deg is not None
        apart_deg = turn_deg(actual_deg, meant_deg)
        if beam and (off_plan_deg := against_plan(log, beam, part.placement).sure.gantry_deg) is not None:
            apart_deg = apart_deg + off_plan_deg
        tracks.append(
            (part.placement.plan_mu(log, beam, log.meter) if beam else log.meter, actual_deg, apart_deg)
        )
    step = max(sum(len(track[0]) for track in tracks) // _CURVE_POINTS, 1)
    mu, actual_deg, apart_deg = (np.concatenate(each) for each in zip(*tracks, strict=True))
    actual_deg = np.unwrap(actual_deg, period=360)
    unit = {"mu": "MU", "share": "share of the beam", "gantry": "degrees turned"}[logged.facts.meter]
    unit = "the plan's MU" if beam and unit != "MU" else unit
    x, y = _span(mu, 0), _span(np.append(actual_deg, actual_deg - apart_deg), 2)
    panel = Panel(sheet, (0.55, 0.38, 2.85, 1.3), x, (y[0], y[1] + 0.25 * (y[1] - y[0])))
    panel.curve(mu[::step], (actual_deg - apart_deg)[::step], *_PLANNED_LINE)
    panel.curve(mu[::step], actual_deg[::step], *_LOGGED_LINE)
    panel.legend([("planned" if beam else "expected", *_PLANNED_LINE), ("logged", *_LOGGED_LINE)])
    panel.frame("Gantry against MU")
    panel.x_axis(round_ticks(x, 6), unit)
    panel.y_axis([(deg, f"{deg % 360:g}") for deg, _ in round_ticks(y, 5)], "degrees")
    most_deg = 1.2 * max(float(np.abs(apart_deg).max()), limit_deg)
    panel = Panel(sheet, (4.0, 0.38, 2.85, 1.3), x, (-most_deg, most_deg))
    for sign in (-1, 1):
        panel.curve(np.array(x), np.full(2, sign * limit_deg), _PLANNED_LINE[0], 0.8)
    panel.curve(mu[::step], apart_deg[::step], *_LOGGED_LINE)
    panel.frame("The gantry's error, and its limits")
    panel.x_axis(round_ticks(x, 6), unit)
    panel.y_axis(round_ticks((-most_deg, most_deg), 5), "degrees")


def _span(values: Floats, margin: float) -> Span:
    return float(values.min()) - margin, float(values.max()) + margin + 1e-3
