"""Python types and functions become constraints here, by way of Pydantic's JSON Schema for them."""

import inspect
import re
import threading
import typing
from contextlib import ExitStack, suppress
from datetime import date
from decimal import Decimal
from functools import cache, lru_cache, partial
from types import new_class
from typing import Annotated, Any, Generic, NotRequired, Required

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import SchemaError, ValidationError
from typing_extensions import TypedDict

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.escaping import printable
from bytegate_grammars.json_text import Leaf, pointer_to, with_leaves
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.formats import Format
from bytegate_grammars.schema.intake import to_text
from bytegate_grammars.types.pydantic_schema import WritableSchema

Options = tuple[str, bool, bool | None]  # whitespace, extra_keys and any_order.

_HOOK, _HOOKING = "__get_pydantic_core_schema__", threading.RLock()
_SECTION = re.compile(
    r"^(?:Args|Arguments|Parameters|Returns|Raises|Yields|Examples?):?$|^:\w+.*:", re.MULTILINE
)


class TypeConstraint(JsonConstraint):
    """Parses to an instance of a type, or to the keyword arguments for a function."""

    def __init__(self, source: Any, options: Options) -> None:
        self._source = source
        has_name = inspect.isroutine(source) or isinstance(source, type)
        name = self._name = source.__name__ if has_name else repr(source)
        try:
            self._adapter = _adapter(_arguments(source) if _is_function(source) else source)
            self._formats, self._members = list[Format](), dict[str, Any]()
            generator: Any = partial(WritableSchema, self._formats, self._members)
            schema = self._adapter.json_schema(schema_generator=generator)
        except (pydantic.PydanticUserError, SchemaError, NameError, TypeError) as error:
            reason = str(error).partition("\n")[0].removesuffix(".")
            if type(error) is not TypeError:  # Our own give their fix.
                reason += ". Use types that JSON can hold, and define every name that they refer to"
            raise ConstraintError(f"{name} cannot be written as JSON: {reason}.") from error
        except RecursionError:
            raise ConstraintError(f"{name} nests too many types for Pydantic: flatten it.") from None
        try:
            super().__init__(to_text(schema), *options)
        except ConstraintError as error:
            if not error.problems:
                raise
            raise ConstraintError(f"{name} cannot be enforced.", error.problems) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return TypeConstraint, (self._source, (self.whitespace, self.extra_keys, self.any_order))

    def parse(self, text: str) -> Any:
        super().parse(text)  # Pydantic alone would take "1" for 1, infinity, or a key given twice.
        try:
            return self._adapter.validate_json(self._with_decimals_quoted(text))
        except ValidationError as error:
            reasons = [
                f"at {pointer_to(*each['loc']) or 'the root'}, {each['msg']}" for each in error.errors()
            ]
            message = f"{self._name} refuses the output: {'; '.join(reasons)}."
            raise GenerationError(printable(message), text) from error

    def _with_decimals_quoted(self, text: str) -> str:
        """Pydantic reads a bare number through a float, which loses a long one's digits, and 1.10's last."""

        def quoted(leaf: Leaf, written: str) -> str:
            if written[0] not in "-0123456789":
                return written
            forms = [form for form in self.plan.forms_at(leaf.path) if form.text not in ("", '"null"')]
            decimals = [form for form in forms if form.is_decimal]
            is_lossy = "." in written and Decimal(written) != Decimal(repr(float(written)))
            return f'"{written}"' if decimals and (is_lossy or decimals == forms) else written

        return with_leaves(text, quoted) if any(each.is_number for each in self._formats) else text


def from_type(source: Any, options: Options) -> TypeConstraint:
    try:
        hash(source)
    except TypeError:
        return TypeConstraint(source, options)
    # Unions and literals compare equal in any order, but their order decides what is parsed.
    return _cached(source, options, "" if isinstance(source, type) else repr(source), date.today())


