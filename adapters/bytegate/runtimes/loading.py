"""What `load` does: it tells what a source is, and opens its runtime, its vocabulary and its projector."""

import copy
import os
import re
import threading
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bytegate.checks import check_counts, out_of_range, require_extra, require_llama_cpp, require_release
from bytegate.decoding.runtime import CLOSED, Runtime
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import FOR_IMAGES, is_llama, is_mlx, vocabulary_of
from bytegate.vocab.files import HUB_ID, take_hub_options
from bytegate_grammars.errors import Option, UsageError

if TYPE_CHECKING:
    from bytegate.runtimes.llamacpp.projector import Pixels, Projector

_VISION_OPTION = re.compile("clip_model|mmproj|image|pixel|^vision|^processor")  # Ours, and other libraries'.


class Vision:
    """A model's projector, opened when it is first needed, so that text alone never downloads or loads it."""

    def __init__(self, open_projector: "Callable[[], Projector]") -> None:
        self._open, self._lock = open_projector, threading.Lock()
        self._projector: Projector | None = None
        self._failure: UsageError | None = None

    def projector(self) -> "Projector":
        with self._lock:
            if self._failure:
                raise copy.copy(self._failure)
            try:
                self._projector = self._projector or self._open()
            except UsageError as error:
                self._failure = copy.copy(error)
                raise
            return self._projector

    def follows_sketches(self) -> bool:
        return self.projector().follows_sketches

    def tokenize(self, image: "Pixels") -> list[int]:
        try:
            return self.projector().tokenize(image)
        except UsageError as error:
            error.parameter = "messages"
            raise

    def encode(self, prompt: Iterable[int], is_cancelled: Callable[[], bool]) -> None:
        if self._projector:
            self._projector.encode(prompt, is_cancelled)

    def close(self) -> None:
        with self._lock:
            self._failure = UsageError(CLOSED)
            if self._projector:
                self._projector.close()


class Opened(NamedTuple):
    runtime: Runtime
    vocab: Vocabulary
    batch_runtime: Callable[[], Runtime] | None = None  # Makes one, if the first has only one slot.
    vision: Vision | None = None


def open_model(source: Any, tokenizer: Any, options: dict[str, Any]) -> Opened:
    if isinstance(source, str | os.PathLike):
        given, source = source, os.path.expanduser(source)
        if found := _find_gguf(given, options):
            return _open_gguf(*found, tokenizer, **options)
    _refuse_vision_options(options)
    if is_llama(source):
        return _borrow_llama(source, tokenizer, **options)
    if not (isinstance(source, str) or is_mlx(source) or hasattr(source, "generation_config")):
        raise UsageError(
            f"Cannot load a {type(source).__name__}: "
            "pass a path, a hub id, a llama_cpp.Llama, or a model of transformers or mlx-lm."
        )
    if _is_for_mlx(source):
        require_extra("mlx", "mlx_lm")
        from bytegate.runtimes.mlx import open_mlx

        return Opened(*open_mlx(source, tokenizer, **options))
    if not (find_spec("torch") and find_spec("transformers")):
        raise UsageError(
            f"{source} is no GGUF file, so it needs transformers and torch: install bytegate's "
            "[transformers] extra, or name a file, as in 'org/repo:file.gguf'."
        )
    require_release("transformers", "transformers", "transformers")
    from bytegate.runtimes.transformers import open_transformers

    return Opened(*open_transformers(source, tokenizer, **options))


def _refuse_vision_options(options: dict[str, Any]) -> None:
    for name in filter(_VISION_OPTION.search, options):
        if options[name] is not None:
            raise UsageError(f"{name}= is for a vision model, and has no effect here. {FOR_IMAGES}")
    for name in ("mmproj", "image_max_tokens"):
        options.pop(name, None)


def _is_for_mlx(source: Any) -> bool:
    """mlx-lm reads transformers' files too, but not the other way round."""
    if not isinstance(source, str):
        return is_mlx(source)
    if find_spec("mlx_lm") and not find_spec("torch"):
        return True
    if not os.path.isdir(source):
        return "mlx" in re.split(r"[\W_]", source.lower())
    for path in sorted(Path(source).glob("*.safetensors"))[:1]:
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), 2**24))
        return b'"format":"mlx"' in header
    return False


def _borrow_llama(llm: Any, tokenizer: Any, parallel: int | None = None, **options: Any) -> Opened:
    from bytegate.runtimes.llamacpp.opening import second_runtime
    from bytegate.runtimes.llamacpp.runtime import BorrowedRuntime

    if options:
        raise UsageError(f"This Llama is open already: pass {', '.join(options)} to Llama(...) instead.")
    runtime = BorrowedRuntime(llm)
    batch_runtime = None if parallel == 1 else lambda: second_runtime(llm, parallel)
    return Opened(runtime, vocabulary_of(llm, tokenizer), batch_runtime)


