"""Live transformers and mistral-common tokenizers."""

import pickle

import gguf
import pytest
import tiktoken
import transformers
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from bytegate import TokenKind, Vocabulary, VocabularyError
from bytegate.vocab.ranks import TEKKEN_PATTERN

LETTERS = gguf.vocab.bytes_to_unicode()
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


class Wrapper(transformers.PreTrainedTokenizer):
    """Shows the tokens of a tiktoken encoding in GPT-2's notation, as Kimi's tokenizer does."""

    def __init__(self, ranks, hides_encoding, spell=lambda piece: "".join(map(LETTERS.get, piece))):
        encoding = tiktoken.Encoding("small", pat_str=r" ?\S+|\s", mergeable_ranks=ranks, special_tokens={})
        self.model = None if hides_encoding else encoding
        self.split = encoding.encode
        self.spellings = [spell(piece) for piece in ranks]
        super().__init__(eos_token="[EOS]")

    @property
    def vocab_size(self):
        return len(self.spellings)

    def get_vocab(self):
        return {spelling: token for token, spelling in enumerate(self.spellings)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return [self.spellings[token] for token in self.split(text)]

    def _convert_token_to_id(self, spelling):
        return self.spellings.index(spelling)

    def _convert_id_to_token(self, token):
        return self.spellings[token]


def test_a_fast_tokenizer_brings_its_roles_and_later_additions(hub):
    native = transformers.AutoTokenizer.from_pretrained(hub("FacebookAI/roberta-base"))
    native.add_tokens(["<think>", "bytegate"])
    native(["a", "b c"], padding=True, truncation=True, max_length=3)  # This leaves its settings behind.
    vocab = Vocabulary.load(native)
    assert (len(vocab), vocab.bos_id, vocab.pad_id, vocab.eos_ids) == (len(native), 0, 1, {2})
    assert (vocab.adds_bos, vocab.marker_id("<think>"), vocab[50266]) == (True, 50265, b"bytegate")
    text = "<think>Use bytegate for <mask> now"
    assert vocab.tokenize(text) == native.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    "repo", ["google-t5/t5-small", "google-bert/bert-base-uncased", "openai/whisper-tiny"]
)
def test_a_live_tokenizer_agrees_with_its_folder(hub, repo):
    native = transformers.AutoTokenizer.from_pretrained(hub(repo))
    live, read = Vocabulary.load(native), Vocabulary.load(hub(repo), size=len(native))
    assert (list(live), live.table.kinds, live.eos_ids) == (list(read), read.table.kinds, read.eos_ids)
    assert live.tokenize("A ﬁne  day") == native.encode("A ﬁne  day", add_special_tokens=False)


def test_sentencepiece_behind_a_wrapper(mistral_data):
    path = mistral_data / "tokenizer.model.v1"
    native = SentencePieceBackend(vocab_file=str(path), eos_token="</s>", bos_token="<s>", unk_token="<unk>")
    vocab, direct = Vocabulary.load(native), Vocabulary.load(path)
    assert (list(vocab), vocab.table.kinds, vocab.eos_ids) == (list(direct), direct.table.kinds, {2})
    assert vocab.encode('name": "雨▁</s>') == direct.encode('name": "雨▁</s>')


def test_tekken_behind_a_wrapper_keeps_its_bytes_distinct(write_json, tekken_entries):
    config = {"pattern": TEKKEN_PATTERN, "version": "v3"}
    config |= {"default_vocab_size": 281, "default_num_special_tokens": 20}
    path = write_json("tekken.json", {"config": config, "vocab": tekken_entries})
    direct = Vocabulary.load(path)
    assert (direct[20 + 0x80], direct[20 + 0x81], direct.marker_id("[TOOL_CALLS]")) == (b"\x80", b"\x81", 9)
    mistral = MistralTokenizer.from_file(path)
    for source in (transformers.MistralCommonBackend(path), mistral, mistral.instruct_tokenizer):
        vocab = Vocabulary.load(source)
        assert (list(vocab), vocab.table.kinds, vocab.eos_ids) == (list(direct), direct.table.kinds, {2})
        assert vocab.tokenize("[INST]hello") == [3, 279]


def test_mistrals_sentencepiece_object(mistral_data):
    path = mistral_data / "mistral_instruct_tokenizer_240323.model.v3"
    vocab = Vocabulary.load(MistralTokenizer.from_file(path))
    assert list(vocab) == list(Vocabulary.load(path))
    kinds = [vocab.kind(vocab.marker_id(name)) for name in ("[INST]", "[REFERENCE_DOC_0]")]
    assert kinds == [TokenKind.CONTROL, TokenKind.USER_DEFINED]


@pytest.mark.parametrize("hides_encoding", [False, True])
def test_tiktoken_behind_a_wrapper(small_ranks, hides_encoding):
    native = Wrapper(small_ranks, hides_encoding)
    vocab = Vocabulary.load(native)
    assert list(vocab) == [*small_ranks, b"[EOS]"]
    ids = native.encode('{"n": 1}[EOS]', add_special_tokens=False)
    assert vocab.tokenize('{"n": 1}[EOS]') == ids
    assert vocab.matcher(NUMBER).count_allowed(ids) == len(ids)
    assert pickle.loads(pickle.dumps(vocab)).encode("hello 1") == [259, 260]


def test_an_unknown_notation_is_refused(small_ranks):
    with pytest.raises(VocabularyError, match="no exact bytes"):
        Vocabulary.load(Wrapper(small_ranks, hides_encoding=True, spell=bytes.hex))


def test_a_tokenizer_of_single_bytes():
    vocab = Vocabulary.load(transformers.ByT5Tokenizer())
    assert list(vocab)[3:259] == [bytes([byte]) for byte in range(256)]
    assert vocab.table.non_text_ids == [0, 1, 2, *range(259, 384)]
