import ast
import csv
import io
import json
import os
import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import bytegate
from support import STOP, accepts, byte_vocab, random_walk

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
WORDS = [*re.findall("[a-z_]{2,}", "".join(re.findall(r"-u:.*", bytegate.stock("sqlite").grammar)))]


def read_csv(text):
    assert len({len(row) for row in csv.reader(io.StringIO(text, newline=""), strict=True)}) == 1


def read_sql(text):
    with closing(sqlite3.connect(":memory:")) as database:
        # A view is parsed at once, and its names are looked up only when it is used.
        database.execute("create view v as " + text)


READERS = {
    "json": json.loads,
    "jsonl": lambda text: [*map(json.loads, text.removesuffix("\n").split("\n"))],
    "csv": read_csv,
    "arithmetic": lambda text: ast.parse(text, mode="eval"),
    "sqlite": read_sql,
}


@pytest.mark.parametrize("name", READERS)
def test_a_real_parser_reads_whatever_is_written(name):
    words = sorted({word.encode() for word in WORDS}) if name == "sqlite" else []
    vocab, constraint = byte_vocab(*words), bytegate.stock(name)
    bias = np.zeros(len(vocab))
    bias[[*b"[{,\\\n"]], bias[[*b"\"'`]}) "]], bias[STOP + 1 :] = 3, 4, 2
    bias[STOP] = 2 if name == "sqlite" else 3
    walks = [
        random_walk(vocab.matcher(constraint), len(vocab), seed, 400, bias) for seed in range(40 * ROUNDS)
    ]
    texts = [vocab.decode(tokens[:-1]) for tokens in walks if tokens]
    assert len(texts) > 10
    for text in texts:
        READERS[name](constraint.parse(text))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("json", json.dumps({"a": [1, -2.5e10, None, {}], "é🌧": "\n"}, indent=2), '{"a": 01}'),
        ("json", '"größe"', '"\\ud800"'),
        ("jsonl", '{"a": 1}\n[true,false]\n', '{"a":\n1}'),
        ("csv", 'name,note\r\nAna,"a ""b"",\nc"\r\nBo,\r\n', "a,b\n1,2,3"),
        ("csv", "a,b\n1,2", "Any prose"),
        ("arithmetic", "-(2 + 3.5) ** 2 / 7-1", "2 +"),
        (
            "sqlite",
            "SELECT name, COUNT(*) AS n FROM users u WHERE u.age >= 18 GROUP BY name;",
            "DROP TABLE t",
        ),
        (
            "sqlite",
            "select * from a left join b on a.id = b.id order by 1 desc limit 5",
            "select 1; select 2",
        ),
        ("sqlite", "WITH t(x) AS (SELECT 1) SELECT x*-1 FROM t WHERE x NOT IN (1, 2)", "SELECT 1--1"),
        (
            "sqlite",
            "SELECT CASE WHEN a IS NOT NULL THEN 'it''s' END\nFROM \"my table\"",
            "SELECT from FROM t",
        ),
        ("sqlite", "SELECT rank() OVER (PARTITION BY a ORDER BY b) FROM t UNION ALL SELECT 1", "ſelect 1"),
        ("sqlite", "select a from t union select order_id from u where a between 1 and 2", "select a union"),
    ],
)
def test_everyday_text_is_allowed(name, good, bad):
    READERS[name](good)
    assert accepts(bytegate.stock(name), good) and not accepts(bytegate.stock(name), bad)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(bytegate.ConstraintError, match="'yaml': choose from arithmetic, csv"):
        bytegate.stock("yaml")
