"""Fitting the transit model to images of slabs, and refusing images that the stated slabs cannot explain.

Each field is also imaged with nothing in the beam, so the errors of the bare panel's model cancel.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import PurePath

import numpy as np
from scipy import ndimage, optimize

from epidverify import __version__
from epidverify.commission.replacement import MOST_MOVE_PERCENT, Change, Replacement
from epidverify.commission.slabs.plan import COUCH_BELOW_MM, SLAB_SIDE_MM, is_closed, slabs_mm
from epidverify.commission.slabs.series import SlabSeries
from epidverify.core.arrays import Floats, Mask
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average, interpolate
from epidverify.machine.curves import RadialCurve
from epidverify.machine.machine import Machine
from epidverify.machine.transit import ScatterFactors, SlabFit, Spectrum, TransitModel, generic_transit_model
from epidverify.patient.portal_dose import ChosenModel, portal_dose
from epidverify.patient.prediction import SURROUND
from epidverify.patient.rays import Slabs
from epidverify.patient.scatter import SCATTER_CELLS
from epidverify.patient.scatter_network import ScatterNetwork, shipped_network
from epidverify.patient.sector import Sector, SectorFluence, field_grid_of
from epidverify.patient.transit import TransitSetup

# An image's mean may miss the fit by this much. One mm of water changes it by about 0.45 %.
MOST_RESIDUAL_PERCENT, _MOST_CLOSED_PERCENT = 1.0, 10.0
# The bare panel may read this far from its model, and the slabs attenuate this far from the generic one.
_MOST_GAIN_PERCENT, _MOST_ATTENUATION_PERCENT = 8.0, 25.0
# No couch top holds less or more water.
_COUCH_MM = (0.7, 25.0)
_MOST_OFFSET_MM = 6.0
# The SD of one image's level, and what the model may miss outside the field as a share of its scatter.
_IMAGE_SD, _CLOSED_SD, _OUTSIDE_SD = 0.002, 0.02, 0.06
# The cells of one image are not independent. Those in the field count as so many, and those outside as one.
_INSIDE_COUNT = 3.0
_GAIN_RADII_MM = (0.0, 40.0, 80.0, 120.0, 160.0)
_GAIN_SD, _GAIN_BEND_SD, _HEAD_SCATTER_SD = 0.05, 0.005, 0.3
_TYPICAL_COUCH_MM = 6.0
# The SD of each value of `_varied` about the generic model's.
_PRIOR_SD = np.array([0.3, 0.12, 0.05, 0.02, 0.1, 0.2, 6.0, 0.4, 0.15])
# The scatter is worked out anew after each round of the fit.
_ROUNDS = 3


class WrongSlabs(InputError):
    """The images do not show what the plan's beams state."""

    code = "wrong_slabs"


@dataclass(frozen=True, eq=False)
class SlabImage:
    """One beam's portal dose, through the slabs that its name states."""

    beam: Beam
    dose: Dose
    file: str


@dataclass(frozen=True, eq=False)
class ImageResidual:
    """Means in the field. `profiles` are the measured and the fitted fluence along SURROUND's x."""

    file: str
    beam_name: str
    thickness_mm: int | None
    is_closed: bool
    transmission: float
    residual_percent: float
    scatter_percent: float
    profiles: Floats


@dataclass(frozen=True, eq=False)
class FittedSlabs:
    quality: BeamQuality
    fit: SlabFit
    generic: TransitModel
    images: tuple[ImageResidual, ...]


