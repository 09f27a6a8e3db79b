"""Running a loaded model for `generate`: a stream of text, one result as JSON, or a batch of them."""

import json
import sys
import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice, repeat
from typing import Any

from bytegate.cli.output import OutputFile
from bytegate.cli.rows import Row
from bytegate.cli.terminal import Status, count, explain, say, spell, write, write_json
from bytegate.decoding.transcript import Step
from bytegate.model import Model
from bytegate.requests.results import Chunk, Failure, Field, Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError

_COLOURS = {"forced": "cyan", "repaired": "green", "closing": "magenta"}
_NO_PROMPT = Failure(complete=False, error=UsageError("The prompt is empty: give it some text."))


@dataclass
class Run:
    model: Model
    output: Constraint[Any] | None
    options: dict[str, Any]
    show: bool
    trace: bool
    show_prompt: bool
    is_typed: bool  # The value is an instance of a Python type, whose validators may have changed it.

    def stream(self, prompt: str) -> Status:
        """The text as it comes, and then a newline if it has none. Reasoning is a message."""
        held = self.trace or self.is_typed  # Text and trace would run into each other.
        texts: list[str] = []
        steps: list[Step] = []
        reasoning = False
        chunks: Iterator[Chunk[Any]] = self.model.stream(prompt, self.output, **self.options)
        if self.show_prompt:  # A request that is not read never runs.
            ids = self.model.start(prompt, self.output, **self.options).prompt
            say(self.model.vocab.decode(ids, special=True), dim=True)
        try:
            for chunk in chunks:
                if self.trace:
                    steps += chunk.steps
                    for step in chunk.steps:
                        self._show(step)
                elif chunk.reasoning:
                    say(chunk.reasoning, end="", dim=True)
                    reasoning = True
                if reasoning and (chunk.text or chunk.result):
                    say("")
                    reasoning = False
                if chunk.text:
                    texts.append(chunk.text)
                    write("" if held else chunk.text)
                if chunk.result and self.output and self.is_typed:
                    texts = [self.output.write(chunk.result.value)]
        finally:
            if self.trace and steps:
                say(_tally(steps))
            text = "".join(texts)
            write((text if held else "") + ("\n" if text and not text.endswith("\n") else ""))
        if not texts:
            write("\n")  # An empty output is still a line.
        if chunk.result and chunk.result.finish_reason == "closed":
            say("The tokens ran out or went round in a loop, so the output was closed early.")
        self._comment(chunk.result)
        return Status.OK

    def whole(self, prompt: str) -> Status:
        chunks = self.model.start(prompt, self.output, **self.options)
        result = next(chunk.result for chunk in chunks if chunk.result)
        write_json(self._record(result))
        self._comment(result)
        if result.error:
            raise result.error
        return Status.OK

    def batch(
        self, rows: Iterable[Row], total: int | None, file: OutputFile | None, progress: bool
    ) -> Status:
        """A line for each row, in order. A bad row from a pipe ends the batch after those before it."""
        earlier, failed = (file.done, file.failed) if file else (0, 0)
        # A row's random numbers follow from the seed and its place, which a prompt that fails at once keeps.
        skipped = 0 if self.options.get("seed") is None else earlier
        waiting: deque[Row] = deque()

        def prompts() -> Iterator[Any]:
            yield from repeat(None, skipped)
            for row in rows:
                waiting.append(row)
                yield row.prompt

        # What would fail every row alike is raised here, once. A request that is not read never runs.
        self.model.start(".", self.output, **self.options)
        done, start = 0, time.perf_counter()
        results: Iterator[Result[Any]] = self.model.iter_batch(prompts(), self.output, **self.options)
        try:
            with closing(_with_bar(islice(results, skipped, None), earlier, total, progress)) as shown:
                for result in shown:
                    result = _NO_PROMPT if waiting[0].prompt is None else result
                    record = waiting[0].labels | self._record(result)
                    if file:
                        file.write(record, result)
                    else:
                        write_json(record)
                    self._comment(result, f"Line {waiting.popleft().labels['line']}: ")
                    done, failed = done + 1, failed + (result.error is not None)
        except KeyboardInterrupt:
            rest = f" Line {waiting[0].labels['line']} is the first without one." if waiting else ""
            say(f"Interrupted after {count(done, 'result')}.{' Go on with --resume.' if file else rest}")
            raise
        if failed or progress or not done:
            faults = f'; {failed:,} failed{" in all" * bool(earlier)}, and have an "error"' if failed else ""
            say(f"{count(done, 'result')} in {time.perf_counter() - start:.1f} s{faults}.")
        return Status.FAILED if failed else Status.OK

    def _comment(self, result: Result[Any] | None, place: str = "") -> None:
        fields = result.fields if result and _has_remarks(result) else {}
        if where := ", ".join(pointer or "the value" for pointer in fields if fields[pointer].overruled):
            say(f"{place}The constraint overruled the model at {where}, so that may be wrong.")
        if self.show and result:
            from rich.console import Console

            Console(stderr=True).print(result)

    def _record(self, result: Result[Any]) -> dict[str, Any]:
        """It has a "value" only if that is valid, so that a failure cannot pass for a null."""
        record: dict[str, Any]
        if result.error:
            record = {"error": explain(result.error), "text": result.text}
        elif self.output is None or result.tool_calls:
            record = {"text": result.text}
        else:
            record = {"value": self._plain(result.value)}
        if result.probabilities:
            record["probabilities"] = [
                {"value": self._plain(value), "probability": odds}
                for value, odds in result.probabilities.items()
            ]
        if result.source or self.options.get("logprobs") or _has_remarks(result):
            record["fields"] = {pointer: _facts(field) for pointer, field in result.fields.items()}
        if result.reasoning:
            record["reasoning"] = result.reasoning
        if "tools" in self.options:
            calls = result.tool_calls
            record["tool_calls"] = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in calls]
        record |= {"finish_reason": result.finish_reason, "usage": asdict(result.usage)}
        if self.show_prompt:
            record["prompt_text"] = result.prompt_text
        if self.trace:
            record["trace"] = [
                {
                    **self._token(token),
                    "source": source,
                    "refused": None if best is None else self._token(best),
                }
                | ({} if logprob is None else {"logprob": logprob})
                for token, source, best, _, logprob, _ in result.steps
            ]
        return record

    def _plain(self, value: Any) -> Any:
        return json.loads(self.output.write(value)) if self.output and self.is_typed else value

    def _token(self, token: int) -> dict[str, Any]:
        return {"id": token, "text": self.model.vocab[token].decode(errors="backslashreplace")}

    def _show(self, step: Step) -> None:
        vocab = self.model.vocab
        line = f"{step.source:<8}{step.token:>7}  {spell(vocab[step.token])}"
        if step.refused is not None:
            say(f"{line:<38}  refused {spell(vocab[step.refused])}", fg="yellow")
        else:
            say(line, fg=_COLOURS.get(step.source))


