"""Beam data's place in commissioning: it comes first, and the fit to images starts from its model."""

from collections.abc import Collection
from dataclasses import replace

from epidverify.commission import update
from epidverify.commission.beam_data.fit import BeamDataFit, fit_beam_data
from epidverify.commission.water_view import with_chamber_leaves
from epidverify.core.errors import InputError
from epidverify.core.progress import Progress
from epidverify.core.quality import BeamQuality
from epidverify.formats.beam_data import BeamData, DepthDose, LeafReadings, Outputs, Profile
from epidverify.machine.beam import BeamDataRecord, ChamberLeaves
from epidverify.machine.machine import Machine
from epidverify.predict.dose import Phantom, reference_gy_per_mu, with_reference_dose
from epidverify.predict.generic import generic_model, with_typical_leaves
from epidverify.predict.heads import head_of


def check_can_add(machine: Machine, data: BeamData, imaged: Collection[BeamQuality], has_dose: bool) -> None:
    """`imaged` are the qualities whose images are fitted too. `has_dose` is true if an option gives Gy."""
    for quality in data.qualities:
        stored = machine.qualities.get(str(quality))
        # The panel's calibration makes up for whatever the beam model had wrong, so they change together.
        if stored and stored.calibration and quality not in imaged:
            raise InputError(
                f"{data.of(quality).sources[0].name}: the panel's calibration for {quality} would not suit a "
                "new beam model: give the commissioning images again, together with the beam data"
            )
    for series in data.every(Outputs):
        if has_dose and series.gy_per_mu:
            raise InputError(f"{series.source.name}: it has a reference dose, so leave out --reference-dose")


def fit_for_machine(
    machine: Machine,
    data: BeamData,
    quality: BeamQuality,
    reference: tuple[float, Phantom] | None,
    progress: Progress,
) -> BeamDataFit:
    """`reference` is a dose in Gy/MU that the user gave apart from the data.

    New beam data replaces the old, but an earlier reference dose stays until another is given.
    """
    layers, stored = update.layers_of(machine), machine.qualities.get(str(quality))
    prior = generic_model(quality, layers)
    has_own_dose = any(series.gy_per_mu for series in data.of(quality).every(Outputs))
    if reference is None and stored and not stored.beam.dose_is_nominal and not has_own_dose:
        reference = reference_gy_per_mu(stored.beam), Phantom()
    if reference:
        prior = update.with_measured_dose(prior, *reference)
    fit = fit_beam_data(data, quality, prior, layers, progress)
    own = data.of(quality)
    fitted_sides_mm = (field.side_mm for series in fit.fitted_on.every(Outputs) for field in series.fields)
    record = BeamDataRecord(
        profiles=len(own.every(Profile)),
        depth_doses=len(own.every(DepthDose)),
        outputs=sum(len(series.fields) for series in own.every(Outputs)),
        smallest_field_mm=min(fitted_sides_mm, default=None),
        chamber=_chamber_leaves(own),
    )
    model = with_reference_dose(fit.model, *reference) if reference else fit.model
    model = model.model_copy(update={"beam_data": record})
    return replace(fit, model=with_chamber_leaves(model, quality, layers))


def _chamber_leaves(data: BeamData) -> ChamberLeaves | None:
    found = data.every(LeafReadings)
    if len(found) > 1:
        raise InputError(
            f"{found[0].source.name} and {found[1].source.name} both give the leaves of {found[0].quality}: "
            "keep one of them"
        )
    return ChamberLeaves.model_validate(found[0], from_attributes=True) if found else None


def fitted_for_other_head(machine: Machine, before: Machine | None) -> list[str]:
    """The qualities whose tank fields were taken for the jaws', until a plan showed that leaves set them.

    Such a model has another maker's head, and with the true leaves a 5 mm field is a tenth off.
    """
    if before is None or before.mlc or not head_of(update.layers_of(machine)).leaves_set:
        return []
    return [key for key, stored in before.qualities.items() if stored.beam.from_beam_data]


def check_suits_mlc(machine: Machine, before: Machine | None, refitted: Collection[BeamQuality]) -> None:
    """`refitted` are the qualities whose beam data is fitted with this machine's MLC."""
    if keys := [key for key in fitted_for_other_head(machine, before) if key not in map(str, refitted)]:
        raise InputError(
            f"the beam data of {' and '.join(keys)} was fitted without a plan, as if jaws had shaped its "
            "fields, but this linac's leaves shape them: give the beam data again, together with these files"
        )


def with_leaves_of_new_mlc(machine: Machine, before: Machine | None) -> Machine:
    """Qualities that were commissioned before any plan showed the MLC get its typical leaves."""
    if before is None or before.mlc or not machine.mlc:
        return machine
    layers, qualities = update.layers_of(machine), {}
    for key, stored in machine.qualities.items():
        quality = BeamQuality.parse(key)
        beam = with_chamber_leaves(with_typical_leaves(stored.beam, quality, layers), quality, layers)
        qualities[key] = stored.model_copy(update={"beam": beam})
    return machine.model_copy(update={"qualities": qualities})
