"""An image in a message: the forms that it may come in, and its pixels as a model should see them.

Only a `Path` is ever opened. A `str` is base64 or a data URL, so no JSON can name a file or an address.
"""

import base64
import hashlib
import io
import reprlib
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from bytegate.checks import require_extra
from bytegate_grammars import limits
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    import PIL.Image

# Pillow knows many more, and hands some of them to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_PART_TYPES = ("image", "image_url", "input_image")  # Anthropic's and transformers', and OpenAI's two.
# The longer side over the shorter, as in Qwen. Scaled down, a thinner image has no pixels.
_MOST_OBLONG = 200
_WHITE_16 = 2**16 - 1


def is_image(given: object) -> bool:
    """Whether this is a `Path` or a PIL image."""
    pil = sys.modules.get("PIL.Image")  # Nobody has such an image before that is imported.
    return isinstance(given, Path) or (pil is not None and isinstance(given, pil.Image))


def is_image_part(given: object) -> bool:
    """Whether this is a content part with an image, in OpenAI's or Anthropic's form."""
    return isinstance(given, Mapping) and given.get("type") in _PART_TYPES and "role" not in given


class Image:
    """A PIL image or a file's bytes. It is decoded only if the model has not seen it lately."""

    def __init__(self, given: Any, place: str) -> None:
        """`given` is a PIL image, a `Path`, bytes, base64, a data URL, or a content part that holds one."""
        self.place = f"{place} ({given})" if isinstance(given, Path) else place
        # It stands for the image in a message's text. It is random, so no user's words can spell it.
        self.placeholder = f"Image{secrets.token_hex(16)}"
        self._source = _source(given, place)

    @cached_property
    def digest(self) -> bytes:
        if isinstance(self._source, bytes):
            return hashlib.sha256(self._source).digest()
        pixels = self.pixels()
        return hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).digest()

    def pixels(self) -> "PIL.Image.Image":
        """In RGB, turned as its EXIF says, and on white where it is transparent."""
        require_extra("images", "PIL")
        import PIL.Image
        import PIL.ImageOps

        try:
            image = self._opened()
            _check(image)
            image = image.copy()
            with suppress(Exception):  # Pillow turns it, and may then fail to rewrite a camera's faulty tags.
                PIL.ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Pillow would make all above 255 white.
                shades = np.array(image)
                shades[shades == image.info.get("transparency", _WHITE_16)] = _WHITE_16
                image = PIL.Image.fromarray((shades >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = PIL.Image.new("RGBA", image.size, "white")
                image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")
        except PIL.UnidentifiedImageError:
            raise UsageError(f"{self.place} is no image: pass one of {', '.join(FORMATS)}.") from None
        except Exception as error:  # A decoder fails on a broken file in any way.
            # Where Pillow finds the file closed, it fails without a word.
            reason = str(error).rstrip(".") or "its file is closed: call its load() first, or pass its Path"
            raise UsageError(f"The image at {self.place} cannot be read: {reason}.") from None

    def _opened(self) -> "PIL.Image.Image":
        import PIL.Image

        if not isinstance(self._source, bytes):
            return self._source
        image = PIL.Image.open(io.BytesIO(self._source), formats=FORMATS)
        if getattr(image, "is_animated", False) and image.format != "MPO":  # That is a photo and its preview.
            raise ValueError("it has several pages or frames: pass each as an image of its own")
        return image


class ImageReader(Protocol):
    """What a chat format needs of a model that reads images."""

    def tokenize(self, image: Image) -> list[int]: ...

    def follows_sketches(self) -> bool:
        """Whether a sketch of a JSON answer helps it with an image."""


def _check(image: "PIL.Image.Image") -> None:
    """By its header alone, before any pixel is decoded."""
    size = f"it has {image.width:,} by {image.height:,} pixels"
    if not 0 < image.width * image.height <= limits.IMAGE_PIXELS:
        raise ValueError(f"{size}: scale it to between 1 and {limits.IMAGE_PIXELS:,} in all")
    if max(image.size) > _MOST_OBLONG * min(image.size):
        raise ValueError(f"{size}, which is too narrow: crop it or cut it into parts")
    if image.mode in ("I", "F"):
        raise ValueError(f"its mode {image.mode} does not say which value is white: convert it to RGB")


def _source(given: Any, place: str) -> "bytes | PIL.Image.Image":
    found = given
    for key in ("image_url", "source", "image", "url", "data"):  # From a part's outside to its inside.
        if isinstance(found, Mapping) and found.get(key) is not None:
            found = found[key]
    if isinstance(found, Path):
        try:
            return found.read_bytes()
        except OSError as error:
            raise UsageError(f"{place} is {found}, which cannot be read: {error.strerror}.") from None
    if isinstance(found, bytes | bytearray | memoryview):
        return bytes(found)
    if is_image(found):
        return found  # type: ignore[no-any-return]
    try:
        encoded = found.partition(";base64,")[2] if found.startswith("data:") else found
        if data := base64.b64decode("".join(encoded.split()), validate=True):
            return data
    except (AttributeError, ValueError):
        pass
    raise UsageError(
        f"{place} has {reprlib.repr(found)} for an image, and no URL or file name is opened: pass the image "
        "itself, as base64 or data:image/png;base64,... (in Python, also a pathlib.Path or a PIL image)."
    )
