"""Speculation: drafting the next tokens, so that one pass gives the logits after each of them too.

A draft only fetches logits early. Every token is still chosen from the model's own, so a wrong draft costs
time and changes nothing. Several rules propose a token, and the one with the best record wins:

    usual   what followed here before             "city": -> null
    layout  the punctuation that JSON wants       "city": -> ␣"
    key     the next key of the schema            , " -> country
    start   a word of the prompt to begin with    "city": " -> New
    copy    what follows the value in the prompt  "New -> York
    end     what ended this value before          "New York -> ",
"""

import re
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import DraftToken, Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate.matching.matcher import Matcher
from bytegate_grammars.schema.domains import Object

_LONGEST_DRAFT = 24  # Tokens. The odds seldom last longer, and one miss wastes all after it.
_LEAST_ODDS = 0.12  # On a CPU, no token that is less likely pays for its place in a pass.
_MOST_RECORDS = 20_000  # That is about 6 MB.
_MEMORY = 0.98  # A record reflects about the last fifty tries, so it follows a change of task.
_PRIOR_TRIES = 1.5  # A rule's prior odds count for this many tries, so two misses outweigh them.
_WORD = re.compile(rb"(?<![\w\x80-\xff])([\w\x80-\xff]+)")
_KEY = re.compile(rb'([^"]*)":(?!.*":)', re.DOTALL)
_ENDS_SCALAR = re.compile(rb"[}\]]|^,$").search
_AFTER_SEPARATOR = (b' "', b' {"', b" [", b" ")  # The last begins a number.
_LAST_WORDS = 80  # Of the prompt, where a value may start.
# The odds before there is any record, by what the copy would go on with.
_COPY_ODDS = {"letter": 0.9, "name": 0.7, "word": 0.4, "mark": 0.15, "line": 0.1}
_COPY_OR_END = 0.85  # The odds that a value does one of the two. A long one is a passage, and goes on.


class Record(NamedTuple):
    """How often a rule was right. For a vote, `hits` is the lead of its `favourite`."""

    hits: float = 0
    tries: float = 0
    favourite: Any = None


Records = dict[Hashable, Record]


class History:
    """The records of a model's outputs. An output counts once another prompt has begun.

    So the same call twice runs the same passes, whose size shifts the logits a little.
    """

    def __init__(self) -> None:
        self._records: Records = {}
        self._last: tuple[int, Records] = 0, {}  # By a prompt's hash, which keeps none of its images alive.

    def before(self, prompt: int) -> Records:
        if prompt != self._last[0]:
            kept = self._records if len(self._records) < _MOST_RECORDS else {}
            self._records, self._last = kept | self._last[1], (0, {})
        return self._records

    def add(self, prompt: int, records: Records) -> None:
        self.before(prompt)
        self._last = prompt, records


class _Place(NamedTuple):
    """Where an output stands, as far as the rules care."""

    field: bytes | tuple[int, ...] = ()  # The last key. Outside JSON, the last forced tokens.
    quotes: int = 0  # Quotation marks since.
    last: int = -1
    value: bytes = b""  # What has been written since the key or a quotation mark.
    length: int = 0  # Of that, in tokens.
    copied: int = 0  # Where in the prompt the last copy stands.

    @property
    def is_in_string(self) -> bool:
        return self.quotes % 2 == 1


class _Proposal(NamedTuple):
    token: int
    rule: Hashable  # It has a record for each field, and one for all.
    prior: float  # Its odds before there is any record.
    copied: int = -1  # Where in the prompt it comes from, if it does.


class _Word(NamedTuple):
    text: bytes
    start: int
    before: bytes  # The word before it, in lower case.


