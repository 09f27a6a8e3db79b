"""From a prompt, an output and options to a task that the loop can run."""

import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from bytegate.chat import ChatFormat, Turn, as_tools, plain_turn
from bytegate.decoding.guessing import Habits
from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.transcript import Transcript
from bytegate.decoding.writing import Writing
from bytegate.generation import Generation
from bytegate.matching.sampling import Sampling
from bytegate.options import check_counts, check_names, out_of_range
from bytegate_grammars.errors import Option, PromptTooLong, UsageError, blaming
from bytegate_grammars.schema import JsonConstraint

Prompt = str | Sequence[Any]  # A user's message, a list of messages, or a list of token ids.


class Options(TypedDict, total=False):
    max_tokens: int | None
    on_limit: Literal["raise", "close"]
    stop: str | Sequence[str] | None
    allow_repeats: bool
    logprobs: bool
    top_logprobs: int
    seed: int | None
    raw: bool

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None

    tools: Iterable[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    thinking: bool | int | str | None
    describe: bool
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool


_MOST_ALTERNATIVES = 256
_SAMPLING = set(Sampling.__annotations__)
_CHAT = {"tools", "tool_choice", "parallel_tool_calls", "thinking", "describe"}
_CHAT |= {"chat_template_kwargs", "continue_final_message"}


class Request:
    """Options that have been checked, for one prompt or a whole batch."""

    def __init__(
        self, chat_format: ChatFormat, scheduler: Scheduler, habits: Callable[[str], Habits], options: Options
    ) -> None:
        self._habits = habits
        scheduler.check_process()
        given: dict[str, Any] = dict(options)
        check_names(given, Options.__annotations__)
        check_counts(max_tokens=given.get("max_tokens"))
        check_counts(0, seed=given.get("seed"), top_logprobs=given.get("top_logprobs"))
        if (given.get("top_logprobs") or 0) > _MOST_ALTERNATIVES:
            raise out_of_range("top_logprobs", given["top_logprobs"], f"at most {_MOST_ALTERNATIVES}")
        if given.get("on_limit", "raise") not in ("raise", "close"):
            raise out_of_range("on_limit", given["on_limit"], "'raise' or 'close'")
        if "tools" in given:
            with blaming("tools"):
                given["tools"] = as_tools(given["tools"] or ())
        if given.get("on_limit") == "close" and given.get("tools") and given.get("tool_choice") != "none":
            raise UsageError(
                [
                    Option("on_limit", "close"),
                    " would shorten a tool call into one that the model did not mean: leave it out, or pass ",
                    *(Option("tool_choice", "none"), "."),
                ]
            )
        self._stop = _stop_strings(given.get("stop"))
        self._format, self._scheduler, self._options = chat_format, scheduler, options
        self._sampling = Sampling(**{name: given[name] for name in given.keys() & _SAMPLING})
        self._chat = {name: given[name] for name in given.keys() & _CHAT}

    def start(self, prompt: Prompt, output: object, index: int = 0) -> Generation:
        """`index` is the prompt's place in a batch, so that each has random numbers of its own."""
        options, n_ctx = self._options, self._scheduler.runtime.n_ctx
        turn = self._turn(prompt, output)
        room = n_ctx - len(turn.prompt)
        if not turn.prompt:
            raise UsageError(
                "The prompt is empty, and this model has no start token: give it some text.",
                parameter="prompt",
            )
        if room < 1:
            raise PromptTooLong(len(turn.prompt), n_ctx)
        seed = options.get("seed")
        with blaming("output" if output is not None else "tools"):
            matcher = self._format.vocab.matcher(turn.constraint)
        task = Writing(
            Transcript(turn.prompt, matcher, min(options.get("max_tokens") or room, room), n_ctx),
            turn.constraint,
            turn.output.is_bounded if isinstance(turn.output, JsonConstraint) else None,
            self._sampling,
            seed=None if seed is None else [seed, index],
            close=options.get("on_limit") == "close",
            heals=(isinstance(prompt, str) and options.get("raw", False))
            or options.get("continue_final_message", False),
            top_logprobs=options.get("top_logprobs") or (0 if options.get("logprobs") else None),
            habits=self._habits(matcher.grammar.text) if self._scheduler.speculates else None,
            allow_repeats=options.get("allow_repeats", False),
        )
        is_free = output is None and self._chat.get("tool_choice") in (None, "auto", "none")
        return Generation(turn, task, self._scheduler, self._stop if is_free else ())

    def _turn(self, prompt: Any, output: object) -> Turn:
        vocab = self._format.vocab
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple):
            raise UsageError(
                f"The prompt is {reprlib.repr(prompt)}: pass a str, or a list of messages or of token ids.",
                parameter="prompt",
            )
        if prompt and not isinstance(prompt, str) and hasattr(prompt[0], "__index__"):
            vocab.decode_bytes(prompt)  # It refuses what is no id.
            ids = list(map(operator.index, prompt))
        elif not self._options.get("raw"):
            if isinstance(prompt, str) and not prompt.strip():  # The model would make an answer up.
                raise UsageError("The prompt is empty: give it some text.", parameter="prompt")
            return self._format.turn(prompt, output=output, n_ctx=self._scheduler.runtime.n_ctx, **self._chat)
        elif isinstance(prompt, str):
            ids = vocab.tokenize(prompt)
            if vocab.bos_id is not None and (not ids or (vocab.adds_bos and ids[0] != vocab.bos_id)):
                ids = [vocab.bos_id, *ids]
        else:
            raise UsageError(
                [Option("raw", True), " skips the chat template, so it cannot take messages: pass a str."]
            )
        for name in ("tools", "tool_choice", "thinking", "chat_template_kwargs", "continue_final_message"):
            if self._chat.get(name) and self._chat[name] not in ("auto", "none"):
                raise UsageError(
                    [
                        Option(name),
                        " needs the chat template: pass a str or messages, without ",
                        Option("raw", True),
                        ".",
                    ]
                )
        return plain_turn(vocab, ids, output)


def _stop_strings(given: Any) -> Sequence[str]:
    strings = [given] if isinstance(given, str) else given or []
    if not (isinstance(strings, list | tuple) and all(each and isinstance(each, str) for each in strings)):
        raise out_of_range("stop", given, "strings that are not empty")
    return strings
