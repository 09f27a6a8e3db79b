"""One request in flight: its job's tokens become chunks, and in the end a result."""

from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from bytegate.chat import Reply, Turn
from bytegate.decoding.job import Job
from bytegate.decoding.scheduler import Scheduler
from bytegate.results import Chunk, Failure, Result, Usage
from bytegate_grammars.errors import BytegateError, GenerationError, Truncated

_OR_CLOSE = ", or pass on_limit='close' to get a valid but shortened value"
_MOST_HELD_RESULTS = 1024  # Finished, but behind an unfinished one.


class Generation:
    """Iterate it, with `for` or `async for`, to run it. A failure is the last chunk's `result.error`."""

    def __init__(self, turn: Turn, job: Job, scheduler: Scheduler, room: int) -> None:
        self.job = job
        self._turn, self._scheduler, self._room = turn, scheduler, room
        self._reader = turn.reader()
        self._texts: list[str] = []

    def __iter__(self) -> Generator[Chunk[Any], None, None]:
        with closing(self._polls()) as polls:
            for chunk in polls:
                if chunk is None:
                    self._scheduler.step(self.job)
                else:
                    yield chunk

    async def __aiter__(self) -> AsyncGenerator[Chunk[Any], None]:
        with closing(self._polls()) as polls:
            for chunk in polls:
                if chunk is None:
                    await self._scheduler.astep()
                else:
                    yield chunk

    def _polls(self) -> Generator[Chunk[Any] | None, None, None]:
        """The chunks, with None wherever the model must run first."""
        self.job.read = self.job.read or 0
        try:
            self._scheduler.submit(self.job)
            chunk = None
            while chunk is None or chunk.result is None:
                yield (chunk := self.poll())
        finally:
            self.job.cancelled = True

    def poll(self) -> Chunk[Any] | None:
        """What the job has released since the last call, if anything."""
        job = self.job
        done = job.done  # Before the steps: another thread may be adding the last of them.
        steps = job.steps[job.read or 0 : job.released]
        if not (steps or done):
            return None
        job.read = (job.read or 0) + len(steps)
        tokens = [step.token for step in steps]
        if done and job.finish_reason in ("stop", "closed"):
            tokens.append(min(job.matcher.table.eos_ids))
        delta = self._reader.read(tokens)
        self._texts.append(delta.text)
        result = self._result() if done else None
        so_far = partial(_partial, self._turn, self._texts, len(self._texts))
        return Chunk(delta.text, delta.reasoning, delta.tool_calls, steps, result, so_far)

    def _result(self) -> Result[Any]:
        job, error = self.job, self.job.error
        if error is None and job.finish_reason is None:
            error = GenerationError("This output was cancelled, and cannot go on: start a new one.")
        reply: Reply | None = None
        if error is None and job.finish_reason != "length":
            try:
                reply = self._reader.reply(complete=True)
            except Exception as refusal:  # The user's own validators run here.
                error = refusal
        reply = reply or self._reader.reply(complete=False)
        if job.finish_reason == "length":
            limit = "max_tokens" if job.max_tokens < self._room else "n_ctx, which the prompt shares"
            error = Truncated(
                f"The output was not finished after {job.max_tokens:,} tokens, at {reply.text[-40:]!r}: "
                f"raise {limit}{'' if reply.format else _OR_CLOSE}.",
                reply.text,
                _partial(self._turn, self._texts, len(self._texts)),
            )
        steps = job.steps[: job.released]
        usage = Usage(
            prompt_tokens=len(job.prompt),
            completion_tokens=len(steps),
            cached_tokens=min(job.reused or 0, len(job.prompt)),
            forced_tokens=sum(step.source == "forced" for step in steps),
        )
        kind = Result if error is None else Failure
        return kind(**vars(reply), finish_reason=job.finish_reason, usage=usage, steps=steps, error=error)


def _partial(turn: Turn, texts: list[str], count: int) -> Any:
    text = "".join(texts[:count])
    return text if turn.output is None else turn.output.partial(text)


def run_batch(requests: Iterable[Generation | BytegateError], scheduler: Scheduler) -> Iterator[Result[Any]]:
    """The results in order. Requests are read only as slots come free."""
    source = enumerate(requests)
    running: dict[int, Generation] = {}
    finished: dict[int, Result[Any]] = {}
    position, exhausted = 0, False
    try:
        while running or finished or not exhausted:
            for index in [index for index, generation in running.items() if generation.job.done]:
                chunk = running.pop(index).poll()
                assert chunk is not None and chunk.result is not None
                finished[index] = chunk.result
            has_room = len(running) < scheduler.runtime.n_slots and len(finished) < _MOST_HELD_RESULTS
            if position in finished:
                yield finished.pop(position)
                position += 1
            elif exhausted or not has_room:
                scheduler.step(running[position].job)
            elif (item := next(source, None)) is None:
                exhausted = True
            elif isinstance(item[1], Generation):
                running[item[0]] = item[1]
                scheduler.submit(item[1].job)
            else:
                finished[item[0]] = Failure(complete=False, error=item[1])
    finally:
        for generation in running.values():
            generation.job.cancelled = True
