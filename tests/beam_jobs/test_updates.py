"""An update never moves a record to another split or fold, and decodes only new images.

TFSHARD_HISTORIES sets the number of random edit histories.
"""

import copy
import functools
import inspect
import io
import itertools
import json
import os
import random
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import readers
from schemas import example
from schemas.images import thumbnail
from schemas.images.preprocess import preprocess_image
from schemas.ledger import Ledger
from schemas.manifest import Manifest
from schemas.shard_io import ShardReader
from tests.helpers import (
    convert_quietly,
    flip_bit,
    get_convert_error,
    list_shard_files,
    make_image,
    read_files,
    read_labels,
    run_tfshard,
    write_pets,
    write_tree,
)

HISTORY_COUNT = int(os.environ.get("TFSHARD_HISTORIES", 4))
NO_CHANGES = dict.fromkeys(["added", "replaced", "relabelled", "renamed", "removed"], 0)


@pytest.fixture
def decoded_files():
    """The content of each file that this process passes to `preprocess_image`, however the caller imported it."""
    contents = []
    function_code = inspect.unwrap(preprocess_image).__code__

    def record_call(code, instruction_offset):
        contents.append(sys._getframe(1).f_locals[code.co_varnames[0]])

    monitoring = sys.monitoring
    monitoring.use_tool_id(monitoring.PROFILER_ID, "decoded_files")
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, record_call)
    monitoring.set_local_events(monitoring.PROFILER_ID, function_code, monitoring.events.PY_START)
    yield contents
    monitoring.free_tool_id(monitoring.PROFILER_ID)


class ShardRecord(NamedTuple):
    partition: tuple[str, int | None]  # the split and the fold
    class_index: int
    image: bytes


def read_manifest(directory):
    return Manifest.from_bytes(Path(directory, "manifest.json").read_bytes(), "")


def read_shard_records(directory):
    """Returns the records by id, parsed from the shards."""
    records = {}
    for shard in read_manifest(directory).shards:
        for record in map(example.decode_record, ShardReader(str(directory), shard)):
            fold = record.get_integers("fold")[0] if "fold" in record.feature_map else None
            records[record.id] = ShardRecord((shard.split, fold), record.get_integers("label")[0], record.image)
    return records


def read_partitions(directory):
    return {id: record.partition for id, record in read_shard_records(directory).items()}


def read_images(directory):
    return {id: record.image for id, record in read_shard_records(directory).items()}


def move_file(root, old_path, new_path):
    (root / new_path).parent.mkdir(exist_ok=True)
    os.rename(root / old_path, root / new_path)


def get_class_name(id):
    return id.split("/")[0]


def get_patient(id):
    return id.split("/")[1].split("_")[0]