class Speculation(Policy):
    def __init__(self, transcript: Transcript, history: History) -> None:
        super().__init__(transcript)
        self._pieces = transcript.matcher.table.pieces
        self._prompt = hash(tuple(transcript.prompt))
        self._history, self._shared = history, history.before(self._prompt)
        self._own: Records = {}
        self._place, self._length = _Place(), 0
        self._spellings: dict[bytes, list[int]] = {}
        transcript.logits.draft = self.draft

    def on_choice(self, step: Step, logits: Logits) -> Step:
        if step.source == "sampled":
            self._learn(step.token)
        else:  # The model had to be asked about forced text in this field, so drafts must fetch logits there.
            self._own["asked", self._catch_up().field] = Record(1, 1)
        return step

    def on_finish(self, reason: FinishReason) -> Work[FinishReason]:
        yield from ()
        self._history.add(self._prompt, self._own)
        return reason

    def _learn(self, token: int) -> None:
        """Updates the records with a token that the model chose, before the transcript takes it."""
        place = self._catch_up()
        copied = place.copied
        for proposal in self._proposals(place, self.transcript.matcher, self.transcript.text):
            for key in (proposal.rule, place.field), (proposal.rule, None):
                hits, tries, _ = self._record(key)
                self._own[key] = Record(_MEMORY * hits + (proposal.token == token), _MEMORY * tries + 1)
            if proposal.token == token and proposal.copied >= 0:
                copied = proposal.copied
        self._vote(("next", place.field, place.quotes, place.last), token)
        self._vote(("next", place.last), token)
        piece, prompt = self._pieces[token], self.transcript.prompt_text
        if place.value.strip():
            if b'"' in piece if place.is_in_string else _ENDS_SCALAR(piece):
                self._vote(("ender", place.field, place.is_in_string), token)
                if b"}" in piece:
                    self._vote(("closer", place.is_in_string), token)
        elif first := piece.strip():
            for word in islice((word for word in self._words if prompt.startswith(first, word.start)), 1):
                self._vote(("after", place.field), word.before)
                copied = word.start
        self._place, self._length = self._after(place._replace(copied=copied), token, False), self._length + 1

    def draft(self) -> list[DraftToken]:
        """The best proposal, again and again, with all that the grammar forces after it."""
        transcript, place, draft = self.transcript, self._catch_up(), list[DraftToken]()
        matcher, odds, forced = transcript.matcher, 1.0, transcript.matcher.forced()
        text = transcript.text
        while len(draft) < min(_LONGEST_DRAFT, transcript.max_tokens - len(transcript) - 1):
            is_forced = bool(forced)
            if is_forced:
                proposal: _Proposal | None = _Proposal(forced.pop(0), None, 1)
            else:
                proposal, odds = self._best(place, matcher, text, odds)
            if (
                proposal is None
                or proposal.token in matcher.table.eos_ids
                or not matcher.allows(proposal.token)
            ):
                break
            matcher = matcher if draft else matcher.fork()
            matcher.advance(proposal.token)
            place = place._replace(copied=proposal.copied) if proposal.copied >= 0 else place
            place = self._after(place, proposal.token, is_forced)
            text += self._pieces[proposal.token]
            forced = forced or matcher.forced()
            is_asked = not is_forced and bool(self._record(("asked", place.field)).hits)
            saves_pass = is_asked or not (forced or matcher.must_stop)
            gives_odds = transcript.top_logprobs is not None and bool(forced)
            draft.append(DraftToken(proposal.token, odds, saves_pass, saves_pass or gives_odds))
        while draft and not draft[-1].needs_logits:
            draft.pop()
        return draft

    def _best(
        self, place: _Place, matcher: Matcher, text: bytes, odds: float
    ) -> tuple[_Proposal | None, float]:
        """The likeliest proposal, and the odds of it after a draft that has `odds`."""
        best, most = None, _LEAST_ODDS / odds
        for proposal in self._proposals(place, matcher, text):
            chance = proposal.prior
            for key in (proposal.rule, None), (proposal.rule, place.field):  # A new field has only the first.
                hits, tries, _ = self._record(key)
                chance = (hits + _PRIOR_TRIES * chance) / (tries + _PRIOR_TRIES)
            if chance > most:
                best, most = proposal, chance
        return best, odds * most

    def _proposals(self, place: _Place, matcher: Matcher, text: bytes) -> Iterator[_Proposal]:
        """Each rule's token after the output `text`, if it has one that `matcher` allows."""
        here = self._record(("next", place.field, place.quotes, place.last)).favourite
        if here is not None and matcher.allows(here):
            yield _Proposal(here, ("usual", place.quotes, place.last), 0.5 if place.field else 0.2)
        elif (anywhere := self._record(("next", place.last)).favourite) is not None and matcher.allows(
            anywhere
        ):
            yield _Proposal(anywhere, ("anywhere", place.last), 0.2)
        if isinstance(place.field, bytes) and not place.is_in_string and text.endswith((b":", b",")):
            yield from self._first_allowed(matcher, map(self._token, _AFTER_SEPARATOR), "layout", 0.7)
        elif place.value.strip():
            yield from self._continuations(place, matcher)
        elif place.field or text.endswith(b'"'):
            yield from (each for each in self._starts(place, matcher, text) if matcher.allows(each.token))

    def _continuations(self, place: _Place, matcher: Matcher) -> Iterator[_Proposal]:
        value = place.value.lstrip()
        token, end = self._copy(value, place.copied)
        is_long = place.length > 7
        stage = "long" if is_long else min(place.length, 3)  # A value is likelier to end as it grows.
        kind, prior = "none", 0.0
        if token is not None and matcher.allows(token):
            kind = _kind(self._pieces[token])
            prior = max(_COPY_ODDS[kind], _COPY_OR_END if is_long else 0)
            yield _Proposal(token, ("copy", kind, stage), prior, end)
        yield from self._first_allowed(matcher, [self._token(b'":')], "colon", 0.9)
        enders = [
            self._record(("ender", place.field, place.is_in_string)).favourite,
            self._token(b'",' if place.is_in_string else b","),
            self._record(("closer", place.is_in_string)).favourite,
        ]
        prior = _COPY_OR_END - prior if place.field else 0
        yield from self._first_allowed(matcher, enders, ("end", kind, stage), prior)

    def _starts(self, place: _Place, matcher: Matcher, text: bytes) -> Iterator[_Proposal]:
        """Proposes how a text begins: as a key, as an option that the prompt names, or with a word of it."""
        if not text.endswith((b'"', b" ")):
            yield from self._beginning(b' "', "layout", 0.7)
            return
        is_number = text.endswith(b" ")
        words = [word for word in self._words if word.text[:1].isdigit() == is_number]
        if not (is_number or self._allows(matcher, b"~")):  # It is one of a list.
            keys = ((key + b'"', "key", -1) for key in self._keys(text))
            mentions = (
                (each, "mention", word.start) for word in words for each in (word.text, word.text.lower())
            )
            for option, rule, start in chain(keys, mentions):
                if len(option) > 2 and self._allows(matcher, option):
                    yield from self._beginning(option, rule, 0.7, start)
                    return
            return
        before = self._record(("after", place.field)).favourite
        known = (word for word in words if word.before == before)
        fresh = (
            word for word in words if word.start > place.copied and (is_number or word.text[:1].isupper())
        )
        for rule, word in ("known", next(known, None)), ("fresh", next(fresh, None)):
            if word:
                yield from self._beginning(word.text, rule, 0.4, word.start)

    def _keys(self, text: bytes) -> Iterator[bytes]:
        """The schema's keys in order, if one begins at the end of `text`."""
        place = self.transcript.json.at(text)
        if place and place.scan.inside == "key":
            for domain in place.domains(place.scan.open.parent.path):
                if isinstance(domain, Object):
                    yield from (key.encode() for key in domain.properties)

    def _beginning(self, text: bytes, rule: str, prior: float, copied: int = -1) -> list[_Proposal]:
        return [_Proposal(token, rule, prior, copied) for token in self._spelled(text)[:1]]

    def _first_allowed(
        self, matcher: Matcher, tokens: Iterable[int | None], rule: Hashable, prior: float
    ) -> list[_Proposal]:
        for token in tokens:
            if token is not None and matcher.allows(token):
                return [_Proposal(token, rule, prior)]
        return []

    def _allows(self, matcher: Matcher, text: bytes) -> bool:
        tokens = self._spelled(text)
        return bool(tokens) and matcher.count_allowed(tokens) == len(tokens)

    def _token(self, text: bytes) -> int | None:
        return next(iter(self._spelled(text)), None)

    def _copy(self, value: bytes, copied: int) -> tuple[int | None, int]:
        """The token that follows the end of `value` in the prompt or the output, and where that ends."""
        prompt = self.transcript.prompt_text
        for needle in dict.fromkeys([value[-40:], value[-10:]]):
            at = prompt.find(needle, max(copied - len(needle), 0), copied + len(needle) + 1)
            if (at := at if at >= 0 else prompt.rfind(needle)) >= 0:
                end = at + len(needle)
                index = bisect_left(self._prompt_ends, end)
                if self._prompt_ends[index] == end:
                    return next(iter(self.transcript.prompt_tokens[index + 1 : index + 2]), None), end
                return self._token(prompt[end : self._prompt_ends[index]]), end
        text, ends = self.transcript.text, self.transcript.ends
        if len(needle) > 5 and (at := text.rfind(needle, 0, len(text) - 1)) >= 0:
            index = bisect_left(ends, at + len(needle))
            if ends[index] == at + len(needle):
                return self.transcript.steps[index].token, -1
        return None, -1

    def _catch_up(self) -> _Place:
        """The place after the steps so far, which a policy may have rewritten."""
        steps = self.transcript.steps
        if self._length > len(steps) or (self._length and steps[self._length - 1].token != self._place.last):
            self._place, self._length = _Place(), max(len(steps) - 16, 0)
        for step in steps[self._length :]:
            self._place = self._after(self._place, step.token, step.source == "forced")
        self._length = len(steps)
        return self._place

    def _after(self, place: _Place, token: int, is_forced: bool) -> _Place:
        """The place after one more token."""
        piece = self._pieces[token]
        text = place.value[-40:] + piece
        if key := _KEY.search(text):
            rest = text[key.end() :]
            return _Place(key[1], rest.count(b'"'), token, rest.rpartition(b'"')[2], 0, place.copied)
        if is_forced and not isinstance(place.field, bytes) and b'"' not in text and not place.is_in_string:
            earlier = () if place.length else place.field[-3:]
            return _Place((*earlier, token), 0, token, b"", 0, place.copied)
        quotes = piece.count(b'"') - text[-len(piece) - 1 :].count(rb"\"")
        length = 0 if quotes else place.length + 1
        return _Place(
            place.field, place.quotes + quotes, token, text.rpartition(b'"')[2], length, place.copied
        )

    def _record(self, key: Hashable) -> Record:
        return self._own.get(key) or self._shared.get(key) or Record()

    def _vote(self, key: Hashable, choice: Hashable) -> None:
        """Keeps the choice that is made most, if any is made half the time."""
        lead, _, favourite = self._record(key)
        lead += 1 if choice == favourite else -1
        self._own[key] = Record(min(lead, 4), 0, favourite) if lead > 0 else Record(1, 0, choice)

    def _spelled(self, text: bytes) -> list[int]:
        if text not in self._spellings:
            self._spellings[text] = self.transcript.matcher.spell(text)
        return self._spellings[text]

    @cached_property
    def _prompt_ends(self) -> list[int]:
        return list(accumulate(len(self._pieces[token]) for token in self.transcript.prompt_tokens))

    @cached_property
    def _words(self) -> list[_Word]:
        """The last words of the prompt, after any sketch of the output."""
        text = self.transcript.prompt_text
        found = list(_WORD.finditer(text, max(len(text) - 8 * _LAST_WORDS, text.rfind(b"}\n") + 1, 0)))
        befores = [b"", *(word[0].lower() for word in found)]
        return [_Word(word[0], word.start(), before) for before, word in zip(befores, found, strict=False)]


def _kind(piece: bytes) -> str:
    """What a token does in a text: go on with a word, begin a name or a word, or end something."""
    if piece[:1].isalnum() or piece[:1] > b"\x7f":
        return "letter"
    if piece[:1] == b" " and (piece[1:2].isalnum() or piece == b" "):
        return "word" if piece[1:2].islower() else "name"
    return "line" if piece[:1] in b"\n<" else "mark"
