"""Descriptions of what preprocessing did to an image, which reports count under `changes`.

They are keys in manifests and in `--json` output, and are read back as data, so their values must never change.
"""

FIRST_FRAME_TAKEN = "first frame taken"
ORIENTATION_APPLIED = "turned upright"
ALPHA_COMPOSITED = "transparency over white"
EXTRA_BAND_DROPPED = "extra band dropped"
SCALED_TO_8_BITS = "scaled to 8 bits"
WIDENED_TO_16_BITS = "widened to 16 bits"
JPEG_REPAIRED = "faulty JPEG rewritten"
MASK_BINARIZED = "masks with gray edges made black and white"

# Color spaces, as `describe_color_conversion` names them.
GRAY = "gray"
RGB = "RGB"
CMYK = "CMYK"
LAB = "Lab"
PALETTE = "palette"


def describe_color_conversion(source_space: str, target_space: str) -> str:
    return f"{source_space} to {target_space}"