@dataclass(frozen=True, eq=False)
class _Observation:
    """An image in MU on SURROUND, where `known`."""

    image: SlabImage
    setup: TransitSetup
    fluence: SectorFluence
    mu: Floats
    known: Mask

    @classmethod
    def of(
        cls, image: SlabImage, setup: TransitSetup, fluence: SectorFluence, offset_mm: tuple[float, float]
    ) -> "_Observation":
        dose = image.dose.shifted(-offset_mm[0], -offset_mm[1])
        seen = np.ones(dose.grid.shape, bool) if dose.masked is None else ~dose.masked
        known = area_average(seen.astype(np.float32), dose.grid, SURROUND) > 0.999
        mu = area_average(dose.gy, dose.grid, SURROUND) / setup.seen.gy_per_fluence_mu
        return cls(image, setup, fluence, mu, known)

    @cached_property
    def thickness_mm(self) -> int | None:
        return slabs_mm(self.image.beam)

    @cached_property
    def inside(self) -> Mask:
        """A cell away from the field's edge, and from the gap between closed leaves."""
        wide = self.fluence.wide
        if is_closed(self.image.beam):
            lit = (wide.leakage > 0.5 * wide.leakage.max()) & (wide.direct < 0.5 * wide.leakage)
            return np.asarray(self.known & ndimage.binary_erosion(lit, iterations=2))
        lit = wide.direct > 0.8 * self.fluence.mu * self.setup.seen.off_axis.on(SURROUND)
        return np.asarray(self.known & ndimage.binary_erosion(lit, np.ones((3, 3))))

    @cached_property
    def outside(self) -> Mask:
        lit = self.fluence.wide.direct > 0.05 * self.fluence.mu
        around = self.known & ~ndimage.binary_dilation(lit, np.ones((3, 3)))
        return np.asarray(around & (not is_closed(self.image.beam)))

    @cached_property
    def _paths_mm(self) -> tuple[Floats, Floats]:
        """Through the slabs, and through a couch of 1 mm."""
        slabs = self.slabs(0)
        water, both = (each.rays(0, SURROUND).thickness_mm for each in (slabs, self.slabs(1)))
        return water, both - water

    def slabs(self, couch_mm: float) -> Slabs:
        couch_mm = 0 if self.thickness_mm is None else couch_mm
        return Slabs(self.thickness_mm or 0, COUCH_BELOW_MM, SLAB_SIDE_MM, couch_mm, self.image.beam.sad_mm)

    def without_slabs(self, model: TransitModel) -> Floats:
        return self.fluence.wide.total(model) * model.gain.on(SURROUND)

    def primary(self, model: TransitModel) -> Floats:
        water_mm, couch = self._paths_mm
        behind = self.fluence.wide.behind(model, water_mm + couch * (model.couch_mm or 0))
        return behind * model.gain.on(SURROUND)

    def scatter(self, model: TransitModel, network: ScatterNetwork | None) -> Floats:
        """Before the fit's factors."""
        plain = model.model_copy(
            update={"physical_factors": ScatterFactors(), "network_factors": ScatterFactors()}
        )
        sector = Sector.of(self.fluence, self.slabs(model.couch_mm or 0), 0, plain)
        setup = replace(self.setup, chosen=ChosenModel(plain, "commissioned"), network=network)
        scatter, _ = setup.scatter_of(sector, self.image.beam.sad_mm)
        return np.asarray(interpolate(scatter, SCATTER_CELLS, SURROUND) * model.gain.on(SURROUND))

    def residuals(self, expected: Floats) -> Floats:
        """In standard deviations."""
        sd = _CLOSED_SD if is_closed(self.image.beam) else _IMAGE_SD
        inner = np.log(np.maximum(self.mu[self.inside], 1e-6) / np.maximum(expected[self.inside], 1e-6))
        scale = _OUTSIDE_SD * np.abs(expected[self.outside]) + _IMAGE_SD * self.mu[self.inside].mean()
        outer = (self.mu - expected)[self.outside] / scale
        weighted = inner / sd * math.sqrt(_INSIDE_COUNT / len(inner)), outer / math.sqrt(max(len(outer), 1))
        return np.concatenate(weighted)


def fit_slabs(series: SlabSeries, machine: Machine, progress: Progress = silent) -> FittedSlabs:
    """Raises WrongSlabs if the images do not show the slabs that the plan states."""
    quality, images = series.quality, []
    for done, pair in enumerate(series.pairs):
        progress("Reading the images of slabs", done, len(series.pairs))
        dose = portal_dose(pair.image.load(), machine, quality, pair.beam)
        images.append(SlabImage(pair.beam, dose, pair.image.acquisition.source.name))
    progress("Fitting the slabs", 0, 1)
    model, residuals = fit_transit_model(images, machine, quality, series.sid_mm)
    stored, headers = machine.qualities[str(quality)], [pair.image.acquisition for pair in series.pairs]
    fit = SlabFit(
        commissioned_at=datetime.now(UTC).replace(microsecond=0),
        software_version=__version__,
        input_sha256=tuple(
            sorted({series.plan.source.sha256, *(header.source.sha256 for header in headers)})
        ),
        quality_sha256=stored.sha256,
        distance_mm=series.sid_mm,
        simulated=any(header.simulated for header in headers),
        images=len(images),
        thickest_mm=max(each.thickness_mm or 0 for each in residuals),
        largest_residual_percent=max(abs(each.residual_percent) for each in residuals if not each.is_closed),
        model=model,
    )
    return FittedSlabs(quality, fit, generic_transit_model(stored.beam, bool(quality.fff)), residuals)


