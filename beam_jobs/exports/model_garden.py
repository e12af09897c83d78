"""What TensorFlow's Model Garden expects for each kind of target: record keys, label maps and trainer configuration."""

import csv
import functools
import glob
import io
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, override

import yaml

from schemas import example, export_format
from schemas.example import EncodedField, StoredRecord
from schemas.features.base import NO_CLASS, Feature
from schemas.manifest import Manifest
from schemas.storage import files

type _Config = dict[str, Any]

_LABEL_CACHE_SIZE = 8192


class ModelGardenTask(ABC):
    """The Model Garden task that trains on one kind of target."""

    experiment: ClassVar[str]  # the built-in experiment that the configuration overrides
    first_label: ClassVar[int] = 0  # the exported label of class index 0

    def __init__(self, target: Feature) -> None:
        self._target = target
        self._target_key = target.field_specs[0].key
        self._class_names = [name.encode() for name in target.classes]

    @abstractmethod
    def encode_target(self, record: StoredRecord) -> Sequence[EncodedField]:
        """Returns the target of `record` under the keys that the task reads."""

    def get_task_config(self) -> _Config:
        """Returns the entries of `task` besides the model and the data."""
        return {}

    def get_data_config(self, is_jpeg_only: bool, is_training: bool) -> _Config:
        """Returns the entries of `train_data` or `validation_data` besides `input_path`."""
        return {}

    def _encode_classes(self, label_key: str, text_key: str, class_indices: Sequence[int]) -> Sequence[EncodedField]:
        labels = [index + self.first_label for index in class_indices]
        names = [b"" if index == NO_CLASS else self._class_names[index] for index in class_indices]
        return example.encode_integers(label_key, labels), example.encode_bytes_list(text_key, names)


class _ClassificationTask(ModelGardenTask):
    experiment = "resnet_imagenet"

    def __init__(self, target: Feature) -> None:
        super().__init__(target)
        encode_labels = functools.partial(self._encode_classes, export_format.LABEL_KEY, export_format.LABEL_TEXT_KEY)
        self._encode_labels = functools.lru_cache(_LABEL_CACHE_SIZE)(encode_labels)

    @override
    def encode_target(self, record: StoredRecord) -> Sequence[EncodedField]:
        return self._encode_labels(tuple(record.get_integers(self._target_key)))

    @override
    def get_data_config(self, is_jpeg_only: bool, is_training: bool) -> _Config:
        return {"decode_jpeg_only": is_jpeg_only}


class _MultiLabelTask(_ClassificationTask):
    @override
    def get_data_config(self, is_jpeg_only: bool, is_training: bool) -> _Config:
        return super().get_data_config(is_jpeg_only, is_training) | {"is_multilabel": True}


class _DetectionTask(ModelGardenTask):
    experiment = "retinanet_resnetfpn_coco"
    first_label = export_format.FIRST_BOX_LABEL

    def __init__(self, target: Feature) -> None:
        super().__init__(target)
        _, label_spec, *flag_specs = target.field_specs  # the flags are such as `is_crowd`
        self._label_key = label_spec.key
        self._exported_flag_keys = {spec.key: f"image/object/{spec.key.rpartition('/')[2]}" for spec in flag_specs}

    @override
    def encode_target(self, record: StoredRecord) -> Sequence[EncodedField]:
        coordinates = list(record.get_floats(self._target_key))  # four for each box
        fields = [
            example.encode_floats(key, coordinates[offset::4])
            for offset, key in enumerate(export_format.BOX_COORDINATE_KEYS)
        ]
        class_indices = record.get_integers(self._label_key)
        fields += self._encode_classes(export_format.BOX_LABEL_KEY, export_format.BOX_TEXT_KEY, class_indices)
        for stored_key, exported_key in self._exported_flag_keys.items():
            fields.append(example.encode_integers(exported_key, record.get_integers(stored_key)))
        return fields

    @override
    def get_task_config(self) -> _Config:
        return {"annotation_file": ""}  # The default evaluates against COCO's boxes instead of the records'.


class _SegmentationTask(ModelGardenTask):
    experiment = "seg_deeplabv3_pascal"
    _MASK_FORMAT_FIELD = example.encode_bytes("image/segmentation/class/format", b"png")

    @override
    def encode_target(self, record: StoredRecord) -> Sequence[EncodedField]:
        return example.encode_bytes(export_format.MASK_KEY, record.get_bytes(self._target_key)), self._MASK_FORMAT_FIELD

    @override
    def get_task_config(self) -> _Config:
        return {"losses": {"ignore_label": self._target.field_specs[0].padding}}

    @override
    def get_data_config(self, is_jpeg_only: bool, is_training: bool) -> _Config:
        # Without resizing, every evaluation mask must fit into the size that the experiment pads masks to.
        return {} if is_training else {"resize_eval_groundtruth": True}


_TASK_TYPES_BY_FEATURE_KIND: dict[str, type[ModelGardenTask]] = {
    "label": _ClassificationTask,
    "labels": _MultiLabelTask,
    "boxes": _DetectionTask,
    "mask": _SegmentationTask,
}


