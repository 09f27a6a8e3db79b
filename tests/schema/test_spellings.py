"""Whatever ordinary spelling a model gives a value, that value comes back."""

import base64
import datetime as dt
import enum
import ipaddress
import json
import math
import re
import sys
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal
from uuid import UUID

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, Json

from bytegate import ConstraintError, GenerationError, json_schema
from chat_formats import SYNTAXES, called, chat_format
from scripted import saying
from support import STOP, accepts, byte_vocab, random_walk
from templates import accepts as takes
from templates import rendered

Access = enum.IntFlag("Access", "READ WRITE RUN")
Sparse = enum.Flag("Sparse", {"A": 1, "B": 8})
FLOATS = st.floats(-1.5e308, 1.5e308)
ZONES = st.integers(-23 * 60, 23 * 60).map(lambda minutes: dt.timezone(dt.timedelta(minutes=minutes)))
WORDS = st.text(st.sampled_from("abZ09_éÖжש語"), min_size=1, max_size=8)


def quoted(*texts):
    return [json.dumps(text, ensure_ascii=False) for text in texts]


def as_text(text):
    return [*quoted(text), json.dumps(text)]


def as_float(number):
    decimal = Decimal(repr(number))
    shifted = [
        f"{decimal.scaleb(-power):f}e{power}"
        for power in range(decimal.adjusted() - 3, decimal.adjusted() + 3)
    ]
    plain = [f"{decimal:f}"] * (abs(decimal.adjusted()) < 60)
    usual = [repr(number), repr(number).upper()]
    return [*usual, *plain, *shifted * bool(number)] if abs(number) < 1e308 else usual


def as_decimal(number):
    return [*quoted(str(number), f"{number:f}"), str(number), f"{number:f}"]


def as_datetime(moment):
    texts = [moment.isoformat(), str(moment), moment.isoformat(timespec="microseconds")]
    texts += [moment.isoformat(timespec="minutes")] * (not moment.second and not moment.microsecond)
    return quoted(
        *texts, *(text.replace("+00:00", "Z") for text in texts), re.sub(r"([+-]..):(..)$", r"\1\2", texts[0])
    )


def as_time(time):
    return quoted(time.isoformat(), *[time.isoformat("minutes")] * (not time.second and not time.microsecond))


def as_timedelta(span):
    seconds = f"{'-' * (span.days < 0)}PT{Decimal(abs(span) // span.resolution).scaleb(-6):f}S"
    texts = [*[seconds] * (abs(span.days) < 1000), *[str(span)] * (span.days >= 0)]
    return [pydantic.TypeAdapter(dt.timedelta).dump_json(span).decode(), *quoted(*texts)]


def as_address(address):
    masked = [address.with_netmask] if address.version == 4 and hasattr(address, "with_netmask") else []
    return quoted(str(address), str(address).upper(), address.exploded, *masked)


def networks(version):
    bits = 32 if version == 4 else 128
    return st.builds(
        ipaddress.ip_network, st.tuples(st.ip_addresses(v=version), st.integers(0, bits)), st.just(False)
    )


def urls(kind, *schemes):
    users = st.sampled_from(["", "app@", "app:p%40ss@"])
    hosts = st.sampled_from(
        ["localhost", "DB_1.example.com", "192.168.1.10", "[::1]", "münchen.de", "3com.io"]
    )
    ports = st.just("") | st.integers(1, 65535).map(":{}".format)
    paths = st.sampled_from(["/shop", "/Köln?q=a+b&c=%20#top", "/a.csv?x=[1]"])
    texts = st.builds("{}://{}{}{}{}".format, st.sampled_from(schemes), users, hosts, ports, paths)
    return kind, texts, quoted, pydantic.TypeAdapter(kind).validate_python


def dumped(kind, values):
    return (
        kind,
        values,
        lambda value: [
            pydantic.TypeAdapter(kind).dump_json(value).decode().replace('":', '": ').replace(",", ", ")
        ],
    )


def decimals(digits, places, least=None):
    most = 10**digits - 1
    return st.integers(-most if least is None else least, most).map(lambda n: Decimal(f"{n}e-{places}"))


