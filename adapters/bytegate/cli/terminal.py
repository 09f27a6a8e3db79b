"""Data goes to stdout and messages to stderr, with nothing in them that a terminal would obey."""

import io
import json
import os
import re
import sys
from contextlib import suppress
from enum import IntEnum
from itertools import groupby
from typing import Any, TextIO

import typer

from bytegate_grammars.errors import BytegateError, Option, UsageError

_MOST_LINES = 51  # A heading and 50 problems. A wrong file can have thousands.
# Control characters but tab and newline, those that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Status(IntEnum):
    OK = 0
    FAILED = 1  # An output failed, a sample does not match, or two vocabularies differ.
    BAD_INPUT = 2
    TRUNCATED = 3
    CLOSED_PIPE = 141  # As a shell reports a death by SIGPIPE.


def prepare_streams() -> None:
    """The output's bytes must not depend on the locale or the system's line endings."""
    # A closed stream's number would go to the next file opened. Writing to this stdout fails, as it should.
    for name, access in ("stdin", os.O_RDONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, access), "r" if name == "stdin" else "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def escape(text: str) -> str:
    """In JSON's notation, so that JSON stays valid and means the same."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write(text: str) -> None:
    """Data, at once: escaped on a terminal, and exact anywhere else."""
    _send(sys.stdout, escape(text) if sys.stdout.isatty() else text)


def json_line(value: Any) -> str:
    return escape(json.dumps(value, ensure_ascii=False)) + "\n"


def write_json(value: Any) -> None:
    write(json_line(value))


def report(*lines: str) -> None:
    """Data for people to read, who may well pipe it to a pager."""
    write("".join(f"{escape(line)}\n" for line in lines))


def say(text: str, *, end: str = "\n", **style: Any) -> None:
    """A message. `style` is `typer.style`'s, and shows on a terminal only."""
    styled = style and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    _send(sys.stderr, (typer.style(escape(text), **style) if styled else escape(text)) + end)


def _send(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes again as it exits.
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(Status.CLOSED_PIPE) from None
        raise UsageError(f"Cannot write the output: {error.strerror}.") from None


def complain(message: str) -> None:
    lines = f"bytegate: {message}".split("\n")
    if more := len(lines[_MOST_LINES:]):
        lines[_MOST_LINES:] = [f"  ... and {more:,} more."]
    with suppress(typer.Exit, UsageError):  # Nobody may be left to read it.
        say("\n".join(lines))


def explain(error: BaseException) -> str:
    """The error's message, with the options that it names as flags."""

    def as_flag(option: Option) -> str:
        value = "" if option.value is ... or option.value is True else f" {option.value}"
        return f"--{option.name.replace('_', '-')}{value}"

    return error.spelled(as_flag) if isinstance(error, BytegateError) else str(error) or repr(error)


def spell(piece: bytes) -> str:
    """A token's bytes, quoted: as text, unless they hold part of a character."""
    try:
        return repr(piece.decode())
    except UnicodeDecodeError:
        return repr(piece)


def ranges(values: list[int]) -> list[list[int]]:
    """The values in groups of consecutive numbers."""
    groups = groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    return [[value for _, value in group] for _, group in groups]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
