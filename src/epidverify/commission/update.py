"""Adding what was commissioned to a machine, without mixing two linacs or two panels in one folder."""

from collections.abc import Sequence
from datetime import UTC, datetime

from epidverify import __version__
from epidverify.commission.images.pairing import Pair
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel
from epidverify.machine.machine import FORMAT_VERSION, Calibration, Machine, Mlc, QualityModel
from epidverify.machine.offset import PanelOffset
from epidverify.machine.transit import SlabFit
from epidverify.predict.dose import Phantom, reference_gy_per_mu, with_reference_dose
from epidverify.predict.generic import PLAUSIBLE_OVER_NOMINAL, generic_model


class OtherLinac(InputError):
    """An image gives a linac name that the machine does not have."""


def new_machine(name: str) -> Machine:
    return Machine(format_version=FORMAT_VERSION, name=name, qualities={})


def with_hardware(machine: Machine, beams: Sequence[Beam], pairs: Sequence[Pair]) -> Machine:
    """The machine with the MLC of these beams and the panel of these images, which must be its only ones."""
    panel, mlc = machine.panel, machine.mlc
    for facts in (pair.image.acquisition for pair in pairs):
        panel = panel or facts.panel
        if facts.panel != panel:
            raise InputError(
                f"{facts.source.name}: its panel ({facts.panel}) is not this machine's ({panel}): "
                "commission each panel in a folder of its own"
            )
        if facts.simulated != pairs[0].image.acquisition.simulated:
            raise InputError(f"{facts.source.name}: real and simulated images cannot be fitted together")
    for beam in beams:
        own = Mlc.of(beam)
        mlc = mlc or own
        if own and mlc and not own.is_like(mlc):
            raise InputError(
                f"beam '{beam.name}': its MLC ({own}) is not this machine's ({mlc}): "
                "commission each linac in a folder of its own"
            )
    return machine.model_copy(update={"panel": panel, "mlc": mlc})


def with_names(machine: Machine, pairs: Sequence[Pair], same_linac: bool) -> Machine:
    """The machine that knows the linac of these images. A new name needs the user's word, `same_linac`."""
    for facts in (pair.image.acquisition for pair in pairs):
        if facts.machine_name and not machine.is_called(facts.machine_name):
            if not same_linac:
                raise OtherLinac(
                    f"{facts.source.name}: it is from '{facts.machine_name}', not '{machine.name}': "
                    "commission each linac in a folder of its own"
                )
            machine = machine.model_copy(update={"other_names": (*machine.other_names, facts.machine_name)})
    return machine


def layers_of(machine: Machine) -> tuple[LeafLayer, ...]:
    return machine.mlc.closed_layers() if machine.mlc else ()


def prior_beam(machine: Machine, quality: BeamQuality) -> BeamModel:
    """A model from beam data is the next prior. Of any other, only what was measured is kept."""
    layers, stored = layers_of(machine), machine.qualities.get(str(quality))
    if stored and stored.beam.from_beam_data:
        return stored.beam
    generic = generic_model(quality, layers).model_copy(
        update={"beam_data": stored and stored.beam.beam_data}
    )
    if stored and not stored.beam.dose_is_nominal:
        return with_measured_dose(generic, reference_gy_per_mu(stored.beam), Phantom())
    return generic


def prior_offset(machine: Machine) -> PanelOffset:
    """The panel sags alike in every beam quality."""
    known = [model.calibration.offset for model in machine.qualities.values() if model.calibration]
    return known[0] if known else PanelOffset()


def with_measured_dose(model: BeamModel, gy_per_mu: float, phantom: Phantom) -> BeamModel:
    expected = reference_gy_per_mu(model, phantom)
    if not PLAUSIBLE_OVER_NOMINAL[0] < gy_per_mu / expected < PLAUSIBLE_OVER_NOMINAL[1]:
        raise InputError(
            f"a reference dose of {100 * gy_per_mu:g} Gy for 100 MU is far from the {100 * expected:.2f} Gy "
            "expected there: check its unit, depth and SSD"
        )
    return with_reference_dose(model, gy_per_mu, phantom).model_copy(update={"dose_is_nominal": False})


def with_quality(
    machine: Machine,
    quality: BeamQuality,
    beam: BeamModel,
    calibration: Calibration | None,
    input_sha256: Sequence[str],
) -> Machine:
    """Slab fits stay on record, but no longer hold beside the new model."""
    stored = machine.qualities.get(str(quality))
    model = QualityModel(
        commissioned_at=datetime.now(UTC).replace(microsecond=0),
        software_version=__version__,
        input_sha256=tuple(sorted(set(input_sha256))),
        beam=beam,
        calibration=calibration,
        slab_fits=stored.slab_fits if stored else None,
    )
    updated = machine.model_copy(update={"qualities": {**machine.qualities, str(quality): model}})
    return Machine.model_validate(updated.model_dump())


def with_slab_fit(machine: Machine, quality: BeamQuality, fit: SlabFit) -> Machine:
    """It takes the place of a fit at the same distance. Nothing else of the machine changes."""
    stored = machine.qualities[str(quality)]
    kept = [each for each in stored.slab_fits or () if each is not stored.slab_fit(fit.distance_mm)]
    fits = tuple(sorted([*kept, fit], key=lambda each: each.distance_mm))
    model = stored.model_copy(update={"slab_fits": fits})
    return machine.model_copy(update={"qualities": {**machine.qualities, str(quality): model}})
