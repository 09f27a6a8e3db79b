"""A `Generation` runs a request, and turns its tokens into chunks. The last chunk has the result.

`Model`, the wire formats and the command all read these chunks. Batches and stop strings are here too.
"""

import math
import sys
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, islice
from typing import Any, TypeVar

from bytegate.chat import CallDelta, Delta, Reader, Reply
from bytegate.chat.wording import tags_of
from bytegate.decoding.streams import Polls, Stream, Wait, blocking
from bytegate.decoding.transcript import FinishReason, Step
from bytegate.requests.preparing import Request
from bytegate.requests.results import Chunk, Failure, Result, Usage, Written
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import BytegateError, Option, Repeating, Truncated
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.quotes import Quoting

T = TypeVar("T")

_LOOK_AHEAD = 1024  # Rows of a batch that may be begun past the first unfinished one. Their results are held.
_LOOK_AHEAD_WITH_IMAGES = 4  # To begin such a row takes seconds, in which no other row of the batch goes on.
_SHOWN_END = 40  # Characters of an unfinished output in its error: enough to find the place.


class Generation(Stream[Chunk[Any]]):
    """Iterate it, with `for` or `async for`, to run it. A failure is the last chunk's `result.error`."""

    def __init__(self, request: Request, index: int = 0) -> None:
        """`index` is its place in a batch."""
        self._request, self._scheduler, self._task = request, request.scheduler, request.task(index)
        self._transcript, self._table = self._task.transcript, request.matcher.table
        self._turn = request.turn.without_output or request.turn
        self._reader = self._turn.reader()
        self._stop = StopStrings(request.stop) if request.stop else None
        self._steps: list[Step] = []
        self._texts: list[str] = []
        self._partials = _Partials(request.turn.output, self._texts)

    @property
    def prompt(self) -> list[int]:
        """The ids that the model reads before its output. Those of an image's cells are negative."""
        return self._turn.prompt

    @property
    def prompt_text(self) -> str:
        """The same as text, with `[image]` for each run of an image's cells."""
        pieces, runs = self._table.pieces, groupby(self.prompt, lambda token: token < 0)
        texts = (b"[image]" if is_image else b"".join(map(pieces.__getitem__, run)) for is_image, run in runs)
        return b"".join(texts).decode(errors="replace")

    def sibling(self, index: int) -> "Generation":
        """The same request again, with random numbers of its own."""
        return Generation(self._request, index)

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        self._task.cancel()

    def reader(self) -> Reader:
        """One more reader for its tokens, from their start."""
        return self._turn.reader()

    def encode_images(self) -> None:
        """Runs the prompt's images through the projector, once. It takes seconds; `cancel` ends it early."""
        task, vision = self._task, self._request.vision
        try:
            if vision:
                vision.encode(self.prompt, lambda: task.done)
        except BytegateError as error:
            task.fail(error)

    def polls(self, whole: bool = False) -> Polls[Chunk[Any]]:
        """Yields each chunk, and a `Wait` whenever the scheduler must run before there is another.

        With `whole`, chunks may be put off until the end, which is cheaper.
        """
        try:
            self.encode_images()
            self._scheduler.submit(self._task)
            while True:
                chunk = self._poll(whole)
                yield chunk or Wait(self._scheduler, self._task)
                if chunk and chunk.result:
                    return
        finally:
            self.cancel()

    def _poll(self, whole: bool) -> Chunk[Any] | None:
        """A chunk of the steps that have become final since the last, or None if there is nothing new."""
        task = self._task
        done = task.done  # Before the steps: another thread may be adding the last of them.
        steps = task.take_steps() if done or self._stop or not whole else []
        if not (steps or done):
            return None
        answer = self._request.turn.answer
        if answer and self._turn is not answer and self._transcript.prompt is answer.prompt:
            # The model began no tool call, so a policy has switched to the prompt for the answer.
            self._turn, self._reader = answer, answer.reader()
            self._reader.read(step.token for step in self._steps)
        reason = task.finish_reason if done else None
        count = len(self._steps)
        delta = self._read(steps, is_whole=reason in ("stop", "closed"), is_last=done)
        self._texts.append(delta.text)
        result = None
        if self._stop and self._stop.hit is not None:
            self.cancel()
            result = self._result(Reply("".join(self._texts), self._reader.reply(False).reasoning), "stop")
        elif done:
            result = self._ended(reason)
        so_far = partial(self._partials.after, len(self._texts))
        return Chunk(delta.text, delta.reasoning, delta.tool_calls, self._steps[count:], result, so_far)

    def _read(self, steps: list[Step], is_whole: bool, is_last: bool) -> Delta:
        """The text, reasoning and calls that new steps add, up to any stop string."""
        stop, tokens = self._stop, [step.token for step in steps]
        if is_whole:  # A stop token is no step, but the reader needs one to give what it holds back.
            tokens.append(min(self._table.eos_ids))
        if stop is None:
            self._steps += steps
            return self._reader.read(tokens)
        text, reasoning, calls = "", "", list[CallDelta]()
        for index, token in enumerate(tokens):  # One by one, since those after a stop string do not count.
            delta = self._reader.read([token])
            self._steps += steps[index : index + 1]
            text, reasoning = text + stop.feed(delta.text), reasoning + delta.reasoning
            if stop.hit is not None:
                break
            if delta.tool_calls:  # Once a call has begun, no stop string may end the reply.
                text, calls = text + stop.release(), calls + delta.tool_calls
        return Delta(text + stop.release() if is_last else text, reasoning, calls)

    def _ended(self, reason: FinishReason | None) -> Result[Any]:
        """The result of a task that is done. The reader parses and validates the value here."""
        error = self._task.error
        if error is None and reason != "length":
            try:
                return self._result(self._reader.reply(complete=True), reason)
            except Exception as refusal:  # The user's own validators run here.
                error = refusal
        reply = self._reader.reply(complete=False)
        return self._result(reply, reason, _without_frames(error) if error else self._truncated(reply))

    def _truncated(self, reply: Reply) -> Truncated:
        count, repeated = len(self._steps), self._transcript.repeated
        so_far = reply.text, self._partials.after(len(self._texts))
        close: list[Any] = ["."]
        if not reply.format:  # A tool call is never shortened.
            close = [", or pass ", Option("on_limit", "close"), " to get a valid but shortened value."]
        if repeated is not None:
            what = f"The model keeps repeating {excerpt(repeated.decode(errors='replace'), 80)}. "
            fixes: list[Any] = ["Bound the length, set ", Option("repeat_penalty", 1.1)]
            fixes += [", reword the prompt, pass ", Option("allow_repeats", True), " if that is meant"]
            return Repeating([what, *fixes, *close], *so_far)
        limit: list[Any] = [Option("max_tokens")]
        if count < self._request.max_tokens:
            limit = [Option("n_ctx"), ", which the prompt shares"]
        last = b"".join(self._table.pieces[step.token] for step in self._steps[-_SHOWN_END:])
        end = last.decode(errors="ignore")[-_SHOWN_END:]
        what = f"The output was not finished after {count:,} tokens, at {end!r}: raise "
        return Truncated([what, *limit, *close], *so_far)

    def _result(
        self, reply: Reply, reason: FinishReason | None, error: BaseException | None = None
    ) -> Result[Any]:
        steps, prompt, pieces = self._steps, self.prompt, self._table.pieces
        forced = sum(step.source == "forced" for step in steps)
        cached = min(self._transcript.logits.reused or 0, len(prompt))
        common: dict[str, Any] = vars(reply) | {
            "finish_reason": reason,
            "stop_string": self._stop and self._stop.hit,
            "usage": Usage(len(prompt), len(steps), cached, forced),
            "steps": steps,
            "prompt": list(map(int, prompt)),  # A cell itself would keep its image's embeddings.
            "prompt_text": self.prompt_text,
        }
        output, constraint = self._turn.output, self._request.constraint
        if error is not None:
            return Failure(**common, error=error)
        if output is None or reply.tool_calls:
            return Result(**common)
        spans: dict[str, tuple[int, int]] = {}
        if isinstance(constraint, Quoting):
            spans, common["source"] = constraint.spans(reply.text), constraint.source.text
        odds = self._transcript.probabilities if reason == "stop" else None
        if odds:
            tags = tags_of(output)
            common["probabilities"] = _by_option(odds, tags.members if tags else output.labels)
            odds = {"[]": math.prod(1 - each for each in odds.values())} | odds  # For an empty set of tags.
        written = Written([pieces[step.token] for step in steps], output.is_json, spans, odds or {})
        return Result(**common, _written=written)


