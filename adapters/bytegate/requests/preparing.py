"""From a prompt, an output and options to a prepared request: all that the loop needs, in one place."""

import operator
import reprlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, cast

from bytegate.chat import ChatFormat, Turn, check_fits, plain_turn
from bytegate.chat.messages import read_messages
from bytegate.chat.wording import NO_TEXT, example_turns, tag_phrasing, tags_of
from bytegate.decoding.policies import Policy
from bytegate.decoding.policies.backtracking import Backtracking
from bytegate.decoding.policies.calls import CallOrAnswer, NewCall, UnknownTool
from bytegate.decoding.policies.closing import Closing
from bytegate.decoding.policies.healing import Healing
from bytegate.decoding.policies.logprobs import Logprobs
from bytegate.decoding.policies.overruling import Overruling
from bytegate.decoding.policies.quoted import StandardSpelling
from bytegate.decoding.policies.repair import Repairing
from bytegate.decoding.policies.repetition import Repetition
from bytegate.decoding.policies.scoring import Scoring, ScoringAfterReasoning, option_trees
from bytegate.decoding.policies.speculation import History, Speculation
from bytegate.decoding.policies.tags import Baseline, TagScoring, TagScoringAfterReasoning
from bytegate.decoding.runtime import common_length
from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.transcript import Transcript
from bytegate.decoding.writing import Writing
from bytegate.matching.matcher import Matcher
from bytegate.matching.sampling import Sampling
from bytegate.requests.options import ChatOptions, Options, SamplingOptions, checked, may_call
from bytegate.vocab.table import Table
from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import Option, PromptTooLong, UsageError, blaming
from bytegate_grammars.quotes import Quoting, Source, needs_source
from bytegate_grammars.quotes.values import QuotedValues
from bytegate_grammars.schema import JsonConstraint, TagSet
from bytegate_grammars.types import as_constraint

Prompt = str | Sequence[Any]  # A user's message, a list of messages, or a list of token ids.

_ANY_MESSAGE = {"role": "user", "content": "\u2400"}  # No real one begins so.
_MOST_HISTORIES = 32  # Constraints. The history of one may take 6 MB.
_NEED_TEMPLATE = sorted(
    ChatOptions.__annotations__.keys() - {"describe", "parallel_tool_calls"} | {"system", "examples"}
)


class Backend:
    """A runtime's scheduler, and what its requests keep for each other."""

    def __init__(self, scheduler: Scheduler, table: Table) -> None:
        self.scheduler = scheduler
        self.option_trees = option_trees(table)
        self.tag_likings: Callable[[Hashable], list[Any]] = lru_cache(limits.CACHED_GRAMMARS)(lambda key: [])
        self.history: Callable[[Hashable], History] = lru_cache(_MOST_HISTORIES)(lambda grammar: History())


@dataclass(frozen=True)
class Request:
    """It never changes, so it can be run any number of times."""

    scheduler: Scheduler
    turn: Turn
    constraint: Constraint[Any]  # The turn's, with the source of its quotes.
    matcher: Matcher  # At the start of the output.
    max_tokens: int
    sampling: Sampling
    seed: int | None
    top_logprobs: int | None  # None if steps get no odds.
    policies: Sequence[Callable[[Transcript], Policy]]
    prefix: Sequence[int]  # What the prompt cache on disk may keep.
    stop: Sequence[str]
    group: object  # Requests with the same one take turns with others as one.

    def task(self, index: int) -> Writing:
        """`index` is its place in a batch, so that each has random numbers of its own."""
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


