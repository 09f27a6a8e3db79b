"""This file has what all wire formats do with a request: start its choices, run them, and count their tokens.

A format is a subclass of `Handler` that reads its own kind of prompt and writes its own kind of events.
"""

import os
import secrets
from abc import abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from bytegate.chat import CallDelta, Reader
from bytegate.checks import check_names
from bytegate.decoding.prompt_logprobs import Logprob, PromptLogprobs
from bytegate.decoding.streams import Polls, Stream, Wait
from bytegate.decoding.task import Task
from bytegate.matching.sampling import SamplingOptions
from bytegate.matching.vocabulary import Vocabulary
from bytegate.model import Model
from bytegate.requests.generation import Generation, merged
from bytegate.requests.results import Chunk, Result
from bytegate.serving.errors import Json, ParameterError, invalid
from bytegate.serving.parameters import read_parameters
from bytegate_grammars import limits
from bytegate_grammars.errors import PromptTooLong, UsageError

W = TypeVar("W", Generation, Task)

# A server may have defaults for these, which suit any constraint, and for sampling.
_DEFAULTS = ("seed", "max_tokens", "stop", "describe", "repair", "allow_repeats")
_CHAT_DEFAULTS = ("system", "thinking", "chat_template_kwargs")  # A raw prompt has no use for them.
_SYSTEM_ROLES = ("system", "developer")
_REPLY_SHARE = 4  # Truncation leaves a quarter of the context for the reply, unless it needs less.
_IMPOSSIBLE = -9999.0  # The lowest logprob, as at OpenAI: JSON has no infinity.


@dataclass
class Service:
    """A model, and the options that it takes where a request gives none."""

    model: Model
    defaults: Mapping[str, Any] = field(default_factory=dict)
    last_scored: PromptLogprobs | None = None  # The next prompt to score often starts the same.

    @property
    def name(self) -> str:
        """The model's name without its folder, which is not the clients' business."""
        return os.path.basename(self.model.vocab.table.name)

    def defaults_for(self, prompt: Any, raw: bool) -> Json:
        """The defaults that apply to `prompt`. Its own system message takes the place of the default one."""
        defaults = dict(self.defaults)
        if raw:
            return {name: value for name, value in defaults.items() if name not in _CHAT_DEFAULTS}
        return defaults | {"system": None} if prompt[0].get("role") in _SYSTEM_ROLES else defaults


def service_for(model: Any, defaults: Mapping[str, Any] | None = None) -> Service:
    """A `Service` for a user's model and defaults, which are checked."""
    if not isinstance(model, Model):
        raise UsageError(f"This takes a Model, not a {type(model).__name__}: pass bytegate.load(...).")
    if defaults:
        check_names(defaults, [*SamplingOptions.__annotations__, *_DEFAULTS, *_CHAT_DEFAULTS])
        model.start("Hello.", **defaults)  # A bad value should fail now, and not in every request.
    return Service(model, dict(defaults or {}))


@dataclass
class Choice:
    """One output of a request. `result` and the fields after it fill in as it runs."""

    index: int
    generation: Generation
    is_sibling: bool = False  # An earlier choice has the same prompt.
    result: Result[Any] = field(default_factory=Result)
    logprobs: list[Logprob] = field(default_factory=list)
    reasoning_tokens: int = 0

    @property
    def is_cut(self) -> bool:
        """Whether it has no natural end, because the tokens ran out or it has not run."""
        return self.result.finish_reason in (None, "length")


