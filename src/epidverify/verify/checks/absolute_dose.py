"""What the Gy of a result rest on. The predicted and the measured dose share it, so gamma cannot show it."""

import numpy as np
from scipy import ndimage

from epidverify.core.checks import Check, CheckKind
from epidverify.core.planes import Dose
from epidverify.machine.beam import BeamModel
from epidverify.verify.measure import DeliveryDoses

ABSOLUTE_DOSE, CORRECTION = CheckKind("absolute_dose"), CheckKind("correction")
# From this size on, the output factors of linacs of one type agree within about 1 %.
_TYPICAL_FROM_MM = 30.0
# A field of the commissioned size may read this much narrower, by its edges' calibration and by the grid.
_SIZE_TOLERANCE_MM = 1.5


def absolute_dose_check(model: BeamModel, predicted: Dose) -> Check:
    if model.dose_is_nominal:
        return ABSOLUTE_DOSE.not_checked(
            "nominal", "no reference dose was commissioned, so the Gy are nominal"
        )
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
    """The diameter of the largest circle within half of the maximum."""
    lit = dose.gy > dose.gy.max() / 2
    lit = np.pad(lit[ndimage.find_objects(lit.astype(np.int8))[0]], 1)
    return 2 * float(np.max(ndimage.distance_transform_edt(lit, (dose.grid.dy_mm, dose.grid.dx_mm))))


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
