"""Reading any kind of log, and finding the two files of each Dynalog."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from epidverify.core.errors import InputError
from epidverify.core.log import BeamLog, ImpossibleLog, StoredLog
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.dicom import Unusable, looks_like_dicom, open_dataset, reading
from epidverify.formats.files import HEAD_BYTES, InputFile
from epidverify.formats.kinds import Problem
from epidverify.formats.logs.dynalog import Bank, in_order, read_bank, read_dynalog
from epidverify.formats.logs.marks import log_format_of
from epidverify.formats.logs.record import read_record
from epidverify.formats.logs.samples import COPY_AGAIN
from epidverify.formats.logs.trajectory import read_trajectory_log
from epidverify.formats.logs.trf import read_trf
from epidverify.formats.options import ReadOptions


@dataclass(frozen=True, eq=False)
class LogFile:
    """What one file holds: its beams, or else one bank of a Dynalog whose partner has the same `pair_key`."""

    file: InputFile
    source: SourceFile
    logs: tuple[StoredLog, ...] = ()
    pair_key: str = ""


def found_log(file: InputFile, options: ReadOptions) -> tuple[LogFile, Hashable]:
    """The file, and a key that two copies of it share."""
    source, read = _read(file)
    if isinstance(read, Bank):
        # The banks of a symmetric field can be the same to the byte, and are still no copies.
        return LogFile(file, source, pair_key=read.key), (source.sha256, file.unpacked_name()[:1].upper())
    return LogFile(file, source, tuple(_stored(log, (file,)) for log in read)), source.sha256


def gathered(files: Sequence[LogFile]) -> tuple[list[StoredLog], list[Problem]]:
    """Each beam's log, and the Dynalog files that make no pair."""
    logs, problems = [log for file in files for log in file.logs], []
    for group in _partners([file for file in files if file.pair_key]):
        pair = group if len(group) == 2 else list({each.source.sha256: each for each in group}.values())
        try:
            if len(pair) != 2:
                raise InputError(
                    "a Dynalog is two files, one for each bank of leaves, and the other is missing, "
                    "cut short or damaged: copy both from the linac again"
                )
            inputs = tuple(each.file for each in pair)
            logs.append(_stored(read_logs(inputs)[0], inputs))
        except InputError as error:
            reason = str(error).removeprefix(f"{group[0].source.name}: ")
            problems += [
                Problem(each.source.name, reason, "log", may_be_delivery=False, sha256=each.source.sha256)
                for each in group
            ]
    return logs, problems


def _partners(banks: Sequence[LogFile]) -> list[list[LogFile]]:
    """Two days' logs of one beam can share their key. Then the names tell, which differ only in A and B."""
    contents, groups = defaultdict(set), defaultdict(list)
    for bank in banks:
        contents[bank.pair_key].add(bank.source.sha256)
    for bank in banks:
        name = bank.file.unpacked_name()[1:].lower() if len(contents[bank.pair_key]) > 2 else ""
        groups[bank.pair_key, name].append(bank)
    return list(groups.values())


def read_logs(files: Sequence[InputFile]) -> list[BeamLog]:
    """The beams in one file, or in the two files of a Dynalog. Raises InputError."""
    (_, first), *others = map(_read, files)
    if not isinstance(first, Bank):
        return first
    with _refusing(files[0].name):
        if len(others) != 1 or not isinstance(second := others[0][1], Bank) or second.key != first.key:
            raise Unusable("the other file of this Dynalog is missing, or is of another beam")
        return [read_dynalog(*in_order(first, second))]


def _read(file: InputFile) -> tuple[SourceFile, list[BeamLog] | Bank]:
    content = file.read(limits.file_bytes("log"))
    source = SourceFile(file.name, hashlib.sha256(content).hexdigest())
    with _refusing(file.name):
        match log_format_of(content[:HEAD_BYTES]):
            case "trajectory log":
                return source, read_trajectory_log(source, content)
            case "TRF":
                return source, read_trf(source, content)
            case "Dynalog":
                return source, read_bank(source, content)
        if not looks_like_dicom(content):
            raise Unusable("this is no trajectory log, Dynalog, TRF or treatment record")
        dataset, source = open_dataset(file, "record")
        return source, read_record(source, dataset)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    with reading(name), np.errstate(all="ignore"):
        try:
            yield
        except ImpossibleLog as error:
            raise Unusable(f"the log is damaged, since {error}: {COPY_AGAIN}") from error


def _stored(log: BeamLog, files: tuple[InputFile, ...]) -> StoredLog:
    return StoredLog(log.outline(), partial(_load, files, log.facts.sources, log.facts.index))


def _load(files: tuple[InputFile, ...], sources: tuple[SourceFile, ...], index: int) -> BeamLog:
    logs = read_logs(files)
    if logs[0].facts.sources != sources:
        raise InputError(f"{sources[0].name}: the file changed while it was in use: run the command again")
    return logs[index]
