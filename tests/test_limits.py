"""The limits of docs/limits.md, each at its value and just past it.

Those of a request are in generation/test_options.py, and the server's in openai_api/test_limits.py.
"""

import itertools
import threading

import pytest

import bytegate
from bytegate import BytegateError, ConstraintError, GenerationError, choice, gbnf, json_schema, lark, regex
from bytegate.chat.sandbox import compile_template
from bytegate.decoding.policies.backtracking import Backtracking
from bytegate_grammars import limits
from bytegate_grammars.regexes import from_python
from scripted import preferring, random_model
from support import accepts, byte_vocab


def words(count):
    return [f"w{number}" for number in range(count)]


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def described(size, letter):
    """A schema of exactly `size` bytes."""
    count, rest = divmod(size - len('{"description":""}'), len(letter.encode()))
    return {"description": letter * count + "a" * rest}


def chain_of_references(length):
    parts = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(1, length)}
    return {"$ref": "#/$defs/1", "$defs": parts | {str(length): {"type": "null"}}}


def using_definitions(count):
    references = [{"$ref": f"#/$defs/{word}"} for word in words(count)]
    groups = [{"anyOf": references[start : start + 1_000]} for start in range(0, count, 1_000)]
    return {"anyOf": groups, "$defs": {word: {"type": "null"} for word in words(count)}}


def lines(line, count):
    return "".join(line.format(word) + "\n" for word in words(count))


def vocabulary(*pieces, **options):
    return bytegate.Vocabulary.from_tokens([b"<stop>", *pieces], eos=0, **options)