def fit_transit_model(
    images: Sequence[SlabImage], machine: Machine, quality: BeamQuality, sid_mm: float
) -> tuple[TransitModel, tuple[ImageResidual, ...]]:
    """The model, and how each image agrees with it."""
    generic = generic_transit_model(machine.qualities[str(quality)].beam, bool(quality.fff))
    setups = [TransitSetup.of(each.beam, machine, quality, sid_mm) for each in images]
    fluences = [
        SectorFluence.of(i.beam, s.seen, field_grid_of(i.beam)) for i, s in zip(images, setups, strict=True)
    ]
    offset_mm = _offset_mm(images, fluences)
    every = [_Observation.of(*each, offset_mm) for each in zip(images, setups, fluences, strict=True)]
    for each in every:
        if not each.inside.any():
            raise WrongSlabs(
                f"{each.image.file}: the field of {each.image.beam.name} is not on the panel: centre it"
            )
    bare = [each for each in every if each.thickness_mm is None]
    through = [each for each in every if each.thickness_mm is not None]
    if len({each.thickness_mm for each in through} - {0}) < 3 or all(each.thickness_mm for each in through):
        raise InputError(
            "the fit needs the couch alone and three stacks of slabs: use the plan as it was written"
        )
    start = _with_bare_panel(generic.model_copy(update={"offset_mm": offset_mm}), bare)
    start = start.model_copy(update={"couch_mm": _TYPICAL_COUCH_MM})
    misses = {each: _bare_miss(each, bare, start) for each in through}
    _check_roughly(start, misses)
    model, expected = _fitted(start, misses, shipped_network())
    nothing = np.zeros(SURROUND.shape, np.float32)
    expected |= {each: (each.without_slabs(model), nothing) for each in bare}
    residuals = tuple(_residual(each, *expected[each], model) for each in every)
    _check_closely(model, generic, residuals)
    factors = {
        "physical_factors": _fitted(start, misses, None)[0].physical_factors,
        "network_factors": model.physical_factors,
        "network_sha256": shipped_network().sha256,
    }
    return model.model_copy(update=factors), residuals


def _offset_mm(images: Sequence[SlabImage], fluences: Sequence[SectorFluence]) -> tuple[float, float]:
    """How far the open fields lie from where the bare panel's model puts them, by their outlines' centres."""

    def centre_mm(dose: Dose) -> Floats:
        level = np.quantile(dose.gy[dose.gy > 0.25 * dose.gy.max()], 0.1)
        outline = np.clip(2 * dose.gy / level - 0.5, 0, 1)
        moments = outline.sum(axis=0) @ dose.grid.x_mm, outline.sum(axis=1) @ dose.grid.y_mm
        return np.asarray(np.array(moments) / outline.sum())

    found_mm = [
        centre_mm(image.dose) - centre_mm(Dose(fluence.grid, fluence.fine))
        for image, fluence in zip(images, fluences, strict=True)
        if slabs_mm(image.beam) is None and not is_closed(image.beam)
    ]
    if not found_mm:
        raise InputError("the fit needs the open AIR beams: use the plan as it was written")
    x_mm, y_mm = np.median(found_mm, axis=0).round(2).tolist()
    if math.hypot(x_mm, y_mm) > _MOST_OFFSET_MM:
        raise WrongSlabs(
            f"the fields lie {math.hypot(x_mm, y_mm):.0f} mm from their place on the bare panel: check the "
            "panel's position, and commission the bare panel again if it has changed"
        )
    return x_mm, y_mm


def _least_squares(residuals: Callable[[Floats], Floats], start: Floats) -> Floats:
    """The values are in units of their priors' SD, and may go five of those from 0."""

    def jacobian(values: Floats) -> Floats:
        here = residuals(values)
        return np.array([(residuals(values + step) - here) / 0.01 for step in 0.01 * np.eye(len(values))]).T

    return np.asarray(
        optimize.least_squares(residuals, start, jacobian, (-5, 5), ftol=1e-4, xtol=1e-4, max_nfev=20).x
    )