def _facts(field: Field) -> dict[str, Any]:
    facts: dict[str, Any] = {"span": field.span, "confidence": field.confidence}
    facts |= {"overruled": field.overruled or None, "repaired": field.repaired or None}
    return {name: fact for name, fact in facts.items() if fact is not None}


def _has_remarks(result: Result[Any]) -> bool:
    """The steps tell sooner than the fields, which must first be made."""
    has_any = any(step.overruled or step.source == "repaired" for step in result.steps)
    return has_any and bool(result.fields)


def _tally(steps: list[Step]) -> str:
    sources = ", ".join(f"{number} {source}" for source, number in Counter(s.source for s in steps).items())
    refused = count(sum(step.refused is not None for step in steps), "time")
    return f"{count(len(steps), 'token')}: {sources}. The model's first choice was refused {refused}."


def _with_bar(
    results: Iterator[Result[Any]], earlier: int, total: int | None, wanted: bool
) -> Generator[Result[Any]]:
    """The results, under a bar that steps aside while each is written, as stdout may be the same screen."""
    if not wanted:
        yield from results
        return
    from rich import progress
    from rich.console import Console

    columns = [progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()]
    columns += [progress.TimeRemainingColumn()] if total else []
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=total, completed=earlier)
        for result in results:
            bar.advance(task)
            if sys.stdout.isatty():
                bar.stop()
            yield result
            bar.start()
