import pytest
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.errors import InputError
from epidverify.formats.table import MOST_BYTES, read_table


def read(folder, content):
    path = folder / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_table(path, ["size_mm", "factor"], ["note"])
    return [(row.number("size_mm"), row.number("factor")) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        "size_mm,factor\n50,0.95\n200,1.034\n",
        "size_mm,factor,Remarks\n50,0.95,diode\n200,1.034,\n",
        "\ufeffSize (mm);FACTOR\r\n50;0,95\r\n200;1,034\r\n",
        "Output factors, 6 MV\n\nfactor\tsize mm\n\n0,95\t50\n\t\n1,034\t200",
        'size_mm, factor, note,\r50, "0,95", "a, b",\r# again\r2e2, "1,034",,\r',
    ],
)
def test_ways_of_typing_read_the_same(tmp_path, content):
    assert read(tmp_path, content) == [(50, 0.95), (200, 1.034)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("size_mm,factor,depth\n50,1,2", "unknown column 'depth'"),
        ("size_mm,factr\n50,1", "no column factor"),
        ("size_mm,factor,Factor\n50,1,1", "two columns"),
        ("size_mm,factor\n", "no rows"),
        ("size_mm,factor\n\n50,0,95", "line 3: there is a value under no"),
        ("size_mm,factor,note\n50,1", "2 of 3 cells"),
        ("size_mm,factor\n50,", "factor is empty"),
        ("size_mm,factor\n50,nan", "plain number"),
        ("size_mm,factor\n50,1e999", "plain number"),
        ("size_mm,factor\n5 cm,1", "plain number"),
        ('size_mm,factor\n"1,000",0.9', "may be 1 or 1000"),
        ("size_mm;factor\n1.000;0,9", "may be 1 or 1000"),
        ('size_mm,factor\n50,"1', "quotation marks"),
        ("size_mm,factor\n50,1".encode("utf-16"), "UTF-8"),
        pytest.param(b"x" * (MOST_BYTES + 1), "limit", id="large"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


@given(st.text(',;\t\n\r"0123.e-#\0 a'))
def test_any_text_gives_numbers_or_a_message(tmp_path_factory, body):
    try:
        rows = read(tmp_path_factory.mktemp("table"), "size_mm,factor\n" + body)
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert rows
