"""Every id of every real vocabulary to hand, against the tokenizer that it came from."""

import ctypes
import pickle

import llama_cpp
import numpy as np
import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import Tokenizer

import bytegate
from bytegate import TokenKind, Vocabulary
from bytegate.vocab.llamacpp import open_vocabulary

PROSE = 'Ana is 31, and lives in São Paulo.\n\n  {"name": "Ana", "tags": ["a-b", 12345]} 雨 🙂'
AWKWARD = ["▁", "e\u0301", " ", "  ", "\n", "ﬁ", "\xa0", "<", '"', "雨", "🙂", "\0", "word", "Ġ"]
RECORD = {
    "type": "object",
    "properties": {"naïve": {"type": "string", "maxLength": 4}, "n": {"enum": [1, 20, "<s>▁e\u0301"]}},
    "required": ["naïve", "n"],
}


def check(vocab, never_text):
    """What holds for every vocabulary. `never_text` are the ids that its own library calls special."""
    never_text = {*never_text, *vocab.eos_ids, *vocab.table.non_text_ids, vocab.pad_id} - {None}
    matcher = vocab.matcher(bytegate.regex('"[^"]*"'))
    for token in vocab.encode('"a'):
        matcher.advance(token)
    mask = matcher.mask()
    assert mask.sum() > len(vocab) * 0.9
    assert not mask[sorted(never_text)].any()
    if vocab.table.spells_every_prefix:
        check_round_trips(vocab)
        check_masks(vocab)


def check_round_trips(vocab):
    fragments = st.sampled_from(AWKWARD + list(vocab.markers)[:20]) | st.text(max_size=4)

    @given(st.lists(fragments, max_size=8).map("".join))
    @example(" a▁b e\u0301 " + " ".join(list(vocab.markers)[:5]))
    def round_trip(text):
        if vocab.table.missing_bytes.isdisjoint(text.encode()):
            ids = vocab.encode(text)
            assert b"".join(vocab[token] for token in ids) == text.encode()
            assert {vocab.kind(token) for token in ids} <= {TokenKind.TEXT}

    round_trip()


def check_masks(vocab):
    random = np.random.default_rng(0)
    matcher = vocab.matcher(RECORD)
    while not matcher.stopped:
        allowed = random.permutation(np.flatnonzero(matcher.mask()))
        assert all(map(matcher.allows, allowed[:200].tolist()))
        matcher.advance(allowed[0])
    bytegate.json_schema(RECORD).parse(vocab.decode(matcher.tokens))


def text_tokens(vocab):
    return {token: piece for token, piece in enumerate(vocab) if not vocab.table.kinds[token]}


def sweep_gguf(path):
    vocab, model = Vocabulary.load(path), open_vocabulary(str(path))
    buffer, special = ctypes.create_string_buffer(2048), []
    assert len(vocab) == model.n_vocab()
    for token, piece in enumerate(vocab):
        assert piece == buffer[: llama_cpp.llama_token_to_piece(model.vocab, token, buffer, 2048, 0, True)]
        is_hidden = not llama_cpp.llama_token_to_piece(model.vocab, token, buffer, 2048, 0, False)
        if is_hidden or piece.startswith(b"[PAD"):
            special.append(token)
    assert vocab.eos_ids == {
        token for token in range(len(vocab)) if llama_cpp.llama_vocab_is_eog(model.vocab, token)
    }
    assert vocab.tokenize(PROSE) == model.tokenize(PROSE.encode(), add_bos=False, special=True)
    check(vocab, special)


@pytest.mark.parametrize(
    "name", ["bert-bge", "deepseek-coder", "gpt-2", "llama-spm", "mpt", "phi-3", "starcoder"]
)
def test_gguf(corpus, name):
    sweep_gguf(corpus / "vocabs" / f"ggml-vocab-{name}.gguf")


def test_gguf_with_weights(gguf_path):
    sweep_gguf(gguf_path)


@pytest.mark.parametrize(
    "repo",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai/whisper-tiny",
        "google-t5/t5-small",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-uncased",
    ],
)
def test_hugging_face(hub, repo):
    native = Tokenizer.from_file(str(hub(repo) / "tokenizer.json"))
    vocab = Vocabulary.load(hub(repo), eos="[SEP]" if "bert-base" in repo else None)
    special = {token for token, added in native.get_added_tokens_decoder().items() if added.special}
    texts = text_tokens(vocab)
    timestamps = 1501 * ("whisper" in repo)
    assert len(texts) >= native.get_vocab_size() - len(special) - timestamps - 1

    # A decoder trims the ends of a text, so each token is decoded between two others.
    edge = native.token_to_id("x")
    decoded = native.decode_batch([[edge, token, edge] for token in texts])
    assert decoded == [(b"x" + piece + vocab[edge]).decode(errors="replace") for piece in texts.values()]
    assert len(set(texts.values())) >= len(texts) - 4  # So bytes that are no character stay distinct.
    assert vocab.tokenize(PROSE) == native.encode(PROSE, add_special_tokens=False).ids
    check(vocab, special)


