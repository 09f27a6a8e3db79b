"""Writing any text into a grammar or an error message so that it stays text."""

import json

from bytegate_grammars.errors import ConstraintError


def literal(text: str) -> str:
    """`text` as a Lark string, which matches exactly that text and never a control token."""
    require_unicode(text)
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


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
