"""Decides the split of each TFRecord file: by `--split`, by its dataset's metadata, or by its path."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from posixpath import basename, dirname

from beam_jobs import name_patterns
from beam_jobs.option import SplitValue
from beam_jobs.sources.directory_tree import compile_glob
from beam_jobs.sources.tfrecords.discovery import ShardSeries, list_path_prefixes, suggest_globs
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, format_list
from schemas.naming import SPLITS

_IMAGE_SIZE = re.compile(r"\d+x\d+")  # as in `train-224x224.tfrec`


def match_split_options(
    paths: Sequence[str], root: str, split_options: Sequence[SplitValue]
) -> dict[SplitValue, list[str]]:
    """Returns the files that each `--split` selects. An option that selects none, such as a list of ids, is omitted.

    A value is a file, a directory or a glob, relative to the source's `root` or to the working directory.
    """

    def find_selected_paths(value: str) -> list[str]:
        if value.rstrip("/") in (".", root):
            return list(paths)
        matchers = compile_glob(value, root), compile_glob(os.path.abspath(value), root)
        return [path for path in paths if any(any(map(matcher, list_path_prefixes(path))) for matcher in matchers)]

    return {option: selected for option in split_options if (selected := find_selected_paths(option.value))}


def assign_file_splits(
    paths: Sequence[str],
    source_name: str,
    paths_by_option: Mapping[SplitValue, Sequence[str]],
    declared_splits: Mapping[str, str],
    default_split: str,
) -> dict[str, str]:
    """Returns the split of each of `paths`.

    `declared_splits` has the name that a file's own dataset gives its split. `default_split` applies if no path at all
    mentions a split.
    """
    explicit_splits: dict[str, str] = {}
    for option, selected_paths in paths_by_option.items():
        for path in selected_paths:
            if explicit_splits.setdefault(path, option.split) != option.split:
                raise TfshardError(
                    f"--split gives {path} both {explicit_splits[path]} and {option.split}. Name it once.",
                    "conflicting_splits",
                )

    mentioned_splits = {
        path: _find_mentioned_splits(path, declared_splits.get(path)) for path in paths if path not in explicit_splits
    }
    if not any(mentioned_splits.values()) and not declared_splits and default_split not in explicit_splits.values():
        mentioned_splits = {path: {default_split} for path in mentioned_splits}
    if unclear_paths := [path for path, splits in mentioned_splits.items() if len(splits) != 1]:
        globs = _suggest_globs_among(unclear_paths, paths)
        raise AmbiguousInputError(
            f"In {source_name}, the names do not show the split of {format_list(unclear_paths, 3)}.",
            [
                *(
                    Interpretation.from_option(split, "--split", [f"{split}={glob}" for glob in globs])
                    for split in SPLITS
                ),
                Interpretation.from_option("a dataset without them", "--exclude", globs),
            ],
            "unknown_file_split",
        )
    inferred_splits = {path: splits.pop() for path, splits in mentioned_splits.items()}
    _check_one_set_for_each_split(inferred_splits, paths, source_name, declared_splits)
    return inferred_splits | explicit_splits


def _suggest_globs_among(selected_paths: Sequence[str], all_paths: Sequence[str]) -> list[str]:
    return suggest_globs(selected_paths, sorted(set(all_paths) - set(selected_paths)))


def _find_mentioned_splits(path: str, declared_split: str | None) -> set[str]:
    if declared_split:
        names = [declared_split]
    else:
        *directories, filename = path.split("/")
        names = [*directories, *name_patterns.split_words(filename)]
    splits = (name_patterns.parse_split_name(name) or name_patterns.find_mentioned_split(name) for name in names)
    return set(filter(None, splits))


def _check_one_set_for_each_split(
    splits: Mapping[str, str], all_paths: Sequence[str], source_name: str, declared_splits: Mapping[str, str]
) -> None:
    """Files of one split in different directories, image sizes or series may hold the same images again."""
    sets_by_split: dict[str, dict[object, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, split in splits.items():
        series = ShardSeries.from_path(path)
        series_key = series and (series.prefix, series.total)
        set_key = declared_splits.get(path) or (*_IMAGE_SIZE.findall(basename(path)), series_key)
        sets_by_split[split][dirname(path), set_key].append(path)
    for split, file_sets in sets_by_split.items():
        if len(file_sets) > 1:
            raise _create_several_sets_error(split, list(file_sets.values()), all_paths, source_name)


def _create_several_sets_error(
    split: str, file_sets: Sequence[Sequence[str]], all_paths: Sequence[str], source_name: str
) -> AmbiguousInputError:
    first_set, *other_sets = file_sets
    unwanted_paths = [path for file_set in other_sets for path in file_set]
    top_directory = dirname(first_set[0]).partition("/")[0]
    is_in_own_directory = not any(path.startswith(f"{top_directory}/") for path in unwanted_paths)
    if top_directory and is_in_own_directory and not name_patterns.parse_split_name(top_directory):
        # Keep that directory as a whole, so that the other splits come from the same set.
        unwanted_paths = [path for path in all_paths if not path.startswith(f"{top_directory}/")]
    split_globs = _suggest_globs_among([path for file_set in file_sets for path in file_set], all_paths)
    return AmbiguousInputError(
        f"{source_name} has {len(file_sets)} sets of {split} files, which may hold the same images: "
        f"{format_list(file_set[0] for file_set in file_sets)}. "
        "For any one set, give its directory or a pattern as the source.",
        [
            Interpretation.from_option("the first set", "--exclude", _suggest_globs_among(unwanted_paths, all_paths)),
            Interpretation.from_option("parts of one set", "--split", [f"{split}={glob}" for glob in split_globs]),
        ],
        "several_file_sets",
    )
