"""JSON as text: it is loaded strictly here, and followed as it grows.

`JsonScan` is the one follower. Whatever needs to know where a JSON text stands listens to one, or extends it.

>>> scan = JsonScan().after(b'{"pets": ["cat", "d')
>>> scan.pointer, scan.inside, scan.open.start
('/pets/1', 'string', 17)
"""

import gc
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.guards import with_stack

QUOTE, BRACE, BRACKET = b'"{['
Path = tuple[str | int, ...]
Rope = tuple[Any, int, bytes]  # Text that forks for free: the text before, where a piece starts, the piece.

_STRING_END = re.compile(rb'(?:[^"\\]|\\.)*+("|\\|)', re.DOTALL).match
_BARE_END = re.compile(rb"[,\]}\s]").search
_WHOLE_CHARACTERS = re.compile(r"(?:[^\\]+|\\[^u]|\\u(?:[dD][89abAB]..\\u....|(?![dD][89abAB])....))*+").match

dump_json = json.JSONEncoder(ensure_ascii=False).encode


def pointer_to(*path: object) -> str:
    pointer = ""
    for key in path:
        pointer += "/" + str(key).replace("~", "~0").replace("/", "~1")
    return pointer


def steps_of(pointer: str) -> list[str]:
    """The keys that a JSON pointer names, with an index as its digits."""
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Each key or index of a value, with what stands there. A scalar has none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def has_lone_surrogate(text: str, value: Any) -> bool:
    """Whether a value that was loaded from `text` holds a character that UTF-8 cannot spell."""
    try:
        if "\\u" in text or not text.isascii():
            dump_json(value).encode()
    except UnicodeEncodeError:
        return True
    return False


def load_json(text: str, *, finite: bool = True, unique: bool = True) -> Any:
    """Refuses NaN and infinity if `finite`, a repeated key if `unique`, and always deep nesting.

    Raises `ValueError`, which is a `json.JSONDecodeError` if the fault has a place.
    """
    value, end = load_json_at(text, 0, finite=finite, unique=unique)
    if rest := text[end:].lstrip(" \t\r\n"):
        raise json.JSONDecodeError("Extra data", text, len(text) - len(rest))
    return value


def load_json_at(text: str, start: int, *, finite: bool = True, unique: bool = True) -> tuple[Any, int]:
    """Like `load_json`, for the value that comes next from `start`. Also gives where it ends."""
    while text[start : start + 1] in (" ", "\t", "\r", "\n"):
        start += 1
    decode, brackets = _DECODERS[finite, unique].raw_decode, text.count("[") + text.count("{")
    try:
        # From Python 3.12 on, `json` recurses deeper than a small stack holds before it gives up.
        value, end = decode(text, start) if brackets < 500 else with_stack(2**23, lambda: decode(text, start))
        if brackets > limits.VALUE_NESTING:
            level = [value]
            for _ in range(limits.VALUE_NESTING):
                level = gc.get_referents(*level)
            if any(isinstance(inner, list | dict) for inner in level):
                raise RecursionError
    except RecursionError:
        raise ValueError(f"it nests over {limits.VALUE_NESTING} deep") from None
    except OverflowError as error:
        message = f"{excerpt(error.args[0])} is not a finite number"
        raise json.JSONDecodeError(message, text, text.find(error.args[0], start)) from None
    return value, end


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise OverflowError(spelling)
    return number


def unique_members(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(members)) < len(members):
        [(key, _)] = Counter(key for key, _ in members).most_common(1)
        raise ValueError(f"the key {excerpt(key)} is repeated")
    return mapping


_DECODERS = {
    (bool(number), bool(members)): json.JSONDecoder(
        parse_float=number, parse_constant=number, object_pairs_hook=members
    )
    for number in (_finite, None)
    for members in (unique_members, None)
}


