"""Keeping the model's meaning where the mask refuses its favourite token, or would misread it.

The next best token is often nonsense, since the slip came a token or two earlier. So we go back, and write
what the model means: as JSON spells it, without the item that it repeats, or by its likeliest valid way.
"""

import heapq
import json
import re
from collections import Counter
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Oracle, Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.respelling import Meant, Respeller
from bytegate.matching.sampling import Sampling, log_softmax, top
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.json_spelling import Respelling
from bytegate_grammars.json_text import BRACKET, JsonScan, OpenValue
from bytegate_grammars.schema import JsonConstraint

_SURE, _RIVAL = np.log(0.3), np.log(3)  # A refused token this likely, and this far ahead of any allowed one.
_OPENING = 8  # The first tokens of a value, which a search may take back.
_BEYOND = 4  # It looks this far past the refusal,
_SEARCHED = 24  # at this many places for each value,
_BRANCHES = 3  # and tries this many tokens at each.
_LONGEST_REPEAT = 256  # Bytes.
_MOST_HIDDEN = 32  # Zeros and commas left out of one number.
_MAY_BE_AMBIGUOUS = re.compile(rb'"|^,$|0$').search


class _Member(NamedTuple):
    """An item of an array, or a key with its value, that follows others."""

    start: int
    comma: int  # Where the one before it ends.
    earlier: bytes  # The array or the object up to there.


