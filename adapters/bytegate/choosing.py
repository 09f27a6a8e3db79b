"""Getting a list of options ready to be scored, and keeping what many requests share of that."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from bytegate.chat.asking import LEAD_IN, NO_CONTENT
from bytegate.decoding.scoring import Ballot, Baseline, OptionTree
from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import VocabularyError

_LONGER_BLANKS = 32  # Tokens.


class Chooser:
    """For one scheduler, which runs its baselines."""

    def __init__(self, table: Table, n_ctx: int) -> None:
        self._table, self._n_ctx = table, n_ctx
        self._tree = lru_cache(limits.CACHED_GRAMMARS)(self._make_tree)
        self._values = lru_cache(limits.CACHED_GRAMMARS)(_values)
        self._baselines = lru_cache(limits.CACHED_GRAMMARS)(lambda *key: list[Baseline]())

    def after_reasoning(self, output: Constraint[Any]) -> Ballot | None:
        """The reasoning may hold the answer, so a liking for it is not corrected."""
        try:
            return Ballot(self._values(output), self._tree(output, False, ""), None)
        except VocabularyError:
            return None

    def after_prompt(
        self,
        output: Constraint[Any],
        prompt: list[int],
        blank: Callable[[str], list[int]] | None,
        leads_in: bool,
        heals: bool,
    ) -> Ballot | None:
        """None if the options do not fit. `blank` gives the prompt for another text."""
        table, tail = self._table, ""
        try:
            lead = table.encode(LEAD_IN) if leads_in else []
            if heals and len(prompt) > 1 and table.kinds[prompt[-1]] == TokenKind.TEXT:
                prompt, tail = prompt[:-1], table.pieces[prompt[-1]].decode()
            tree = self._tree(output, leads_in, tail)
        except (VocabularyError, UnicodeDecodeError):
            return None
        prompts = [blank(NO_CONTENT[0]) + lead] if blank and tree.is_small else []
        if max(map(len, [prompt + lead, *prompts])) + tree.depth + _LONGER_BLANKS > self._n_ctx:
            return None
        kept = self._baselines(tree, *prompts[0]) if prompts else []
        if blank and prompts and (not kept or kept[0].error):
            kept[:] = [Baseline(tree, prompts + [blank(text) + lead for text in NO_CONTENT[1:]])]
        return Ballot(self._values(output), tree, prompt + lead, kept[0] if kept else None)

    def _make_tree(self, output: Constraint[Any], leads_in: bool, tail: str) -> OptionTree:
        texts = output.labels.values() if leads_in else output.labels
        return OptionTree([self._table.encode(tail + text) for text in texts], self._enders)

    @cached_property
    def _enders(self) -> list[int]:
        pieces, kinds = self._table.pieces, self._table.kinds
        marks = (token for token, piece in enumerate(pieces) if piece[:1] in b'".,\n' and not kinds[token])
        return [*marks, *self._table.eos_ids]


def _values(output: Constraint[Any]) -> dict[str, Any]:
    values = {}
    for text in output.labels:
        values[text] = output.partial(text)
        with suppress(Exception):  # A user's validator may refuse an option, which matters only if it wins.
            values[text] = value if isinstance(value := output.parse(text), Hashable) else values[text]
    return values
