"""Semantic segmentation annotations: for each image, a mask file whose pixels stand for classes."""
