"""Writing any text into a grammar or an error message so that it stays text."""

from itertools import accumulate
from json.encoder import encode_basestring

from bytegate_grammars.errors import ConstraintError

_IN_A_PATTERN = {
    **{point: f"\\x{point:02X}" for point in [*range(32), 127]},
    **{ord(mark): "\\" + mark for mark in "\\.+*?()|[]{}^$&-~/"},
    **str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"}),
}


def pattern_for(text: str) -> str:
    """A regular expression that matches just `text`, fit to stand between slashes in Lark."""
    return text.translate(_IN_A_PATTERN)


def literal(text: str) -> str:
    """`text` as a Lark string, which matches exactly that text and never a control token."""
    require_unicode(text)
    return encode_basestring(text).replace("\x7f", "\\u007f")


def require_unicode(text: str) -> None:
    """Refuses a lone surrogate, which has no UTF-8 form."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ConstraintError(
            f"{excerpt(text)} holds the lone surrogate {text[error.start]!r} at index {error.start}, "
            "which no model can write: remove it."
        ) from None


def excerpt(text: str, length: int = 60) -> str:
    """The start of `text`, quoted and safe to print."""
    return repr(text) if len(text) <= length else f"{text[:length]!r}..."


def place(text: str, offset: int) -> str:
    """Where `offset` lies in `text`, as an editor counts."""
    line = text.count("\n", 0, offset) + 1
    column = offset - text.rfind("\n", 0, offset)
    return f"line {line}, column {column}"


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def shortened(text: str, room: int) -> str:
    return text if len(text) <= room else (text[: max(room - 3, 0)] + "...")[:room]


def bare_labels(labels: list[str]) -> list[str]:
    """Labels for a list with commas: all as they are, or all quoted if one would be unclear there."""
    is_plain = all(label.isprintable() and label and "," not in label for label in labels)
    return labels if is_plain else [*map(literal, labels)]


def listing(labels: list[str], notes: list[str], separator: str, room: int) -> str:
    """Labels with their notes, within `room` characters. The notes give way first."""
    longest = max(map(len, notes))
    while longest:
        pairs = zip(labels, notes, strict=True)
        noted = (f"{label} ({shortened(note, longest)})" if note else label for label, note in pairs)
        if len(text := separator.join(noted)) <= room:
            return text
        longest = longest * 3 // 4 if longest > 20 else 0
    if len(text := separator.join(labels)) <= room:
        return text
    ends = accumulate(len(label) + len(separator) for label in labels)
    return separator.join([*labels[: sum(end + 3 <= room for end in ends)], "..."])
