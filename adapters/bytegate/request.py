"""From a prompt, an output and options to a task that the loop can run."""

import operator
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal, TypedDict, cast

from bytegate.chat import ChatFormat, Turn, as_tools, plain_turn
from bytegate.chat.asking import asking_for_label, asking_for_value, example_turns, lead_in_to
from bytegate.chat.messages import read_messages
from bytegate.choosing import Chooser
from bytegate.decoding.guessing import Habits
from bytegate.decoding.runtime import Runtime
from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.scoring import Ballot, Scoring
from bytegate.decoding.transcript import Transcript
from bytegate.decoding.writing import Writing
from bytegate.generation import Generation
from bytegate.matching.sampling import Sampling
from bytegate.options import check_counts, check_names, out_of_range
from bytegate.vocab.table import Table
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import Option, PromptTooLong, UsageError, VocabularyError, blaming
from bytegate_grammars.quotes import Quoting, needs_source
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.types import as_constraint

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
    system: str | None
    examples: Iterable[tuple[str, Any]] | None
    source: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool


_MOST_ALTERNATIVES = 256
_LEAST_ROOM = 32  # Tokens that our own words must leave for the output.
_MOST_HABITS = 32  # Constraints. Those of one may take 6 MB.
_SAMPLING = set(Sampling.__annotations__)
_CHAT = {"tools", "tool_choice", "parallel_tool_calls", "thinking", "describe"}
_CHAT |= {"chat_template_kwargs", "continue_final_message"}
_NEED_TEMPLATE = sorted(_CHAT - {"describe", "parallel_tool_calls"} | {"system", "examples"})


class Desk:
    """A scheduler, and what its requests learn from each other."""

    def __init__(self, runtime: Runtime, table: Table, speculate: bool) -> None:
        self.scheduler = Scheduler(runtime, speculate)
        self.chooser = Chooser(table, runtime.n_ctx)
        self.habits: Callable[[Hashable], Habits] = lru_cache(_MOST_HABITS)(lambda grammar: Habits())


