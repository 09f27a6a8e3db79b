"""`bytegate generate` writes a stream of text, one result as JSON, or a batch of results.

Options and files are checked before the model loads, which is slow.
"""

import json
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bytegate.cli import constraints
from bytegate.cli.files import STDIN, one_stdin, read_text, separator_of
from bytegate.cli.options import Generate, at_most_one, given, needs, refuse_file_name
from bytegate.cli.rows import Reader, Row, has_images
from bytegate.cli.terminal import Status, count, explain, say, spell, write, write_json
from bytegate.decoding.transcript import Step
from bytegate.model import Model
from bytegate.requests.generation import with_progress
from bytegate.requests.results import Chunk, Failure, Field, Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.schema import JsonConstraint

if TYPE_CHECKING:
    from bytegate.cli.output import OutputFile

_PATIENCE_SECONDS = 5  # Before a hint about a silent pipe. Most programs have begun to write by then.
# A GIF of one pixel. It stands for a folder's images, any of which may be broken, in a trial request.
_PIXEL = {"type": "image_url", "image_url": "R0lGODlhAQABAIAAAP///wAAACwAAAAAAQABAAACAkQBADs="}
_COLOURS = {"forced": "cyan", "repaired": "green", "closing": "magenta"}
_NO_PROMPT = Failure(complete=False, error=UsageError("The prompt is empty: give it some text."))


def run(flags: Generate) -> Status:
    _check(flags)
    options = flags.call_options()
    options |= given(raw=flags.raw or None, logprobs=flags.logprobs or flags.show or None)
    if flags.source is not None:
        options["source"] = read_text(flags.source, newline="", encoding=flags.encoding)
    constraint, python_type = constraints.chosen(flags)
    if flags.tools is not None:
        options["tools"] = constraints.tools(flags.tools, read_text(flags.tools))
        options["tool_choice"] = flags.tool_choice or "auto"

    images = [Path(name) for name in flags.image or ()]
    reader = Reader(flags.field or (), flags.keep or (), flags.encoding, flags.quoted, flags.prompt, images)
    if flags.input is None:
        text, piped = _prompt(flags)
        prompt = [*images, *filter(str.strip, [text])] if images else text
        options |= given(source=options.get("source") or piped)
    else:
        total, rows = reader.count(flags.input), reader.rows(flags.input)
        firsts = [*islice(rows, 1)]
        rows = chain(firsts, rows)
        if firsts and (settings := firsts[0].settings):  # The command's own options win over the file's.
            constraint, options = constraint or settings.output, settings.options | options
    if flags.examples is not None:
        options["examples"] = flags.as_examples(reader.examples(flags.examples, constraint))
    file = None
    if flags.output is not None and flags.output != STDIN:
        from bytegate.cli.output import open_output  # It imports Pydantic, which few runs need.

        file, rows = open_output(
            flags.output, rows, flags.resume, reader.labels, constraint, python_type, options
        )

    with flags.load() as model:
        typed = constraint if python_type is not None and isinstance(constraint, JsonConstraint) else None
        job = Job(model, constraint, options, flags, typed)
        if flags.input is not None:
            # What would fail every row alike is raised here, once. A request that is not read never runs.
            shown = [*images, _PIXEL] if has_images(flags.input) else images
            model.start([{"role": "user", "content": [*shown, "."]}] if shown else ".", constraint, **options)
            return job.batch(rows, total, file)
        return job.whole(prompt) if flags.json or flags.logprobs or flags.tools else job.stream(prompt)


def _check(flags: Generate) -> None:
    """Refuses options that do not go together, or that would do nothing."""
    output = None if flags.output == STDIN else flags.output
    if flags.prompt == STDIN or not os.path.isdir(flags.input or ""):
        at_most_one(PROMPT=flags.prompt, input=flags.input)
    at_most_one(raw=flags.raw or None, system=flags.system)
    needs("--field", flags.field, "--input or --examples", flags.input or flags.examples)
    needs("--keep", flags.keep, "--input", flags.input)
    needs("--output", flags.output is not None, "--input", flags.input)
    needs("--resume", flags.resume, "--output FILE", output)
    needs("--tool-choice", flags.tool_choice, "--tools", flags.tools)
    needs("--nearest", flags.nearest, "--examples", flags.examples)
    prompts = STDIN if flags.input is None and flags.prompt in (None, STDIN) else flags.input
    one_stdin(*_files(flags), prompts)
    fix = "pipe in its text with < FILE, show it with --image, or run its rows with --input"
    refuse_file_name("PROMPT", flags.prompt, fix)
    if absent := [name for name in flags.image or () if not os.path.isfile(name)]:
        raise UsageError(f"--image {absent[0]} is no file: correct it, or give a folder to --input.")
    if output and flags.input and Path(output).resolve().is_relative_to(Path(flags.input).resolve()):
        raise UsageError(f"{output} would be read as part of --input {flags.input}: write it elsewhere.")
    if output and separator_of(output) and (flags.trace or flags.show_prompt):
        name = "--trace" if flags.trace else "--show-prompt"
        raise UsageError(f"{output} has no column for {name}: give --output a .jsonl file.")