def _with_bare_panel(model: TransitModel, bare: Sequence[_Observation]) -> TransitModel:
    squares = [each for each in bare if not is_closed(each.image.beam)]
    for each in squares:
        percent = 100 * (each.mu[each.inside].sum() / each.without_slabs(model)[each.inside].sum() - 1)
        if abs(percent) > _MOST_GAIN_PERCENT:
            raise WrongSlabs(
                f"{each.image.file} ({each.image.beam.name}) reads {percent:+.0f} % against the bare panel's "
                "model: take couch and slabs out of this beam or, if the panel was recalibrated, commission "
                "the bare panel again first"
            )

    def varied(values: Floats) -> TransitModel:
        gain = RadialCurve(radii_mm=_GAIN_RADII_MM, values=tuple(np.exp(_GAIN_SD * values[1:]).tolist()))
        return model.model_copy(
            update={"gain": gain, "head_scatter_scale": math.exp(_HEAD_SCATTER_SD * values[0])}
        )

    def residuals(values: Floats) -> Floats:
        trial = varied(values)
        bends = np.diff(np.r_[values[2], values[1:]], 2) * _GAIN_SD / _GAIN_BEND_SD
        return np.concatenate(
            [*(each.residuals(each.without_slabs(trial)) for each in squares), values, bends / 2]
        )

    return varied(_least_squares(residuals, np.zeros(1 + len(_GAIN_RADII_MM))))


def _bare_miss(own: _Observation, bare: Sequence[_Observation], model: TransitModel) -> Floats:
    """What the same field shows with nothing in the beam beyond its model, in this beam's MU."""
    per_mu = own.without_slabs(model) / own.fluence.mu
    twins = [
        each
        for each in bare
        if np.abs(each.without_slabs(model) / each.fluence.mu - per_mu).max() < 0.01 * per_mu.max()
    ]
    if not twins:
        raise InputError(
            f"no AIR beam has the field of {own.image.beam.name}: use the plan as it was written"
        )
    misses = [(each.mu - each.without_slabs(model)) * each.known / each.fluence.mu for each in twins]
    return np.asarray(np.mean(misses, axis=0) * own.fluence.mu)


def _varied(start: TransitModel, values: Floats) -> TransitModel:
    median, width, softening, bend, leakage, head, couch_mm, scale, growth = (_PRIOR_SD * values).tolist()
    spectrum = Spectrum(
        median_mev=min(max(start.spectrum.median_mev * math.exp(median), 0.3), 15),
        width=start.spectrum.width * math.exp(width),
    )
    changes = {
        "spectrum": spectrum,
        "softening": max(start.softening + softening, -0.19),
        "softening_bend": bend,
        "leakage_factor": start.leakage_factor * math.exp(leakage),
        "head_scatter_factor": start.head_scatter_factor * math.exp(head),
        "couch_mm": max(_TYPICAL_COUCH_MM + couch_mm, 0),
        "physical_factors": ScatterFactors(scale=math.exp(scale), growth=growth),
    }
    return start.model_copy(update=changes)


def _parts(each: _Observation, model: TransitModel, miss: Floats, scatter: Floats) -> tuple[Floats, Floats]:
    primary = each.primary(model) * (1 + miss / np.maximum(each.without_slabs(model), 1e-6))
    return primary, scatter * model.physical_factors.at((each.thickness_mm or 0) + (model.couch_mm or 0))


def _fitted(
    start: TransitModel, misses: Mapping[_Observation, Floats], network: ScatterNetwork | None
) -> tuple[TransitModel, dict[_Observation, tuple[Floats, Floats]]]:
    """The model, and each image's primary and scatter. The scatter's factors come as `physical_factors`."""
    values: Floats = np.zeros(len(_PRIOR_SD))
    scatters: dict[_Observation, Floats] = {}

    def parts(model: TransitModel) -> dict[_Observation, tuple[Floats, Floats]]:
        return {each: _parts(each, model, miss, scatters[each]) for each, miss in misses.items()}

    def residuals(values: Floats) -> Floats:
        fits = (each.residuals(np.add(*both)) for each, both in parts(_varied(start, values)).items())
        return np.concatenate([*fits, values])

    for _ in range(_ROUNDS):
        scatters |= {each: each.scatter(_varied(start, values), network) for each in misses}
        values = _least_squares(residuals, values)
    return _varied(start, values), parts(_varied(start, values))