# Each makes an input of the size that it is given, and uses it.
REFUSED = [
    ("SCHEMA_BYTES", lambda size: json_schema(described(size, "a"))),
    ("SCHEMA_BYTES", lambda size: json_schema(described(size, "語"))),
    ("SCHEMA_VALUES", lambda count: json_schema({"examples": [0] * (count - 1)})),
    ("SCHEMA_NESTING", lambda depth: json_schema(nested(depth - 1, lambda inner: {"items": inner}, {}))),
    (
        "SCHEMA_NESTING",
        lambda depth: json_schema('{"const": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"),
    ),
    ("REF_DEPTH", lambda depth: json_schema(chain_of_references(depth))),
    ("DEFINITIONS", lambda count: json_schema(using_definitions(count))),
    ("OPTIONS", lambda count: json_schema({"enum": words(count)})),
    ("OPTIONS", lambda count: choice(words(count))),
    ("OPTIONS", lambda count: lark("start: " + " | ".join(['"a"'] * count))),
    ("BRANCHES", lambda count: json_schema({"enum": [[number] for number in range(count)]})),
    ("BRANCHES", lambda count: json_schema({"anyOf": [{"const": word} for word in words(count)]})),
    ("BRANCHES", lambda count: json_schema({"oneOf": [{"const": word} for word in words(count)]})),
    ("BRANCHES", lambda count: json_schema({"allOf": [{"type": "null"}] * count})),
    ("PROPERTIES", lambda count: json_schema({"properties": dict.fromkeys(words(count), True)})),
    ("LENGTH", lambda count: byte_vocab().matcher({"type": "array", "minItems": count})),
    ("LENGTH", lambda count: byte_vocab().matcher({"type": "string", "minLength": count})),
    ("LENGTH", lambda count: regex(f"a{{0,{count}}}")),
    ("VALUE_NESTING", lambda depth: json_schema({}).parse("[" * depth + "]" * depth)),
    ("VALUE_NESTING", lambda depth: json_schema({}).parse('{"a": ' * depth + "1" + "}" * depth)),
    ("VALUE_NESTING", lambda depth: json_schema({}).parse('{"a": ' * (depth - 1) + "{" + "}" * depth)),
    ("PATTERN_LENGTH", lambda length: regex("a" * length)),
    ("PATTERN_REPEATS", lambda count: regex(f"a{{{count}}}")),
    ("PATTERN_REPEATS", lambda count: gbnf(f'root ::= "a"{{{count}}}')),
    ("PATTERN_NESTING", lambda depth: regex("(" * depth + "a" + ")" * depth)),
    ("GRAMMAR_BYTES", lambda length: lark('start: "a" //'.ljust(length))),
    ("GRAMMAR_BYTES", lambda length: gbnf('root ::= "a" #'.ljust(length))),
    ("GRAMMAR_BYTES", lambda length: choice(["a" * length])),
    ("LARK_RULES", lambda count: lark('start: "a"\n' + lines('{}: "a"', count - 1))),
    ("LARK_NESTING", lambda depth: lark("start: " + "(" * depth + '"a"' + ")" * depth)),
    ("GBNF_RULES", lambda count: gbnf('root ::= "a"\n' + lines('{} ::= "a"', count - 1))),
    ("VOCABULARY_SIZE", lambda size: vocabulary(b"a", size=size)),
    ("TOKEN_BYTES", lambda length: vocabulary(b"a" * length).to_llguidance()),
]


@pytest.mark.parametrize(("name", "use"), REFUSED, ids=[name for name, _ in REFUSED])
def test_input_at_a_limit_is_taken_and_past_it_is_refused(name, use):
    limit = getattr(limits, name)
    use(limit)
    with pytest.raises(BytegateError, match=f"{limit:,}"):
        use(limit + 1)


def test_nested_minimum_counts_multiply():
    regex(f"(a{{100}}){{{limits.PATTERN_REPEATS // 100}}}")
    with pytest.raises(ConstraintError, match="minimum counts"):
        regex(f"(a{{100}}){{{limits.PATTERN_REPEATS // 100 + 1}}}")


@pytest.mark.parametrize("most", [limits.LENGTH - 1, limits.LENGTH, limits.LENGTH + 1, 10**30])
def test_a_maximum_that_no_output_reaches_is_taken(most):
    schema = {"items": {"maxProperties": most, "maxLength": most}, "maxItems": most}
    assert accepts(schema, text := '["a", {"b": 1}]') and json_schema(schema).parse(text)


def test_masks_stop_at_the_nesting_that_parse_takes():
    depth = limits.VALUE_NESTING
    assert accepts({}, "[" * depth + "1" + "]" * depth)
    assert not accepts({}, "[" * (depth + 1) + "]" * (depth + 1))


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("bound", [limits.EXACT_INTEGER - 1, limits.EXACT_INTEGER + 2])
def test_a_bound_is_exact_on_both_sides_of_what_a_double_holds(kind, bound):
    schema = {"type": kind, "maximum": bound}
    assert accepts(schema, str(bound)) and not accepts(schema, str(bound + 1))


@pytest.mark.parametrize("step", [limits.MULTIPLE_OF, limits.MULTIPLE_OF + 1])
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_large_step_is_deferred(kind, step):
    constraint = json_schema({"type": kind, "multipleOf": step})
    assert bool(constraint.deferred) == (step > limits.MULTIPLE_OF)
    assert accepts(constraint, str(3 * step)) and not accepts(constraint, str(3 * step + 1))


@pytest.mark.parametrize(("kind", "start"), [(int, ""), (float, ""), (float, "0.")])
def test_digits_are_limited(kind, start):
    digits = start + "7" * limits.NUMBER_DIGITS
    assert accepts(kind, digits) and not accepts(kind, digits + "7")


def test_a_shape_is_whole_until_it_outgrows_its_room():
    first = "a" * (limits.SKETCH_CHARACTERS - len("one of: , b"))
    assert choice([first, "b"]).shape == f"one of: {first}, b"
    assert len(choice([first, "bb"]).shape or "") <= limits.SKETCH_CHARACTERS


@pytest.mark.parametrize(("make", "form"), [(regex, "{}"), (lark, 'start: "{}"'), (gbnf, 'root ::= "{}"')])
def test_a_pattern_or_grammar_is_its_own_shape_while_it_is_short(make, form):
    letters = "a" * (limits.SHOWN_CHARACTERS - len(form.format("")))
    assert make(form.format(letters)).shape.endswith(form.format(letters))
    assert make(form.format(letters + "a")).shape is None


def test_forced_text_comes_whole_until_it_fills_a_stretch():
    def forced(length):
        return len(byte_vocab().matcher(lark(f'start: A "."?\nA: /a{{{length}}}/ & /a+/')).forced())

    assert forced(limits.FORCED_BYTES - 1) == limits.FORCED_BYTES - 1
    assert limits.FORCED_BYTES // 2 < forced(limits.FORCED_BYTES + 1) <= limits.FORCED_BYTES


@pytest.mark.parametrize(
    ("count", "is_kept"), [(limits.CACHED_GRAMMARS, True), (limits.CACHED_GRAMMARS + 1, False)]
)
def test_the_grammar_used_longest_ago_is_dropped(count, is_kept):
    vocab = vocabulary(*(bytes([byte]) for byte in range(256)))
    first, *_ = [vocab.matcher({"const": number}).grammar for number in range(count)]
    assert (vocab.matcher({"const": 0}).grammar is first) == is_kept


def test_the_largest_context_gets_as_far_as_the_file(tmp_path):
    (path := tmp_path / "broken.gguf").write_bytes(b"GGUF")
    for n_ctx, complaint in (limits.CONTEXT, "broken.gguf"), (limits.CONTEXT + 1, f"{limits.CONTEXT:,}"):
        with pytest.raises(BytegateError, match=complaint):
            bytegate.load(path, n_ctx=n_ctx)


def test_a_value_is_begun_again_only_so_often(monkeypatch):
    outcomes, go_back = [], Backtracking.on_dead_end
    monkeypatch.setattr(
        Backtracking, "on_dead_end", lambda *args: outcomes.append(go_back(*args)) or outcomes[-1]
    )
    with pytest.raises(GenerationError, match="does not match"):
        random_model(0)([1], regex(r"([a-z])(?!\1)\1"))
    assert outcomes == [True] * limits.RETRIES + [False]


def rendered(source, **variables):
    return compile_template(source)(variables)


def test_a_template_may_multiply_only_so_far():
    source = "{{ ('a' * count) | length }}"
    assert rendered(source, count=limits.TEMPLATE_REPEATS) == str(limits.TEMPLATE_REPEATS)
    with pytest.raises(BytegateError, match="too large"):
        rendered(source, count=limits.TEMPLATE_REPEATS + 1)


@pytest.mark.parametrize(("parts", "rounds"), [(16, 1), (100, 100)], ids=["one value", "all"])
def test_a_template_may_build_only_so_much(parts, rounds):
    source = "{% for _ in range(rounds) %}{% set copy = text[:] %}{% endfor %}Done"
    size = limits.TEMPLATE_BYTES // parts
    assert rendered(source, rounds=rounds, text="a" * (size - 1_000)) == "Done"
    with pytest.raises(BytegateError, match="too large"):
        rendered(source, rounds=rounds, text="a" * (size + 1))


def stepping_clock(seconds):
    """A clock that is `seconds` later from its second reading on."""
    readings = itertools.chain([0.0], itertools.repeat(seconds))
    return lambda: next(readings)


def mask_inside_text(attempt):
    matcher = byte_vocab().matcher(regex("[a-z]+"))
    matcher.advance(ord("a"))
    matcher.forced()
    return matcher.mask


def closing(attempt):
    return lambda: preferring("a")([1], regex("a*(b|cd)"), max_tokens=5, on_limit="close", allow_repeats=True)


# With the clock that each reads, and what gives the work to time.
TIMED = [
    ("COMPILE_SECONDS", "bytegate_grammars.guards.thread_time", lambda n: lambda: regex(f"timed {n}")),
    ("COMPILE_SECONDS", "bytegate_grammars.guards.thread_time", lambda n: lambda: lark(f'start: "t{n}"')),
    ("COMPILE_SECONDS", "bytegate_grammars.guards.thread_time", lambda n: lambda: gbnf(f'root ::= "t{n}"')),
    (
        "COMPILE_SECONDS",
        "bytegate_grammars.guards.thread_time",
        lambda n: lambda: json_schema({"const": n}),
    ),
    ("STEP_SECONDS", "bytegate.matching.cursor.thread_time", mask_inside_text),
    ("ENDING_SECONDS", "bytegate.decoding.ending_search.thread_time", closing),
    ("TEMPLATE_SECONDS", "bytegate.chat.sandbox.monotonic", lambda _: lambda: rendered("{{ a }}", a=1)),
]


@pytest.mark.parametrize(("name", "clock", "prepare"), TIMED, ids=[name for name, *_ in TIMED])
def test_work_is_stopped_once_its_time_is_up(name, clock, prepare, monkeypatch):
    def run_for(seconds):
        work = prepare(seconds)
        with monkeypatch.context() as patch:
            patch.setattr(clock, stepping_clock(seconds))
            work()

    run_for(getattr(limits, name) - 0.01)
    with pytest.raises(BytegateError, match=r"\d s\b|found no valid output"):
        run_for(getattr(limits, name) + 0.01)


def test_a_match_is_stopped_once_its_time_is_up(monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.1)
    pattern = from_python(r"(a|aa)+\1")
    assert not pattern.matches("a" * 10 + "!")
    with pytest.raises(GenerationError, match=r"over 0\.1 s"):
        pattern.matches("a" * 80 + "!")


def test_the_engine_is_stopped_once_its_memory_is_used_up(monkeypatch):
    def compile_in(size, word):
        monkeypatch.setattr(limits, "COMPILE_BYTES", size)
        return byte_vocab().matcher(choice([word * 300_000]))

    assert compile_in(400_000_000, "ab").allows(ord("a"))
    with pytest.raises(ConstraintError, match="40,000,000 bytes of memory"):
        compile_in(40_000_000, "cd")


def test_the_stack_for_a_large_grammar_is_one_that_windows_gives(monkeypatch):
    sizes, stack_size = [], threading.stack_size
    monkeypatch.setattr(threading, "stack_size", lambda size: sizes.append(size) or stack_size(size))
    numbers = {f"n{n}": {"type": "number", "minimum": -n - 0.25, "maximum": n + 1.5} for n in range(110)}
    assert byte_vocab().matcher({"type": "object", "properties": numbers}).allows(ord("{"))
    assert 200 * 2**20 < max(sizes) < 256 * 2**20