def create_model_garden_task(target: Feature) -> ModelGardenTask | None:
    """Returns None if Model Garden has no task for `target`, as for regression."""
    task_type = _TASK_TYPES_BY_FEATURE_KIND.get(target.kind)
    return task_type(target) if task_type else None


def build_label_map_files(class_names: Sequence[str], first_label: int) -> dict[str, bytes]:
    """Returns the Object Detection API's label map and Model Garden's CSV label map, by file name."""
    labels_and_names = list(enumerate(class_names, first_label))
    pbtxt = "".join(
        f'item {{\n  id: {label}\n  name: "{_escape_pbtxt_string(name)}"\n}}\n' for label, name in labels_and_names
    )
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(labels_and_names)
    return {export_format.LABEL_MAP_FILE: pbtxt.encode(), export_format.LABEL_TABLE_FILE: table.getvalue().encode()}


def _escape_pbtxt_string(text: str) -> str:
    """Escapes quotes, backslashes and control characters for protobuf's text format."""
    text = re.sub(r'["\\]', r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\{ord(match[0]):03o}", text)


class TrainerSetup(NamedTuple):
    """How to train on an export. The field names are keys of the `--json` report."""

    experiment: str | None  # None, like `config`, if Model Garden has no task for the target
    config: str | None  # YAML that overrides the experiment's defaults
    notes: list[str]


@dataclass(frozen=True)
class _TrainerInputs:
    """The prefixes of the files to train on and to evaluate on."""

    training_prefixes: list[str]
    evaluation_prefixes: list[str]
    note: str = ""


def build_trainer_setup(manifest: Manifest, image_dtype: str, export_directory: str) -> TrainerSetup:
    """Returns the trainer's setup for the dataset of `manifest`, exported with images of `image_dtype`."""
    target = manifest.target
    notes = []
    if manifest.raw:
        notes.append("The raw pixels are exported as PNG files, with the same values.")
    if image_dtype == "uint16":
        max_value = int(manifest.value_range[1])
        notes.append(
            f"Model Garden reads only the upper 8 of 16 bits, so the maximum value {max_value:,} "
            f"becomes {max_value >> 8}."
        )
    task = create_model_garden_task(target)
    if not task:
        notes.append(f"Model Garden has no task for this target, so it keeps its key, {target.name}.")
        return TrainerSetup(experiment=None, config=None, notes=notes)

    inputs = _choose_trainer_inputs(manifest)
    if inputs.note:
        notes.append(inputs.note)
    notes += [f"The {split} split has no labels." for split, stats in target.stats.items() if not stats.known]
    if "," in export_directory:
        notes.append("Model Garden splits input_path at each comma. Move the export to a path without one.")
    if export_directory.startswith("s3://"):
        notes.append("TensorFlow cannot read s3://. Copy the export to the trainer's disk, and change input_path.")

    config = _build_config(task, manifest, inputs, export_directory)
    return TrainerSetup(task.experiment, yaml.safe_dump(config, sort_keys=False, width=sys.maxsize), notes)


def _choose_trainer_inputs(manifest: Manifest) -> _TrainerInputs:
    """Evaluates on the first of these that exists with labels: validation, fold 0, test."""
    train_prefixes = ["train"] if "train" in manifest.splits else []
    labelled_splits = [split for split, stats in manifest.target.stats.items() if stats.known]
    if "validation" in labelled_splits:
        return _TrainerInputs(train_prefixes, ["validation"])
    if manifest.fold:
        prefixes = [export_format.get_file_prefix("train", fold) for fold in range(len(manifest.fold.classes))]
        return _TrainerInputs(prefixes[1:], prefixes[:1], "There is no validation split, so this validates on fold 0.")
    if "test" in labelled_splits:
        return _TrainerInputs(train_prefixes, ["test"], "There is no validation split, so this evaluates on test.")
    return _TrainerInputs(train_prefixes, [], "There is no split to evaluate on, so run the trainer with --mode=train.")


def _build_config(task: ModelGardenTask, manifest: Manifest, inputs: _TrainerInputs, export_directory: str) -> _Config:
    is_jpeg_only = all(shard.encodings.keys() <= {"jpeg"} for shard in manifest.shards)

    def build_data_config(prefixes: list[str], is_training: bool) -> _Config:
        patterns = [files.join_path(glob.escape(export_directory), f"{prefix}-*.tfrecord") for prefix in prefixes]
        input_path = patterns if len(patterns) > 1 else patterns[0]
        return {"input_path": input_path, **task.get_data_config(is_jpeg_only, is_training)}

    task_config = {"model": {"num_classes": task.first_label + len(manifest.target.classes)}, **task.get_task_config()}
    config: _Config = {"task": task_config}
    if inputs.training_prefixes:
        task_config["train_data"] = build_data_config(inputs.training_prefixes, is_training=True)
    if inputs.evaluation_prefixes:
        # These two settings make the trainer evaluate on every record.
        validation_config = build_data_config(inputs.evaluation_prefixes, is_training=False)
        task_config["validation_data"] = validation_config | {"drop_remainder": False}
        config["trainer"] = {"validation_steps": -1}
    return config
