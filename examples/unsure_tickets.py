"""Routes support tickets, and sends those that the model is unsure of to a person.

MODEL=path.gguf uses your own model. Choose the threshold on tickets whose team you know.
"""

import os

import bytegate
from convert_model import cached_gguf

TEAMS = bytegate.choice(["billing", "delivery", "password"])
TICKETS = ["I was charged twice this month.", "My parcel has not arrived.", "I forgot my password.", "Hello?"]
THRESHOLD = 0.6

with bytegate.load(os.environ.get("MODEL") or cached_gguf("HuggingFaceTB/SmolLM2-360M-Instruct")) as model:
    results = model.batch(TICKETS, TEAMS, system="Route each support ticket to a team.")

for ticket, result in zip(TICKETS, results, strict=True):
    odds = result.probabilities[result.value]
    print(f"{ticket:35} {result.value if odds >= THRESHOLD else 'a person':10} ({odds:.0%})")
