"""Writing the engine's Lark, rule by rule."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from bytegate_grammars.constraint import HEADER
from bytegate_grammars.guards import check_deadline

_BITS = 64  # In a rule's parameter.


class LarkWriter:
    """Collects the rules of one grammar. Its methods take and return expressions; equal ones share a rule."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"{HEADER}start: {start}", *self._lines, ""])

    def reserve(self, kind: str) -> str:
        """A name to `define` later, for a rule that may refer to itself."""
        name = self._names[len(self._names)] = f"{kind}_{len(self._names)}"
        return name

    def define(self, name: str, body: str) -> None:
        check_deadline()
        self._lines.append(f"{name}: {body}" if body else f'{name}: ""')

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """A name for `body`. It is a terminal if `kind` is in capitals."""
        key = body, kind.isupper(), options
        if (name := self._names.get(key)) is None:
            name = self._names[key] = f"{kind}_{len(self._names)}"
            self.define(name + options, body)
        return name

    def either(self, options: Iterable[str], kind: str = "rule") -> str:
        return self.rule(" | ".join(option or '""' for option in dict.fromkeys(options)), kind)

    def inline(self, grammar: str) -> str:
        """A whole grammar, whose names and options stay its own."""
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def shuffled(self, members: Sequence[tuple[str, bool]], other: str, comma: str, how: "Shuffle") -> str:
        """One or more of `members`, each given with whether it is required, and any number of `other`.

        The rule's parameter holds the required members so far, a count of the rest, and a bit for each of
        the optional ones. One for which no bit is left may repeat.
        """
        name = self.reserve("members")
        required, count = f"[0:{how.required_bits}]", f"[{how.required_bits}:{how.first_free_bit}]"
        # A condition that always holds is left empty.
        has_all = f"eq({required}, {how.required})" if how.is_queued else f"is_ones({required})"
        done = has_all if how.required else ""
        room = "" if how.most is None else f"lt({count}, {how.most})"
        ways, optional, place, bit = [], [], 0, how.first_free_bit
        for text, is_required in members:
            if is_required and how.is_queued:
                ways.append(_if(f"{text} {name}_rest::incr({required})", f"eq({required}, {place})"))
            elif is_required:
                ways.append(_if(f"{text} {name}_rest::set_bit({place})", f"bit_clear({place})"))
            else:
                is_due = f"ge({required}, {place})" if how.keeps_order and place else ""
                mark, is_new = (f"set_bit({bit})", f"bit_clear({bit})") if bit < _BITS else ("_", "")
                optional.append(_if(f"{text} {name}_rest::{mark}", is_new, is_due))
                bit += 1
            place += is_required
        if other:
            optional.append(_if(f"{other} {name}_rest::_", done if how.others_wait else ""))
        if optional and (how.least or room):
            self.define(f"{name}_counted::_", "\n  | ".join(optional))
            # The engine takes a rule with one way and no condition for an alias, and would lose the count.
            optional = [_if(f"{name}_counted::incr({count})", room or f"ge({count}, 0)")]
        # A comma stands only where something can follow it.
        full = [f"ge({count}, {how.most})"] if room else []
        if not other and bit <= _BITS:
            full.append(f"is_ones([{how.first_free_bit}:{bit}])" if bit > how.first_free_bit else "true")
        is_over = _joined("and", done, _joined("or", *full))
        more = _if(f"{comma} {name}::_", f"not({is_over})" if full else "")
        end = _if('""', done, f"ge({count}, {how.least})" if how.least else "")
        self.define(f"{name}::_", "\n  | ".join(ways + optional))
        self.define(f"{name}_rest::_", f"{more}\n  | {end}")
        return f"{name}::0x0"


class Shuffle(NamedTuple):
    """How the members of an object may be ordered, and where a rule's parameter keeps track of them."""

    required: int  # How many are.
    keeps_order: bool  # Required ones keep their order, and no other comes before one that is listed earlier.
    least: int = 0  # These two count the members that are not required.
    most: int | None = None
    others_wait: bool = True  # For the required ones, which a model could otherwise put off for ever.

    @property
    def _count_bits(self) -> int:
        return max(self.least, self.most or 0, self.most is not None).bit_length()

    @property
    def is_queued(self) -> bool:
        return self.keeps_order or self.required + self._count_bits > _BITS

    @property
    def required_bits(self) -> int:
        return self.required.bit_length() if self.is_queued else self.required

    @property
    def first_free_bit(self) -> int:
        return self.required_bits + self._count_bits

    def may_repeat(self, members: int) -> bool:
        return self.first_free_bit + members - self.required > _BITS


def all_of(terminals: Sequence[str]) -> str:
    """Text that matches each. With `&`, one step of the engine can take time exponential in their number."""
    return f"~({' | '.join(f'~{each}' for each in terminals)})" if terminals[1:] else terminals[0]


def _if(way: str, *conditions: str) -> str:
    return f"{way} %if {condition}" if (condition := _joined("and", *conditions)) else way


def _joined(operator: str, *conditions: str) -> str:
    """The conditions that are not empty, joined by the engine's `and` or `or`."""
    given = [*filter(None, conditions)]
    return reduce(lambda first, second: f"{operator}({first}, {second})", given) if given else ""
