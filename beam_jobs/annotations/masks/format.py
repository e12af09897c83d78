"""The annotation format of `--masks`. It separates the masks from the images, and matches each mask to its image."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs import name_patterns
from beam_jobs.annotations import sidecars
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile, mark_consumed
from beam_jobs.annotations.directory_layout import get_basename, get_parent
from beam_jobs.annotations.masks import discovery
from beam_jobs.annotations.masks.class_table import MaskClassTable, read_class_table
from beam_jobs.annotations.masks.encoding_inference import infer_mask_encoding
from beam_jobs.annotations.source_splits import has_class_directories, resolve_source_splits
from beam_jobs.builders.targets import add_target
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import ColumnKind, LabelSpec, RawColumn
from beam_jobs.source_scan import Exclusion, SourceScan, apply_exclusions
from schemas.errors import AmbiguousInputError, Interpretation, RejectionCode, TfshardError, format_list
from schemas.features.mask import MaskFile, MaskReference
from schemas.naming import SPLITS
from schemas.storage import files

_IMAGE_SETS_DIRECTORY = "Segmentation"  # in VOC's `ImageSets`, with the split lists for segmentation
_CLASS_TABLE_NAMES = ("_classes.csv", "class_dict.csv", "label_colors.txt", "labelmap.txt", "class_names.txt")
_PART_NUMBER = re.compile(r"(?<=[a-zA-Z])[-_ ]?\d+$")  # the end of the stem `7_mask_1`
_VARIANT_SUFFIX = re.compile(r"[-_ ][a-zA-Z]+\.\w+$")  # such as `_labelIds.png`


class _MaskDirectory(NamedTuple):
    location: AnnotationFile
    masks: Sequence[MaskFile]  # their names are the paths that `SidecarMatcher` takes
    split: str = ""  # from `--masks SPLIT=PATH`


def is_requested(context: AnnotationContext) -> bool:
    return bool(context.settings.masks)


def find_arguments(context: AnnotationContext) -> list[str]:
    """Returns the arguments that select the source's masks, or nothing if it has none in a standard layout."""
    masks_by_directory = _detect_masks(context)
    if not masks_by_directory:
        return []
    image_context = ignore_masks(context)
    if "" in masks_by_directory and has_class_directories(image_context):
        return []  # the directories may be the target, and `discovery.check_no_unread_masks` offers both
    directories = [directory or context.source_name for directory in masks_by_directory]
    arguments = list(Interpretation.from_option("", "--masks", directories).arguments)
    mask_count = sum(map(len, masks_by_directory.values()))
    if sidecars.is_partially_annotated(_IMAGE_SETS_DIRECTORY, mask_count, image_context):
        arguments.append("--only-listed")
    return arguments


def annotate(context: AnnotationContext) -> SourceScan:
    """Returns the scan with masks as its target: those that `--masks` names, or else those in the source."""
    context = _ignore_auxiliary_masks(context)
    directories = _list_mask_directories(context)
    class_table_files = _find_class_tables(context)
    class_table = _read_class_tables(class_table_files, context)
    source_mask_ids = {
        mask.name for directory in directories if directory.location.source_path is not None for mask in directory.masks
    }
    # Masks that `--masks` does not name must not become records either.
    context = ignore_masks(context.without_images(source_mask_ids))
    if not len(context.scan.samples):
        raise TfshardError(
            f"--masks: all images in {context.source_name} would be masks. Pass the directory that has only the masks.",
            "only_masks",
        )

    scan = resolve_source_splits(context, sidecars.find_image_sets(_IMAGE_SETS_DIRECTORY, context)).scan
    scan, masks_by_sample = _match_masks(scan, directories, context)
    outcomes = {sample_index: _combine_masks(masks) for sample_index, masks in masks_by_sample.items()}
    if all(isinstance(outcome, Exclusion) for outcome in outcomes.values()):
        _check_single_variant(next(iter(masks_by_sample.values())), source_mask_ids)
    matched_masks = [mask for masks in masks_by_sample.values() for mask in masks]
    inferred = infer_mask_encoding(matched_masks, class_table, context.settings.workers)

    scan = mark_consumed(scan, [file.source_path for file in class_table_files])
    scan, sample_masks = apply_exclusions(scan, [outcomes.get(index) for index in range(len(scan.samples))])
    references = [MaskReference(masks, inferred.encoding) if masks else None for masks in sample_masks]
    label_spec = LabelSpec(declared_names=dict(enumerate(inferred.classes)))
    column = RawColumn.from_objects(ColumnKind.MASK, references, MaskReference((), inferred.encoding), label_spec)
    layout = f"masks from {format_list(directory.location.name for directory in directories)}: {inferred.description}"
    scan = scan.with_diagnostics(Diagnostics(layout=(layout,)))
    return add_target(scan, column, context.create_unannotated_exclusion("the masks", "file"))


