"""What every wire format does with a request: start its choices, run them together, and count their tokens.

A format is a subclass of `Handler` that reads its own kind of prompt and writes its own kind of events.
"""

import os
import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from bytegate.decoding.prompt_logprobs import Logprob
from bytegate.decoding.streams import Polls, Stream, Wait
from bytegate.decoding.task import Task
from bytegate.model import Model
from bytegate.requests.generation import Generation
from bytegate.requests.results import Chunk, Result
from bytegate.serving.errors import Json, ParameterError, invalid
from bytegate.serving.logprobs import TextLogprobs
from bytegate.serving.parameters import Service, read_parameters
from bytegate.serving.truncation import truncated
from bytegate_grammars import limits

W = TypeVar("W", Generation, Task)

_FOR_CHATS = ("system", "thinking", "chat_template_kwargs")  # Defaults that a raw prompt has no use for.
_REPLY_SHARE = 4  # Truncation leaves a quarter of the context for the reply, unless it needs less.


class Choice:
    """One output of a request. `result` and `logprobs` fill in as it runs."""

    def __init__(self, index: int, generation: Generation, is_sibling: bool = False) -> None:
        self.index, self.generation = index, generation
        self.is_sibling = is_sibling  # An earlier choice has the same prompt.
        self.result: Result[Any] | None = None
        self.logprobs: list[Logprob] = []
        self.reasoning_tokens = 0

    @property
    def is_cut(self) -> bool:
        """Whether the tokens ran out."""
        return self.result is None or self.result.finish_reason == "length"


class TokenCounts(NamedTuple):
    prompt: int
    cached: int  # Of the prompt.
    completion: int
    reasoning: int  # Of the completion.


class Handler(Stream[Json]):
    """One request in flight. Making it checks the request. It streams events, or else one whole reply."""

    id_prefix: str
    has_n = False  # Whether a reply has room for several choices.
    end_of_stream = b""

    def __init__(self, service: Service, body: Json, prompts: list[Any], raw: bool = False) -> None:
        """`body` is without the parameters that the subclass has read."""
        self.model = model = service.model
        self.parameters = parameters = read_parameters(body, len(model.vocab))
        most = limits.CHOICES // len(prompts) if self.has_n else 1
        if not 1 <= parameters.n <= most:
            raise invalid("n", parameters.n, f"use 1 to {most}" if most > 1 else "use 1")
        self.id = self.id_prefix + secrets.token_hex(12)
        self.model_name = body.get("model") or name_of(model)
        self.options = _defaults(service, prompts[0], raw) | parameters.options | {"raw": raw}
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
        """Runs one choice, through `run`, and gives all of its events."""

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
        streams, sources = self.parameters.stream, [self.events(choice) for choice in self.choices]
        try:
            for event in _interleaved(iter(sources), self.model.scheduler.runtime.n_slots):
                if streams or isinstance(event, Wait):
                    yield event
            yield from self.last_events() if streams else [self.whole()]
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
            return self.model.start(prompt, output, group=self.id, **options)

        if self.parameters.truncate and not options["raw"]:
            n_ctx = self.model.n_ctx
            room = n_ctx - min(options.get("max_tokens") or n_ctx, n_ctx // _REPLY_SHARE)
            prompt = truncated(prompt, lambda messages: len(start(messages).prompt), room)
        self.choices.append(Choice(len(self.choices), self.own(start(prompt))))
        return self.choices[-1]

    def run(
        self, choice: Choice, write: Callable[[Chunk[Any], list[Logprob]], Iterable[Json]]
    ) -> Polls[Json]:
        """Runs a choice. `write` makes events of each chunk, and of the logprobs of the chunk's text."""
        generation, vocab = choice.generation, self.model.vocab
        text_logprobs = TextLogprobs(vocab, generation.reader()) if self.has_logprobs else None
        with closing(generation.polls(whole=not self.parameters.stream)) as polls:
            for chunk in polls:
                if isinstance(chunk, Wait):
                    yield chunk
                    continue
                # On the wire, running out of tokens is no error.
                if chunk.result and chunk.result.error and chunk.result.finish_reason != "length":
                    raise chunk.result.error
                logprobs = text_logprobs.of(chunk) if text_logprobs else []
                if result := chunk.result:
                    choice.result = result
                    choice.reasoning_tokens = min(len(vocab.encode(result.reasoning)), len(result.steps))
                choice.logprobs += logprobs
                shown = chunk if self.parameters.include_reasoning else replace(chunk, reasoning="")
                yield from write(shown, logprobs)

    def token_counts(self) -> TokenCounts:
        """A prompt counts once, however many choices follow it."""
        prompt = cached = completion = reasoning = 0
        for choice in self.choices:
            result = choice.result
            if not choice.is_sibling:
                prompt += result.usage.prompt_tokens if result else len(choice.generation.prompt)
                cached += result.usage.cached_tokens if result else 0
            if result:
                completion += result.usage.completion_tokens
                reasoning += choice.reasoning_tokens
        return TokenCounts(prompt, cached, completion, reasoning)

    def explanation(self, choice: Choice) -> Json:
        """The key that `explain` adds to a finished choice: what the model read, and where we stepped in."""
        if not (self.parameters.explain and (result := choice.result)):
            return {}
        fields = {
            pointer: {"repaired": field.repaired, "overruled": field.overruled, "span": field.span}
            for pointer, field in result.fields.items()
        }
        is_repaired = any(step.source == "repaired" for step in result.steps)  # A call has no `fields`.
        prompt = {"prompt": list(result.prompt), "prompt_text": result.prompt_text}
        return {"explanation": {**prompt, "repaired": is_repaired, "fields": fields}}


def name_of(model: Model) -> str:
    """Without its folder, which is not the clients' business."""
    return os.path.basename(model.vocab.table.name)


def check_messages(messages: Any) -> list[Any]:
    """A list of numbers would pass for token ids, and a string for one message."""
    listed = messages if isinstance(messages, list | tuple) else []
    found = [each.model_dump() if hasattr(each, "model_dump") else each for each in listed]
    if not found or not all(isinstance(each, Mapping) for each in found):
        raise ParameterError("messages needs one or more objects with a role and content.", "messages")
    return found


def _defaults(service: Service, prompt: Any, raw: bool) -> Json:
    """Those that apply to this prompt. Its own system message takes the place of the default one."""
    defaults = {name: value for name, value in service.defaults.items() if not (raw and name in _FOR_CHATS)}
    if "system" in defaults and prompt[0].get("role") in ("system", "developer"):
        del defaults["system"]
    return defaults


def _interleaved(sources: Iterator[Polls[Json]], width: int) -> Polls[Json]:
    """The events of all, `width` at a time, so that they share the model's passes."""
    running: list[Polls[Json]] = []
    while running := running + list(islice(sources, width - len(running))):
        events = [(polls, next(polls, None)) for polls in running]
        running = [polls for polls, event in events if event is not None]
        waits = [event for _, event in events if isinstance(event, Wait)]
        yield from waits[:1] if len(waits) == len(events) else (e for _, e in events if isinstance(e, dict))
