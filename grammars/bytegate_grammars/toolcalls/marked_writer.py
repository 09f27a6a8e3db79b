"""Writing marked text as Lark."""

import re

from bytegate_grammars.constraint import Markers
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import literal
from bytegate_grammars.lark_writer import LarkWriter
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.marked_text import CLOSE, GAP, ID, OPEN
from bytegate_grammars.toolcalls.syntax import lead_text

ANY = "/(?s:.)*/"
SPACE = r"/[ \n]{0,4}/"
ANY_SPACE = r"/[ \t-\r]*/"
# A space, or a new line and its indent. Given more, a model whose next token is refused would stall there.
BLANKS = r"( | ?(\r?\n){1,2}[ \t]{0,32})"

_PARTS = re.compile(f"({OPEN}[^{CLOSE}]*{CLOSE}|{ID}|{GAP})")


class MarkedWriter(LarkWriter):
    def __init__(self, vocab: Markers, id_pattern: str = "") -> None:
        super().__init__()
        self._vocab, self._id_pattern = vocab, id_pattern
        self._texts: dict[str, str] = {}
        self.token_ids: dict[str, int | None] = {}  # All that the grammar owes to the vocabulary.

    def marker_id(self, name: str) -> int | None:
        self.token_ids[name] = self._vocab.marker_id(name)
        return self.token_ids[name]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def text(self, text: str) -> str:
        """Exactly this marked text."""
        if text not in self._texts:
            self._texts[text] = " ".join([self._part(part) for part in _PARTS.split(text) if part])
        return self._texts[text]

    def loosely(self, text: str) -> str:
        """This marked text, in any layout."""
        return self.text(marked_text.with_gaps(text))

    def through(self, body: str, text: str) -> str:
        """The terminal `body`, then marked `text`.

        The lexer never goes back, so the two are one lexeme. It ends at a marker, or at its first match.
        """
        lead, rest = lead_text(text)
        lexeme = f"({body}) {literal(lead)}" if lead else body
        if rest or body == SPACE:
            return f"{self.terminal(lexeme)} {self.text(rest)}"
        if body not in (ANY, ANY_SPACE):  # It must not run past a `text` that comes too early for `body`.
            lexeme = f"({lexeme}) & ~({ANY} {literal(lead)} /(?s:.+)/)"
        return self.rule(self.terminal(lexeme), options="[lazy]")

    def _part(self, part: str) -> str:
        if part == GAP:
            return f"{self.terminal(f'/{BLANKS}/')}?"
        if part == ID:
            return f"/{self._id_pattern}/"
        if not part.startswith(OPEN):
            return literal(part)
        token = self.marker_id(marked_text.spelled(part))
        if token is None:
            raise ConstraintError(
                f"This vocabulary has no token {marked_text.spelled(part)!r}: "
                "make the ChatFormat with the same vocabulary."
            )
        return f"<[{token}]>"