# The type, its values, their spellings and, if it is not the value itself, what comes back.
KINDS = {
    "float": (float, FLOATS | st.just(sys.float_info.max), as_float),
    "share": (Annotated[float, Field(ge=0, le=1)], st.floats(0, 1).map(abs), as_float),
    "positive": (pydantic.PositiveFloat, st.floats(0, 1e300, exclude_min=True), as_float),
    "latitude": (Annotated[float, Field(gt=-90.5, lt=90)], st.floats(-90.4, 90, exclude_max=True), as_float),
    "int": (int, st.integers(-(10**80), 10**80), lambda n: [str(n), *[f"{n}.0"] * (abs(n) < 1e15)]),
    "thousands": (
        pydantic.PositiveInt,
        st.integers(1, 999).map(lambda n: 1000 * n),
        lambda n: [f"{n // 1000}e3"],
    ),
    "cents": (
        Annotated[float, Field(multiple_of=0.25)],
        st.integers(-999, 999).map(lambda n: n / 4),
        lambda x: [repr(x), f"{x:.3f}"],
    ),
    "decimal": (Decimal, decimals(40, 20) | decimals(3, 2) | decimals(2, 9), as_decimal),
    "places": (pydantic.condecimal(decimal_places=8), decimals(24, 8) | decimals(2, 8), as_decimal),
    "price": (
        pydantic.condecimal(max_digits=10, decimal_places=2, gt=0),
        decimals(10, 2, least=1),
        as_decimal,
    ),
    "digits": (
        pydantic.condecimal(max_digits=5),
        decimals(5, 0) | decimals(5, 2) | decimals(5, 5),
        as_decimal,
    ),
    "date": dumped(dt.date, st.dates()),
    "datetime": (dt.datetime, st.datetimes(timezones=st.none() | ZONES), as_datetime),
    "aware": (pydantic.AwareDatetime, st.datetimes(timezones=ZONES), as_datetime),
    "past": (pydantic.PastDatetime, st.datetimes(max_value=dt.datetime(2020, 1, 1)), as_datetime),
    "midnight": (
        dt.datetime,
        st.dates(),
        lambda day: quoted(str(day)),
        lambda day: dt.datetime.combine(day, dt.time()),
    ),
    "time": (dt.time, st.times(timezones=st.none() | ZONES), as_time),
    "hours": (
        Annotated[dt.time, Field(ge=dt.time(9), le=dt.time(17))],
        st.times(dt.time(9), dt.time(17)),
        as_time,
    ),
    "timedelta": (dt.timedelta, st.timedeltas(dt.timedelta(-(10**7)), dt.timedelta(10**7)), as_timedelta),
    "flag": dumped(Access, st.integers(0, 7).map(Access)),
    "sparse flag": dumped(Sparse, st.sampled_from([0, 1, 8, 9]).map(Sparse)),
    "complex": (
        complex,
        st.complex_numbers(allow_nan=False, allow_infinity=False),
        lambda z: quoted(str(z), str(z).strip("()")),
    ),
    "fraction": (
        Fraction,
        st.fractions(),
        lambda x: quoted(str(x), f"{2 * x.numerator}/{2 * x.denominator}"),
    ),
    "uuid": (UUID, st.uuids(), lambda id: quoted(str(id), str(id).upper(), id.hex, id.urn, f"{{{id}}}")),
    "uuid4": (pydantic.UUID4, st.uuids(version=4), lambda id: quoted(str(id), id.hex)),
    "address": (pydantic.IPvAnyAddress, st.ip_addresses(), as_address),
    "ipv6": (
        ipaddress.IPv6Address,
        st.sampled_from(["64:ff9b::1.2.3.4", "fe80::1%eth0"]),
        quoted,
        ipaddress.ip_address,
    ),
    "ipv4 network": (ipaddress.IPv4Network, networks(4), as_address),
    "network": (pydantic.IPvAnyNetwork, networks(4) | networks(6), as_address),
    "interface": (
        pydantic.IPvAnyInterface,
        (networks(4) | networks(6)).map(ipaddress.ip_interface),
        as_address,
    ),
    "size": (
        pydantic.ByteSize,
        st.integers(0, 10**6).map(lambda n: 8000 * n),
        lambda n: [str(n), *quoted(str(n), f"{n // 1000}kB", f"{n // 1000} KB", f"{n // 125} Kbit")],
    ),
    "http": urls(pydantic.HttpUrl, "http", "https"),
    "any url": urls(pydantic.AnyUrl, "s3", "git+ssh", "https"),
    "mailto": (
        pydantic.AnyUrl,
        st.sampled_from(["mailto:a@b.c", "urn:isbn:1", "file:///a b"]),
        quoted,
        pydantic.AnyUrl,
    ),
    "mongo": urls(pydantic.MongoDsn, "mongodb", "mongodb+srv"),
    "postgres": urls(pydantic.PostgresDsn, "postgresql", "postgresql+asyncpg"),
    "replicas": (pydantic.PostgresDsn, st.just("postgres://u@a:5432,b:5433/x"), quoted, pydantic.PostgresDsn),
    "redis": urls(pydantic.RedisDsn, "redis"),
    "socket": urls(pydantic.WebsocketUrl, "wss"),
    "base64": (pydantic.Base64Str, WORDS, lambda text: quoted(base64.b64encode(text.encode()).decode())),
    "bytes": (
        Annotated[bytes, Field(min_length=2, max_length=24)],
        WORDS.map("a{}".format).filter(lambda t: len(t) < 8),
        as_text,
        str.encode,
    ),
    "word": (Annotated[str, Field(pattern=r"^\w+$", max_length=8)], WORDS, as_text),
    "python word": (Annotated[str, Field(pattern=re.compile(r"^\w+$"))], WORDS, as_text),
    "any text": (
        Annotated[str, Field(pattern="(?s)^.")],
        st.text(st.characters(codec="utf-8", exclude_characters="\x7f"), min_size=1),
        as_text,
    ),
    "option": (
        Literal["Köln", "Kéln", 1e-5],
        st.sampled_from(["Köln", "Kéln", 1e-5]),
        lambda x: as_text(x) + ["0.00001"] * (x == 1e-5),
    ),
    "keys": (dict[str, int], st.dictionaries(WORDS, st.integers(), max_size=3), as_text),
    "dated keys": dumped(dict[dt.datetime, bool], st.dictionaries(st.datetimes(), st.booleans(), max_size=2)),
    "number keys": dumped(dict[float, bool], st.dictionaries(FLOATS, st.booleans(), max_size=2)),
    "json": (
        Json[list[Annotated[float, Field(ge=0, le=2.5)]]],
        st.lists(st.integers(0, 250).map(lambda n: n / 100), max_size=3),
        lambda x: quoted(json.dumps(x), json.dumps(x).replace(" ", "")),
    ),
}
DEFERRED = {
    "json",
    "past",
    "hours",
    "network",
    "http",
    "any url",
    "mailto",
    "mongo",
    "postgres",
    "replicas",
    "redis",
    "socket",
    "base64",
    "bytes",
}


