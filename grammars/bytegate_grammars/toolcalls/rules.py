"""Writing Lark, rule by rule."""

import re
from collections.abc import Sequence

from bytegate_grammars.constraint import HEADER, Markers
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.quoting import literal
from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.syntax import lead_text

ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{0,4}/"
ANY_SPACE = r"/[ \t-\r]*/"

MOST_ENTRIES = 64  # The bits in a rule's parameter.
_PARTS = re.compile(f"({wire.OPEN}[^{wire.CLOSE}]*{wire.CLOSE}|{wire.ID})")


class Rules:
    """Methods take and return expressions. Equal bodies share one rule."""

    def __init__(self, vocab: Markers, id_pattern: str = "") -> None:
        self._vocab, self._id_pattern = vocab, id_pattern
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []
        self._texts: dict[str, str] = {}
        self.token_ids: dict[str, int | None] = {}  # All that the grammar owes to the vocabulary.

    def marker_id(self, name: str) -> int | None:
        self.token_ids[name] = self._vocab.marker_id(name)
        return self.token_ids[name]

    def grammar(self, start: str) -> str:
        return f"{HEADER}start: {start}\n{self.definitions()}"

    def definitions(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def reserve(self, letter: str = "r") -> str:
        """A name to `define` later, for a rule that may refer to itself."""
        name = self._names["", str(len(self._names)), ""] = f"{letter}{len(self._names)}"
        return name

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body or literal('')}")
        return name

    def rule(self, body: str, options: str = "", letter: str = "r") -> str:
        if (letter, body, options) not in self._names:
            name = self._names[letter, body, options] = f"{letter}{len(self._names)}"
            self.define(name + options, body)
        return self._names[letter, body, options]

    def terminal(self, body: str) -> str:
        return self.rule(body, letter="T")

    def either(self, options: Sequence[str]) -> str:
        return self.rule(" | ".join(option or '""' for option in dict.fromkeys(options)))

    def inline(self, grammar: str) -> str:
        """A whole grammar, whose names and options stay its own."""
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def text(self, text: str) -> str:
        """Exactly this wire text."""
        if text not in self._texts:
            self._texts[text] = " ".join([self._part(part) for part in _PARTS.split(text) if part])
        return self._texts[text]

    def through(self, body: str, text: str) -> str:
        """The terminal `body`, then wire `text`.

        The lexer never goes back, so the two are one lexeme. It ends at a marker, or at its first match.
        """
        lead, rest = lead_text(text)
        lexeme = f"({body}) {literal(lead)}" if lead else body
        if rest or body == SPACE:
            return f"{self.terminal(lexeme)} {self.text(rest)}"
        if body not in (
            ANY,
            ANY_SPACE,
        ):  # Otherwise it could run past a `text` that comes too early for `body`.
            lexeme = f"({lexeme}) & ~({ANY} {literal(lead)} /(?s:.+)/)"
        return self.rule(self.terminal(lexeme), "[lazy]")

    def any_order(
        self, required: list[str], optional: list[str], repeated: str | None, joints: Sequence[str]
    ) -> str:
        """Entries in any order, once each. `joints` stand for no entry, and before, between and after them.

        One bit remembers each entry. Past `MOST_ENTRIES`, entries may repeat or be left out.
        """
        empty, first, between, last = joints
        entries = [self.rule(entry) for entry in (*required, *optional)]
        counted, free = entries[:MOST_ENTRIES], [*entries[MOST_ENTRIES:], *([repeated] if repeated else [])]
        if not entries and not free:
            return empty
        rest = self.reserve()
        done = f" %if is_ones([0:{min(len(required), MOST_ENTRIES)}])" if required else ""
        ways = [
            f"{between} {entry} {rest}::set_bit({i}) %if bit_clear({i})" for i, entry in enumerate(counted)
        ]
        ways += [f"{between} {entry} {rest}::_" for entry in free]
        if not counted:
            return self.either([empty, f"{first} {free[0]} ({between} {free[0]})* {last}"])
        self.define(f"{rest}::_", "\n  | ".join([*ways, (last or '""') + done]))
        starts = [f"{first} {entry} {rest}::{1 << i:#x}" for i, entry in enumerate(counted)]
        starts += [f"{first} {entry} {rest}::0x0" for entry in free]
        return self.either(starts if required else [*starts, empty])

    def _part(self, part: str) -> str:
        if part == wire.ID:
            return f"/{self._id_pattern}/"
        if not part.startswith(wire.OPEN):
            return literal(part)
        token = self.marker_id(wire.spelled(part))
        if token is None:
            raise ConstraintError(
                f"This vocabulary has no token {wire.spelled(part)!r}: "
                "make the ChatFormat with the same vocabulary."
            )
        return f"<[{token}]>"
