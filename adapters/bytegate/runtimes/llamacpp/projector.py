"""A vision model's projector, which turns an image into embeddings that stand in a prompt as tokens do.

In a prompt, each embedding is a `Cell`: a negative id that follows from the image's hash. So the scheduler
shares and cuts prompts with images as it does any other, and no image matches another.

    [..., <start_of_image>, -8361..., -2047..., ..., <end_of_image>, ...]
"""

import ctypes
import hashlib
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from bytegate.decoding.runtime import CLOSED
from bytegate.runtimes.llamacpp.runtime import Cell, Tile
from bytegate.vocab.llamacpp import quiet
from bytegate_grammars.errors import GenerationError, Option, UsageError

# Those that the tests compare with llama.cpp's own loop. Others place or number their images in other ways.
KINDS = {
    "idefics3": "SmolVLM",
    "gemma3": "Gemma 3",
    "qwen2vl_merger": "Qwen2-VL",
    "qwen2.5vl_merger": "Qwen2.5-VL",
    "qwen3vl_merger": "Qwen3-VL and Qwen3.5",
}
_KIND = re.compile(rb"clip\.(?:vision\.)?projector_type\x08\0{3}(.)\0{7}", re.DOTALL)  # Then comes its name.
_HEADER_BYTES = 2**20  # A projector has no vocabulary, so its metadata is far shorter.
_CACHE_BYTES = 2**28  # About a hundred images for Gemma 3 or SmolVLM.


class Pixels(Protocol):
    """What the projector needs of an image in a message."""

    place: str

    @property
    def digest(self) -> bytes: ...
    def pixels(self) -> Any: ...


class _TokenizedImage:
    """An image's tiles, between the tokens with which its model marks them."""

    def __init__(self, digest: bytes, parts: list[list[int] | Tile]) -> None:
        self.digest, self._parts = digest, parts
        self.tiles = [part for part in parts if isinstance(part, Tile)]
        self.size = sum(tile.size for tile in self.tiles)

    def ids(self) -> list[int]:
        return [
            each for part in self._parts for each in (self.cells(part) if isinstance(part, Tile) else part)
        ]

    def cells(self, tile: Tile) -> list[int]:
        """Made anew each time, since each holds this object, and a cycle would keep its embeddings."""
        hashed = hashlib.shake_256(b"%b%d" % (self.digest, self.tiles.index(tile))).digest(8 * tile.size)
        cells = [Cell(min(number, ~number)) for number in np.frombuffer(hashed, np.int64).tolist()]
        for index, cell in enumerate(cells):
            cell.tile, cell.index, cell.image = tile, index, self
        return [*cells]