@pytest.mark.parametrize("name", KINDS)
def test_a_model_that_wants_a_spelling_gets_its_value(name):
    kind, values, spell, meaning = (*KINDS[name], lambda value: value)[:4]
    box = pydantic.create_model("Box", value=kind)
    constraint = json_schema(box)
    assert bool(constraint.deferred) == (name in DEFERRED)

    @given(values)
    def can_be_written(value):
        for text in (f'{{"value": {spelling}}}' for spelling in spell(value)):
            assert accepts(constraint, text), text
            assert constraint.parse(text).value == meaning(value), text

    @settings(max_examples=3)
    @given(values, st.data())
    def is_written(value, data):
        text = f'{{"value": {data.draw(st.sampled_from(spell(value)))}}}'
        assert saying(text)("Go.", box, describe=False, allow_repeats=True).value == meaning(value)

    can_be_written()
    is_written()


@pytest.mark.parametrize("name", sorted(KINDS.keys() - DEFERRED))
def test_what_is_not_deferred_writes_only_what_pydantic_takes(name):
    constraint, bias = json_schema(KINDS[name][0]), np.zeros(STOP + 1)
    bias[[*b'"]}.:/-eE', STOP]] = 2
    walks = [random_walk(byte_vocab().matcher(constraint), STOP + 1, seed, bias=bias) for seed in range(20)]
    assert len([constraint.parse(bytes(tokens[:-1]).decode()) for tokens in walks if tokens]) > 5


@settings(max_examples=150)
@given(FLOATS, FLOATS | st.floats(-10, 10), st.booleans())
def test_a_range_takes_each_spelling_of_its_floats_and_no_other(a, b, exclusive):
    low, high = sorted([a, b])
    names = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    near = [math.nextafter(x, side) for x in (low, high) for side in (-math.inf, x, math.inf)]
    near = [x for x in (*near, low / 2 + high / 2, low / 10, high * 10) if math.isfinite(x) and x]
    inside = [x for x in near if (low < x < high if exclusive else low <= x <= high)]
    try:
        constraint = json_schema({"type": "number", names[0]: low, names[1]: high})
    except ConstraintError:
        assert not inside
        return
    for number in near:
        for text in as_float(number):
            if not text.lstrip("-").isdigit():  # An integer is compared without rounding.
                assert accepts(constraint, text) == (number in inside), text