class OpenValue(NamedTuple):
    """A value or a key that has begun and not ended. Around them all stands the text, with no parent."""

    parent: Any = None
    first: int = 0  # Its first byte,
    start: int = 0  # and where that is.
    depth: int = 0  # 1 for the outermost value.
    closed: int = 0  # How many values have closed inside it.
    key: str | None = None  # In an object, the key whose value comes next,
    key_start: int | None = None  # and where that key begins.
    state: Any = None  # What a subclass of `JsonScan` keeps about it.

    @property
    def wants_key(self) -> bool:
        return self.first == BRACE and self.key is None

    @property
    def is_key(self) -> bool:
        return self.parent is not None and self.parent.wants_key

    @property
    def path(self) -> Path:
        """A key has the path of its object."""
        path, outer = [], self.parent
        while outer is not None:
            path += outer.next_place
            outer = outer.parent
        return tuple(reversed(path))

    @property
    def next_place(self) -> Path:
        """The index or key of the value that stands in it now, or comes next."""
        if self.first == BRACKET:
            return (self.closed,)
        return () if self.key is None else (self.key,)

    @property
    def member_start(self) -> int:
        """Where it begins as an item or a member, so with its key."""
        return self.start if self.parent is None or self.parent.key is None else int(self.parent.key_start)


Listener = Callable[[OpenValue, Rope, int], None]  # Hears of each value or key that closes, and its end.


class JsonScan:
    """Where the start of a JSON text stands. Immutable. It checks nothing, and offsets count bytes."""

    __slots__ = ("escaped", "open", "text")

    def __init__(self, innermost: Any = None, text: Rope = (None, 0, b""), escaped: bool = False) -> None:
        self.open: OpenValue = innermost or OpenValue()  # The containers around it are its parents.
        self.text = text
        self.escaped = escaped  # The text ends in the backslash of an escape.

    @property
    def offset(self) -> int:
        return self.text[1] + len(self.text[2])

    @property
    def inside(self) -> Literal["string", "key", "scalar", "between"]:
        """A "scalar" is a number or a word. It is open until a delimiter follows."""
        if self.open.first == QUOTE:
            return "key" if self.open.is_key else "string"
        return "between" if self.open.first in b"\0{[" else "scalar"

    @property
    def path(self) -> Path:
        """Of the value being written or, between values, of the next. Until a key is whole, of its object."""
        return self.open.path + self.open.next_place

    @property
    def pointer(self) -> str:
        return pointer_to(*self.path)

    def after(self, piece: bytes, *, listener: Listener | None = None) -> "JsonScan":
        return JsonScan(*self._read(piece, listener))

    def _read(self, piece: bytes, listener: Listener | None = None) -> tuple[OpenValue, Rope, bool]:
        value, escaped, offset = self.open, self.escaped, self.offset
        text = (self.text, offset, piece)
        at, size = 0, len(piece)
        while at < size:
            if value.first in b"\0{[":
                byte, start = piece[at], offset + at
                at += 1
                if byte not in b" \t\r\n:,]}":
                    state = self._on_begin(value, byte, start)
                    value = OpenValue(value, byte, start, value.depth + 1, 0, None, None, state)
                if byte not in b"]}" or value.parent is None:
                    continue
            elif value.first == QUOTE:
                body = _STRING_END(piece, at + escaped)
                assert body
                at, escaped = body.end(), body[1] == b"\\"
                if body[1] != b'"':
                    break
            elif delimiter := _BARE_END(piece, at):
                at = delimiter.start()
            else:
                break
            if listener:
                listener(value, text, offset + at)
            value = self._close(value, text, offset + at)
        return value, text, escaped

    def _close(self, value: OpenValue, text: Rope, end: int) -> OpenValue:
        """The parent of `value`, with that closed inside it."""
        outer, first, start, depth, closed, key, _, _ = parent = value.parent
        if first != BRACE or key is not None:
            return OpenValue(
                outer, first, start, depth, closed + 1, None, None, self._on_close(value, text, end)
            )
        key = between(text, value.start + 1, end - 1)
        if "\\" in key:
            with suppress(ValueError):
                key = json.loads(f'"{key}"')
        state = self._on_key(parent, key, value.start)
        return OpenValue(outer, first, start, depth, closed, key, value.start, state)

    def _on_begin(self, parent: OpenValue, first: int, start: int) -> Any:
        """For a subclass: the `state` of a value or a key that begins."""

    def _on_key(self, parent: OpenValue, key: str, start: int) -> Any:
        """For a subclass: the `state` of an object, once a key has closed in it."""

    def _on_close(self, value: OpenValue, text: Rope, end: int) -> Any:
        """For a subclass: the `state` of a value's parent, once that value has closed."""


