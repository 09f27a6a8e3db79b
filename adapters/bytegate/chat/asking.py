"""How we ask a model for an output: the sketch, the examples, and the words that lead to a value."""

import reprlib
from typing import Any

from bytegate.chat.messages import Message
from bytegate_grammars import limits
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import GenerationError, Option, UsageError
from bytegate_grammars.quotes import Quoting
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.text import Regex

LEAD_IN = 'The best label for this is "'  # The start of the reply, after which options are scored.
NO_CONTENT = ("N/A", "I have a question about this.")

_FORM, _KEY = "Answer in this form:", '{"answer": '
_DOCUMENT = 1_000  # Characters. A longer text comes first, so that several questions about it share it.


def with_sketch(messages: list[Message], output: Constraint[Any], n_ctx: int | None) -> list[Message]:
    """The conversation with a sketch of the output at the user's last words."""
    index = next((i for i in reversed(range(len(messages))) if messages[i].role == "user"), None)
    if index is not None:
        text = asking(messages[index].text, output, n_ctx)
        return [*messages[:index], Message("user", text), *messages[index + 1 :]]
    if not (text := asking("", output, n_ctx).rstrip()):
        return messages
    if messages[0].role == "system":
        return [Message("system", f"{messages[0].text}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]


def asking(text: str, output: Constraint[Any], n_ctx: int | None) -> str:
    return _joined(_FORM, output.sketch(_room(n_ctx)), text)


def asking_for_label(text: str, output: Constraint[Any], n_ctx: int) -> str:
    """For a reply that begins with `LEAD_IN`."""
    return _joined("Choose from these labels:", output.listing(_room(n_ctx)), text)


def lead_in_to(output: Constraint[Any]) -> str | None:
    """The start of the reply, for a value with no key before it.

    A model opens its reply with a sentence, so the first token that the mask allows is mere chance.
    """
    if isinstance(output, Regex):
        return "Answer: "
    return _KEY if isinstance(output, JsonConstraint) and output.is_scalar else None


def asking_for_value(text: str, output: Constraint[Any], n_ctx: int) -> str | None:
    """For a reply that begins with `lead_in_to(output)`. None if the sketch does not fit."""
    if isinstance(output, Regex):
        return asking(text, output, n_ctx)
    sketch = output.sketch(n_ctx)
    return sketch and _joined(_FORM, f"{_KEY}{sketch}}}", text)


def _room(n_ctx: int | None) -> int:
    """In characters. At two for a token, that leaves half the context."""
    return limits.SKETCH_CHARACTERS if n_ctx is None else n_ctx


def _joined(opening: str, sketch: str | None, text: str) -> str:
    """The sketch goes before a short text, so that requests for one type share their first tokens."""
    if not sketch:
        return text
    is_document = len(text) > max(_DOCUMENT, 2 * len(sketch))
    return f"{text}\n\n{opening} {sketch}" if is_document else f"{opening} {sketch}\n\n{text}"


def example_turns(
    examples: list[tuple[str, Any]], output: Constraint[Any] | None, n_ctx: int | None, describe: bool
) -> list[dict[str, str]]:
    """Earlier turns in which the model gave these values, as the grammar would have it write them.

    The sketch comes before them all, so that the last text is asked just as they were.
    """
    sketch = asking("", output, n_ctx).rstrip() if output and describe and examples else ""
    turns = [{"role": "system", "content": sketch}] * bool(sketch)
    for index, example in enumerate(examples):
        if not (isinstance(example, tuple | list) and len(example) == 2 and isinstance(example[0], str)):
            raise _bad_example(index, f"is {reprlib.repr(example)}: pass a pair of a text and its value.")
        text, value = example
        try:
            answer = (constraint := output or FREE_TEXT).write(value)
            may_quote = isinstance(output, JsonConstraint) and text.strip()
            (Quoting(constraint, text) if may_quote else constraint).parse(answer)
        except (GenerationError, ValueError, TypeError) as error:
            raise _bad_example(index, f"has a value that the output does not allow. {error}") from None
        turns += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
    return turns


def _bad_example(index: int, fault: str) -> UsageError:
    return UsageError([Option("examples"), f"[{index}] {fault}"])
