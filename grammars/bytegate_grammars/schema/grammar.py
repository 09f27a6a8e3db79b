"""Writing a plan as Lark.

The engine's lexer is greedy and never backs up, so every rule cuts text at the same places: a bracket, a
comma, a key with its colon, a scalar.
"""

from itertools import combinations
from typing import NamedTuple

from bytegate_grammars.constraint import HEADER
from bytegate_grammars.schema.forms import Form, write_constant
from bytegate_grammars.schema.plan import Plan
from bytegate_grammars.schema.shapes import UNBOUNDED, Array, Object
from bytegate_grammars.schema.terms import Term

_BLANKS = r"[ \t\r\n]{0,40}"
_MOST_IN_ANY_ORDER = 64  # The engine gives a rule this many bits.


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


def write_grammar(plan: Plan, whitespace: str, any_order: bool) -> str:
    return Writer(plan, WHITESPACE[whitespace], any_order).write()


class Writer:
    def __init__(self, plan: Plan, punctuation: Punctuation, any_order: bool) -> None:
        self.plan = plan
        self.any_order = any_order
        self.lines: list[str] = []
        self.named: dict[str, str] = {}
        self.symbols: dict[Term, str] = {}
        self.unwritten: list[Term] = []
        self.colon = punctuation.colon
        self.comma, *marks = (
            self.define("MARK", mark) if mark[0] == "/" else mark
            for mark in (punctuation.comma, *punctuation.braces, *punctuation.brackets)
        )
        self.braces, self.brackets = marks[:2], marks[2:]

    def write(self) -> str:
        start = self.symbol(self.plan.root)
        for term in self.unwritten:
            options = dict.fromkeys(map(self.form, self.plan.forms[term]))
            self.lines.append(f"{self.symbols[term]}: {' | '.join(options)}")
        return f"{HEADER}start: {start}\n" + "\n".join(self.lines) + "\n"

    def define(self, kind: str, body: str) -> str:
        """A name for `body`: a terminal if `kind` is in capitals, else a rule."""
        if (name := self.named.get(body)) is None:
            name = self.named[body] = f"{kind}{len(self.named)}"
            self.lines.append(f"{name}: {body}")
        return name

    def symbol(self, term: Term) -> str:
        if (name := self.symbols.get(term)) is None:
            forms = self.plan.forms[term]
            if all(form.text for form in forms):
                options = dict.fromkeys(map(self.form, forms))
                name = self.define("scalar", " | ".join(options)) if len(options) > 1 else next(iter(options))
            else:
                name = f"value{len(self.unwritten)}"
                self.unwritten.append(term)
            self.symbols[term] = name
        return name

    def form(self, form: Form) -> str:
        if isinstance(form.shape, Object):
            return f"{self.braces[0]} {self.members(form, form.shape)} {self.braces[1]}"
        if isinstance(form.shape, Array):
            return f"{self.brackets[0]} {self.items(form, form.shape)} {self.brackets[1]}"
        return self.define(
            "multiple" if form.text[0] == "%" else type(form.shape).__name__.upper(), form.text
        )

    def several(self, item: str, least: int, most: int) -> str:
        """From `least`, but at least one, to `most` items."""
        return item + _repeated(f" ({self.comma} {item})", max(least - 1, 0), most - (most < UNBOUNDED))

    def items(self, form: Form, shape: Array) -> str:
        if form.hit is not None:
            rest = self.symbol(shape.rest)
            return f"({rest} {self.comma})* {self.symbol(form.hit)} ({self.comma} {rest})*"
        terms = (*shape.prefix, shape.rest)[: shape.most]
        count = next((i for i, term in enumerate(terms) if term not in self.plan.forms), len(terms))
        if not count:
            return ""
        if form.members:
            text = self.distinct(form, shape)
        else:
            fixed = len(shape.prefix)
            text = self.symbol(terms[count - 1])
            if count > fixed:
                text = self.several(text, shape.least - fixed, shape.most - fixed * (shape.most < UNBOUNDED))
            for i in reversed(range(count - 1)):
                more = f"{self.comma} {text}" if i + 1 < shape.least else f"({self.comma} {text})?"
                text = self.define("items", f"{self.symbol(terms[i])} {more}")
        return text if shape.least else f"({text})?"

    def distinct(self, form: Form, shape: Array) -> str:
        """A rule for each subset of the members that has been written."""
        members = [self.define("MEMBER", write_constant(value)) for value in form.members]
        after: dict[frozenset[str], str] = {}
        for count in reversed(range(shape.most)):
            for used in map(frozenset, combinations(members, count)):
                options = [
                    member + after.get(used | {member}, "") for member in members if member not in used
                ]
                rule = self.define("set", " | ".join(options))
                after[used] = f" ({self.comma} {rule})" + "?" * (count >= shape.least)
        return rule

    def key(self, key: str) -> str:
        if self.colon[0] == "/":
            return self.define("KEY", f"{write_constant(key)} {self.colon}")
        return write_constant(key)[:-1] + self.colon[1:]

    def members(self, form: Form, shape: Object) -> str:
        finite, required = self.plan.forms, set(shape.required)
        listed = [
            (f"{self.key(key)} {self.symbol(term)}", key in required)
            for key, term in shape.properties.items()
            if term in finite
        ]
        extras = [
            f"{self.define('KEY', f'{key} {self.colon}')} {self.symbol(term)}"
            for key, term in form.extras
            if term in finite
        ]
        extra = self.define("extra", " | ".join(extras)) if extras else ""
        if shape.least > 1 or shape.most < UNBOUNDED:
            return self.counted(listed, extra, shape)
        if self.any_order and len(listed) + bool(extra) > 1 and len(listed) <= _MOST_IN_ANY_ORDER:
            text = self.shuffled(listed, extra)
        elif required:
            first = next(i for i, (_, is_required) in enumerate(listed) if is_required)
            parts = [f"({member} {self.comma})?" for member, _ in listed[:first]] + [listed[first][0]]
            parts += [
                f"{self.comma} {m}" if must else f"({self.comma} {m})?" for m, must in listed[first + 1 :]
            ]
            text = " ".join(parts) + f" ({self.comma} {extra})*" * bool(extra)
        else:
            text = extra and self.define("members", self.several(extra, 1, UNBOUNDED))
            for member, _ in reversed(listed):
                text = self.define("members", f"{member} ({self.comma} {text})? | {text}" if text else member)
        return text if required or shape.least or not text else f"({text})?"

    def counted(self, listed: list[tuple[str, bool]], extra: str, shape: Object) -> str:
        """A rule for each listed key and each number of keys that came before it."""
        top = min(len(listed), shape.most if shape.most < UNBOUNDED else shape.least)
        rest: dict[int, str] = {}  # What may follow so many keys. A missing count leads nowhere.
        for count in range(top + 1):
            least, most = shape.least - count, shape.most - count * (shape.most < UNBOUNDED)
            if extra and most:
                text = f"{self.comma if count else ''} {self.several(extra, least, most)}"
                rest[count] = self.define("members", text if least > 0 else f"({text})?")
            elif least <= 0:
                rest[count] = '""'
        for member, is_required in reversed(listed):
            later, rest = rest, {}
            for count in range(top + 1):
                options = [later[count]] if count in later and not is_required else []
                if count < shape.most and (after := later.get(min(count + 1, top))):
                    options.append(f"{self.comma if count else ''} {member} {after}")
                if options:
                    rest[count] = self.define("members", " | ".join(options))
        return rest[0]

    def shuffled(self, listed: list[tuple[str, bool]], extra: str) -> str:
        """A parametric rule, with a bit for each key that has been written."""
        listed = sorted(listed, key=lambda member: not member[1])
        name = f"shuffled{len(self.lines)}"
        options = [f"{m} {name}_rest::set_bit({i}) %if bit_clear({i})" for i, (m, _) in enumerate(listed)]
        count = sum(is_required for _, is_required in listed)
        done = f" %if is_ones([0:{count}])" if count else ""
        # Unlisted keys wait for the required ones, or a model could put those off for ever.
        options += [f"{extra} {name}_rest::_{done}"] * bool(extra)
        more = "" if extra else f" %if not(is_ones([0:{len(listed)}]))"
        self.lines.append(f"{name}::_: " + "\n  | ".join(options))
        self.lines.append(f'{name}_rest::_: {self.comma} {name}::_{more}\n  | ""{done}')
        return f"{name}::0x0"


def _repeated(group: str, least: int, most: int) -> str:
    if most >= 2**31 - 1:  # No output is this long.
        return group + (f"{{{least},}}" if least else "*")
    return f"{group}{{{least},{most}}}" if most else ""
