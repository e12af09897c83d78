"""Writes boxes and masks as annotation tools do, and returns what a conversion would store, without running Beam."""

import io
import json
import tempfile
from dataclasses import dataclass

import numpy as np
from PIL import Image

from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.settings import Settings
from beam_jobs.sources.detection import detect_source
from beam_jobs.tasks.scan import scan_source
from schemas import example
from schemas.errors import AmbiguousInputError, BadImage
from schemas.images.preprocess import preprocess_image
from schemas.naming import SPLITS
from tests.beam_jobs.scan_helpers import get_scan_error, get_suggested_options
from tests.helpers import write_tree

SPATIAL_TARGET_KINDS = ("boxes", "masks")
HEIGHT, WIDTH = 24, 32  # the default size of `helpers.make_image`


def make_coco_json(boxes_by_file, categories=((1, "cat"), (7, "dog")), size=(HEIGHT, WIDTH), **annotation_fields):
    """Each box is (category id, x, y, width, height). `annotation_fields` are added to every annotation."""
    height, width = size
    images = [
        {"id": image_id, "file_name": file_name, "height": height, "width": width}
        for image_id, file_name in enumerate(boxes_by_file)
    ]
    annotations = [
        {"image_id": image_id, "category_id": category_id, "bbox": box, **annotation_fields}
        for image_id, boxes in enumerate(boxes_by_file.values())
        for category_id, *box in boxes
    ]
    category_objects = [{"id": category_id, "name": name} for category_id, name in categories]
    return json.dumps({"images": images, "annotations": annotations, "categories": category_objects})


def make_voc_xml(*boxes, size=(HEIGHT, WIDTH), file_name="", extra_object_xml=""):
    """Each box is (name, xmin, ymin, xmax, ymax). `file` is the <filename>, and `more` is XML for every <object>."""
    height, width = size
    objects = "".join(
        f"<object><name>{name}</name>{extra_object_xml}<bndbox>"
        f"<xmin>{xmin}</xmin><ymin>{ymin}</ymin><xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox></object>"
        for name, xmin, ymin, xmax, ymax in boxes
    )
    header = f"<filename>{file_name}</filename><size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{header}{objects}</annotation>"


def encode_image(pixels, format="PNG", palette=None, **save_options):
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    buffer = io.BytesIO()
    image.save(buffer, format, **save_options)
    return buffer.getvalue()


def make_stripes(*values, size=(HEIGHT, WIDTH), dtype=np.uint8):
    """Returns pixels with one vertical stripe for each gray level or color in `values`."""
    height, width = size
    row = np.array(values, dtype)[np.arange(width) * len(values) // width]
    return np.repeat(row[None], height, axis=0)


def make_mask(*values, **encoding_options):
    """Returns an image file of `make_stripes(*values)`, by default a PNG."""
    return encode_image(make_stripes(*values), **encoding_options)


def write_annotated_source(root, kind, count=12):
    """Writes `count` train images with targets of one of `KINDS`, and one test image without a target.

    Train image n has n % 3 boxes, or a mask of the classes 0 and n % 3.
    """
    write_tree(root, "test/images/0.jpg", *(f"train/images/{index}.jpg" for index in range(count)))
    if kind == "masks":
        return write_tree(root, {f"train/masks/{index}.png": make_mask(0, index % 3) for index in range(count)})
    boxes = [(1, 8, 6, 8, 12), (7, 0, 0, 32, 12)]
    boxes_by_file = {f"{index}.jpg": boxes[: index % 3] for index in range(count)}
    return write_tree(root, {"train/boxes.json": make_coco_json(boxes_by_file)})


def encode_and_decode(feature, value, image, sample_id="id"):
    """Returns the decoded record of a preprocessed `image` and a scanned `value`, and the changes that were counted."""
    stored_value, changes = feature.apply_geometry(value, image.geometry)
    parts = example.encode_record_parts(image.data, image.shape, sample_id, feature.encode_value(stored_value), False)
    return example.decode_record(b"".join(parts)), list(changes)


@dataclass
class StoredAnnotations:
    """What a conversion would store and report. Each dict except `ignored_counts` is keyed by sample id."""

    classes: list
    splits: dict
    targets: dict
    records: dict
    rejection_codes: dict
    rejection_reasons: dict
    changes: list
    ignored_counts: dict
    notes: str
    layout: str

    @property
    def boxes(self):
        """Each image's boxes, as (class name, xmin, ymin, xmax, ymax)."""
        return {
            sample_id: [
                (self.classes[class_index], *corners)
                for class_index, corners in zip(target["labels"], target["boxes"].round(2).tolist(), strict=True)
            ]
            for sample_id, target in self.targets.items()
        }

    @property
    def stripe_values(self):
        """The distinct values of each mask's first row, from left to right."""
        return {sample_id: list(dict.fromkeys(mask[0, :, 0].tolist())) for sample_id, mask in self.targets.items()}


def convert_in_memory(source_path, **options):
    settings = Settings(source_path, **options)
    records = {}
    changes = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        source = detect_source(settings, scratch_directory, quiet=True)
        scan = scan_source(source, AnnotationFiles.from_settings(settings, source.root), settings)
        samples = scan.samples
        feature = scan.schema.target
        rejections = list(scan.diagnostics.rejected)
        values = samples.values[feature.name]
        for sample_id, value, data in zip(samples.ids, values, source.read_images(samples), strict=True):
            try:
                image = preprocess_image(data, settings.image_options)
                records[sample_id], record_changes = encode_and_decode(feature, value, image, sample_id)
                changes += record_changes
            except BadImage as error:
                rejections.append((sample_id, str(error), error.code))
    targets = {sample_id: feature.decode_value(record) for sample_id, record in records.items()}
    stats = feature.compute_stats(list(targets.values()))
    return StoredAnnotations(
        classes=list(feature.with_stats({"all": stats}).classes),
        splits={sample_id: SPLITS[split] for sample_id, split in zip(samples.ids, samples.rows["split"], strict=True)},
        targets=targets,
        records=records,
        rejection_codes={sample_id: code for sample_id, _, code in rejections},
        rejection_reasons={sample_id: reason for sample_id, reason, _ in rejections},
        changes=changes,
        ignored_counts={reason: ignored.count for reason, ignored in scan.diagnostics.ignored.items()},
        notes="\n".join(scan.diagnostics.notes),
        layout="; ".join(scan.diagnostics.layout),
    )


def get_interpretation_options(source_path, expected_code):
    """Asserts that the scan is ambiguous. Returns keyword arguments for each interpretation without a placeholder."""
    error = get_scan_error(source_path)
    assert isinstance(error, AmbiguousInputError)
    assert error.code == expected_code
    return get_suggested_options(error)
