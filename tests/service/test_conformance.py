"""What docs/dicom.md says of the network, held against another implementation: DCMTK's storescu."""

import re
import shutil
import subprocess
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from dicom_builders import as_lossless_jpeg, edited, l_pixels, plan_dataset, varian_image
from pydicom import dcmread, dcmwrite, uid
from pydicom.uid import UID

from epidverify.clinic.intake.receiver import _CLASSES, _SYNTAXES, THIS_COMPUTER, receiving
from epidverify.formats.discovery import discover

pytestmark = pytest.mark.skipif(not shutil.which("dcmdump"), reason="needs DCMTK")
STATEMENT = (Path(__file__).parents[2] / "docs/dicom.md").read_text("utf-8")
NETWORK = STATEMENT.partition("## Network")[2].partition("\n## ")[0]
STATED = [UID(each) for each in re.findall(r"\| (1\.2\.[\d.]+) \|", NETWORK)]
SYNTAXES = [each for each in STATED if each.is_transfer_syntax]
CLASSES = [each for each in STATED if each not in SYNTAXES]
L = l_pixels((20, 24), 10) + np.random.default_rng(0).uniform(0, 0.005, (20, 24))


def dcmtk(tool, port, *words):
    # pynetdicom installs scripts of the same names, which may come first on the path.
    program = Path(shutil.which("dcmdump")).with_name(tool)
    done = subprocess.run(
        [program, "-aec", "EPIDVERIFY", "127.0.0.1", str(port), *words],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def sample(path, sop_class, syntax):
    made = varian_image(L) if "Image" in sop_class.name else plan_dataset()
    edited(made, SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(None))
    if "PixelData" in made and syntax == uid.RLELossless:
        made.compress(syntax, encoding_plugin="pydicom")
    elif "PixelData" in made and syntax.is_compressed:
        as_lossless_jpeg(made)
    elif "PixelData" in made and not syntax.is_little_endian:
        made.PixelData = made.pixel_array.astype(">u2").tobytes()
    made.file_meta.TransferSyntaxUID = syntax
    dcmwrite(path, made, enforce_file_format=True)
    return path


def profile(path, pairs):
    """One presentation context for each pair, so that storescu cannot fall back on another syntax."""
    lines = ["[[TransferSyntaxes]]"]
    for index, syntax in enumerate(SYNTAXES):
        lines += [f"[Syntax{index}]", f"TransferSyntax1 = {syntax}"]
    lines += ["[[PresentationContexts]]", "[Each]"]
    lines += [
        f"PresentationContext{index} = {sop_class}\\Syntax{SYNTAXES.index(syntax)}"
        for index, (sop_class, syntax) in enumerate(pairs, 1)
    ]
    path.write_text("\n".join([*lines, "[[Profiles]]", "[All]", "PresentationContexts = Each", ""]))
    return path


def test_every_stated_class_in_every_stated_syntax_is_stored_and_read(desk, tmp_path):
    pytest.importorskip("gdcm")
    assert (sorted(_CLASSES), _SYNTAXES) == (sorted(CLASSES), SYNTAXES)
    pairs = list(product(CLASSES, SYNTAXES))
    files = [sample(tmp_path / f"{index}.dcm", *pair) for index, pair in enumerate(pairs)]
    with receiving(desk.store, "127.0.0.1", 0, THIS_COMPUTER) as port:
        dcmtk("echoscu", port)
        dcmtk("storescu", port, "-xf", profile(tmp_path / "profile", pairs), "All", *files)
    stored = list(desk.store.folder.root.glob("files/*/*"))
    kinds = Counter(
        row["kind"] for page in (1, 2) for row in desk.get("files", show="all", page=page)["rows"]
    )
    assert [kinds[kind] for kind in ("dose", "structures", "record")] == [len(SYNTAXES)] * 3 and kinds["ct"]
    metas = [dcmread(path).file_meta for path in stored]
    assert sorted((meta.MediaStorageSOPClassUID, meta.TransferSyntaxUID) for meta in metas) == sorted(pairs)
    for path, meta in zip(stored, metas, strict=True):
        found = discover([path])
        if meta.MediaStorageSOPClassUID == uid.RTImageStorage:
            np.testing.assert_allclose(found.images[0].load().signal.values, L[::-1], atol=1e-4)
        elif "RT Image" in meta.MediaStorageSOPClassUID.name:
            assert "Enhanced RT Image" in found.problems[0].reason
        elif "Plan" in meta.MediaStorageSOPClassUID.name:
            assert found.plans[0].beams[0].meterset_mu == 100
