"""A beam's fitted values, and what its test could have caught, as rows of a report."""

from epidverify.diagnose.records import Detectable, Estimate
from epidverify.report.content import Fact
from epidverify.verify.result import BeamResult, PlanResult

_NAMES = {
    "output_percent": "Output",
    "leaf_gap_mm": "Leaf gap",
    "leaf_offset_mm": "Leaves' offset",
    "leaf_mm": "One leaf",
    "collimator_deg": "Collimator",
    "shift_x_mm": "Shift in x",
    "shift_y_mm": "Shift in y",
    "leaf_lag_points": "Leaf lag",
    "incomplete_mu": "Stopped early",
    "dropped_segment_mu": "One segment",
} | {f"jaw_{jaw}_mm": f"{jaw.upper()} jaw" for jaw in ("x1", "x2", "y1", "y2")}
_UNITS = {
    "percent": "\u00a0%",
    "mm": "\u00a0mm",
    "deg": "°",
    "mu": "\u00a0MU",
    "points": "\u00a0control points",
}
# A sigma this large, in its own unit, says that the beam does not show the value.
_UNSEEN_SIGMA = 10.0


def of_beam(beam: BeamResult) -> list[Fact]:
    facts = [Fact("Delivered minus planned", _estimates(beam.fit))] if beam.fit else []
    if beam.explained_percent is not None:
        facts.append(
            Fact(
                "The findings explain",
                f"{beam.explained_percent:.0f} % of the squared difference where they act",
            )
        )
    for name, way in (("Gamma would catch", "gamma"), ("The fit would catch", "fit")):
        if beam.detectable:
            sizes = (_smallest(key, each, getattr(each, way)) for key, each in beam.detectable.items())
            facts.append(Fact(name, "; ".join(sizes)))
    return facts


def of_plan(result: PlanResult) -> list[Fact]:
    return [
        Fact(f"{len(each.beams)} beams at {each.quality}", _estimates(each.fit)) for each in result.pooled
    ]


def _unit(key: str) -> str:
    return _UNITS[key.rpartition("_")[2]]


def _estimates(fit: dict[str, Estimate]) -> str:
    return "; ".join(
        f"{name} {fit[key].value:+.2f}\u00a0±\u00a0{fit[key].sigma:.2f}{_unit(key)}"
        for key, name in _NAMES.items()
        if key in fit and fit[key].sigma < _UNSEEN_SIGMA
    )


def _smallest(key: str, detectable: Detectable, size: float | None) -> str:
    if size is None:
        return f"{_NAMES[key]}: nothing up to {detectable.searched_up_to:g}{_unit(key)}"
    return f"{_NAMES[key]} from {size:.1f}{_unit(key)}"
