"""What the commands share: consoles, progress, and errors as one message."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as ProgressBar

from epidverify.core.criteria import Verdict
from epidverify.core.errors import EpidVerifyError
from epidverify.core.progress import Progress
from epidverify.report.text import printable

# Names from files are printed as they are, never read as markup.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Modules hold no garbage, and searching them for it again and again takes a tenth of a short run."""
    gc.disable()
    try:
        yield
    finally:
        _keep_memory()
        gc.enable()


@cache
def _keep_memory() -> None:
    """Once for each process, however many commands it runs."""
    gc.freeze()
    atexit.register(gc.freeze)  # Nor is a search needed as the program ends.
    # Once glibc has freed a block this large, it reuses the memory of images and does not map it anew.
    bytes(30 * 2**20)


def error_line(message: str) -> str:
    """A message may quote a file's name or its text, which must not steer the terminal."""
    return f"error: {printable(message)}"


@contextmanager
def clear_errors() -> Iterator[None]:
    """Bad input ends the command with its message and the exit code of `not_evaluated`."""
    try:
        yield
    except EpidVerifyError as error:
        err.print(error_line(str(error)), soft_wrap=True)
        raise typer.Exit(Verdict.NOT_EVALUATED.exit_code) from None


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """A bar on a terminal, and one line for each task in a log. Both go to standard error."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with ProgressBar(
        *columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False
    ) as bar:
        row = bar.add_task("Starting", total=None)

        def show(task: str, done: int, total: int) -> None:
            if not err.is_terminal and task != bar.tasks[0].description:
                err.print(f"{task} ...", soft_wrap=True)
            bar.update(row, description=task, completed=done, total=total)

        yield show