def between(text: Rope, start: int, end: int) -> str:
    """The characters from the byte `start` up to the byte `end`."""
    pieces = [text[2]]
    while text[1] > start:
        text = text[0]
        pieces.append(text[2])
    return b"".join(reversed(pieces))[start - text[1] : end - text[1]].decode(errors="replace")


class Leaf(NamedTuple):
    """A scalar or an empty container. A string's span has its quotes."""

    path: Path
    start: int
    end: int

    @property
    def pointer(self) -> str:
        return pointer_to(*self.path)


def leaves(data: bytes) -> list[Leaf]:
    """The leaves of a whole JSON text, in order."""
    found = []

    def note(value: OpenValue, text: Rope, end: int) -> None:
        if not value.closed and not value.is_key:
            found.append(Leaf(value.path, value.start, end))

    JsonScan().after(data + b" ", listener=note)
    return found


def with_leaves(text: str, rewrite: Callable[[Leaf, str], str]) -> str:
    """A whole JSON text, in which each leaf has the text that `rewrite` gives for its own."""
    data, parts, done = text.encode(), list[str](), 0
    for leaf in leaves(data):
        parts += data[done : leaf.start].decode(), rewrite(leaf, data[leaf.start : leaf.end].decode())
        done = leaf.end
    return "".join(parts) + data[done:].decode()


def partial_json(text: str) -> Any:
    """As much of the value as an unfinished text holds."""
    from pydantic_core import from_json

    try:
        return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return None


class PartialJson:
    """Called with each piece of a JSON text, it gives `partial_json` of them all, and reads none twice."""

    def __init__(self) -> None:
        self._scan = JsonScan()
        self._contents: dict[int, Any] = {}  # By depth, what has closed in each open container.
        self._string: str = ""  # The open string,
        self._unread = 0  # decoded up to this offset.
        self._too_deep = False

    def __call__(self, more: str) -> Any:
        scan = self._scan = self._scan.after(more.encode(), listener=self._keep)
        value = scan.open
        if self._too_deep or value.depth > limits.VALUE_NESTING + 1:
            return None
        inner: list[Any] = []  # The open value inside `value`, if enough of it is there.
        if scan.inside != "between":
            if scan.inside == "string":
                inner = [self._open_string()]
            elif scan.inside == "scalar":
                inner = partial_json("[" + between(scan.text, value.start, scan.offset)) or []
            value = value.parent
        while value.parent is not None:
            closed = self._contents.get(value.depth, ())
            if value.first == BRACKET:
                inner = [[*closed, *inner]]
            else:
                inner = [dict(closed) | ({value.key: inner[0]} if inner else {})]
            value = value.parent
        whole = self._contents.get(0) or inner
        return whole[0] if whole else None

    def _open_string(self) -> str:
        scan = self._scan
        if self._unread <= scan.open.start:
            self._string, self._unread = "", scan.open.start + 1
        whole = _WHOLE_CHARACTERS(between(scan.text, self._unread, scan.offset))
        assert whole
        self._string += str(json.loads(f'"{whole[0]}"'))
        self._unread += len(whole[0].encode())
        return self._string

    def _keep(self, value: OpenValue, text: Rope, end: int) -> None:
        self._too_deep |= value.depth > limits.VALUE_NESTING + 1
        if value.is_key:
            return
        if value.first in b"{[":
            content = self._contents.pop(value.depth, {} if value.first == BRACE else [])
        else:
            content = partial_json(between(text, value.start, end))
        if value.parent.first == BRACE:
            self._contents.setdefault(value.depth - 1, {})[value.parent.key] = content
        else:
            self._contents.setdefault(value.depth - 1, []).append(content)