def ignore_masks(context: AnnotationContext) -> AnnotationContext:
    """Returns the context without the samples that are masks of any kind. They are reported as ignored files."""
    context = _ignore_auxiliary_masks(context)
    mask_ids = set[str]().union(*_detect_masks(context).values())
    return context.without_images(mask_ids, "mask, and the target is another") if mask_ids else context


def _get_image_file_ids(context: AnnotationContext) -> list[str]:
    """Returns the ids of the samples that are image files, and so may be masks. A record never is one."""
    return context.scan.samples.ids.tolist() if context.record_paths is None else []


def _detect_masks(context: AnnotationContext) -> dict[str, list[str]]:
    """Returns the ids of the masks in a standard layout, by directory. Masks beside their images have the key ""."""
    ids = _get_image_file_ids(context)
    class_list = context.annotation_files.class_list
    if masks_by_directory := discovery.find_masks_by_directory(ids, class_list.names if class_list else ()):
        return masks_by_directory
    mask_ids = discovery.find_masks_by_suffix(ids)
    return {"": mask_ids} if mask_ids else {}


def _ignore_auxiliary_masks(context: AnnotationContext) -> AnnotationContext:
    """Returns the context without color previews, and without instance masks unless `--masks` names their directory."""
    locations = context.annotation_files.by_option_value
    explicit_directories = {locations[option.value].source_path for option in context.settings.masks}
    ids = _get_image_file_ids(context)
    if instance_ids := {id for id in discovery.find_instance_masks(ids) if get_parent(id) not in explicit_directories}:
        context = context.without_images(instance_ids, "instance mask, which is not stored")
    if preview_ids := set(discovery.find_color_previews(ids)):
        context = context.without_images(preview_ids, "copy of a mask in colours")
    return context


def _list_mask_directories(context: AnnotationContext) -> list[_MaskDirectory]:
    """Returns the directories of `--masks`, or else those that are detected in the source, each with its masks."""
    samples = context.scan.samples
    file_stats = dict(zip(samples.ids.tolist(), samples.rows[["size", "version_hash"]].tolist(), strict=True))

    def create_mask_file(id: str) -> MaskFile:
        size, version_hash = file_stats[id]
        return MaskFile(id, f"{context.root}/{id}", size, str(version_hash))

    if not is_requested(context):
        return [
            _MaskDirectory(context.get_source_file(directory), list(map(create_mask_file, mask_ids)))
            for directory, mask_ids in _detect_masks(context).items()
        ]
    directories = []
    for option in dict.fromkeys(context.settings.masks):
        location = context.annotation_files.by_option_value[option.value]
        if location.source_path is None:
            masks = _list_external_masks(location)
        else:
            mask_ids = discovery.find_masks_within(location.source_path, _get_image_file_ids(context))
            masks = list(map(create_mask_file, mask_ids))
        if not masks:
            raise TfshardError(
                f"--masks: {location.display_path} is not a directory of images. Pass the directory of the masks.",
                "no_masks_found",
            )
        directories.append(_MaskDirectory(location, masks, option.split))
    return directories


def _list_external_masks(directory: AnnotationFile) -> list[MaskFile]:
    """Returns the class masks in a directory outside the source. A broken link has the size -1."""
    entries = [
        entry for entry in sidecars.walk_external_directory(directory) if name_patterns.is_image_name(entry.name)
    ]
    paths = [entry.name for entry in entries]
    auxiliary_paths = {*discovery.find_instance_masks(paths), *discovery.find_color_previews(paths)}
    return [
        MaskFile(
            name=entry.name,
            path=files.join_path(directory.read_path, entry.name),
            size=entry.size if entry.kind == "file" else -1,
            version=entry.version,
        )
        for entry in entries
        if entry.name not in auxiliary_paths
    ]


