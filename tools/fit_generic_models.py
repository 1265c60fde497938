"""Fit the generic beam models to public data, and write src/epidverify/predict/generic_models.json.

    python tools/fit_generic_models.py DATA_FOLDER

It sees only the fitted side of the split in tests/public_beam_data.py. Run it again after a change to the
dose engine or to predict/heads.py.
"""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.interpolate import make_smoothing_spline

from epidverify.commission.beam_data import fit_beam_data
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel, HeadScatterModel
from epidverify.machine.curves import RadialCurve
from epidverify.machine.water import WaterModel
from epidverify.predict import generic
from epidverify.predict.heads import head_of

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import public_beam_data as public

RADII_MM = np.arange(0.0, 281, 5)
# Where one linac's jaws stand says nothing of another's.
HELD = ("jaws_x.offset_mm", "jaws_y.offset_mm")
# The Agility's scans reach only 50 mm off axis.
HELD_ON_AGILITY = (*HELD, "off_axis")


def typical_model(quality, layers, off_axis):
    head = head_of(layers)
    narrow, broad = (0.01, 0.015) if quality.fff else (0.035, 0.05)
    return BeamModel(
        rests_on="typical values",
        source_sigma_mm=0.6,
        off_axis=RadialCurve(radii_mm=tuple(RADII_MM), values=tuple(off_axis)),
        jaws_x=head.jaws_x,
        jaws_y=head.jaws_y,
        leaves=head.leaves,
        head_scatter=HeadScatterModel(
            source_distance_mm=150 if head.maker == "Elekta" else 110,
            narrow_weight=narrow,
            narrow_sigma_mm=8,
            broad_weight=broad,
            broad_sigma_mm=22,
            falloff=0.1,
            monitor_backscatter=0.02 if head.name == "Millennium" else 0.005,
        ),
        water=WaterModel(
            tpr_20_10=generic.typical_tpr(quality, head), core_scale=1, off_axis_attenuation_per_m=0.2
        ),
    )


def agility_off_axis(data):
    radius_mm, fluence = public.agility_radial_fluence(data)
    smooth = make_smoothing_spline(radius_mm, fluence, lam=3000, w=np.where(radius_mm > 215, 1e3, 1))
    return smooth(RADII_MM) / smooth(0)


def recipes(data):
    """In order: a beam with no off-axis curve to start from is derived from those fitted before it."""
    corner = np.interp(RADII_MM, [235, 260], [1, 0.03])
    horns = (1 + 0.035 * np.tanh(RADII_MM / 80)) * corner
    peak = (1 + (RADII_MM / 85) ** 2) ** -0.36 * corner
    outputs = (public.agility_outputs(data), public.agility_outputs_at_50_mm(data))
    agility = public.joined(
        public.agility_scans(data), *(public.only(one, public.AGILITY_OUTPUTS_FITTED_MM) for one in outputs)
    )

    def monaco(quality):
        return replace(
            public.only(public.monaco_outputs(data, quality), public.MONACO_FITTED_MM), gy_per_mu=None
        )

    three = "three outputs calculated by Monaco"
    return [
        (
            public.AGILITY,
            "6x",
            agility,
            agility_off_axis(data),
            "outputs, radial fluence and scans of two linacs",
        ),
        (
            public.MILLENNIUM,
            "6x",
            public.varian_scans(data)[0],
            horns,
            "x profiles and depth doses, no outputs",
        ),
        (public.HALCYON, "6fff", public.halcyon_scans(data)[0], peak, "x profiles only"),
        (public.MILLENNIUM, "10fff", public.scans(data, "10fff", "varian-10fff"), None, "four profiles only"),
        (public.AGILITY, "10x", public.joined(monaco("10x")), None, f"{three}, no scans"),
        (
            public.AGILITY,
            "6fff",
            public.joined(monaco("6fff"), public.scans(data, "6fff", "agility-6fff")),
            None,
            f"{three}, and scans of a 50 mm field only",
        ),
        (public.AGILITY, "10fff", public.joined(monaco("10fff")), None, f"{three}, no scans"),
    ]


def main(data):
    fitted = {}
    for layers, name, measured, off_axis, described in recipes(data):
        quality, head = BeamQuality.parse(name), head_of(layers)
        derived = off_axis is None
        prior = (
            generic.derived_model(quality, head, fitted)
            if derived
            else typical_model(quality, layers, off_axis)
        )
        fit = fit_beam_data(
            measured, quality, prior, layers, held=HELD_ON_AGILITY if head.name == "Agility" else HELD
        )
        rests_on = (
            f"a generic {head.name} {name} model, fitted to public data ({described}), with typical leaves"
        )
        fitted.setdefault(head.name, {})[name] = fit.model.model_copy(
            update={"rests_on": rests_on, "from_beam_data": False, "gy_per_fluence_mu": 0.01}
        )
        print(
            f"{head.name} {name}: {len(fit.comparisons.misfits)} of {len(fit.comparisons)} out of tolerance"
        )
    settings = {
        head: {name: model.model_dump(exclude_defaults=True) for name, model in models.items()}
        for head, models in fitted.items()
    }
    text = re.sub(
        r"\[[^\]]*\]", lambda found: json.dumps(json.loads(found[0])), json.dumps(settings, indent=1)
    )
    Path(generic.__file__).with_name(generic.FITTED_FILE).write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
