"""What each choice in the design of `unet` is worth, on simulated linacs.

python benchmarks/unet_choices.py WORK_FOLDER

Each variant is trained on the commissioning images and ten beams, and scored on beams of other plans.
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch
from torch import nn

from epidverify.convert.unet import UnetConverter
from epidverify.core.openings import open_rectangle
from epidverify.core.progress import silent
from epidverify.learn.acceptance import transfers_on
from epidverify.learn.examples import TrainingRun
from epidverify.learn.scoring import score, screen
from epidverify.learn.unet.model import Model
from epidverify.learn.unet.network import Corrector, Trunk, new_corrector
from epidverify.learn.unet.samples import sample_of
from epidverify.learn.unet.training import epochs_for, optimise
from epidverify.studies.linacs import commissioned
from epidverify.studies.tables import markdown_table
from epidverify.studies.teaching import commissioning_images, patient_beams, taught

LINACS, SEED, TRAINING, SCORED = ("agility", "clinac"), 72, range(10), range(10, 24)
SQUARES_MM = (15, 60, 180)


class WholeDose(Corrector):
    """The network gives the dose itself, and not a correction."""

    def forward(self, dose):
        return nn.functional.pixel_shuffle(self.head(self.trunk(dose)), 2) - dose


def variants(examples, samples):
    """Each is a model and its samples."""

    def usual():
        return Model(new_corrector(0))

    modulated = [s for e, s in zip(examples, samples, strict=True) if open_rectangle(e.beam) is None]
    return {
        "`unet`": (usual(), samples),
        "no residual": (Model(WholeDose(Trunk())), samples),
        "no open fields": (usual(), modulated),
        "no errors in training": (usual(), [replace(s, faults=s.faults[:0]) for s in samples]),
    }


def converter_of(model, analytic):
    def correction(gy):
        with torch.no_grad():
            return model.corrector(torch.from_numpy(gy)[None])[0, 0].numpy()

    return UnetConverter(analytic, correction, model.gains.detach().numpy())


def rows_of(name, work):
    linac = commissioned(name, SEED, work / "machines", silent)
    quality = linac.linac.qualities[0]
    analytic = linac.analytic(quality)
    offered = [*commissioning_images(linac, quality), *patient_beams(linac, TRAINING)]
    examples, _ = screen([each.example for each in offered], analytic)
    samples = [sample_of(each, analytic, seed, torch.device("cpu")) for seed, each in enumerate(examples)]
    scored = list(patient_beams(linac, SCORED))
    squares = [taught(linac, quality, "", linac.linac.open_field(mm), mm).example for mm in SQUARES_MM]
    torch.manual_seed(0)
    converters = {"analytic, image alone": analytic}
    for label, (network, own) in variants(examples, samples).items():
        optimise(network, own, epochs_for(len(own)), TrainingRun())
        converters[label] = converter_of(network, analytic)

    passed = [
        each.percent
        for case, sign in zip(scored, (1, -1, 1), strict=False)
        for each in transfers_on(case.example, list(converters.values()), analytic, sign)
    ]
    for index, (label, converter) in enumerate(converters.items()):
        doses = [converter.dose_of(case.example.image, case.example.acquisition) for case in scored]
        gammas = (
            mean(score(dose, target).mean_gamma for dose, target in zip(doses, targets, strict=True))
            for targets in ([case.example.target for case in scored], [case.truth for case in scored])
        )
        ratios = [score(converter.dose_of(e.image, e.acquisition), e.target).dose_ratio for e in squares]
        own = passed[index :: len(converters)]
        worst = max((100 * (ratio - 1) for ratio in ratios), key=abs)
        yield name, label, *(f"{g:.3f}" for g in gammas), f"{worst:+.1f}", f"{min(own):.0f}–{max(own):.0f}"


if __name__ == "__main__":
    heads = (
        "Linac",
        "Converter",
        "Mean γ, predicted",
        "Mean γ, true",
        "Worst square, %",
        "Errors arrive at, %",
    )
    print(markdown_table(heads, [row for name in LINACS for row in rows_of(name, Path(sys.argv[1]))]))
