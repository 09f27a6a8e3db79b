"""The public Vocabulary: a table of exact bytes, and the grammars compiled against it."""

import operator
import pickle
import reprlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, SupportsIndex

from bytegate.vocab.table import Table, TokenKind, TokenName
from bytegate_grammars.errors import UsageError, VocabularyError

if TYPE_CHECKING:
    from os import PathLike

    from llguidance import LLTokenizer

    from bytegate.matching.compiled import GrammarCache
    from bytegate.matching.matcher import Matcher
    from bytegate_grammars.constraint import Watcher

Stops = TokenName | Iterable[TokenName]


class Vocabulary:
    """The bytes and kind of every token id of one model. Immutable, picklable and safe across threads.

    vocab = Vocabulary.load("model.gguf")
    matcher = vocab.matcher(Person)
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self._grammars: GrammarCache | None = None

    @classmethod
    def load(
        cls,
        source: object,
        *,
        size: int | None = None,
        eos: Stops | None = None,
        special_tokens: Mapping[str, int] | Sequence[str] | None = None,
        pattern: str | None = None,
        sha256: str | Sequence[str] | None = None,
        **options: Any,
    ) -> "Vocabulary":
        """Reads a path, URL, hub id, tiktoken name or live tokenizer, telling its format from its content.

        `size` pads or cuts the table to the width of the model's logits. `eos` replaces the stop tokens,
        by id or spelling. `special_tokens` and `pattern` give what a rank file does not say. `sha256` is
        checked against the file. Other keywords are the hub's, such as `revision`, or
        `ByteLevelBPETokenizer`'s, for its pair of files.
        """
        from bytegate.vocab.sources import read

        if isinstance(source, Vocabulary):
            source = source.table
        given = {"special_tokens": special_tokens, "pattern": pattern, **options}
        options = {key: value for key, value in given.items() if value is not None}
        return cls(read(source, size, _listed(eos), sha256, options))

    @classmethod
    def from_tokens(
        cls,
        tokens: Iterable[bytes],
        *,
        eos: Stops | None = None,
        control: Iterable[TokenName] = (),
        user_defined: Iterable[TokenName] = (),
        size: int | None = None,
    ) -> "Vocabulary":
        """Token `i` is `tokens[i]`. It is text unless it is empty, or named here by id or spelling."""
        pieces = list(tokens)
        for token, piece in enumerate(pieces):
            if not isinstance(piece, bytes):
                raise VocabularyError(f"Token {token} is {piece!r}: give each token as bytes.")
        kinds = bytearray(TokenKind.TEXT if piece else TokenKind.UNUSED for piece in pieces)
        plain = Table("The token list", pieces, bytes(kinds))
        for kind, names in ((TokenKind.CONTROL, control), (TokenKind.USER_DEFINED, user_defined)):
            for name in names:
                kinds[plain.resolve(name, "The marker")] = kind
        return cls(Table(plain.name, pieces, bytes(kinds)).adjusted(size, _listed(eos)))

    def __len__(self) -> int:
        return len(self.table.pieces)

    def __getitem__(self, token_id: SupportsIndex) -> bytes:
        """The token's bytes; for a marker, its spelling."""
        return self.table.pieces[self._ids([token_id])[0]]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.table.pieces)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens, stopping at {sorted(self.eos_ids)}: {self.table.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (zlib.compress(pickle.dumps(self.table), level=1),)

    def kind(self, token_id: SupportsIndex) -> TokenKind:
        return TokenKind(self.table.kinds[self._ids([token_id])[0]])

    @property
    def eos_ids(self) -> frozenset[int]:
        """Every token that ends the output."""
        return self.table.eos_ids

    @property
    def eos_id(self) -> int | None:
        """The one that the source calls its EOS token, which a chat template writes as `eos_token`."""
        return self.table.eos_id

    @property
    def bos_id(self) -> int | None:
        return self.table.bos_id

    @property
    def pad_id(self) -> int | None:
        return self.table.pad_id

    @property
    def adds_bos(self) -> bool:
        """Whether the model's prompts begin with `bos_id`."""
        return self.table.adds_bos and self.table.bos_id is not None

    @property
    def chat_template(self) -> str | None:
        return self.table.chat_template

    @property
    def markers(self) -> Mapping[str, int]:
        """The id of every control and user-defined token, by its spelling."""
        return MappingProxyType(self.table.markers)

    def marker_id(self, name: str) -> int | None:
        return self.table.marker_id(name)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Tokens that spell exactly `text`: no prefix space, no normalising, no marker unless `special`."""
        return self.table.encode(text, special)

    def tokenize(self, text: str) -> list[int]:
        """A prompt as the model's tokenizer reads it: normalised, with its markers, and no BOS added."""
        return self.table.tokenize(text)

    def decode_bytes(self, ids: Iterable[SupportsIndex], *, special: bool = False) -> bytes:
        """The bytes of a list, array or tensor of ids. Control and unused tokens show only if `special`."""
        pieces, kinds = self.table.pieces, self.table.kinds
        hidden = () if special else (TokenKind.CONTROL.value, TokenKind.UNUSED.value)
        return b"".join([pieces[token] for token in self._ids(ids) if kinds[token] not in hidden])

    def decode(self, ids: Iterable[SupportsIndex], *, special: bool = False, errors: str = "replace") -> str:
        """`decode_bytes` as text. By default, part of a character becomes U+FFFD."""
        return self.decode_bytes(ids, special=special).decode(errors=errors)

    def decode_batch(
        self, rows: Iterable[Iterable[SupportsIndex]], *, special: bool = False, errors: str = "replace"
    ) -> list[str]:
        return [self.decode(row, special=special, errors=errors) for row in rows]

    def matcher(self, constraint: object) -> "Matcher":
        """A matcher at the start of `constraint`. Its grammar is compiled once and kept."""
        from bytegate_grammars.types import as_constraint

        wanted = as_constraint(constraint)
        grammar = wanted.grammar_for(self.table)
        if wanted.needs_source:
            fix = "give their text, as in json_schema(..., source=text)"
            raise UsageError(f"This constraint has quotes: {fix}.", parameter="source")
        return self._matcher(grammar, wanted.watcher(), wanted.forces_little, wanted.holds_source)

    def _matcher(
        self, grammar: str, watcher: "Watcher | None", forces_little: bool = False, holds_source: bool = False
    ) -> "Matcher":
        from bytegate.matching.compiled import GrammarCache
        from bytegate.matching.matcher import Matcher

        self._grammars = self._grammars or GrammarCache(self.table)
        return Matcher(self._grammars.compile(grammar, forces_little, holds_source), watcher)

    def to_llguidance(self, slices: Sequence[str] | None = None) -> "LLTokenizer":
        """The table for use with llguidance itself. `slices=[]` builds faster and masks more slowly."""
        from bytegate.matching.compiled import to_llguidance

        return to_llguidance(self.table, slices)

    def save_tiktoken(self, path: "str | PathLike[str]") -> None:
        """Writes the text tokens as a tiktoken rank file, with each id as its rank."""
        from bytegate.vocab.ranks import write_ranks

        write_ranks(self.table, path)

    def _ids(self, ids: Any) -> list[int]:
        given = ids.tolist() if hasattr(ids, "tolist") else ids
        try:
            found = list(map(operator.index, given))
        except TypeError:
            raise VocabularyError(
                f"Expected a flat sequence of token ids, not {reprlib.repr(given)}. See decode_batch."
            ) from None
        if found and not 0 <= min(found) <= max(found) < len(self):
            for token in found:
                self.table.resolve(token)
        return found


def _listed(eos: Any) -> list[TokenName] | None:
    eos = eos.tolist() if hasattr(eos, "tolist") else eos
    if eos is None:
        return None
    return list(eos) if isinstance(eos, Iterable) and not isinstance(eos, str | bytes) else [eos]


def _unpickle(packed: bytes) -> Vocabulary:
    return Vocabulary(pickle.loads(zlib.decompress(packed)))