def _by_option(odds: dict[str, float], options: dict[str, Any]) -> dict[Any, float]:
    """The odds by option, likeliest first. An unhashable option, such as a list, is known by its text."""
    summed = Counter[Any]()
    for text, option in options.items():
        summed[option if isinstance(option, Hashable) else text] += odds[text]  # type: ignore[assignment]
    return dict(summed.most_common())


def _without_frames(error: BaseException) -> BaseException:
    """Drops the traceback of one of our errors, which would keep a failed row's logits and grammar alive."""
    cause: BaseException | None = error if isinstance(error, BytegateError) else None
    while cause and cause.__traceback__:
        cause = cause.with_traceback(None).__context__
    return error


class _Partials:
    """The values so far. Asked for in order, as a stream's reader does, each text is parsed once."""

    def __init__(self, output: Constraint[Any] | None, texts: list[str]) -> None:
        self._output, self._texts = output, texts
        self._read = output.partial_reader() if output else None
        self._count = 0

    def after(self, count: int) -> Any:
        """The partial value that the first `count` texts spell."""
        if self._read is None or count < self._count:
            text = "".join(self._texts[:count])
            return text if self._output is None else self._output.partial(text)
        start, self._count = self._count, count
        return self._read("".join(self._texts[start:count]))


def merged(sources: Iterable[Polls[T] | None], width: int) -> Polls[T]:
    """The items of all sources, run `width` at a time so that they share the model's passes.

    While any is running, a None among the sources holds the next one back for a round.
    """
    waiting, running = iter(sources), list[Polls[T]]()
    try:
        while True:
            for source in islice(waiting, width - len(running)):
                if source is None:
                    break
                running.append(source)
            if not running:
                return
            waits, count = [], len(running)
            for polls in running.copy():
                item = next(polls, None)
                if item is None:
                    running.remove(polls)
                elif isinstance(item, Wait):
                    waits.append(item)
                else:
                    yield item
            if len(waits) == count:
                yield waits[0]
    finally:
        for polls in running:
            polls.close()


