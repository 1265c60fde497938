"""Pretrain `unet` on the true doses of virtual linacs, and write the weights that the package ships.

    python tools/pretrain_unet.py WORK_FOLDER

All linacs share the trunk. Each quality of each has a last layer and a TDM of its own, which are thrown away,
so the trunk learns what corrections are made of. Only the linacs of the seed below are used.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from epidverify.core.progress import silent
from epidverify.learn import unet
from epidverify.learn.examples import TrainingRun
from epidverify.learn.unet.model import Model
from epidverify.learn.unet.network import PRETRAINED_FILE, Corrector, Trunk
from epidverify.learn.unet.samples import sample_of
from epidverify.learn.unet.training import optimise
from epidverify.studies.linacs import PANELS, commissioned
from epidverify.studies.teaching import commissioning_images, patient_beams

SEED, BEAMS, EPOCHS, RATE = 4, 24, 24, 3e-3


def tasks_of(name: str, trunk: Trunk, work: Path):
    linac = commissioned(name, SEED, work / "machines", silent)
    patients = list(patient_beams(linac, range(BEAMS)))
    for quality in linac.linac.qualities:
        model, analytic = Model(Corrector(trunk)), linac.analytic(quality)
        own = [each for each in patients if each.example.beam.quality == quality]
        for seed, each in enumerate([*own, *list(commissioning_images(linac, quality))[2::3]]):
            yield (
                model,
                sample_of(replace(each.example, target=each.truth), analytic, seed, torch.device("cpu")),
            )


def main(work: Path) -> None:
    torch.manual_seed(SEED)
    trunk = Trunk()
    tasks = [task for name in PANELS for task in tasks_of(name, trunk, work)]
    run = TrainingRun(
        SEED, checkpoints=work, progress=lambda task, done, total: print(task, done, total, flush=True)
    )
    history = optimise(tasks, EPOCHS, run, RATE)
    print(f"{len(tasks)} samples; loss", *(f"{epoch.training_loss:.4f}" for epoch in history))
    weights = {name: weight.contiguous() for name, weight in trunk.state_dict().items()}
    save_file(weights, Path(unet.__file__).with_name(PRETRAINED_FILE))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
