"""Marked text: a string that tells a marker token from its spelling. `MarkedWriter` writes it as Lark.

Marks are lone surrogates, which valid text never holds. As bytes they are 0xFB to 0xFF, unused by UTF-8.
"""

import re

from bytegate_grammars.constraint import Markers
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import literal
from bytegate_grammars.lark_writer import LarkWriter

OPEN, CLOSE = "\udcff", "\udcfe"  # Around a marker's spelling.
MARKS = b"\xff\xfe"  # Those two as bytes.
NAME, ID = "\udcfd", "\udcfc"  # Where a call has its tool's name, and an id or number of its own.
GAP = "\udcfb"  # Where any white space may stand, or none.

MARKER = re.compile(f"{OPEN}([^{CLOSE}]*){CLOSE}")
# A marker, or text that looks like one: the same template serves vocabularies with and without the token.
TAG = re.compile(rf"{OPEN}[^{CLOSE}]*{CLOSE}|<[^\s<>{OPEN}{NAME}{ID}]+>|\[/?[A-Z_ ]+\]")
_SLOT = re.compile(f"({OPEN}[^{CLOSE}]*{CLOSE}|{ID}|{GAP})")
_JOINT = re.compile(rf'\s*((?<![</])(?:{TAG.pattern})|[{{}}\[\],]|(?<="):)\s*|{MARKER.pattern}|\s*\n\s*')

# Terminals of Lark.
ANY = "/(?s:.)*/"
SPACE = r"/[ \n]{0,4}/"
ANY_SPACE = r"/[ \t-\r]*/"
# A space, or a new line and its indent. Given more, a model whose next token is refused would stall there.
BLANKS = r"( | ?(\r?\n){1,2}[ \t]{0,32})"


def marked(spelling: str) -> str:
    return OPEN + spelling + CLOSE


def mark_tags(text: str, vocab: Markers) -> str:
    """Our own text, with each tag that `vocab` has a token for as that token."""
    return TAG.sub(lambda tag: tag[0] if vocab.marker_id(tag[0]) is None else marked(tag[0]), text)


def with_gaps(text: str) -> str:
    """The text with a gap before it, for each line break, and around each tag and JSON punctuation mark.

    A template shows one layout, and its model may write another: `{"a":1}` for `{"a": 1}`.
    """

    def gapped(joint: re.Match[str]) -> str:
        is_inside_a_tag = joint[2] is not None
        return joint[0] if is_inside_a_tag else f"{GAP}{joint[1] or ''}{GAP}"

    # The lexer never goes back, so a space after the name must be apart from it, as a gap there is.
    text = _JOINT.sub(gapped, text.strip()).replace(f"{NAME} ", f"{NAME}{GAP} ")
    return re.sub(f"{GAP}+", GAP, GAP + text).rstrip(GAP)


def spelled(text: str) -> str:
    """The text with each marker as its spelling."""
    return text.replace(OPEN, "").replace(CLOSE, "")


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def lead_text(text: str) -> tuple[str, str]:
    """The text before its first marker, and the rest."""
    lead = text.partition(OPEN)[0]
    return lead, text[len(lead) :]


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
            self._texts[text] = " ".join([self._part(part) for part in _SLOT.split(text) if part])
        return self._texts[text]

    def loosely(self, text: str) -> str:
        """This marked text, in any layout."""
        return self.text(with_gaps(text))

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
        if (token := self.marker_id(spelled(part))) is None:
            fix = "make the ChatFormat with the same vocabulary"
            raise ConstraintError(f"This vocabulary has no token {spelled(part)!r}: {fix}.")
        return f"<[{token}]>"
