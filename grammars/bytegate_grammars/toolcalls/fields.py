"""The grammar of arguments that are written field by field, as in `<parameter=city>Paris</parameter>`."""

from dataclasses import replace

from bytegate_grammars.quoting import literal
from bytegate_grammars.schema.forms import Form, write_constant
from bytegate_grammars.schema.shapes import UNBOUNDED, Constants, Object, String
from bytegate_grammars.schema.terms import Term
from bytegate_grammars.toolcalls.notation import ValueWriter, characters, other_key, words
from bytegate_grammars.toolcalls.parameters import kind_of, kinds_of, parameters_of
from bytegate_grammars.toolcalls.rules import ANY, MOST_ENTRIES, Rules
from bytegate_grammars.toolcalls.syntax import Fields
from bytegate_grammars.toolcalls.tools import Tool


class FieldsGrammar:
    """For one tool. `loose` has the keywords that JSON's grammar enforces and this one cannot.

    They are listed by key, or under None where only the whole call can be checked.
    """

    def __init__(self, tool: Tool, syntax: Fields, rules: Rules) -> None:
        parameters = parameters_of(tool)
        self._plan, self._syntax, self._rules = parameters.plan, syntax, rules
        self.loose: dict[str | None, list[str]] = {None: []}
        self.expression = rules.either([self._object(*each) for each in parameters.objects])
        if len(parameters.objects) > 1:  # Which of them holds may turn on how a bare 7 or null is read.
            self.loose[None] += ["anyOf"]

    def _object(self, form: Form, shape: Object) -> str:
        syntax, rules, whole = self._syntax, self._rules, self.loose[None]
        entries = {
            key: self._field(key, term, self.loose.setdefault(key, []))
            for key, term in shape.properties.items()
            if term in self._plan.forms
        }
        extras = [self._field("", term, whole) for _, term in form.extras if term in self._plan.forms]
        extra = f"{rules.terminal(other_key(shape, whole))} {rules.either(extras)}" if extras else None
        if shape.least or shape.most < UNBOUNDED or len(entries) > MOST_ENTRIES:
            whole.append(
                "minProperties"
                if shape.least
                else "maxProperties"
                if shape.most < UNBOUNDED
                else "properties"
            )
        required = [entry for key, entry in entries.items() if key in shape.required]
        optional = [entry for key, entry in entries.items() if key not in shape.required]
        joints = [rules.text(joint) for joint in (syntax.empty, syntax.first, syntax.next, syntax.last)]
        return rules.any_order(required, optional, extra, joints)

    def _field(self, key: str, term: Term, loose: list[str]) -> str:
        syntax, rules, forms = self._syntax, self._rules, self._plan.forms[term]
        before, after = rules.text(key + syntax.before), rules.text(syntax.after)
        if not syntax.after:
            return f"{before} {self._written(forms, loose)}"
        constants = [
            value
            for form in forms
            if isinstance(form.shape, Constants)
            for value in form.shape.values.values()
        ]
        others = [form for form in forms if "other" in kinds_of(form)]
        texts = [characters(form.shape, loose) for form in forms if isinstance(form.shape, String)]
        if others and set(texts) - {ANY} and syntax.before == syntax.before_text:
            texts = [ANY]  # The lexer would follow a string that begins like a list, and never come back.
            loose.append("type")
        if listed := [literal(value) for value in constants if isinstance(value, str)]:
            texts.append(" | ".join(listed))
        ways = [
            f"{rules.text(key + syntax.before_text)} {rules.through(text, syntax.after)}" for text in texts
        ]
        # A word is one lexeme with its end, or a string that begins alike would win.
        ways += [f"{before} {rules.text(word + syntax.after)}" for word in words(constants, syntax.notation)]
        if others:
            ways.append(f"{before} {self._written([*map(_only_numbers, others)], loose)} {after}")
        return " | ".join(ways) if key else rules.either(ways)

    def _written(self, forms: list[Form], loose: list[str]) -> str:
        return self._rules.inline(
            ValueWriter(self._plan, forms, self._syntax.notation, self._rules, loose).write()
        )


def _only_numbers(form: Form) -> Form:
    if not isinstance(form.shape, Constants):
        return form
    numbers = {mark: value for mark, value in form.shape.values.items() if kind_of(value) == "other"}
    return replace(form, shape=Constants(numbers), text=" | ".join(map(write_constant, numbers.values())))
