"""The panel's drift since commissioning, from the day's image of an open field."""

from dataclasses import dataclass, replace
from datetime import timedelta

from epidverify.compare.statistics import compare
from epidverify.core.beams import open_field
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import InputError, MachineError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory
from epidverify.match.header_check import check_headers
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import match_files
from epidverify.verify.measure import image_file, measure_image, panel_view_around, quality_of
from epidverify.verify.result import Drift

# A linac's output is checked each day (AAPM TG-142), so an older image is of another day's state.
MOST_AGE = timedelta(hours=24)
# As for the panel checks of commissioning. In a smaller field, the dose depends on the jaws' exact places.
_SMALLEST_FIELD_MM2 = 40.0**2
# The universal tolerance limit of AAPM TG-218, at its 3 % and 2 mm.
_LEAST_PASS_RATE_PERCENT = 95.0


@dataclass(frozen=True)
class _Reference:
    """`beam` is None for an image that came without a plan."""

    image: StoredImage
    beam: Beam | None


class DriftReferences:
    """The reference images that the user gave. Each is measured once, when a beam first needs it."""

    def __init__(self, inventory: Inventory, config: Configuration) -> None:
        if unusable := [p for p in inventory.problems if p.may_be_delivery or p.kind == "plan"]:
            raise InputError(f"the reference cannot be used: {unusable[0]}")
        if not inventory.images:
            raise InputError("--reference-image names no portal image: give the day's image of an open field")
        planned = match_files(inventory, {}, config).beams_by_image()
        self._config = config.analytic_only()
        self._references = [
            _Reference(image, planned[image][1] if image in planned else None) for image in inventory.images
        ]
        self._drifts: dict[tuple[_Reference, BeamQuality], Drift] = {}

    def includes(self, image: StoredImage) -> bool:
        """Also true for another export of a reference."""
        facts = image.acquisition
        return any(
            own.source.sha256 == facts.source.sha256 or (own.uid and own.uid == facts.uid)
            for own in (reference.image.acquisition for reference in self._references)
        )

    def covers(self, delivery: StoredImage) -> bool:
        """Whether any reference is of this delivery's day."""
        when = delivery.acquisition.taken_at
        times = (reference.image.acquisition.taken_at for reference in self._references)
        return any(when and taken_at and abs(taken_at - when) <= MOST_AGE for taken_at in times)

    def drift_for(self, delivery: StoredImage, quality: BeamQuality) -> Drift:
        """From the reference of that quality which is nearest in time."""
        when, ages = delivery.acquisition.taken_at, {}
        for reference in self._references:
            taken_at = reference.image.acquisition.taken_at
            if when and taken_at and self._has_quality(reference, quality):
                ages[reference] = abs(taken_at - when)
        if not ages or min(ages.values()) > MOST_AGE:
            raise InputError(
                f"no reference image of {quality} is dated within 24 hours of "
                f"{delivery.acquisition.source.name}: give that day's, or leave out --reference-image"
            )
        key = (min(ages, key=ages.__getitem__), quality)
        if key not in self._drifts:
            self._drifts[key] = self._measured_drift(*key)
        return self._drifts[key]

    def _has_quality(self, reference: _Reference, quality: BeamQuality) -> bool:
        """A day's references may include qualities that the machine lacks. An unclear one is an error."""
        stated = (reference.image.acquisition.quality, reference.beam.quality if reference.beam else None)
        if not all(quality.admits(claim) for claim in stated if claim):
            return False
        return quality_of(reference.beam, [reference.image], self._config) == quality

    def _measured_drift(self, reference: _Reference, quality: BeamQuality) -> Drift:
        facts = reference.image.acquisition
        name, beam = facts.source.name, reference.beam or _field_in_header(reference.image, quality)
        for check in check_headers(beam, [[facts]], self._config.criteria.tolerances):
            if check.is_objection:
                raise InputError(f"{name}: not delivered as planned, so it is no reference: {check.reason}")
        measured = measure_image(reference.image, quality, reference.beam, self._config).dose
        predicted = panel_view_around(measured.grid, beam, quality, self._config.machine)
        area_mm2 = (predicted.gy > predicted.gy.max() / 2).sum() * predicted.grid.dx_mm * predicted.grid.dy_mm
        if beam.is_modulated or area_mm2 < _SMALLEST_FIELD_MM2:
            raise InputError(f"{name}: a reference must be a still, open field of at least 40 × 40 mm")
        ratio = compare(predicted, measured, GammaCriteria()).statistics.dose_ratio
        if ratio is None or ratio <= 0:
            raise InputError(f"{name}: the reference shows no dose in its field: give an open field's image")
        shape = compare(predicted, replace(measured, gy=measured.gy / ratio), GammaCriteria())
        if shape.statistics.pass_rate_percent < _LEAST_PASS_RATE_PERCENT or shape.unplanned:
            raise InputError(
                f"{name}: the reference does not have the shape of its open field "
                f"({rate_text(shape.statistics.pass_rate_percent)} % of points pass once it is scaled): "
                "give an image of an open field or, if it is one, commission again"
            )
        percent, most_percent = 100 * (ratio - 1), self._config.criteria.corrections.drift_percent
        if abs(percent) > most_percent:
            raise MachineError(
                f"{name}: the reference reads {percent:+.2f} % from its prediction, and drift is corrected "
                f"up to {most_percent:g} %: check the linac's output and, if the panel was "
                "recalibrated or replaced, commission again"
            )
        return Drift(reference=image_file(facts), percent=percent, factor=1 / ratio)


def _field_in_header(image: StoredImage, quality: BeamQuality) -> Beam:
    facts = image.acquisition
    if not (facts.jaws_x_mm and facts.jaws_y_mm and facts.meterset_trusted and (facts.meterset_mu or 0) > 0):
        raise InputError(
            f"{facts.source.name}: its header has no trustworthy jaws and MU, and no plan beside it has its "
            "beam: give --reference-image a folder with the image and its plan"
        )
    return open_field(
        quality, facts.jaws_x_mm, facts.jaws_y_mm, facts.meterset_mu or 0, facts.collimator_deg or 0
    )
