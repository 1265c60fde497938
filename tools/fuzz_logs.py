"""Fuzz one reader of logs with atheris (pip install atheris). Anything but an InputError is a fault.

python tools/fuzz_logs.py {trajectory,dynalog,trf,record} CORPUS_FOLDER -max_total_time=600

What a reader lets through is also matched with a plan and judged, and must give a finite result.
"""

import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["epidverify.formats.logs", "epidverify.core.log"]):
    from epidverify.core.criteria import Criteria
    from epidverify.core.errors import InputError
    from epidverify.core.log import StoredLog
    from epidverify.formats.files import InputFile
    from epidverify.formats.logs import write
    from epidverify.formats.logs.read import read_logs
    from epidverify.formats.logs.trajectory import checksum
    from epidverify.match.logged import LoggedBeam, LogPart, givings_of
    from epidverify.verify.checks.log import judge_logs

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import log_samples as samples

# It parts a Dynalog's two files. Without it, the one file serves for both banks.
BETWEEN_BANKS = b"\x1c"


@dataclass(frozen=True)
class InMemory(InputFile):
    content: bytes = b""

    def read(self, limit_bytes):
        return self.content


def files_of(name, content):
    if name == "dynalog":
        first, _, second = content.partition(BETWEEN_BANKS)
        return [InMemory(Path("A.dlg"), content=first), InMemory(Path("B.dlg"), content=second or first)]
    # With a wrong checksum, nearly every input would be refused before it is parsed.
    return [
        InMemory(
            Path("log"), content=content[:-2] + checksum(content[:-2]) if name == "trajectory" else content
        )
    ]


def seeds_and_plan(name):
    pairs = 80 if name == "trf" else 2
    beams = [samples.sliding(pairs, arc_deg=deg, mu=2, travel_mm=4) for deg in (0, 1)]
    kind = {"dynalog": samples.DYNALOG, "trf": samples.TRF}.get(name, samples.TRAJECTORY)
    logs = [samples.log_of(beam, recorder=kind) for beam in beams]
    logs = [log.at(slice(2, -2)) if name == "trf" else log for log in logs]
    seeds = {
        "trajectory": lambda: [write.trajectory_log(logs[:1], "2.1"), write.trajectory_log(logs, "4.0")],
        "dynalog": lambda: [BETWEEN_BANKS.join(write.dynalog_pair(log)) for log in logs],
        "trf": lambda: [write.trf_log(logs[:1]), write.trf_log(logs)],
        "record": lambda: [samples.record_of(samples.plan_of(beams))],
    }
    return seeds[name](), samples.plan_of([beams[0], replace(beams[1], number=2)])


def main(name, corpus, *options):
    seeds, plan = seeds_and_plan(name)
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        Path(corpus, f"seed-{index}").write_bytes(seed)
    warnings.simplefilter("error")

    def one_input(content):
        with suppress(InputError):
            logs = [
                StoredLog(log.outline(), lambda log=log: log) for log in read_logs(files_of(name, content))
            ]
            for giving in givings_of(logs, [plan], timedelta(hours=2)):
                alone = LoggedBeam(None, (LogPart(giving.log),))
                logged = giving.candidates[0].logged if giving.candidates else alone
                judge_logs(logged, Criteria()).model_dump_json()
                logged.as_delivered()

    atheris.Setup([sys.argv[0], corpus, "-timeout=60", f"-artifact_prefix={corpus}-", *options], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
