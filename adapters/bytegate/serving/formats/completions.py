"""This is OpenAI's Completions API, `/v1/completions`. Its prompts go through no template."""

import codecs
from collections.abc import Generator, Sequence
from typing import Any

from bytegate.decoding.prompt_logprobs import Logprob, PromptLogprobs
from bytegate.decoding.streams import Polls, Wait
from bytegate.matching.vocabulary import Vocabulary
from bytegate.serving.errors import Json, invalid
from bytegate.serving.formats.chat import ChoicesHandler
from bytegate.serving.handler import Choice, Service, Update, finite
from bytegate_grammars import limits

_ECHO_ALTERNATIVES = 20  # As in vLLM. A prompt is read so fast that more would fill the memory.


class CompletionsHandler(ChoicesHandler):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"

    def __init__(self, service: Service, body: Json) -> None:
        self._service, body = service, dict(body)
        self._prompts, self._echo = _prompts(body.pop("prompt", None)), body.pop("echo", None)
        if not isinstance(self._echo, bool | None):
            raise invalid("echo", self._echo, "pass true or false", "invalid_type")
        if type(alternatives := body.get("logprobs")) is int:
            body |= {"logprobs": True, "top_logprobs": alternatives}
        self._only_echoes = self._echo and body.get("max_tokens") == 0
        if self._only_echoes:
            del body["max_tokens"]
        super().__init__(service, body, self._prompts, raw=True)
        self._alternatives = self.options.get("top_logprobs", 0)
        if self._echo and self._alternatives > _ECHO_ALTERNATIVES:
            raise invalid("logprobs", self._alternatives, f"with echo, use at most {_ECHO_ALTERNATIVES}")
        self._parts: list[list[Json]] = [[] for _ in self.choices]

    def events(self, choice: Choice) -> Polls[Json]:
        vocab, ids = self.model.vocab, choice.generation.prompt
        prompt, read = self._prompts[choice.index // self.parameters.n], vocab.decode(ids, special=True)
        prompt = prompt if isinstance(prompt, str) else read
        # The tokenizer may have put a BOS or a space before the text.
        table = _LogprobTable(vocab, offset=len(prompt) - len(read) if self._echo else len(prompt))

        def part(text: str, logprobs: Sequence[Logprob], **more: Any) -> Json:
            columns = table.columns(logprobs) if self.has_logprobs else None
            said = {"index": choice.index, "text": text, "logprobs": columns, "finish_reason": None, **more}
            self._parts[choice.index].append(said)
            return self.chunk(said)

        def write(update: Update) -> list[Json]:
            return [part(update.text, update.logprobs)] if update.text or update.logprobs else []

        scored = (yield from self._score(ids)) if self._echo and self.has_logprobs else None
        if self._echo:
            yield part(prompt, scored.logprobs if scored else [])
        if not self._only_echoes:
            yield from self.run(choice, write)
        # Evaluation harnesses ask for one token and cut one entry off, so a stop at once must have one.
        stop = [scored.stop] if scored and not (self._only_echoes or choice.result.steps) else []
        yield part("", stop, finish_reason="length" if choice.is_cut else "stop", **self.explanation(choice))

    def whole(self) -> Json:
        choices = []
        for parts in self._parts:
            choice = parts[-1] | {"text": "".join(part["text"] for part in parts)}
            if self.has_logprobs:
                choice["logprobs"] = {
                    column: [cell for part in parts for cell in part["logprobs"][column]]
                    for column in choice["logprobs"]
                }
            choices.append(choice)
        return self.with_usage(*choices)

    def _score(self, ids: list[int]) -> Generator[Wait, None, PromptLogprobs]:
        task = PromptLogprobs(ids, self.model.vocab.eos_ids, self._alternatives, self._service.last_scored)
        task.group = self.id
        self.own(task)
        self.model.scheduler.submit(task)
        while not task.done:
            yield Wait(self.model.scheduler, task)
        if task.error:
            raise task.error
        self._service.last_scored = task
        return task


ENDPOINTS = {"POST /completions": CompletionsHandler}


class _LogprobTable:
    """One choice's logprobs as this API has them: a list for each of their parts."""

    def __init__(self, vocab: Vocabulary, offset: int) -> None:
        self._vocab, self._offset = vocab, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def columns(self, logprobs: Sequence[Logprob]) -> Json:
        """The lists for the next tokens of the text."""
        offsets = []
        for each in logprobs:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(self._vocab[each.token]))
        return {
            "tokens": [self._spelled(each.token) for each in logprobs],
            "text_offset": offsets,
            "token_logprobs": [finite(each.logprob) for each in logprobs],
            "top_logprobs": [None if each.logprob is None else self._top(each) for each in logprobs],
        }

    def _top(self, entry: Logprob) -> Json:
        """The likeliest tokens and the one that came. Of two that are spelled alike, the likelier counts."""
        top: Json = {}
        for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
            top.setdefault(self._spelled(token), finite(logprob))
        return top

    def _spelled(self, token: int) -> str:
        try:
            return self._vocab[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._vocab[token])


def _prompts(given: Any) -> list[Any]:
    """A prompt is a string or a list of token ids, and a request has one or a list of them."""

    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {int})

    prompts = [given] if is_prompt(given) else given
    if isinstance(prompts, list) and 0 < len(prompts) <= limits.CHOICES and all(map(is_prompt, prompts)):
        return prompts
    raise invalid("prompt", given, f"pass a string, token ids, or a list of 1 to {limits.CHOICES} of those")
