import pickle

import llama_cpp
import pytest
from sentencepiece import SentencePieceProcessor

from bytegate import TokenKind, Vocabulary, VocabularyError
from bytegate.vocab.llamacpp import open_vocabulary, quiet
from support import run_python


def normal(*spellings):
    return [(spelling, "NORMAL") for spelling in spellings]


@pytest.fixture
def spm(write_gguf, sentencepiece_tokens):
    return write_gguf("llama", sentencepiece_tokens + normal("▁t", "t", "o", "p", '"', "▁", "to"))


def test_a_llama_and_its_pointer_give_the_table_of_the_file(vocab, llm):
    text = "<|im_start|>user\nHello there"
    for source in (llm, llm._model, llama_cpp.llama_model_get_vocab(llm.model)):
        live = Vocabulary.load(source)
        assert (list(live), live.table.kinds, live.eos_ids) == (list(vocab), vocab.table.kinds, vocab.eos_ids)
        assert live.chat_template == llm.metadata["tokenizer.chat_template"]
        assert live.tokenize(text) == llm.tokenize(text.encode(), add_bos=False, special=True)
    assert (vocab[vocab.eos_id], vocab.adds_bos) == (b"<|im_end|>", False)


def test_a_sentencepiece_token_keeps_its_space_and_gains_none(spm):
    vocab = Vocabulary.load(spm)
    assert (vocab[259], vocab[3 + 0x20]) == (b" t", b" ")
    assert [vocab[token] for token in vocab.tokenize("top")] == [b" t", b"o", b"p"]
    assert [vocab[token] for token in vocab.encode("top")] == [b"to", b"p"]
    matcher = vocab.matcher({"const": "top"})
    matcher.advance(263)
    assert matcher.allows(260) and not matcher.allows(259) and not matcher.mask()[259]


def test_token_types_are_told_apart(write_gguf, byte_level_tokens):
    expected = {
        ("<|end|>", "CONTROL"): TokenKind.CONTROL,
        ("<tool_call>", "USER_DEFINED"): TokenKind.USER_DEFINED,
        ("[TOOL_CALLS]", "USER_DEFINED"): TokenKind.USER_DEFINED,
        ("    ", "USER_DEFINED"): TokenKind.TEXT,
        ("über", "USER_DEFINED"): TokenKind.TEXT,
        ("[PAD261]", "USER_DEFINED"): TokenKind.UNUSED,
        ("[PAD262]", "UNUSED"): TokenKind.UNUSED,
        ("<unk>", "UNKNOWN"): TokenKind.UNUSED,
        ("", "NORMAL"): TokenKind.UNUSED,
        ("雨", "NORMAL"): TokenKind.UNUSED,  # Not in GPT-2's notation.
        ("<fill>", "NORMAL"): TokenKind.CONTROL,  # The padding token.
        ("ab", "NORMAL"): TokenKind.TEXT,
    }
    vocab = Vocabulary.load(
        write_gguf("gpt2", [*byte_level_tokens, *expected], ["a b"], eos=256, padding=266)
    )
    assert [vocab.kind(token) for token in range(256, len(vocab))] == list(expected.values())
    assert vocab.encode("über<tool_call>") == [260, *b"<tool_call>"]


def test_long_tokens_keep_their_bytes(write_gguf, byte_level_tokens):
    tokens = [*byte_level_tokens, ("<|end|>", "CONTROL"), *normal("==", "=" * 40, "=" * 1024)]
    vocab = Vocabulary.load(write_gguf("gpt2", tokens, ["= ="], eos=256))
    matcher = vocab.matcher({"type": "string"})
    matcher.advance(ord('"'))
    assert matcher.mask()[[258, 259]].all() and vocab.decode([258, 259]) == "=" * 1064
    with pytest.raises(VocabularyError, match="token 260 has 1,025 bytes"):
        Vocabulary.load(write_gguf("gpt2", tokens + normal("=" * 1025), ["= ="], eos=256))


@pytest.mark.parametrize("ids", [{}, {"eos": 9999}])
def test_the_stop_token_that_llama_cpp_assumes_stays_text(write_gguf, byte_level_tokens, ids):
    vocab = Vocabulary.load(write_gguf("gpt2", byte_level_tokens + normal("ab"), ["a b"], **ids))
    assert (vocab.kind(11), vocab.eos_ids, vocab.bos_id) == (TokenKind.TEXT, set(), None)
    with pytest.raises(VocabularyError, match="eos="):
        vocab.matcher(bool)


def test_unigram(write_gguf, hub):
    path = hub("google-t5/t5-small") / "spiece.model"
    native = SentencePieceProcessor(model_file=str(path))
    types = ["CONTROL", "CONTROL", "UNKNOWN"] + ["NORMAL"] * 31_997
    tokens = [(native.id_to_piece(token), kind) for token, kind in enumerate(types)]
    scores = [native.get_score(token) for token in range(32_000)]
    vocab, same = Vocabulary.load(write_gguf("t5", tokens, scores=scores, eos=1)), Vocabulary.load(path)
    assert (list(vocab), vocab.table.kinds) == (list(same), same.table.kinds)
    assert vocab.encode("translate  this") == same.encode("translate  this")


