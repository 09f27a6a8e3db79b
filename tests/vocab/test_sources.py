"""Every kind of file is told by its content, refused when damaged, and not needed once read."""

import io
import json
import pickle

import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer

from bytegate import Vocabulary, VocabularyError
from bytegate.vocab.llamacpp import open_vocabulary
from support import run_python

CORPUS = ["hello world, the cat sat on the mat"] * 20


@pytest.fixture
def files(tmp_path, write_gguf, byte_level_tokens, sentencepiece_tokens, rank_file, tekken_entries):
    """One small file of each format, under a name that says nothing of it."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, special_tokens=["</s>"], show_progress=False)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=280,
        byte_fallback=True,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    merged = [("he", "NORMAL"), ("<|end|>", "CONTROL")]
    contents = [
        write_gguf("gpt2", byte_level_tokens + merged, ["h e"], eos=257).read_bytes(),
        write_gguf("llama", sentencepiece_tokens + merged).read_bytes(),
        rank_file.read_bytes(),
        json.dumps(tekken_entries).encode(),
        tokenizer.to_str().encode(),
        model.getvalue(),
    ]
    paths = [tmp_path / f"{number}.data" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return paths


def test_a_format_is_told_by_its_content(files):
    for path in files:
        vocab = Vocabulary.load(path)
        assert vocab.decode(vocab.encode("hello 雨")) == "hello 雨"
        assert list(Vocabulary.load(path.read_bytes())) == list(vocab)


def test_a_pickle_works_in_another_process_without_the_file(files, tmp_path):
    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    sources = [*files, open_vocabulary(str(files[0])), SentencePieceBackend(vocab_file=str(files[-1]))]
    vocabs = [Vocabulary.load(source, eos=0) for source in sources]
    (tmp_path / "pickle").write_bytes(pickle.dumps(vocabs))
    for path in files:
        path.unlink()
    source = """
        import pickle, sys
        vocabs = pickle.load(open(sys.argv[1], "rb"))
        print([(v.tokenize("hello</s>"), v.matcher({"const": "hello"}).forced()) for v in vocabs])
    """
    expected = [(v.tokenize("hello</s>"), v.matcher({"const": "hello"}).forced()) for v in vocabs]
    assert run_python(source, tmp_path / "pickle") == str(expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "is no vocabulary"),
        (b'{"a": 0, "b": 1}', "merges.txt"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "256 bytes"),
        (b"GGUF\x03\0\0\0", "cut off"),
        (b"GGUF" + b"\xff" * 40, "version"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_refused_by_name_and_cause(tmp_path, content, cause):
    (tmp_path / "model.bin").write_bytes(content)
    with pytest.raises(VocabularyError, match=f"model.bin.*{cause}"):
        Vocabulary.load(tmp_path / "model.bin")


@pytest.mark.parametrize(
    "source", [None, 1.5, True, [b"a", b"b"], {"a": 0}, "", "missing.gguf", "./no/such/folder"]
)
def test_what_is_no_source_is_refused(source):
    with pytest.raises(VocabularyError, match="Cannot read"):
        Vocabulary.load(source)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(VocabularyError, match="has no tokenizer"):
        Vocabulary.load(tmp_path)


def test_a_hash_is_never_ignored(files, gpt2):
    for source in (*files, gpt2):
        with pytest.raises(VocabularyError, match="sha256"):
            Vocabulary.load(source, sha256="0" * 64)


def test_a_cut_off_file_is_refused(files):
    for path in files:
        content = path.read_bytes()
        for length in range(5, len(content) * 9 // 10, len(content) // 20):
            path.write_bytes(content[:length])
            with pytest.raises(VocabularyError, match=path.name):
                Vocabulary.load(path)


FUZZ = """
    import random, sys
    from pathlib import Path
    from bytegate import BytegateError, Vocabulary

    rounds, outcomes = int(sys.argv[1]), set()
    for path in map(Path, sys.argv[2:]):
        content = path.read_bytes()
        for seed in range(rounds):
            dice, damaged = random.Random(seed), bytearray(content)
            for _ in range(dice.randint(1, 3)):
                at = dice.choice([dice.randrange(len(content)), dice.randrange(400), -dice.randrange(400)])
                damaged[at] = dice.choice([0, 1, 255, dice.randrange(256), dice.choice(content)])
            path.write_bytes(damaged)
            try:
                vocab = Vocabulary.load(path, eos=0)
                vocab.tokenize("hello\\x01 雨</s>")
                assert vocab.decode(vocab.encode("hello 雨")) == "hello 雨"
                vocab.matcher(bool).mask()
                outcomes.add("read")
            except BytegateError:
                outcomes.add("refused")
    print(*sorted(outcomes))
"""


def test_a_damaged_file_gives_a_result_or_our_error(files):
    assert run_python(FUZZ, 60, *files) == "read refused"


def test_reading_a_vocabulary_imports_neither_the_engine_nor_a_web_client():
    source = """
        import sys, bytegate
        bytegate.Vocabulary.load(bytegate.Vocabulary.from_tokens([b"a"]))
        print(sorted({"llguidance", "urllib.request", "numpy"} & set(sys.modules)))
    """
    assert run_python(source).strip() == "['numpy']"


def test_importing_load_leaves_out_what_a_first_answer_does_not_need():
    source = """
        import sys
        from bytegate import load
        print(sorted({"regex", "pydantic_core", "numpy.random", "bytegate.labelled"} & set(sys.modules)))
    """
    assert run_python(source) == "[]"
