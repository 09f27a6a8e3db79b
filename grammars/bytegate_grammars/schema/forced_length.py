"""Proving that a schema forces little text, so that the engine may look for it, which it cannot stop doing.

JSON's grammar has no dead ends, so forced text is never longer than the shortest way to finish the value.
"""

import math

from bytegate_grammars.schema.domains import ANYTHING, Array, Constants, Object, String, Term
from bytegate_grammars.schema.formats import QUOTED
from bytegate_grammars.schema.grammar_plan import Form, Plan

_SHORT = 200_000  # Bytes. The engine reads them in some tens of milliseconds.
_SCALAR = 100  # About the most that a number or a format can force.
_ESCAPE = 12  # The longest spelling of one character.
_DEEPEST = 40  # Deeper than real schemas go, unless they are recursive.


def forces_little(plan: Plan) -> bool:
    """False means only that there is no proof."""
    known: dict[Term, float] = {ANYTHING: _SCALAR}  # Inside any JSON, each bracket is a choice.

    def of_term(term: Term, depth: int) -> float:
        if term not in known:
            known[term] = math.inf  # A value that holds another like it may have any number to finish.
            if depth < _DEEPEST:
                known[term] = max((of_form(form, depth) for form in plan.forms.get(term, ())), default=0)
        return known[term]

    def of_form(form: Form, depth: int) -> float:
        domain = form.domain
        if isinstance(domain, Constants):
            return min(len(form.text), max(len(str(value)) for value in domain.values.values()) * _ESCAPE)
        if isinstance(domain, String):
            if domain.patterns or any(each.terminal == QUOTED for each in domain.formats):
                return math.inf
            return _SCALAR + domain.least * _ESCAPE
        if not isinstance(domain, Array | Object):
            return _SCALAR
        length = _SCALAR + sum([of_term(child, depth + 1) for child in form.children])
        if isinstance(domain, Object):
            if form.extras and (domain.names or domain.patterns):
                return math.inf
            length += sum(map(len, domain.properties)) * _ESCAPE
        return length * max(domain.least, 1)

    return of_term(plan.root, 0) <= _SHORT
