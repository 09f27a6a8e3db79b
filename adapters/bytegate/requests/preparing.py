"""A `Preparer` turns a prompt, an output and options into a `Request`, which has all that the loop needs.

It renders the prompt, compiles the constraint and chooses the policies. The model does not run here.
"""

import operator
import reprlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

from bytegate.chat import ChatFormat, Turn, check_fits, plain_turn
from bytegate.chat.messages import Message, as_messages, is_content, read_messages
from bytegate.chat.wording import NO_TEXT, example_turns, tag_phrasing, tags_of
from bytegate.decoding.policies import Policy
from bytegate.decoding.policies.backtracking import Backtracking
from bytegate.decoding.policies.healing import Healing
from bytegate.decoding.policies.logprobs import Logprobs
from bytegate.decoding.policies.overruling import Overruling
from bytegate.decoding.policies.repair import Repairing
from bytegate.decoding.policies.repetition import Repetition
from bytegate.decoding.policies.scoring import Scoring, ScoringAfterReasoning, option_trees
from bytegate.decoding.policies.speculation import History, Speculation
from bytegate.decoding.runtime import common_length
from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.transcript import Transcript
from bytegate.decoding.writing import Writing
from bytegate.matching.matcher import Matcher
from bytegate.matching.sampling import Sampling
from bytegate.matching.vocabulary import Vocabulary
from bytegate.requests.options import ChatOptions, Options, SamplingOptions, among, checked, may_call
from bytegate.runtimes.loading import Vision
from bytegate.vocab.table import Table
from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import Option, PromptTooLong, UsageError, blaming
from bytegate_grammars.quotes import Quoting, Source
from bytegate_grammars.quotes.values import QuotedValues
from bytegate_grammars.schema import JsonConstraint, TagSet
from bytegate_grammars.types import as_constraint


class _PilImage(Protocol):
    def getbands(self) -> Any: ...


# A user's message (a text, an image, or a list of them), a list of messages, or a list of token ids.
Prompt = str | Path | _PilImage | Sequence[Any]
PolicyMaker = Callable[[Transcript], Policy]

# It stands in for the user's message, to find where a prompt's fixed start ends. No real one begins so.
_ANY_MESSAGE = {"role": "user", "content": "\u2400"}
# The options that would be lost on a raw prompt, and so are refused with one.
_NEED_TEMPLATE = sorted(
    ChatOptions.__annotations__.keys() - {"describe", "parallel_tool_calls"} | {"system", "examples"}
)
_EMPTY = "The prompt is empty: give it some text."
_CACHED_EXAMPLES = 16  # Outputs for which the examples stay written. Most batches have only one.


class Backend:
    """A runtime's scheduler, and the caches that all requests on it share."""

    def __init__(self, scheduler: Scheduler, table: Table, vision: Vision | None = None) -> None:
        self.scheduler, self.vision = scheduler, vision
        self.option_trees = option_trees(table)
        # The same list for the same key. The first request fills it with its tags' odds without a text.
        self.tag_baselines: Callable[[Hashable], list[Any]] = lru_cache(limits.CACHED_GRAMMARS)(lambda _: [])
        self.history = History()  # Earlier outputs, which speculation drafts from.


@dataclass(frozen=True)
class Request:
    """A prompt, an output and options, ready to run. It never changes, so it can run any number of times."""

    scheduler: Scheduler
    vision: Vision | None
    turn: Turn  # The prompt's ids, and a reader for the reply.
    constraint: Constraint[Any]  # The turn's, with its quotes held to their source.
    matcher: Matcher  # At the start of the output.
    max_tokens: int
    sampling: Sampling
    seed: int | None
    top_logprobs: int | None  # None if steps get no odds.
    policies: Sequence[PolicyMaker]
    prefix: Sequence[int]  # What the prompt cache on disk may keep.
    stop: Sequence[str]
    group: object  # Requests in one group, such as a batch, share one turn in the scheduler.

    def task(self, index: int) -> Writing:
        """A new task that writes the output. `index` is its place in a batch, which varies the seed."""
        seed = None if self.seed is None else [self.seed, index]
        transcript = Transcript(
            self.turn.prompt,
            self.constraint,
            self.matcher.fork(),
            self.max_tokens,
            self.scheduler.runtime.n_ctx,
            self.sampling,
            seed,
            self.top_logprobs,
        )
        task = Writing(transcript, [make(transcript) for make in self.policies])
        task.group, task.prefix = self.group, self.prefix
        return task