class Preparer:
    """Options that have been checked, for one prompt or a whole batch."""

    def __init__(
        self, chat_format: ChatFormat, backend: Backend, options: Options, group: object = None
    ) -> None:
        backend.scheduler.check_process()
        self._format, self._backend, self._n_ctx = chat_format, backend, backend.scheduler.runtime.n_ctx
        self._options = given = checked(options)
        self._group = object() if group is None else group
        self._sampling = Sampling(
            **{name: given[name] for name in given.keys() & SamplingOptions.__annotations__}
        )
        self._chat = {name: given[name] for name in given.keys() & ChatOptions.__annotations__}
        # A bias names the output's own tokens, and after a lead-in the model would choose among others.
        self._chat["lead_in"] = not self._sampling.logit_bias
        self._top_logprobs = given.get("top_logprobs") or (0 if given.get("logprobs") else None)
        self._turns = partial(example_turns, n_ctx=self._n_ctx, describe=given.get("describe", True))
        self._fixed_turns = lru_cache(16)(partial(self._turns, given["examples"]))

    def prepare(self, prompt: Prompt, output: object) -> Request:
        options, vocab, scheduler = self._options, self._format.vocab, self._backend.scheduler
        with blaming("output"):
            wanted = None if output is None else as_constraint(output)
        source = options.get("source")
        if isinstance(wanted, Quoting):
            source, wanted = wanted.source.text if source is None else source, wanted.unbound

        prompt = cast(Any, prompt).tolist() if hasattr(prompt, "tolist") else prompt
        ids = self._raw_ids(prompt)

        @lru_cache(1)
        def quoted() -> Source:
            return Source(_last_words(prompt, vocab.decode(ids or ())) if source is None else source)

        examples, votes = self._examples(prompt, wanted) if ids is None else ([], {})
        values = None
        if isinstance(wanted, JsonConstraint) and wanted.quoted:
            with blaming("output"):
                wanted = values = QuotedValues(wanted, quoted())
        if ids is None:
            turn = self._chat_turn(prompt, wanted, examples)
        else:
            turn = replace(plain_turn(vocab, ids, wanted), ends_inside_reply=isinstance(prompt, str))
        if (longest := len((turn.answer or turn).prompt)) >= self._n_ctx:
            raise PromptTooLong(longest, self._n_ctx)

        def with_source(constraint: Constraint[Any]) -> Constraint[Any]:
            has_quotes = values or needs_source(constraint.grammar_for(vocab.table))
            return Quoting(constraint, quoted(), wanted) if has_quotes else constraint

        def matcher_for(constraint: Constraint[Any]) -> Matcher:
            return vocab.matcher(with_source(constraint))

        with blaming("output" if output is not None else "tools"):
            constraint = with_source(turn.constraint)
            matcher = (
                matcher_for(turn.without_output.constraint)
                if turn.without_output
                else vocab.matcher(constraint)
            )
            policies = [*self._policies(turn, matcher_for, votes)]
        if isinstance(constraint, Quoting):
            policies.append(partial(StandardSpelling, quoting=constraint))
        if scheduler.costs:
            grammar = (values.unbound if values else turn.constraint).grammar_for(vocab.table)
            policies.append(partial(Speculation, history=self._backend.history(grammar)))
        is_free = output is None and options.get("tool_choice") in (None, "auto", "none")
        return Request(
            scheduler,
            turn,
            constraint,
            matcher,
            options.get("max_tokens") or self._n_ctx,
            self._sampling,
            options.get("seed"),
            self._top_logprobs,
            policies,
            self._prefix(prompt, turn, wanted) if scheduler.prompt_cache and ids is None else (),
            options["stop"] if is_free else (),
            self._group,
        )

    def _policies(
        self, turn: Turn, matcher_for: Callable[[Constraint[Any]], Matcher], votes: Mapping[str, float]
    ) -> Iterator[Callable[[Transcript], Policy]]:
        """In the order in which they are heard."""
        options, trees = self._options, self._backend.option_trees
        labels = self._scored_labels(turn.output)
        if len(labels) > 1 and turn.output is turn.constraint:
            yield partial(Scoring, options=labels, votes=votes, trees=trees, heals=turn.ends_inside_reply)
        elif len(labels) > 1:
            yield partial(ScoringAfterReasoning, options=labels, votes=votes, trees=trees)
        elif (tags := tags_of(turn.output)) and self._may_score:
            yield self._tag_scoring(turn, tags)
        if turn.ends_inside_reply:
            yield Healing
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
        yield Backtracking
        if options.get("repair", True):
            yield Repairing
        yield Overruling
        if not (options.get("allow_repeats") or options.get("max_tokens")):
            yield Repetition
        if options.get("on_limit") == "close":
            yield Closing
        if self._top_logprobs is not None:
            yield Logprobs

    @property
    def _may_score(self) -> bool:
        return not (self._sampling.logit_bias or may_call(self._options))

    def _scored_labels(self, output: Constraint[Any] | None) -> tuple[str, ...]:
        return (*output.labels,) if output and self._may_score else ()

    def _tag_scoring(self, turn: Turn, tags: TagSet) -> Callable[[Transcript], Policy]:
        trees = self._backend.option_trees
        if turn.output is not turn.constraint:
            return partial(TagScoringAfterReasoning, tags=tags, trees=trees, heals=False)
        scoring = partial(TagScoring, tags=tags, trees=trees, heals=turn.ends_inside_reply)
        if not turn.has_lead_in:
            return scoring
        prompt = self._chat_turn(NO_TEXT, turn.output, []).prompt
        baseline = Baseline(prompt, self._backend.tag_likings((*prompt, *tags.members)))
        return partial(scoring, phrasing=partial(tag_phrasing, tags), baseline=baseline)

    def _examples(
        self, prompt: Any, output: Constraint[Any] | None
    ) -> tuple[list[dict[str, str]], Mapping[str, float]]:
        """Earlier turns of the chat, or else votes among the options."""
        examples = self._options["examples"]
        if isinstance(examples, list):
            return self._fixed_turns(output) if examples else [], {}
        text = _last_words(prompt, "")
        if len(self._scored_labels(output)) > 1 and (votes := examples.votes_for(text, output)):
            return [], votes
        rows = examples.rows_for(text, output)
        return self._turns(rows, output) if rows else [], {}

    def _chat_turn(self, prompt: Any, output: Constraint[Any] | None, examples: list[dict[str, str]]) -> Turn:
        system = [{"role": "system", "content": text} for text in [self._options.get("system")] if text]
        if system or examples:
            given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            own = _count_system(given)
            prompt = [*system, *given[:own], *examples, *given[own:]]
        chat = self._chat | {"describe": False} if examples else self._chat  # They have the sketch.
        return self._format.turn(prompt, output=output, n_ctx=self._n_ctx, **chat)

    def _prefix(self, prompt: Any, turn: Turn, output: Constraint[Any] | None) -> list[int]:
        """The start of a prompt that stays when the conversation is another: no user's words are in it."""
        given = [] if isinstance(prompt, str) else list(prompt)
        examples = self._options["examples"]
        fixed = self._fixed_turns(output) if examples and isinstance(examples, list) else []
        try:
            other = self._chat_turn([*given[: _count_system(given)], _ANY_MESSAGE], output, fixed).prompt
        except UsageError:  # An option needs more of the conversation.
            return []
        return other[: common_length(other, turn.prompt)]

    def _raw_ids(self, prompt: Any) -> list[int] | None:
        """The tokens of a prompt that goes through no template."""
        vocab = self._format.vocab
        if not isinstance(prompt, str | list | tuple):
            fix = "pass a str, or a list of messages or of token ids"
            raise UsageError(f"The prompt is {reprlib.repr(prompt)}: {fix}.", parameter="prompt")
        ids = None
        if prompt and not isinstance(prompt, str) and hasattr(prompt[0], "__index__"):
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
            raise UsageError("The prompt is empty: give it some text.", parameter="prompt")
        for name in _NEED_TEMPLATE if ids is not None else ():
            if (value := self._options.get(name)) and value not in ("auto", "none"):
                fix = " needs the chat template: pass a str or messages, without "
                raise UsageError([Option(name), fix, Option("raw", True), "."])
        return ids


def _count_system(messages: list[Any]) -> int:
    """How many system messages open the conversation."""
    roles = [each.role for each in read_messages(messages)] if messages else []
    return next((index for index, role in enumerate(roles) if role != "system"), len(roles))


def _last_words(prompt: Any, raw: str) -> str:
    """The user's, which quotes come from by default."""
    if isinstance(prompt, str):
        return prompt
    return raw or next((each.text for each in reversed(read_messages(prompt)) if each.role == "user"), "")