def _files(flags: Generate) -> list[str | None]:
    return [flags.schema, flags.grammar, flags.tools, flags.examples, flags.source]


def _prompt(flags: Generate) -> tuple[str, str | None]:
    """The one prompt's text, and the piped part of it if that follows PROMPT."""
    if flags.prompt is None and sys.stdin.isatty():
        if flags.image:
            return "", None
        raise UsageError("There is no prompt: give it after MODEL, pipe it in, or use --input FILE.")
    text, piped = flags.prompt or "", ""
    if flags.prompt in (None, STDIN):
        text = read_text(STDIN, encoding=flags.encoding).removesuffix("\n")  # `echo` adds one.
    elif not (sys.stdin.isatty() or STDIN in _files(flags)):
        # A parent process may have left a pipe open that it never writes to.
        hint = threading.Timer(_PATIENCE_SECONDS, say, ["Waiting for piped text. For none, add < /dev/null."])
        hint.start()
        try:
            piped = read_text(STDIN, encoding=flags.encoding).removesuffix("\n")
        finally:
            hint.cancel()
    if piped.strip():
        return f"{text}\n\n{piped}", piped
    if not (text.strip() or flags.raw or flags.image):
        raise UsageError("The prompt is empty: give some text after MODEL, or pipe it in.")
    return text, None


