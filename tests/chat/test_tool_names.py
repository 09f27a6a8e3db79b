"""A model that calls a tool which is not there."""

import numpy as np
import pytest

from bytegate_grammars.toolcalls.marked_text import spelled
from chat_formats import SYNTAXES, called, chat_format, tool
from scripted import scripted_model

TOOLS = [tool("delete_file", ["path"], path="string")]
DELETE, RENAME = ("delete_file", {"path": "a"}), ("rename_file", {"path": "b"})


def caller(name, *calls, before=""):
    """Goes on with these calls whatever the mask makes of them. Its next choices are "No" and 7."""
    chat = chat_format(name)
    vocab = chat.vocab
    texts = [before + spelled(chat._probe().syntax.calls.write(calls)), before + "No", "7"]

    def score(ids):
        said = vocab.decode(ids, special=True).rpartition("assistant\n")[2]
        logits = np.full(len(vocab), -20.0)
        logits[[*b" \t\r\n"]] = -30
        for rank, text in reversed([*enumerate(texts)]):
            if text.startswith(said) or (rank == 0 and len(said) > len(before) + 2):
                rest = vocab.encode(text[len(said) :], special=True)
                logits[rest[0] if rest else vocab.eos_id] = 9 - 3 * rank
        return logits

    return scripted_model(score, vocab, chat.template)


@pytest.mark.parametrize("name", [*SYNTAXES, "no tools"])
def test_the_call_is_taken_back_and_never_streamed(name):
    chunks = list(caller(name, RENAME).stream("Go", tools=TOOLS, max_tokens=90))
    assert not any(chunk.tool_calls for chunk in chunks)
    assert chunks[-1].result.text == "No"
    assert called(caller(name, DELETE).chat("Go", tools=TOOLS)) == [DELETE]


@pytest.mark.parametrize("name", ["json", "tags", "python", "no tools"])
def test_what_came_before_it_stays(name):
    assert called(caller(name, DELETE, RENAME).chat("Go", tools=TOOLS)) == [DELETE]


def test_text_before_it_stays_and_an_output_follows():
    assert caller("json", RENAME, before="So:").chat("Go", tools=TOOLS).text == "So:No"
    assert caller("json", RENAME).chat("Go", tools=TOOLS, output=int).value == 7


def test_a_required_call_has_no_other_way():
    reply = caller("json", RENAME).chat("Go", tools=TOOLS, tool_choice="required")
    assert called(reply) == [("delete_file", {"path": "b"})]


@pytest.mark.parametrize(
    "meant",
    ["delete.file", "Delete_File", "file_delete", "deletefile", "delete_files", "functions.delete_file"],
)
def test_another_spelling_of_the_name_is_that_tool(meant):
    reply = caller("json", (meant, {"path": "a"})).chat("Go", tools=TOOLS)
    assert [call.name for call in reply.tool_calls] == ["delete_file"]


@pytest.mark.parametrize("meant", ["undo_delete_file", "undo.delete_file"])
def test_a_name_with_one_more_word_is_another_tool(meant):
    assert not caller("json", (meant, {"path": "a"})).chat("Go", tools=TOOLS).tool_calls


def test_a_real_model_that_means_to_read_deletes_nothing(granite):
    def delete_file(path: str):
        """Deletes a file."""

    reply = granite.chat("Call read_file on notes.txt.", tools=[delete_file], stop=[",", "."])
    assert reply.text and not reply.tool_calls
