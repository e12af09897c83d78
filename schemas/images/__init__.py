"""Decoding and preprocessing: from image files and array rows to stored images, and back to pixels."""