@dataclass
class Job:
    """A loaded model, with what it is to write and what to show of that."""

    model: Model
    output: Constraint[Any] | None
    options: dict[str, Any]
    flags: Generate
    typed: JsonConstraint | None  # The output, if its values are a Python type's, which may change them.

    def stream(self, prompt: Any) -> Status:
        """Writes the text as it comes, and then a newline if it has none. Reasoning is a message."""
        is_held = self.flags.trace or self.typed  # Text and trace would run into each other.
        text, is_reasoning = "", False
        traced: list[Step] = []
        chunks: Iterator[Chunk[Any]] = self.model.stream(prompt, self.output, **self.options)
        if self.flags.show_prompt:  # A request that is not read never runs.
            say(self.model.start(prompt, self.output, **self.options).prompt_text, dim=True)
        try:
            for chunk in chunks:
                if self.flags.trace:
                    traced += chunk.steps
                    self._trace(chunk.steps)
                elif chunk.reasoning:
                    say(chunk.reasoning, end="", dim=True)
                    is_reasoning = True
                if is_reasoning and (chunk.text or chunk.result):
                    say("")
                    is_reasoning = False
                text += chunk.text
                write("" if is_held else chunk.text)
            if self.typed:
                text = self.typed.write(chunk.result.value)
        finally:
            if traced:
                say(_tally(traced))
            write((text if is_held else "") + ("\n" if text and not text.endswith("\n") else ""))
        if not text:
            write("\n")  # An empty output is still a line.
        if chunk.result.finish_reason == "closed":
            say("The tokens ran out or went round in a loop, so the output was closed early.")
        self._comment(chunk.result)
        return Status.OK

    def whole(self, prompt: Any) -> Status:
        *_, last = self.model.start(prompt, self.output, **self.options)
        write_json(self._record(last.result))
        self._comment(last.result)
        if last.result.error:
            raise last.result.error
        return Status.OK

    def batch(self, rows: Iterable[Row], total: int | None, file: "OutputFile | None") -> Status:
        """Writes a line for each row, in order. A bad row in a pipe ends the batch after those before it."""
        earlier, failed = (file.done, file.failed) if file else (0, 0)
        has_bar = sys.stderr.isatty() and not self.flags.no_progress
        # A row's random numbers follow from the seed and its place, which a prompt that fails at once keeps.
        skipped = 0 if self.options.get("seed") is None else earlier
        waiting: deque[Row] = deque()

        def prompts() -> Iterator[Any]:
            yield from repeat(None, skipped)
            for row in rows:
                waiting.append(row)
                yield row.prompt

        done, start = 0, time.perf_counter()
        results = islice(self.model.iter_batch(prompts(), self.output, **self.options), skipped, None)
        shown = with_progress(results, total, earlier) if has_bar else (result for result in results)
        try:
            with closing(shown):  # The bar must be gone before any message.
                for result in shown:
                    result = _NO_PROMPT if waiting[0].prompt is None else result
                    record = waiting[0].labels | self._record(result)
                    if file:
                        file.write(record, result)
                    else:
                        write_json(record)
                    self._comment(result, f"Line {waiting.popleft().labels['line']}: ")
                    done += 1
                    failed += result.error is not None
        except KeyboardInterrupt:
            rest = f" Line {waiting[0].labels['line']} is the first without one." if waiting else ""
            say(f"Interrupted after {count(done, 'result')}.{' Go on with --resume.' if file else rest}")
            raise
        if failed or has_bar or not done:
            faults = f'; {failed:,} failed{" in all" if earlier else ""}, and have an "error"'
            say(f"{count(done, 'result')} in {time.perf_counter() - start:.1f} s{faults if failed else ''}.")
        return Status.FAILED if failed else Status.OK

    def _comment(self, result: Result[Any], place: str = "") -> None:
        fields = result.fields if _has_remarks(result) else {}
        if where := ", ".join(pointer or "the value" for pointer in fields if fields[pointer].overruled):
            say(f"{place}The constraint overruled the model at {where}, so that may be wrong.")
        if self.flags.show:
            from rich.console import Console

            Console(stderr=True).print(result)

    def _record(self, result: Result[Any]) -> dict[str, Any]:
        """A result as JSON. It has a "value" only if that is valid, so that a failure is never a null."""
        record: dict[str, Any]
        if result.error:
            record = {"error": explain(result.error), "text": result.text}
        elif self.output is None or result.tool_calls:
            record = {"text": result.text}
        else:
            record = {"value": self._plain(result.value)}
        if odds := result.probabilities:
            record["probabilities"] = [{"value": self._plain(v), "probability": odds[v]} for v in odds]
        if result.source or self.options.get("logprobs") or _has_remarks(result):
            record["fields"] = {pointer: _facts(field) for pointer, field in result.fields.items()}
        if result.reasoning:
            record["reasoning"] = result.reasoning
        if "tools" in self.options:
            calls = result.tool_calls
            record["tool_calls"] = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in calls]
        record |= {"finish_reason": result.finish_reason, "usage": asdict(result.usage)}
        if self.flags.show_prompt:
            record["prompt_text"] = result.prompt_text
        if self.flags.trace:
            record["trace"] = [self._step(step) for step in result.steps]
        return record

    def _plain(self, value: Any) -> Any:
        return json.loads(self.typed.write(value)) if self.typed else value

    def _step(self, step: Step) -> dict[str, Any]:
        def token(id: int) -> dict[str, Any]:
            return {"id": id, "text": self.model.vocab[id].decode(errors="backslashreplace")}

        refused = None if step.refused is None else token(step.refused)
        return token(step.token) | {"source": step.source, "refused": refused} | given(logprob=step.logprob)

    def _trace(self, steps: list[Step]) -> None:
        for step in steps:
            line = f"{step.source:<8}{step.token:>7}  {spell(self.model.vocab[step.token])}"
            if step.refused is None:
                say(line, fg=_COLOURS.get(step.source))
            else:
                say(f"{line:<38}  refused {spell(self.model.vocab[step.refused])}", fg="yellow")


def _facts(field: Field) -> dict[str, Any]:
    marks = given(overruled=field.overruled or None, repaired=field.repaired or None)
    return given(span=field.span, confidence=field.confidence) | marks


def _has_remarks(result: Result[Any]) -> bool:
    """Whether a field was overruled or repaired. The steps tell sooner than the fields, which are lazy."""
    has_any = any(step.overruled or step.source == "repaired" for step in result.steps)
    return has_any and bool(result.fields)


def _tally(steps: list[Step]) -> str:
    sources = ", ".join(f"{number} {source}" for source, number in Counter(s.source for s in steps).items())
    refused = count(sum(step.refused is not None for step in steps), "time")
    return f"{count(len(steps), 'token')}: {sources}. The model's first choice was refused {refused}."
