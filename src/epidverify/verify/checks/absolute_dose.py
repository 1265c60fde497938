"""What the Gy of a result rest on. The predicted and the measured dose share it, so gamma cannot show it."""

import numpy as np
from scipy import ndimage

from epidverify.core.checks import Check, CheckKind
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.machine.machine import QualityModel
from epidverify.verify.measure import DeliveryDoses

ABSOLUTE_DOSE, CORRECTION = CheckKind("absolute_dose"), CheckKind("correction")
# From this size on, the output factors of linacs of one type agree within about 1 %.
_TYPICAL_FROM_MM = 30.0
# A field of the commissioned size may read this much narrower, by its edges' calibration and by the grid.
_SIZE_TOLERANCE_MM = 1.5
# Parts of a beam are fields of their own where the dose between them falls below this share of the maximum.
_APART_SHARE = 0.2


def absolute_dose_check(commissioned: QualityModel, beam: Beam, predicted: Dose) -> Check:
    model, calibration = commissioned.beam, commissioned.calibration
    if model.dose_is_nominal:
        return ABSOLUTE_DOSE.not_checked(
            "nominal", "no reference dose was commissioned, so the Gy are nominal"
        )
    if beam.is_modulated and calibration and not calibration.panel.spectrum:
        text = (
            "the Gy are not confirmed: an earlier release commissioned this machine, and its doses of a "
            "modulated beam both read low"
        )
        step = "commission again, from the beam data and the images"
        return ABSOLUTE_DOSE.not_checked("earlier_model", text, step)
    measured_mm = model.beam_data and model.beam_data.smallest_field_mm
    smallest_mm, width_mm = min(measured_mm or _TYPICAL_FROM_MM, _TYPICAL_FROM_MM), field_width_mm(predicted)
    values = {"width_mm": width_mm, "smallest_field_mm": smallest_mm}
    if width_mm >= smallest_mm - _SIZE_TOLERANCE_MM:
        return ABSOLUTE_DOSE.passed("confirmed", "the Gy rest on a reference dose", **values)
    text = (
        f"the Gy are not confirmed: the field is {width_mm:.0f} mm wide, and the machine has no "
        f"output factor below {smallest_mm:g} mm"
    )
    return ABSOLUTE_DOSE.not_checked("small_field", text, "commission small fields' output factors", **values)


def field_width_mm(dose: Dose) -> float:
    """The diameter of the largest circle within half of the field's maximum.

    Of separate fields, as for several targets, the narrowest counts that gets half of the beam's maximum.
    """
    peak_gy, widths_mm = dose.gy.max(), []
    fields, _ = ndimage.label(dose.gy > _APART_SHARE * peak_gy)
    for number, box in enumerate(ndimage.find_objects(fields), 1):
        gy = np.where(fields[box] == number, dose.gy[box], 0)
        if gy.max() > peak_gy / 2:
            lit = np.pad(gy > gy.max() / 2, 1)
            inside_mm = ndimage.distance_transform_edt(lit, (dose.grid.dy_mm, dose.grid.dx_mm))
            widths_mm.append(2 * float(np.max(inside_mm)))
    return min(widths_mm)


def correction_checks(doses: DeliveryDoses) -> list[Check]:
    """Shows how much of the measured dose came from the plan, where any did."""
    if doses.measured is not doses.analytic or not doses.correction_gy.any():
        return []
    in_field = doses.analytic.gy > doses.analytic.gy.max() / 2
    percent = 100 * float(doses.correction_gy[in_field].sum() / doses.analytic.gy[in_field].sum())
    text = (
        f"{percent:+.1f} % of the dose was added from the plan, for what the panel sees less than water does"
    )
    return [CORRECTION.passed("added", text, added_percent=percent)]