def _match_masks(
    scan: SourceScan, directories: Sequence[_MaskDirectory], context: AnnotationContext
) -> tuple[SourceScan, dict[int, list[MaskFile]]]:
    """Returns the scan with its final splits, and the masks by sample index.

    A directory of `--masks SPLIT=PATH` is matched to the images of that split. If the split has no images, it is
    matched to all, and those that have a mask in it move to that split.
    """
    image_paths = sidecars.get_image_paths(context, scan)
    splits = scan.samples.rows["split"].copy()
    split_names = np.array(SPLITS)[splits]
    indices_by_split: dict[str, Sequence[int]] = {}
    matchers_by_split = {}
    for split in {directory.split for directory in directories}:
        indices_by_split[split] = np.flatnonzero(split_names == split).tolist() or range(len(image_paths))
        matchers_by_split[split] = sidecars.SidecarMatcher(
            [image_paths[index] for index in indices_by_split[split]],
            allows_suffixes=True,
            excluded_paths=scan.auxiliary_files.excluded,
        )

    masks_by_sample = defaultdict(list)
    directories_by_sample: dict[int, _MaskDirectory] = {}
    unmatched_paths = []
    for directory in directories:
        for mask in directory.masks:
            index_in_split = matchers_by_split[directory.split].find_image(mask.name)
            if index_in_split is None:
                unmatched_paths.append(mask.name)
                continue
            sample_index = indices_by_split[directory.split][index_in_split]
            first_directory = directories_by_sample.setdefault(sample_index, directory)
            if first_directory is not directory:
                locations = (first_directory.location, directory.location)
                raise AmbiguousInputError(
                    f"{scan.samples.ids[sample_index]} has a mask in two directories, and a record stores only one.",
                    [Interpretation("", ["--masks", location.option_value]) for location in locations],
                    "multiple_mask_directories",
                )
            masks_by_sample[sample_index].append(mask)
            if directory.split:
                splits[sample_index] = SPLITS.index(directory.split)
    if not masks_by_sample:
        raise TfshardError(
            f"No mask is named like an image: the masks are like {unmatched_paths[0]}, and the images like "
            f"{format_list(image_paths[:1])}. Give each mask its image's name, with or without a suffix such as _mask.",
            "no_matching_images",
        )
    diagnostics = Diagnostics(notes=sidecars.describe_unmatched_files(unmatched_paths, "masks"))
    return scan.with_splits(splits).with_diagnostics(diagnostics), masks_by_sample


def _combine_masks(masks: Sequence[MaskFile]) -> tuple[MaskFile, ...] | Exclusion:
    """Returns one image's files if they are parts of one mask: `7_mask` and `7_mask_1`, but not `7_cat` and `7_dog`."""
    variants = {
        (get_parent(mask.name), _PART_NUMBER.sub("", sidecars.get_stem(mask.name)), os.path.splitext(mask.name)[1])
        for mask in masks
    }
    if len(variants) == 1:
        return tuple(masks)
    reason = f"has several masks: {format_list(mask.name for mask in masks)}"
    return Exclusion(reason, RejectionCode.CONFLICTING_ANNOTATIONS)


def _check_single_variant(masks: Sequence[MaskFile], source_mask_ids: Collection[str]) -> None:
    """Raises `AmbiguousInputError` if `--exclude` can choose among the `masks` of one image by their last words.

    It is for sources in which every image has several masks, such as Cityscapes with `labelIds` and `labelTrainIds`.
    `--exclude` applies only to the masks in the source, which are `source_mask_ids`.
    """
    paths = [mask.name for mask in masks]
    globs = {"*" + match[0] for path in paths if path in source_mask_ids and (match := _VARIANT_SUFFIX.search(path))}
    if len(globs) == len(paths):
        raise AmbiguousInputError(
            f"Each image has several masks, such as {format_list(paths)}, and a record stores only one.",
            [Interpretation.from_option(glob, "--exclude", sorted(globs - {glob})) for glob in sorted(globs)],
            "multiple_mask_variants",
        )


def _find_class_tables(context: AnnotationContext) -> list[AnnotationFile]:
    """Returns the file of `--classes`, or else the source's files that have a usual name for a class table."""
    if context.settings.classes:
        return [context.annotation_files.by_option_value[context.settings.classes]]
    paths = context.scan.auxiliary_files.files
    return [context.get_source_file(path) for path in paths if get_basename(path) in _CLASS_TABLE_NAMES]


def _read_class_tables(table_files: Sequence[AnnotationFile], context: AnnotationContext) -> MaskClassTable | None:
    """Returns the table on which all of `table_files` agree, or None if there is no file."""
    files_by_table = {read_class_table(file, context.settings.text_encoding): file for file in table_files}
    sidecars.check_class_lists_agree(files_by_table.values(), context)
    return next(iter(files_by_table), None)
