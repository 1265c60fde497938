"""The sensitivity study's deliveries again, with gamma on the dose of learned converters."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import count, islice
from pathlib import Path

from epidverify.convert.cleaning import clean
from epidverify.convert.learned import LearnedConverter
from epidverify.core.progress import silent
from epidverify.core.quality import BeamQuality
from epidverify.learn.examples import TrainingRun
from epidverify.learn.validation import trainer_of
from epidverify.machine.trained import ModelName
from epidverify.storage import staged_folder
from epidverify.studies.errors import HEADLINE
from epidverify.studies.linacs import CommissionedLinac, StudyBeam, commissioned
from epidverify.studies.teaching import commissioning_images, patient_beams
from epidverify.studies.trials import GammaTrial, comparisons, deliveries
from epidverify.verify.measure import predict_around

# Past any beam that is scored.
_FIRST_TRAINING_BEAM, _TRAINING_BEAMS = 6000, 10


def train_converters(names: Sequence[ModelName], linac_name: str, seed: int, out: Path) -> None:
    """Toward the predicted dose, on the commissioning plan and ten beams. What `out` holds is reused."""
    linac = commissioned(linac_name, seed, out / "machines", silent)
    for quality in linac.linac.qualities:
        missing = [name for name in names if not _folder(out, linac, quality, name).exists()]
        if not missing:
            continue
        indices = (i for i in count(_FIRST_TRAINING_BEAM) if linac.quality_of(i) == quality)
        taught = (
            *commissioning_images(linac, quality),
            *patient_beams(linac, islice(indices, _TRAINING_BEAMS)),
        )
        for name in missing:
            fitted = trainer_of(name)(
                [each.example for each in taught], linac.analytic(quality), TrainingRun(seed)
            )
            with staged_folder(_folder(out, linac, quality, name)) as stage:
                for file, content in fitted.files.items():
                    (stage / file).write_bytes(content)


def gamma_trials(
    names: Sequence[ModelName], out: Path, linac: CommissionedLinac, case: StudyBeam
) -> list[GammaTrial]:
    """Each model converts every image, even where `verify` would put the analytic converter in its place."""
    analytic, converters, trials = linac.analytic(case.quality), {}, []
    for name in names:
        files = {file.name: file.read_bytes() for file in _folder(out, linac, case.quality, name).iterdir()}
        converters[name] = LearnedConverter.from_files(name, files, analytic)
    predict = cache(partial(predict_around, beam=case.beam, quality=case.quality, machine=linac.machine))
    for each in deliveries(linac, case, HEADLINE):
        cleaned, facts = clean(each.delivery.image), each.delivery.image.acquisition
        x_mm, y_mm = linac.machine.calibration(case.quality, facts).offset.during(case.beam, facts)
        for name, converter in converters.items():
            measured = converter.dose_of(cleaned, facts).shifted(-x_mm, -y_mm)
            usual, tight = (
                c.statistics.pass_rate_percent for c in comparisons(predict(measured.grid), measured)
            )
            trials.append(
                GammaTrial(
                    linac=linac.linac.model,
                    technique=case.technique,
                    beam_seed=case.seed,
                    condition=str(each.condition),
                    converter=name,
                    pass_rates_percent=(usual, tight),
                )
            )
    return trials


def _folder(out: Path, linac: CommissionedLinac, quality: BeamQuality, name: str) -> Path:
    return out / "converters" / f"{linac.linac.model}-{linac.linac.seed}-{quality}-{name}"
