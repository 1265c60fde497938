"""The timeline of a course: the dose behind the patient, and the pass rate, of each fraction."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from epidverify.core.criteria import Criteria, Verdict
from epidverify.report import course as wording
from epidverify.report.course import Course
from epidverify.report.pdf_layout import COLOURS, SOFT

WIDTH_IN, HEIGHT_IN = 7.4, 3.4
_MARKERS = {Verdict.PASS: "o", Verdict.REVIEW: "s", Verdict.NOT_EVALUATED: "D", Verdict.FAIL: "X"}
# A larger change is drawn at this edge, so that the small ones stay readable.
_WIDEST_PERCENT = 20.0


def timeline_figure(course: Course) -> Figure:
    figure = Figure(figsize=(WIDTH_IN, HEIGHT_IN))
    dose, gamma = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    figure.subplots_adjust(0.1, 0.13, 0.985, 0.91, hspace=0.1)
    criteria = own if isinstance(own := course[-1].criteria, Criteria) else Criteria().in_transit()
    limit, handles = criteria.dose.percent, {}
    dose.axhspan(-limit, limit, color=COLOURS[Verdict.PASS][1])
    gamma.axhspan(criteria.pass_percent, 100, color=COLOURS[Verdict.PASS][1])
    dose.axhline(0, color=SOFT, linewidth=0.5)
    widest, lowest = 1.5 * limit, criteria.pass_percent - 10
    for result in course:
        number, compared = result.fraction or 0, [beam for beam in result.beams if beam.dose_ratio]
        edge = max(_WIDEST_PERCENT, limit)
        changes = [min(max(100 * ((beam.dose_ratio or 1) - 1), -edge), edge) for beam in compared]
        rates = [beam.pass_rate_percent or 0 for beam in compared]
        name, colour = wording.verdict_name(result).lower(), COLOURS[result.verdict][0]
        style = {"marker": _MARKERS[result.verdict], "color": colour, "linestyle": "", "markersize": 6}
        style["markerfacecolor"] = "white" if name == "baseline" else colour
        dose.plot([number] * len(changes), changes, ".", color=SOFT, markersize=3)
        (handles[name],) = dose.plot(number, sum(changes) / max(len(changes), 1), **style)
        if rates:
            gamma.plot(number, min(rates), **style)
        widest, lowest = max([widest, *(1.15 * abs(each) for each in changes)]), min([lowest, *rates])
    dose.set_ylim(-widest, widest)
    dose.set_ylabel(f"Dose behind the patient (%)\ncut at ±{max(_WIDEST_PERCENT, limit):g}", fontsize=7.5)
    gamma.set_ylim(lowest - (100 - lowest) / 8, 100 + (100 - lowest) / 8)
    gamma.set_ylabel("Pass rate (%)", fontsize=7.5)
    gamma.set_xlim(0.4, max(each.fraction or 0 for each in course) + 0.6)
    gamma.set_xlabel("Fraction", fontsize=7.5)
    gamma.xaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    for axes in (dose, gamma):
        axes.tick_params(labelsize=7)
    figure.legend(
        handles.values(), handles, loc="upper center", ncols=len(handles), fontsize=7.5, frameon=False
    )
    return figure