class Update(NamedTuple):
    """What some tokens add to a choice, with the logprobs of those that spell its `text`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[CallDelta] = ()
    logprobs: Sequence[Logprob] = ()


@dataclass
class TokenCounts:
    prompt: int = 0
    cached: int = 0  # Of the prompt.
    completion: int = 0
    reasoning: int = 0  # Of the completion.


class Handler(Stream[Json]):
    """One request in flight. Making it checks the request, and iterating it gives its events."""

    id_prefix = ""
    has_n = False  # Whether a reply has room for several choices.
    end_of_stream = b""

    def __init__(self, service: Service, body: Json, prompts: list[Any], raw: bool = False) -> None:
        """Each prompt is a list of OpenAI's messages, or with `raw` a text or ids for no template.

        In `body`, the parameters that the subclass has read itself are None or left out.
        """
        self.model = service.model
        self.parameters = parameters = read_parameters(body, len(self.model.vocab))
        most = limits.CHOICES // len(prompts) if self.has_n else 1
        if not 1 <= parameters.n <= most:
            raise invalid("n", parameters.n, f"use 1 to {most}" if most > 1 else "use 1")
        self.id = new_id(self.id_prefix)
        self.model_name = parameters.model or service.name
        self.options = service.defaults_for(prompts[0], raw) | parameters.options | {"raw": raw}
        self.has_logprobs = bool(self.options.get("logprobs") or self.options.get("top_logprobs"))
        self._work: list[Generation | Task] = []
        self._is_cancelled = False
        self.choices: list[Choice] = []
        for prompt in prompts:
            first = self.add_choice(prompt, parameters.output, self.options).generation
            for number in range(1, parameters.n):
                sibling = self.own(first.sibling(number))
                self.choices.append(Choice(len(self.choices), sibling, is_sibling=True))

    @abstractmethod
    def events(self, choice: Choice) -> Polls[Json]:
        """Runs one choice, with `yield from self.run(...)`, and gives all of its events."""

    @abstractmethod
    def whole(self) -> Json:
        """The reply to a request that does not stream, once all events have passed."""

    def last_events(self) -> list[Json]:
        """What a stream ends with, after all choices."""
        return []

    def failure_events(self, error: Json) -> list[Json]:
        """What a stream ends with if it fails."""
        return [error]

    def polls(self) -> Polls[Json]:
        sources = [self.events(choice) for choice in self.choices]
        try:
            yield from merged(sources, self.model.scheduler.runtime.n_slots)
            yield from self.last_events()
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        self._is_cancelled = True
        for work in self._work:
            work.cancel()

    def own(self, work: W) -> W:
        """Makes `work` end when this request does."""
        self._work.append(work)
        if self._is_cancelled:
            work.cancel()
        return work

    def add_choice(self, prompt: Any, output: object, options: Json) -> Choice:
        def start(prompt: Any) -> Generation:
            # Images are encoded only once it runs: it may be cut, only counted, or left by its client.
            return self.model.start(prompt, output, group=self.id, encode_images=False, **options)

        if self.parameters.truncation == "auto" and not options["raw"]:
            n_ctx = self.model.n_ctx
            room = n_ctx - min(options.get("max_tokens") or n_ctx, n_ctx // _REPLY_SHARE)
            prompt = _truncated(prompt, lambda messages: len(start(messages).prompt), room)
        self.choices.append(Choice(len(self.choices), self.own(start(prompt))))
        return self.choices[-1]

    def run(self, choice: Choice, write: Callable[[Update], Iterable[Json]]) -> Polls[Json]:
        """Runs a choice, and gives the events that `write` makes of each update."""
        generation, vocab = choice.generation, self.model.vocab
        text_logprobs = _TextLogprobs(vocab, generation.reader()) if self.has_logprobs else None
        with closing(generation.polls(whole=not self.parameters.stream)) as polls:
            for chunk in polls:
                if isinstance(chunk, Wait):
                    yield chunk
                    continue
                if result := chunk.result:
                    if result.error and result.finish_reason != "length":  # On the wire, that is no error.
                        raise result.error
                    choice.result = result
                    choice.reasoning_tokens = min(len(vocab.encode(result.reasoning)), len(result.steps))
                logprobs = text_logprobs.of(chunk) if text_logprobs else []
                choice.logprobs += logprobs
                reasoning = chunk.reasoning if self.parameters.include_reasoning else ""
                yield from write(Update(chunk.text, reasoning, chunk.tool_calls, logprobs))

    def token_counts(self) -> TokenCounts:
        """The tokens so far. A prompt counts once, however many choices follow it."""
        counts = TokenCounts()
        for choice in self.choices:
            usage = choice.result.usage
            if not choice.is_sibling:
                counts.prompt += usage.prompt_tokens or len(choice.generation.prompt)
                counts.cached += usage.cached_tokens
            counts.completion += usage.completion_tokens
            counts.reasoning += choice.reasoning_tokens
        return counts

    def explanation(self, choice: Choice) -> Json:
        """The key that `explain` adds to a finished choice: what the model read, and where we stepped in."""
        result = choice.result
        if not (self.parameters.explain and result.finish_reason):
            return {}
        fields = {
            pointer: {"repaired": each.repaired, "overruled": each.overruled, "span": each.span}
            for pointer, each in result.fields.items()
        }
        is_repaired = any(step.source == "repaired" for step in result.steps)  # A call has no `fields`.
        prompt = {"prompt": list(result.prompt), "prompt_text": result.prompt_text}
        return {"explanation": {**prompt, "repaired": is_repaired, "fields": fields}}


@dataclass
class Block:
    """A stretch of a reply's reasoning or text, or one call, as far as it has come."""

    index: int
    kind: str  # "reasoning", "text" or "call".
    call: CallDelta  # Its `id` and `name` are None unless this is a call.
    texts: list[str] = field(default_factory=list)  # Of a call, its arguments.
    logprobs: list[Logprob] = field(default_factory=list)
    is_closed: bool = False

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockHandler(Handler):
    """A format whose reply is a list of blocks. In a stream, each opens, grows and closes before the next."""

    def __init__(self, service: Service, body: Json, messages: list[Json]) -> None:
        super().__init__(service, body, [messages])
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    def write(self, update: Update) -> Iterator[Json]:
        """Adds to the blocks, and gives the events of that. A subclass passes this to `run`."""
        for kind, text, odds in (("reasoning", update.reasoning, ()), ("text", update.text, update.logprobs)):
            if text or odds:
                if not (self.blocks and self.blocks[-1].kind == kind):
                    yield from self._open(kind, CallDelta(0))
                yield self._grow(text, odds)
        for call in update.tool_calls:
            if call.name is not None:
                yield from self._open("call", call)
            if call.arguments:
                yield self._grow(call.arguments, ())

    def finish(self) -> Iterator[Json]:
        """Closes the last block, unless it is a call that was cut off: nobody may run that."""
        if not (self.blocks or any(choice.is_cut for choice in self.choices)):
            yield from self._open("text", CallDelta(0))
        whole_calls = [call.id for call in self.choices[0].result.tool_calls]
        if self.blocks and self.blocks[-1].call.id in (None, *whole_calls):
            yield from self._close()

    def _open(self, kind: str, call: CallDelta) -> Iterator[Json]:
        if self.blocks:
            yield from self._close()
        self.blocks.append(Block(len(self.blocks), kind, call))
        yield from self.opened(self.blocks[-1])

    def _grow(self, text: str, logprobs: Sequence[Logprob]) -> Json:
        block = self.blocks[-1]
        block.texts.append(text)
        block.logprobs += logprobs
        return self.grown(block, text, logprobs)

    def _close(self) -> Iterable[Json]:
        self.blocks[-1].is_closed = True
        return self.closed(self.blocks[-1])


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def check_messages(messages: Any) -> list[Any]:
    """The messages as dicts. To `Model`, a list of numbers would be token ids, and a string one message."""
    listed = messages if isinstance(messages, list | tuple) else []
    found = [each.model_dump() if hasattr(each, "model_dump") else each for each in listed]
    if not found or not all(isinstance(each, Mapping) for each in found):
        raise ParameterError("messages needs one or more objects with a role and content.", "messages")
    return found


