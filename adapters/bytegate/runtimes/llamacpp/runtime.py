"""A llama.cpp context as a runtime. Each slot is one of its sequences."""

import ctypes
import itertools
import operator
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import llama_cpp
import numpy as np
from llama_cpp import Llama
from llama_cpp._internals import LlamaContext

from bytegate.decoding.prompt_cache import State
from bytegate.decoding.runtime import CLOSED, CacheFull, Checkpoints, Feed, Logits, PassCosts
from bytegate.runtimes.costs import measured_costs
from bytegate.vocab.llamacpp import quiet
from bytegate_grammars.errors import GenerationError, UsageError

_stamps = itertools.count()
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # Only the state that cannot be cut.
_NO_ROOM = 1  # A status of llama_decode.
_ALL_SEQUENCES = -1
_LEARNED_POSITIONS = ("gpt2", "starcoder", "mpt")  # llama.cpp aborts past the last one.
# The settings that change no state. Any that a later llama.cpp adds counts as one that does.
_ONLY_SPEED = ("n_threads", "n_threads_batch", "n_batch", "n_ubatch", "n_seq_max", "no_perf", "kv_unified")
_locks: WeakKeyDictionary[LlamaContext, threading.RLock] = WeakKeyDictionary()


@dataclass(eq=False)
class Tile:
    """One run of embeddings in a prompt: a whole image, or a part of one for a model that splits them."""

    size: int
    n_positions: int  # Under M-RoPE, as in Qwen, it takes fewer positions than cells.
    offsets: np.ndarray  # A column for each cell: its position in the tile. M-RoPE has four rows, one unused.
    is_causal: bool  # If not, as in Gemma 3, its cells see each other, and must all be in one pass.
    embeddings: Any = None  # A row for each cell, once the projector has encoded it.


class Cell(int):
    """The negative id that stands in a prompt for one embedding of a tile."""

    tile: Tile
    index: int
    image: Any  # The projector's record, which lasts for as long as a prompt or a slot holds a cell.


