"""A plan is written here as Lark.

The engine's lexer is greedy and never backs up, so every rule cuts text at the same places: a bracket, a
comma, a key, a scalar. A key takes its colon along, unless blanks may surround that.
"""

import math
from itertools import combinations
from typing import NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.lark_writer import LarkWriter
from bytegate_grammars.schema.domains import UNBOUNDED, Array, Constants, Object, String, Term, translated
from bytegate_grammars.schema.grammar_plan import Form, Plan, write_constant, write_text
from bytegate_grammars.schema.strings import ANY_TEXT, LAST_QUOTE, after_any_text, may_start_anyhow

# For `forces_little`, in bytes.
_SHORT = 200_000  # The engine reads as many in some tens of milliseconds.
_SCALAR = 100  # About the most that a number or a format can force.
_PATTERN = 10_000  # And a pattern that is known to force little.
_ESCAPE = 12  # The longest spelling of one character.
_DEEPEST = 40  # In levels. Real schemas go no deeper, unless they are recursive.

_BLANKS = r"[ \t\r\n]{0,40}"


class Punctuation(NamedTuple):
    comma: str
    colon: str
    braces: tuple[str, str] = ('"{"', '"}"')
    brackets: tuple[str, str] = ('"["', '"]"')


WHITESPACE = {
    "spaced": Punctuation('", "', '": "'),
    "compact": Punctuation('","', '":"'),
    "flexible": Punctuation(
        f"/{_BLANKS},{_BLANKS}/",
        f"/{_BLANKS}:{_BLANKS}/",
        (rf"/\{{{_BLANKS}/", rf"/{_BLANKS}\}}/"),
        (rf"/\[{_BLANKS}/", rf"/{_BLANKS}\]/"),
    ),
}


class JsonGrammar:
    """Its methods return Lark expressions. Tool calls override some, for notations other than JSON."""

    def __init__(self, plan: Plan, punctuation: Punctuation, writer: LarkWriter) -> None:
        self.plan, self.writer = plan, writer
        self.symbols: dict[Term, str] = {}
        self.unwritten: list[tuple[str, list[Form]]] = []
        self.colon = punctuation.colon
        self.comma, *marks = (
            writer.rule(mark, "MARK") if mark[0] == "/" else mark
            for mark in (punctuation.comma, *punctuation.braces, *punctuation.brackets)
        )
        self.braces, self.brackets = marks[:2], marks[2:]

    def write(self, forms: list[Form] | None = None) -> str:
        """The grammar of a value that has one of `forms`, or else of the plan's root."""
        start = self.one_of(forms) if forms else self.symbol(self.plan.root)
        for name, options in self.unwritten:
            self.writer.define(name, " | ".join(dict.fromkeys(map(self.form, options))))
        return self.writer.grammar(start)

    def symbol(self, term: Term) -> str:
        if (name := self.symbols.get(term)) is None:
            name = self.symbols[term] = self.one_of(self.plan.forms[term])
        return name

    def one_of(self, forms: list[Form]) -> str:
        if all(form.text for form in forms):
            options = [*map(self.form, forms)]
            return self.writer.either(options, "scalar") if len(options) > 1 else options[0]
        self.unwritten.append((name := self.writer.reserve("value"), forms))
        return name

    def form(self, form: Form) -> str:
        if isinstance(form.domain, Object):
            return f"{self.braces[0]} {self.members(form, form.domain)} {self.braces[1]}"
        if isinstance(form.domain, Array):
            return f"{self.brackets[0]} {self.items(form, form.domain)} {self.brackets[1]}"
        is_rule = form.text.startswith("%json")  # No terminal may call on the engine's own JSON compiler.
        kind = "multiple" if is_rule else type(form.domain).__name__.upper()
        name = self.writer.rule(form.text, kind)
        if isinstance(form.domain, String) and may_start_anyhow(form.domain):
            later = self.writer.rule(self.sharing_text(after_any_text(name)), kind)
            return self.writer.either([name, later], "scalar")
        return name

    def several(self, item: str, least: int, most: int) -> str:
        """From `least`, but at least one, to `most` items."""
        more, least = f"{item} ({self.comma} {item})", max(least - 1, 0)
        if most > limits.LENGTH:  # No output is this long.
            return f"{more}{{{least},}}" if least else f"{more}*"
        return f"{more}{{{least},{most - 1}}}" if most > 1 else item

    def items(self, form: Form, domain: Array) -> str:
        if form.hit is not None:
            rest = self.symbol(domain.rest)
            return f"({rest} {self.comma})* {self.symbol(form.hit)} ({self.comma} {rest})*"
        terms = (*domain.prefix, domain.rest)[: domain.most]
        count = next((i for i, term in enumerate(terms) if term not in self.plan.forms), len(terms))
        if not count:
            return ""
        if form.members:
            text = self.distinct(form, domain)
        else:
            fixed = len(domain.prefix)
            text = self.symbol(terms[count - 1])
            if count > fixed:
                text = self.several(text, domain.least - fixed, domain.most - fixed)
            for i in reversed(range(count - 1)):
                more = f"{self.comma} {text}" if i + 1 < domain.least else f"({self.comma} {text})?"
                text = self.writer.rule(f"{self.symbol(terms[i])} {more}", "items")
        return text if domain.least else f"({text})?"

    def distinct(self, form: Form, domain: Array) -> str:
        """A rule for each subset of the members that has been written."""
        members = [self.writer.rule(write_constant(value), "MEMBER") for value in form.members]
        after: dict[frozenset[str], str] = {}
        for count in reversed(range(domain.most)):
            for used in map(frozenset, combinations(members, count)):
                options = [
                    member + after.get(used | {member}, "") for member in members if member not in used
                ]
                rule = self.writer.either(options, "set")
                after[used] = f" ({self.comma} {rule})" + ("?" if count >= domain.least else "")
        return rule

    def key(self, key: str) -> str:
        if self.colon[0] == "/":
            return f"{write_text(key)} {self.writer.rule(self.colon, 'MARK')}"
        return write_text(key)[:-1] + self.colon[1:]

    def sharing_text(self, terminal: str) -> str:
        """The engine is slow to read a pattern, so it reads the one for any text only once."""
        return (
            terminal.replace(ANY_TEXT, self.writer.rule(ANY_TEXT, "TEXT"))
            if ANY_TEXT in terminal
            else terminal
        )

    def other_key(self, text: str) -> str:
        text = self.sharing_text(text)
        if self.colon[0] == "/":
            return f"{self.writer.rule(text, 'KEY')} {self.writer.rule(self.colon, 'MARK')}"
        if LAST_QUOTE in text:
            return self.writer.rule(text.replace(LAST_QUOTE, f"{LAST_QUOTE} {self.colon}"), "KEY")
        return self.writer.rule(f"{self.writer.rule(text, 'STRING')} {self.colon}", "KEY")

    def members(self, form: Form, domain: Object) -> str:
        finite, required = self.plan.forms, set(domain.required)
        listed = [
            (f"{self.key(key)} {self.symbol(term)}", key in required)
            for key, term in domain.properties.items()
            if term in finite
        ]
        extras = [f"{self.other_key(key)} {self.symbol(term)}" for key, term in form.extras if term in finite]
        extra = self.writer.either(extras, "extra") if extras else ""
        if form.shuffle and len(listed) + bool(extra) > 1:
            text = self.writer.shuffled(listed, extra, self.comma, form.shuffle)
            return text if required or domain.least else f"({text})?"
        return self.in_order(listed, extra, domain)

    def in_order(self, listed: list[tuple[str, bool]], extra: str, domain: Object) -> str:
        """Works back from the last listed key, for each number of keys that may have come before it."""
        # Past this number, keys need no counting. The first always counts, as it has no comma.
        top = min(len(listed), domain.most if domain.most < UNBOUNDED else max(domain.least, 1))
        rest: dict[int, str] = {}  # What may follow so many keys. A missing number leads nowhere.
        for count in range(top + 1):
            least, most = domain.least - count, domain.most - count
            if extra and most:
                text = f"{self.comma if count else ''} {self.several(extra, least, most)}"
                rest[count] = text if least > 0 else f"({text})?"
            elif least <= 0:
                rest[count] = ""
        required_before = len(domain.required)
        for place, (member, is_required) in reversed([*enumerate(listed)]):
            later, rest = rest, {}
            required_before -= is_required
            for count in range(min(required_before, top), min(place, top) + 1):
                options = [later[count]] if count in later and not is_required else []
                after = later.get(min(count + 1, top))
                if count < domain.most and after is not None:
                    options.append(f"{self.comma if count else ''} {member} {after}")
                if options:
                    rest[count] = options[0] if is_required else self.writer.either(options, "members")
        return rest[0]


