"""Finds people's names, with their offsets, in a document that is longer than the model's context.

MODEL=path.gguf uses your own model.
"""

import os

import bytegate
from convert_model import cached_gguf

DOCUMENT = """Ana Lopez opened the meeting at nine, and thanked everyone for coming on such a cold morning.
The budget was presented by Tom Becker, who warned that the cost of heating had doubled since the autumn.
After a short break, Priya Nair described the plans for the new library and its reading garden.
The minutes of the last meeting were read aloud by Olga Petrova, and were accepted without any changes.
Kenji Mori asked whether the car park could stay open in the evenings, now that the days are shorter.
A letter from Fatima Haddad, who could not attend, offered to lend her van for the spring fair.
There was some talk of the noise from the road, which Lucas Martin promised to raise with the council.
The vote on the new opening hours was counted by Grace Mensah, and passed by a wide margin.
It was agreed that Ivan Novak would write to the bank, and report back before the end of the month.
The date of the next meeting was left to Sofia Rossi, who will send a note to all members.
"""
EXAMPLES = [("Yesterday Sam Okafor wrote to Lena Fischer about the roof.", ["Sam Okafor", "Lena Fischer"])]
OUTPUT_TOKENS = 60


def names(model, start, end):
    """In DOCUMENT[start:end], which is split at a line break until each part fits."""
    try:
        result = model.generate(
            DOCUMENT[start:end], list[bytegate.Quote], system="List the people's names.", examples=EXAMPLES
        )
    except (bytegate.PromptTooLong, bytegate.Truncated) as error:
        share = 0.5
        if isinstance(error, bytegate.PromptTooLong):
            share = min(share, (error.n_ctx - OUTPUT_TOKENS) / error.prompt_tokens)
        middle = start + max(int((end - start) * share), 0)
        cut = DOCUMENT.rfind("\n", start, middle) + 1 or DOCUMENT.index("\n", middle) + 1
        if cut == end:
            raise
        return names(model, start, cut) + names(model, cut, end)
    return [(start + field.span[0], start + field.span[1]) for field in result.fields.values() if field.span]


path = os.environ.get("MODEL") or cached_gguf("HuggingFaceTB/SmolLM2-360M-Instruct")
with bytegate.load(path, n_ctx=256) as model:
    for start, end in names(model, 0, len(DOCUMENT)):
        print(start, end, DOCUMENT[start:end])
