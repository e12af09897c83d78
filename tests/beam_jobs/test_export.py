"""`tfshard export`. The tests in tests/model_garden read exports with Model Garden itself."""

import csv
import io
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import yaml
from google.protobuf import text_encoding

import beam_jobs
import readers
from beam_jobs import executor
from beam_jobs.exports.records import RecordRewriter
from schemas.errors import DatasetError
from schemas.storage import files
from tests.beam_jobs.annotation_helpers import make_voc_xml
from tests.beam_jobs.export_helpers import CONVERTERS_BY_KIND, SPECIAL_CLASS_NAMES, export_quietly, read_examples
from tests.beam_jobs.test_kills import KILL_AT_STEP_SCRIPT
from tests.helpers import (
    ROOT,
    convert_quietly,
    flip_bit,
    get_convert_error,
    list_shard_files,
    read_files,
    read_records,
    run_process,
    run_tfshard,
    write_pets,
    write_tree,
)
from tests.stores import use_emulator


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def dataset(tmp_path):
    return Path(convert_quietly(write_pets(tmp_path / "pets"), shards=3)["output"])


def get_export_error(dataset, output, **options):
    """Returns the error of an export that must fail, and asserts that it modified nothing in `output`."""
    old_files = read_files(output)
    with pytest.raises(beam_jobs.TfshardError) as caught:
        export_quietly(dataset, output, **options)
    assert read_files(output) == old_files
    return caught.value


def read_committed_files(output):
    return {name: data for name, data in read_files(output).items() if not name.startswith(".")}


def get_record_id(example):
    return example["image/filename"][0].decode()


def get_source_id(example):
    return int(example["image/source_id"][0])


def convert_gradient_array(tmp_path, max_value, dtype, channel_count=3, min_value=0, **options):
    """Converts 4 images whose values rise evenly from `min_value` to `max_value`. They are stored raw by default."""
    shape = (4, 5, 6, channel_count)
    pixels = np.linspace(min_value, max_value, np.prod(shape)).reshape(shape).astype(dtype)
    np.savez(tmp_path / "rows.npz", images=pixels, labels=[0, 1, 0, 1])
    return convert_quietly(tmp_path / "rows.npz", overwrite=True, **options)


def test_records_keep_their_bytes_ids_and_order_and_get_sequential_source_ids(tmp_path, output):
    convert_report = CONVERTERS_BY_KIND["label"](tmp_path / "source")
    report = export_quietly(convert_report["output"], output)

    assert report["splits"] == convert_report["splits"]
    assert report["shards"] == convert_report["shards"]
    assert report["notes"] == ["The test split has no labels."]
    examples = [example for split in ("train", "validation", "test") for example in read_examples(output, f"{split}-*")]
    assert len(examples) == 14
    assert examples[-1]["image/class/label"] == [-1]

    shard_bytes = b"".join(read_files(convert_report["output"], "*.tfrecord-*").values())
    class_names = [*convert_report["classes"], ""]  # the label -1 has an empty name
    for source_id, (example, (_, record)) in enumerate(zip(examples, read_records(convert_report), strict=True), 1):
        (image,) = example.pop("image/encoded")
        assert image in shard_bytes
        assert np.array_equal(imagecodecs.imread(image), record.image)
        assert example == {
            "image/filename": [record.id.encode()],
            "image/source_id": [str(source_id).encode()],
            "image/format": [b"jpeg"],
            "image/height": [24],
            "image/width": [32],
            "image/channels": [3],
            "image/class/label": [record.label],
            "image/class/text": [class_names[record.label].encode()],
        }


