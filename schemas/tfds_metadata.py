"""Builds the metadata files with which TensorFlow Datasets (TFDS) reads a dataset."""

import json
import os
from typing import Any

from schemas import naming
from schemas.example import SHAPE_KEYS
from schemas.features.base import make_tfds_feature, make_tfds_scalar
from schemas.manifest import Manifest

DESCRIPTION = "Images converted by tfshard."  # read back to recognize tfshard's files, so it must not change


def build_metadata_files(manifest: Manifest, directory: str) -> dict[str, bytes]:
    """Returns the content of each file by name, for a dataset that will be in `directory`."""
    texts = {
        naming.TFDS_INFO_FILE: json.dumps(_build_dataset_info(manifest, directory), indent=1),
        naming.TFDS_FEATURES_FILE: json.dumps(_build_features_dict(manifest), indent=1),
    }
    for feature in manifest.features:
        texts |= feature.get_tfds_files()
    return {filename: f"{text}\n".encode() for filename, text in texts.items()}


def _build_dataset_info(manifest: Manifest, directory: str) -> dict[str, Any]:
    directory_name = os.path.basename(directory)
    return {
        "name": manifest.name,
        "version": directory_name if naming.is_version(directory_name) else naming.DEFAULT_DATASET_VERSION,
        "description": DESCRIPTION,
        "fileFormat": "tfrecord",
        "supervisedKeys": {"tuple": {"items": [{"featureKey": "image"}, {"featureKey": manifest.target.name}]}},
        "splits": [_build_split_info(manifest, split) for split in manifest.splits],
    }


def _build_split_info(manifest: Manifest, split: str) -> dict[str, Any]:
    shards = [shard for shard in manifest.shards if shard.split == split]
    return {
        "name": split,
        "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
        "numBytes": str(sum(shard.size for shard in shards)),
        "shardLengths": [str(shard.count) for shard in shards],
    }


def _build_features_dict(manifest: Manifest) -> dict[str, Any]:
    features = {"image": _build_image_feature(manifest), "id": make_tfds_feature("text_feature.Text", text={})}
    features |= {key: make_tfds_scalar("int64") for key in SHAPE_KEYS}
    features |= {feature.name: feature.to_tfds_feature() for feature in manifest.features}
    return make_tfds_feature("features_dict.FeaturesDict", featuresDict={"features": features})


def _build_image_feature(manifest: Manifest) -> dict[str, Any]:
    tensor_info = {"shape": {"dimensions": [str(size or -1) for size in manifest.shape]}, "dtype": manifest.dtype}
    if not manifest.raw:
        return make_tfds_feature("image_feature.Image", image=tensor_info)
    if None in manifest.shape:
        return make_tfds_scalar("string")  # TFDS cannot take a tensor's shape from other features
    return make_tfds_feature("tensor_feature.Tensor", tensor={**tensor_info, "encoding": "bytes"})
