"""Finding beam data among a user's files, by content."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.beam_data.leaves import read_leaves
from epidverify.formats.beam_data.mcc import read_mcc
from epidverify.formats.beam_data.measurements import BeamData
from epidverify.formats.beam_data.open_doses import DoseSetup, read_open_doses
from epidverify.formats.beam_data.outputs import read_outputs
from epidverify.formats.beam_data.w2cad import read_w2cad
from epidverify.formats.discovery import Inventory
from epidverify.formats.files import InputFile, Opener, list_files

MOST_BYTES = 20 * limits.MIB
_MCC = re.compile(rb"\A(?:\xef\xbb\xbf)?\s*BEGIN_SCAN")
_W2CAD = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*\$(?:NUMS|STOM|STOD)\b", re.MULTILINE)
_LEAF_COLUMN = re.compile(rb"(?:^|[,;\t|])(?:leaftransmission|dosimetricleafgap)", re.MULTILINE)
_UNSTATED = DoseSetup()


def find_beam_data(
    paths: Sequence[Path],
    inventory: Inventory,
    quality: BeamQuality | None = None,
    setup: DoseSetup = _UNSTATED,
) -> BeamData:
    """All beam data under the paths that `inventory` was made from, each with a definite quality.

    `quality` and `setup` are the user's word, for files that do not state them.
    """
    for problem in inventory.problems:
        if problem.kind == "dose":
            raise InputError(str(problem))
    strays, opener = set(inventory.strays), Opener()
    files: dict[str, InputFile] = {}
    parts: dict[object, BeamData] = {}
    for path in list_files(paths):
        for file, head in opener.heads(path):
            files[file.name] = file
            if (
                file in strays
                and isinstance(head, bytes)
                and (part := read_text_file(file, head)) is not None
            ):
                # A copy of a file counts once.
                parts.setdefault(part.sources[0].sha256 if part else file, part)
    found = [*parts.values(), read_open_doses(inventory, files, setup)]
    data = BeamData(
        tuple(item for part in found for item in part.measurements),
        tuple(note for part in found for note in part.notes),
    )
    others = [beam.quality for plan in inventory.plans for beam in plan.beams]
    others += [image.acquisition.quality for image in inventory.images if image.acquisition.quality]
    return data.settled(quality, others)


def read_text_file(file: InputFile, head: bytes) -> BeamData | None:
    """None for a file that does not look like beam data."""
    # Without its zero bytes, UTF-16 is recognised too, so that it is refused and not passed over.
    plain = head.replace(b"\0", b"").removeprefix(b"\xff\xfe").removeprefix(b"\xfe\xff")
    is_mcc, is_w2cad = _MCC.match(plain), _W2CAD.search(plain)
    if not (is_mcc or is_w2cad or _is_table(plain)):
        return None
    content = file.read(MOST_BYTES)
    if b"\0" in head:
        raise InputError(f"{file.name}: not UTF-8 text: save it as UTF-8")
    source = SourceFile(file.name, hashlib.sha256(content).hexdigest())
    if is_mcc or is_w2cad:
        return (read_mcc if is_mcc else read_w2cad)(source, content)
    return (read_leaves if _LEAF_COLUMN.search(_letters(plain)) else read_outputs)(source, file)


def _is_table(head: bytes) -> bool:
    """Some line is a header with several of the table's columns, however they are spelled."""
    columns = {b"fieldxmm", b"fieldymm", b"depthmm", b"ssdmm", b"outputfactor", b"dosegy"}
    return any(len(columns & set(re.split(rb"[,;\t|]", line))) >= 2 for line in _letters(head).splitlines())


def _letters(head: bytes) -> bytes:
    """In lower case, with nothing but letters between the separators."""
    return re.sub(rb"[^a-z,;\t|\n]", b"", head.lower().replace(b"\r", b"\n"))
