"""Turns the scanned records of a source into a `SourceScan` with ids, a target, columns and groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_jobs import name_patterns
from beam_jobs.annotations.context import AnnotationContext, AnnotationFiles
from beam_jobs.annotations.detection import parse_annotations
from beam_jobs.annotations.source_splits import resolve_source_splits
from beam_jobs.builders.groups import GROUP_HEADER_PATTERN, check_no_group_leakage, with_groups
from beam_jobs.settings import NO_GROUPS, Settings
from beam_jobs.source_scan import SourceScan
from beam_jobs.sources.tfrecords import columns, keys
from beam_jobs.sources.tfrecords.declared_classes import ClassDeclarations
from beam_jobs.sources.tfrecords.keys import ExplicitKeys, ObjectKeys
from beam_jobs.sources.tfrecords.metadata import SourceMetadata
from beam_jobs.sources.tfrecords.record_ids import RecordIds, assign_record_ids
from beam_jobs.sources.tfrecords.record_table import KeySelection, RecordFile, RecordTable, format_value
from beam_jobs.sources.tfrecords.target_keys import get_explicit_target_key, infer_target_key, locate_tfshard_target
from beam_jobs.sources.tfrecords.targets import TargetParser
from schemas.features.base import FOLD, Feature


@dataclass(frozen=True)
class RecordFileSet:
    """Where the files of a TFRecord source are read."""

    root: str
    metadata_directory: str  # of the manifest, the ledgers or TensorFlow Datasets' JSON files
    record_files: Sequence[RecordFile]
    class_list_paths: Mapping[str, str]  # where to read each file that may name the classes, by its path in the source


@dataclass(frozen=True)
class RecordParser:
    """Decides what the records' keys mean, by the options and by the source's metadata."""

    settings: Settings
    explicit_keys: ExplicitKeys
    metadata: SourceMetadata
    image_key: str
    sampled_keys: Sequence[str]  # those of the first few records

    @property
    def _has_external_annotations(self) -> bool:
        """Whether the targets come from an option, such as `--labels`, and not from the records."""
        return bool(self.settings.annotation_paths or self.settings.label_pattern)

    @property
    def _group_key(self) -> str | None:
        return None if self.settings.group == NO_GROUPS else self.settings.group

    @property
    def _tfshard_columns(self) -> Sequence[Feature]:
        return self.metadata.schema.columns if self.metadata.schema else ()

    def select_keys(self) -> KeySelection:
        """Returns every key that `parse_records` may need, so that the files are read only once."""
        schema = self.metadata.schema
        inline_keys = {
            *self.settings.columns,
            *(feature.name for feature in self._tfshard_columns),
            self.metadata.id_key,
        }
        mask_keys = {*keys.MASK_KEYS, keys.INSTANCE_MASK_KEY, self.explicit_keys.mask} - inline_keys
        value_keys = {
            *keys.ID_KEYS,
            *keys.LABEL_KEYS,
            *keys.CLASS_NAME_KEYS,
            *keys.HEIGHT_KEYS,
            *keys.WIDTH_KEYS,
            *keys.CHANNEL_KEYS,
            *mask_keys,
            *inline_keys,
            *self._get_required_keys(),
            self._group_key,
            self.metadata.target_key,
        }
        for box_key in filter(None, (*keys.BOX_KEYS, self.explicit_keys.boxes)):
            value_keys.update(ObjectKeys(box_key).all_keys)
        if schema:
            value_keys.update(spec.key for feature in schema.features for spec in feature.field_specs)
        if self.settings.has_sampled_splits:
            value_keys.update(self._find_group_like_keys())
        return KeySelection(
            image_key=self.image_key,
            value_keys=frozenset(filter(None, value_keys - {self.image_key})),
            by_reference_keys=frozenset(filter(None, mask_keys)),
            inline_keys=frozenset(filter(None, inline_keys)),
        )

    def parse_records(
        self, scan: SourceScan, table: RecordTable, file_set: RecordFileSet, annotation_files: AnnotationFiles
    ) -> SourceScan:
        """Completes `scan`, whose samples are those of `table`."""
        for key in self._get_required_keys():
            if key not in table.columns:
                raise table.create_key_error(f"No record has the key {key}", "Name one of those.", "unknown_key")
        ids = assign_record_ids(table, self.explicit_keys.id or self.metadata.id_key)
        samples = replace(table.samples, ids=np.array(ids.unique_ids, object))
        scan = replace(scan, samples=samples).with_diagnostics(ids.diagnostics)
        if self._has_external_annotations or self.settings.split:
            scan = self._join_annotation_files(scan, table, ids, file_set.root, annotation_files)
        if len(scan.samples) and not self._has_external_annotations:
            scan = self._add_target(scan, table.select_samples(scan.samples), ids.key, file_set, annotation_files)
        if not scan.target:
            return scan
        table = table.select_samples(scan.samples)
        return self._add_groups(self._add_columns(scan, table), table, file_set.metadata_directory)

    def _get_required_keys(self) -> list[str]:
        """Returns the keys that the options name. With a table, the options for columns may mean the table's."""
        named_keys = [self.explicit_keys.label, self.explicit_keys.id, self.explicit_keys.mask]
        if not self.settings.annotation_paths:
            named_keys += [*self.settings.target, *self.settings.columns, self._group_key]
        return [key for key in named_keys if key and key != keys.NO_KEY]

    def _find_group_like_keys(self) -> list[str]:
        return [
            key for key in self.sampled_keys if GROUP_HEADER_PATTERN.fullmatch(" ".join(name_patterns.split_words(key)))
        ]

    def _join_annotation_files(
        self, scan: SourceScan, table: RecordTable, ids: RecordIds, root: str, annotation_files: AnnotationFiles
    ) -> SourceScan:
        """Applies annotation files and the id lists of `--split`, which refer to records by the ids that they hold."""
        # The records serve those of `--columns` and `--group` that they have a key for.
        remaining_settings = self.settings.with_parsed_values(
            columns=tuple(key for key in self.settings.columns if key not in table.columns),
            group=NO_GROUPS if self._group_key in table.columns else self.settings.group,
        )
        records = zip(ids.unique_ids, table.get_splits(), ids.stated_ids, strict=True)
        record_paths = {unique_id: f"{split}/{stated_id}" for unique_id, split, stated_id in records}
        context = AnnotationContext(scan, root, annotation_files, remaining_settings, record_paths)
        return parse_annotations(context) if self._has_external_annotations else resolve_source_splits(context).scan

    def _add_target(
        self,
        scan: SourceScan,
        table: RecordTable,
        id_key: str | None,
        file_set: RecordFileSet,
        annotation_files: AnnotationFiles,
    ) -> SourceScan:
        settings = self.settings
        target_key = get_explicit_target_key(self.explicit_keys, settings)
        names_by_key = dict(self.metadata.class_names)
        tfshard_target = None
        if schema := self.metadata.schema:
            stored_target_key, class_key = locate_tfshard_target(schema.target, self.metadata.is_export)
            names_by_key[class_key] = schema.target.classes
            names_by_key |= {feature.name: feature.classes for feature in schema.columns if feature.classes}
            if target_key in (None, stored_target_key) and not settings.target:
                target_key = stored_target_key
                tfshard_target = schema.target
        if not target_key:
            reserved_keys = [key for key in (self.image_key, id_key, self._group_key, *settings.columns) if key]
            source_name = settings.source_path or settings.source
            target_key = infer_target_key(table, self.metadata.target_key, reserved_keys, source_name)
        declarations = ClassDeclarations(
            names_by_key=names_by_key,
            tfshard_target=tfshard_target,
            explicit_list=annotation_files.class_list,
            explicit_file=annotation_files.by_option_value.get(settings.classes or ""),
            list_paths=file_set.class_list_paths,
            text_encoding=settings.text_encoding,
        )
        parser = TargetParser(scan, table, file_set.record_files, settings, declarations)
        return parser.parse_target(target_key, self.explicit_keys.label)

    def _add_columns(self, scan: SourceScan, table: RecordTable) -> SourceScan:
        for feature in self._tfshard_columns:
            is_replaced = feature.name in scan.feature_names or (feature.name == FOLD and self.settings.folds)
            if not is_replaced:
                scan = columns.add_tfshard_column(scan, table, feature)
        tfshard_names = {feature.name for feature in self._tfshard_columns}
        for key in dict.fromkeys(self.settings.columns):
            if key in table.columns and key not in tfshard_names:
                scan = columns.add_key_column(scan, table, key)
        return scan

    def _add_groups(self, scan: SourceScan, table: RecordTable, metadata_directory: str) -> SourceScan:
        if self._group_key and self._group_key in table.columns:
            group_names = [format_value(cell[0]) if cell else None for cell in table.columns[self._group_key]]
            return with_groups(scan, group_names, f"--group {self._group_key}")
        if self.settings.group or self.settings.group_pattern:
            return scan
        scan = columns.add_tfshard_groups(scan, metadata_directory, self.metadata.shards)
        if self.settings.has_sampled_splits and not scan.samples.rows["group_hash"].any():
            ids = scan.samples.ids.tolist()
            candidates = {
                key: {id: format_value(cell[0]) for id, cell in zip(ids, table.columns[key], strict=True) if cell}
                for key in table.find_present_keys(self._find_group_like_keys())
            }
            check_no_group_leakage(scan, candidates, "the records")
        return scan
