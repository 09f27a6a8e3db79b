"""Each reason to leave the straight path of writing is one policy, in one file."""

from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate_grammars.constraint import Violation


class Policy:
    """The hooks that `Writing` calls, in this order, on each policy of one output. These do nothing.

    A hook that gives `Work` is a generator, so that it can ask for logits; one that needs none begins with
    `yield from ()`. The policies share nothing but the transcript.
    """

    def __init__(self, transcript: Transcript) -> None:
        self.transcript = transcript

    def on_start(self) -> Work[FinishReason | None]:
        """Before anything is written. A reason ends the output."""
        yield from ()
        return None

    def wants_logits(self) -> bool:
        """Whether to ask the model here even though the grammar forces what comes next."""
        return False

    def before_pass(self) -> Work[FinishReason | None]:
        """Before the model is asked for the next token. A reason ends the output."""
        yield from ()
        return None

    def on_logits(self, logits: Logits) -> Work[Logits | None]:
        """The logits to choose from, or None if this policy has changed the output itself.

        Change a copy, as the row may be used again. Forced text and scored options are not chosen from these.
        """
        yield from ()
        return logits

    def on_choice(self, step: Step, logits: Logits) -> Step:
        """The step that is about to be taken, perhaps with more noted in it."""
        return step

    def on_dead_end(self, violation: Violation | None) -> bool:
        """Whether this policy has found a way on, where no token was allowed. A deferred check may be why."""
        return False

    def on_finish(self, reason: FinishReason) -> Work[FinishReason | None]:
        """Why the output ends, or None if this policy has taken it back to be written again."""
        yield from ()
        return reason

    def settled(self, length: int) -> int:
        """How many of the first `length` steps this policy will never take back."""
        return length