@lru_cache(limits.CACHED_GRAMMARS)
def _cached(source: Any, options: Options, spelling: str, today: date) -> TypeConstraint:
    return TypeConstraint(source, options)  # `today` decides what a PastDate or a FutureDate may be.


def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError as error:
        if error.code != "typed-dict-version":
            raise
    # On Python 3.11 Pydantic refuses typing's own TypedDict. It may be a field of a dataclass, so it cannot
    # be swapped for another. But for a moment, and for this thread, it can name one through Pydantic's hook.
    thread, twin_of = threading.current_thread(), cache(_twin)

    def hook(kind: Any, source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        if threading.current_thread() is not thread:
            return handler(source)
        arguments = typing.get_args(source)
        return handler.generate_schema(twin_of(kind)[arguments] if arguments else twin_of(kind))

    with _HOOKING, ExitStack() as undo:
        for kind in _typed_dicts(annotation):
            setattr(kind, _HOOK, classmethod(hook))
            undo.callback(delattr, kind, _HOOK)
        return pydantic.TypeAdapter(annotation)


def _typed_dicts(annotation: Any) -> list[Any]:
    """Those of `typing` that stand anywhere in `annotation`."""
    found = [annotation]
    for hint in found:
        inner = [typing.get_origin(hint), *typing.get_args(hint), getattr(hint, "__value__", None)]
        if isinstance(hint, type) and not hasattr(hint, _HOOK):
            with suppress(NameError):  # Pydantic reports it, or finds the name.
                inner += typing.get_type_hints(hint, localns={hint.__name__: hint}).values()
        found += [each for each in inner if not any(each is known for known in found)]
    return [hint for hint in found if typing.is_typeddict(hint) and not hasattr(hint, _HOOK)]


def _twin(kind: Any) -> Any:
    """The same class, from typing_extensions."""
    hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    for key, hint in hints.items():
        if key not in kind.__required_keys__ and typing.get_origin(hint) not in (Required, NotRequired):
            hints[key] = NotRequired[hint]
    own = vars(kind)
    copied = {key: own[key] for key in own.keys() & {"__doc__", "__module__", "__pydantic_config__"}}
    bases = TypedDict, *(base for base in own.get("__orig_bases__", ()) if typing.get_origin(base) is Generic)
    return new_class(kind.__name__, bases, {}, lambda body: body.update(copied, __annotations__=hints))


def _is_function(source: Any) -> bool:
    return inspect.isroutine(source) or isinstance(source, partial)


def _arguments(function: Any) -> Any:
    """A TypedDict of the parameters. Pydantic's own adapter for a function would call it."""
    inner = function.func if isinstance(function, partial) else function
    bound = function.keywords if isinstance(function, partial) else {}
    documentation = inspect.getdoc(inner) or ""
    names = getattr(inspect.unwrap(inner), "__globals__", None)
    fields = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        holder = type("_", (), {"__annotations__": {name: hint}})  # So that no other hint need resolve.
        hint = typing.get_type_hints(holder, names, include_extras=True)[name]
        if description := _parameter_description(documentation, name):
            hint = Annotated[hint, pydantic.Field(description=description)]
        if isinstance(parameter.default, FieldInfo):
            hint = Annotated[hint, parameter.default]
        elif parameter.default is not parameter.empty:
            hint = NotRequired[hint]
        fields[name] = hint
    arguments = TypedDict(inner.__name__, fields)  # type: ignore[misc]
    arguments.__doc__ = _SECTION.split(documentation)[0].strip()
    return arguments if fields else pydantic.with_config(pydantic.ConfigDict(extra="forbid"))(arguments)


def _parameter_description(documentation: str, name: str) -> str:
    """From a docstring in the style of Google, Sphinx or NumPy."""
    heading = rf"(?:{name}(?: \(.*\))?:|:param (?:[^:\n]+ )?{name}:|{name} : .*)"
    found = re.search(rf"^( *){heading}(.*(?:\n\1 +\S.*)*)", documentation, re.MULTILINE)
    return " ".join(found[2].split()) if found else ""