class Projector:
    """It has locks of its own, so the model goes on with other requests while an image is encoded."""

    def __init__(self, path: str, llm: llama_cpp.Llama, n_batch: int, max_tokens: int | None) -> None:
        # SmolVLM copies a sketch's first options, whatever the image shows.
        self.follows_sketches = _kind(path) != "idefics3"
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads = bool(llm.model_params.n_gpu_layers), llm.n_threads_batch
        params.print_timings = params.warmup = False
        params.image_max_tokens = max_tokens or -1
        with quiet(llm.verbose) as errors:
            _log_as_llama_cpp_does()
            context = mtmd.mtmd_init_from_file(path.encode(), llm.model, params)
        if not context:
            fix = ": pass the one that was made for this model as "
            raise UsageError(
                [f"llama.cpp cannot load {path} ({' '.join(errors)}){fix}", Option("mmproj"), "."]
            )
        self._context, self._llm, self._n_batch = context, llm, n_batch
        self._free = weakref.finalize(self, mtmd.mtmd_free, context)
        self._width = llama_cpp.llama_model_n_embd_inp(llm.model)
        self._alive = weakref.WeakValueDictionary[bytes, _TokenizedImage]()
        self._recent = OrderedDict[bytes, _TokenizedImage]()  # It keeps them alive. The oldest is first.
        self._unencoded = weakref.WeakKeyDictionary[Tile, Any]()  # Its scaled pixels, and what frees them.
        self._tokenizing, self._encoding, self._remembering = (threading.Lock() for _ in range(3))

    def tokenize(self, image: Pixels) -> list[int]:
        """The ids that stand for `image`. The slow part is left to `encode`, in case they do not fit."""
        digest = image.digest
        if (found := self._alive.get(digest)) is None:
            with self._tokenizing:
                found = self._alive.get(digest) or _TokenizedImage(digest, self._split(image))
                self._alive[digest] = found
        return found.ids()

    def encode(self, prompt: Iterable[int], is_cancelled: Callable[[], bool]) -> None:
        """Computes the embeddings that the prompt's cells still lack, until nobody wants them."""
        for image in dict.fromkeys(cell.image for cell in prompt if isinstance(cell, Cell)):
            for tile in image.tiles:
                if tile.embeddings is None:  # Asked first, so that a known image waits for no other.
                    self._encode(tile, is_cancelled)
            self._remember(image)

    def close(self) -> None:
        with self._encoding, self._tokenizing, self._remembering:
            self._recent.clear()
            self._free()

    def _split(self, image: Pixels) -> list[list[int] | Tile]:
        if not self._free.alive:
            raise UsageError(CLOSED)
        pixels, marker = image.pixels(), mtmd.mtmd_default_marker()
        data: Any = np.asarray(pixels).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap: Any = mtmd.mtmd_bitmap_init(*pixels.size, data)
        chunks: Any = mtmd.mtmd_input_chunks_init()
        try:
            text: Any = ctypes.pointer(mtmd.mtmd_input_text(marker, len(marker), False, True))
            with quiet(self._llm.verbose) as errors:
                failed = mtmd.mtmd_tokenize(self._context, chunks, text, (ctypes.c_void_p * 1)(bitmap), 1)
            if failed:
                raise UsageError(f"llama.cpp cannot read the image at {image.place}: {' '.join(errors)}")
            indexes = range(mtmd.mtmd_input_chunks_size(chunks))
            return [self._part(mtmd.mtmd_input_chunks_get(chunks, index)) for index in indexes]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _part(self, chunk: Any) -> list[int] | Tile:
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            count = ctypes.c_size_t()
            found: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
            tokens: list[int] = found[: count.value]
            if min(tokens) < 0:
                fix = "The model lacks the tokens with which its projector marks an image: pass its own as "
                raise UsageError([fix, Option("mmproj"), "."])
            return tokens
        size: int = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        offsets = np.arange(size, dtype=np.int32)[None]
        if mtmd.mtmd_decode_use_mrope(self._context):
            places: Any = (mtmd.mtmd_decoder_pos * size)()
            image: Any = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
            mtmd.mtmd_helper_image_get_decoder_pos(image, 0, places)
            time, column, row, unused = np.frombuffer(places, np.int32).reshape(-1, 4).T
            offsets = np.stack([time, row, column, unused])
        is_causal = not mtmd.mtmd_decode_use_non_causal(self._context, chunk)
        tile = Tile(size, mtmd.mtmd_input_chunk_get_n_pos(chunk), offsets, is_causal)
        if not tile.is_causal and tile.size > self._n_batch:
            problem = (
                f"This model must read an image's {tile.size} tokens in one pass: load it with at least "
            )
            raise UsageError([problem, Option("n_batch", tile.size), "."])
        copy: Any = mtmd.mtmd_input_chunk_copy(chunk)
        self._unencoded[tile] = copy, weakref.finalize(tile, mtmd.mtmd_input_chunk_free, copy)
        return tile

    def _encode(self, tile: Tile, is_cancelled: Callable[[], bool]) -> None:
        with self._encoding, quiet(self._llm.verbose) as errors:
            if not self._free.alive:
                raise UsageError(CLOSED)
            if tile.embeddings is not None or is_cancelled():  # Either may have come with the wait.
                return
            chunk, free_chunk = self._unencoded[tile]
            if mtmd.mtmd_encode_chunk(self._context, chunk):
                raise GenerationError(f"llama.cpp could not encode an image: {' '.join(errors)}")
            rows = mtmd.mtmd_get_output_embd(self._context)
            tile.embeddings = np.ctypeslib.as_array(rows, (tile.size, self._width)).copy()
            free_chunk()

    def _remember(self, image: _TokenizedImage) -> None:
        with self._remembering:
            self._recent[image.digest] = image
            self._recent.move_to_end(image.digest)
            while sum(each.size for each in self._recent.values()) * 4 * self._width > _CACHE_BYTES:
                self._recent.popitem(last=False)


def _kind(path: str) -> str:
    """Raises unless the file is a projector of one of the `KINDS`."""
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError as error:
        raise UsageError([Option("mmproj"), f" is {path}, which cannot be read: {error.strerror}."]) from None
    if not (found := _KIND.search(header)):
        raise UsageError([Option("mmproj"), f" is {path}, which is no projector: pass an mmproj-*.gguf."])
    kind = header[found.end() :][: ord(found[1])].decode(errors="replace")
    if kind not in KINDS:
        known = ", ".join(KINDS.values())
        raise UsageError([Option("mmproj"), f" is a {kind!r} projector: use a model among {known}."])
    return kind


def _log_as_llama_cpp_does() -> None:
    """libmtmd has a log of its own, which would write to the terminal."""
    callback, data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.byref(callback), ctypes.byref(data))
    mtmd.mtmd_log_set(callback, data)
