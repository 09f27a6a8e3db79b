"""tiktoken, Tekken and NeMo."""

import hashlib
import json
import shutil
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest
import tiktoken
from tiktoken.load import load_tiktoken_bpe

import bytegate
from bytegate import TokenKind, Vocabulary, VocabularyError
from bytegate.vocab.ranks import TEKKEN_PATTERN


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Where `tmp_path` is served."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_keywords_say_what_a_rank_file_does_not(rank_file):
    vocab = Vocabulary.load(rank_file, special_tokens={"<|a|>": 265, "<|b|>": 265}, eos="<|b|>")
    assert (len(vocab), vocab[265], vocab.eos_ids) == (266, b"<|a|>", {265})
    assert (vocab[263], vocab.kind(263)) == (b"", TokenKind.UNUSED)
    assert vocab.tokenize("hello<|b|>") == [259, 265]
    assert Vocabulary.load(rank_file, special_tokens=["<a>", "<b>"]).markers == {"<a>": 261, "<b>": 262}
    assert Vocabulary.load(rank_file, pattern=r"(?s).").encode("hello") == [*b"hello"]
    assert Vocabulary.load(rank_file, eos=270).matcher(bool).count_allowed([*b"true", 270]) == 5
    with pytest.raises(VocabularyError, match="eos="):
        Vocabulary.load(rank_file).matcher(bool)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pattern": "("}, "pattern"),
        ({"pattern": r"\w*"}, "empty string"),
        ({"special_tokens": {"<a>": 5}}, "both have the id 5"),
        ({"special_tokens": {"<a>": 4_000_000_000}}, "4000000001 token ids"),
        ({"special_tokens": {"<a>": -1}}, "token id -1"),
        ({"special_tokens": "<a>"}, "list of names"),
        ({"special_tokens": 5}, "list of names"),
        ({"eos": 2**31}, "token ids"),
        ({"lowercase": True}, "lowercase= does not apply"),
        ({"sha256": "0" * 64}, "sha256"),
        ({"sha256": 5}, "sha256"),
    ],
)
def test_bad_keywords_are_refused(rank_file, options, cause):
    with pytest.raises(VocabularyError, match=cause):
        Vocabulary.load(rank_file, **options)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"YWJj", "line 262"),
        (b"!!! 300", "line 262"),
        (b"YWJj 7", "both have the id 7"),
        (b"aGU= 300", "repeats the token b'he'"),
        (b"YWJj 100000000", "token ids"),
    ],
)
def test_a_damaged_rank_file_is_refused(rank_file, line, cause):
    rank_file.write_bytes(rank_file.read_bytes() + line)
    with pytest.raises(VocabularyError, match=f"small.tiktoken.*{cause}"):
        Vocabulary.load(rank_file)


def test_a_rank_file_needs_every_byte(rank_file):
    rank_file.write_bytes(b"\n".join(rank_file.read_bytes().splitlines()[:100]))
    with pytest.raises(VocabularyError, match="byte 0x64"):
        Vocabulary.load(rank_file)


def test_an_encoding_without_every_byte_spells_what_it_can():
    encoding = tiktoken.Encoding(
        "a", pat_str=".", mergeable_ranks={b"a": 0}, special_tokens={"<|endoftext|>": 2}
    )
    vocab = Vocabulary.load(encoding)
    assert (vocab.encode("aa"), vocab.eos_ids) == ([0, 0], {2})
    with pytest.raises(VocabularyError, match="'b'"):
        vocab.encode("ab")


def test_a_run_that_overflows_the_pattern_is_still_encoded(rank_file):
    assert Vocabulary.load(rank_file).encode(" " * 1_100_000 + "a") == [*b" " * 1_100_000, *b"a"]


def test_an_edited_file_is_read_afresh(rank_file):
    for source in (rank_file, rank_file.as_uri()):
        size = len(Vocabulary.load(source))
        rank_file.write_bytes(rank_file.read_bytes() + b"%d= %d\n" % (size * 2, size))
        assert len(Vocabulary.load(source)) == size + 1


def test_a_url_is_checked_and_cached(rank_file, url):
    digest = sha256(rank_file)
    with pytest.raises(VocabularyError, match=r"small.tiktoken.*[Hh]ash"):
        Vocabulary.load(f"{url}/small.tiktoken", sha256="0" * 64)
    first = Vocabulary.load(f"{url}/small.tiktoken", sha256=digest)
    rank_file.unlink()
    assert list(Vocabulary.load(f"{url}/small.tiktoken", sha256=digest)) == list(first)
    with pytest.raises(VocabularyError, match="404"):
        Vocabulary.load(f"{url}/other.tiktoken")


def test_a_bad_download_does_not_stick(rank_file, url):
    good = rank_file.read_bytes()
    rank_file.write_text("<html>Try again later</html>")
    with pytest.raises(VocabularyError, match="html"):
        Vocabulary.load(f"{url}/small.tiktoken")
    rank_file.write_bytes(good)
    assert len(Vocabulary.load(f"{url}/small.tiktoken")) == 261


def test_cloud_storage_goes_through_blobfile(rank_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "blobfile", None)
    with pytest.raises(VocabularyError, match="pip install blobfile"):
        Vocabulary.load("gs://bucket/small.tiktoken")
    blobs = {"gs://bucket/small.tiktoken": rank_file.read_bytes()}
    monkeypatch.setitem(sys.modules, "blobfile", SimpleNamespace(read_bytes=blobs.__getitem__))
    assert Vocabulary.load("gs://bucket/small.tiktoken")[259] == b"hello"


