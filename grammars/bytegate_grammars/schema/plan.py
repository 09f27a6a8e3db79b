"""The plan: for every place where a value can stand, the forms that it may take there."""

from bytegate_grammars.constraint import Deferred
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.schema.closing import solve_closed
from bytegate_grammars.schema.document import Schema
from bytegate_grammars.schema.forms import Form, form_of
from bytegate_grammars.schema.intake import printable, refuse
from bytegate_grammars.schema.shapes import Object
from bytegate_grammars.schema.solver import Solver
from bytegate_grammars.schema.terms import NOTHING, Term, Test, is_plain, locate, term_of
from bytegate_grammars.schema.validator import Validator

_MOST_PARTS = 100_000
_PLAIN_SCALARS: dict[Term, list[Form]] = {}  # A bare "type": "string" and the like, shared by all plans.


class Plan:
    """Holds only forms that some finite value has. Raises `ConstraintError` if the root has none."""

    def __init__(self, schema: Schema, extra_keys: bool) -> None:
        self.root = term_of(schema)
        self.validator = Validator()
        try:
            found = self._explore(extra_keys)
        except RecursionError:
            refuse(schema.pointer, "$ref", "allOf, anyOf and $ref nest too deeply", "flatten the schema")
        self.forms = _finite(found)
        if self.root not in self.forms:
            raise ConstraintError(
                "No value satisfies the schema.", _contradictions(schema, found, self.forms)
            )
        self.deferred: tuple[Deferred, ...] = ()
        self.checked: set[Term] = set()  # The terms with a deferred check in them, at any depth.
        self.has_free_keys = False
        self._survey()

    def _explore(self, extra_keys: bool) -> dict[Term, list[Form]]:
        solver = Solver()
        found: dict[Term, list[Form]] = {}
        size = 0
        terms = [self.root]
        for term in terms:
            if term in found:
                continue
            if (forms := _PLAIN_SCALARS.get(term)) is None:
                cases = solver.solve(term) if extra_keys else solve_closed(solver, term)
                forms = [form for case in cases if (form := form_of(case, term, solver, self.validator))]
                for form in forms:
                    terms += form.children
                    size += 1 + len(form.children)
                if size > _MOST_PARTS:
                    message = f"with its unions written out, it has over {_MOST_PARTS:,} parts"
                    refuse("", "schema", message, "share repeated parts through $defs, or use fewer unions")
                if is_plain(term) and all(form.text for form in forms):
                    _PLAIN_SCALARS[term] = forms
            found[term] = forms
        return found

    def _survey(self) -> None:
        parents: dict[Term, list[Term]] = {self.root: []}
        terms, checked = [self.root], []
        for term in terms:
            for form in self.forms[term]:
                if form.deferred:
                    checked.append(term)
                if form.extras and any(child in self.forms for _, child in form.extras):
                    self.has_free_keys = True
                for child in form.children:
                    if child in parents:
                        parents[child].append(term)
                    elif child in self.forms:
                        parents[child] = [term]
                        terms.append(child)
        if not checked:
            return
        for term in checked:
            if term not in self.checked:
                self.checked.add(term)
                checked += parents[term]
        for term in self.checked:
            for form in self.forms[term]:
                if form.hit is not None and not self.checked.isdisjoint(form.children):
                    form.deferred += (*locate(term, "contains"),)  # The watcher cannot tell which item hits.
        checks = {check for term in self.checked for form in self.forms[term] for check in form.deferred}
        self.deferred = tuple(sorted(checks))


def _finite(found: dict[Term, list[Form]]) -> dict[Term, list[Form]]:
    """Drops the forms that need a value which nothing satisfies, or need themselves."""
    finite: set[Term] = set()

    def is_finite(form: Form) -> bool:
        if not finite.issuperset(form.needs):
            return False
        shape = form.shape
        if isinstance(shape, Object) and shape.least and not any(child in finite for _, child in form.extras):
            return shape.least <= sum(child in finite for child in shape.properties.values())
        return True

    unknown = list(reversed(found))  # Children mostly come first, so few rounds are needed.
    while unknown:
        before = len(finite)
        for term in unknown:
            if any(map(is_finite, found[term])):
                finite.add(term)
        if len(finite) == before:
            break
        unknown = [term for term in unknown if term not in finite]
    return {
        term: forms if len(forms) == 1 else [*filter(is_finite, forms)]
        for term, forms in found.items()
        if term in finite
    }


def _contradictions(
    root: Schema, found: dict[Term, list[Form]], finite: dict[Term, list[Form]]
) -> list[Problem]:
    """Follows what is required down to where it cannot be had."""
    problems = set()
    terms = [term_of(root)]
    for term in terms:
        needs = [
            need for form in found[term] for need in form.needs if need not in finite and need is not NOTHING
        ]
        parts = [root if term is NOTHING else part for part in term]
        pointer = printable(parts[0].origin.pointer if isinstance(parts[0], Test) else parts[0].pointer)
        if not needs:
            names = [[part.origin.keyword] if isinstance(part, Test) else part.keywords for part in parts]
            keywords = ", ".join(dict.fromkeys(name for group in names for name in group))
            keywords = "false" if term is NOTHING else keywords
            problems.add(
                Problem(pointer, keywords, "no value satisfies all of this", "loosen or remove a keyword")
            )
        elif all(need in terms[: terms.index(term) + 1] for need in needs) and not problems:
            message = "each value must hold another like it, without end"
            problems.add(Problem(pointer, "$ref", message, "make the recursive part optional or nullable"))
        terms += [need for need in dict.fromkeys(needs) if need not in terms]
    return sorted(problems)
