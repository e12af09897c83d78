"""Renders records with their masks or boxes overlaid, for `show` and for the HTML report of `inspect`."""

import colorsys
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from readers import targets
from readers.dataset import Dataset, DatasetLocation
from readers.decoding import RecordDecoder, get_stored_intensity_range
from readers.numpy_reader import Record, Records
from schemas.errors import check_integer
from schemas.features.base import Feature, GeometryKind
from schemas.images.masks import IGNORE_INDEX
from schemas.manifest import Manifest

type Color = tuple[int, int, int]

_HUE_STEP = (5**0.5 - 1) / 2  # the golden ratio keeps the hues of consecutive classes far apart
_MASK_OPACITY = 0.45
_MAX_NAMED_CLASSES = 4  # with more classes in an image, their names would hide the objects

# Lengths in pixels
_TILE_SIDE = 224
_TILE_GAP = 6
_CAPTION_HEIGHT = 22
_CAPTION_FONT_SIZE = 14
_CLASS_NAME_HEIGHT = 14
_CLASS_NAME_FONT_SIZE = 11


class DisplayRange(NamedTuple):
    """The stored values that are displayed as black and as white."""

    black: float
    white: float

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> DisplayRange:
        """16-bit images seldom fill their range and would look black, so they use the range of their values."""
        intensity_range = get_stored_intensity_range(manifest)
        if intensity_range and manifest.dtype != "uint16":
            return cls(*intensity_range)
        return cls(*manifest.value_range)

    def to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        """Maps HWC pixels to uint8. Keeps the first three channels, or only the first if there are fewer."""
        channel_count = 3 if pixels.shape[2] >= 3 else 1
        factor = 255 / (self.white - self.black or 1)
        values = (pixels[..., :channel_count] - float(self.black)) * factor
        return np.clip(values + 0.5, 0, 255).astype(np.uint8)