@pytest.mark.parametrize(
    "kind, first_label", [pytest.param("label", 0, id="classification"), pytest.param("boxes", 1, id="detection")]
)
def test_label_maps_escape_special_characters(tmp_path, output, kind, first_label):
    report = export_quietly(CONVERTERS_BY_KIND[kind](tmp_path / "source")["output"], output)
    pbtxt, table = (Path(path).read_text("utf-8") for path in report["label_maps"])
    expected = [(str(label), name) for label, name in enumerate(report["classes"], first_label)]

    assert sorted(report["classes"]) == sorted(SPECIAL_CLASS_NAMES)
    assert list(map(tuple, csv.reader(io.StringIO(table)))) == expected
    items = re.findall(r'item {\n  id: (\d+)\n  name: "((?:[^"\\]|\\.)*)"\n}\n', pbtxt)
    assert [(label, text_encoding.CUnescape(name).decode()) for label, name in items] == expected


def test_boxes_keep_their_flags(tmp_path, output):
    annotation = make_voc_xml(("cat", 8, 6, 16, 18), extra_object_xml="<difficult>1</difficult>")
    source = write_tree(tmp_path / "source", "1.jpg", {"1.xml": annotation})
    export_quietly(convert_quietly(source)["output"], output)

    (example,) = read_examples(output)
    assert {key.removeprefix("image/object/"): values for key, values in example.items() if "object" in key} == {
        "bbox/xmin": [0.25],
        "bbox/ymin": [0.25],
        "bbox/xmax": [0.5],
        "bbox/ymax": [0.75],
        "class/label": [1],
        "class/text": [b"cat"],
        "is_crowd": [0],
        "difficult": [1],
    }


def test_each_fold_has_separate_files_and_columns_keep_their_keys(tmp_path, output):
    dataset = CONVERTERS_BY_KIND["folds"](tmp_path / "source")["output"]
    task_config = yaml.safe_load(export_quietly(dataset, output)["config"])["task"]

    for fold in range(3):
        examples = read_examples(output, f"train-fold{fold}-*")
        assert list(map(get_record_id, examples)) == readers.ids(dataset, "validation", fold=fold)
        for example in examples:
            index = int(Path(get_record_id(example)).stem)
            columns = [example[key] for key in ("fold", "age", "weight", "site")]
            assert columns == [[fold], [index], [index + 0.25], [f"é{index}".encode()]]
    assert sorted(map(get_source_id, read_examples(output))) == list(range(1, 15))
    assert task_config["train_data"]["input_path"] == [f"{output}/train-fold{fold}-*.tfrecord" for fold in (1, 2)]
    assert task_config["validation_data"]["input_path"] == f"{output}/train-fold0-*.tfrecord"


def test_regression_target_keeps_its_key_and_gets_no_configuration(tmp_path, output):
    report = export_quietly(CONVERTERS_BY_KIND["numbers"](tmp_path / "source")["output"], output)

    targets = sorted(example["target"] for example in read_examples(output, "train*"))
    assert targets == [[index + 0.5, -index] for index in range(12)]
    assert report["config"] is None
    assert not report["label_maps"]
    assert "no task for this target" in report["notes"][0]


@pytest.mark.parametrize(
    "max_value, dtype, channel_count, exported_dtype",
    [
        pytest.param(255, "uint8", 1, "uint8", id="uint8-gray"),
        pytest.param(255, "int64", 3, "uint8", id="8-bits-in-int64"),
        pytest.param(255, "uint16", 1, "uint8", id="8-bits-in-uint16"),
        pytest.param(4095, "uint16", 1, "uint16", id="12-bits-gray"),
        pytest.param(65535, "uint16", 3, "uint16", id="16-bits-rgb"),
    ],
)
def test_raw_pixels_become_png_with_the_same_values(tmp_path, output, max_value, dtype, channel_count, exported_dtype):
    convert_report = convert_gradient_array(tmp_path, max_value, dtype, channel_count)
    report = export_quietly(convert_report["output"], output)

    for example, (_, record) in zip(read_examples(output), read_records(convert_report), strict=True):
        pixels = np.atleast_3d(imagecodecs.png_decode(example["image/encoded"][0]))
        assert np.array_equal(pixels, record.image)
        assert pixels.dtype == exported_dtype
        assert example["image/format"] == [b"png"]
    assert "decode_jpeg_only: false" in report["config"]
    has_precision_note = any(f"{max_value:,} becomes {max_value // 256}" in note for note in report["notes"])
    assert has_precision_note == (exported_dtype == "uint16")