def forces_little(plan: Plan) -> bool:
    """Whether the grammar never forces much text in a row. False means only that there is no proof.

    It has no dead ends, so forced text is no longer than the shortest way to the end of the value, or to a
    sure choice. A container that can always take one more member ends in such a choice.
    """
    known: dict[Term, float] = {}

    def of_term(term: Term, depth: int) -> float:
        if term not in known:
            known[term] = math.inf  # A value that holds another like it may have any number to finish.
            if depth < _DEEPEST:
                known[term] = max([of_form(form, depth + 1) for form in plan.forms.get(term, ())], default=0)
        return known[term]

    def of_form(form: Form, depth: int) -> float:
        domain = form.domain
        if isinstance(domain, Constants):
            return min(len(form.text), max(len(str(value)) for value in domain.values.values()) * _ESCAPE)
        if isinstance(domain, Array):
            is_endless = domain.most == UNBOUNDED and all(child in plan.forms for child in form.children)
            children = form.needs if is_endless else form.children
            return (_SCALAR + sum([of_term(child, depth) for child in children])) * max(domain.least, 1)
        if not isinstance(domain, Object):
            return _forced_in(domain) if isinstance(domain, String) else _SCALAR
        length: float = _SCALAR + sum(map(len, domain.properties)) * _ESCAPE
        length += max(map(_forced_in, form.names), default=0)
        length += sum([of_term(child, depth) for child in form.needs])
        others = [child for _, child in form.extras if child in plan.forms]
        if not others or domain.least or domain.most < UNBOUNDED:
            required = set(domain.required)
            others += [child for key, child in domain.properties.items() if key not in required]
            length += max([of_term(child, depth) for child in others], default=0)
        return length * max(domain.least, 1)

    return all(of_term(term, 0) <= _SHORT for term in reversed(plan.forms))


def _forced_in(domain: String) -> float:
    if domain.is_quote:
        return math.inf
    length = _SCALAR + domain.least * _ESCAPE
    if not domain.patterns:
        return length
    (pattern, is_wanted), *others = domain.patterns
    is_simple = is_wanted and not others and not domain.formats and translated(pattern).forces_little
    return min(length + _PATTERN if is_simple else math.inf, domain.most * _ESCAPE)