def _truncated(messages: list[Any], count_tokens: Callable[[list[Any]], int], room: int) -> list[Any]:
    """The longest end of `messages` whose prompt has at most `room` tokens, or else the shortest end.

    System messages stay, and so does the request that the oldest turn left is working on. A call and its
    results go together.
    """
    roles = [message.get("role") for message in messages]

    def starting_at(start: int) -> list[Any]:
        kept = [index for index in range(start) if roles[index] in _SYSTEM_ROLES]
        if roles[start] == "assistant":
            kept += [index for index in range(start) if roles[index] == "user"][-1:]
        return [messages[index] for index in sorted(kept)] + messages[start:]

    def fits(start: int) -> bool:
        try:
            return count_tokens(starting_at(start)) <= room
        except PromptTooLong:
            return False

    if len(messages) <= room and fits(0):  # Each takes a token at least.
        return messages
    starts = [index for index, role in enumerate(roles) if role in ("user", "assistant")][-room:] or [0]
    return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


class _TextLogprobs:
    """Picks the logprobs of a reply's text from among those of reasoning, markup, calls and a stop string."""

    def __init__(self, vocab: Vocabulary, reader: Reader) -> None:
        self._vocab, self._reader = vocab, reader
        self._waiting: deque[Logprob] = deque()
        self._due: int | None = None  # How many bytes of the waiting tokens lie before the end of the text.
        self._has_text = False

    def of(self, chunk: Chunk[Any]) -> list[Logprob]:
        """The logprobs of the chunk's text. Those of text that the reader still holds back wait for it."""
        for step in chunk.steps:
            self._waiting.append(Logprob(step.token, step.logprob, step.top))
            if self._due is None:  # Only token by token can one see where the text begins.
                self._find_start(self._reader.read([step.token]).text)
        if self._due is None:
            self._find_start(chunk.text)
        elif chunk.text and not self._has_text:  # The reader's text may begin with white space that is cut.
            start = self._waiting_bytes().find(chunk.text.encode(), self._due)
            self._skip_to(max(start, self._due))
        self._has_text |= bool(chunk.text)
        found = []
        if self._due is not None and chunk.text:
            self._due += len(chunk.text.encode())
            while self._waiting and self._due > 0:
                found.append(self._waiting.popleft())
                self._due -= len(self._vocab[found[-1].token])
        is_cut = chunk.result and chunk.result.finish_reason == "length"
        if is_cut and not self._waiting_bytes().decode(errors="ignore"):
            found += self._waiting  # The tokens ran out in the middle of a character.
        return found

    def _waiting_bytes(self) -> bytes:
        return b"".join(self._vocab[each.token] for each in self._waiting)

    def _find_start(self, text: str) -> None:
        if text:
            self._skip_to(max(self._waiting_bytes().rfind(text.encode()), 0))

    def _skip_to(self, start: int) -> None:
        while start >= (size := len(self._vocab[self._waiting[0].token])):
            start -= size
            self._waiting.popleft()
        self._due = start


def logprob_entries(vocab: Vocabulary, logprobs: Sequence[Logprob]) -> list[Json]:
    """Logprobs in the form of OpenAI's Chat Completions and Responses."""

    def entry(token: int, logprob: float | None) -> Json:
        text = vocab[token].decode(errors="backslashreplace")
        return {"token": text, "bytes": [*vocab[token]], "logprob": finite(logprob)}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
        for token, logprob, top in logprobs
    ]


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)
