"""The `bytegate` command.

Typer reads the arguments into a dataclass of options.py. The module that has the subcommand's name runs it,
and is imported only then, so that help is quick.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from bytegate.cli import options, terminal
from bytegate.cli.terminal import Status
from bytegate_grammars.errors import BytegateError, GenerationError, Truncated

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (options.Generate, options.Evaluate, options.Serve, options.Check, options.Vocab):
    app.command()(command)


def _run(flags: object, version: bool) -> Status:
    return Status(import_module(f"bytegate.cli.{type(flags).__name__.lower()}").run(flags))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.write(f"bytegate {version('bytegate')}\n")
        raise typer.Exit


@app.callback(result_callback=_run)
def _bytegate(
    version: bool = options.flag("--version", "Show the version.", callback=_show_version, is_eager=True),
) -> None:
    """Make a local language model write only what a schema or grammar allows."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    terminal.prepare_streams()
    try:
        return int(app(arguments or ["--help"], prog_name="bytegate", standalone_mode=False))
    except typer.TyperException as error:
        path = getattr(getattr(error, "ctx", None), "command_path", "bytegate")
        terminal.complain(f"{error.format_message()} See '{path} --help'.")
        return Status.BAD_INPUT
    except OSError as error:  # Typer writes the help itself.
        terminal.complain(f"{error.filename or 'Cannot write the output'}: {error.strerror or error}.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes again as it exits.
        return Status.BAD_INPUT
    except BytegateError as error:
        terminal.complain(terminal.explain(error))
        if isinstance(error, Truncated):
            return Status.TRUNCATED
        return Status.FAILED if isinstance(error, GenerationError) else Status.BAD_INPUT