@pytest.mark.parametrize(
    ("model", "merges", "spelling"),
    [("gemma4", ["▁ a"], "▁a"), ("plamo2", None, " a"), ("plamo3", None, " a")],
)
def test_other_types_with_byte_fallback(write_gguf, sentencepiece_tokens, model, merges, spelling):
    tokens = sentencepiece_tokens + normal("a", "▁", spelling) + [("<spare>", "UNUSED")]
    vocab = Vocabulary.load(write_gguf(model, tokens, merges, eos=1))
    assert (vocab[261], vocab[3 + 0xE9], vocab.kind(262)) == (b" a", b"\xe9", TokenKind.UNUSED)
    assert vocab.encode("a a") == [259, 261]
    assert vocab.decode(vocab.encode(" a▁雨<s>")) == " a▁雨<s>"


def test_rwkv(write_gguf):
    tokens = [("<s>", "CONTROL"), *normal(*(f"\\x{byte:02x}" for byte in range(256)), r"a\n")]
    vocab = Vocabulary.load(write_gguf("rwkv", tokens, eos=0))
    assert list(vocab)[1:] == [*(bytes([byte]) for byte in range(256)), b"a\n"]
    assert vocab.encode("a\n<s>") == [257, *(byte + 1 for byte in b"<s>")]


def test_a_freed_model_is_never_touched(spm):
    source = """
        import gc, os, sys, threading
        import llama_cpp, pytest
        from bytegate import Vocabulary, VocabularyError
        from bytegate.vocab.llamacpp import open_vocabulary

        path = sys.argv[1]
        expected = Vocabulary.load(path).tokenize("top")

        llm = llama_cpp.Llama(path, vocab_only=True, verbose=False)
        pointer = llama_cpp.llama_model_get_vocab(llm.model)
        closed = [Vocabulary.load(llm), Vocabulary.load(pointer)]
        llm.close()
        for source in (llm, pointer):
            with pytest.raises(VocabularyError, match="closed"):
                Vocabulary.load(source)
        del llm, source
        closed.append(Vocabulary.load(open_vocabulary(path)))
        gc.collect()
        assert [vocab.tokenize("top") for vocab in closed] == [expected] * 3

        for _ in range(10):
            model = open_vocabulary(path)
            vocab, closer = Vocabulary.load(model), threading.Timer(0.001, model.close)
            closer.start()
            assert len(vocab.tokenize("top " * 3000)) == 9001
            closer.join()

        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        raw = llama_cpp.llama_model_load_from_file(path.encode(), params)
        del model, closer
        gc.collect()
        unowned = Vocabulary.load(llama_cpp.llama_model_get_vocab(raw))
        llama_cpp.llama_model_free(raw)
        fileless = Vocabulary.load(open_vocabulary(path))
        os.remove(path)
        for vocab in (unowned, fileless):
            assert vocab.encode("top雨") == closed[0].encode("top雨")
            assert vocab.matcher({"const": "top"}).forced()
            with pytest.raises(VocabularyError, match="GGUF file"):
                vocab.tokenize("top")
        print("survived")
    """
    assert run_python(source, spm) == "survived"


def test_a_closed_model_does_not_borrow_from_a_replaced_file(spm, write_gguf, sentencepiece_tokens):
    model = open_vocabulary(str(spm))
    vocab = Vocabulary.load(model)
    model.close()
    write_gguf("llama", sentencepiece_tokens + normal("p", "o", "t"))
    assert vocab.decode(vocab.encode("top")) == "top"
    with pytest.raises(VocabularyError, match="GGUF file"):
        vocab.tokenize("top")


def test_a_pointer_without_an_owner_still_splits_as_the_model_does(gguf_path, vocab):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    with quiet():
        model = llama_cpp.llama_model_load_from_file(str(gguf_path).encode(), params)
    unowned = Vocabulary.load(llama_cpp.llama_model_get_vocab(model))
    llama_cpp.llama_model_free(model)
    text = '{"first_name": "Anastasia", "unbelievably_long_keyword": [12, true], "città": null}'
    assert pickle.loads(pickle.dumps(unowned)).encode(text) == vocab.encode(text)


@pytest.mark.parametrize("address", [0, 7, -8, 2**20 + 1])
def test_a_number_that_is_no_pointer_is_refused(address):
    with pytest.raises(VocabularyError, match="not a pointer"):
        Vocabulary.load(address)


