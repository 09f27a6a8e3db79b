"""A schema is sketched here in one line, for the prompt. Small models follow that better than the schema.

{"name": string (as on the passport), "age"?: integer, "pets": list of strings (allowed: cat, dog)}

They also copy whatever looks like an answer, so nothing here does: no quoted options, and no bare example.
"""

import json
import math
import sys
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.escaping import bare_labels, listing, shortened
from bytegate_grammars.guards import compiling
from bytegate_grammars.schema.document import Schema, reached
from bytegate_grammars.schema.domains import (
    NOTHING,
    UNBOUNDED,
    Array,
    Constants,
    Domain,
    Number,
    Object,
    String,
    Term,
    both,
    fingerprint,
    term_of,
    translated,
)
from bytegate_grammars.schema.solver import Expander

_MOST_DEPTH = 8  # Deeper values are shown as {...}, which keeps shared parts from multiplying.
_LEAST_SHARE = 60  # With less room than this for each note and list of options, fewer levels are shown.
_LONGEST_PATTERN = 48  # A longer one tells a model nothing.
_SPLITS = 2  # How many unions in a row are shown branch by branch.


class _TooLong(Exception):
    pass


@lru_cache(limits.CACHED_GRAMMARS)
@compiling()
def sketch(schema: Schema, room: int) -> tuple[str, bool]:
    """The fullest sketch within `room` characters, and whether that is all there is to say."""
    expander = Expander()

    def attempt(depth: int, share: int) -> str:
        with suppress(_TooLong):
            text = _Sketcher(expander, depth, share, room).value(term_of(schema), [schema])
            return text if len(text) <= room else ""
        return ""

    if text := attempt(_MOST_DEPTH, limits.LENGTH):
        return text, True
    for depth in range(_MOST_DEPTH, 0, -1):
        low, high = _LEAST_SHARE, room
        if not (text := attempt(depth, low)):
            continue
        while high - low > low // 32:  # Bisects for the largest share that fits, to within 3%.
            middle = (low + high + 1) // 2
            if longer := attempt(depth, middle):
                text, low = longer, middle
            else:
                high = middle - 1
        return text, False
    return shortened(_Sketcher(expander, 1, 20, math.inf).value(term_of(schema), [schema], 0), room), False