def test_a_schema_keeps_the_meaning_of_json_schema():
    moment = json_schema({"type": "string", "format": "date-time"})
    assert accepts(moment, '"2022-11-05T23:10:45Z"') and not accepts(moment, '"2022-11-05T23:10:45"')
    assert not accepts({"type": "string", "pattern": r"^\w+$"}, '"José"')
    assert not accepts(pydantic.StrictInt, "1.0")
    assert json_schema({"multipleOf": 1e-8}).parse("21000000.5") == 21000000.5
    assert [accepts({"multipleOf": 1e-8}, text) for text in ("21000000.5", "3e-08", "3e-09")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("engine", ["rust-regex", "python-re"])
@pytest.mark.parametrize(
    "pattern",
    [
        r"^\w+$",
        r"^\d$",
        r"^\S\s$",
        r"^.$",
        r"b\b",
        r"(?i)^k$",
        r"^[^\W\d]$",
        r"^[a-z&&[^b]]$",
        r"^[\w--\d]$",
        r"\<b",
    ],
)
def test_a_pattern_means_what_it_means_to_pydantic(pattern, engine):
    if engine == "python-re" and re.search("&&|--", pattern):
        return
    config = pydantic.ConfigDict(regex_engine=engine)
    box = pydantic.create_model("Box", __config__=config, value=Annotated[str, Field(pattern=pattern)])
    assert json_schema(box).schema["properties"]["value"]["pattern"] == pattern
    for text in (
        "a",
        "b",
        "é",
        "٣",
        "²",
        "a\n",
        "a\x1c",
        "a\xa0",
        "\r",
        "bé",
        "b ",
        "\u212a",
        "e\u0301",
        "ab",
        "<b",
        "&",
    ):
        try:
            is_valid = bool(box(value=text))
        except pydantic.ValidationError:
            is_valid = False
        assert accepts(box, json.dumps({"value": text})) == is_valid, text


def test_a_deferred_format_runs_none_of_the_users_validators():
    seen = []
    kind = Annotated[pydantic.HttpUrl, pydantic.AfterValidator(seen.append)]
    assert accepts(kind, '"http://a.com"') and not accepts(kind, '"http://1.2.3.400"')
    assert seen == []


def test_limits_that_no_schema_states_are_checked_as_the_value_closes():
    short = Annotated[dt.timedelta, Field(le=dt.timedelta(hours=1))]
    assert accepts(short, '"PT60M"') and not accepts(short, '"PT61M"')
    with pytest.raises(GenerationError):
        json_schema(short).parse('"PT61M"')


def test_a_bare_decimal_keeps_its_digits_in_any_place():
    class Bill(BaseModel):
        lines: list[Decimal | None]
        either: Decimal | int
        rate: float

    text = '{"lines": [1.10, null], "either": 0.12345678901234567890123, "rate": 1.10}'
    assert repr(json_schema(Bill).parse(text)) == repr(
        Bill(lines=["1.10", None], either="0.12345678901234567890123", rate=1.1)
    )


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_tools_arguments_are_as_wide(syntax):
    def ship(
        at: dt.datetime,
        to: pydantic.AnyUrl,
        price: Decimal,
        who: Annotated[str, Field(pattern=r"^\w+$")],
        kg: float,
    ): ...

    written = {
        "at": "2022-11-05 23:10",
        "to": "s3://b/k",
        "price": "21000000.123456789012",
        "who": "José",
        "kg": 1e-7,
    }
    meant = written | {
        "at": dt.datetime(2022, 11, 5, 23, 10),
        "to": pydantic.AnyUrl("s3://b/k"),
        "price": Decimal(written["price"]),
    }
    chat = chat_format(syntax)
    ids = rendered(chat, ("ship", written))
    assert takes(chat, ids, tools=[ship])
    assert called(chat.parse(ids, tools=[ship])) == [("ship", meant)]
    for wrong in {"to": "http://1.2.3.400"}, {"at": "2022-13-05"}, {"price": "1.2.3"}:
        assert not takes(chat, rendered(chat, ("ship", written | wrong)), tools=[ship])


def test_a_format_that_the_user_names_stands():
    day = Annotated[dt.datetime, Field(json_schema_extra={"format": "date"})]
    assert accepts(day, '"2022-11-05"') and not accepts(day, '"2022-11-05T10:00"')