class RandomlyEditedSource:
    """A directory of files named CLASS/PATIENT_NUMBER.jpg. Files that show the same scene are near-duplicates."""

    def __init__(self, root, seed):
        self.root = root
        self.scene_by_id = {}
        self._random = random.Random(seed)
        self._serial_numbers = itertools.count()
        self._class_names = ["cat", "dog"]
        self._removed_scenes = []
        self._start_revision()
        for _ in range(40):
            self._add_image()

    def apply_random_edits(self):
        """Makes one revision. `previous_ids`, `change_counts` and `written_files` then describe it."""
        self._start_revision()
        edits = [
            self._add_image,
            self._add_image,
            self._add_class,
            self._add_near_duplicate,
            self._add_image_of_known_patient,
            self._remove_image,
            self._restore_removed_scene,
            self._rename_image,
            functools.partial(self._rename_image, changes_class=True),
            self._replace_image,
        ]
        for apply_edit in self._random.choices(edits, k=self._random.randint(1, 9)):
            apply_edit()
        self._removed_scenes += self._restorable_scenes

    def _start_revision(self):
        self.previous_ids = {id: id for id in self.scene_by_id}  # by current id
        self.change_counts = Counter()
        self.written_files = []
        self._unedited_ids = sorted(self.scene_by_id)
        self._restorable_scenes = self._removed_scenes  # only those that an earlier revision removed
        self._removed_scenes = []

    def _write_image(self, id, scene, size=(48, 64)):
        buffer = io.BytesIO()
        Image.open(io.BytesIO(make_image(scene, (48, 64)))).resize(size[::-1]).save(buffer, "JPEG")
        write_tree(self.root, {id: buffer.getvalue()})
        self.scene_by_id[id] = scene
        self.written_files.append(buffer.getvalue())

    def _create_id(self, class_name=None, patient=None):
        number = next(self._serial_numbers)
        class_name = class_name or self._random.choice(self._class_names)
        patient = patient or f"p{number}"
        return f"{class_name}/{patient}_{number}.jpg"

    def _create_scene(self):
        return f"scene {next(self._serial_numbers)}"

    def _pop_unedited_id(self):
        return self._unedited_ids.pop(self._random.randrange(len(self._unedited_ids)))

    def _add_image(self, class_name=None, patient=None, scene=None, size=(48, 64)):
        self._write_image(self._create_id(class_name, patient), scene or self._create_scene(), size)
        self.change_counts["added"] += 1

    def _add_class(self):
        """The new name sorts before all others, so that sorting the classes would change their indices."""
        self._class_names.append(f"ant{99 - len(self._class_names)}")
        self._add_image(self._class_names[-1])

    def _add_near_duplicate(self):
        id = self._pop_unedited_id()
        self._add_image(get_class_name(id), scene=self.scene_by_id[id], size=(72, 96 + next(self._serial_numbers)))

    def _add_image_of_known_patient(self):
        self._add_image(patient=get_patient(self._pop_unedited_id()))

    def _remove_image(self):
        id = self._pop_unedited_id()
        os.remove(self.root / id)
        self._removed_scenes.append(self.scene_by_id.pop(id))
        self.change_counts["removed"] += 1

    def _restore_removed_scene(self):
        if self._restorable_scenes:
            self._add_image(scene=self._restorable_scenes.pop(), size=(60, 80 + next(self._serial_numbers)))

    def _rename_image(self, changes_class=False):
        old_id = self._pop_unedited_id()
        class_names = [name for name in self._class_names if (name != get_class_name(old_id)) == changes_class]
        new_id = self._create_id(self._random.choice(class_names), get_patient(old_id))
        move_file(self.root, old_id, new_id)
        self.scene_by_id[new_id] = self.scene_by_id.pop(old_id)
        self.previous_ids[new_id] = old_id
        self.change_counts["relabelled" if changes_class else "renamed"] += 1

    def _replace_image(self):
        self._write_image(self._pop_unedited_id(), self._create_scene())
        self.change_counts["replaced"] += 1


@pytest.mark.parametrize("seed", range(HISTORY_COUNT), ids="seed-{}".format)
def test_random_edits_preserve_partitions_and_class_indices(tmp_path, decoded_files, seed):
    source = RandomlyEditedSource(tmp_path / "source", seed)
    output = tmp_path / "output"
    options = {
        "validation": 0.25,
        "test": 0.15,
        "group_pattern": r"/(p\d+)_",
        "shards": 2,
        "seed": seed,
        "folds": [3, None][seed % 2],
        "size": [24, 24, None, None][seed % 4],
    }
    class_names = convert_quietly(source.root, output=output, **options)["classes"]
    first_partitions = {}  # by scene and by patient

    for _ in range(5):
        old_partitions = read_partitions(output)
        for id, partition in old_partitions.items():
            assert first_partitions.setdefault(source.scene_by_id[id], partition) == partition
            assert first_partitions.setdefault(get_patient(id), partition) == partition

        source.apply_random_edits()
        decoded_files.clear()
        has_removals = bool(source.change_counts["removed"])
        report = convert_quietly(source.root, output=output, allow_removals=has_removals, **options)

        assert sorted(decoded_files) == sorted(source.written_files)
        assert report["update"] == NO_CHANGES | source.change_counts
        assert report["classes"][: len(class_names)] == class_names
        class_names = report["classes"]
        records = read_shard_records(output)
        assert records.keys() == source.scene_by_id.keys()
        for id, record in records.items():
            assert class_names[record.class_index] == get_class_name(id)
            if id in source.previous_ids:
                assert record.partition == old_partitions[source.previous_ids[id]]

    assert readers.verify(output, deep=True)["ok"]
    assert convert_quietly(source.root, output=output, **options)["status"] == "up to date"
    convert_quietly(source.root, output=tmp_path / "fresh", **options)
    assert read_images(tmp_path / "fresh") == {id: record.image for id, record in records.items()}


