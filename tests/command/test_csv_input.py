import csv
import io
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bytegate.cli.rows import Reader
from bytegate_grammars.errors import UsageError
from scripted import saying


def prompts(name, text, *fields, **options):
    Path(name).write_bytes(text.encode())
    return [row.prompt for row in Reader(fields, **options).rows(name)]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Best TV ever', "Too dim", 'I got the 55"'],
        ['"Best TV ever', "Too dim"],
        ['"Great", she said', '"Great"'],
        ['"Great"', 'The 55" one'],
        ['{"a": ""}', "  indented", "a, b; c"],
    ],
)
@pytest.mark.parametrize("line", ["{n}\t{text}\n", "{text}\t{n}\r\n\r\n", "{n}\t{text}\t\n"])
def test_tabs_without_quoting_keep_every_row_and_quote(line, texts):
    lines = [line.format(n=n, text=text) for n, text in enumerate(["prompt", *texts])]
    assert prompts("a.tsv", "".join(lines)) == texts


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("a.tsv", 'id\tprompt\n1\t"a\nb"\n2\t"c\td"', ["a\nb", "c\td"]),
        ("a.tsv", 'id\tprompt\n1\t"a\nb"\n2\tThe 55" one', ["a\nb", 'The 55" one']),
        ("a.tsv", '"id"\t"prompt"\n1\t"a\nb\tc"', ["a\nb\tc"]),
        ("a.tsv", 'prompt\n"a\n""b"""', ['a\n"b"']),
        ("a.tsv", "prompt\nHello, you; all", ["Hello, you; all"]),
        ("a.csv", 'prompt;"Name, first, last"\n  a, b;c', ["  a, b"]),
        ("a.csv", "Reviews, March\nid;prompt\n1;a", ["a"]),
        ("a.csv", "Reviews,\nBy,Ana\n,\nid,prompt\n1,a", ["a"]),
        ("a.csv", "Reviews\nprompt\na", ["a"]),
        ("a.csv", "Reviews\n\nprompt\nReviews\nb", ["Reviews", "b"]),
        ("a.csv", "sep=;\nprompt\na, b", ["a, b"]),
        ("a.csv", "```csv\nprompt\na\n```", ["a"]),
        ("a.csv", "Prompt\n\nid;prompt\n1;a", ["a"]),
        ("a.csv", "Messages, March\nid,prompt\n1,a", ["a"]),
        ("a.csv", "id,prompt,kind\n1,a,prompt", ["a"]),
        ("a.csv", "sep=:\nid:prompt\n1:a", ["a"]),
        ("a.csv", "id|prompt\n1|a, b", ["a, b"]),
        ("a.csv", "id,prompt\n1,a\n\ufeffID,Prompt\n2,b\nprompt,id\nc,3", ["a", "b", "c"]),
        ("a.csv", "sep=;\nTitle;\nid;prompt\n1;a\n" * 2, ["a", "a"]),
        ("a.csv", 'prompt\na\n""\nb', ["a", None, "b"]),
        ("a.csv", "id,prompt\n1,    return x", ["    return x"]),
        ("a.csv", 'id, prompt\n1, a\n2, "b, c"', ["a", "b, c"]),
        ("a.csv", ",prompt\n0,a", ["a"]),
        ("a.csv", "id,prompt\n1,a,\n2,b,,", ["a", "b"]),
        ("a.csv", '"Your\nname",prompt\nAna,a', ["a"]),
    ],
)
def test_a_table_as_people_save_it(name, text, wanted):
    assert prompts(name, text) == wanted


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", "id,prompt,\n1,Ana is 31, from Lisbon.", "line 2: it has 3 cells"),
        ("a.csv", "id,prompt,,note\n1,Ana is 31, from Lisbon.,", "line 2: it has 4 cells"),
        ("a.csv", "id,prompt,note\n1,Ana is 31, from Lisbon.,", "line 2: it has 4 cells"),
        ("a.csv", 'prompt,"note\na,55"\nb,c', "line 1: a quote .* closes in line 2"),
        ("a.csv", "id,text\n1,a\n2,prompt\n3,b", "line 3: .* has rows above it"),
        ("a.csv", "kind,text\nprompt,a\nreply,b", "line 2: .* has rows above it"),
        ("a.csv", "text\na\nprompt\nb", "line 3: .* has rows above it"),
        ("a.tsv", 'prompt\tnote\n"Best\nThe 55"', "line 2: a quote .* closes in line 3"),
        ("a.csv", "Title\n\nid;text\n1;a", r"line 3: there is no column .* \['id', 'text'\]"),
        ("a.csv", 'id,prompt\n1,"Great", she said', "line 2: it has 3 cells"),
        ("a.csv", 'id,prompt\n1,"Great" she said', "line 2: .*--unquoted"),
        ("a.tsv", 'id\tprompt\tnote\n1\t"Best\n2\tThe 55"', "line 2: a quote .* closes in line 3"),
        ("a.tsv", 'id\tprompt\n1\t"if a:\n\tb"', "line 2: a quote .* closes in line 3"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_the_cause(name, text, said):
    with pytest.raises(UsageError, match=said):
        prompts(name, text)


def test_the_user_settles_what_quotes_mean_where_the_file_cannot(generate_with):
    text = 'prompt\n"Best TV ever\nI got the 55"\n'
    assert prompts("a.tsv", text, quoted=True) == ["Best TV ever\nI got the 55"]
    assert prompts("a.tsv", text, quoted=False) == ['"Best TV ever', 'I got the 55"']
    outcomes = [
        generate_with(saying("a"), "--input", "a.tsv", *flag) for flag in ([], ["--quoted"], ["--unquoted"])
    ]
    assert [(each.status, len(each.records)) for each in outcomes] == [(2, 0), (0, 1), (0, 2)]


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"Best TV ever\n2,Too dim\n3,I got the 55"',
        'id,prompt\n1,"Best TV ever\n\n2,  He said stop"',
        'id,prompt\n1,"Best TV ever\n2, Too dim\n3,I got the 55"',
        'id\tprompt\n1\t"Best TV ever\n2\n3\tI got the 55"',
        'id, prompt\n1, "Best TV ever\n2, I got the 55"',
        'prompt;note\n"Best TV ever;\nI got the 55";',
        'id,prompt,note\n1,"Best TV ever,x\n2,Too dim,the 55"',
        'id,prompt,note\n1,"Best TV ever\n2,I got the 55",x',
        'id,prompt,note\n1,Best,"TV ever\n2,I got the 55",',
        'prompt\n"Best TV ever\nToo dim\nI got the 55"',
    ],
)
def test_stray_quotes_never_merge_rows(text):
    with pytest.raises(UsageError, match=r"line 2: a quote opens here.* --quoted for one, or --unquoted"):
        prompts("a.csv", text)
    assert len(prompts("a.csv", text, quoted=False)) == len([*filter(None, text.split("\n"))]) - 1


