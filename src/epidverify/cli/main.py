"""The `epidverify` command. Each command imports its work only when it runs, to start quickly."""

import io
import os
import sys
from typing import Annotated

import typer

from epidverify import __version__
from epidverify.cli.accounts import accounts
from epidverify.cli.backup import backup, restore
from epidverify.cli.commission import commission
from epidverify.cli.commissioning_plan import commissioning_plan
from epidverify.cli.crashes import GuardedCommands
from epidverify.cli.demo import demo
from epidverify.cli.doses import convert, predict
from epidverify.cli.gamma import gamma
from epidverify.cli.inspect import inspect
from epidverify.cli.logs import logs
from epidverify.cli.patient import dvh, recalculate
from epidverify.cli.restore_machine import restore_machine
from epidverify.cli.serve import serve
from epidverify.cli.simulate import simulate
from epidverify.cli.study import study
from epidverify.cli.train import train
from epidverify.cli.transit import transit
from epidverify.cli.verify import verify
from epidverify.core.threads import THREAD_VARIABLES, thread_count

# The numerical libraries read these as they load, and not all of them accept a list or nonsense.
for _name in THREAD_VARIABLES:
    if _count := thread_count(os.environ.pop(_name, "")):
        os.environ[_name] = str(_count)
# The work is spread over threads already, and BLAS threads on top of them only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

app = typer.Typer(
    cls=GuardedCommands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Check a radiotherapy delivery against its plan, from the linac's portal images."""
    # Redirected output on Windows has a code page, which lacks γ and the letters of many names.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


app.command()(demo)
app.command()(commission)
app.command()(restore_machine)
app.command()(verify)
app.command()(transit)
app.command()(logs)
app.command()(recalculate)
app.command()(dvh)
app.command()(train)
app.command()(inspect)
app.command()(predict)
app.command()(convert)
app.command()(gamma)
app.command()(simulate)
app.command()(commissioning_plan)
app.command()(serve)
app.add_typer(accounts, name="accounts")
app.command()(backup)
app.command()(restore)
app.add_typer(study, name="study")