def test_saving_gpt2_gives_the_file_that_tiktoken_knows_by_name(gpt2, tmp_path, cache_folder):
    gpt2.save_tiktoken(path := tmp_path / "gpt2.tiktoken")
    assert sha256(path) == "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930"
    assert load_tiktoken_bpe(str(path))[b" the"] == 262
    origin = b"https://openaipublic.blob.core.windows.net/encodings/r50k_base.tiktoken"
    shutil.copy(path, cache_folder / hashlib.sha1(origin).hexdigest())
    named = Vocabulary.load("r50k_base")
    assert (list(named), named.eos_ids) == (list(gpt2), {50256})
    text = "It's 2024:  a test\n\n of 雨"
    assert Vocabulary.load(path).encode(text) == named.encode(text)


def test_saving_keeps_one_id_for_each_spelling(tmp_path):
    Vocabulary.from_tokens([b"a", b"</s>", b"b", b"a"], eos=1).save_tiktoken(tmp_path / "out")
    assert load_tiktoken_bpe(str(tmp_path / "out")) == {b"b": 2, b"a": 3}


def test_gpt2s_first_files_load_as_a_folder_or_a_pair_with_a_hash_each(gpt2, gpt2_folder, tmp_path, url):
    files = [tmp_path / "vocab.bpe", tmp_path / "encoder.json"]
    for name, target in zip(["merges.txt", "vocab.json"], files, strict=True):
        shutil.copy(gpt2_folder / name, target)
    hashes = [sha256(file) for file in files]
    for source in (tmp_path, [f"{url}/vocab.bpe", f"{url}/encoder.json"]):
        vocab = Vocabulary.load(source, sha256=hashes)
        assert (list(vocab), vocab.eos_ids) == (list(gpt2), {50256})
    with pytest.raises(VocabularyError, match=r"hash of .*encoder.json"):
        Vocabulary.load(files, sha256=[hashes[0], hashes[0]])
    with pytest.raises(VocabularyError, match="one hash for each"):
        Vocabulary.load(files, sha256=hashes[0])


def test_a_nemo_list_reserves_a_thousand_ids(write_json, tekken_entries):
    vocab = Vocabulary.load(path := write_json("nemo.json", tekken_entries))
    assert [
        vocab[token] for token in (0, 1, 2, 3, 999)
    ] == b"<unk> <s> </s> <SPECIAL_3> <SPECIAL_999>".split()
    assert vocab.table.non_text_ids == [*range(1000)]
    assert (vocab.bos_id, vocab.eos_ids, vocab.pad_id) == (1, {2}, 2)
    assert vocab.tokenize("<s>hello") == [1, 1259]
    assert Vocabulary.load(path, size=1258).tokenize("hello") == [1256, 1257, 1000 + ord("o")]
    named = Vocabulary.load(path, special_tokens=["<mask>", "<pad>"])
    assert (named.marker_id("<mask>"), named.pad_id, named[5]) == (3, 4, b"<SPECIAL_5>")


def test_a_nemo_list_is_cut_at_its_usual_size_and_split_as_tekken(mistral_data, write_json):
    content = json.loads((mistral_data / "tekken_240718.json").read_bytes())
    assert content["config"]["pattern"] == TEKKEN_PATTERN
    assert len(content["vocab"]) == 150_000
    assert len(Vocabulary.load(write_json("nemo.json", content["vocab"]))) == 131_072


def test_a_tekken_file_states_its_size_and_names(write_json, tekken_entries):
    names = [
        {"rank": rank, "token_str": name, "is_control": name != "[THINK]"}
        for rank, name in enumerate(["<unk>", "<s>", "</s>", "[THINK]", "<pad>"])
    ]
    config = {"default_num_special_tokens": 10, "default_vocab_size": 268}
    path = write_json("tekken.json", {"config": config, "vocab": tekken_entries, "special_tokens": names})
    vocab = Vocabulary.load(path)
    assert (len(vocab), vocab[267], vocab[9], vocab.pad_id) == (268, b"ll", b"<SPECIAL_9>", 4)
    assert vocab.kind(vocab.marker_id("[THINK]")) == TokenKind.USER_DEFINED
    assert Vocabulary.load(path, size=270).kind(269) == TokenKind.UNUSED


@pytest.mark.parametrize(
    ("rank", "change", "cause"),
    [
        (257, {"token_bytes": "!!!"}, "rank 257.*not base64"),
        (7, {"token_bytes": "YQ=="}, "rank 7.*single bytes"),
        (257, {"rank": 3}, "entry 257"),
        (257, {"token_bytes": "aGU="}, "twice"),
    ],
)
def test_a_damaged_tekken_file_is_refused(write_json, tekken_entries, rank, change, cause):
    tekken_entries[rank] |= change
    with pytest.raises(VocabularyError, match=f"tekken.json.*{cause}"):
        Vocabulary.load(write_json("tekken.json", {"vocab": tekken_entries}))


def test_a_tekken_file_shorter_than_it_states_is_refused(write_json, tekken_entries):
    path = write_json("tekken.json", {"config": {"default_vocab_size": 2000}, "vocab": tekken_entries})
    with pytest.raises(VocabularyError, match="states 2000 tokens and has 1261"):
        Vocabulary.load(path)


def test_a_reserved_id_answers_to_its_number_and_to_the_name_that_its_version_implies(
    write_json, tekken_entries
):
    vocab = Vocabulary.load(write_json("tekken.json", {"config": {"version": "v3"}, "vocab": tekken_entries}))
    assert vocab.marker_id("[INST]") == vocab.marker_id("<SPECIAL_3>") == 3 and vocab[3] == b"[INST]"
    assert vocab.matcher(bytegate.lark("start: <SPECIAL_3>")).mask().nonzero()[0].tolist() == [3]