class _Quotes:
    """Binds a request's constraints to the source of their quotes. One without quotes passes unchanged.

    The source is `given`, or else the constraint's own, or else `default()`, which is called only if needed.
    """

    def __init__(
        self, vocab: Vocabulary, output: object, given: str | None, default: Callable[[], str]
    ) -> None:
        wanted = None if output is None else as_constraint(output)
        if isinstance(wanted, Quoting):
            if given is None:
                given = wanted.source.text
            wanted = wanted.unbound
        self._vocab, self._given, self._default = vocab, given, default
        self.unbound = wanted  # The output as the user declared it.
        self.output = wanted  # As the model writes it: `Quoted` values are copied as the source prints them.
        if isinstance(wanted, JsonConstraint) and wanted.quoted:
            self.output = QuotedValues(wanted, self._source)

    @cached_property
    def _source(self) -> Source:
        return Source(self._default() if self._given is None else self._given)

    def bound(self, constraint: Constraint[Any]) -> Constraint[Any]:
        if self.output is not self.unbound or constraint.needs_source:
            return Quoting(constraint, self._source, self.output)
        return constraint

    def matcher(self, constraint: Constraint[Any]) -> Matcher:
        return self._vocab.matcher(self.bound(constraint))


class Preparer:
    """Checks the options once, and then prepares a request for one prompt, or for each of a batch."""

    def __init__(
        self, chat_format: ChatFormat, backend: Backend, options: Options, group: object = None
    ) -> None:
        backend.scheduler.check_process()
        self._format, self._backend, self._n_ctx = chat_format, backend, backend.scheduler.runtime.n_ctx
        self._options = given = checked(options)
        self._group = object() if group is None else group
        self._sampling = Sampling(**among(given, SamplingOptions))
        self._chat = among(given, ChatOptions)
        # A bias names the output's own tokens, and after a lead-in the model would choose among others.
        self._chat["lead_in"] = not self._sampling.logit_bias
        self._top_logprobs = given.get("top_logprobs") or None
        if given.get("logprobs") and self._top_logprobs is None:
            self._top_logprobs = 0  # Each step gets its own odds, and no alternatives.
        self._as_messages = partial(example_turns, n_ctx=self._n_ctx, describe=given.get("describe", True))
        self._fixed_examples = lru_cache(_CACHED_EXAMPLES)(partial(self._as_messages, given["examples"]))

    def prepare(self, prompt: Any, output: object) -> Request:
        """Raises whatever is wrong with the prompt or the output, before any token is written."""
        options, vocab, backend = self._options, self._format.vocab, self._backend
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # An array or a tensor of ids.
        ids = self._raw_ids(prompt)
        if ids is None and output is not None and not options.get("system") and _says_nothing(prompt):
            raise UsageError(_EMPTY, parameter="prompt")  # The model would make a value up.
        with blaming("output"):
            quotes = _Quotes(vocab, output, options.get("source"), partial(self._default_source, prompt, ids))

        if ids is None:
            examples, votes = self._examples(prompt, quotes.unbound)
            turn = self._chat_turn(prompt, quotes.output, examples)
        else:
            votes = {}
            turn = replace(plain_turn(vocab, ids, quotes.output), ends_inside_reply=is_content(prompt))
        longest = len((turn.answer or turn).prompt)  # The answer's prompt has the sketch as well.
        if longest >= self._n_ctx:
            raise PromptTooLong(longest, self._n_ctx)

        with blaming("output" if output is not None else "tools"):
            constraint = quotes.bound(turn.constraint)
            # A model that may call tools or give an output begins without the output's constraint.
            first = quotes.bound(turn.without_output.constraint) if turn.without_output else constraint
            matcher = vocab.matcher(first)
            policies = list(self._policies(turn, constraint, quotes, votes))
        prefix = []
        if backend.scheduler.prompt_cache and ids is None:
            prefix = self._prefix(prompt, turn, quotes)
        is_free_text = output is None and options.get("tool_choice") in (None, "auto", "none")
        return Request(
            scheduler=backend.scheduler,
            vision=backend.vision,
            turn=turn,
            constraint=constraint,
            matcher=matcher,
            max_tokens=options.get("max_tokens") or self._n_ctx,
            sampling=self._sampling,
            seed=options.get("seed"),
            top_logprobs=self._top_logprobs,
            policies=policies,
            prefix=prefix,
            stop=options["stop"] if is_free_text else (),
            group=self._group,
        )

    def _policies(
        self, turn: Turn, constraint: Constraint[Any], quotes: _Quotes, votes: Mapping[str, float]
    ) -> Iterator[PolicyMaker]:
        """The policies of one request, in the order in which their hooks run. Add a new one here.

        Those that few requests need are imported on use, so that the first call starts sooner.
        """
        options = self._options
        yield from self._scoring(turn, votes)
        if turn.ends_inside_reply:
            yield Healing
        if turn.answer or turn.earlier_calls or turn.optional_calls:
            yield from _call_policies(turn, quotes.matcher)
        yield Backtracking
        if options.get("repair", True):
            yield Repairing
        yield Overruling
        if not (options.get("allow_repeats") or options.get("max_tokens")):
            yield Repetition
        if options.get("on_limit") == "close":
            from bytegate.decoding.policies.closing import Closing

            yield Closing
        if self._top_logprobs is not None:
            yield Logprobs
        if isinstance(constraint, Quoting):
            from bytegate.decoding.policies.quoted import StandardSpelling

            yield partial(StandardSpelling, quoting=constraint)
        if self._backend.scheduler.costs:  # They are None if speculation is off.
            yield partial(Speculation, history=self._backend.history)

    def _scoring(self, turn: Turn, votes: Mapping[str, float]) -> Iterator[PolicyMaker]:
        """The policy that scores options whole, if the output is one of a list or a set of them.

        A turn's `constraint` is its `output` itself unless reasoning may come first.
        """
        trees = self._backend.option_trees
        labels = self._scored_labels(turn.output)
        if len(labels) > 1 and turn.output is turn.constraint:
            yield partial(Scoring, options=labels, votes=votes, trees=trees, heals=turn.ends_inside_reply)
        elif len(labels) > 1:
            yield partial(ScoringAfterReasoning, options=labels, votes=votes, trees=trees)
        elif (tags := tags_of(turn.output)) and self._may_score:
            yield self._tag_scoring(turn, tags)

    @property
    def _may_score(self) -> bool:
        """Scoring takes no token one by one, so a bias would be lost, and no call could begin."""
        return not (self._sampling.logit_bias or may_call(self._options))

    def _scored_labels(self, output: Constraint[Any] | None) -> tuple[str, ...]:
        return (*output.labels,) if output and self._may_score else ()

    def _tag_scoring(self, turn: Turn, tags: TagSet) -> PolicyMaker:
        from bytegate.decoding.policies.tags import Baseline, TagScoring, TagScoringAfterReasoning

        trees = self._backend.option_trees
        if turn.output is not turn.constraint:
            return partial(TagScoringAfterReasoning, tags=tags, trees=trees, heals=False)
        scoring = partial(TagScoring, tags=tags, trees=trees, heals=turn.ends_inside_reply)
        if not turn.has_lead_in:
            return scoring
        prompt = self._chat_turn(NO_TEXT, turn.output, []).prompt
        baseline = Baseline(prompt, self._backend.tag_baselines((*prompt, *tags.members)))
        return partial(scoring, phrasing=partial(tag_phrasing, tags), baseline=baseline)

    def _examples(
        self, prompt: Any, output: Constraint[Any] | None
    ) -> tuple[list[dict[str, str]], Mapping[str, float]]:
        """The examples as messages, or else the votes that a picker's rows give each option."""
        examples = self._options["examples"]
        if isinstance(examples, list):
            messages = self._fixed_examples(output) if examples else []
            return messages, {}
        text = _last_words(read_messages(prompt))
        if len(self._scored_labels(output)) > 1 and (votes := examples.votes_for(text, output)):
            return [], votes
        rows = examples.rows_for(text, output)
        messages = self._as_messages(rows, output) if rows else []
        return messages, {}

    def _chat_turn(self, prompt: Any, output: Constraint[Any] | None, examples: list[dict[str, str]]) -> Turn:
        """Renders the prompt through the template, after the `system` message and the examples."""
        system = []
        if self._options.get("system"):
            system = [{"role": "system", "content": self._options["system"]}]
        if system or examples:
            given = as_messages(prompt)
            own = _count_system(given)
            prompt = [*system, *given[:own], *examples, *given[own:]]
        chat = self._chat
        if examples:  # Their messages have the sketch already.
            chat = chat | {"describe": False}
        return self._format.turn(prompt, output=output, n_ctx=self._n_ctx, **chat)

    def _prefix(self, prompt: Any, turn: Turn, quotes: _Quotes) -> list[int]:
        """The start of a prompt that stays when the conversation is another: no user's words are in it."""
        given = as_messages(prompt)
        examples = self._options["examples"]
        fixed = self._fixed_examples(quotes.unbound) if examples and isinstance(examples, list) else []
        messages = [*given[: _count_system(given)], _ANY_MESSAGE]
        if self._options.get("continue_final_message"):
            messages.append(_ANY_MESSAGE | {"role": "assistant"})
        try:
            other = self._chat_turn(messages, quotes.output, fixed).prompt
        except UsageError:  # An option needs more of the conversation.
            return []
        return other[: common_length(other, turn.prompt)]

    def _default_source(self, prompt: Any, ids: list[int] | None) -> str:
        """What quotes come from without `source=`."""
        if isinstance(prompt, str):
            return prompt
        if ids is not None:
            return self._format.vocab.decode(ids)
        messages = read_messages(prompt)
        if any(message.images for message in messages):
            problem = (
                "A quote is a stretch of a text, and this prompt has an image: use a plain type, or pass "
            )
            raise UsageError([problem, Option("source"), " with the image's text."])
        return _last_words(messages)

    def _raw_ids(self, prompt: Any) -> list[int] | None:
        """The ids of a prompt that skips the template, or None for any other. It refuses a bad prompt."""
        vocab = self._format.vocab
        if not (is_content(prompt) or isinstance(prompt, list | tuple)):
            fix = "pass a str, an image, or a list of messages or of token ids"
            raise UsageError(f"The prompt is {reprlib.repr(prompt)}: {fix}.", parameter="prompt")
        ids = None
        if isinstance(prompt, list | tuple) and prompt and hasattr(prompt[0], "__index__"):
            if len(prompt) >= self._n_ctx:
                raise PromptTooLong(len(prompt), self._n_ctx)
            vocab.decode_bytes(prompt)  # It refuses what is no id.
            ids = list(map(operator.index, prompt))
        elif self._options.get("raw") and isinstance(prompt, str):
            check_fits(vocab.tokenize, prompt, self._n_ctx)
            ids = vocab.tokenize(prompt)
            if vocab.bos_id is not None and (not ids or (vocab.adds_bos and ids[0] != vocab.bos_id)):
                ids = [vocab.bos_id, *ids]
        elif self._options.get("raw"):
            raise UsageError(
                [Option("raw", True), " skips the chat template, so it cannot take messages: pass a str."]
            )
        if not ids and isinstance(prompt, str) and not prompt.strip():  # The model would make an answer up.
            raise UsageError(_EMPTY, parameter="prompt")
        if ids is None:
            return None
        for name in _NEED_TEMPLATE:
            if (value := self._options.get(name)) and value not in ("auto", "none"):
                fix = " needs the chat template: pass a str or messages, without "
                raise UsageError([Option(name), fix, Option("raw", True), "."])
        return ids


