"""Hypothesis strategies for JSON Schemas and JSON values, over a small world in which they often meet."""

from hypothesis import strategies as st

import bytegate

KEYS = st.sampled_from(["a", "b", "ab", 'q"\\', "é"])
NUMBERS = st.sampled_from([-7, -1, 0, 1, 2, 3, 6, 10, -2.5, 0.25, 0.5, 1.5])
STRINGS = st.sampled_from(["", "a", "b", "aa", "ab", "abc", "ba", "7", 'q"\\', "é", "\n", "2024-02-29"])
SCALARS = st.none() | st.booleans() | NUMBERS | STRINGS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
PATTERNS = st.sampled_from(["^a", "b", "^[a-c]{1,3}$", "^[0-9]{1,4}$", '^["\\\\q]{2,3}$', "^(?!ab)[ab]{2}$"])
COUNTS = st.integers(0, 3)


def _having(always, /, **optional):
    return st.fixed_dictionaries(always, optional=optional)


def _type(name):
    return {"type": st.just(name)}


def _leaves():
    return st.one_of(
        _having({"type": st.sampled_from(["boolean", "null", ["integer", "null"]])}),
        _having(_type("string") | {"maxLength": st.integers(0, 6)}, minLength=COUNTS, pattern=PATTERNS),
        _having(_type("string") | {"format": st.sampled_from(["date", "ipv4"])}),
        _having(
            _type("integer"), minimum=NUMBERS, exclusiveMaximum=NUMBERS, multipleOf=st.sampled_from([2, 3])
        ),
        _having(
            _type("number"), exclusiveMinimum=NUMBERS, maximum=NUMBERS, multipleOf=st.sampled_from([0.5, 1.5])
        ),
        _having({"enum": st.lists(VALUES, min_size=1, max_size=4)}),
        _having({"const": SCALARS}),
    )


def _simple(inner):
    properties = st.dictionaries(KEYS, inner, min_size=1, max_size=3)
    return st.one_of(
        _having(_type("array") | {"items": inner, "maxItems": COUNTS}, minItems=COUNTS),
        _having(
            _type("array") | {"prefixItems": st.lists(inner, min_size=1, max_size=2), "items": st.just(False)}
        ),
        properties.flatmap(
            lambda listed: _having(
                _type("object") | {"properties": st.just(listed)},
                required=st.lists(st.sampled_from(list(listed)), unique=True),
            )
        ),
        _having({"anyOf": st.lists(inner, min_size=1, max_size=3)}),
    )


def _rich(inner):
    """Keywords that need rewriting or deferring, with no care for whether they fit together."""
    keys, several = st.lists(KEYS, unique=True, max_size=2), st.lists(inner, min_size=2, max_size=3)
    objects = _having(
        _type("object"),
        properties=st.dictionaries(KEYS, inner, max_size=3),
        required=keys,
        additionalProperties=inner | st.just(False),
        patternProperties=st.dictionaries(PATTERNS, inner, max_size=2),
        propertyNames=_having({}, pattern=PATTERNS, maxLength=COUNTS),
        minProperties=COUNTS,
        maxProperties=COUNTS,
        dependentRequired=st.dictionaries(KEYS, keys, max_size=2),
    )
    arrays = _having(
        _type("array"),
        items=inner,
        prefixItems=several,
        uniqueItems=st.just(True),
        contains=inner,
        maxContains=COUNTS,
        minItems=COUNTS,
        maxItems=COUNTS,
    )
    logic = st.one_of(
        _having({"oneOf": several}),
        _having({"allOf": several}, unevaluatedProperties=st.just(False), unevaluatedItems=st.just(False)),
        _having({"not": inner}),
        _having({"if": inner}, then=inner, **{"else": inner}),
        _having({"pattern": st.just(r"^([ab])\1$")}),
    )
    return st.one_of(_simple(inner), objects, arrays, logic, st.builds(dict.__or__, inner, logic))


def any_schemas():
    """Schemas of every kind, some of which nothing satisfies."""
    return st.recursive(_leaves() | st.just({}), _rich, max_leaves=6)


def schemas(deferred=False):
    """Schemas that bytegate accepts. Unless `deferred`, they need no watcher and their values are short."""

    def is_wanted(schema):
        try:
            return bytegate.json_schema(schema).watcher() is None or deferred
        except bytegate.ConstraintError:
            return False

    return (any_schemas() if deferred else st.recursive(_leaves(), _simple, max_leaves=6)).filter(is_wanted)
