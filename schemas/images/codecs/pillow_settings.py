"""Keeps results independent of Pillow's global settings, which belong to the program that imports tfshard.

The settings are read, and never written. Where one would change a result, a codec raises `PillowSettingError`, and
`call_with_fallback` repeats the call in a subprocess that has its own Pillow. With Pillow's defaults, that happens only
above its pixel limit: for a TIFF of over 89 megapixels, for example, or an AVIF of over 44.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from PIL import Image, ImageFile

from schemas.errors import BadImage, RejectionCode, TfshardError
from schemas.images import limits

PIXEL_LIMIT_SETTING = "PIL.Image.MAX_IMAGE_PIXELS"
_TRUNCATION_SETTING = "PIL.ImageFile.LOAD_TRUNCATED_IMAGES"
_STRICT_DECODERS = {"libtiff", "ppm", "ppm_plain", "bmp_rle"}  # they raise errors despite LOAD_TRUNCATED_IMAGES
_BUFFER_DECODERS = {"raw", "zip", "gif", "packbits"}  # `Image.frombytes` can run them
_SUBPROCESS_SCRIPT = f"from {__name__} import _serve_call; _serve_call()"


class PillowSettingError(Exception):
    """The global `setting` would change the result for a file. `pixel_count` is 0 if the image's size is unknown."""

    def __init__(self, setting: str, pixel_count: int = 0) -> None:
        super().__init__(setting, pixel_count)
        self.setting = setting
        self.pixel_count = pixel_count


def check_pixel_limit(height: int, width: int, min_limit: int = 0) -> None:
    """Raises `PillowSettingError` if `MAX_IMAGE_PIXELS` is below the image's pixel count or below `min_limit`."""
    pixel_limit = Image.MAX_IMAGE_PIXELS
    if pixel_limit is not None and pixel_limit < max(height * width, min_limit):
        limits.check_source_size(height, width)  # a decompression bomb needs no subprocess to be rejected
        raise PillowSettingError(PIXEL_LIMIT_SETTING, height * width)


def load_strictly(image: Any, trailer_size: int = 0) -> None:
    """Decodes an opened Pillow image. Never fills in missing pixels, even if `LOAD_TRUNCATED_IMAGES` is set.

    `trailer_size` is the number of bytes at the end of the file that are not input for the decoder.
    """
    if ImageFile.LOAD_TRUNCATED_IMAGES and not _has_only_valid_tiles(image, trailer_size):
        raise PillowSettingError(_TRUNCATION_SETTING, image.height * image.width)
    image.load()


def _has_only_valid_tiles(image: Any, trailer_size: int) -> bool:
    """Returns whether it is certain that `image.load()` will hide no decoder error.

    `Image.frombytes` runs the same decoders as `load`, but reports their errors whatever the settings.
    """
    for tile in getattr(image, "tile", ()):
        if tile.codec_name in _STRICT_DECODERS:
            continue
        if tile.codec_name not in _BUFFER_DECODERS:
            return False
        file_data = memoryview(image.fp.getvalue())
        tile_data: Any = file_data[tile.offset : len(file_data) - trailer_size]
        left, top, right, bottom = tile.extents or (0, 0, *image.size)
        try:
            Image.frombytes(image.mode, (right - left, bottom - top), tile_data, tile.codec_name, tile.args)
        except ValueError, OSError:
            return False
    return True


def call_with_fallback[Result](function: Callable[..., Result], *arguments: Any, reserve_memory: bool) -> Result:
    """Returns `function(*arguments)`, computed in a subprocess if it raises `PillowSettingError` in this one.

    With `reserve_memory`, the subprocess counts against the memory budget. The caller must then hold no reservation.
    """
    try:
        return function(*arguments)
    except PillowSettingError as error:
        setting = error.setting
        pixel_count = error.pixel_count
    with limits.reserve_memory(pixel_count) if reserve_memory else nullcontext():
        return _call_in_subprocess(function, arguments, setting)


def _call_in_subprocess(function: Callable[..., Any], arguments: tuple[Any, ...], setting: str) -> Any:
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-W", "ignore", "-c", _SUBPROCESS_SCRIPT],
            input=pickle.dumps((function, arguments)),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    except OSError as error:
        raise _create_fallback_error(setting, str(error)) from None
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _create_fallback_error(setting, last_line or f"exit status {process.returncode}")
    result = pickle.loads(process.stdout)
    if isinstance(result, PillowSettingError):
        if result.setting != PIXEL_LIMIT_SETTING:  # a `sitecustomize` module can set it in every process
            raise _create_fallback_error(result.setting, "the setting applies there too")
        raise BadImage(f"is above the limit of {limits.MAX_PIXELS // 10**6} megapixels", RejectionCode.TOO_LARGE)
    if isinstance(result, Exception):
        raise result
    return result


def _create_fallback_error(setting: str, cause: str) -> TfshardError:
    return TfshardError(
        f"An image cannot be decoded in this process because of {setting}, and decoding it in a subprocess failed "
        f"({cause}). Fix that cause or change the setting, then run the command again.",
        "pillow_setting_conflict",
    )


def _serve_call() -> None:
    """The subprocess's entry point: reads a pickled call from stdin, and writes its result or error to stdout."""
    # `limits.check_source_size` is the limit that counts. Pillow's must lie above it, and allows an AVIF only half.
    Image.MAX_IMAGE_PIXELS = 2 * limits.MAX_PIXELS
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        result = function(*arguments)
    except (TfshardError, MemoryError, PillowSettingError) as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
