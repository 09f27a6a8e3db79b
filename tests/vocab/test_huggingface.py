"""tokenizers alone. These run under 0.23 and 1.x; those that train skip under 1.x, which cannot."""

import json
import pickle

import pytest
import tokenizers
from huggingface_hub.utils import filter_repo_objects
from tokenizers import Tokenizer

from bytegate import TokenKind, Vocabulary, VocabularyError
from support import random_walk

LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
CORPUS = ['{"Name": "hello world"} ## ### a#b café'] * 5
trains = pytest.mark.skipif(not hasattr(tokenizers, "trainers"), reason="tokenizers 1.x cannot train")


def added(token, content, special=False):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token, "content": content, "special": special, **flags}


def bpe(tokens, merges=(), **settings):
    ids = {token: index for index, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": ids, "merges": list(merges), **settings}


@pytest.fixture
def config(byte_level_tokens):
    model = bpe([*(letter for letter, _ in byte_level_tokens), "ab"], ["a b"])
    parts = {"pre_tokenizer": LEVEL, "decoder": LEVEL, "model": model}
    return {"version": "1.0", "added_tokens": [added(257, "<|end|>", True)], **parts}


def live(config):
    return Tokenizer.from_str(json.dumps(config))


def only_output(vocab, text):
    """What a matcher writes for a constant, if it always takes a token that the mask allows."""
    matcher = vocab.matcher({"const": text})
    while not matcher.stopped:
        matcher.advance(matcher.mask().argmax())
    return json.loads(vocab.decode(matcher.tokens))


def test_a_file_and_live_objects_give_one_table(gpt2, gpt2_folder):
    native = Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    sources = [
        gpt2_folder / "tokenizer.json",
        native,
        *([native.compile()] if hasattr(native, "compile") else []),
    ]
    for source in sources:
        vocab = Vocabulary.load(source)
        assert (list(vocab), vocab.table.kinds) == (list(gpt2), gpt2.table.kinds)
        assert vocab.tokenize("Hello world<|endoftext|>") == [15496, 995, 50256]
        with pytest.raises(VocabularyError, match=r"eos=.*<\|endoftext\|>"):
            vocab.matcher(bool)


def test_a_hub_id_brings_its_configuration():
    vocab = Vocabulary.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (vocab.eos_ids, vocab.bos_id, vocab.pad_id, vocab.adds_bos) == ({2}, 1, 2, False)
    assert "<|im_start|>" in vocab.chat_template
    assert len(Vocabulary.load("google-t5/t5-small:tokenizer.json")) == 32_100


def test_a_download_has_the_template_for_tools_and_no_other_models_files(config, tmp_path, monkeypatch):
    files = {
        "tokenizer.json": json.dumps(config),
        "chat_template.jinja": "plain",
        "additional_chat_templates/tool_use.jinja": "with tools",
        "original/ranks.tiktoken": "",
        "model.safetensors": "",
    }

    def snapshot_download(repo, **patterns):
        for name in filter_repo_objects(files, **patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(files[name])
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    table = Vocabulary.load("some/model", eos="<|end|>").table
    assert (table.chat_template, table.tool_template) == ("plain", "with tools")
    assert len([*tmp_path.rglob("*.*")]) == 3


def test_added_tokens_are_markers_or_text(config):
    contents = ["<think>", "<|fim|>", "[TOOL_CALLS]", "   ", "café", "[PAD263]"]
    config["added_tokens"] += [added(token, content) for token, content in enumerate(contents, 258)]
    vocab = Vocabulary.load(live(config), eos="<|end|>")
    assert [vocab[token].decode() for token in range(258, 264)] == contents
    kinds = [vocab.kind(token).name for token in range(258, 264)]
    assert kinds == ["USER_DEFINED", "CONTROL", "USER_DEFINED", "TEXT", "TEXT", "UNUSED"]
    assert (vocab.tokenize("<think>café"), vocab.encode("<think>café")) == ([258, 262], [*b"<think>", 262])
    assert only_output(vocab, "<think><|end|>") == "<think><|end|>"


def test_a_normalizer_and_a_prefix_space_change_no_forced_text(config):
    config |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": LEVEL | {"add_prefix_space": True}}
    vocab = Vocabulary.load(live(config), eos=257)
    assert only_output(vocab, "e\u0301x") == "e\u0301x"
    assert vocab.decode(vocab.tokenize("e\u0301x")) == " éx"
    assert vocab.encode("ab") == [256]


def test_byte_fallback():
    tokens = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "▁t"]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        *(
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ),
    ]
    config = {
        "version": "1.0",
        "added_tokens": [added(0, "<unk>", True), added(1, "</s>", True)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]},
        "model": bpe(tokens, ["▁ t"], byte_fallback=True, unk_token="<unk>"),
    }
    for decoder in ({"type": "Sequence", "decoders": steps}, METASPACE):
        vocab = Vocabulary.load(live(config | {"decoder": decoder}), eos="</s>")
        assert list(vocab)[2:] == [*(bytes([byte]) for byte in range(256)), b" ", b"t", b" t"]
        assert (vocab.kind(0), vocab.tokenize("t t"), vocab.encode("t t")) == (
            TokenKind.UNUSED,
            [260] * 2,
            [259, 260],
        )
        assert only_output(vocab, "t▁ 雨") == "t▁ 雨"