@pytest.mark.parametrize(
    "text", ["a\nb", "Great\nthanks, Ana", "Hi, Bo\n\nBye, Ana", "a\n", "\na", "a\n1,5\nb"]
)
@pytest.mark.parametrize("names", [["prompt"], ["id", "prompt"], ["prompt", "id"], ["id", "prompt", "note"]])
def test_a_cell_with_several_lines_needs_no_option(names, text):
    csv.writer(file := io.StringIO()).writerows([names, [text if n == "prompt" else 1 for n in names]])
    assert prompts("a.csv", file.getvalue()) == [text]


@pytest.mark.parametrize("separator", ",\t")
def test_a_table_with_stray_quotes_gives_every_row_or_an_error(separator):
    rows = [separator.join(pair) for pair in product(['"a', 'b"', "c", "", '"e,f"'], repeat=2) if any(pair)]
    for first, last in product(rows, repeat=2):
        with suppress(UsageError):
            assert len(prompts("a.csv", f"prompt{separator}b\n{first}\n{last}")) == 2, (first, last)


def test_lines_that_are_left_out_are_named_once(generate_with):
    Path("a.csv").write_text("Reviews\n\nID,Body,Shop\n1,a,x\nID,Body,Shop\n2,b,y\n")
    outcome = generate_with(saying("a"), "--input", "a.csv", "--field", "BODY", "--keep", "shop")
    assert [(r["line"], r["id"], r["shop"]) for r in outcome.records] == [(4, "1", "x"), (6, "2", "y")]
    assert [line.split(": ")[0] for line in outcome.err.splitlines()] == ["a.csv, line 1", "a.csv, line 5"]


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "José’s 5 €"), ("shift_jis", "表示")])
def test_another_encoding_is_read_once_it_is_named(generate_with, encoding, text):
    Path("a.csv").write_bytes(f"prompt\r\n{text}\r\n".encode(encoding))
    status, _, err = generate_with(saying("a"), "--input", "a.csv")
    assert status == 2 and "line 2" in err and "--encoding cp1252" in err
    model = saying("a")
    assert generate_with(model, "--input", "a.csv", "--encoding", encoding, "--raw").status == 0
    assert text[:-1] in model.vocab.decode(model.runtime.passes[0][0].tokens)


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.text('a ,;"\t\n', max_size=6).filter(str.strip), max_size=4), st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_comes_back_unless_its_lines_also_make_rows(texts, separator):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(enumerate(["prompt", *texts]))
    is_doubtful = any("\n" in text and separator in text for text in texts)
    assert prompts("a.csv", file.getvalue(), quoted=is_doubtful or None) == texts
