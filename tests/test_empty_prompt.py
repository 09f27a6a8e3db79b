"""A value is never made up from a prompt that says nothing, in whichever form that comes."""

import pytest

from bytegate import UsageError
from scripted import saying


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("content", ["", " \n", None, [], [{"type": "text", "text": ""}]])
def test_blank_messages_give_no_value(vocab, content):
    model = saying("7", vocab, vocab.chat_template)
    with pytest.raises(UsageError, match="The prompt is empty"):
        model([user(content)], int, describe=False)
    blank, other = model.batch([[user(content)], [user("Seven.")]], int, describe=False)
    assert isinstance(blank.error, UsageError) and other.error is None


def test_a_blank_message_is_fine_beside_other_text_or_for_a_free_reply(vocab):
    model = saying("7", vocab, vocab.chat_template)
    system = {"role": "system", "content": "Pick a number."}
    assert model([system, user("")], int, describe=False) == 7
    assert model([user("")], int, system="Pick a number.", describe=False) == 7
    assert model.chat([user("")]).text == "7"
