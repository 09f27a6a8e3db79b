"""All the words that bytegate adds to a prompt. `describe=False` leaves out those that ask for an output."""

import json
import re
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from bytegate.chat.messages import Message, is_content
from bytegate_grammars import limits
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import GenerationError, Option, UsageError
from bytegate_grammars.escaping import bare_labels
from bytegate_grammars.quotes import example_answer
from bytegate_grammars.schema import JsonConstraint, TagSet

_FORM = "Answer in this form: {}"
_KEY = '{"answer": '
_LABELS, _BEST_LABEL = "Choose from these labels: {}", "The best label for this is "
_YES_OR_NO, _THE_ANSWER = "Answer {}.", "The answer is "
_ANSWER = "Answer: "
# Tags are scored as the request lists them, without quotation marks: small models then copy them better.
_TAGS, _BEST_TAG = "Choose all the labels that apply: {}", "The best label for this is:"
_ANOTHER_TAG = ". If another label applies, it is:"
NO_TEXT = "N/A"  # It has no tag, so it shows which tags a model likes anyway.

# For a template that has no place for tools, for calls or for results.
TOOLS = """\
You are given a request and some tools. If the tools can do what is asked, make one or more calls. \
If none of the tools can be used, say so and answer in plain words.

You have these tools:
{}"""
SYNTAX = """\
Write your calls in this format:
{}

When you get the results of your calls, use them to answer in plain words."""
SEVERAL = "\nIf the request needs several calls:\n"  # Shown only this, a small model always makes two.
RESULT, A_TOOL = "You called {}, and it returned: {}", "a tool"
# After results. If this repeated the request, a small model would repeat its call.
IN_WORDS = "Unless a step is left, tell me in a sentence what that means."
AS_OUTPUT, OR_CALL = "Give only the answer{}.", ", or take the next step if one is left"

# For what a history lacks, where a template insists on it.
NO_RESULT, NO_REPLY = "The call has no result.", "OK."

RESULT_CUT = "\n[Cut here: this is the first {kept:,} of {whole:,} characters.]"

_DOCUMENT = 1_000  # Characters. A longer text, or an image, comes first, so that questions share it.
_NUMBER_OR_WORD_OF_JSON = re.compile(r"-?\d[\d.eE+-]*|true|false|null")


class Wording(NamedTuple):
    request: str = ""  # It goes with the user's last message.
    lead_in: str = ""  # The reply is begun with it.


def sketch_of(output: Constraint[Any], n_ctx: int | None) -> Wording:
    sketch = output.sketch(_room(n_ctx))
    return Wording(_FORM.format(sketch) if sketch else "")


def with_lead_in(output: Constraint[Any], n_ctx: int | None) -> Wording | None:
    """The wording for an output with no key before it, such as a label or a number. None for any other.

    A model opens its reply with a sentence, so without a lead-in the first allowed token is mere chance.
    """
    is_json, room = isinstance(output, JsonConstraint), _room(n_ctx)
    if is_json and output.shape == "boolean":  # Asked for JSON, small models turn their own no into true.
        return Wording(lead_in=_ANSWER)
    tags = tags_of(output)
    if tags and all(text.startswith('"') for text in tags.members):
        return Wording(_TAGS.format(tags.listing(_no_tag(tags), room)), _BEST_TAG)
    is_choice = len(output.labels) > 1
    if is_choice and not all(map(_NUMBER_OR_WORD_OF_JSON.fullmatch, output.labels)):
        quote, listing = "" if is_json else '"', output.listing(room) or ""
        if {label.strip('"').lower() for label in output.labels} == {"yes", "no"}:
            return Wording(_YES_OR_NO.format(listing.replace(", ", " or ")), _THE_ANSWER + quote)
        return Wording(listing and _LABELS.format(listing), _BEST_LABEL + quote)
    if is_choice or (isinstance(output, JsonConstraint) and output.is_scalar):
        sketch = output.sketch(room)
        return Wording(_FORM.format(f"{_KEY}{sketch}}}"), _KEY) if sketch else None
    if is_json or not output.shape:
        return None
    return sketch_of(output, n_ctx)._replace(lead_in=_ANSWER)


def tags_of(output: Constraint[Any] | None) -> TagSet | None:
    return output.tags if isinstance(output, JsonConstraint) else None


def tag_phrasing(tags: TagSet, before: Sequence[str], tag: str | None) -> str:
    """How the reply goes on from its lead-in with the tags `before`, and then with one more or with none."""
    names = [*map(_tag_name, before), _tag_name(tag) if tag else _no_tag(tags)]
    return _ANOTHER_TAG.join(f" {name}" for name in names)


def _tag_name(text: str) -> str:
    """From a tag's JSON. One with a quotation mark stays JSON, so that no two tags are named alike."""
    label = json.loads(text)
    return text if '"' in label else bare_labels([label])[0]


def _no_tag(tags: TagSet) -> str:
    """Words for having no tag that are no tag themselves."""
    words, taken = "none", {text.lower() for text in tags.members}
    while f'"{words}"' in taken:
        words += " of these"
    return words


def with_request(messages: list[Message], request: str) -> list[Message]:
    """The conversation with our request at the user's last words, or else in the system message."""
    if not request:
        return messages
    for index, message in reversed([*enumerate(messages)]):
        if message.role == "user":
            # Before a short text, so that requests for one type share their first tokens.
            is_document = message.images or len(message.text) > max(_DOCUMENT, 2 * len(request))
            text = f"{message.text}\n\n{request}" if is_document else f"{request}\n\n{message.text}"
            return [*messages[:index], message._replace(text=text), *messages[index + 1 :]]
    if messages[0].role == "system":
        return [Message("system", f"{messages[0].text}\n\n{request}"), *messages[1:]]
    return [Message("system", request), *messages]


def _room(n_ctx: int | None) -> int:
    """The characters that a sketch may take. At two for a token, that leaves half the context."""
    return limits.SKETCH_CHARACTERS if n_ctx is None else n_ctx


def example_turns(
    examples: list[tuple[Any, Any]], output: Constraint[Any] | None, n_ctx: int | None, describe: bool
) -> list[dict[str, Any]]:
    """Earlier turns in which the model gave these values, as the grammar would have it write them.

    The sketch comes before them all, so that the last text is asked just as they were.
    """
    request = sketch_of(output, n_ctx).request if output and describe else ""
    turns = [{"role": "system", "content": request}] if request else []
    for index, example in enumerate(examples):
        if not (isinstance(example, tuple | list) and len(example) == 2 and is_content(example[0])):
            fault = f"[{index}] is {reprlib.repr(example)}: pass a pair of a text and its value."
            raise UsageError([Option("examples"), fault])
        content, value = example
        try:
            answer = example_answer(output or FREE_TEXT, content if isinstance(content, str) else "", value)
        except (GenerationError, ValueError, TypeError) as error:
            fault = f"[{index}] has a value that the output does not allow. {error}"
            raise UsageError([Option("examples"), fault]) from None
        turns += [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
    return turns