def _residual(each: _Observation, primary: Floats, scatter: Floats, model: TransitModel) -> ImageResidual:
    measured, expected, bare, scattered = (
        float(mu[each.inside].sum())
        for mu in (each.mu, primary + scatter, each.without_slabs(model), scatter)
    )
    middle = slice(SURROUND.ny // 2 - 1, SURROUND.ny // 2 + 1)
    profiles = np.array([np.where(each.known, each.mu, np.nan), primary + scatter])[:, middle].mean(axis=1)
    return ImageResidual(
        PurePath(each.image.file).name,
        each.image.beam.name,
        each.thickness_mm,
        is_closed(each.image.beam),
        measured / bare,
        100 * (measured / expected - 1),
        100 * scattered / expected,
        profiles / each.fluence.mu,
    )


def _check_roughly(start: TransitModel, misses: Mapping[_Observation, Floats]) -> None:
    """Before the fit could bend to it: name each image that the generic model puts far from its slabs."""
    depths_mm, wrong = np.arange(600.0), []
    kept = start.spectrum.transmission(depths_mm)
    for each in misses:
        if is_closed(each.image.beam):
            continue
        primary, scatter = _parts(each, start, misses[each], each.scatter(start, None))
        stated_mm = each.thickness_mm or 0
        ratio = each.mu[each.inside].sum() / (primary + scatter)[each.inside].sum()
        seen_mm = (
            np.interp(-ratio * kept[round(stated_mm + _TYPICAL_COUCH_MM)], -kept, depths_mm)
            - _TYPICAL_COUCH_MM
        )
        if (
            abs(seen_mm - stated_mm)
            > _COUCH_MM[1] - _TYPICAL_COUCH_MM + stated_mm * _MOST_ATTENUATION_PERCENT / 100
        ):
            wrong.append(f"{each.image.beam.name} looks like {max(round(seen_mm, -1), 0):.0f} mm")
    if wrong:
        raise WrongSlabs(
            f"the images do not show the slabs that the plan states: {', '.join(wrong)}. Check the stacks "
            "and the order of the images, and image those beams again"
        )


def _check_closely(model: TransitModel, generic: TransitModel, residuals: Sequence[ImageResidual]) -> None:
    def excess(each: ImageResidual) -> float:
        return abs(each.residual_percent) / (
            _MOST_CLOSED_PERCENT if each.is_closed else MOST_RESIDUAL_PERCENT
        )

    couch_mm = model.couch_mm or 0
    if not _COUCH_MM[0] <= couch_mm <= _COUCH_MM[1]:
        raise WrongSlabs(
            f"the couch seems to hold {couch_mm:.1f} mm of water, and not {_COUCH_MM[0]:g} to "
            f"{_COUCH_MM[1]:g} mm: it must be out of the AIR beams, and alone in the S000 beam"
        )
    # What the closed leaves pass with nothing in the beam is the bare panel's matter.
    worst = max(
        (each for each in residuals if not (each.is_closed and each.thickness_mm is None)), key=excess
    )
    if excess(worst) > 1:
        # The fit shares one stack's error with its neighbours, so the worst image may not be the wrong one.
        raise WrongSlabs(
            "no model explains all the images with the slabs that the plan states, and the best misses by "
            f"{abs(worst.residual_percent):.1f} %: measure every stack, and image the wrong one again"
        )
    fitted, typical = (math.log(each.spectrum.transmission(np.array(200.0))) for each in (model, generic))
    if abs(percent := 100 * (fitted / typical - 1)) > _MOST_ATTENUATION_PERCENT:
        raise WrongSlabs(
            f"the slabs attenuate {percent:+.0f} % against water in such a beam: check that they are of "
            "solid water, and the beam's quality"
        )


def compare_slab_fits(quality: BeamQuality, stored: SlabFit, new: SlabFit) -> Replacement:
    """The transmission with the couch, in which a wrong stack or a wrong material would show."""
    changes = []
    for mm in (100.0, 200.0, 300.0):
        before, after = (
            float(fit.model.spectrum.transmission(np.array(mm + (fit.model.couch_mm or 0))))
            for fit in (stored, new)
        )
        has_moved = 100 * abs(after / before - 1) > MOST_MOVE_PERCENT
        changes.append(
            Change(f"Primary behind {mm:g} mm and the couch", f"{before:.4f}", f"{after:.4f}", has_moved)
        )
    return Replacement(quality, tuple(changes))