class LlamaRuntime:
    packs = True

    def __init__(self, llm: Llama, context: LlamaContext, owned: Any = None) -> None:
        """`owned` is what `close` closes."""
        self._llm, self._context, self._owned = llm, context, owned
        if llm._lora_adapter is not None:
            # The garbage collector may close the model first. That frees the adapter, so `Llama` must not.
            llm._model._exit_stack.callback(setattr, llm, "_lora_adapter", None)
        with holding(context):
            self._memory = context.memory
            model = llm.model
            if self._memory is None or context.params.embeddings or llama_cpp.llama_model_has_encoder(model):
                raise UsageError(
                    f"{llm.model_path} is an encoder or was opened for embeddings: it cannot generate."
                )
            self.n_ctx = llama_cpp.llama_n_ctx(context.ctx)
            if llm.metadata["general.architecture"] in _LEARNED_POSITIONS:
                self.n_ctx = min(self.n_ctx, llama_cpp.llama_model_n_ctx_train(model))
            self.n_batch = llama_cpp.llama_n_ubatch(context.ctx)  # So that a pass is never split.
            self.n_slots = llama_cpp.llama_n_seq_max(context.ctx)
            self.can_trim = not is_recurrent(llm)
            # On a CPU, attention skips other sequences' cells only in a pass where all add as many tokens.
            self.wants_even_passes = is_on_cpu(llm)
            self.full_speed = self.n_batch
            self._window = llama_cpp.llama_model_n_swa(model)
            self.needs_checkpoints = bool(self._window) or not self.can_trim
            self._n_vocab = llm.n_vocab()
            count = ctypes.c_int32()
            suppressed = llama_cpp.llama_vocab_get_suppress_tokens(llm._model.vocab, ctypes.pointer(count))
            self._suppressed = [suppressed[index] for index in range(count.value)] if suppressed else []
        self._held: list[list[int]] = [[] for _ in range(self.n_slots)]
        self._checkpoints = [Checkpoints()] * self.n_slots
        # For each slot, by the length at which a tile ends: how many more cells than positions it takes.
        self._surplus: list[dict[int, int]] = [{}] * self.n_slots
        self._batch = _Batch(self.n_batch, self.n_slots)
        self._closed = False
        self._unsure = False  # A call was interrupted, so the cache may differ from `_held`.

    @property
    def closed(self) -> bool:
        return self._closed or self._context.ctx is None

    @contextmanager
    def using(self) -> Iterator[None]:
        with holding(self._context):
            if self._closed:
                raise UsageError(CLOSED)
            unsure, self._unsure = self._unsure, True
            if unsure:
                self._reconcile()
            yield
            self._unsure = False

    def pass_costs(self) -> PassCosts | None:
        """Fine-tunes of one model have the same, so the file itself does not count."""
        llm, context = self._llm, self._context.params
        weights = llm._model.desc(), llm._model.size(), llm._model.n_params(), bool(llm.lora_path)
        settings = context.n_threads, context.n_threads_batch, context.flash_attn_type, context.type_k
        return measured_costs(self, weights, settings, _numbers(llm.model_params), _build())

    def identity(self) -> object:
        llm = self._llm
        model = Path(llm.model_path)
        split = re.search(r"-of-\d{5}\.gguf$", model.name)
        files = [*model.parent.glob(f"*{split[0]}")] if split else [model]
        files += [Path(llm.lora_path)] if llm.lora_path else []
        # Hashing gigabytes would take the time that the cache saves. No program can set a file's ctime back.
        stamps = sorted(
            (each.st_size, each.st_mtime_ns, each.st_ctime_ns, each.st_ino) for each in map(Path.stat, files)
        )
        settings = {
            name: value for name, value in _numbers(self._context.params).items() if name not in _ONLY_SPEED
        }
        return model.name, stamps, llm.lora_scale, llm.kv_overrides, settings, is_on_cpu(llm), _build()

    def save(self, slot: int, flags: int = 0) -> State | None:
        context = self._context.ctx
        with quiet(self._llm.verbose):
            state = np.empty(llama_cpp.llama_state_seq_get_size_ext(context, slot, flags), np.uint8)
            written = llama_cpp.llama_state_seq_get_data_ext(context, _bytes(state), len(state), slot, flags)
        return state if 0 < written == len(state) else None

    def restore(self, slot: int, tokens: list[int], state: State) -> None:
        self.trim(slot, 0)
        if not self._set_state(slot, state, 0):
            self.trim(slot, 0)
            return
        self._held[slot] = tokens
        if self.needs_checkpoints:
            self.checkpoint(slot)

    def _set_state(self, slot: int, state: State, flags: int) -> bool:
        with quiet(self._llm.verbose):
            read = llama_cpp.llama_state_seq_set_data_ext(
                self._context.ctx, _bytes(state), len(state), slot, flags
            )
        return bool(read == len(state))

    def held(self, slot: int) -> Sequence[int]:
        return self._held[slot]

    def resumable(self, slot: int, length: int) -> int:
        length = self._before_tile(slot, length)
        if length >= len(self._held[slot]) or self._can_cut(slot, length):
            return length
        return max(self._checkpoints[slot].upto(length), default=0)

    def trim(self, slot: int, length: int) -> None:
        length = self._before_tile(slot, length)
        checkpoints = self._checkpoints[slot] = self._checkpoints[slot].upto(length)
        needs_restoring = not self._can_cut(slot, length)
        length = max(checkpoints, default=0) if needs_restoring else length
        del self._held[slot][length:]
        self._surplus[slot] = {end: count for end, count in self._surplus[slot].items() if end <= length}
        is_sound = not (needs_restoring and length) or self._go_back(slot, checkpoints[length])
        if is_sound and llama_cpp.llama_memory_seq_rm(self._memory, slot, self._position(slot, length), -1):
            return
        if not length:
            raise GenerationError("llama.cpp could not empty a sequence's cache: load the model again.")
        self.trim(slot, 0)  # It will be read again.

    def copy(self, source: int, target: int, length: int) -> None:
        self.trim(target, 0)
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._surplus[target] = self._surplus[source]
        self._held[target], self._checkpoints[target] = self._held[source].copy(), self._checkpoints[source]
        self.trim(target, length)

    def checkpoint(self, slot: int) -> None:
        length = len(self._held[slot])
        if self._before_tile(slot, length) == length and (state := self.save(slot, _PARTIAL)) is not None:
            self._checkpoints[slot] = self._checkpoints[slot].adding(length, state)

    def _before_tile(self, slot: int, length: int) -> int:
        """`length`, or the start of the tile that it is inside: a cut goes by position, which cells share."""
        held = self._held[slot]
        last = held[length - 1] if 0 < length <= len(held) else None
        return length - (last.index + 1) % last.tile.size if isinstance(last, Cell) else length

    def _position(self, slot: int, length: int) -> int:
        """That of what follows the first `length` tokens, which must not end inside a tile."""
        surplus = self._surplus[slot]
        return length - sum(count for end, count in surplus.items() if end <= length) if surplus else length

    def _can_cut(self, slot: int, length: int) -> bool:
        """Whether dropping the tokens after `length` leaves all that the next one needs."""
        if not self.needs_checkpoints:
            return True
        position = self._position(slot, length)
        if position > llama_cpp.llama_memory_seq_pos_max(self._memory, slot):
            return True
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)  # A sliding window drops its start.
        return self.can_trim and 0 <= oldest <= max(0, position - self._window)

    def _go_back(self, slot: int, state: State) -> bool:
        """Takes a slot back to the checkpoint at which its `held` tokens end. False if there is no room."""
        tokens = self._held[slot]
        # A restored window takes cells of its own, and another slot's can be shared.
        for other, theirs in enumerate(self._held):
            if other != slot and theirs[: len(tokens)] == tokens and self._can_cut(other, len(tokens)):
                is_empty = llama_cpp.llama_memory_seq_rm(self._memory, slot, 0, -1)
                llama_cpp.llama_memory_seq_cp(self._memory, other, slot, -1, -1)
                return bool(is_empty)
        if self._set_state(slot, state, _PARTIAL):
            return True
        # Otherwise each row of a batch would count on it, and then read alone.
        self._checkpoints = [each.without(state) for each in self._checkpoints]
        return False

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        texts = [self._read_images(feed) if min(feed.tokens) < 0 else feed for feed in feeds]
        parts = [[feed for feed in texts if feed.tokens]]
        if self._window and not self.can_trim:  # llama.cpp would split it into even parts, unsafely.
            sizes = sorted({len(feed.tokens) for feed in parts[0]})
            parts = [[feed for feed in texts if len(feed.tokens) == size] for size in sizes]
        found: dict[int, Logits] = {}
        for part in filter(None, parts):
            rows = self._read_text(part)
            rows = rows.copy() if len(parts) > 1 else rows
            for feed in part:
                found[feed.slot], rows = rows[: len(feed.outputs)], rows[len(feed.outputs) :]
        return [found[feed.slot] if feed.tokens else self._logits(0) for feed in texts]

    def _read_text(self, feeds: Sequence[Feed]) -> Logits:
        """One pass, and the rows of all its outputs."""
        # llama.cpp may split an uneven pass into even parts. As it tries whether those fit, it can drop cells
        # that a window still needs, and no status says so.
        may_split = bool(self._window) and len({len(feed.tokens) for feed in feeds}) > 1
        size = self._size_of_windows() if may_split else None
        starts = [self._position(feed.slot, len(self._held[feed.slot])) for feed in feeds]
        had_room = self._decode(self._batch.of_text(feeds, starts), [feed.slot for feed in feeds])
        if may_split and (self._overran_a_window(feeds) if had_room else self._size_of_windows() != size):
            for slot in range(self.n_slots):  # Any of them may have holes now.
                self.trim(slot, 0)
            raise CacheFull
        if not had_room:
            raise CacheFull
        for feed in feeds:
            self._held[feed.slot] += feed.tokens
        return self._logits(sum(len(feed.outputs) for feed in feeds))

    def _read_images(self, feed: Feed) -> Feed:
        """Reads a feed up to its last cell, and returns the rest. No pass takes both tokens and cells."""
        slot, tokens, done = feed.slot, feed.tokens, 0
        for index, token in enumerate(tokens):
            if isinstance(token, Cell) and index >= done:
                if index > done:
                    self._read_text([Feed(slot, tokens[done:index], ())])
                done = index + self._read_tile(slot, token, tokens[index:])
        return Feed(slot, tokens[done:], [index - done for index in feed.outputs])

    def _read_tile(self, slot: int, first: Cell, tokens: Sequence[int]) -> int:
        """Reads the cells that `tokens` begin with, and says how many. Unless causal, a tile goes whole."""
        tile, held = first.tile, self._held[slot]
        cells = tokens[: tile.size - first.index] if tile.is_causal else first.image.cells(tile)
        start, part = len(held) - first.index, slice(first.index, first.index + len(cells))
        positions = tile.offsets[:, part].copy()
        positions[:3] += self._position(slot, start)
        llama_cpp.llama_set_causal_attn(self._context.ctx, tile.is_causal)
        try:
            if not self._decode(self._batch.of_image(slot, tile.embeddings[part], positions), [slot]):
                raise CacheFull
        finally:
            llama_cpp.llama_set_causal_attn(self._context.ctx, True)
        self._surplus[slot] = self._surplus[slot] | {start + tile.size: tile.size - tile.n_positions}
        held += cells
        if self.needs_checkpoints:  # Other questions about the image go on from here.
            self.checkpoint(slot)
        return len(cells)

    def _decode(self, batch: Any, slots: list[int]) -> bool:
        """False if the cache has no room."""
        with quiet(self._llm.verbose) as errors:
            status = llama_cpp.llama_decode(self._context.ctx, batch)
        if status not in (0, _NO_ROOM):
            for slot in slots:
                self.trim(slot, 0)
            raise GenerationError(f"llama.cpp could not run the model (status {status}): {' '.join(errors)}")
        return not status

    def close(self) -> None:
        with _lock_of(self._context):
            self._closed = True
            if self._owned is not None:
                self._owned.close()

    def _size_of_windows(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context.ctx, _ALL_SEQUENCES, _PARTIAL))

    def _overran_a_window(self, feeds: Sequence[Feed]) -> bool:
        """Whether the last pass took cells that its own first tokens could see. A whole pass never does."""
        oldest = (llama_cpp.llama_memory_seq_pos_min(self._memory, feed.slot) for feed in feeds)
        needed = (max(len(self._held[feed.slot]) - self._window + 1, 0) for feed in feeds)
        return any(map(operator.gt, oldest, needed))

    def _logits(self, count: int) -> Logits:
        if not count:
            return np.empty((0, self._n_vocab), np.float32)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._context.ctx).contents)
        floats: Any = (ctypes.c_float * (count * self._n_vocab)).from_address(address)
        rows: Logits = np.frombuffer(floats, np.float32).reshape(count, -1)
        if self._suppressed:
            rows[:, self._suppressed] = -np.inf
        return rows

    def _reconcile(self) -> None:
        for slot, tokens in enumerate(self._held):
            self.trim(slot, min(len(tokens), llama_cpp.llama_memory_seq_pos_max(self._memory, slot) + 1))


