"""Infers from image paths which directories are splits and which are classes. An ambiguous tree is an error."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from beam_jobs import name_patterns
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, format_list
from schemas.naming import SPLITS

_GENERIC_NAME = re.compile(r"images?|imgs?|data|all|unknown|unlabell?ed", re.IGNORECASE)  # never a class
# Images next to the class directories, such as a logo or a chart, are ignored up to the larger of these limits.
_MAX_STRAY_COUNT = 5
_MAX_STRAY_FRACTION = 0.01
_MAX_SUGGESTED_VALUES = 20  # of one option in a message


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def _suggest_option(description: str, flag: str, values: Iterable[str]) -> Interpretation:
    return Interpretation.from_option(description, flag, islice(values, _MAX_SUGGESTED_VALUES))


def create_unknown_split_path_error(source_name: str, path: str) -> TfshardError:
    return TfshardError(
        f"--split: {source_name} has no image directory and no file list named {path}.", "split_path_not_found"
    )


class DirectoryLayout:
    """The roles of a source's directories.

    A directory is named by its path in the source, whose root is "". It counts only if there is an image below it.
    """

    def __init__(
        self, ids: Sequence[str], source_name: str, explicit_splits: Mapping[str, str], class_names: Collection[str]
    ) -> None:
        """`explicit_splits` has the split of each path that `--split` names. `class_names` are those of `--classes`."""
        self._ids = ids
        self._source_name = source_name
        self._class_names = set(class_names)
        self.image_counts = Counter(map(get_parent, ids))  # of the images directly in each directory
        self.subdirectories: dict[str, list[str]] = defaultdict(list)
        directories = {""}
        for directory in self.image_counts:
            while directory not in directories:
                directories.add(directory)
                self.subdirectories[get_parent(directory)].append(directory)
                directory = get_parent(directory)

        # The base is found twice: a path of `--split` may be relative to it, and such a path is no wrapper.
        self._explicit_splits: dict[str, str] = {}
        self._base = self._skip_wrappers("", is_above_splits=True)
        self._explicit_splits = {
            self._resolve_split_path(path, directories): split for path, split in explicit_splits.items()
        }
        self._base = self._skip_wrappers("", is_above_splits=True)

        self.split_directories = self._find_split_directories()  # the split of each one
        self._split_roots = self.split_directories or {self._base: "train"}
        # The split of every directory that is in one.
        self.splits = {path: split for root, split in self._split_roots.items() for path in self._walk_tree(root)}
        if unexplained_paths := self._find_unexplained_directories():
            raise self._create_ambiguity_error(unexplained_paths)
        self.check_stray_image_count([directory for directory in self.image_counts if directory not in self.splits])

    def describe_splits(self) -> str:
        phrases = [f"{path or '.'} is {split}" for path, split in self.split_directories.items()]
        return f"splits from directories: {format_list(phrases, 6)}"

    # The tree

    def _walk_tree(self, root: str) -> Iterator[str]:
        """Yields `root` and its descendants, without the subtrees that `--split` names."""
        stack = [root]
        while stack:
            directory = stack.pop()
            yield directory
            stack += self._get_children(directory)

    def _get_children(self, directory: str) -> list[str]:
        """Returns the subdirectories that `--split` does not name."""
        return [path for path in self.subdirectories[directory] if path not in self._explicit_splits]

    def _get_siblings(self, path: str) -> list[str]:
        """Returns the subdirectories of the parent of `path`, including `path`."""
        return self.subdirectories[get_parent(path)]

    def _resolve_split_path(self, path: str, directories: Collection[str]) -> str:
        """Returns the directory that a path of `--split` names, relative to the root or else to the base."""
        relative_path = path.removeprefix(self._source_name + "/")
        for start in ("", self._base):
            normalized_path = os.path.normpath(os.path.join(start, relative_path)).replace(os.sep, "/")
            directory = "" if normalized_path == "." else normalized_path
            if directory in directories:
                return directory
        raise create_unknown_split_path_error(self._source_name, path)

    def _skip_wrappers(self, directory: str, is_above_splits: bool = False, class_keys: Collection[str] = ()) -> str:
        """Descends through only children that are neither a split nor a class, such as `dataset/images`.

        `class_keys` are the lowercase names of the classes that other splits have.
        """
        while len(self.subdirectories[directory]) == 1:
            child = self.subdirectories[directory][0]
            if get_basename(child).lower() in class_keys or not self._is_wrapper(child, is_above_splits):
                break
            directory = child
        return directory

    def _is_wrapper(self, path: str, is_above_splits: bool) -> bool:
        name = get_basename(path)
        if path in self._explicit_splits or name in self._class_names:
            return False
        children = self.subdirectories[path]
        has_split_name = bool(name_patterns.parse_split_name(name))
        if is_above_splits:
            if has_split_name and not any(name_patterns.parse_split_name(get_basename(child)) for child in children):
                return False
        elif has_split_name or _GENERIC_NAME.fullmatch(name):
            return True
        return len(children) > 1 or (bool(children) and not self.image_counts[path])

    # Splits

    def _find_split_directories(self) -> dict[str, str]:
        """Returns the split of each directory that `--split` names, and of the topmost ones with a split's name."""
        named_splits = {}
        stack = [] if "" in self._explicit_splits else [self._base]
        while stack:
            for path in self._get_children(stack.pop()):
                if split := self._parse_split_directory(path):
                    named_splits[path] = split
                else:
                    stack.append(path)
        are_classes = all(self._may_be_train_class(path) and len(self._get_siblings(path)) > 1 for path in named_splits)
        if are_classes and not self._explicit_splits:
            return {}
        splits = named_splits | self._explicit_splits
        return {path: splits[path] for path in sorted(splits, key=lambda path: (SPLITS.index(splits[path]), path))}

    def _parse_split_directory(self, path: str) -> str | None:
        """Returns the split that a directory's name stands for, unless `--classes` lists it and all its siblings."""
        split = name_patterns.parse_split_name(get_basename(path))
        if split and self._class_names.issuperset(map(get_basename, self._get_siblings(path))):
            return None
        return split

    def _may_be_train_class(self, path: str) -> bool:
        """Returns whether "train" may mean the vehicle, as in `bus`, `car`, `train`, or in `bullet_train`."""
        if name_patterns.split_words(get_basename(path))[-1:] != ["train"] or len(self.subdirectories[path]) > 1:
            return False
        return not any(name_patterns.is_split_like(get_basename(sibling)) for sibling in self._get_siblings(path))

    # Ambiguity

    def _find_unexplained_directories(self) -> list[str]:
        """Returns the directories that may be splits as well as classes."""
        ancestors = {""}
        for root in self._split_roots:
            ancestors.update(root[:index] for index, character in enumerate(root) if character == "/")
        explained_paths = self.splits.keys() | ancestors
        paths = [
            path
            for ancestor in sorted(ancestors)
            for path in self.subdirectories[ancestor]
            if path not in explained_paths
        ]

        # Siblings that stand for one split, such as `val` and `valid`.
        sibling_counts = Counter(
            (get_parent(path), split)
            for path, split in self.split_directories.items()
            if path not in self._explicit_splits
        )
        paths += [path for path, split in self.split_directories.items() if sibling_counts[get_parent(path), split] > 1]
        paths += [path for path, split in self.splits.items() if self._may_be_nested_split(path, split)]

        # Names such as `train_cats` and `test_cats`.
        if not self.split_directories and not self._class_names:
            mentioned_splits = {
                path: split
                for path in self.subdirectories[self._base]
                if (split := name_patterns.find_mentioned_split(get_basename(path)))
            }
            if len(set(mentioned_splits.values())) > 1:
                paths += mentioned_splits
        return paths

    def _may_be_nested_split(self, path: str, enclosing_split: str) -> bool:
        name = get_basename(path)
        if path in self._split_roots or name in self._class_names:
            return False
        if name_patterns.parse_split_name(name) not in (None, enclosing_split) and not self._may_be_train_class(path):
            return True
        return get_parent(path) == self._base and name_patterns.is_split_like(name)

    def _create_ambiguity_error(self, unexplained_paths: Sequence[str]) -> AmbiguousInputError:
        guessed_splits = {
            path: name_patterns.find_mentioned_split(get_basename(path)) or "test" for path in unexplained_paths
        }
        has_train = "train" in self.split_directories.values()
        if self.split_directories and not has_train:
            guessed_splits = self.split_directories  # such as `test` among the classes
        split_values = [f"{split}={path}" for path, split in guessed_splits.items()]
        if not has_train and set(guessed_splits) != set(self.subdirectories[self._base]):
            split_values.append(f"train={self._base or './'}")

        # Masks are no split. As one split, `train_cats` and `train_dogs` would lose their classes.
        may_be_masks = any(map(name_patterns.find_annotation_word, guessed_splits))
        flat_splits = [split for path, split in guessed_splits.items() if not self.subdirectories[path]]
        interpretations = []
        if not may_be_masks and len(set(flat_splits)) == len(flat_splits):
            interpretations.append(_suggest_option("splits (check that each is right)", "--split", split_values))
        interpretations.append(_suggest_option("a dataset without them", "--exclude", guessed_splits))
        interpretations.append(Interpretation("classes, listed in a file", ["--classes", "FILE"]))

        siblings = self._get_siblings(unexplained_paths[0])
        sibling_names = format_list(get_basename(path) for path in siblings if path not in guessed_splits)
        return AmbiguousInputError(
            f"The layout of {self._source_name} is ambiguous: {format_list(guessed_splits)} may be splits or classes, "
            f"next to {sibling_names or 'the other images'}.",
            interpretations,
            "ambiguous_directory_layout",
        )

    def check_stray_image_count(self, directories: Collection[str]) -> None:
        """Raises `AmbiguousInputError` if the images directly in `directories` are too many to ignore.

        `directories` are parents of split directories or class directories, so their images have no split or class.
        """
        stray_count = sum(self.image_counts[directory] for directory in directories)
        max_count = max(_MAX_STRAY_COUNT, _MAX_STRAY_FRACTION * len(self._ids))
        if stray_count <= max_count and 2 * stray_count <= len(self._ids):
            return
        stray_directories = set(directories)
        stray_globs = {
            f"./{get_parent(sample_id)}/*{os.path.splitext(sample_id)[1]}".replace("//", "/")
            for sample_id in self._ids
            if get_parent(sample_id) in stray_directories
        }
        children = [path for directory in directories for path in self.subdirectories[directory]]
        interpretations = [
            _suggest_option("only the directories", "--exclude", sorted(stray_globs)),
            _suggest_option("only the images outside them", "--exclude", [f"./{path}" for path in children]),
            Interpretation("all images, labelled by a table", ["--labels", "TABLE"]),
            Interpretation("all images, labelled by their names", ["--label-pattern", "REGEX"]),
        ]
        if self._base in stray_directories and self._base not in self.splits:
            train_value = f"train={self._base or './'}"
            interpretations.append(Interpretation("the images outside them as train", ["--split", train_value]))
        raise AmbiguousInputError(
            f"The layout of {self._source_name} is ambiguous: {stray_count:,} images are outside the directories "
            f"{format_list(children)}.",
            interpretations,
            "stray_images",
        )

    # Classes

    def find_directory_classes(self) -> dict[str, str | None]:
        """Returns the class of each directory within a class directory, and None for a split without classes."""
        split_parents = {get_parent(path) for path in self.split_directories if path not in self._explicit_splits}
        if len(split_parents) > 1:
            return self._find_classes_above_splits()
        directory_classes: dict[str, str | None] = {}
        class_names: dict[str, str] = {}  # as first seen, by lowercase name
        for root in self._split_roots:
            class_parent = self._skip_wrappers(root, class_keys=class_names) if self.split_directories else root
            class_directories = self._get_children(class_parent)
            if not class_directories:
                directory_classes[class_parent] = None
            # `Cat` in one split and `cat` in another are one class. As siblings they are two.
            key_counts = Counter(get_basename(path).lower() for path in class_directories)
            for path in class_directories:
                name = get_basename(path)
                if key_counts[name.lower()] == 1:
                    name = class_names.setdefault(name.lower(), name)
                directory_classes |= dict.fromkeys(self._walk_tree(path), name)
        return directory_classes

    def _find_classes_above_splits(self) -> dict[str, str | None]:
        """Handles a layout such as `cat/train`, `cat/test`, `dog/train`."""
        directory_classes: dict[str, str | None] = {}
        for path in self.split_directories:
            parent = get_parent(path)
            is_child_of_base = parent != self._base and get_parent(parent) == self._base
            is_evident_class = is_child_of_base and len(self.subdirectories[path]) < 2
            if not is_evident_class and get_basename(parent) not in self._class_names:
                split_values = [f"{split}={directory}" for directory, split in self.split_directories.items()]
                raise AmbiguousInputError(
                    f"The layout of {self._source_name} is ambiguous: the classes may be the parents of the split "
                    f"directories, such as {parent or path}, or other directories.",
                    [
                        _suggest_option("the directories inside the splits", "--split", split_values),
                        Interpretation("the parents, listed in a file", ["--classes", "FILE"]),
                    ],
                    "ambiguous_class_directories",
                )
            directory_classes |= dict.fromkeys(self._walk_tree(path), get_basename(parent))
        return directory_classes
