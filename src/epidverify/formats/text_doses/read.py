"""Reading a text dose of any kind."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from epidverify.core.errors import InputError
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.beam_data.measurements import BrokenError
from epidverify.formats.files import HEAD_BYTES, InputFile
from epidverify.formats.text_doses.dose import TextDose
from epidverify.formats.text_doses.kinds import TextKind, text_kind_of
from epidverify.formats.text_doses.mapcheck import read_mapcheck
from epidverify.formats.text_doses.monaco import read_monaco
from epidverify.formats.text_doses.opg import read_opg
from epidverify.formats.text_doses.ptw import read_ptw

_READERS: dict[TextKind, Callable[[SourceFile, bytes], TextDose]] = {
    "mcc": read_ptw,
    "mapcheck": read_mapcheck,
    "opg": read_opg,
    "monaco": read_monaco,
}


def read_text_dose(path: Path | InputFile) -> TextDose:
    file = path if isinstance(path, InputFile) else InputFile(path)
    content = file.read(limits.TEXT_DOSE_BYTES)
    if (kind := text_kind_of(content[:HEAD_BYTES])) is None:
        raise InputError(f"{file.name}: this is not an array's file, nor a Monaco or XiO plane")
    if b"\0" in content[:HEAD_BYTES]:
        raise InputError(f"{file.name}: not UTF-8 text: use the file as it was exported, or save it as UTF-8")
    try:
        return _READERS[kind](SourceFile(file.name, hashlib.sha256(content).hexdigest()), content)
    except BrokenError as error:
        raise InputError(f"{file.name}: {error}") from None