class BorrowedRuntime(LlamaRuntime):
    """A `Llama`'s own context. Its record of what is cached is kept true, so each side reuses the other's."""

    def __init__(self, llm: Llama) -> None:
        super().__init__(llm, llm._ctx)
        self._seen: object = None

    @contextmanager
    def using(self) -> Iterator[None]:
        llm = self._llm
        with super().using():
            if self._seen != self._fingerprint():
                self._held[0], self._checkpoints[0] = llm.input_ids[: llm.n_tokens].tolist(), Checkpoints()
                self._reconcile()
            self._seen = None
            try:
                yield
            finally:
                # With `logits_all` the owner keeps logits for each cached token, and we wrote none.
                llm.n_tokens = 0 if llm._logits_all else min(llm.n_tokens, len(self._held[0]))
                llm._requires_eval = True
            if llm._logits_all:
                llm.input_ids[0] = -1 - next(_stamps) % 2**31  # Whoever uses the cache next overwrites it.
            else:
                llm.input_ids[llm.n_tokens : len(self._held[0])] = self._held[0][llm.n_tokens :]
                llm.n_tokens = len(self._held[0])
            self._seen = self._fingerprint()

    def _fingerprint(self) -> object:
        """What changes when anyone else uses the cache."""
        llm, last = self._llm, llama_cpp.llama_memory_seq_pos_max(self._memory, 0)
        return llm.input_ids[: llm.n_tokens or 1].tobytes(), llm.n_tokens, last

    def trim(self, slot: int, length: int) -> None:
        self._llm.n_tokens = min(self._llm.n_tokens, self.resumable(slot, length))
        super().trim(slot, length)