def test_a_missing_decoder_is_worked_out_or_refused(config):
    expected = list(Vocabulary.load(live(config)))
    assert list(Vocabulary.load(live(config | {"decoder": None}))) == expected
    with pytest.raises(VocabularyError, match="no exact bytes"):
        Vocabulary.load(live(config | {"decoder": None, "pre_tokenizer": {"type": "Whitespace"}}))


def test_a_decoder_that_joins_tokens_is_refused(config):
    config["decoder"] = {"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": True}
    with pytest.raises(VocabularyError, match=r"no exact bytes.*CTC"):
        Vocabulary.load(live(config))


def test_padding_truncation_and_dropout_stay_with_their_owner(config):
    config["model"]["dropout"] = 0.9
    config["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    native = live(config)
    before = native.to_str()
    vocab = Vocabulary.load(native)
    assert native.to_str() == before
    native.add_tokens(["abab"])
    assert pickle.loads(pickle.dumps(vocab)).tokenize("ab" * 20) == vocab.tokenize("ab" * 20) == [256] * 20


def test_gaps_in_the_ids_are_unused(config, write_json):
    config["model"]["vocab"]["ab"], config["added_tokens"] = 300, []
    vocab = Vocabulary.load(write_json("tokenizer.json", config))
    assert (len(vocab), vocab.kind(299), vocab.encode("ab")) == (301, TokenKind.UNUSED, [300])


@pytest.mark.parametrize(
    "damage",
    [
        lambda config: config["model"]["vocab"].update(ab=5),
        lambda config: config["model"]["vocab"].update(ab=2**31),
        lambda config: config["model"].update(vocab={}, merges=[]),
        lambda config: config["model"].update(merges=["x y"]),
        lambda config: config["model"].update(continuing_subword_prefix="####"),
        lambda config: config["added_tokens"][0].update(id=300),
        lambda config: config["added_tokens"][0].update(id=2**31),
        lambda config: config.update(normalizer={"type": "Precompiled", "precompiled_charsmap": "AAA="}),
    ],
)
def test_an_inconsistent_file_is_refused(config, write_json, damage):
    damage(config)
    with pytest.raises(VocabularyError, match=r"tokenizer\.json"):
        Vocabulary.load(write_json("tokenizer.json", config))


def test_a_folder_gives_stop_tokens_width_and_template(config, write_json, tmp_path):
    config["added_tokens"].append(added(258, "<|turn|>", True))
    write_json("tokenizer.json", config)
    write_json("config.json", {"text_config": {"vocab_size": 320}})
    write_json("generation_config.json", {"eos_token_id": [257, 259]})
    listed = {"259": added(259, "<|tool|>", True), "260": added(260, "<think>")}
    settings = {"eos_token": {"content": "<|turn|>"}, "pad_token": "!", "added_tokens_decoder": listed}
    write_json("tokenizer_config.json", settings)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    vocab = Vocabulary.load(tmp_path)
    assert (len(vocab), vocab.eos_ids, vocab.eos_id) == (320, {257, 258, 259}, 258)
    assert (vocab.pad_id, vocab.kind(vocab.pad_id)) == (ord("!"), TokenKind.TEXT)
    assert (vocab.tokenize("<think>ab<|turn|>"), vocab.chat_template) == ([260, 256, 258], "{{ messages }}")
    assert len(Vocabulary.load(tmp_path, size=400)) == 400

    write_json("tokenizer_config.json", {"added_tokens_decoder": {"256": added(256, "<x>")}})
    with pytest.raises(VocabularyError, match=r"inconsistent.*'<x>' the id 256"):
        Vocabulary.load(tmp_path)
    (tmp_path / "config.json").write_text('{"vocab')
    with pytest.raises(VocabularyError, match=r"config\.json is cut off"):
        Vocabulary.load(tmp_path)


def test_a_pair_of_files_has_its_control_tokens_found(hub):
    folder = hub("FacebookAI/roberta-base")
    whole, pair = Vocabulary.load(folder), Vocabulary.load((folder / "vocab.json", folder / "merges.txt"))
    assert (list(pair), pair.table.non_text_ids) == (list(whole), whole.table.non_text_ids)
    assert pair.tokenize("<s>Hi there</s>") == whole.tokenize("<s>Hi there</s>")


def test_cut_off_merges_are_refused(gpt2_folder, tmp_path):
    lines = (gpt2_folder / "merges.txt").read_bytes().splitlines(keepends=True)
    (tmp_path / "merges.txt").write_bytes(b"".join(lines[:1000]))
    with pytest.raises(VocabularyError, match=r"merges\.txt is cut off"):
        Vocabulary.load((gpt2_folder / "vocab.json", tmp_path / "merges.txt"))


@trains
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_prefix_space": True},
        {"lowercase": True},
        {"unicode_normalizer": "nfkd"},
        {"dropout": 0.5},
        {"trim_offsets": True},
        {"continuing_subword_prefix": "##"},
        {"end_of_word_suffix": "</w>"},
        {"continuing_subword_prefix": "@@", "end_of_word_suffix": "</w>"},
    ],
    ids=str,
)
@pytest.mark.parametrize("trained_with_affixes", [False, True])
def test_each_option_of_byte_level_bpe(options, trained_with_affixes, tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer(**options)
    affixes = {key: value for key, value in options.items() if trained_with_affixes and key.endswith("fix")}
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["END"], initial_alphabet=alphabet, show_progress=False, **affixes
    )
    trained._tokenizer.train_from_iterator(CORPUS, trainer)
    pair = trained.save_model(str(tmp_path))
    text = "Hello world, café ﬁ ### a#b"
    for vocab in (Vocabulary.load(trained, eos="END"), Vocabulary.load(pair, eos="END", **options)):
        assert vocab.table.markers == {"END": 0}
        assert vocab.decode(vocab.encode(text)) == only_output(vocab, text) == text
        assert len(vocab.encode(" world")) == 1
        assert vocab.decode(vocab.tokenize(" world ##")) == " world ##"
        if "dropout" not in options:
            assert vocab.tokenize(text) == trained.encode(text).ids
        assert json.loads(vocab.decode(random_walk(vocab.matcher(bool), len(vocab), 0))) in (True, False)


def test_a_token_with_two_meanings_is_never_used(config):
    # `###` is both the prefix before a later `#`, and three of them that begin a word.
    config["model"] = bpe(["#", "###", "##", "a", "##a"], ["# ###", "## ###"], continuing_subword_prefix="##")
    vocab = Vocabulary.load(live(config | {"added_tokens": []}))
    assert list(vocab) == [b"#", b"", b"##", b"a", b"a"]
    assert vocab.decode(vocab.encode("a###")) == "a###"


def test_a_character_map_that_states_gigabytes_is_refused_before_they_are_allocated(write_json):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": "/////w=="}
    path = write_json("tokenizer.json", {"normalizer": normalizer, "model": {"type": "BPE"}})
    with pytest.raises(VocabularyError, match=r"tokenizer.json.*states 4,294,967,295 bytes"):
        Vocabulary.load(path)
