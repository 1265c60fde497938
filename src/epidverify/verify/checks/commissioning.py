"""Whether the commissioning that a result rests on can bear it."""

from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import ModelLimits
from epidverify.core.plan import Beam
from epidverify.machine.machine import CommissioningRecord, QualityModel
from epidverify.predict.leaf_map import pairs_in_beam

COMMISSIONING = CheckKind("commissioning")
LEAVES_NOT_COMMISSIONED = "leaves_not_commissioned"
# With fewer images, none can be left out to try the fit.
_FEWEST_IMAGES = 3
_AGAIN = "read the commissioning report, and commission again"


def commissioning_check(model: QualityModel, beam: Beam, limits: ModelLimits) -> Check:
    record = model.calibration.record if model.calibration else None
    if lacks_leaves(model, beam):
        text = "the leaves were never commissioned, so the prediction rests on typical ones"
        step = "deliver the commissioning plan, and commission again"
        answer = COMMISSIONING.review if beam.is_modulated else COMMISSIONING.not_checked
        return answer(LEAVES_NOT_COMMISSIONED, text, step)
    if record is None:
        return COMMISSIONING.not_checked("no_record", "the machine does not say how well its images fitted")
    values = record.model_dump(include=set(CommissioningRecord.model_fields))
    poor, given = record.misfit_images + record.left_out_images, record.images + record.left_out_images
    failed = record.failed_panel_checks
    faults = [f"the panel failed its check of {' and '.join(failed)}"] * bool(failed)
    faults += [f"{poor} of its {given} images fitted poorly"] * bool(poor)
    faults += [f"it rests on {record.images} image{'s' * (record.images > 1)}"] * (
        record.images < _FEWEST_IMAGES
    )
    # The model corrects the panel's position, and a poor uniformity shows in this beam's own gamma.
    is_nonlinear = "linearity" in failed and beam.meterset_mu < limits.nonlinear_mu
    if 100 * poor > limits.poor_images_percent * given or "repeatability" in failed or is_nonlinear:
        return COMMISSIONING.review(
            "failed", f"the commissioning failed ({'; '.join(faults)})", _AGAIN, **values
        )
    if faults:
        return COMMISSIONING.not_checked("weak", f"the commissioning is weak ({'; '.join(faults)})", **values)
    return COMMISSIONING.passed("sound", f"the commissioning rests on {record.images} images", **values)


def lacks_leaves(model: QualityModel, beam: Beam) -> bool:
    """Whether leaves shape this beam, though no commissioning image showed them in motion."""
    if not beam.layers or not pairs_in_beam(beam).any():
        return False
    if model.calibration and model.calibration.record:
        return not model.calibration.record.modulated_images
    # A machine of format 1 has no record, but it has values by leaf only if images showed its leaves.
    return bool(model.input_sha256) and not any(model.beam.leaves.extra_gap_by_pair_mm)