def list_items(array: Schema, labels: list[str], room: int) -> str:
    """The strings that an array may hold, with the notes on each and on the whole."""
    own = reached([array], Schema.in_place)
    items = reached(_under(own, "items"), Schema.in_place)
    notes = _option_notes(items)
    note = shortened(_notes(each for each in own + items if "const" not in each.keywords), room // 4)
    text = listing(bare_labels(labels), [notes.get(label, "") for label in labels], ", ", room - len(note))
    return _noted(text, note, join=False)


class _Sketcher:
    """A term has lost the words around it if it says only a type or a reference, so `sources` go along."""

    def __init__(self, expander: Expander, depth: int, share: int, room: float) -> None:
        self.expander = expander
        self.depth = depth
        self.share = share  # Characters for one note, or one list of options.
        self.room = room
        self.path: list[Term] = []

    def spend(self, text: str) -> str:
        self.room -= len(text)
        if self.room < 0:
            raise _TooLong
        return text

    def value(self, term: Term, sources: list[Schema], splits: int = _SPLITS) -> str:
        own = reached(sources, lambda schema: schema.children({"allOf", "$ref"}))
        if any(schema.is_quoted for schema in own):
            kinds = [kind for kind in map(kind_of, self.meant(term)) if kind != "string"]
            options = [self.spend(k if k == "null" else f"exact {k} from the text") for k in kinds]
        elif splits and (branches := _branches(term)):
            options = [self.value(branch, [source], splits - 1) for branch, source in branches]
        else:
            is_deep = term in self.path or len(self.path) >= self.depth
            sources = reached(own, Schema.in_place)
            self.path.append(term)
            options = [self.domain(domain, sources, is_deep) for domain in self.meant(term)] if term else []
            self.path.pop()
        text = " | ".join(dict.fromkeys(options)) or self.spend("any")
        return _noted(text, self.spend(shortened(_notes(own), self.share)), join=len(options) == 1)

    def meant(self, term: Term) -> list[Domain]:
        """A schema with `properties` and no `type` allows numbers too, but does not mean them."""
        domains = [case.domain for case in self.expander.expand(term)]
        objects: list[Domain] = [each for each in domains if isinstance(each, Object) and each.properties]
        return objects if objects and len({*map(type, domains)}) == 5 else domains

    def domain(self, domain: Domain, sources: list[Schema], is_deep: bool) -> str:
        if isinstance(domain, Object):
            return self.spend("{...}") if is_deep else self.object(domain, sources)
        if isinstance(domain, Array):
            return self.spend("[...]") if is_deep else self.array(domain, sources)
        if isinstance(domain, Constants):
            if [*domain.values] == [(bool, True), (bool, False)]:
                return self.spend("boolean")
            strings = Constants({mark: value for mark, value in domain.values.items() if value is not None})
            words = [*strings.values.values()]
            if len(self.path) > 1 and len(words) > 1 and all(isinstance(word, str) for word in words):
                # After `"colour": "red" | "blue"`, a small model writes "red" whatever the text says.
                labels = self.options(strings, sources, bare_labels(words), ", ")
                return f"string (allowed: {labels})" + (" | null" if len(words) < len(domain.values) else "")
            return self.options(domain, sources, [*map(_show, domain.values.values())], " | ")
        return self.spend(_string(domain) if isinstance(domain, String) else _number(domain))

    def options(self, domain: Constants, sources: list[Schema], labels: list[str], separator: str) -> str:
        known = _option_notes(sources)
        notes = [known.get(mark, "") for mark in domain.values]
        return self.spend(listing(labels, notes, separator, self.share))

    def array(self, domain: Array, sources: list[Schema]) -> str:
        prefixes, rests = _under(sources, "prefixItems"), _under(sources, "items")
        items = [
            self.value(term, [prefix[i] for prefix in prefixes if i < len(prefix)])
            for i, term in enumerate(domain.prefix)
        ]
        if domain.most <= len(items):
            return f"[{', '.join(items)}]"
        count = _range(domain.least, domain.most)
        match self.meant(domain.rest):
            case [Constants(values) as listed] if not items and all(isinstance(mark, str) for mark in values):
                rests = reached(rests, Schema.in_place)
                labels = self.options(listed, rests, bare_labels([*values.values()]), ", ")
                notes = _notes(rest for rest in rests if "const" not in rest.keywords)
                text = f"list of {count + ' ' if count else ''}strings (allowed: {labels})"
                return _noted(text, self.spend(shortened(notes, self.share)))
        note = f"{count} distinct".strip() if domain.unique else count
        items += self.value(domain.rest, rests), "..."
        return _noted(f"[{', '.join(items)}]", note and f"{note} items")

    def object(self, domain: Object, sources: list[Schema]) -> str:
        def member(label: str, term: Term, schemas: Iterable[Schema | None]) -> str:
            return f"{self.spend(label)}: {self.value(term, [*filter(None, schemas)])}"

        listed, patterned = _under(sources, "properties"), _under(sources, "patternProperties")
        members = []
        for key, term in domain.members.items():
            if term is not NOTHING:
                label = _show(key) if key in domain.required else f"{_show(key)}?"
                members.append(member(label, term, (each.get(key) for each in listed)))
        for pattern in domain.patterns:
            schemas = (each.get(pattern) for each in patterned)
            members.append(member(_pattern(pattern), domain.extra([pattern]), schemas))
        rest = domain.extra(())
        if rest is not NOTHING and (rest or not members):
            names = self.value(both(domain.names, _STRING), _under(sources, "propertyNames"))
            members.append(names + member("", rest, _under(sources, "additionalProperties")) + ", ...")
        return f"{{{', '.join(members)}}}"


_STRING = term_of(Schema({"type": ("string",)}))


def _under(sources: list[Schema], keyword: str) -> list[Any]:
    return [schema.keywords[keyword] for schema in sources if keyword in schema.keywords]


def _branches(term: Term) -> list[tuple[Term, Schema]]:
    """The branches of a union that says little else and is no list of options, each with its schema."""
    rest = dict(term[0].keywords) if len(term) == 1 and isinstance(term[0], Schema) else {}
    branches: list[Schema] = rest.pop("anyOf", None) or rest.pop("oneOf", [])
    if rest.keys() - {"type", "required"} or all("const" in branch.keywords for branch in branches):
        return []
    shown = filterfalse(_is_decimal_string, branches)  # The number beside it says all.
    return [(both(term_of(branch), term_of(Schema(rest))), branch) for branch in shown]


def _is_decimal_string(schema: Schema) -> bool:
    own = schema.keywords.get("format")
    return bool(own and own.is_number and schema.keywords.get("type") == ("string",))


def _notes(schemas: Iterable[Schema]) -> str:
    """Their descriptions and examples, in one line."""
    notes = []
    for schema in schemas:
        notes.append(_one_line(schema.annotation("description")))
        example = schema.annotation("example", ...)
        examples = schema.annotation("examples", [] if example is ... else [example])
        if isinstance(examples, list) and examples:
            texts = [each if isinstance(each, str) else _show(each) for each in examples]
            notes.append(f"same format as {' or '.join(bare_labels(texts))}")
    return "; ".join(dict.fromkeys(filter(None, notes)))


def _option_notes(sources: list[Schema]) -> dict[Hashable, str]:
    """What the user wrote of each listed value, by its fingerprint."""
    notes: dict[Hashable, str] = {}
    for schema in sources:
        listed = schema.annotation("x-enum-descriptions", schema.annotation("enumDescriptions"))
        if isinstance(listed, list):
            options = map(fingerprint, schema.keywords.get("enum", ()))
            notes |= zip(options, map(_one_line, listed), strict=False)
        for branch in schema.children({"anyOf", "oneOf"}):
            if "const" in branch.keywords and branch.raw:
                note = branch.annotation("description", branch.annotation("title"))
                notes[fingerprint(branch.keywords["const"])] = _one_line(note)
    return notes


def _one_line(text: object) -> str:
    return " ".join(text.split()).removesuffix(".") if isinstance(text, str) else ""


def _noted(text: str, note: str, join: bool = True) -> str:
    if not note:
        return text
    return f"{text[:-1]}; {note})" if join and text.endswith(")") else f"{text} ({note})"


def kind_of(domain: Domain) -> str:
    """One word, such as "date" or "integer". A Decimal's string is a "number" too."""
    if isinstance(domain, String):
        return _string(domain).split()[0]
    if isinstance(domain, Number):
        return _number(domain).split()[0]
    return "null" if domain == Constants.of([None]) else type(domain).__name__.lower()


def _string(domain: String) -> str:
    length = _range(domain.least, domain.most)
    patterns = [_pattern(pattern) for pattern, wanted in domain.patterns if wanted]
    words = [" and ".join(each.hint for each in domain.formats) or "string"]
    words += [f"matching {pattern}" for pattern in patterns if len(pattern) <= _LONGEST_PATTERN + 2]
    return " ".join([*words, f"of {length} characters"] if length else words)


def _number(domain: Number) -> str:
    (low, above), (high, below) = domain.low, domain.high
    words = ["integer" if domain.whole else "number"]
    if low != -math.inf and high != math.inf and not above and not below:
        words.append(f"from {low} to {high}")  # Of "0..1", a small model copies the start.
    else:
        bounds = (">" if above else ">=", low), ("<" if below else "<=", high)
        words += [f"{sign} {bound}" for sign, bound in bounds if abs(bound) != math.inf]
    words += [each.hint.removeprefix("number ") for each in domain.formats if " " in each.hint]
    if domain.step and domain.step <= sys.float_info.max:  # The common multiple of two steps may be larger.
        words.append(f"in steps of {float(domain.step):g}")
    return " ".join(words)


def _range(least: int, most: int) -> str:
    if most == UNBOUNDED:
        return f"{least} or more" if least else ""
    if not least:
        return f"up to {most}"
    return f"{least}" if least == most else f"{least}..{most}"


def _pattern(pattern: str) -> str:
    pattern = translated(pattern).pattern
    return f"/{pattern}/" if pattern.isprintable() else _show(pattern)


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