class _Batch:
    """A `llama_batch` over numpy arrays, which fill faster and free themselves."""

    def __init__(self, size: int, n_slots: int) -> None:
        self._slots = np.arange(n_slots, dtype=np.int32)
        self._slot_addresses = [self._slots.ctypes.data + 4 * slot for slot in range(n_slots)]
        self._arrays: dict[str, Any] = {
            "token": np.zeros(size, np.int32),
            "pos": np.zeros(size, np.int32),
            "n_seq_id": np.ones(size, np.int32),
            "seq_id": np.zeros(size, np.uintp),
            "logits": np.zeros(size, np.int8),
        }
        self._text, self._image = llama_cpp.llama_batch(), llama_cpp.llama_batch()
        _point(self._text, **self._arrays)
        _point(self._image, **{name: self._arrays[name] for name in ("n_seq_id", "seq_id", "logits")})

    def of_text(self, feeds: Sequence[Feed], starts: list[int]) -> Any:
        columns: dict[str, list[int]] = {"token": [], "pos": [], "seq_id": [], "logits": []}
        for (slot, tokens, outputs), start in zip(feeds, starts, strict=True):
            columns["token"] += tokens
            columns["pos"] += range(start, start + len(tokens))
            columns["seq_id"] += [self._slot_addresses[slot]] * len(tokens)
            columns["logits"] += [index in outputs for index in range(len(tokens))]
        for name, values in columns.items():
            self._arrays[name][: len(values)] = values
        self._text.n_tokens = len(columns["token"])
        return self._text

    def of_image(self, slot: int, embeddings: np.ndarray, positions: np.ndarray) -> Any:
        """It points into both arrays, so the caller must keep them until the pass is over."""
        self._arrays["seq_id"][:], self._arrays["logits"][:] = self._slot_addresses[slot], False
        _point(self._image, embd=embeddings, pos=positions)
        self._image.n_tokens = len(embeddings)
        return self._image