class Mender:
    def __init__(
        self,
        transcript: Transcript,
        constraint: Constraint[Any],
        schema: JsonConstraint | None,
        oracle: Oracle,
        sampling: Sampling,
        random: np.random.Generator,
    ) -> None:
        self._transcript, self._schema, self._oracle = transcript, schema, oracle
        self._sampling, self._random = sampling, random
        self._matcher, self._pieces = transcript.matcher, transcript.matcher.table.pieces
        self._respeller = Respeller(constraint, lambda: transcript.prompt_text)
        self._drops = Counter[int]()  # How often something was left out, by where.
        self._searches = Counter[int]()  # The places searched, by the value's first step.
        self._searched = -1  # Up to this step.

    def doubts(self) -> bool:
        """Whether the grammar's next text may not be the model's, so that it has to be asked."""
        if self._is_ambiguous():
            return True
        text, scan = self._transcript.text, self._scan()
        if scan is None:  # The prompt may go on where a pattern ends.
            is_telling = len(text) > 2 or text.isdigit()
            return is_telling and self._matcher.must_stop and self._respeller.speller.goes_on(text)
        if self._schema is None or scan.inside == "key":
            return False
        if scan.inside == "between":
            return scan.open.first == BRACKET and self._schema.is_bounded(scan.open.path)
        return self._schema.is_bounded(scan.path)

    def settled(self) -> int:
        """How many steps it will never take back."""
        transcript, opening = self._transcript, self._opening()
        text = transcript.text[: transcript.ends[-2]] if self._is_ambiguous() else transcript.text
        offset = len(text) if opening is None or self._is_free() else min(len(text), transcript.ends[opening])
        if (scan := self._respeller.scan(text)) is not None:
            may_repeat = scan.inside == "string" and scan.open.parent.first == BRACKET and not self._is_free()
            held = scan.open.start if may_repeat else self._respeller.speller.held_from(scan)
            offset = int(min(offset, held + len(text) - scan.offset, self._matcher.settled))
            if offset < len(text) or scan.inside == "between":  # A repeated item goes with its comma.
                last = text[max(offset - 90, 0) : offset]
                offset -= len(last) - len(last.rstrip(b", \t\r\n"))
        return transcript.step_at(offset)

    def find_slip(self, logits: Logits) -> Meant | None:
        """The token that the model would take, if that is refused or may mislead."""
        logits = self._sampling.adjust(logits, self._matcher.tokens)
        best, self._matcher.violation = int(logits.argmax()), None
        if (meant := self._respeller.meaning(self._matcher, best)) is None or not np.isfinite(logits[best]):
            return None
        return meant if self._sampling.draw(logits, self._random) == best else None

    def mend(self, meant: Meant, logits: Logits) -> Work[bool]:
        """Writes what the model means, unless the next best token will do."""
        logits = self._sampling.adjust(logits, self._matcher.tokens)
        best, ways = int(logits.argmax()), self._respellings(meant, logits)
        like = Step(best, "sampled", best if meant.is_refused else None)
        if any(self._respell(way, like) for way in ways if way.exact):
            return True
        is_layout = meant.piece.isspace() and not self._matcher.violation and self._is_between()
        if not meant.is_refused or is_layout:
            return False
        like, overrules = like._replace(overruled=self._is_sure(logits, best)), self.overrules(logits, best)
        return (
            (yield from self._drop_repeat(best))
            or any(self._respell(way, like) for way in ways if not way.exact)
            or (overrules and (yield from self._begin_again()))
        )

    def overrules(self, logits: Logits, best: int) -> bool:
        """Whether refusing `best` changes a value that the model was sure of, and not just its layout."""
        return self._changes_value(best) and self._is_sure(logits, best)

    def _changes_value(self, token: int) -> bool:
        text, scan, piece = self._transcript.text, self._scan(), self._pieces[token]
        if scan is not None and scan.inside != "between":
            return scan.inside != "key"
        if scan is None or scan.open.parent is None:
            # At the start a model wants to chat, and at the end to go on with its sentence.
            if not text:
                return scan is not None and piece.strip().isdigit()
            return (scan is None and piece[:1].isalnum()) or not self._matcher.can_stop
        if token in self._matcher.table.eos_ids or not (first := piece.strip()[:1]):
            return False
        if scan.open.key is not None or text.rstrip()[-1:] in b"[,":  # A value must come.
            return first not in b"\"'"
        return scan.open.first == BRACKET and first in b",]"

    def _is_sure(self, logits: Logits, best: int) -> bool:
        rivals = (token for token in top(logits, 8).tolist() if logits[token] > logits[best] - _RIVAL)
        violation, has_rival = self._matcher.violation, any(map(self._matcher.allows, rivals))
        self._matcher.violation = violation
        return not has_rival and bool(log_softmax(logits)[best] >= _SURE)

    def _scan(self) -> JsonScan | None:
        return self._respeller.scan(self._transcript.text)

    def _is_between(self) -> bool:
        return (scan := self._scan()) is not None and scan.inside == "between"

    # Another spelling

    def _respellings(self, meant: Meant, logits: Logits) -> list[Respelling]:
        """First those that explain the last token too, then those that keep most, then the likeliest."""
        matcher, text = self._matcher, self._transcript.text
        ways = list(self._respeller.respellings(matcher, text, *meant))
        if len(ways) > 1:
            first = cache(lambda text: [*matcher.spell(text), min(matcher.table.eos_ids)][0])
            ways.sort(key=lambda way: (-way.start, -logits[first(way.text)]))
        if not (meant.is_refused and meant.piece and self._is_ambiguous()):
            return ways
        last = self._transcript.ends[-2]
        both = self._respeller.respellings(matcher, text[:last], text[last:] + meant.piece, True)
        return [way for way in both if way.exact and not text.startswith(text[: way.start] + way.text)] + ways

    def _respell(self, way: Respelling, like: Step) -> bool:
        if not way.is_hidden:
            return self._transcript.replace(way.start, way.text, like)
        self._drops[way.start] += 1
        own = [*self._transcript.ids, like.token]
        return self._drops[way.start] <= _MOST_HIDDEN and self._transcript.replace(
            way.start, way.text, like, own
        )

    def _is_ambiguous(self) -> bool:
        """Whether only the model's next token can tell what it meant by its last."""
        transcript = self._transcript
        if not transcript.steps or transcript.steps[-1].source != "sampled":
            return False
        piece = self._pieces[transcript.steps[-1].token]
        scan = self._respeller.scan(transcript.text[: -len(piece)]) if _MAY_BE_AMBIGUOUS(piece) else None
        return scan is not None and self._respeller.speller.is_ambiguous(scan, piece)

    # A repeated item or key

    def _drop_repeat(self, best: int) -> Work[bool]:
        """Lets the model finish the repeat and read it back, while the output leaves it out."""
        member, ids = self._suspect(best), [*self._transcript.ids, best]
        if member is None or not (finished := (yield from self._finish(member, ids))):
            return False
        (written, rest), opener = finished, member.earlier[:1]
        closer = b"]" if opener == b"[" else b"}"
        try:
            [repeat] = json.loads(opener + written + closer)
            if repeat not in json.loads(member.earlier + closer):
                return False
        except ValueError:
            return False
        self._drops[member.comma] += 1
        if self._drops[member.comma] > 2 + self._transcript.prompt_text.count(str(repeat).encode()):
            return self._transcript.replace(member.comma, closer)  # It has nothing new to say.
        texts = rest.strip(), rest.strip()[:1]
        return any(self._transcript.replace(member.comma, text, own=ids) for text in texts)

    def _suspect(self, best: int) -> _Member | None:
        """The member that `best` belongs to, if it begins as an earlier one does."""
        if (scan := self._scan()) is None:
            return None
        piece, origin = self._pieces[best], len(self._transcript.text) - scan.offset
        text = self._transcript.text + piece
        if violation := self._matcher.violation:
            start = violation.start
        elif scan.inside == "between":
            start = len(text) - len(piece.lstrip(b", "))
        else:
            start = origin + scan.open.start
        comma = len(text[:start].rstrip(b" \t\r\n").removesuffix(b","))
        first_word = re.split(rb'(?<=.)["\s,\]}]', text[start:], maxsplit=1)[0]
        if b"," not in text[comma:start] or first_word not in text[origin:comma]:
            return None
        outer = self._respeller.scan(text[:start])
        if outer is None or outer.open.parent is None:
            return None
        return _Member(start, comma, text[origin + outer.open.start : comma])

    def _finish(self, member: _Member, ids: list[int]) -> Work[tuple[bytes, bytes] | None]:
        """Adds the model's favourites to `ids` until the member ends. Gives it, and the text after it."""
        transcript, opener, sizes = self._transcript, member.earlier[:1], list[int]()
        is_known = self._matcher.violation is not None  # To be a repeat.

        def note(value: OpenValue, _: object, end: int) -> None:
            if value.depth == 2 and not value.is_key:
                sizes.append(end - len(opener))

        text = (transcript.text + self._pieces[ids[-1]])[member.start :]
        scan = JsonScan().after(opener + text, listener=note)
        while not sizes:
            is_new = not is_known and (opener == b"[" or scan.inside == "key") and text not in member.earlier
            if is_new or len(text) > _LONGEST_REPEAT or not transcript.has_room(len(transcript), ids):
                return None
            ids.append(token := int((yield from self._oracle.after(ids)).argmax()))
            if self._matcher.table.kinds[token]:
                return None
            text, scan = text + self._pieces[token], scan.after(self._pieces[token], listener=note)
        return text[: sizes[0]], text[sizes[0] :]

    # Another start for a value

    def _begin_again(self) -> Work[bool]:
        """After "9" in a time, the model wants ":". Its likeliest valid start is "09:"."""
        transcript, start, scan = self._transcript, self._opening(), self._scan()
        if start is None or start < transcript.floor or (scan is not None and scan.inside != "string"):
            return False
        if len(transcript) <= self._searched or self._searches[start] >= _SEARCHED:
            return False
        steps = transcript.steps[start:]
        path = yield from self._search(start, len(steps))
        transcript.rewind(start)
        for step in [Step(token, "sampled") for token in path] or steps:
            transcript.take(step._replace(overruled=len(transcript) == start))
        self._searched = max(len(transcript) - 1, start + len(steps))
        return True

    def _search(self, start: int, refused_at: int) -> Work[list[int]]:
        """Best first, for tokens after `start` steps that end the value or get past the refusal."""
        transcript, matcher = self._transcript, self._matcher
        frontier, longest = [(0.0, list[int]())], list[int]()
        while frontier and self._searches[start] < _SEARCHED:
            self._searches[start] += 1
            cost, path = heapq.heappop(frontier)
            transcript.rewind(start)
            for token in path:
                transcript.take(Step(token, "sampled"))
            is_whole = matcher.stopped or (bool(path) and self._is_between())
            if is_whole or len(path) == refused_at + _BEYOND or not transcript.has_room(len(transcript) + 1):
                return path
            longest = path if len(path) > max(len(longest), refused_at) else longest
            logits = yield from self._oracle.after(transcript.ids)
            odds = log_softmax(self._sampling.adjust(logits, matcher.tokens))
            noise = self._sampling.temperature * np.abs(self._random.gumbel(size=_BRANCHES))
            for token, luck in zip(matcher.likeliest(odds, _BRANCHES), noise, strict=False):
                heapq.heappush(frontier, (cost - odds[token] + luck, [*path, token]))
        return longest

    def _opening(self) -> int | None:
        """The first step that the model chose in this string or output, if that is only a few back."""
        steps, first = self._transcript.steps, None
        for index in range(len(steps) - 1, -1, -1):
            if b'"' in self._pieces[steps[index].token]:
                break
            if len(steps) - index > _OPENING:
                return None
            first = index if steps[index].source == "sampled" else first
        return first

    def _is_free(self) -> bool:
        """Whether any text may come, so that no token will be refused."""
        return self._matcher.count_allowed(self._any_text) == len(self._any_text)

    @cached_property
    def _any_text(self) -> list[int]:
        return self._matcher.spell(b" a, 1. Z")