@pytest.fixture
def source(tmp_path):
    return write_pets(tmp_path / "source", 20)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def existing_options(source, output):
    """Converts `source` to `output` with a sampled split, and returns the options that repeat the conversion."""
    options = {"source": source, "output": output, "validation": 0.25, "shards": 2}
    convert_quietly(**options)
    return options


def remove_ledgers_from_format(output):
    """Makes the dataset like one of the first release, which had no ledgers."""
    manifest = read_manifest(output)
    shards = [copy.replace(shard, ledger_checksum="", fingerprint=shard.name) for shard in manifest.shards]
    shutil.rmtree(output / "ledgers")
    (output / "manifest.json").write_bytes(copy.replace(manifest, shards=shards).to_bytes())


def delete_indices_and_ledgers(output):
    shutil.rmtree(output / "index")
    shutil.rmtree(output / "ledgers")


def corrupt_ledgers(output):
    for path in output.glob("ledgers/*"):
        flip_bit(path, 99)


def corrupt_shards(output):
    for path in list_shard_files(output):
        flip_bit(path, 999)


def delete_shards(output):
    for path in list_shard_files(output):
        path.unlink()


@pytest.mark.parametrize(
    "damage_dataset",
    [remove_ledgers_from_format, delete_indices_and_ledgers, corrupt_ledgers, corrupt_shards, delete_shards],
)
def test_either_shards_or_ledgers_suffice_to_keep_splits(source, output, existing_options, damage_dataset):
    expected_partitions = read_partitions(output)
    damage_dataset(output)
    write_tree(source, *(f"{name}/new{index}.jpg" for name in ("cat", "dog") for index in range(20)))
    for old_id, new_id in (("cat/0.jpg", "dog/was_a_cat.jpg"), ("dog/0.jpg", "cat/was_a_dog.jpg")):
        move_file(source, old_id, new_id)
        expected_partitions[new_id] = expected_partitions.pop(old_id)

    report = convert_quietly(**existing_options)

    assert report["update"] == NO_CHANGES | {"added": 40, "relabelled": 2}
    assert read_partitions(output).items() >= expected_partitions.items()
    assert report["class_counts"]["validation"] == [10, 10]  # the new records restore the fractions
    assert readers.verify(output, deep=True)["ok"]


def test_lost_shard_without_ledger_is_repaired_only_if_ids_are_unchanged(source, output, existing_options):
    old_partitions = read_partitions(output)
    remove_ledgers_from_format(output)
    list_shard_files(output)[-1].unlink()

    write_tree(source, "cat/new.jpg")
    assert get_convert_error(**existing_options).code == "splits_unrecoverable"

    os.remove(source / "cat/new.jpg")
    convert_quietly(**existing_options)
    assert read_partitions(output) == old_partitions


def test_removal_requires_allow_removals_which_disables_no_other_check(source, output, existing_options):
    old_partitions = read_partitions(output)
    old_files = read_files(output)
    os.remove(source / "cat/0.jpg")
    write_tree(source, "cat/new.jpg", {"cat/1.jpg": make_image("other")})

    preview = run_tfshard("convert", source, "--output", output, "--validation=0.25", "--shards=2", "--preview")
    assert "1 added, 1 replaced, 1 removed" in preview.stdout
    assert "--allow-removals" in preview.stdout
    assert read_files(output) == old_files

    error = get_convert_error(**existing_options)
    assert error.code == "records_removed"
    assert "1 records: cat/0.jpg" in str(error)
    assert "--allow-removals" in str(error)

    error = get_convert_error(**existing_options, allow_removals=True, size=8)
    assert error.code == "options_changed"
    assert "size: was not set" in str(error)

    write_tree(source, {"dog/1.jpg": ""})
    report = convert_quietly(**existing_options, allow_removals=True)
    assert report["update"] == NO_CHANGES | {"added": 1, "replaced": 1, "removed": 2}
    assert {id for id, _ in old_partitions.items() - read_partitions(output).items()} == {"cat/0.jpg", "dog/1.jpg"}
    assert convert_quietly(**existing_options)["status"] == "up to date"


