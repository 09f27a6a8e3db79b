"""What the scheduler runs: a generator that asks for logits and is resumed with them.

[answer] = yield [Query([5, 8, 13], places=[2, 3])]  # answer.rows follow [5, 8] and [5, 8, 13].
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from bytegate.decoding.runtime import Logits
from bytegate_grammars.errors import GenerationError

T = TypeVar("T")


class DraftToken(NamedTuple):
    """A token that may come next. A pass reads it in the hope that its logits will be needed."""

    token: int
    odds: float  # That the model takes it, and all before it in the draft.
    saves_pass: bool  # False if the grammar forces what follows.
    needs_logits: bool


@dataclass(eq=False, slots=True)
class Query:
    """One sequence for the model to read. A row of logits is wanted after each of these lengths of it."""

    ids: list[int]
    places: Sequence[int]  # Rising, and the last is the whole length.
    is_opening: bool = False  # It is a task's first, so the same call again would ask the same.
    draft: Callable[[], list[DraftToken]] | None = None  # What may follow, for a pass that has room.


class Answer(NamedTuple):
    rows: Sequence[Logits]  # They are valid until the task asks again.
    reused: int  # How many tokens of the sequence were in the cache.
    drafted: Sequence[DraftToken] = ()  # Those that the pass read. Their rows come after the query's own.


Work = Generator[list[Query], list[Answer], T]  # Code that may ask the model on its way to a T.


class Task:
    """Only the scheduler's step runs it. Any thread may read `done` and `error`, and `cancel` it."""

    def __init__(self, work: Work[None]) -> None:
        self.error: BaseException | None = None
        self.done = False
        self.queries: list[Query] = []  # What it waits for.
        self.group: object = None  # Tasks with the same one are one request, and take one turn.
        self.prefix: Sequence[int] = ()  # The start of its prompt that later processes may have too.
        self._work = work
        self._answers: dict[Query, Answer] = {}
        self._listener: Callable[[], object] | None = None
        self._resume(None)

    @property
    def paused(self) -> bool:
        """It should not run for now, and so should hold up no other."""
        return False

    def waits_for(self, query: Query) -> bool:
        return not self.done and query not in self._answers and query in self.queries

    def answer(self, query: Query, answer: Answer) -> None:
        if self.done:
            return
        if len(self._answers) + 1 < len(self.queries):  # The next pass would overwrite the rows.
            self._answers[query] = answer._replace(rows=[row.copy() for row in answer.rows])
        elif self._answers:
            self._resume([self._answers.get(each, answer) for each in self.queries])
        else:
            self._resume([answer])

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error, self.done = error, True
            self._tell()

    def cancel(self) -> None:
        self.fail(GenerationError("This output was cancelled, and cannot go on: start a new one."))

    def discard(self) -> None:
        """Once it is done. Work that was cut short holds the task, and all its logits, in a cycle."""
        self._work.close()

    def listen(self, listener: Callable[[], object]) -> None:
        """Calls `listener` once, from any thread, when the task has next run or is done."""
        self._listener = listener

    def _resume(self, answers: list[Answer] | None) -> None:
        try:
            self.queries, self._answers = self._work.send(answers), {}  # type: ignore[arg-type]
        except StopIteration:
            self.done = True
        except BaseException as error:  # A panic in Rust is no Exception.
            if interrupt := _interrupt_in(error):
                self.fail(GenerationError("This output was interrupted halfway through a token."))
                raise interrupt from None
            self.fail(error)
        self._tell()

    def _tell(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener()


def _interrupt_in(error: BaseException) -> BaseException | None:
    """The engine calls our tokenizer, and turns a Ctrl-C in there into a panic that only names it."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return error
    is_named = not isinstance(error, Exception) and "KeyboardInterrupt" in str(error)
    return KeyboardInterrupt() if is_named else None
