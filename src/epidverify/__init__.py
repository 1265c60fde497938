"""Pre-treatment verification of radiotherapy plans with the linac's imaging panel.

The names here are the Python library, which docs/library.md describes. Each is loaded on first use, so that
the import is instant. `__init__.pyi` gives their types.
"""

import importlib

__version__ = "0.1.0"

_NAMES = {
    "library.reading": ("load_machine", "read_dose", "read_image", "read_plan"),
    "library.doses": ("convert_image", "measure_fluence", "predict_dose"),
    "library.gamma": ("GammaIndex", "gamma_index"),
    "library.verification": ("Verification", "verify_plan"),
    "library.logs": ("LogVerification", "verify_logs"),
    "library.transit": ("CourseVerification", "verify_course"),
    "library.patient": ("Recalculation", "dvh", "recalculate_plan"),
    "library.plotting": ("plot",),
    "api.transit": ("TransitOptions",),
    "api.verify": ("VerifyOptions",),
    "core.criteria": ("GammaCriteria", "Verdict"),
    "core.errors": ("ComparisonError", "EpidVerifyError", "InputError", "MachineError"),
    "core.grid": ("Grid",),
    "core.planes": ("Dose",),
    "core.quality": ("BeamQuality",),
    "core.structures": ("BodyOptions", "DensityTable"),
    "core.volumes": ("DoseVolume",),
    "formats.doses.geometry": ("Cut",),
    "formats.options": ("ReadOptions",),
    "verify.reference": ("ReferenceOptions",),
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
