"""`QuotedValues` is a schema in which each `Quoted` value may be only what one source prints.

With the source "Paid RM8.70 on 28-01-18", a total may be written "RM8.70", "8.70" or 8.70, and a date
"28-01-18" or "2018-01-28". The last of each is the standard spelling, which the user's own schema allows.
"""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from bytegate_grammars.errors import ConstraintError, GenerationError, UsageError
from bytegate_grammars.escaping import excerpt, literal
from bytegate_grammars.json_text import Leaf, Path, dump_json, steps_of, with_leaves
from bytegate_grammars.quotes.source import Source, Span
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.document import OWN_FORMAT, QUOTED_KEY, Schema
from bytegate_grammars.schema.domains import Number, String
from bytegate_grammars.schema.formats import Format
from bytegate_grammars.schema.sketch import kind_of

if TYPE_CHECKING:
    from bytegate_grammars.quotes.mentions import Mention

_KINDS = ("date", "time", "date-time", "integer", "number")


class Unsettled(GenerationError):
    """A printed value has two readings, and nothing tells which is meant."""


class Choices:
    """What one `Quoted` field may hold. A reading is a value as JSON has it, without quotation marks."""

    def __init__(self, part: JsonConstraint, schema: Schema, source: Source) -> None:
        domains = part.plan.domains_at(())
        self._domains = [each for each in domains if kind_of(each) != "null"]
        self.may_be_null, self.pointer = len(self._domains) < len(domains), schema.pointer
        kinds = {*map(kind_of, self._domains)}
        self.is_number = not kinds.isdisjoint({"integer", "number"})
        kinds -= {"string"} if self.is_number else set()  # Pydantic's schemas give a Decimal both.
        self.kind = min(kinds, default="")
        if len(kinds) > 1 or self.kind not in _KINDS:
            fix = "give it one of those types, or use Quote for a string"
            raise ConstraintError(f"Only a date, time or number can be Quoted, and {self} is none: {fix}.")
        self.spans: dict[str, list[Span]] = {}  # By reading.
        self.strings: dict[str, tuple[str, ...]] = {}  # The readings of each string that may be written,
        self.numbers: dict[Decimal, tuple[str, ...]] = {}  # and of each bare number.
        kind = "number" if self.is_number else self.kind
        self._add(source.text, _mentions(source, kind, schema.raw[QUOTED_KEY]))

    def _add(self, text: str, mentions: list["Mention"]) -> None:
        # "2 100.00" may as well be a count and a price, so neither is taken for a part.
        parts = _parts([span for span, *_ in mentions if not re.search(r"\d \d", text[slice(*span)])])
        mentions = [each._replace(readings=self._fitting(each.readings)) for each in mentions]
        mentions = sorted((each for each in mentions if each.readings), key=lambda each: len(each.readings))
        for span, readings, wider in mentions:
            for printed in (text[slice(*each)] for each in (span, *wider)):
                self.strings.setdefault(printed, readings)
                self.strings.setdefault(" ".join(printed.split()), readings)
        for span, readings, _ in mentions:
            for reading in readings:
                self.spans.setdefault(reading, []).append(span)
                self.strings.setdefault(reading, readings)
                if self.is_number:
                    self.numbers.setdefault(Decimal(reading), readings)
        # The 5 of "-5" or of "5 million" is its place only if it has no other.
        for spans in self.spans.values():
            spans[:] = [span for span in spans if span not in parts] or spans

    def __str__(self) -> str:
        names = re.findall("/properties/([^/]*)", self.pointer)
        return f"the field {excerpt(names[-1])}" if names else "the output"

    def readings(self, written: str) -> tuple[str, ...]:
        """What a leaf's JSON text may mean. There are none if the source does not have it."""
        if written.startswith('"'):
            return self.strings.get(json.loads(written), ())
        with suppress(ArithmeticError):
            found = self.numbers.get(Decimal(written), ())
            return (written,) if len(found) == 1 and written in self.spans else found  # 5, beside 5.00.
        return ()

    def standard(self, reading: str) -> str:
        return reading if self.is_number else f'"{reading}"'

    def meaning(self, written: str) -> object:
        """Equal for two spellings of one value."""
        readings = self.readings(written)
        return (*map(Decimal, readings),) if self.is_number else readings

    def formats(self) -> dict[str, Format]:
        """All that may be written, as a format for each JSON type."""
        strings = " | ".join(literal(dump_json(each)[1:-1]) for each in self.strings)
        short = (re.sub(r"(?:(\.\d*[1-9])|\.)0*$", r"\1", f"{each:f}") for each in self.numbers)
        ending = "" if self.kind == "integer" else r"(?:\.0+)?"
        numbers = "|".join(each.replace(".", r"\.") + ("0*" if "." in each else ending) for each in short)
        return {
            "string": Format("", f"({strings})", self.strings.__contains__),
            **({"number": Format("", f"/{numbers}/", bool, is_number=True)} if numbers else {}),
        }

    def _fitting(self, readings: tuple[str, ...]) -> tuple[str, ...]:
        """Those that the field's type and bounds allow."""
        if self.kind == "integer":
            readings = (*(re.sub(r"\.0+$", "", each) for each in readings),)
        return (*dict.fromkeys(filter(self._fits, readings)),)

    def _fits(self, reading: str) -> bool:
        """A Decimal's string has limits that its number lacks."""
        strings = [each for each in self._domains if isinstance(each, String) and each.formats]
        if strings:
            return any(each.allows(reading) for each in strings)
        return any(isinstance(each, Number) and each.allows(json.loads(reading)) for each in self._domains)


