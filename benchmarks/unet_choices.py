"""What each choice in the design of `unet` is worth, on simulated sisters that pretraining never saw.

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
from epidverify.learn.unet.network import Corrector, Trunk, pretrained_trunk
from epidverify.learn.unet.samples import sample_of
from epidverify.learn.unet.training import epochs_for, optimise
from epidverify.studies.linacs import commissioned
from epidverify.studies.tables import markdown_table
from epidverify.studies.teaching import commissioning_images, patient_beams, taught

LINACS, SEED, TRAINING, SCORED = ("agility", "clinac"), 2, range(10), range(10, 24)
SQUARES_MM, FRESH_RATE = (15, 60, 180), 3e-3


class WholeDose(Corrector):
    """The network gives the dose itself, and not a correction."""

    def forward(self, dose):
        return nn.functional.pixel_shuffle(self.head(self.trunk(dose)), 2) - dose


def with_biases(corrector):
    for layer in corrector.modules():
        if isinstance(layer, nn.Conv2d):
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    return corrector


def variants(examples, samples):
    """Each is a model, its samples, and options for the optimiser."""

    def usual():
        return Model(Corrector(pretrained_trunk()))

    fixed_gains = usual()
    fixed_gains.modulation.requires_grad_(False)
    modulated = [s for e, s in zip(examples, samples, strict=True) if open_rectangle(e.beam) is None]
    return {
        "`unet`": (usual(), samples, {}),
        "not pretrained": (Model(Corrector(Trunk())), samples, {"trunk_rate": FRESH_RATE}),
        "not pretrained, no residual": (Model(WholeDose(Trunk())), samples, {"trunk_rate": FRESH_RATE}),
        "with biases": (Model(with_biases(Corrector(pretrained_trunk()))), samples, {}),
        "no open fields": (usual(), modulated, {}),
        "no TDM": (fixed_gains, samples, {}),
        "no errors in training": (usual(), [replace(s, faults=s.faults[:0]) for s in samples], {}),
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
    converters = {"analytic": analytic}
    for label, (network, own, options) in variants(examples, samples).items():
        optimise([(network, sample) for sample in own], epochs_for(len(own)), TrainingRun(), **options)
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