def test_files_that_abort_or_hang_llama_cpp_are_refused(write_gguf, sentencepiece_tokens):
    start = sentencepiece_tokens
    files = {
        "tokens 259 and 260 are both 'a'": write_gguf("llama", start + normal("a", "a"), name="1"),
        "tokens 259 and 260 are both 'b'": write_gguf("llama", start + normal("b", "b\0c"), name="2"),
        "are both '[EMPTY_259]'": write_gguf("llama", start + normal("", "[EMPTY_259]"), name="3"),
        "without the byte token <0x00>": write_gguf("llama", start[:3] + normal("a"), name="4"),
        "byte token in a WordPiece": write_gguf("bert", start, name="5"),
        "byte 0x00, and llama.cpp can hang": write_gguf("rwkv", normal("a", "雨雨"), name="9"),
        "holds no vocabulary": write_gguf("no_vocab", start, name="6"),
        "unknown tokenizer": write_gguf("other", start, name="7"),
        "merges": write_gguf("gpt2", start, name="8"),
    }
    source = """
        import sys, bytegate
        for path in sys.argv[1:]:
            try:
                bytegate.Vocabulary.load(path).tokenize("雨")
            except bytegate.VocabularyError as error:
                print(error)
    """
    for (cause, path), line in zip(
        files.items(), run_python(source, *files.values()).splitlines(), strict=True
    ):
        assert cause in line and str(path) in line


def test_a_model_whose_tokenizer_would_hang_is_refused_by_load(write_gguf):
    letters = [f"\\x{byte:02x}" for byte in range(256)]
    paths = [
        write_gguf("rwkv", [("<s>", "CONTROL"), *normal(*kept, "雨雨")], name=name, weights=True, eos=0)
        for name, kept in {"whole": letters, "short": letters[:128]}.items()
    ]
    source = """
        import sys, bytegate, llama_cpp
        for source in (*sys.argv[1:], llama_cpp.Llama(sys.argv[2], n_threads=1, verbose=False)):
            try:
                options = {"n_threads": 1} if isinstance(source, str) else {}
                print(bytegate.load(source, **options)("雨", bytegate.choice(["yes"]), raw=True))
            except bytegate.VocabularyError as error:
                print(error)
    """
    answer, from_file, from_llama = run_python(source, *paths).splitlines()
    assert answer == "yes" and from_file == from_llama and "byte 0x80, and llama.cpp can hang" in from_file


def test_a_number_that_is_no_vocab_pointer_is_never_followed(write_gguf, sentencepiece_tokens):
    source = """
        import sys, llama_cpp, pytest
        from bytegate import Vocabulary, VocabularyError
        with pytest.raises(VocabularyError, match="128256 is not a pointer"):
            Vocabulary.load(128_256)
        llm = llama_cpp.Llama(sys.argv[1], n_threads=1, verbose=False)
        print([len(Vocabulary.load(pointer)) for pointer in (llm.model, llm.ctx)])
    """
    assert run_python(source, write_gguf("llama", sentencepiece_tokens, weights=True)).strip() == "[259, 259]"


def test_a_very_long_word_overflows_no_stack(write_gguf, byte_level_tokens):
    path = write_gguf("gpt2", byte_level_tokens + normal("aa"), ["a a"], pre="deepseek-coder")
    source = """
        import sys, threading, bytegate
        vocab = bytegate.Vocabulary.load(sys.argv[1])
        threading.stack_size(512 * 1024)
        threading.Thread(target=lambda: print([len(vocab.tokenize("a" * n)) for n in (198, 100_000)])).start()
    """
    assert run_python(source, path) == "[99, 50000]"


def test_a_live_model_without_byte_tokens_is_refused(write_gguf, sentencepiece_tokens):
    model = open_vocabulary(str(write_gguf("llama", sentencepiece_tokens[:100])))
    with pytest.raises(VocabularyError, match="<0x61>"):
        Vocabulary.load(model)


def test_a_file_cut_off_in_its_weights_is_refused(gguf_path, tmp_path):
    with gguf_path.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(4_000_000))
    with pytest.raises(VocabularyError, match=r"cut\.gguf.*(corrupted|incomplete)"):
        Vocabulary.load(tmp_path / "cut.gguf")


def test_the_log_is_silent_unless_asked_and_keeps_errors(spm, capfd, caplog):
    caplog.set_level("DEBUG", "llama-cpp-python")  # Its own log callback prints by this level.
    params = llama_cpp.llama_model_default_params()
    Vocabulary.load(spm)
    with quiet() as errors:
        llama_cpp.llama_model_load_from_file(__file__.encode(), params)
    assert "failed to load" in errors[-1] and capfd.readouterr().err == ""
    with quiet(verbose=True):
        llama_cpp.llama_model_load_from_file(__file__.encode(), params)
    assert "failed to load" in capfd.readouterr().err
    llama_cpp.llama_model_load_from_file(__file__.encode(), params)
    assert "failed to load" in capfd.readouterr().err
