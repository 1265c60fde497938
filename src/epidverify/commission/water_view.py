"""From the beam that the images showed to the beam that water sees.

The difference is taken from the clinic's chamber measurements of the leaves where there are any, and
otherwise from the panel's known response. docs/commissioning-method.md has the reasons.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epidverify.commission.beam_data.retain import with_tank_doses
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam, LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel, ChamberLeaves
from epidverify.machine.spectrum import SpectralResponse
from epidverify.predict.dose import (
    Phantom,
    axis_dose_gy,
    predict_dose,
    reference_gy_per_mu,
    with_reference_dose,
)
from epidverify.predict.heads import MILLENNIUM, head_of, shaped_open_field

# The panel's response over water's, relative to the open beam's, for a flattened and an unflattened beam.
# The 0.8 at 6 MV is the usual measured value. The others follow Geant4's response of a copper plate and
# phosphor to bremsstrahlung spectra. They are for a Millennium, and thicker leaves harden the beam more.
_ENERGIES_MV = (4.0, 6.0, 10.0, 15.0, 18.0)
_THROUGH_LEAVES = {False: (0.72, 0.8, 0.91, 0.99, 1.02), True: (0.6, 0.64, 0.71, 0.78, 0.8)}
_SCATTER = {False: (1.2, 1.2, 1.13, 1.12, 1.12), True: (1.1,) * 5}
# A flattened beam is softer off axis, where the panel reads it 13 % higher at 150 mm.
_FALLOFF = 0.13 / 1.5**2
_TUNGSTEN_PER_MM = 0.1
# A chamber's result that is further than this from the images', as the log of a ratio of transmissions and as
# a gap in mm, is of another quality, in another unit, or was tuned. Typical leaves may be further off.
_MOST_FROM_IMAGES, _MOST_FROM_TYPICAL = (0.3, 0.3), (1.5, 1.5)
_TRIAL_STEP = 0.05

# The usual measurement: gaps that sweep 120 mm across the 100 mm field, past a Farmer chamber.
_FIELD_MM, _SWEEP_MM, _GAPS_MM = 100.0, 120.0, (2.0, 10.0, 20.0)
_CHAMBER = Grid(-1.0, -9.0, 2.0, 2.0, 2, 10)


def known_response(quality: BeamQuality, layers: Sequence[LeafLayer]) -> SpectralResponse:
    """The response of a typical panel to this beam."""
    head = head_of(layers)
    leaves, scatter = (
        float(np.interp(quality.energy_mv, _ENERGIES_MV, table[bool(quality.fff)]))
        for table in (_THROUGH_LEAVES, _SCATTER)
    )
    # Two round tips of radius R pass as much as an opening of 1 / (2 μ² R) at the leaves' distance.
    tips_mm = 1000 / head.leaves.source_distance_mm / (2 * _TUNGSTEN_PER_MM**2 * head.tip_radius_mm)
    thickness = math.log(head.leaves.transmission) / math.log(MILLENNIUM.leaves.transmission)
    return SpectralResponse(
        leaves=leaves**thickness,
        scatter=scatter,
        gap_mm=(1 - leaves) * tips_mm,
        falloff=0 if quality.fff else _FALLOFF,
    )


def beam_in_water(
    seen: BeamModel, prior: BeamModel, quality: BeamQuality, layers: Sequence[LeafLayer]
) -> tuple[BeamModel, SpectralResponse]:
    """The beam in water, with the prior's reference dose, and the response that leads back to `seen`."""
    response = known_response(quality, layers)
    response = response.model_copy(
        update={"falloff": min(response.falloff, seen.leaves.transmission_falloff)}
    )
    if layers and prior.beam_data and prior.beam_data.chamber:
        response = _from_chamber(seen, response, prior.beam_data.chamber, quality, layers, _MOST_FROM_IMAGES)
    beam = with_reference_dose(response.inverse().seen(seen), reference_gy_per_mu(prior))
    if prior.from_beam_data:
        beam = with_tank_doses(beam, prior, quality, layers)
    response = response.model_copy(update={"blur_mm2": seen.source_sigma_mm**2 - beam.source_sigma_mm**2})
    scale = reference_gy_per_mu(beam) / reference_gy_per_mu(response.seen(beam))
    return beam, response.model_copy(update={"scale": scale})


