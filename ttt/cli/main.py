"""The entry point: the list of commands, and how errors and warnings reach the terminal."""

import logging
import sys
import warnings
from typing import Annotated, Any

import typer

from ttt.cli import (
    audit,
    bench,
    chat,
    check,
    erasure,
    evaluate,
    measure,
    memory,
    policy,
    portable,
    run,
    serve,
    timeline,
    train,
)
from ttt.cli.output import note, say
from ttt.errors import TTTError, is_out_of_memory

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _module in (run, memory, chat, serve, timeline, erasure, policy, audit, portable, train, check, bench):
    for _command in _module.COMMANDS:
        app.command(_command.__name__.rstrip("_"))(_command)
app.add_typer(evaluate.app, name="eval")
app.add_typer(measure.app, name="measure")


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(version("inplace-ttt"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Memory in a language model's own weights."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    note(f"Warning: {message}")


def main(args: list[str] | None = None) -> None:
    logger, handler = logging.getLogger("ttt"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(args, prog_name="ttt")
    except TTTError as error:
        note(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        if error.filename is None:
            raise
        note(f"Error: Cannot use {str(error.filename)[:200]!r}: {error.strerror}. Check the path.")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        note("Error: Out of memory. Use a smaller model, fewer tokens or layers, or --dtype bfloat16.")
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
