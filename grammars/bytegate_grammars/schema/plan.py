"""The plan: for every place where a value can stand, the forms that it may take there."""

from bytegate_grammars.constraint import Deferred
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.json_text import Path, pointer_to
from bytegate_grammars.schema.closing import solve_closed
from bytegate_grammars.schema.document import Schema
from bytegate_grammars.schema.forms import Form, form_of
from bytegate_grammars.schema.intake import printable, refuse
from bytegate_grammars.schema.shapes import Array, Object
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
            self.forms = _finite(found)
            if self.root not in self.forms and not extra_keys:
                # Closing sees a few levels down, and can miss that a key it counts on is endless.
                self.forms = _finite(found := self._explore(extra_keys=True))
        except RecursionError:
            refuse(schema.pointer, "$ref", "allOf, anyOf and $ref nest too deeply", "flatten the schema")
        if self.root not in self.forms:
            raise ConstraintError(
                "No value satisfies the schema.", _contradictions(schema, found, self.forms)
            )
        self.deferred: tuple[Deferred, ...] = ()
        self.checked: set[Term] = set()  # The terms with a deferred check in them, at any depth.
        self.has_free_keys = False
        self._survey()
        self._bounded: dict[Path, bool] = {}

    def is_bounded(self, path: Path) -> bool:
        if (known := self._bounded.get(path)) is None:
            forms, outer = self.forms[self.root], []
            for place in path:
                outer = [f for f in forms if isinstance(f.shape, Array if type(place) is int else Object)]
                terms = dict.fromkeys(form.shape.child(place) for form in outer)  # type: ignore[union-attr, arg-type]
                forms = [form for term in terms for form in self.forms.get(term, ())]
            # What is left of a set's options dictates its next item.
            known = any(form.is_bounded for form in forms) or any(
                isinstance(form.shape, Array) and form.shape.unique and form.is_bounded for form in outer
            )
            if len(self._bounded) < _MOST_PARTS:
                self._bounded[path] = known
        return known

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
    if term_of(root) is NOTHING:
        return [Problem(root.pointer, "false", "it allows no value", "allow one")]
    problems = set()
    terms, pointers = [term_of(root)], {term_of(root): root.pointer}
    for term in terms:
        # A schema that says only a type is shared, and does not know its place.
        own = (part.origin.pointer if isinstance(part, Test) else part.pointer for part in term)
        pointer = pointers[term] = next(filter(None, own), pointers[term])
        needs = [
            need for form in found[term] for need in form.needs if need not in finite and need is not NOTHING
        ]
        if not needs:
            names = ([part.origin.keyword] if isinstance(part, Test) else part.keywords for part in term)
            keywords = ", ".join(dict.fromkeys(name for group in names for name in group))
            message = "no value satisfies all of this"
            problems.add(Problem(printable(pointer), keywords, message, "loosen or remove a keyword"))
        for form in found[term]:
            for i, need in enumerate(form.needs):
                if need in needs and need not in pointers:
                    shape = form.shape
                    inner = (
                        f"/properties{pointer_to(shape.required[i])}"
                        if isinstance(shape, Object)
                        else "/items"
                    )
                    pointers[need] = pointer + inner
                    terms.append(need)
    endless = (
        "each value must hold another like it, without end",
        "make the recursive part optional or nullable",
    )
    return sorted(problems) or [Problem(printable(pointers[terms[-1]]), "$ref", *endless)]
