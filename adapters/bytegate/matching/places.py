"""Where an output stands in its JSON, and what the schema allows there.

The JSON may be only a part of the output, such as a call's arguments. Offsets count the output's bytes.
"""

import re
from typing import Any, NamedTuple

from bytegate_grammars.constraint import Constraint, JsonPart
from bytegate_grammars.json_text import BRACKET, JsonScan, OpenValue, Path
from bytegate_grammars.schema.domains import Domain, String

_MAY_BEGIN_JSON = re.compile(rb'[{\["\d]').search
_QUOTE_OR_COMMA = re.compile(rb'(?:"(?P<comma>,)?|(?<=\d)[, ]) ?\Z').search


class Place(NamedTuple):
    scan: JsonScan
    part: JsonPart

    @property
    def end(self) -> int:
        return self.part.start + self.scan.offset

    def start_of(self, value: OpenValue) -> int:
        return self.part.start + value.start

    def domains(self, path: Path | None = None) -> list[Domain]:
        """What may stand at `path`, or else here. Without a schema, the list is empty."""
        path = self.part.path + (self.scan.path if path is None else path)
        return self.part.plan.domains_at(path) if self.part.plan else []

    def is_bounded(self, path: Path) -> bool:
        """Whether the user's own bounds may end or steer a value. Types, formats and options do not count."""
        return bool(self.part.plan and self.part.plan.is_bounded(self.part.path + path))

    def is_set(self, value: OpenValue) -> bool:
        plan, path = self.part.plan, self.part.path + value.path
        return bool(plan and value.first == BRACKET and plan.is_set(path))

    @property
    def is_quote(self) -> bool:
        """Whether it is inside a string that may be one."""
        strings = (each for each in self.domains() if isinstance(each, String))
        return self.scan.inside == "string" and any(each.is_quote for each in strings)

    @property
    def has_format(self) -> bool:
        return any(isinstance(each, String) and each.formats for each in self.domains())


class JsonFollower:
    """Gives the place after an output's text. That is quick for a text much like the last."""

    def __init__(self, constraint: Constraint[Any]) -> None:
        self.constraint = constraint
        self._text = b""
        self._part = constraint.json_at(b"")
        self._scans = [JsonScan()]  # Of ever more of the JSON.

    def at(self, text: bytes) -> Place | None:
        """None if the text does not end inside JSON."""
        known, scans = self._text, self._scans
        while not text.startswith(known) and self._part and len(scans) > 1:
            scans.pop()
            known = known[: self._part.start + scans[-1].offset]
        is_same = text.startswith(known)
        is_open = self._part and not (scans[-1].open.parent is None and scans[-1].open.closed)
        if not is_same or (not is_open and _MAY_BEGIN_JSON(text, len(known))):
            part = self.constraint.json_at(text)
            if part != self._part or not is_same:
                self._part, scans[:] = part, [JsonScan()]
        self._text = text
        if self._part is None:
            return None
        if more := text[self._part.start + scans[-1].offset :]:
            scans.append(scans[-1].after(more))
        return Place(scans[-1], self._part)

    def unsure_end(self, text: bytes) -> int | None:
        """Where a quotation mark or a comma has just ended a value, if it may turn out to be part of it.

        Only what the model writes next can tell `"Click "Save` from `"Click "}`, and `12,500` from `12, "b"`.
        """
        found = _QUOTE_OR_COMMA(text, max(len(text) - 3, 0))
        place = found and self.at(text[: found.start()])
        if not (found and place):
            return None
        scan = place.scan
        if not found[0].startswith(b'"'):
            is_unsure = scan.inside == "scalar" and scan.open.parent.first != BRACKET
        elif found["comma"]:  # That is how most strings end, so it counts only inside an open quotation.
            is_unsure = scan.inside == "string" and has_open_quotation(text[place.start_of(scan.open) :])
        else:
            is_unsure = scan.inside == "string" and not scan.escaped
        return found.start() if is_unsure else None


def has_open_quotation(string: bytes) -> bool:
    return string.count(rb"\"") % 2 == 1