@pytest.mark.parametrize(
    "array_arguments, code, remedy, remedy_options",
    [
        pytest.param((1, "float32"), "unsupported_pixel_values", "--encoding png", {"encoding": "png"}, id="float"),
        pytest.param((1, "int32"), "unsupported_pixel_values", "--encoding png", {"encoding": "png"}, id="binary"),
        pytest.param((255, "uint8", 4), "unsupported_channel_count", "--color rgb", {"color": "rgb"}, id="rgba"),
        pytest.param((3000, "int16", 1, -1000), "unsupported_pixel_values", "arrays to uint8", None, id="negative"),
        pytest.param((255, "uint8", 2), "unsupported_channel_count", "1 or 3 channels", None, id="two-channels"),
    ],
)
def test_pixels_that_png_cannot_hold_are_an_error_whose_remedy_works(
    tmp_path, output, array_arguments, code, remedy, remedy_options
):
    error = get_export_error(convert_gradient_array(tmp_path, *array_arguments)["output"], output)
    assert error.code == code
    assert remedy in str(error)
    assert not output.exists()

    if remedy_options:
        dataset = convert_gradient_array(tmp_path, *array_arguments, **remedy_options)["output"]
        assert export_quietly(dataset, output)["splits"] == {"train": 4}


@pytest.mark.parametrize("kind", CONVERTERS_BY_KIND)
def test_export_and_convert_round_trip(tmp_path, output, kind):
    original = CONVERTERS_BY_KIND[kind](tmp_path / "source")
    export_quietly(original["output"], output)
    restored = convert_quietly(output, name="restored")

    for key in ("splits", "target", "classes", "class_counts", "columns", "shape", "dtype"):
        assert restored[key] == original[key]
    np.testing.assert_equal(read_records(restored), read_records(original))
    for expected, actual in zip(read_examples(original["output"]), read_examples(restored["output"]), strict=True):
        if kind == "raw":  # the restored images are PNG
            del expected["image"], actual["image"]
        np.testing.assert_equal(actual, expected)


def test_format_1_dataset_can_be_exported(output):
    export_quietly(ROOT / "tests/readers/format_1", output)
    labels = {get_record_id(example): example["image/class/label"] for example in read_examples(output)}
    assert labels == {"train/cat/1.png": [0], "train/dog/2.jpg": [1], "test/4.png": [-1]}


def test_shards_of_many_blocks_give_the_same_bytes_on_threads_and_in_processes(tmp_path, output, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 160, 160, 3), np.uint8)
    np.savez(tmp_path / "rows.npz", images=pixels, labels=np.arange(60) % 2)
    dataset = convert_quietly(tmp_path / "rows.npz", shards=1, folds=2)["output"]
    export_quietly(dataset, output, workers=3)

    monkeypatch.setattr(executor, "MIN_PROCESS_POOL_COST", 0)
    monkeypatch.setattr(RecordRewriter, "__init__", None)  # so that only another process can rewrite records
    export_quietly(dataset, tmp_path / "from_processes")

    assert read_files(output) == read_files(tmp_path / "from_processes")
    examples = read_examples(output)
    assert list(map(get_source_id, examples)) == list(range(1, 61))
    assert list(map(get_record_id, examples)) == readers.ids(dataset, "train")


def test_rerun_keeps_intact_files_repairs_damage_and_follows_the_dataset(tmp_path, dataset, output):
    assert export_quietly(dataset, output)["status"] == "exported"
    first_files = read_files(output)
    assert export_quietly(dataset, output)["status"] == "up to date"

    flip_bit(output / "train-00001-of-00003.tfrecord", 100)
    (output / "label_map.csv").unlink()
    assert export_quietly(dataset, output)["kept_shards"] == 2
    assert read_files(output) == first_files

    convert_quietly(write_tree(tmp_path / "pets", "ant/1.jpg"), shards=2, overwrite=True)
    assert export_quietly(dataset, output)["status"] == "exported"
    export_quietly(dataset, tmp_path / "fresh")
    assert read_files(output) == read_files(tmp_path / "fresh")
    assert len(list(output.glob("*.tfrecord"))) == 2


