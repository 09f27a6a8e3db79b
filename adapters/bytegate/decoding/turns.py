"""Fairness: requests take turns as wholes, however many sequences or tokens each of them has.

Requests of like weight share every pass. A far heavier one would slow the others' every token, so after each
pass that it is in, it sits out for as long as that took. The light ones then have half of the time at least.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from bytegate.decoding.task import Task

_HEAVY = 4  # Times the weight of all lighter requests together. Below that, sharing a pass gains more.
_DOUBLING_CONTEXT = 1500  # Tokens. After as many, attention doubles what a small model's next token costs.
_TOKEN_SECONDS = 0.005  # About what a token costs on a CPU, to weigh a slow grammar's time in tokens.


@dataclass(eq=False, slots=True)
class Group:
    """The tasks of one request."""

    tasks: dict[Task, bool] = field(default_factory=dict)  # Oldest first; True if a full cache put it out.
    own_seconds: float = 0  # What their own code took in their last step.
    rests_until: float = 0  # By `time.monotonic`. It binds only beside much lighter requests.


def weight(tokens: int, context: int) -> float:
    """What reading `tokens` more of a sequence costs, in tokens at the start of one."""
    return tokens * (1 + context / _DOUBLING_CONTEXT)


def sitting_out(unread: Mapping[Group, float]) -> set[Group]:
    """The requests that the next pass leaves out, given the weight of what each has to read."""
    weights = {group: tokens + group.own_seconds / _TOKEN_SECONDS for group, tokens in unread.items()}
    lightest_first = sorted(weights, key=weights.__getitem__)
    lighter = 0.0
    for index, group in enumerate(lightest_first):
        if lighter and weights[group] > _HEAVY * lighter:
            return {heavy for heavy in lightest_first[index:] if time.monotonic() < heavy.rests_until}
        lighter += weights[group]
    return set()
