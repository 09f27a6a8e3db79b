"""A model's chat format: conversations to prompts, tools to constraints, and tokens to replies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from bytegate.chat.messages import read_messages, with_prefix
from bytegate.chat.reader import Reader, TextReader
from bytegate.chat.template import Template
from bytegate.vocabulary import Vocabulary
from bytegate_grammars.coerce import as_constraint
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.toolcalls.free import FREE_TEXT


@dataclass(frozen=True)
class Turn:
    """One request: feed `prompt`, sample under `constraint`, and hand the tokens to a `reader()`."""

    prompt: list[int]
    constraint: Constraint[Any]
    output: Constraint[Any] | None  # What the answer alone must satisfy.
    reader: Callable[[], Reader]


def plain_turn(vocab: Vocabulary, token_ids: Sequence[int], output: object = None) -> Turn:
    """A turn without a template: the whole reply is the answer."""
    answer = None if output is None else as_constraint(output)
    return Turn(list(token_ids), answer or FREE_TEXT, answer, partial(TextReader, vocab.table, answer))


class ChatFormat:
    def __init__(self, template: str | None, vocab: Vocabulary) -> None:
        self.template, self.vocab = template, vocab

    @cached_property
    def _template(self) -> Template:
        return Template(self.template, self.vocab)

    def turn(
        self,
        messages: str | Iterable[Any],
        *,
        tools: Iterable[Any] = (),
        tool_choice: Any = "auto",
        output: object = None,
        thinking: bool | int | None = None,
        parallel_tool_calls: bool = True,
        describe: bool = True,
    ) -> Turn:
        if tools:
            raise UsageError("Tools are not supported.")
        answer = None if output is None else as_constraint(output)
        conversation = read_messages(messages)
        if describe and answer and answer.shape:
            conversation = with_prefix(conversation, f"Answer in this form: {answer.shape}\n\n")
        template = self._template
        data = [{"role": message.role, "content": template.guard(message.text)} for message in conversation]
        return plain_turn(
            self.vocab, template.tokenize(template.render(data, add_generation_prompt=True)), answer
        )
