"""Jinja as chat templates expect it, in a sandbox: a template is code that came with a download."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from time import monotonic
from types import BuiltinMethodType, FunctionType, GeneratorType
from typing import Any, NoReturn, cast

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from bytegate_grammars import limits
from bytegate_grammars.errors import TemplateRefusal, UsageError

_meter: ContextVar["_Meter"] = ContextVar("meter")
# Filters that pick or count, and so never turn a list into text.
_PICKING = {"length", "count", "first", "last", "default", "d", "items", "dictsort", "list", "map", "attr"}
_PICKING |= {"select", "reject", "selectattr", "rejectattr", "reverse"}
_COMPARING = {"in", "==", "eq", "equalto", "!=", "ne", ">", "gt", "greaterthan", ">=", "ge", "<", "lt"}
_COMPARING |= {"lessthan", "<=", "le"}
_TEXTS = (str, bytes)
_CONTAINERS: tuple[type, ...] = (dict, list, tuple, type({}.items()), type({}.values()))
_ITEM = 64  # What an item of a container counts as, beyond its text.
_WIDE_FIELD = re.compile(r"%(?:\([^)%]*\))?[-+ #.\d]{0,9}(?:\*|\d{4})|:[^{}:]{0,9}(?:\{|\d{4})[^{}:]{0,99}\}")
# The result of these can be as large as the product of their arguments.
_MULTIPLYING = {"replace", "join", "indent", "wordwrap", "tojson", "translate", "expandtabs", "to_bytes"}
_MULTIPLYING |= {"center", "ljust", "rjust", "zfill", "batch", "slice", "urlize"}


@lru_cache(16)
def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text. The template may change what it is given."""
    try:
        tree = _Metering().visit(_SANDBOX.parse(source))
        tree.set_environment(_SANDBOX)
        template = _SANDBOX.from_string(tree)
        # Templates that were written for llama.cpp's engine also assign to a message's fields.
        template.root_render_func.__globals__["Namespace"] = Namespace | dict
    except TemplateSyntaxError as error:
        raise UsageError(
            f"The chat template is not valid Jinja, at line {error.lineno}: {error} "
            "Pass load() another as chat_template=."
        ) from None
    except (RecursionError, SyntaxError):
        raise UsageError("The chat template nests too deeply to be compiled.") from None

    def render(variables: dict[str, Any]) -> str:
        outer = _meter.set(_Meter())
        try:
            return template.render(variables)
        except _OverLimit as error:
            raise UsageError(
                f"The chat template was stopped: {error}. "
                "Shorten the conversation, or pass load() another template as chat_template=."
            ) from None
        except Exception as error:  # A template fails in any way that Python can.
            raise TemplateRefusal(f"The chat template refuses this conversation: {error}") from None
        finally:
            _meter.reset(outer)

    return render


class _OverLimit(Exception):
    pass


class _Meter:
    """The time and memory that one rendering may use."""

    def __init__(self) -> None:
        self._deadline = monotonic() + limits.TEMPLATE_SECONDS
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
            raise _OverLimit("it makes text or lists that are too large")
        if monotonic() > self._deadline:
            raise _OverLimit(f"it runs for more than {limits.TEMPLATE_SECONDS:g} s")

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


class _Metering(NodeTransformer):
    """Puts a charge on what the sandbox has no hook for: loops, comparisons, slices, `~` and output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter, node.test = _through("charge", node.iter), node.test and _through("charge", node.test)
            node.body.insert(0, nodes.ExprStmt(_through("charge", nodes.Const(None)), lineno=node.lineno))
        elif isinstance(node, nodes.Operand) and not isinstance(node.expr, nodes.Const):
            node.expr = _through("weigh", node.expr)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("charge_text", part) for part in node.nodes]
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("charge", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(["+", "%", "*", "**"])

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter = _meter.get()
        method = (
            getattr(function, "__wrapped__", function) if isinstance(function, FunctionType) else function
        )
        if isinstance(method, BuiltinMethodType):
            args = tuple(map(_unlazy, args))
            meter.foresee(method.__name__, method.__self__, [*args, *kwargs.values()])
            if method.__name__ == "extend":
                meter.charge(method.__self__)
        return meter.charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _meter.get().foresee("format", left, [right])
        elif operator != "+" and _size_of(operator, left, right) > limits.TEMPLATE_REPEATS:
            raise TemplateError(f"the result of {operator} is too large")
        return _meter.get().charge(self.binop_table[operator](left, right))


def _size_of(operator: str, left: Any, right: Any) -> float:
    """Of a product or a power: in items, or for numbers in bits."""
    if isinstance(left, Sized) or isinstance(right, Sized):
        return math.prod(len(side) if isinstance(side, Sized) else side for side in (left, right))
    bits = int(left).bit_length()
    return float(bits * abs(right) if operator == "**" else bits + int(right).bit_length())


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts an argument of its own first.

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        meter = _meter.get()
        if name not in _PICKING:
            args = tuple(map(_unlazy, args))
            meter.weigh([*args, *kwargs.values()])
            meter.foresee(name, args[start], [*args[start + 1 :], *kwargs.values()])
        return meter.charge(function(*args, **kwargs))

    return run


def _unlazy(value: Any) -> Any:
    return list(value) if isinstance(value, GeneratorType) else value


@pass_context  # So that Jinja does not run it once, as it compiles.
def _charge(_: Context, value: Any) -> Any:
    return _meter.get().charge(value)


@pass_context
def _weigh(_: Context, value: Any) -> Any:
    _meter.get().weigh([value])
    return value


@pass_context
def _charge_text(_: Context, value: Any) -> Any:
    meter = _meter.get()
    if not isinstance(value, str):
        meter.weigh([value])
    return meter.charge(str(value))


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML. Models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, Iterator):
        raise TemplateError(f"tojson got {value!r}")
    return list(value)


def _raise(message: str) -> NoReturn:
    _meter.get().weigh([message])
    raise TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
_SANDBOX.filters.update(tojson=_tojson, from_json=json.loads, fromjson=json.loads)
_SANDBOX.filters = {name: _metered(name, function) for name, function in _SANDBOX.filters.items()}
_SANDBOX.filters.update(charge=_charge, charge_text=_charge_text, weigh=_weigh)
_SANDBOX.tests |= {name: _metered(name, cast(Any, _SANDBOX.tests[name])) for name in _COMPARING}
del _SANDBOX.globals["lipsum"]
_SANDBOX.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