def _point(struct: Any, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        setattr(struct, name, array.ctypes.data_as(type(getattr(struct, name))))


def _bytes(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _numbers(params: Any) -> dict[str, Any]:
    """The fields of one of llama.cpp's structs, without its pointers."""
    kinds = {name: kind for name, kind, *_ in params._fields_ if kind is not ctypes.c_void_p}
    return {name: value for name in kinds if isinstance(value := getattr(params, name), int | float)}


def _build() -> object:
    """This llama.cpp, and the kernels that it was compiled with."""
    return llama_cpp.__version__, llama_cpp.llama_version(), llama_cpp.llama_print_system_info()


def is_on_cpu(llm: Llama) -> bool:
    return not (llm.model_params.n_gpu_layers and llama_cpp.llama_supports_gpu_offload())


def is_recurrent(llm: Llama) -> bool:
    return bool(llm._is_recurrent or llm._is_hybrid)


@contextmanager
def holding(context: LlamaContext) -> Iterator[None]:
    """Keeps a context, and so its model, open and to ourselves."""
    with _lock_of(context):
        if context.ctx is None:
            raise UsageError(CLOSED)
        yield


def _lock_of(context: LlamaContext) -> threading.RLock:
    """One lock for all who borrow a context. Closing it from another thread waits for the pass in flight."""
    if context not in _locks and _locks.setdefault(context, lock := threading.RLock()) is lock:
        free = context._exit_stack.pop_all()

        def close() -> None:
            with lock:
                free.close()

        context._exit_stack.callback(close)
    return _locks[context]
