"""`train` with the commissioning images and ten beams, against `unet-paper` with 186.

python benchmarks/unet_ten_beams.py STUDY DATA/plans [--epochs N]

STUDY is the folder of a finished `study unet`, and N its --epochs. Both models convert the study's control
beams, and public arc and sliding-window plans that its virtual linac delivers.
"""

import argparse
import shutil
import tempfile
from itertools import chain, islice
from pathlib import Path
from statistics import mean

from measuring import EPIDVERIFY, cost_of

from epidverify.api.simulate import simulate
from epidverify.convert.learned import LearnedConverter
from epidverify.core.progress import silent
from epidverify.formats.plans.read import read_plan
from epidverify.learn.paper.folds import MOST_EPOCHS
from epidverify.learn.scoring import score
from epidverify.machine.folder import MACHINE_FILE
from epidverify.machine.models import load_models
from epidverify.simulate.paper_plans import training_plans
from epidverify.simulate.plans import plan_of
from epidverify.studies.linacs import commissioned, commissioning_plan_of
from epidverify.studies.tables import markdown_table
from epidverify.studies.teaching import taught
from epidverify.studies.unet.cases import load_examples
from epidverify.studies.unet.study import Study, Training, selected_converter

BEAMS_OF_A_PLAN = 3
PUBLIC = {
    "Public arcs": ("monaco-arc", "monaco-two-arcs", "pinnacle-agility-arcs", "raystation-agility-arcs"),
    "Public sliding windows": ("monaco-sliding", "monaco-sliding-nine-beams", "monaco-fraction-groups"),
}


def deliver_training(linac, folder):
    plans = [commissioning_plan_of(linac, linac.qualities[0], folder / "plan").plan]
    plans += [
        plan_of(plan.beams[:2], plan.source.name) for plan in islice(training_plans(linac, linac.seed), 5)
    ]
    return [simulate(linac, folder / str(day), plan, seed=day).delivery for day, plan in enumerate(plans)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("plans", type=Path)
    parser.add_argument("--epochs", type=int, default=MOST_EPOCHS)
    given = parser.parse_args()
    study = Study(given.study, training=Training(most_epochs=given.epochs))
    linac = commissioned("agility", study.seed, study.out / "machines", silent)
    quality = linac.linac.qualities[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(study.out / "machines" / f"agility-{study.seed}" / MACHINE_FILE, folder)
        cost = cost_of(*EPIDVERIFY, "train", *deliver_training(linac.linac, folder), "--machine", folder)
        print(
            cost.output, f"train: {cost.wall_s:.0f} s, {cost.cpu_s:.0f} s of CPU, {cost.mb:.0f} MB", sep="\n"
        )
        (stored,) = load_models(folder, quality)
    analytic = linac.analytic(quality)
    converters = (
        LearnedConverter.from_files("unet", stored.files, analytic),
        selected_converter(study),
        analytic,
    )

    def delivered(name):
        beams = read_plan(given.plans / f"{name}.dcm").beams[:BEAMS_OF_A_PLAN]
        return [taught(linac, quality, name, beam, sum(name.encode())).example for beam in beams]

    sets = {"The study's control beams": load_examples(study.out / "data", "control")}
    sets |= {label: list(chain.from_iterable(map(delivered, names))) for label, names in PUBLIC.items()}
    rows = []
    for label, examples in sets.items():
        cells = []
        for converter in converters:
            scores = [score(converter.dose_of(e.image, e.acquisition), e.target) for e in examples]
            rate, gamma = mean(s.pass_rate_percent for s in scores), mean(s.mean_gamma for s in scores)
            cells.append(f"{rate:.2f} %, {gamma:.3f}")
        rows.append((label, str(len(examples)), *cells))
    print(markdown_table(("Beams", "Count", "`unet`, 10 beams", "`unet-paper`, 186", "Analytic"), rows))


if __name__ == "__main__":
    main()