class Request:
    """Options that have been checked, for one prompt or a whole batch."""

    def __init__(self, chat_format: ChatFormat, desk: Desk, options: Options) -> None:
        desk.scheduler.check_process()
        self._format, self._desk, self._n_ctx = chat_format, desk, desk.scheduler.runtime.n_ctx
        self._options = given = _checked(dict(options))
        self._sampling = Sampling(**{name: given[name] for name in given.keys() & _SAMPLING})
        self._chat = {name: given[name] for name in given.keys() & _CHAT}
        self._example_turns = None
        if examples := given["examples"]:
            turns = partial(example_turns, examples, n_ctx=self._n_ctx, describe=given.get("describe", True))
            self._example_turns, self._chat["describe"] = lru_cache(16)(turns), False

    def start(self, prompt: Prompt, output: object, index: int = 0) -> Generation:
        """`index` is the prompt's place in a batch, so that each has random numbers of its own."""
        options, n_ctx, vocab = self._options, self._n_ctx, self._format.vocab
        with blaming("output"):
            wanted = None if output is None else as_constraint(output)
        source = options.get("source")
        if isinstance(wanted, Quoting):
            source, wanted = wanted.source if source is None else source, wanted.inner

        prompt = cast(Any, prompt).tolist() if hasattr(prompt, "tolist") else prompt
        ids = self._raw_ids(prompt)
        turn = self._chat_turn(prompt, wanted) if ids is None else plain_turn(vocab, ids, wanted)
        if len(turn.prompt) >= n_ctx:
            raise PromptTooLong(len(turn.prompt), n_ctx)

        constraint, quoting = turn.constraint, None
        with blaming("output" if output is not None else "tools"):
            if needs_source(grammar := constraint.grammar_for(vocab.table)):
                source = _last_words(prompt, vocab.decode(ids or ())) if source is None else source
                constraint = quoting = Quoting(constraint, source, wanted)
            matcher = vocab.matcher(constraint)

        heals = (isinstance(prompt, str) and ids is not None) or options.get("continue_final_message", False)
        turn, ballot = self._with_ballot(turn, prompt if ids is None else None, heals)
        # A bias names the output's own tokens, and after a lead-in the model would choose among others.
        if not (ballot or heals or ids or self._sampling.logit_bias) and (led := self._led_in(turn, prompt)):
            turn, heals = led, True
        room, seed = n_ctx - len(turn.prompt), options.get("seed")
        task = (partial(Scoring, ballot) if ballot else Writing)(
            Transcript(turn.prompt, matcher, min(options.get("max_tokens") or room, room), n_ctx),
            constraint,
            wanted if isinstance(wanted, JsonConstraint) else None,
            self._sampling,
            seed=None if seed is None else [seed, index],
            close=options.get("on_limit") == "close",
            heals=heals,
            doubts=turn.doubts,
            top_logprobs=options.get("top_logprobs") or (0 if options.get("logprobs") else None),
            habits=self._desk.habits(grammar) if self._desk.scheduler.speculates else None,
            allow_repeats=options.get("allow_repeats", False),
        )
        is_free = output is None and options.get("tool_choice") in (None, "auto", "none")
        return Generation(turn, task, self._desk.scheduler, options["stop"] if is_free else (), quoting)

    def _with_ballot(self, turn: Turn, prompt: Any, heals: bool) -> tuple[Turn, Ballot | None]:
        """The options to score, if the answer is the likeliest of a list. A raw prompt comes as None."""
        output, chooser = turn.output, self._desk.chooser
        is_greedy = not (self._sampling.temperature or self._sampling.logit_bias)
        if output is None or len(output.labels) < 2 or not is_greedy or _may_call(self._options):
            return turn, None
        if output is not turn.constraint:
            return turn, chooser.after_reasoning(output)
        last = None if prompt is None or heals else read_messages(prompt)[-1]
        if last is None or last.role != "user":
            return turn, chooser.after_prompt(output, turn.prompt, None, False, heals)

        leads_in = not self._example_turns and self._format.template is not None
        lists_labels = leads_in and self._chat.get("describe", True)

        def ask(before: list[Any], text: str) -> list[int]:
            text = asking_for_label(text, output, self._n_ctx) if lists_labels else text
            return self._asked(before, text, None if lists_labels else output)

        before = _as_list(prompt)[:-1]
        asked = replace(turn, prompt=ask(before, last.text)) if lists_labels else turn
        # Earlier turns may hold the answer, and then the liking that they cause is no bias.
        blank = partial(ask, before[: _count_system(before)])
        ballot = chooser.after_prompt(output, asked.prompt, blank, leads_in, heals)
        return asked if ballot else turn, ballot

    def _led_in(self, turn: Turn, prompt: Any) -> Turn | None:
        """The turn with its reply begun for the model, if the answer is a bare value and there is room."""
        output, is_described = turn.output, self._chat.get("describe", True)
        if output is None or output is not turn.constraint or not (is_described and self._format.template):
            return None
        if not (lead_in := lead_in_to(output)) or (last := read_messages(prompt)[-1]).role != "user":
            return None
        if (text := asking_for_value(last.text, output, self._n_ctx)) is None:
            return None
        try:
            ids = self._asked(_as_list(prompt)[:-1], text, None) + self._format.vocab.encode(lead_in)
        except VocabularyError:  # It cannot spell our words.
            return None
        return replace(turn, prompt=ids) if len(ids) + _LEAST_ROOM < self._n_ctx else None

    def _asked(self, before: list[Any], text: str, output: Constraint[Any] | None) -> list[int]:
        """The prompt with `text` as the user's last message."""
        return self._chat_turn([*before, {"role": "user", "content": text}], output).prompt

    def _chat_turn(self, prompt: Any, output: Constraint[Any] | None) -> Turn:
        system = [{"role": "system", "content": text} for text in [self._options.get("system")] if text]
        examples = self._example_turns(output) if self._example_turns else []
        if system or examples:
            own = _count_system(given := _as_list(prompt))
            prompt = [*system, *given[:own], *examples, *given[own:]]
        return self._format.turn(prompt, output=output, n_ctx=self._n_ctx, **self._chat)

    def _raw_ids(self, prompt: Any) -> list[int] | None:
        """The tokens of a prompt that goes through no template."""
        vocab = self._format.vocab
        if not isinstance(prompt, str | list | tuple):
            fix = "pass a str, or a list of messages or of token ids"
            raise UsageError(f"The prompt is {reprlib.repr(prompt)}: {fix}.", parameter="prompt")
        ids = None
        if prompt and not isinstance(prompt, str) and hasattr(prompt[0], "__index__"):
            vocab.decode_bytes(prompt)  # It refuses what is no id.
            ids = list(map(operator.index, prompt))
        elif self._options.get("raw") and isinstance(prompt, str):
            ids = vocab.tokenize(prompt)
            if vocab.bos_id is not None and (not ids or (vocab.adds_bos and ids[0] != vocab.bos_id)):
                ids = [vocab.bos_id, *ids]
        elif self._options.get("raw"):
            raise UsageError(
                [Option("raw", True), " skips the chat template, so it cannot take messages: pass a str."]
            )
        if not ids and isinstance(prompt, str) and not prompt.strip():  # The model would make an answer up.
            raise UsageError("The prompt is empty: give it some text.", parameter="prompt")
        for name in _NEED_TEMPLATE if ids is not None else ():
            if (value := self._options.get(name)) and value not in ("auto", "none"):
                fix = " needs the chat template: pass a str or messages, without "
                raise UsageError([Option(name), fix, Option("raw", True), "."])
        return ids


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """The options, with `tools`, `examples` and `stop` as lists. `Sampling` and the chat check their own."""
    check_names(given, Options.__annotations__)
    check_counts(max_tokens=given.get("max_tokens"))
    check_counts(0, seed=given.get("seed"), top_logprobs=given.get("top_logprobs"))
    if (given.get("top_logprobs") or 0) > _MOST_ALTERNATIVES:
        raise out_of_range("top_logprobs", given["top_logprobs"], f"at most {_MOST_ALTERNATIVES}")
    if given.get("on_limit", "raise") not in ("raise", "close"):
        raise out_of_range("on_limit", given["on_limit"], "'raise' or 'close'")
    for name in ("system", "source"):
        if not isinstance(given.get(name), str | None):
            raise out_of_range(name, given[name], "a str")
    if not isinstance(examples := given.get("examples") or (), Iterable):
        raise out_of_range("examples", examples, "a list of pairs of a text and its value")
    with blaming("tools"):
        given["tools"] = as_tools(given.get("tools") or ())
    if given.get("on_limit") == "close" and _may_call(given):
        fix = " would shorten a tool call into one that the model did not mean: leave it out, or pass "
        raise UsageError([Option("on_limit", "close"), fix, Option("tool_choice", "none"), "."])
    return given | {"examples": list(examples), "stop": _stop_strings(given.get("stop"))}


def _may_call(options: dict[str, Any]) -> bool:
    return bool(options["tools"]) and options.get("tool_choice") != "none"


def _as_list(prompt: Any) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _count_system(messages: list[Any]) -> int:
    """How many system messages open the conversation."""
    roles = [each.role for each in read_messages(messages)] if messages else []
    return next((index for index, role in enumerate(roles) if role != "system"), len(roles))


def _last_words(prompt: Any, raw: str) -> str:
    """The user's, which quotes come from by default."""
    if isinstance(prompt, str):
        return prompt
    return raw or next((each.text for each in reversed(read_messages(prompt)) if each.role == "user"), "")


def _stop_strings(given: Any) -> Sequence[str]:
    strings = [given] if isinstance(given, str) else given or []
    if not (isinstance(strings, list | tuple) and all(each and isinstance(each, str) for each in strings)):
        raise out_of_range("stop", given, "strings that are not empty")
    return strings
