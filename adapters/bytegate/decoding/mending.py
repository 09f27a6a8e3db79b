"""Keeping the model's meaning where the mask refuses its favourite token, or would misread it.

The next best token is often nonsense, since the slip came a token or two earlier. So we go back, and write
what the model means: as JSON spells it, without the item that it repeats, or by its likeliest valid way.
"""

import heapq
import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.respelling import Respeller
from bytegate.matching.sampling import Sampling, log_softmax, top
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.json_spelling import Respelling
from bytegate_grammars.json_text import BRACKET, JsonScan
from bytegate_grammars.schema import JsonConstraint

_SURE, _RIVAL = np.log(0.3), np.log(3)  # A refused token this likely, and this far ahead of any allowed one.
_OPENING = 8  # The first tokens of a value, which a search may take back.
_BEYOND = 4  # It looks this far past the refusal,
_SEARCHED = 24  # at this many places for each value,
_BRANCHES = 3  # and tries this many tokens at each.
_LONGEST_REPEAT = 256  # Bytes.
_MOST_HIDDEN = 32  # Zeros and commas left out of one number.
_MAY_BE_AMBIGUOUS = re.compile(rb'"|^,$|0$').search


class Mender:
    def __init__(
        self,
        transcript: Transcript,
        constraint: Constraint[Any],
        schema: JsonConstraint | None,
        read: Callable[[list[int]], Work[Logits]],
        sampling: Sampling,
        random: np.random.Generator,
    ) -> None:
        self._transcript, self._schema, self._read = transcript, schema, read
        self._sampling, self._random = sampling, random
        self._matcher, self._pieces = transcript.matcher, transcript.matcher.table.pieces
        self._respeller = Respeller(constraint, lambda: transcript.prompt_text)
        self._searched = -1  # Up to this step.
        self._drops = Counter[int]()  # How often something was left out, by where.
        self._searches = Counter[int]()  # The places searched, by the value's first step.
        self._free_text: list[int] = []

    def doubts(self) -> bool:
        """Whether the grammar's next text may not be the model's, so that it has to be asked."""
        if self._is_ambiguous():
            return True
        text = self._transcript.text
        if (scan := self._respeller.scan(text)) is None:  # The prompt may go on where a pattern ends.
            return (
                (len(text) > 2 or text.isdigit())
                and self._matcher.must_stop
                and self._respeller.speller.goes_on(text)
            )
        if self._schema is None:
            return False
        if (
            scan.inside == "between"
            and scan.open.first == BRACKET
            and self._schema.is_bounded(scan.open.path)
        ):
            return True
        return scan.inside in ("string", "scalar") and self._schema.is_bounded(scan.path)

    def settled(self) -> int:
        """How many steps it will never take back."""
        transcript, text = self._transcript, self._transcript.text
        opening = self._opening()
        length = len(transcript) if opening is None or self._is_free() else opening
        offset = transcript.ends[min(length, len(transcript) - self._is_ambiguous())]
        if (scan := self._respeller.scan(text)) is not None:
            held = self._respeller.speller.held_from(scan)
            if scan.inside == "string" and scan.open.parent.first == BRACKET and not self._is_free():
                held = scan.open.start  # It may be a set's.
            offset = int(min(offset, held + len(text) - scan.offset, self._matcher.settled))
            if offset < len(text) or scan.inside == "between":  # A repeated item goes with its comma.
                offset -= len(last := text[max(offset - 90, 0) : offset]) - len(last.rstrip(b", \t\r\n"))
        return bisect_right(transcript.ends, offset) - 1

    def mend(self, logits: Logits, floor: int) -> Work[bool]:
        """Writes what the model means after `floor` steps, unless the next best token will do."""
        matcher, logits = self._matcher, self._sampling.adjust(logits, self._matcher.tokens)
        best = int(logits.argmax())
        matcher.violation = None
        if (meaning := self._respeller.meaning(matcher, best)) is None or not np.isfinite(logits[best]):
            return False
        if self._sampling.temperature and self._sampling.draw(logits, self._random) != best:
            return False
        meant, is_refused = meaning
        ways = self._respellings(logits, meant, is_refused)
        like = Step(best, "sampled", best if is_refused else None)
        if any(self._respell(way, like, floor) for way in ways if way.exact):
            return True
        if not is_refused or (meant.isspace() and not matcher.violation and self._is_between()):
            return False
        like = like._replace(overruled=self._is_sure(logits, best))
        return (
            (yield from self._drop_repeat(best, floor))
            or any(self._respell(way, like, floor) for way in ways if not way.exact)
            or (yield from self._search(best, floor))
        )

    def overrules(self, logits: Logits, best: int) -> bool:
        """Whether refusing `best` changes a value that the model was sure of, and not just its layout."""
        text, meant = self._transcript.text, self._pieces[best].strip()
        is_stop, scan = best in self._matcher.table.eos_ids, self._respeller.scan(text)
        if scan is None or (scan.inside == "between" and scan.open.parent is None):
            # At the start a model wants to chat, and at the end to go on with its sentence.
            is_more = self._pieces[best][:1].isalnum() and scan is None
            matters = (
                (is_more or not self._matcher.can_stop) if text else meant.isdigit() and scan is not None
            )
        elif scan.inside == "between":
            wants_value = scan.open.key is not None or text.rstrip()[-1:] in b"[,"
            is_layout = meant[:1] in b"\"'" if wants_value else scan.open.first != BRACKET or not meant
            matters = not is_layout and not is_stop and (wants_value or meant[:1] in b",]")
        else:
            matters = scan.inside != "key"
        return matters and self._is_sure(logits, best)

    # Another spelling

    def _respellings(self, logits: Logits, meant: bytes, is_refused: bool) -> list[Respelling]:
        """First those that explain the last token too, then those that keep most, then the likeliest."""
        matcher, text = self._matcher, self._transcript.text
        ways = list(self._respeller.respellings(matcher, text, meant, is_refused))
        if ways[1:]:
            first = cache(lambda text: [*matcher.spell(text), min(matcher.table.eos_ids)][0])
            ways.sort(key=lambda way: (-way.start, -logits[first(way.text)]))
        if is_refused and meant and self._is_ambiguous():
            last = self._transcript.ends[-2]
            earlier = self._respeller.respellings(matcher, text[:last], text[last:] + meant, True)
            ways[:0] = [
                way for way in earlier if way.exact and not text.startswith(text[: way.start] + way.text)
            ]
        return ways

    def _respell(self, way: Respelling, like: Step, floor: int) -> bool:
        own = [*self._transcript.ids, like.token] if way.is_hidden else None
        if own and self._count_drop(way.start) > _MOST_HIDDEN:
            return False
        return self._transcript.replace(way.start, way.text, floor, like, own)

    def _is_ambiguous(self) -> bool:
        transcript = self._transcript
        if not transcript.steps or transcript.steps[-1].source != "sampled":
            return False
        piece = self._pieces[transcript.steps[-1].token]
        scan = self._respeller.scan(transcript.text[: -len(piece)]) if _MAY_BE_AMBIGUOUS(piece) else None
        return scan is not None and self._respeller.speller.is_ambiguous(scan, piece)

    def _is_between(self) -> bool:
        scan = self._respeller.scan(self._transcript.text)
        return scan is not None and scan.inside == "between"

    # A repeated item or key

    def _drop_repeat(self, best: int, floor: int) -> Work[bool]:
        """Lets the model finish the repeat and read it back, while the output leaves it out."""
        transcript, violation = self._transcript, self._matcher.violation
        text = transcript.text + self._pieces[best]
        scan = self._respeller.scan(transcript.text)
        if scan is None:
            return False
        origin = len(transcript.text) - scan.offset
        start = len(text) - len(self._pieces[best].lstrip(b", "))
        start = (
            violation.start if violation else start if scan.inside == "between" else origin + scan.open.start
        )
        end_before = len(text[:start].rstrip(b" \t\r\n").removesuffix(b","))
        stem = re.split(rb'(?<=.)["\s,\]}]', text[start:], maxsplit=1)[0]
        if b"," not in text[end_before:start] or stem not in text[origin:end_before]:
            return False
        outer = self._respeller.scan(text[:start])
        if outer is None or outer.open.parent is None:
            return False
        earlier, opener = text[origin + outer.open.start : end_before], bytes([outer.open.first])
        ids, ends = [*transcript.ids, best], list[int]()

        def note(value: Any, _: object, end: int) -> None:
            if value.depth == 2 and not value.is_key:
                ends.append(start + end - 1)

        member = JsonScan().after(opener + text[start:], listener=note)
        while not ends:
            must_match = not violation and (opener == b"[" or member.inside == "key")
            if (must_match and text[start:] not in earlier) or len(text) - start > _LONGEST_REPEAT:
                return False
            if not transcript.has_room(len(transcript), ids):
                return False
            ids.append(int((yield from self._read(ids.copy())).argmax()))
            if self._matcher.table.kinds[ids[-1]]:
                return False
            text, member = text + self._pieces[ids[-1]], member.after(self._pieces[ids[-1]], listener=note)
        item, rest, closer = text[start : ends[0]], text[ends[0] :], b"]" if opener == b"[" else b"}"
        with suppress(ValueError):
            [repeat] = json.loads(opener + item + closer)
            if repeat in json.loads(earlier + closer):
                like = Step(0, "sampled")
                if self._count_drop(end_before) > 2 + self._respeller.speller.prompt.count(
                    str(repeat).encode()
                ):
                    return self._transcript.replace(
                        end_before, closer, floor, like
                    )  # It has nothing new to say.
                return self._transcript.replace(end_before, rest.strip()[:1], floor, like, ids)
        return False

    def _count_drop(self, offset: int) -> int:
        self._drops[offset] += 1
        return self._drops[offset]

    # Another start for a value

    def _search(self, best: int, floor: int) -> Work[bool]:
        """After "7" in a date, the model wants " July". Its likeliest valid start is "2021", not "7777"."""
        transcript, matcher, start = self._transcript, self._matcher, self._opening()
        scan = self._respeller.scan(transcript.text)
        if (
            start is None
            or start < floor
            or len(transcript) <= self._searched
            or self._searches[start] >= _SEARCHED
        ):
            return False
        if scan is not None and scan.inside != "string":
            return False
        if not self.overrules((yield from self._read(transcript.ids)), best):
            return False
        depth, steps = len(transcript) - start + _BEYOND, transcript.steps[start:]
        frontier, found = [(0.0, list[int]())], list[int]()
        while frontier and self._searches[start] < _SEARCHED:
            self._searches[start] += 1
            cost, path = heapq.heappop(frontier)
            self._follow(start, path)
            is_over = matcher.stopped or (scan is not None and self._is_between())
            is_over = is_over or len(path) == depth or not transcript.has_room(start + len(path) + 1)
            found = path if is_over or len(path) > max(len(found), len(steps)) else found
            if is_over:
                break
            odds = log_softmax(self._sampling.adjust((yield from self._read(transcript.ids)), matcher.tokens))
            noise = self._sampling.temperature * np.abs(self._random.gumbel(size=_BRANCHES))
            for token, luck in zip(matcher.likeliest(odds, _BRANCHES), noise, strict=False):
                heapq.heappush(frontier, (cost - odds[token] + luck, [*path, token]))
        self._follow(start, [])
        for step in [Step(token, "sampled") for token in found] or steps:
            transcript.take(step._replace(overruled=len(transcript) == start))
        self._searched = max(len(transcript) - 1, start + len(steps))
        return True

    def _follow(self, start: int, path: list[int]) -> None:
        self._transcript.rewind(start)
        for token in path:
            self._transcript.take(Step(token, "sampled"))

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
        self._free_text = self._free_text or self._matcher.spell(b" a, 1. Z")
        return self._matcher.count_allowed(self._free_text) == len(self._free_text)

    def _is_sure(self, logits: Logits, best: int) -> bool:
        rivals = (token for token in top(logits, 8).tolist() if logits[token] > logits[best] - _RIVAL)
        return not any(map(self._matcher.allows, rivals)) and bool(log_softmax(logits)[best] >= _SURE)
