"""Fuzz one text parser with atheris (pip install atheris). Anything but an InputError is a fault.

python tools/fuzz_beam_data.py {mcc,w2cad,outputs,table} CORPUS_FOLDER -max_total_time=600
"""

import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["epidverify.formats.beam_data", "epidverify.formats.table"]):
    from epidverify.core.errors import InputError
    from epidverify.core.source import SourceFile
    from epidverify.formats.beam_data.mcc import read_mcc
    from epidverify.formats.beam_data.outputs import read_outputs
    from epidverify.formats.beam_data.w2cad import read_w2cad
    from epidverify.formats.files import InputFile
    from epidverify.formats.table import read_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import beam_data_samples as samples

SOURCE = SourceFile("fuzzed")


@dataclass(frozen=True)
class InMemory(InputFile):
    content: bytes = b""

    def read(self, limit_bytes):
        return self.content


def check(data):
    for item in data.measurements:
        for value in vars(item).values():
            if isinstance(value, float | np.ndarray) and not np.isfinite(value).all():
                raise ValueError("a number that is not finite was let through")


def table(content):
    for row in read_table(
        InMemory(Path(), content=content), ["quality", "ssd_mm"], samples.TABLE.split()[0].split(",")
    ):
        if not np.isfinite(row.number("ssd_mm")):
            raise ValueError("a number that is not finite was let through")


PARSERS = {
    "mcc": lambda content: check(read_mcc(SOURCE, content)),
    "w2cad": lambda content: check(read_w2cad(SOURCE, content)),
    "outputs": lambda content: check(read_outputs(SOURCE, InMemory(Path(), content=content))),
    "table": table,
}
TABLES = [samples.TABLE, "A title\n" + samples.TABLE.replace(",", ";").replace(".", ",")]
SEEDS = {
    "mcc": [samples.mcc(), samples.mcc(samples.DEPTH_DOSE, SCAN_CURVETYPE="PDD")],
    "w2cad": [
        samples.w2cad(comment="machine: HALCYON, 6X-FFF"),
        samples.w2cad([(0, 0, *point) for point in samples.DEPTH_DOSE], TYPE="OPD"),
        samples.w2cad([(mm, mm, 50, value) for mm, value in samples.PROFILE], TYPE="DPR", FLSZ="100*100"),
        samples.eclipse_curve(),
    ],
    "outputs": TABLES,
    "table": TABLES,
}


def main(name, corpus, *options):
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[name]):
        Path(corpus, f"seed-{index}").write_text(seed, encoding="utf-8")
    warnings.simplefilter("error")

    def one_input(content):
        with suppress(InputError):
            PARSERS[name](content)

    atheris.Setup([sys.argv[0], corpus, "-timeout=20", f"-artifact_prefix={corpus}-", *options], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
