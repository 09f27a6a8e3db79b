"""Closing objects: a model is not to invent keys where a schema lists its own and says nothing of others."""

from bytegate_grammars.schema.expansion import MOST_CASES, Case
from bytegate_grammars.schema.shapes import CLOSED, Object
from bytegate_grammars.schema.solver import Solver
from bytegate_grammars.schema.terms import NOTHING, Term


def solve_closed(solver: Solver, term: Term) -> list[Case]:
    """The cases of `term`, closed unless that would leave no object."""
    cases = solver.expand(term)
    objects = [case.shape for case in cases if isinstance(case.shape, Object)]
    if not objects:
        return solver.solve(term)
    branches = objects if len(objects) <= MOST_CASES else []
    closed = solver.settle([_closed(solver, case, branches) for case in cases])
    if any(isinstance(case.shape, Object) for case in closed):
        return closed
    return [_closed(solver, case, []) for case in solver.solve(term)]


def _closed(solver: Solver, case: Case, branches: list[Object]) -> Case:
    shape = case.shape
    if not isinstance(shape, Object) or not shape.lists_keys or shape.is_map:
        return case
    if any(check.keyword in ("not", "if") for check in case.deferred):
        return case  # The check may need a key that nothing lists.
    properties = {key: shape.child(key) for key in shape.keys}
    for branch in branches:
        # One value may satisfy several branches of a union, and then has the keys of each.
        if branch is not shape and not solver.are_apart(shape, branch):
            properties |= {key: branch.child(key) for key in branch.keys if key not in properties}
    if shape.least and shape.least > sum(not solver.is_empty(term) for term in properties.values()):
        return case
    if NOTHING in properties.values():
        properties = {key: term for key, term in properties.items() if term is not NOTHING}
    return Case(
        Object(properties, shape.required, (CLOSED,), shape.names, shape.least, shape.most), *case[1:]
    )
