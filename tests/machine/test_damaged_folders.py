"""A machine folder that is cut or edited gives the same machine, or is refused."""

import re
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
from builders import SIX_MV
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.core.errors import MachineError
from epidverify.machine.folder import MACHINE_FILE, load_machine, save_machine
from epidverify.machine.models import load_models, save_model

HERE = Path(__file__).parent
REPORTS = ["commissioning-6x.html", "beam-data-10fff.html", "beam-data-10x.html", "commissioning-10x.html"]
OLD, NEW = ((HERE / name / MACHINE_FILE).read_text("utf-8") for name in ("commissioned-1", "format-2"))
STRICT = NEW.replace("pass_percent = 95.0", "pass_percent = 97.5").replace("jaw_mm = 2.0", "jaw_mm = 1.25")


def moved_last(text, table):
    block = re.search(rf"^\[{table}\]\n.*?\n\n", text, re.MULTILINE | re.DOTALL)[0]
    return f"{text.replace(block, '')}\n{block.rstrip()}\n"


def reversed_keys(table):
    return {key: reversed_keys(v) if isinstance(v, dict) else v for key, v in reversed(table.items())}


TEXTS = {
    "format 1": OLD,
    "format 2": STRICT,
    "criteria last": moved_last(STRICT, "criteria"),
    "tolerances last": moved_last(STRICT, "criteria.tolerances"),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Opens a text as the `machine.toml` of a folder that holds the sample's reports."""
    folder = tmp_path_factory.mktemp("linac")
    for report in REPORTS:
        (folder / report).touch()

    def load(text):
        (folder / MACHINE_FILE).write_bytes(text.encode())
        return load_machine(folder).machine

    return load


@pytest.mark.parametrize("name", TEXTS)
@settings(max_examples=60)
@given(data=st.data())
def test_a_machine_cut_anywhere_is_the_same_or_refused(opened, name, data):
    text = TEXTS[name]
    line_ends = [found.start() for found in re.finditer("\n", text)]
    end = data.draw(st.integers(0, len(text)) | st.sampled_from(line_ends))
    whole = opened(text)
    with suppress(MachineError):
        assert opened(text[:end]) == whole


@pytest.mark.parametrize("name", TEXTS)
def test_a_cut_at_a_table_or_in_the_last_numbers_is_the_same_or_refused(opened, name):
    text, refused = TEXTS[name], 0
    whole, tables = opened(text), [found.start() for found in re.finditer(r"^\[", text, re.MULTILINE)]
    for end in [*tables, *(start - 3 for start in tables), *range(len(text) - 25, len(text))]:
        try:
            assert opened(text[:end]) == whole
        except MachineError as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > 2 * len(tables)


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("[qualities.6x.calibration]", "panel has no calibration"),
        ("[qualities.10x.calibration]", "10x.calibration is missing"),
        ("[qualities.10x.calibration.offset]", "offset.x_mm is missing"),
        ("[qualities.10x.calibration.panel.layout]", "offset.x_mm is missing"),
    ],
)
def test_a_cut_format_1_is_known_without_its_reports(tmp_path, before, cause):
    (tmp_path / MACHINE_FILE).write_text(OLD.partition(before)[0])
    with pytest.raises(MachineError, match=f"damaged: .*{cause}"):
        load_machine(tmp_path)


def test_the_real_machine_without_its_last_70_lines_is_refused(truebeam_machine, tmp_path):
    lines = (truebeam_machine / MACHINE_FILE).read_text("utf-8").splitlines(keepends=True)
    (tmp_path / MACHINE_FILE).write_text("".join(lines[:-70]))
    with pytest.raises(MachineError, match="damaged"):
        load_machine(tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("softening = 0.13", "softening = 0.14"),
        ("simulated = true\n", ""),
        ("rows = 150", "rows = 151"),
        ("    -60.0,", "    -61.0,"),
        ("qualities.10fff", "qualities.15fff"),
        ("format_version = 2", "format_version = 1"),
        ('    "pass_percent",\n', ""),
    ],
)
def test_an_edit_of_what_is_sealed_is_refused(opened, old, new):
    assert old in NEW
    with pytest.raises(MachineError, match="damaged: its values do not match its seal"):
        opened(NEW.replace(old, new))


@pytest.mark.parametrize("text", [OLD, NEW], ids=["format 1", "format 2"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n\n", "  # checked\n\n\n").rstrip(),
        lambda text: re.sub(r"\.0(?=,?\n)", "", text),
        lambda text: tomli_w.dumps(reversed_keys(tomllib.loads(text))),
        lambda text: moved_last(text, "criteria"),
        lambda text: text.replace("coverage_percent = 99.0\n", ""),
    ],
    ids=["notepad", "comments", "whole numbers", "reversed", "criteria last", "a default left out"],
)
def test_names_and_criteria_may_be_edited_as_editors_save(opened, text, saved):
    edited = text.replace('name = "Linac"', 'name = "Gerät 1"').replace("= 95.0\nfail", "= 97.0\nfail")
    machine, before = opened(saved(edited.replace("names = []", 'names = ["TB"]'))), opened(text)
    assert (machine.name, machine.is_called("tb")) == ("Gerät 1", text is NEW)
    assert machine.criteria == before.criteria.model_copy(update={"pass_percent": 97})
    assert {key: fit.sha256 for key, fit in machine.qualities.items()} == {
        key: fit.sha256 for key, fit in before.qualities.items()
    }


def test_edited_criteria_outlive_saving(opened, tmp_path):
    save_machine(opened(STRICT), tmp_path)
    assert load_machine(tmp_path).machine.criteria.tolerances.jaw_mm == 1.25


@pytest.fixture(scope="module", params=[1, 2], ids="format {}".format)
def models(request, tmp_path_factory):
    folder = shutil.copytree(HERE / "models-1", tmp_path_factory.mktemp("models") / "linac")
    for model in load_models(folder, SIX_MV) if request.param == 2 else ():
        save_model(folder, SIX_MV, model.record, model.files, "card")
    return folder


@settings(max_examples=100)
@given(data=st.data())
def test_a_model_cut_anywhere_is_the_same_or_refused(models, data):
    def held():
        return [(model.record, model.files) for model in load_models(models, SIX_MV)]

    file = data.draw(st.sampled_from(sorted(models.glob("models/6x/*/*"))))
    whole, content = held(), file.read_bytes()
    file.write_bytes(content[: data.draw(st.integers(0, len(content)))])
    try:
        with suppress(MachineError):
            assert held() == whole
    finally:
        file.write_bytes(content)


def test_a_model_without_its_last_line_is_refused(models, tmp_path):
    for file in shutil.copytree(models, tmp_path / "cut").glob("models/6x/*/model.toml"):
        file.write_text("\n".join(file.read_text().splitlines()[:-1]))
        with pytest.raises(MachineError, match="damaged"):
            load_models(tmp_path / "cut", SIX_MV, file.parent.name)


def test_a_model_may_be_saved_by_an_editor_but_not_edited(tmp_path):
    file = shutil.copytree(HERE / "models-2", tmp_path / "linac") / "models/6x/unet/model.toml"
    text = file.read_text()
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert load_models(tmp_path / "linac", SIX_MV)[0].record.most_disagreement.rms_percent == 1.5
    file.write_text(text.replace("rms_percent = 1.5", "rms_percent = 15"))
    with pytest.raises(MachineError, match="damaged: its values do not match its seal"):
        load_models(tmp_path / "linac", SIX_MV)
