"""Ending any command that meets an unexpected error with one line, and never with a judged plan's code."""

import os
import sys
import traceback
from contextlib import suppress
from typing import Any

import typer
from typer.core import TyperGroup

from epidverify.cli.common import error_line
from epidverify.cli.output import print_error_as_json
from epidverify.core.criteria import Verdict
from epidverify.core.errors import EpidVerifyError
from epidverify.crash_log import log_crash


class GuardedCommands(TyperGroup):
    """Left alone, Python and typer exit with 1, which is the code of a plan that failed."""

    def invoke(self, ctx: Any) -> Any:
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.TyperException):
            raise
        except typer.Abort:
            raise KeyboardInterrupt from None
        # Libraries exit by themselves: rich does when the reader of its output has gone.
        except (Exception, SystemExit) as error:
            message = _message(error)
        # Either stream may be what failed.
        with suppress(OSError):
            typer.echo(error_line(message), err=True)
        try:
            if as_json:
                print_error_as_json(message)
            sys.stdout.flush()
        except OSError:
            # Else Python tries again as it ends, and reports that too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(Verdict.NOT_EVALUATED.exit_code)


def _message(error: BaseException) -> str:
    if isinstance(error, EpidVerifyError):
        return str(error)
    if isinstance(error, BrokenPipeError) or isinstance(error.__context__, BrokenPipeError):
        return "the output was closed before all of it was written"
    where = log_crash("".join(traceback.format_exception(error)))
    return f"epidverify itself failed ({type(error).__name__}): {where}"
