"""Text and JSON for standard output."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from pydantic import BaseModel
from rich.text import Text

from epidverify.cli.common import clear_errors, out
from epidverify.core.criteria import Verdict
from epidverify.core.errors import EpidVerifyError
from epidverify.report.text import printable

_STYLES = {
    Verdict.PASS: "bold green",
    Verdict.REVIEW: "bold yellow",
    Verdict.NOT_EVALUATED: "bold magenta",
    Verdict.FAIL: "bold red",
}


def say(line: str = "", style: str = "") -> None:
    out.print(plain(line, style), soft_wrap=True)


def plain(text: str, style: str = "") -> Text:
    """Redirected output on Windows has a code page, which may lack a name's letters."""
    return Text(printable(text).encode(out.encoding, "replace").decode(out.encoding), style)


def verdict_text(verdict: Verdict) -> Text:
    return Text(verdict.value.replace("_", " ").upper(), _STYLES[verdict])


def print_json(record: BaseModel) -> None:
    """One line of ASCII, which no console's encoding can change."""
    typer.echo(json.dumps(record.model_dump(mode="json")))


def print_error_as_json(message: str) -> None:
    from epidverify.verify.result import PlanResult

    print_json(PlanResult.unverified("unusable_input", message))


@contextmanager
def errors_as(as_json: bool) -> Iterator[None]:
    """As `clear_errors`; with JSON, the error is also the one object on standard output."""
    with clear_errors():
        try:
            yield
        except EpidVerifyError as error:
            if as_json:
                print_error_as_json(str(error))
            raise
