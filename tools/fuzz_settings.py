"""Fuzz the parsers of headers, options and machine.toml with atheris (pip install atheris).

python tools/fuzz_settings.py {description,options,machine} CORPUS_FOLDER -max_total_time=600

Anything but a clear refusal is a fault, and so is a number that is not finite.
"""

import math
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
PARSING = ["formats.acquisition", "formats.image_scale", "core.quality", "simulate.faults", "cli", "machine"]
with atheris.instrument_imports(include=["tomllib", *(f"epidverify.{name}" for name in PARSING)]):
    from epidverify.cli.gamma import _cut
    from epidverify.cli.options import gamma_changes
    from epidverify.core.errors import EpidVerifyError
    from epidverify.core.quality import BeamQuality
    from epidverify.formats.dicom import Unusable
    from epidverify.formats.images.acquisition import _quality
    from epidverify.formats.images.scale import _rescaled
    from epidverify.machine.folder import MACHINE_FILE, load_machine
    from epidverify.simulate.faults import Fault

from clinic import Clinic  # noqa: E402
from dicom_builders import C_SERIES, TRUEBEAM, dataset  # noqa: E402

REFUSALS = (EpidVerifyError, Unusable, typer.BadParameter)


def check_positive(value):
    if not 0 < value < math.inf:
        raise ValueError(f"{value} was let through")


def description(content, folder):
    text = content.decode("latin-1")
    image = dataset(RTImageDescription=text, RescaleType="US", RescaleSlope=-1, RescaleIntercept=0)
    with suppress(*REFUSALS):
        check_positive(_rescaled(image).gain)
    if quality := _quality(image, dataset()):
        check_positive(quality.energy_mv)


def options(content, folder):
    text = content.decode("utf-8", "surrogateescape")
    with suppress(*REFUSALS):
        quality = BeamQuality.parse(text)
        check_positive(quality.energy_mv)
        if BeamQuality.parse(str(quality)) != quality:
            raise ValueError(f"{quality} does not read back")
    with suppress(*REFUSALS):
        check_positive(min(gamma_changes(text, None, None).values()))
    with suppress(*REFUSALS):
        check_positive(1 + abs(_cut(text).position_mm))
    Fault.parse(text)


def machine(content, folder):
    (folder / MACHINE_FILE).write_bytes(content)
    loaded = load_machine(folder).machine
    if loaded.mlc:
        loaded.mlc.closed_layers()
    loaded.quality_for()


def seeds(name, folder):
    if name == "machine":
        whole = (Clinic(folder).folder / MACHINE_FILE).read_text()
        start = 'format_version = 1\nname = "A"\nqualities = {}\n'
        return [whole, start, start + '[mlc]\naxis = "x"\nboundaries_mm = [[-5, 0, 5]]\n']
    words = ["6x", "6,5 MV-FFF", "3%/2mm", "y=-5.5mm", "leaf=-2,pair=30,side=X1,beam=2", "shift=2,y=1"]
    return words if name == "options" else [TRUEBEAM, C_SERIES, "10xFFF [MV]"]


def main(name, corpus, *flags):
    parse = {"description": description, "options": options, "machine": machine}[name]
    Path(corpus).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for index, seed in enumerate(seeds(name, Path(scratch))):
            Path(corpus, f"seed-{index}").write_text(seed, encoding="utf-8")
        warnings.simplefilter("error")

        def one_input(content):
            with suppress(*REFUSALS):
                parse(content, Path(scratch))

        atheris.Setup([sys.argv[0], corpus, "-timeout=20", f"-artifact_prefix={corpus}-", *flags], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