class _Place(NamedTuple):
    """A folder, or a repository on the hub, in which a model's other files lie."""

    name: str
    download: dict[str, Any] | None = None  # The hub's options, for a repository.

    def ggufs(self, projectors: bool) -> list[str]:
        """The names of its projectors, or else of its models."""
        if self.download is None:
            names = os.listdir(self.name)
        else:
            from huggingface_hub import list_repo_files

            access = {key: self.download[key] for key in self.download.keys() & {"revision", "token"}}
            try:
                names = [] if self.download.get("local_files_only") else list_repo_files(self.name, **access)
            except Exception as error:
                problem = f"Cannot list the files of {self.name} ({error}): name its projector as "
                raise UsageError([problem, Option("mmproj"), "."]) from error
        return sorted(
            name for name in names if name.endswith(".gguf") and ("mmproj" in name.lower()) == projectors
        )

    def path_of(self, name: str) -> str:
        if self.download is None:
            return os.path.join(self.name, name)
        require_llama_cpp()  # Before gigabytes are downloaded.
        from huggingface_hub import hf_hub_download

        parts = [name]
        if split := re.fullmatch(r"(.+)-\d{5}-of-(\d{5})\.gguf", name):  # llama.cpp finds the others itself.
            parts = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
        try:
            return str(min(hf_hub_download(self.name, part, **self.download) for part in parts))
        except Exception as error:
            raise UsageError(f"Cannot download {name} from {self.name}: {error}") from error


def _find_gguf(source: str | os.PathLike[str], options: dict[str, Any]) -> tuple[str, _Place | None] | None:
    """The file's path and the place that was named for it, or None for a model of another library."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        if Path(path, "config.json").exists():
            return None
        folder = _Place(os.path.abspath(path))
        if len(models := folder.ggufs(projectors=False)) != 1:
            raise UsageError(
                f"{path} holds no transformers model, and these GGUF files: {models}. Name one file."
            )
        return folder.path_of(models[0]), folder
    if os.path.exists(path):
        return path, None
    hub = HUB_ID.fullmatch(path) if isinstance(source, str) else None
    if hub is None or hub["repo"].lower().endswith(".gguf"):
        raise UsageError(
            f"There is no file {path!r}: check the path, or use 'org/repo:file.gguf' for the hub."
        )
    if not hub["file"]:
        return None
    repository = _Place(hub["repo"], take_hub_options(options))
    return repository.path_of(hub["file"]), repository


def _open_gguf(
    path: str,
    place: _Place | None,
    tokenizer: Any,
    /,
    mmproj: str | os.PathLike[str] | None = None,
    image_max_tokens: int | None = None,
    **options: Any,
) -> Opened:
    from bytegate.runtimes.llamacpp.opening import open_gguf

    _refuse_vision_options(options)
    check_counts(image_max_tokens=image_max_tokens)
    named = None if mmproj is None else _named_projector(mmproj, place)
    llm, runtime = open_gguf(path, **options)

    def open_projector() -> "Projector":
        from bytegate.runtimes.llamacpp.projector import Projector

        return Projector(named or _only_projector(path, place), llm, runtime.n_batch, image_max_tokens)

    vision = Vision(open_projector)
    try:
        if named:
            vision.projector()
        return Opened(runtime, vocabulary_of(llm, tokenizer), vision=vision)
    except BaseException:
        runtime.close()
        raise


def _named_projector(given: Any, place: _Place | None) -> str:
    """`given` is a path, a file on the hub, or the name of one beside the model."""
    if not isinstance(given, str | os.PathLike):
        raise out_of_range("mmproj", given, "the path of a projector's GGUF file")
    path = os.path.expanduser(given)
    if os.path.exists(path):
        return path
    if (hub := HUB_ID.fullmatch(path)) and hub["file"]:
        path = hub["file"]
        if place is None or place.name != hub["repo"]:
            place = _Place(hub["repo"], {})
    return place.path_of(path) if place else path


def _only_projector(model: str, place: _Place | None) -> str:
    """One that has been downloaded before needs no network."""
    names: list[str] = []
    for each in (_Place(os.path.dirname(model)), place) if place else ():
        if len(names := each.ggufs(projectors=True)) == 1:
            return each.path_of(names[0])
    wanted = f"one of {names}" if names else "its projector"
    problem = f"This model reads only text as it was loaded. For images, pass {wanted} as "
    raise UsageError([problem, Option("mmproj"), "."])
