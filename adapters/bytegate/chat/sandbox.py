"""Jinja as chat templates expect it, in a sandbox: a template is code that came with a download."""

import json
import time
from collections.abc import Callable, Iterator, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from bytegate_grammars import limits
from bytegate_grammars.errors import UsageError

_deadline: ContextVar[float] = ContextVar("deadline")


@lru_cache(16)
def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text. The template may change what it is given."""
    try:
        tree = _SANDBOX.parse(source)
        for loop in tree.find_all(nodes.For):
            loop.iter = nodes.Filter(loop.iter, "in_time", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(_SANDBOX)
        template = _SANDBOX.from_string(tree)
        # Templates that were written for llama.cpp's engine also assign to a message's fields.
        template.root_render_func.__globals__["Namespace"] = Namespace | dict
    except TemplateSyntaxError as error:
        raise UsageError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None
    except (RecursionError, SyntaxError):
        raise UsageError("The chat template nests too deeply to be compiled.") from None

    def render(variables: dict[str, Any]) -> str:
        _deadline.set(time.monotonic() + limits.TEMPLATE_SECONDS)
        try:
            return template.render(variables)
        except Exception as error:  # A template fails in any way that Python can.
            raise UsageError(f"The chat template refuses this conversation: {error}") from None

    return render


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().call(context, _in_time(function), *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(side) if isinstance(side, Sized) else abs(side) for side in (left, right))
        if a * b > limits.TEMPLATE_REPEATS or (operator == "**" and b > 64):
            raise TemplateError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _in_time(value: Any) -> Any:
    if time.monotonic() > _deadline.get():
        raise TemplateError(f"it runs for more than {limits.TEMPLATE_SECONDS:g} s")
    return value


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML. Models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, Iterator):
        raise TemplateError(f"tojson got {value!r}")
    return list(value)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
_SANDBOX.filters.update(tojson=_tojson, from_json=json.loads, fromjson=json.loads, in_time=_in_time)
_SANDBOX.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