def test_renamed_classes_rewrite_the_records(tmp_path, output):
    class_list = tmp_path / "names.txt"
    for class_names in ("a\nb", "c\nd"):
        class_list.write_text(class_names)
        export_quietly(convert_gradient_array(tmp_path, 255, "uint8", classes=class_list)["output"], output)
    assert {example["image/class/text"][0] for example in read_examples(output)} == {b"c", b"d"}


@pytest.mark.parametrize("uses_processes", [pytest.param(False, id="threads"), pytest.param(True, id="processes")])
def test_damaged_shard_fails_the_export_and_keeps_the_previous_one(
    tmp_path, dataset, output, monkeypatch, uses_processes
):
    export_quietly(dataset, output)
    old_files = read_files(output)
    convert_quietly(write_pets(tmp_path / "pets", 8), shards=3)
    if uses_processes:
        monkeypatch.setattr(executor, "MIN_PROCESS_POOL_COST", 0)
    damaged_shard = list_shard_files(dataset)[1]
    flip_bit(damaged_shard, 200)

    with pytest.raises(DatasetError, match=f"{damaged_shard.name}.*repair") as caught:
        export_quietly(dataset, output)
    assert caught.value.code == "damaged_shard"
    assert read_committed_files(output) == old_files

    convert_quietly(tmp_path / "pets", shards=3)
    assert export_quietly(dataset, output)["splits"] == {"train": 16}
    assert len(read_examples(output)) == 16


@pytest.mark.parametrize("filename", ["notes.txt", "train-00000-of-00003.tfrecord", "label_map.pbtxt", "export.json"])
def test_foreign_files_are_never_replaced(dataset, output, filename):
    error = get_export_error(dataset, write_tree(output, {filename: "{}"}), overwrite=True)
    assert error.code == "foreign_files"
    assert filename in str(error)


def test_export_and_its_dataset_cannot_contain_each_other(dataset):
    assert get_export_error(dataset, dataset).code == "output_inside_dataset"
    assert get_export_error(dataset, dataset / "export").code == "output_inside_dataset"
    assert get_export_error(dataset, dataset.parent).code == "input_inside_output"


def test_exports_and_datasets_never_replace_each_other(tmp_path, dataset, output):
    other_dataset = convert_quietly(tmp_path / "pets", name="other")["output"]
    assert get_export_error(dataset, other_dataset, overwrite=True).code == "output_kind_mismatch"

    export_quietly(dataset, output)
    export_files = read_files(output)
    assert get_convert_error(tmp_path / "pets", output=output, overwrite=True).code == "output_kind_mismatch"
    assert read_files(output) == export_files


def test_export_of_another_dataset_requires_overwrite(tmp_path, dataset, output):
    other_dataset = convert_quietly(tmp_path / "pets", name="other")["output"]
    export_quietly(dataset, output)

    error = get_export_error(other_dataset, output)
    assert error.code == "source_changed"
    assert "--overwrite" in str(error)

    assert export_quietly(other_dataset, output, overwrite=True)["shards"] == {"train": 1}
    assert len(read_examples(output)) == 12


def test_edited_export_manifest_cannot_claim_a_foreign_file(dataset, output):
    export_quietly(dataset, output)
    edited_manifest = (output / "export.json").read_text().replace("label_map.csv", "mine.txt")
    write_tree(output, {"mine.txt": "", "export.json": edited_manifest})

    error = get_export_error(dataset, output)

    assert isinstance(error, DatasetError)
    assert "export.json" in str(error)