def _call_policies(turn: Turn, matcher_for: Callable[[Constraint[Any]], Matcher]) -> Iterator[PolicyMaker]:
    """For a turn in which the model may call tools."""
    from bytegate.decoding.policies.calls import CallOrAnswer, NewCall, UnknownTool

    if turn.answer and turn.without_output:
        reader, answer = turn.without_output.reader, partial(matcher_for, turn.answer.constraint)
        yield partial(CallOrAnswer, reader=reader, prompt=turn.answer.prompt, matcher=answer)
    if turn.earlier_calls:
        others = partial(matcher_for, turn.earlier_calls.others)
        yield partial(NewCall, reader=turn.reader, made=turn.earlier_calls.made, matcher=others)
    if optional := (turn.without_output or turn).optional_calls:
        yield partial(
            UnknownTool,
            spec=optional.spec,
            finish=optional.finish,
            prompt=(turn.answer or turn).prompt,
            matcher=lambda: matcher_for(turn.answer.constraint if turn.answer else optional.without()),
        )


def _says_nothing(prompt: Any) -> bool:
    """Whether this is a list of messages that are all blank. An image counts as text, by its placeholder."""
    if is_content(prompt) or not prompt:
        return False
    return not any(each.text.strip() or each.reasoning or each.calls for each in read_messages(prompt))


def _count_system(messages: list[Any]) -> int:
    """How many system messages open the conversation."""
    roles = [each.role for each in read_messages(messages)] if messages else []
    return next((index for index, role in enumerate(roles) if role != "system"), len(roles))


def _last_words(messages: list[Message]) -> str:
    """The text of the user's last message."""
    return next((each.words for each in reversed(messages) if each.role == "user"), "")