def test_source_splits_are_kept_and_leakage_between_them_is_reported(tmp_path):
    source = tmp_path / "source"
    write_pets(source / "train", 3)
    write_tree(source, "val/cat/a.jpg", "val/dog/b.jpg", {"val/cat/copy.png": make_image("cat/0.jpg", format="PNG")})

    report = convert_quietly(source)
    assert report["splits"] == {"train": 6, "validation": 3}
    (leakage_note,) = (note for note in report["notes"] if "near-duplicates in more than one split" in note)
    assert ": 1." in leakage_note

    move_file(source, "train/cat/1.jpg", "val/cat/moved.jpg")
    error = get_convert_error(source, allow_removals=True)
    assert error.code == "records_moved"
    assert "1 records to another split: train/cat/1.jpg" in str(error)


def test_corrected_table_decodes_nothing_and_appends_new_class(tmp_path, decoded_files):
    tags_by_id = {f"{index}.jpg": "dog" if index % 2 else "cat dog" for index in range(8)}
    source = write_tree(tmp_path / "source", *tags_by_id)

    def convert_with_table():
        table = "file,tags\n" + "".join(f"{id},{tags}\n" for id, tags in tags_by_id.items())
        write_tree(tmp_path, {"tags.csv": table})
        return convert_quietly(source, labels=tmp_path / "tags.csv", multi_label=True, size=8)

    convert_with_table()
    assert decoded_files
    decoded_files.clear()
    tags_by_id["1.jpg"] = "ant dog"
    report = convert_with_table()

    assert not decoded_files
    assert report["classes"] == ["cat", "dog", "ant"]
    assert report["update"] == NO_CHANGES | {"relabelled": 1}
    multi_hot_by_id = {record.id: record.label.tolist() for record in readers.records(report["output"])}
    assert multi_hot_by_id["0.jpg"] == [1, 1, 0]
    assert multi_hot_by_id["1.jpg"] == [0, 1, 1]


def get_row_index(id):
    return int(id.partition("#")[2])


def test_array_rows_keep_their_splits_when_rows_are_prepended(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (60, 6, 6), np.uint8)

    def convert_rows_from(start):
        """Returns the split and class of each record, by its index in `images`."""
        np.savez(tmp_path / "a.npz", x=images[start:], y=np.arange(start, 60) % 2)
        report = convert_quietly(tmp_path / "a.npz", validation=0.3)
        return {start + get_row_index(id): split_and_class for id, split_and_class in read_labels(report).items()}

    old_records = convert_rows_from(20)
    new_records = convert_rows_from(0)

    assert old_records.items() < new_records.items()
    for ledger in map(Ledger.from_bytes, read_files(readers.info("a").path, "*.ledger").values()):
        ledger_images = images[list(map(get_row_index, ledger.ids)), ..., None]
        assert ledger.thumbnails.tobytes() == b"".join(map(thumbnail.compute_thumbnail, ledger_images))


def test_changed_box_is_transformed_for_a_reused_image_and_new_class_is_appended(tmp_path, decoded_files):
    source = write_tree(tmp_path / "source", *(f"{index}.jpg" for index in range(3)))

    def convert_with_boxes(categories, last_box):
        boxes = [[8, 6, 8, 6], [900, 900, 8, 6], last_box]  # the second is outside its image, which is rejected
        coco = {
            "images": [{"id": index, "file_name": f"{index}.jpg", "width": 32, "height": 24} for index in range(3)],
            "categories": [{"id": id, "name": name} for id, name in categories.items()],
            "annotations": [
                {"id": index, "image_id": index, "category_id": 5, "bbox": box} for index, box in enumerate(boxes)
            ],
        }
        write_tree(tmp_path, {"coco.json": json.dumps(coco)})
        return convert_quietly(source, boxes=tmp_path / "coco.json", size=16, fit="pad", max_rejected=0.5)

    convert_with_boxes({5: "cat"}, [0, 0, 4, 4])
    decoded_files.clear()
    report = convert_with_boxes({1: "ant", 5: "cat"}, [16, 12, 8, 6])

    assert report["classes"][0] == "cat"
    assert report["update"] == NO_CHANGES | {"relabelled": 1}
    assert set(decoded_files) == {make_image("1.jpg")}  # only the rejected image
    objects = {record.id: record.label for record in readers.records(report["output"])}["2.jpg"]
    assert objects["boxes"].tolist() == [[8, 8, 12, 11]]
    assert objects["labels"].tolist() == [0]