def run_batch(rows: Iterable[Generation | BytegateError], width: int) -> Iterator[Result[Any]]:
    """The results in order, `width` at a time. If `rows` raises, the results before that come first."""
    finished: dict[int, Result[Any]] = {}
    position, failures = 0, []

    def sources() -> Iterator[Polls[tuple[int, Result[Any]]] | None]:
        try:
            for index, row in enumerate(rows):
                yield _numbered_result(index, row)
                has_image = isinstance(row, Generation) and min(row.prompt) < 0
                look_ahead = _LOOK_AHEAD_WITH_IMAGES if has_image else _LOOK_AHEAD
                while index + 1 - position >= look_ahead:
                    yield None
        except Exception as error:
            failures.append(error)

    with closing(blocking(merged(sources(), width))) as results:
        for index, result in results:
            finished[index] = result
            while position in finished:
                yield finished.pop(position)
                position += 1
    if failures:
        raise failures.pop()


def _numbered_result(index: int, row: Generation | BytegateError) -> Polls[tuple[int, Result[Any]]]:
    if isinstance(row, BytegateError):
        yield index, Failure(complete=False, error=row)
        return
    with closing(row.polls(whole=True)) as polls:
        for event in polls:
            if isinstance(event, Wait):
                yield event
            elif event.result:
                yield index, event.result


def with_progress(results: Iterable[T], total: int | None, done: int = 0) -> Generator[T, None, None]:
    """The results, under a bar on stderr that steps aside for each, as stdout may be the same screen."""
    from rich import progress
    from rich.console import Console

    columns = [progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()]
    columns += [progress.TimeRemainingColumn()] if total else []
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, transient=console.is_terminal, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        for result in results:
            bar.advance(task)
            if sys.stdout.isatty():
                bar.stop()
            yield result
            bar.start()


class StopStrings:
    """Passes text on up to the first stop string to be completed, however the text is split.

    With the stop "ab", feeding "xa" gives "x", and then "c" gives "ac" while "b" gives "".
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.hit: str | None = None
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.hit = text[start:end]
            return text[:start]
        safe = min(_start_of_unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """What was held back. From now on all text passes."""
        held, self._held, self._stops = self._held, "", ()
        return held


def _start_of_unfinished(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