class QuotedValues(JsonConstraint):
    """Like `unbound`, with its `Quoted` fields held to `source`."""

    def __init__(self, unbound: JsonConstraint, source: Source) -> None:
        self.unbound, self.source = unbound, source
        self._choices: dict[Format, Choices] = {}
        self._formats = formats = [*unbound._formats]
        document = json.loads(json.dumps(unbound._document), object_hook=None if formats else _without_format)
        lacking = []
        for schema in unbound.quoted:
            choices = Choices((unbound._whole or unbound).at(schema.pointer), schema, source)
            options: list[dict[str, Any]] = [{"type": "null"}] if choices.may_be_null else []
            for name, own in choices.formats().items() if choices.strings else ():
                options.append({"type": name, OWN_FORMAT: len(formats)})
                formats.append(own)
                self._choices[own] = choices
            if not options:
                lacking.append(f"{choices.kind} that {choices} allows")
            _replace(document, schema.pointer, {"anyOf": options} if options else {"enum": []})
        try:
            layout = unbound.whitespace, unbound.extra_keys, unbound.any_order
            super().__init__(json.dumps(document), *layout, pointer=unbound._pointer)
        except ConstraintError:
            if not lacking:
                raise
            fix = "let the field be null, or pass a source that has one"
            raise GenerationError(f"The source has no {', and no '.join(lacking)}: {fix}.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return QuotedValues, (self.unbound, self.source)

    @property
    def schema(self) -> Any:
        return self.unbound.schema

    def sketch(self, room: int) -> str | None:
        return self.unbound.sketch(room)

    def write(self, value: Any) -> str:
        """With each value as the source prints it."""

        def as_printed(leaf: Leaf, written: str) -> str:
            if choices := self.choices_at(leaf.path):
                bare = re.sub("Z$", "+00:00", written.strip('"'))
                for reading in [bare] if bare in choices.spans else choices.readings(bare):
                    return dump_json(self.source.text[slice(*choices.spans[reading][0])])
            return written

        return with_leaves(self.unbound.write(value), as_printed)

    def parse(self, text: str) -> Any:
        def standard(leaf: Leaf, written: str) -> str:
            if written == "null" or not (choices := self.choices_at(leaf.path)):
                return written
            readings, where = choices.readings(written), leaf.pointer or "the root"
            if len(readings) > 1:
                printed = excerpt(self.source.text[slice(*choices.spans[readings[0]][0])])
                fault = f"{printed} at {where} may mean {' or '.join(readings)}, and the source does not tell"
                raise Unsettled(f"{fault}: give its locale, as in Quoted(locale='en_GB').", text)
            if not readings and self._is_always_quoted(leaf.path):
                raise GenerationError(f"The {choices.kind} {written} at {where} is not in the source.", text)
            return choices.standard(readings[0]) if readings else written

        with suppress(ValueError):  # The schema's own error says more.
            json.loads(text)
            text = with_leaves(text, standard)
        return self.unbound.parse(text)

    def choices_at(self, path: Path) -> Choices | None:
        formats = (own for domain in self.plan.domains_at(path) for own in getattr(domain, "formats", ()))
        return next((self._choices[own] for own in formats if own in self._choices), None)

    def _is_always_quoted(self, path: Path) -> bool:
        domains = (form.domain for form in self.plan.forms_at(path) if form.text != '"null"')
        return all(self._choices.keys() & getattr(each, "formats", ()) for each in domains)


def _mentions(source: Source, kind: str, options: Any) -> list["Mention"]:
    options = {} if options is True else options
    if not (isinstance(options, dict) and options.keys() <= {"locale"}):
        raise ConstraintError(
            f'{QUOTED_KEY} is {excerpt(dump_json(options))}: write true, or {{"locale": "en_GB"}}.'
        )
    try:
        from bytegate_grammars.quotes.mentions import find_mentions
    except ModuleNotFoundError as error:
        raise UsageError(f"Quoted needs {error.name}: install bytegate's [quoted] extra.") from None
    return find_mentions(source.text, kind, options.get("locale"))


def _parts(spans: list[Span]) -> set[Span]:
    """The spans that lie inside another."""
    parts, reach = set(), 0
    for start, end in sorted({*spans}, key=lambda span: (span[0], -span[1])):
        if end <= reach:
            parts.add((start, end))
        reach = max(reach, end)
    return parts


def _without_format(part: dict[str, Any]) -> dict[str, Any]:
    """Only the schema of a Python type may name formats of our own."""
    return {key: value for key, value in part.items() if key != OWN_FORMAT}


def _replace(document: Any, pointer: str, keywords: dict[str, Any]) -> None:
    """Gives a subschema other keywords, and keeps those that references may need."""
    for step in steps_of(pointer):
        document = document[int(step) if isinstance(document, list) else step]
    for key in document.keys() - {"$schema", "$id", "$anchor", "$defs", "definitions"}:
        del document[key]
    document |= keywords