def test_killed_export_is_complete_or_has_no_manifest_and_a_rerun_finishes_it(tmp_path, dataset, output):
    export_quietly(dataset, tmp_path / "old")
    convert_quietly(write_pets(tmp_path / "pets", 8), shards=2, overwrite=True)
    export_quietly(dataset, tmp_path / "new")
    old_files = read_files(tmp_path / "old")
    new_files = read_files(tmp_path / "new")

    interrupted_commit_count = 0
    for phase, step in [("step", 4), *(("publishing", step) for step in (2, 5, 9, 12))]:
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(tmp_path / "old", output)
        process = run_process(
            sys.executable, "-c", KILL_AT_STEP_SCRIPT, step, phase, "export", dataset, "--output", output
        )
        assert process.returncode == -signal.SIGKILL

        if (output / "export.json").exists():
            assert read_committed_files(output) in (old_files, new_files)
        else:
            interrupted_commit_count += 1
        assert get_convert_error(tmp_path / "pets", output=output, overwrite=True).code == "output_kind_mismatch"

        export_quietly(dataset, output)
        assert read_files(output) == new_files
    assert interrupted_commit_count > 1


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_dataset_and_output_in_an_object_store(tmp_path, output, scheme):
    with use_emulator(scheme) as server:
        dataset_url = f"{server.root}/dataset"
        export_url = f"{server.root}/dataset-export"
        for shard_count in (3, 2):
            convert_quietly(write_pets(tmp_path / "pets"), output=dataset_url, shards=shard_count, overwrite=True)
            report = export_quietly(dataset_url, export_url)
        assert export_quietly(dataset_url, export_url)["status"] == "up to date"

        export_quietly(dataset_url, output)
        object_names = [entry.name for entry in files.walk_files(export_url)]
        assert {name: files.read_bytes(f"{export_url}/{name}") for name in object_names} == read_files(output)

    assert f"input_path: {export_url}/train-*.tfrecord" in report["config"]
    assert len(read_examples(output)) == 12
    assert any("cannot read s3://" in note for note in report["notes"]) == (scheme == "s3")


def test_command_prints_a_valid_configuration_file(tmp_path):
    convert_quietly(write_pets(tmp_path / "pets"), validation=0.5)
    output = tmp_path / "é: #1 [a]\nb"
    glob_escaped_output = f"{tmp_path}/é: #1 [[]a]\nb"

    process = run_tfshard("export", "pets", "--output", output)

    assert process.stderr == "Exporting 12 images\n"
    assert process.stdout.startswith("# Exported pets: 12 records")
    assert "--experiment=resnet_imagenet" in process.stdout
    assert yaml.safe_load(process.stdout) == {
        "task": {
            "model": {"num_classes": 2},
            "train_data": {"input_path": f"{glob_escaped_output}/train-*.tfrecord", "decode_jpeg_only": True},
            "validation_data": {
                "input_path": f"{glob_escaped_output}/validation-*.tfrecord",
                "decode_jpeg_only": True,
                "drop_remainder": False,
            },
        },
        "trainer": {"validation_steps": -1},
    }

    report = json.loads(run_tfshard("export", "pets", "--output", output, "--json", "--runner=direct").stdout)
    assert report == export_quietly("pets", output)
    assert report["status"] == "up to date"
    assert report["config"] in process.stdout


@pytest.mark.parametrize(
    "arguments, exit_status, expected_text",
    [
        pytest.param("pets", 2, "--output DIR", id="missing-output"),
        pytest.param("pest --output output", 1, "no dataset", id="unknown-dataset"),
        pytest.param("pets --output output --size 8", 2, "--size", id="convert-option"),
    ],
)
def test_command_reports_errors_without_traceback(tmp_path, output, arguments, exit_status, expected_text):
    process = run_tfshard("export", *arguments.split(), cwd=tmp_path)
    assert process.returncode == exit_status
    assert expected_text in process.stderr
    assert "Traceback" not in process.stderr
    assert not output.exists()
