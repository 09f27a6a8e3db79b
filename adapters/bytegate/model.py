"""`load`, and the `Model` that it gives. Each method is a thin layer over one stream of chunks.

Each has three overloads, so that type checkers know the value: for a class or a constraint, for any other
type, such as a `Literal`, and for the rest, such as a schema.
"""

import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from itertools import repeat, zip_longest
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast, overload

from typing_extensions import TypeForm

from bytegate import agent
from bytegate.agent import Run
from bytegate.chat import ChatFormat
from bytegate.decoding.runtime import Runtime
from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.streams import Polls, awaiting, blocking, in_thread
from bytegate.matching.vocabulary import Vocabulary
from bytegate.requests.generation import Generation, run_batch, with_progress
from bytegate.requests.options import BatchOptions, Options, RunOptions
from bytegate.requests.preparing import Backend, Preparer, Prompt
from bytegate.requests.results import Chunk, Result
from bytegate.runtimes.loading import Vision, open_model
from bytegate_grammars.constraint import Output
from bytegate_grammars.errors import BytegateError, UsageError
from bytegate_grammars.types import as_constraint

if TYPE_CHECKING:
    from bytegate.labelled.evaluation import Report

T = TypeVar("T")
Prompts = Iterable[Prompt]
Results = Iterator[Result[T]]
Chunks = Generator[Chunk[T], None, None]
AsyncChunks = AsyncGenerator[Chunk[T], None]


