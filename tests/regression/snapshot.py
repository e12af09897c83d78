"""Reduces a result to the data that must not change, and stores and compares such snapshots.

A snapshot omits the wording of messages, absolute paths and byte sizes. It has exact hashes of lossless pixels, and
block means of JPEG or resized pixels, whose exact values depend on the processor.
"""

import hashlib
import io
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

import readers
from tests.regression.formats import parse_tfrecords

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"

_FLOAT_TOLERANCE = 2e-4  # floats are rounded to 4 decimals
_TOLERANCE_BY_KEY = {"block_means": 2, "approximate_value_range": 8}  # in 8-bit levels
_EXTENSIBLE_MAPPINGS = re.compile(r"/report(/settings|/examples/\d+)?|/error_options")  # these may gain keys
_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
_OPTION = re.compile(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*")
_PIXEL_KEYS = {"id", "image", "height", "width", "channels", "mask"}  # described from the decoded record
_EXPORTED_IMAGE_KEYS = {"image/encoded", "image/segmentation/class/encoded"}


def remove_directory_prefix(report: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Returns `report` as JSON data in which each path below `directory` is relative."""
    text = json.dumps(report)
    for prefix in (directory.resolve(), directory):
        text = text.replace(json.dumps(f"{prefix}{os.sep}")[1:-1], "")
    return json.loads(text)


def _extract_numbers(text: str) -> list[float]:
    return sorted({float(number.replace(",", "")) for number in _NUMBER.findall(text)})


def normalize_report(report: dict[str, Any]) -> dict[str, Any]:
    """Removes prose and byte sizes. Each note is reduced to its distinct numbers, and their order is ignored."""
    normalized = dict(report)
    for key in ("layout", "target", "bytes"):
        if key in report:
            normalized[key] = "present" if report[key] else "empty"
    for key in ("columns", "rejected_examples"):
        if key in report:
            normalized[key] = list(report[key])
    if "examples" in report:
        normalized["examples"] = [example | {"target": "present"} for example in report["examples"]]
    normalized["notes"] = sorted(map(_extract_numbers, report["notes"]))
    return normalized


def describe_failure(report: dict[str, Any]) -> dict[str, Any]:
    """A reworded message must name the same options, and may name more, such as the option that was invalid."""
    options = dict.fromkeys(sorted(_OPTION.findall(report["error"])), "named")
    return {"status": report.get("status"), "error_options": options}


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _to_json(value.tolist())
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else round(value, 4)
    return value.decode() if isinstance(value, bytes) else value


def _hash_pixels(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.astype(pixels.dtype.newbyteorder("<")).tobytes()).hexdigest()[:12]


def _describe_pixels(pixels: np.ndarray, is_exact: bool) -> dict[str, Any]:
    if is_exact:
        return {"shape": list(pixels.shape), "hash": _hash_pixels(pixels)}
    quadrants = [block for half in np.array_split(pixels, 2, axis=0) for block in np.array_split(half, 2, axis=1)]
    means = [round(mean) for block in quadrants for mean in block.mean(axis=(0, 1)).tolist()]
    return {"shape": list(pixels.shape), "block_means": means}


def _describe_mask(mask: np.ndarray) -> dict[str, Any]:
    """Nearest-neighbour resizing is exact, so a mask always has a hash."""
    values, counts = np.unique(mask, return_counts=True)
    pixel_counts = dict(zip(map(str, values.tolist()), counts.tolist(), strict=True))
    return _describe_pixels(mask, is_exact=True) | {"pixel_counts": pixel_counts}


def _detect_encoding(data: bytes) -> str:
    if data.startswith(b"\x89PNG"):
        return "png"
    return "jpeg" if data.startswith(b"\xff\xd8\xff") else "raw"


def _describe_record(record: Any, features: dict[str, list], is_resized: bool) -> dict[str, Any]:
    """`record` is what `readers.records` returns, and `features` is the same record as it is stored."""
    encoding = _detect_encoding(features["image"][0])
    return {
        "id": record.id,
        "target": _describe_mask(record.label) if "mask" in features else _to_json(record.label),
        "stored": {key: _to_json(features[key]) for key in sorted(features.keys() - _PIXEL_KEYS)},
        "encoding": encoding,
        **_describe_pixels(record.image, is_exact=not is_resized and encoding != "jpeg"),
    }


def _group_rejected_ids(path: Path) -> list[list[str]]:
    """Returns the rejected ids, with one list for each distinct reason."""
    ids_by_reason = defaultdict(list)
    for entry in map(json.loads, path.read_bytes().splitlines()):
        ids_by_reason[entry["reason"]].append(entry["id"])
    return sorted(map(sorted, ids_by_reason.values()))


def describe_dataset(report: dict[str, Any], directory: Path, is_resized: bool) -> dict[str, Any]:
    record_counts = {}
    records = {}
    for split in report["splits"]:
        examples = []
        for path in sorted(directory.glob(f"*-{split}.tfrecord-*")):
            shard_examples = parse_tfrecords(path.read_bytes())
            record_counts[path.name] = len(shard_examples)
            examples += shard_examples
        pairs = zip(readers.records(directory, split), examples, strict=True)
        records[split] = [_describe_record(record, features, is_resized) for record, features in pairs]

    normalized = normalize_report(report)
    if is_resized or "jpeg" in report["encodings"]:
        normalized["approximate_value_range"] = normalized.pop("value_range")
    return {
        "report": normalized,
        "classes": list(readers.info(directory).classes),
        "class_files": {path.name: path.read_text("utf-8") for path in sorted(directory.glob("*.labels.txt"))},
        "rejected_ids": _group_rejected_ids(directory / "rejected.jsonl"),
        "shards": record_counts,
        "records": records,
    }


def _describe_exported_record(features: dict[str, list]) -> dict[str, Any]:
    description = {}
    for key, values in sorted(features.items()):
        if key in _EXPORTED_IMAGE_KEYS:
            with Image.open(io.BytesIO(values[0])) as image:
                description[key] = _describe_pixels(np.atleast_3d(image), is_exact=image.format == "PNG")
        else:
            description[key] = _to_json(values)
    return description


def describe_export(report: dict[str, Any], directory: Path) -> dict[str, Any]:
    return {
        "report": normalize_report(report) | {"config": yaml.safe_load(report["config"] or "")},
        "label_maps": {path.name: path.read_text("utf-8") for path in sorted(directory.glob("label_map.*"))},
        "records": {
            path.name: [_describe_exported_record(features) for features in parse_tfrecords(path.read_bytes())]
            for path in sorted(directory.glob("*.tfrecord"))
        },
    }


def _format_json(value: Any, depth: int = 0) -> str:
    """Writes one line for each entry of the top two levels, and for each record."""
    indent = " " * (depth + 1)
    if isinstance(value, dict) and value and depth < 2:
        lines = [f"{indent}{json.dumps(key)}: {_format_json(item, depth + 1)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent[1:]}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        lines = [indent + json.dumps(item, separators=(",", ":")) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent[1:]}]"
    return json.dumps(value, separators=(",", ":"))


def save_snapshot(name: str, snapshot: dict[str, Any]) -> None:
    (SNAPSHOT_DIRECTORY / f"{name}.json").write_text(_format_json(snapshot) + "\n")


def load_snapshot(name: str) -> dict[str, Any]:
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text())


def _is_equal(expected: Any, actual: Any, tolerance: float) -> bool:
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, float):
        return abs(expected - actual) <= max(tolerance, _FLOAT_TOLERANCE)
    if isinstance(expected, int):
        return abs(expected - actual) <= tolerance
    return expected == actual


def find_differences(expected: Any, actual: Any, path: str = "", tolerance: float = 0) -> Iterator[str]:
    """Yields a message for each difference between two snapshots, with the path of the value."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(value, actual[key], f"{path}/{key}", _TOLERANCE_BY_KEY.get(key, 0))
            else:
                yield f"{path}/{key}: missing"
        if not _EXTENSIBLE_MAPPINGS.fullmatch(path):
            yield from (f"{path}/{key}: unexpected, got {actual[key]!r}" for key in actual if key not in expected)
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*pair, f"{path}/{index}", tolerance)
    elif not _is_equal(expected, actual, tolerance):
        yield f"{path}: expected {expected!r}, got {actual!r}"


def assert_snapshots_match(expected: Any, actual: Any) -> None:
    differences = list(find_differences(expected, actual))
    assert not differences, "\n".join([f"{len(differences)} differences from release 0.3.0:", *differences[:30]])
