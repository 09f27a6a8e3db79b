"""The time and memory that one rendering of a chat template may use."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError
from jinja2.utils import Namespace

from bytegate_grammars import limits

_TEXTS = (str, bytes)
_CONTAINERS: tuple[type, ...] = (dict, list, tuple, type({}.items()), type({}.values()))
_ITEM = 64  # What an item of a container counts as, beyond its text.
_WIDE_FIELD = re.compile(r"%(?:\([^)%]*\))?[-+ #.\d]{0,9}(?:\*|\d{4})|:[^{}:]{0,9}(?:\{|\d{4})[^{}:]{0,99}\}")
# The result of these can be as large as the product of their arguments.
_MULTIPLYING = {"replace", "join", "indent", "wordwrap", "tojson", "translate", "expandtabs", "to_bytes"}
_MULTIPLYING |= {"center", "ljust", "rjust", "zfill", "batch", "slice", "urlize"}


class Allowance:
    def __init__(self) -> None:
        self._deadline = time.monotonic() + limits.TEMPLATE_SECONDS
        self._bytes_left = limits.TEMPLATE_BYTES

    def charge(self, value: Any) -> Any:
        """Counts a value that the template has made or written, whether or not it keeps it."""
        size = sys.getsizeof(value)
        self._bytes_left -= size
        self.require(size)
        return value

    def require(self, size: int) -> None:
        """Room for one value is a small part of all, since most are measured only once they are made."""
        if size * 16 > limits.TEMPLATE_BYTES or self._bytes_left < 0:
            raise TemplateError("it makes text or lists that are too large")
        if time.monotonic() > self._deadline:
            raise TemplateError(f"it runs for more than {limits.TEMPLATE_SECONDS:g} s")

    def foresee(self, name: str, subject: Any, others: Sequence[Any]) -> None:
        """Refuses a filter or method that would need too much memory in one step."""
        if name in _MULTIPLYING and others:
            factor = sum(abs(each) for each in others if isinstance(each, int)) + self.weigh(others)
            self.require((1 + self.weigh([subject])) * factor // 4)
        elif name in ("format", "format_map") and isinstance(subject, str):
            if _WIDE_FIELD.search(subject):
                raise TemplateError("the width of a formatted field is too large")
            self.require((subject.count("%") + subject.count("{")) * self.weigh(others))

    def weigh(self, values: Iterable[Any]) -> int:
        """About the length of these values as text: a list may hold one long string many times."""
        total, waiting = 0, list(values)
        while waiting:
            value = waiting.pop()
            kind = type(value)
            if kind is Namespace:
                waiting.append(value._Namespace__attrs)
            elif issubclass(kind, _TEXTS):
                total += len(value)
            elif issubclass(kind, _CONTAINERS):
                total += _ITEM * len(value)
                self.require(total)
                waiting += [*value, *value.values()] if isinstance(value, dict) else value
        self.require(total)
        return total
