"""Everything that is specific to an image file format: detection, validation, decoding and encoding."""