def output_factors(model: BeamModel, sides_mm: Sequence[float], layers: Sequence[LeafLayer]) -> Floats:
    """Of squares that are shaped as they are for beam data."""
    squares = (shaped_open_field(BeamQuality(0, None), mm, mm, layers) for mm in (_FIELD_MM, *sides_mm))
    reference_gy, *others_gy = (axis_dose_gy(square, model) for square in squares)
    return np.array([gy / reference_gy for gy in others_gy])


def with_chamber_leaves(beam: BeamModel, quality: BeamQuality, layers: Sequence[LeafLayer]) -> BeamModel:
    """A model with typical leaves, adjusted to the chamber's measurements in its beam data, if any."""
    if not (layers and beam.beam_data and beam.beam_data.chamber):
        return beam
    unchanged = SpectralResponse(leaves=1, scatter=1)
    change = _from_chamber(beam, unchanged, beam.beam_data.chamber, quality, layers, _MOST_FROM_TYPICAL)
    return with_reference_dose(change.inverse().seen(beam), reference_gy_per_mu(beam))


def _from_chamber(
    seen: BeamModel,
    known: SpectralResponse,
    measured: ChamberLeaves,
    quality: BeamQuality,
    layers: Sequence[LeafLayer],
    most: tuple[float, float],
) -> SpectralResponse:
    """The response with which the model gives what the chamber measured."""

    phantom = Phantom(measured.depth_mm, measured.ssd_mm)

    def response(changes: Floats) -> SpectralResponse:
        leaves, gap_mm = known.leaves * float(np.exp(changes[0])), known.gap_mm + float(changes[1])
        return known.model_copy(update={"leaves": leaves, "gap_mm": gap_mm})

    def readings(changes: Floats) -> Floats:
        percent, gap_mm = chamber_readings(response(changes).inverse().seen(seen), quality, layers, phantom)
        return np.array([np.log(percent), gap_mm])

    changes = np.zeros(2)
    expected = readings(changes)
    # What was not measured stays as expected.
    wanted = np.array([np.log(measured.transmission_percent or np.exp(expected[0])), expected[1]])
    if measured.dosimetric_gap_mm is not None:
        wanted[1] = measured.dosimetric_gap_mm
    if (np.abs(wanted - expected) > most).any():
        raise InputError(
            f"{quality}: the chamber's measurements are far from the leaf transmission of "
            f"{np.exp(expected[0]):.2f} % and the dosimetric leaf gap of {expected[1]:.2f} mm that this MLC "
            "shows: check their quality and units, and give measured values, not tuned ones"
        )
    slopes = np.column_stack([(readings(step) - expected) / _TRIAL_STEP for step in _TRIAL_STEP * np.eye(2)])
    changes += np.linalg.solve(slopes, wanted - expected)
    return response(changes + np.linalg.solve(slopes, wanted - readings(changes)))


def chamber_readings(
    model: BeamModel, quality: BeamQuality, layers: Sequence[LeafLayer], phantom: Phantom | None = None
) -> tuple[float, float]:
    """The leaf transmission in % and the dosimetric leaf gap in mm that a chamber would measure."""
    square = shaped_open_field(quality, _FIELD_MM, _FIELD_MM, layers)
    first, *others = square.layers or layers
    in_use = first.bank2_mm[0] > first.bank1_mm[0] if others else np.ones(first.pairs, bool)

    def reading(beam: Beam) -> float:
        return float(predict_dose(beam, model, _CHAMBER, phantom or Phantom()).gy.mean())

    def with_gap(gap_mm: float, *centres_mm: float) -> Beam:
        bank1_mm, bank2_mm = (
            np.where(in_use, np.array(centres_mm)[:, None] + side * gap_mm / 2, first.bank1_mm[0])
            for side in (-1, 1)
        )
        return replace(square, layers=(replace(first, bank1_mm=bank1_mm, bank2_mm=bank2_mm), *others))

    closed, gaps_mm = reading(with_gap(0, _SWEEP_MM, _SWEEP_MM)), np.array(_GAPS_MM)
    swept = np.array([reading(with_gap(mm, -_SWEEP_MM / 2, _SWEEP_MM / 2)) for mm in gaps_mm])
    slope, intercept = np.polyfit(gaps_mm, swept - closed * (1 - gaps_mm / _SWEEP_MM), 1)
    return 100 * closed / reading(square), float(intercept / slope)