def show(dataset: DatasetLocation, split: str = "train", *, n: int = 9) -> Image.Image:
    """Returns a grid of the first `n` records of a split, with their targets.

    A notebook displays the result. Elsewhere, call its `save` method.
    """
    check_integer("n", n, 1, 1024)
    opened_dataset = Dataset.open(dataset)
    manifest = opened_dataset.manifest
    records = Records(opened_dataset, split, RecordDecoder.from_manifest(manifest))
    tiles = [_draw_tile(records[index], manifest) for index in range(min(n, len(records)))]

    column_count = math.ceil(math.sqrt(len(tiles)))
    row_count = math.ceil(len(tiles) / column_count)
    cell_width = _TILE_SIDE + _TILE_GAP
    cell_height = _TILE_SIDE + _CAPTION_HEIGHT + _TILE_GAP
    grid = Image.new("RGB", (column_count * cell_width + _TILE_GAP, row_count * cell_height + _TILE_GAP), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        grid.paste(tile, (_TILE_GAP + column * cell_width, _TILE_GAP + row * cell_height))
    return grid


def draw_record(pixels: np.ndarray, target_value: Any, manifest: Manifest, longer_side: int) -> Image.Image:
    """Returns `pixels` as an RGB image, resized to `longer_side`, with the mask or boxes of `target_value` overlaid."""
    display_pixels = DisplayRange.from_manifest(manifest).to_uint8(pixels)
    image = Image.fromarray(display_pixels if display_pixels.shape[2] == 3 else display_pixels[..., 0]).convert("RGB")
    zoom = longer_side / max(image.size)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    # Nearest-neighbour resampling keeps the pixels of a tiny image distinct.
    image = image.resize((width, height), Image.Resampling.NEAREST if zoom >= 2 else Image.Resampling.BILINEAR)

    target = manifest.schema.target
    fields = targets.get_output_fields(target)
    values = targets.flatten_fields(target, target_value)
    for field in fields:
        match field.geometry_kind:
            case GeometryKind.RASTER:
                _draw_mask(image, values[field.key], target)
            case GeometryKind.BOXES:
                instance_fields = targets.get_instance_fields(field, fields)
                label_field = next(other for other in instance_fields if other.class_count is not None)
                _draw_boxes(image, values[field.key] * zoom, values[label_field.key].tolist(), target)
    return image


def get_class_color(target: Feature, label: int) -> Color | None:
    """Returns the overlay color of a class, or None if it has no overlay.

    Class 0 of a mask has none, because it is usually the background.
    """
    if not targets.is_spatial(target):
        return None
    if label in (0, IGNORE_INDEX) and targets.has_geometry(target, GeometryKind.RASTER):
        return None
    hue = label * _HUE_STEP % 1
    saturation = 0.7 - 0.25 * (label // 8 % 2)  # alternates every 8 classes, where similar hues recur
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _draw_mask(image: Image.Image, mask: np.ndarray, target: Feature) -> None:
    """Draws each class as a translucent fill with an opaque outline."""
    mask_image = Image.fromarray(mask[..., 0].astype(np.uint8))
    labels = np.asarray(mask_image.resize(image.size, Image.Resampling.NEAREST))
    padded_labels = np.pad(labels, 1, "edge")
    neighbours = [padded_labels[:-2, 1:-1], padded_labels[2:, 1:-1], padded_labels[1:-1, :-2], padded_labels[1:-1, 2:]]
    is_outline = (np.stack(neighbours) != labels).any(axis=0)
    alpha = np.where(is_outline, 255, round(255 * _MASK_OPACITY)).astype(np.uint8)
    for label in np.unique(labels).tolist():
        if class_color := get_class_color(target, label):
            image.paste(class_color, mask=Image.fromarray(alpha * (labels == label)))


def _draw_boxes(image: Image.Image, boxes: np.ndarray, labels: Sequence[int], target: Feature) -> None:
    """Draws every box. Only the first box of each class gets its name, so that a crowded image stays visible."""
    draw = ImageDraw.Draw(image)
    pixel_boxes = boxes.round().tolist()
    for (left, top, right, bottom), label in zip(pixel_boxes, labels, strict=True):
        draw.rectangle(
            (left, top, max(left, right - 1), max(top, bottom - 1)), outline=get_class_color(target, label), width=2
        )

    distinct_labels = dict.fromkeys(labels)
    if len(distinct_labels) > _MAX_NAMED_CLASSES:
        return
    font = _load_font(_CLASS_NAME_FONT_SIZE)
    for label in distinct_labels:
        class_name = target.classes[label]
        box_left, box_top, _, _ = pixel_boxes[labels.index(label)]
        width = font.getlength(class_name) + 4
        left = max(0, min(box_left, image.width - width))
        top = max(0, box_top - _CLASS_NAME_HEIGHT)
        draw.rectangle((left, top, left + width, top + _CLASS_NAME_HEIGHT - 1), get_class_color(target, label))
        draw.text((left + 2, top), class_name, "black", font)


def _draw_tile(record: Record, manifest: Manifest) -> Image.Image:
    """Returns one cell of the grid: the record's image above its caption."""
    image = draw_record(record.image, record.label, manifest, _TILE_SIDE)
    tile = Image.new("RGB", (_TILE_SIDE, _TILE_SIDE + _CAPTION_HEIGHT), "white")
    tile.paste(image, ((_TILE_SIDE - image.width) // 2, _TILE_SIDE - image.height))
    caption = _format_caption(record, manifest.schema.target)
    ImageDraw.Draw(tile).text((2, _TILE_SIDE + 3), caption, "black", _load_font(_CAPTION_FONT_SIZE))
    return tile


def _format_caption(record: Record, target: Feature) -> str:
    """Returns the target as text, truncated to the tile's width. A record without a target also gets its id."""
    caption = target.format_value(record.label)
    if not target.compute_stats([record.label]).known:
        caption += f": {record.id}"
    caption = caption[:_TILE_SIDE]  # bounds the loop: a character is at least one pixel wide
    while _load_font(_CAPTION_FONT_SIZE).getlength(caption) > _TILE_SIDE - 2:
        caption = caption.removesuffix("...")[:-1] + "..."
    return caption
