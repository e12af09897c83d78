"""Detects a file's format from its first bytes, and opens it. Only the formats listed here ever reach a decoder."""

import re

from schemas.errors import BadImage, RejectionCode
from schemas.images.codecs.base import ImageFile
from schemas.images.codecs.jpeg import JpegFile
from schemas.images.codecs.other_formats import AvifFile, BmpFile, HeicFile, PpmFile, WebpFile
from schemas.images.codecs.pillow import PillowFile
from schemas.images.codecs.png import PngFile
from schemas.images.codecs.tiff import TiffFile

HEAD_BYTES = 64  # enough for `detect_image_format`
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0(?!....CR)|MM\0[*+]",
    "AVIF": rb"....ftyp(?:....){0,8}?avi[fs]",
    "HEIF": rb"....ftyp(?:he[iv][cxms]|mif1|msf1)",
    "PSD": rb"8BPS\0\x01",
    "PPM": rb"P[1-6]\s+[\d#]",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
}
_SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), signature) for name, signature in _SIGNATURES.items()), re.DOTALL
)
_PILLOW_SUBCLASSES = {
    "BMP": BmpFile,
    "WEBP": WebpFile,
    "TIFF": TiffFile,
    "AVIF": AvifFile,
    "HEIF": HeicFile,
    "PPM": PpmFile,
}
# Files that are recognized only to explain their rejection, by their description in the message.
_UNSUPPORTED_SIGNATURES = {
    "an SVG drawing": rb"(?i:\s*(?:<\?xml.*)?<svg)",
    "a JPEG XL file, which tfshard does not read": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a camera raw file": rb"II\*\0....CR|....ftypcrx |FUJIFILM|IIR[OS]|MMOR|IIU\0",
}
_NON_IMAGE_SIGNATURES = {
    "a web page": rb"(?i:(?:\xef\xbb\xbf)?\s*<(?:!doctype|html|head|body|script|meta|title|!--|\?xml|div|h1|p>))",
    "a PDF or PostScript file": rb"%PDF|%!PS|\xc5\xd0\xd3\xc6",
    "a Git LFS pointer (run git lfs pull)": rb"version https://git-lfs",
}


def detect_image_format(head: bytes) -> str | None:
    """Returns the name of the supported format, such as "JPEG", whose signature `head` starts with."""
    match = _SIGNATURE_PATTERN.match(head)
    return match.lastgroup if match else None


def open_image_file(data: bytes) -> ImageFile:
    """Parses the header of an image file. Raises `BadImage`."""
    format_name = detect_image_format(data)
    if format_name == "JPEG":
        return JpegFile(data)
    if format_name == "PNG":
        return PngFile(data)
    if format_name:
        return _PILLOW_SUBCLASSES.get(format_name, PillowFile)(data, format_name)
    raise _create_unknown_format_error(data[:512])


def _create_unknown_format_error(head: bytes) -> BadImage:
    if not head:
        return BadImage("is an empty file", RejectionCode.EMPTY_FILE)
    for code, signatures in (
        (RejectionCode.UNSUPPORTED_FORMAT, _UNSUPPORTED_SIGNATURES),
        (RejectionCode.NOT_AN_IMAGE, _NON_IMAGE_SIGNATURES),
    ):
        for description, signature in signatures.items():
            if re.match(signature, head, re.DOTALL):
                return BadImage(f"is {description}, not an image that can be converted", code)
    return BadImage("is not an image, or its first bytes are damaged", RejectionCode.NOT_AN_IMAGE)
