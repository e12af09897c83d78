"""The geometric transform from a source image to a stored one: EXIF orientation, crop, resize and padding, in order.

It holds only arithmetic and imports no NumPy, because the command imports it to check its options.
"""

import struct
from typing import NamedTuple

from schemas.errors import BadImage, RejectionCode

Size = tuple[int, int]  # height, width

UPRIGHT = 1  # the EXIF orientation that changes nothing
ORIENTATION_TAG = 0x0112
EXIF_PREFIX = b"Exif\0\0"
# The orientations that flip each axis, after the axes have been swapped.
ROW_FLIPPING_ORIENTATIONS = (3, 4, 7, 8)
COLUMN_FLIPPING_ORIENTATIONS = (2, 3, 6, 7)
_32_BIT_FIELD_TYPES = (4, 9)


class Geometry(NamedTuple):
    """How one image is transformed. Ledgers store the fields in this order."""

    source_size: Size  # of the upright image
    window: tuple[float, float]  # the height and width of the center crop
    scaled: Size  # the size that the crop is resized to
    output_size: Size  # the canvas that the resized crop is centered on
    orientation: int = UPRIGHT  # the EXIF orientation of the file

    @classmethod
    def create_identity(cls, size: Size, orientation: int = UPRIGHT) -> Geometry:
        """Returns the geometry that neither crops, resizes nor pads an image of `size`."""
        return cls(size, size, size, size, orientation)

    @property
    def resizes(self) -> bool:
        """Whether it crops, resizes or pads."""
        return not self.source_size == self.window == self.scaled == self.output_size

    @property
    def padding_offset(self) -> Size:
        """The padding at the top and at the left."""
        return (self.output_size[0] - self.scaled[0]) // 2, (self.output_size[1] - self.scaled[1]) // 2

    def transform_point(self, y: float, x: float) -> tuple[float, float]:
        """Maps a point from the upright image to the stored image. Both count pixels from the top left corner."""

        def transform_coordinate(axis: int, coordinate: float) -> float:
            cropped = coordinate - (self.source_size[axis] - self.window[axis]) / 2
            return cropped * (self.scaled[axis] / self.window[axis]) + self.padding_offset[axis]

        return transform_coordinate(0, y), transform_coordinate(1, x)


def parse_exif_orientation(exif: bytes) -> int:
    """Returns the orientation in a TIFF-format EXIF block. Damaged metadata is common, and gives `UPRIGHT`."""
    byte_order = "<" if exif[:2] == b"II" else ">"
    try:
        (directory_offset,) = struct.unpack_from(byte_order + "I", exif, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", exif, directory_offset)
        first_entry_offset = directory_offset + 2
        for offset in range(first_entry_offset, first_entry_offset + 12 * entry_count, 12):
            tag, field_type = struct.unpack_from(byte_order + "HH", exif, offset)
            if tag == ORIENTATION_TAG:
                value_format = "I" if field_type in _32_BIT_FIELD_TYPES else "H"
                (value,) = struct.unpack_from(byte_order + value_format, exif, offset + 8)
                return value if 1 <= value <= 8 else UPRIGHT
    except struct.error:
        pass
    return UPRIGHT


def swaps_axes(orientation: int) -> bool:
    return orientation > 4


def orient_size[Length](size: tuple[Length, Length], orientation: int) -> tuple[Length, Length]:
    """Converts a height and width from the file's axes to the upright image's, or back."""
    return (size[1], size[0]) if swaps_axes(orientation) else size


def orient_point(y: float, x: float, upright_size: Size, orientation: int) -> tuple[float, float]:
    """Maps a point from the file's pixels to the upright image, as `apply_orientation` maps the pixels."""
    if swaps_axes(orientation):
        y, x = x, y
    if orientation in ROW_FLIPPING_ORIENTATIONS:
        y = upright_size[0] - y
    if orientation in COLUMN_FLIPPING_ORIENTATIONS:
        x = upright_size[1] - x
    return y, x


def uses_file_orientation(size: Size, geometry: Geometry, description: str) -> bool:
    """Returns whether an annotation for an image of `size` refers to the file's pixels, and not the upright image.

    Only swapped axes can show that. Raises `BadImage`, naming the annotation by `description`, if `size` fits neither.
    """
    if size == geometry.source_size:
        return False
    if size == orient_size(geometry.source_size, geometry.orientation):
        return True
    height, width = geometry.source_size
    message = f"has {width} x {height} pixels, but {description} for {size[1]} x {size[0]}"
    raise BadImage(message, RejectionCode.SIZE_MISMATCH)
