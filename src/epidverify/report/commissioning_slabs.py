"""The report of one fit to images of slabs."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from epidverify.commission.images.pairing import Unused
from epidverify.commission.replacement import Replacement
from epidverify.commission.slabs.fit import MOST_RESIDUAL_PERCENT, FittedSlabs
from epidverify.commission.slabs.plan import stack_text
from epidverify.core.quality import BeamQuality
from epidverify.machine.machine import Machine
from epidverify.machine.transit import SlabFit, TransitModel
from epidverify.patient.prediction import SURROUND
from epidverify.report.page import png_of, render


def slab_report_name(quality: BeamQuality, fit: SlabFit) -> str:
    return f"slabs-{fit.distance_mm:.0f}-{quality}.html"


def slab_page(
    machine: Machine, slabs: FittedSlabs, unused: Sequence[Unused], replacement: Replacement | None
) -> str:
    generic, fitted = _values(slabs.generic), _values(slabs.fit.model)
    return render(
        "commissioning_slabs.html",
        machine=machine,
        slabs=slabs,
        limit_percent=MOST_RESIDUAL_PERCENT,
        unused=unused,
        replacement=replacement,
        values=[(label, generic[label], value) for label, value in fitted.items()],
        profiles=png_of(_profiles(slabs), dpi=110),
    )


def _values(model: TransitModel) -> dict[str, str]:
    kept = {
        f"Primary behind {mm} mm": f"{model.spectrum.transmission(np.array(mm)):.4f}"
        for mm in (100, 200, 300)
    }
    return kept | {
        "Attenuation behind 200 mm": f"{100 * model.spectrum.attenuation_per_mm(200):.3f} % a mm",
        "More attenuation 100 mm off axis": f"{100 * (model.off_axis_factor(np.array(100.0)) - 1):.1f} %",
        "Attenuation of the beam through the leaves": f"× {model.leakage_factor:.2f}",
        "Attenuation of the head's scatter": f"× {model.head_scatter_factor:.2f}",
        "Scatter of the physical model": f"× {model.physical_factors.scale:.2f}",
        "Scatter of the network": f"× {model.network_factors.scale:.2f}",
        "Couch, as water": "none" if model.couch_mm is None else f"{model.couch_mm:.1f} mm",
        "Bare panel on the axis": f"× {model.gain.values[0]:.3f}",
        "Fields' further offset": "{:+.1f}, {:+.1f} mm".format(*model.offset_mm),
    }


def _profiles(slabs: FittedSlabs) -> Figure:
    by_field = defaultdict(list)
    for image in slabs.images:
        if not image.is_closed:
            by_field[image.beam_name.split()[-1]].append(image)
    stacks = list(dict.fromkeys(image.thickness_mm for image in slabs.images))
    figure, legend = Figure(figsize=(11, 4.4), layout="constrained"), {}
    for axes, (field, images) in zip(
        figure.subplots(1, len(by_field), sharey=True, squeeze=False)[0], by_field.items(), strict=True
    ):
        for image in images:
            measured, fitted = image.profiles
            known, colour = np.isfinite(measured), f"C{stacks.index(image.thickness_mm)}"
            (legend[stack_text(image.thickness_mm)],) = axes.plot(
                SURROUND.x_mm[known], fitted[known], color=colour, linewidth=1
            )
            axes.plot(SURROUND.x_mm, measured, ".", color=colour, markersize=4)
        axes.set(xlabel="x at the isocentre, mm", yscale="log", ylim=(2e-3, 1.3))
        axes.set_title(field, parse_math=False)
    figure.axes[0].set_ylabel("Fluence at the panel, for each MU")
    labels = [stack_text(mm) for mm in stacks if stack_text(mm) in legend]
    figure.legend(
        [legend[label] for label in labels], labels, loc="outside lower center", ncols=6, frameon=False
    )
    return figure