class Model:
    """A language model that writes only what a constraint allows. Made by `load`; safe across threads."""

    def __init__(
        self,
        runtime: Runtime,
        vocab: Vocabulary,
        chat_template: str | None = None,
        batch_runtime: Callable[[], Runtime] | None = None,
        schedule: Callable[[Runtime], Scheduler] = Scheduler,
        vision: Vision | None = None,
    ) -> None:
        self.vocab, self.n_ctx = vocab, runtime.n_ctx
        self.chat_format = ChatFormat(chat_template or vocab.chat_template, vocab, vision)
        self._backends = [Backend(schedule(runtime), vocab.table, vision)]  # A first batch may add another.
        self._batch_runtime, self._schedule, self._vision = batch_runtime, schedule, vision
        self._lock = threading.Lock()

    @overload
    def __call__(self, prompt: Prompt, output: Output[T], **opts: Unpack[Options]) -> T: ...
    @overload
    def __call__(self, prompt: Prompt, output: TypeForm[T], **opts: Unpack[Options]) -> T: ...
    @overload
    def __call__(self, prompt: Prompt, output: Any, **opts: Unpack[Options]) -> Any: ...
    def __call__(self, prompt: Prompt, output: object, **options: Any) -> Any:
        """The value that the model writes: `model("Ana is 31.", Person)` is a `Person`."""
        if options.get("tools"):
            raise UsageError("A call of a tool has no value: use model.chat(prompt, tools=..., output=...).")
        return self.generate(prompt, as_constraint(output), **options).value

    @overload
    def generate(self, prompt: Prompt, output: Output[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    def generate(self, prompt: Prompt, output: TypeForm[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    def generate(self, prompt: Prompt, output: Any = None, **opts: Unpack[Options]) -> Result[Any]: ...
    def generate(self, prompt: Prompt, output: object = None, **options: Any) -> Result[Any]:
        """The value with its text, tokens and usage. Without an `output`, the text is free."""
        *_, last = blocking(_raising(self.start(prompt, output, **options).polls(whole=True)))
        return cast(Result[Any], last.result)

    @overload
    def chat(self, messages: Prompt, *, output: Output[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    def chat(self, messages: Prompt, *, output: TypeForm[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    def chat(self, messages: Prompt, *, output: Any = None, **opts: Unpack[Options]) -> Result[Any]: ...
    def chat(self, messages: Prompt, *, output: object = None, **options: Any) -> Result[Any]:
        """The model's next turn: text, calls of `tools`, or an `output`, with any reasoning apart."""
        return self.generate(messages, output, **options)

    @overload
    def stream(self, prompt: Prompt, output: Output[T], **opts: Unpack[Options]) -> Chunks[T]: ...
    @overload
    def stream(self, prompt: Prompt, output: TypeForm[T], **opts: Unpack[Options]) -> Chunks[T]: ...
    @overload
    def stream(self, prompt: Prompt, output: Any = None, **opts: Unpack[Options]) -> Chunks[Any]: ...
    def stream(self, prompt: Prompt, output: object = None, **options: Any) -> Chunks[Any]:
        """Chunks whose text is never taken back. Dropping or closing the stream frees the model."""
        return blocking(_raising(self.start(prompt, output, **options).polls()))

    def start(
        self,
        prompt: Prompt,
        output: object = None,
        *,
        group: object = None,
        encode_images: bool = True,
        **options: Unpack[Options],
    ) -> Generation:
        """A stream, for `for` or `async for`, that ends in a failed result where `stream` would raise.

        Streams with the same `group` share one turn in the scheduler. With `encode_images=False`, that
        slow step is left to the stream's first poll, which must then not run in an event loop.
        """
        preparer = Preparer(self.chat_format, self._backends[0], options, group)
        generation = Generation(preparer.prepare(prompt, output))
        if encode_images:
            generation.encode_images()
        return generation

    @overload
    def batch(self, prompts: Prompts, output: Output[T], **opts: Unpack[BatchOptions]) -> list[Result[T]]: ...
    @overload
    def batch(
        self, prompts: Prompts, output: TypeForm[T], **opts: Unpack[BatchOptions]
    ) -> list[Result[T]]: ...
    @overload
    def batch(
        self, prompts: Prompts, output: Any = None, **opts: Unpack[BatchOptions]
    ) -> list[Result[Any]]: ...
    def batch(self, prompts: Prompts, output: object = None, **options: Any) -> list[Result[Any]]:
        """A result for each prompt, in order. `output` is one constraint, or a list with one for each."""
        return list(self.iter_batch(prompts, output, **options))

    @overload
    def iter_batch(self, prompts: Prompts, output: Output[T], **opts: Unpack[BatchOptions]) -> Results[T]: ...
    @overload
    def iter_batch(
        self, prompts: Prompts, output: TypeForm[T], **opts: Unpack[BatchOptions]
    ) -> Results[T]: ...
    @overload
    def iter_batch(
        self, prompts: Prompts, output: Any = None, **opts: Unpack[BatchOptions]
    ) -> Results[Any]: ...
    def iter_batch(
        self, prompts: Prompts, output: object = None, *, progress: bool = False, **options: Any
    ) -> Results[Any]:
        """`batch`, reading prompts and yielding results as it goes."""
        backend = self._batch_backend()
        preparer = Preparer(self.chat_format, backend, cast(Options, options))

        def start(index: int, prompt: Prompt, output: object) -> Generation | BytegateError:
            try:
                return Generation(preparer.prepare(prompt, output), index)
            except BytegateError as error:
                return error

        rows = (start(index, *pair) for index, pair in enumerate(_pairs(prompts, output)))
        results = run_batch(rows, backend.scheduler.runtime.n_slots)
        total = len(prompts) if isinstance(prompts, Sized) else None
        return with_progress(results, total) if progress else results

    def evaluate(
        self,
        rows: Iterable[tuple[Any, Any]],
        output: object,
        *,
        normalize: Callable[[str], str] | None = None,
        **options: Unpack[BatchOptions],
    ) -> "Report":
        """How often each field is right, on pairs of a text and its value. No row is its own example.

        Strings are compared without their layout and typography, and after `normalize`.
        """
        from bytegate.labelled.evaluation import evaluate

        return evaluate(self.batch, rows, output, normalize, options)

    @overload
    def run(self, messages: Prompt, *, output: Output[T], **opts: Unpack[RunOptions]) -> Run[T]: ...
    @overload
    def run(self, messages: Prompt, *, output: TypeForm[T], **opts: Unpack[RunOptions]) -> Run[T]: ...
    @overload
    def run(self, messages: Prompt, *, output: Any = None, **opts: Unpack[RunOptions]) -> Run[Any]: ...
    def run(
        self, messages: Prompt, *, output: object = None, max_turns: int = 10, **options: Any
    ) -> Run[Any]:
        """Runs the `tools` that the model calls, until it answers. The result also has the `messages`."""
        return agent.run(self, messages, max_turns, {**options, "output": output})

    @overload
    async def agenerate(self, prompt: Prompt, output: Output[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    async def agenerate(self, prompt: Prompt, output: TypeForm[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    async def agenerate(self, prompt: Prompt, output: Any = None, **opts: Unpack[Options]) -> Result[Any]: ...
    async def agenerate(self, prompt: Prompt, output: object = None, **options: Any) -> Result[Any]:
        """`generate`, for asyncio."""
        generation = await in_thread(self.start, prompt, output, **options)
        *_, last = [chunk async for chunk in awaiting(_raising(generation.polls(whole=True)))]
        return cast(Result[Any], last.result)

    @overload
    async def achat(self, messages: Prompt, *, output: Output[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    async def achat(self, messages: Prompt, *, output: TypeForm[T], **opts: Unpack[Options]) -> Result[T]: ...
    @overload
    async def achat(
        self, messages: Prompt, *, output: Any = None, **opts: Unpack[Options]
    ) -> Result[Any]: ...
    async def achat(self, messages: Prompt, *, output: object = None, **options: Any) -> Result[Any]:
        """`chat`, for asyncio."""
        return await self.agenerate(messages, output, **options)

    @overload
    def astream(self, prompt: Prompt, output: Output[T], **opts: Unpack[Options]) -> AsyncChunks[T]: ...
    @overload
    def astream(self, prompt: Prompt, output: TypeForm[T], **opts: Unpack[Options]) -> AsyncChunks[T]: ...
    @overload
    def astream(self, prompt: Prompt, output: Any = None, **opts: Unpack[Options]) -> AsyncChunks[Any]: ...
    async def astream(self, prompt: Prompt, output: object = None, **options: Any) -> AsyncChunks[Any]:
        """`stream`, for asyncio."""
        generation = await in_thread(self.start, prompt, output, **options)
        async with aclosing(awaiting(_raising(generation.polls()))) as chunks:
            async for chunk in chunks:
                yield chunk

    @overload
    async def arun(self, messages: Prompt, *, output: Output[T], **opts: Unpack[RunOptions]) -> Run[T]: ...
    @overload
    async def arun(self, messages: Prompt, *, output: TypeForm[T], **opts: Unpack[RunOptions]) -> Run[T]: ...
    @overload
    async def arun(self, messages: Prompt, *, output: Any = None, **opts: Unpack[RunOptions]) -> Run[Any]: ...
    async def arun(
        self, messages: Prompt, *, output: object = None, max_turns: int = 10, **options: Any
    ) -> Run[Any]:
        """`run`, for asyncio."""
        return await agent.arun(self, messages, max_turns, {**options, "output": output})

    @property
    def reads_images(self) -> bool:
        """Whether it has a projector that works. The first to ask opens it."""
        try:
            return bool(self._vision and self._vision.projector())
        except UsageError:
            return False

    @property
    def scheduler(self) -> Scheduler:
        return self._backends[0].scheduler

    def check_health(self) -> None:
        """Raises if the model cannot serve."""
        self.scheduler.check_health()

    def close(self) -> None:
        """Frees what `load` made. A model that was passed to `load` stays open for its owner."""
        with self._lock:
            self._batch_runtime = None
            if self._vision:
                self._vision.close()
            for backend in reversed(self._backends):
                backend.scheduler.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model with n_ctx={self.n_ctx}: {self.vocab.table.name}>"

    def _batch_backend(self) -> Backend:
        """A borrowed `Llama` has one slot, so the first batch makes a context with many."""
        self.scheduler.check_process()
        with self._lock, self.scheduler.runtime.using():  # A closed model fails the call, not each row.
            if self._batch_runtime is not None:
                self._backends.append(Backend(self._schedule(self._batch_runtime()), self.vocab.table))
                self._batch_runtime = None
        return self._backends[-1]


def load(
    source: Any,
    tokenizer: Any = None,
    *,
    chat_template: str | None = None,
    speculate: bool = True,
    cache: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Model:
    """Opens a GGUF file, `"org/repo:file.gguf"`, a folder or a hub id, or borrows a live model.

    `speculate=False` turns speculation off. `cache` is a folder in which the model's state after a system
    prompt, examples or tools is kept for later processes. `options` go to the runtime: `n_ctx`, `parallel`,
    `n_threads`, `n_gpu_layers`, `mmproj` for a vision model's projector, and so on.
    """
    runtime, vocab, batch_runtime, vision = open_model(source, tokenizer, options)
    schedule = partial(Scheduler, speculate=speculate, cache=cache)
    return Model(runtime, vocab, chat_template, batch_runtime, schedule, vision)


def _raising(polls: Polls[Chunk[T]]) -> Polls[Chunk[T]]:
    """Passes chunks and waits on, but raises a failed result's error, after the text of its chunk."""
    with closing(polls):
        for event in polls:
            if isinstance(event, Chunk) and event.result and event.result.error:
                yield replace(event, result=None)
                raise event.result.error
            yield event


def _pairs(prompts: Prompts, output: object) -> Iterator[tuple[Prompt, object]]:
    """Each prompt of a batch with its output, of which there is one for all or one for each."""
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        raise UsageError(
            f"A batch takes a list of prompts, not a whole {type(prompts).__name__}: "
            "pass one column, as in table['text']."
        )
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise UsageError(
            f"A batch takes a list of prompts, not one {type(prompts).__name__}: write [prompt]."
        )
    if not isinstance(output, list | tuple | Iterator):
        yield from zip(prompts, repeat(None if output is None else as_constraint(output)))
        return
    uneven = UsageError("The prompts and the constraints differ in number: pass one, or one for each.")
    if isinstance(prompts, Sized) and isinstance(output, Sized) and len(prompts) != len(output):
        raise uneven
    for pair in zip_longest(prompts, output, fillvalue=...):
        if pair[0] is ... or pair[1] is ...:
            raise uneven
        yield pair[0], pair[1]