def sweep_sentencepiece(path):
    vocab, native = Vocabulary.load(path), SentencePieceProcessor(model_file=str(path))
    assert len(vocab) == native.vocab_size()
    edge, special = native.piece_to_id("x"), []
    for token, piece in enumerate(vocab):
        if native.is_control(token) or native.is_unknown(token):
            special.append(token)
            assert piece.decode() == native.id_to_piece(token)
        elif native.is_byte(token):
            assert native.id_to_piece(token) == f"<0x{piece.hex().upper()}>"
        else:
            assert native.decode([edge, token, edge]) == f"x{piece.decode()}x"
    assert vocab.tokenize(PROSE) == native.encode(PROSE)
    assert (vocab.eos_id, vocab.bos_id or -1) == (native.eos_id(), native.bos_id())
    check(vocab, special)


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.model.v1",
        "mistral_instruct_tokenizer_240216.model.v2",
        "mistral_instruct_tokenizer_240323.model.v3",
        "mistral_instruct_tokenizer_241114.model.v7",
    ],
)
def test_sentencepiece_with_byte_fallback(mistral_data, name):
    sweep_sentencepiece(mistral_data / name)


def test_sentencepiece_without_byte_fallback(hub):
    sweep_sentencepiece(hub("google-t5/t5-small") / "spiece.model")


@pytest.mark.parametrize("generation", ["llama3", "llama4"])
def test_llama_rank_files(llama_data, generation):
    native = pytest.importorskip(f"llama_models.{generation}.tokenizer").Tokenizer.get_instance()
    path = llama_data / generation / "tokenizer.model"
    vocab = Vocabulary.load(path, special_tokens=native.special_tokens, eos=native.stop_tokens)
    assert list(vocab) == native.model.decode_tokens_bytes(range(native.n_words))
    assert list(Vocabulary.load(native.model)) == list(vocab)
    prompt = f"<|begin_of_text|>{PROSE} It's McDonald's/URL"
    assert vocab.tokenize(prompt) == native.model.encode(prompt, allowed_special="all")
    check(vocab, native.special_tokens.values())


def test_tekken(mistral_data):
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    path = mistral_data / "tekken_240911.json"
    vocab, native = Vocabulary.load(path), Tekkenizer.from_file(path)
    assert list(vocab) == [
        native.id_to_byte_piece(token, SpecialTokenPolicy.KEEP) for token in range(131_072)
    ]
    assert list(Vocabulary.load(native)) == list(vocab)
    assert (vocab.bos_id, vocab.eos_id, vocab.pad_id) == (native.bos_id, native.eos_id, native.pad_id)
    assert vocab.encode(PROSE) == native.encode(PROSE, bos=False, eos=False)
    assert len(pickle.dumps(vocab)) < 1_000_000
    check(vocab, range(1000))


def assert_alike(first, *others):
    for other in others:
        assert text_tokens(other) == text_tokens(first)
        assert other.markers == first.markers
        assert other.encode(PROSE) == first.encode(PROSE)
        random = np.random.default_rng(1)
        ours, theirs = first.matcher(RECORD), other.matcher(RECORD)
        while not ours.stopped:
            assert np.array_equal(ours.mask(), theirs.mask())
            token = random.choice(np.flatnonzero(ours.mask()))
            ours.advance(token)
            theirs.advance(token)


def test_one_model_reads_alike_as_gguf_and_hugging_face(vocab, hub):
    # llama.cpp stops at more tokens than the model's own configuration names.
    assert_alike(vocab, Vocabulary.load(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), eos=vocab.eos_ids))


def test_gpt2_reads_alike_as_tiktoken_hugging_face_and_a_pair(gpt2, gpt2_folder, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    pair = gpt2_folder / "merges.txt", gpt2_folder / "vocab.json"
    ranks = data_gym_to_mergeable_bpe_ranks(*map(str, pair))
    special = {"<|endoftext|>": 50256}
    encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
    assert_alike(gpt2, Vocabulary.load(encoding), Vocabulary.load(pair))


def test_gpt2_reads_alike_as_gguf(gpt2, corpus):
    assert_alike(gpt2, Vocabulary.load(corpus / "vocabs" / "ggml-vocab-gpt-2.gguf"))
