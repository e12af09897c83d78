"""Gives each label its class index, by the column's `LabelPolicy` and by a class list."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from beam_jobs.class_names import ClassList, get_class_key, get_loose_key, is_integer, normalize_name
from beam_jobs.raw_column import LabelCheck, LabelPolicy, LabelSpec
from schemas.errors import TfshardError, format_list
from schemas.naming import SPLITS

type LabelsBySplit = Mapping[str, Collection[str]]  # the labels that occur in each split, as the source spells them

# Kept integer labels make an empty class of each unused value. Past this many classes they are renumbered instead.
_MAX_PADDED_CLASS_COUNT = 100_000
_DECIMAL = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?")
_BACKGROUND = re.compile(r"_*(background|none_of_the_above)_*", re.IGNORECASE)
_HEADER = re.compile(r"((class|label|category)[ _]?(names?)?|classes|labels|categories|names?)", re.IGNORECASE)
_TITLE_SYNTAX = re.compile(r"^#|[:=]|\s\S+\s")  # a comment, a `key: value` line, or three words and more


@dataclass(frozen=True)
class LabelMap:
    """The classes of a column, and the class index of each of its labels."""

    classes: tuple[str, ...]
    indices: Mapping[str, Mapping[str, int]]  # by split and label, since splits may count a class list differently
    notes: tuple[str, ...] = ()
    renumbered_labels: Mapping[str, int] | None = None  # integer labels whose index differs, if that needs a note

    def get_notes(self) -> tuple[str, ...]:
        if not self.renumbered_labels:
            return self.notes
        changes = format_list(f"{label} is label {index}" for label, index in self.renumbered_labels.items())
        return (*self.notes, f"The source's integer labels were renumbered to count from 0 without gaps: {changes}")

    def extend_previous_classes(self, previous_classes: Sequence[str]) -> LabelMap:
        """Returns a map in which `previous_classes` keep their indices, and any new classes follow them."""
        classes = tuple(dict.fromkeys([*previous_classes, *self.classes]))
        if classes == self.classes:
            return self
        indices_by_name = {name: index for index, name in enumerate(classes)}
        indices = {
            split: {label: indices_by_name[self.classes[index]] for label, index in split_indices.items()}
            for split, split_indices in self.indices.items()
        }
        return LabelMap(classes, indices, self.notes, _find_renumbered_labels(classes))


def build_label_map(labels: LabelsBySplit, spec: LabelSpec, explicit_list: ClassList | None) -> LabelMap:
    """Maps the labels that occur to class indices. `explicit_list` is the class list of `--classes`."""
    class_list = explicit_list or spec.class_list
    match spec.policy:
        case LabelPolicy.DECLARED_ORDER if spec.declared_names and not class_list:
            return _map_to_declared_order(labels, spec.declared_names.values())
        case LabelPolicy.CLASS_INDICES:
            return _map_class_indices(labels, spec, class_list)
        case LabelPolicy.KEEP_VALUES | LabelPolicy.SKIP_BACKGROUND:
            return _map_integer_values(labels, spec, class_list, is_list_explicit=bool(explicit_list))
    if class_list:
        return _map_to_class_list(labels, class_list)
    _check_labels(labels, spec.checks)
    return _map_sorted_names(labels)


# Labels that are names


def _map_sorted_names(labels: LabelsBySplit) -> LabelMap:
    """Sorts names alphabetically and numbers by value. Integers from 0 that use most values keep them."""
    names_by_key: dict[str, str] = {}  # a class is named by its first spelling
    for split in SPLITS:
        for label in sorted(labels.get(split, ())):
            names_by_key.setdefault(get_class_key(label), normalize_name(label))
    if names_by_key and all(map(is_integer, names_by_key)):
        values = [int(key) for key in names_by_key]
        if min(values) == 0 and 2 * len(values) > max(values):
            keys = map(str, range(max(values) + 1))
            return _map_by_class_key(labels, [names_by_key.get(key, key) for key in keys])
    classes = sorted(names_by_key.values())
    if all(map(_DECIMAL.fullmatch, names_by_key)):
        classes.sort(key=float)
    return _map_by_class_key(labels, classes)


def _map_by_class_key(labels: LabelsBySplit, classes: Sequence[str]) -> LabelMap:
    indices_by_key = {get_class_key(name): index for index, name in enumerate(classes)}
    indices = {split: {label: indices_by_key[get_class_key(label)] for label in labels[split]} for split in labels}
    return LabelMap(tuple(classes), indices, renumbered_labels=_find_renumbered_labels(classes))


def _find_renumbered_labels(classes: Sequence[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(classes) if is_integer(name) and int(name) != index}


def _map_to_declared_order(labels: LabelsBySplit, declared_names: Collection[str]) -> LabelMap:
    classes = tuple(dict.fromkeys(map(normalize_name, declared_names)))
    indices_by_name = {name: index for index, name in enumerate(classes)}
    indices = {split: {label: indices_by_name[normalize_name(label)] for label in labels[split]} for split in labels}
    return LabelMap(classes, indices)


def _check_labels(labels: LabelsBySplit, checks: LabelCheck) -> None:
    if LabelCheck.SPLITS in checks:
        _check_splits_share_labels(labels)
    if LabelCheck.SIMILAR_NAMES in checks:
        _check_no_similar_names(labels)


def _check_splits_share_labels(labels: LabelsBySplit) -> None:
    """Raises `TfshardError` if a split shares no label with train, or has train's integers shifted by one."""
    train_keys = set(map(get_loose_key, labels.get("train", ())))
    if not train_keys:
        return
    for split, split_labels in labels.items():
        keys = set(map(get_loose_key, split_labels))
        if keys.isdisjoint(train_keys):
            raise TfshardError(
                f"No label of the {split} split ({format_list(sorted(split_labels))}) is a label of train "
                f"({format_list(sorted(labels['train']))}), so one of them may be misread. If integers stand for "
                "names, or the splits have different classes, list all classes in a file and pass --classes FILE.",
                "disjoint_split_labels",
            )
        if len(keys) > 1 and all(map(is_integer, keys | train_keys)):
            if any({str(int(key) + shift) for key in keys} == train_keys for shift in (-1, 1)):
                raise TfshardError(
                    f"The labels of the {split} split are those of train shifted by one, as if one counts from 0 and "
                    "the other from 1. List the classes in a file, one on each line, and pass --classes FILE.",
                    "shifted_split_labels",
                )


def _check_no_similar_names(labels: LabelsBySplit) -> None:
    spellings_by_loose_key = defaultdict(set)
    for label in _get_all_labels(labels):
        spellings_by_loose_key[get_loose_key(label)].add(get_class_key(label))
    for _, spellings in sorted(spellings_by_loose_key.items()):
        if len(spellings) > 1:
            raise TfshardError(
                f"The labels {' and '.join(map(repr, sorted(spellings)))} differ only in letter case or spacing. "
                "Pass --classes FILE: with one spelling in it they are one class, and with each they stay apart.",
                "similar_labels",
            )


def _get_all_labels(labels: LabelsBySplit) -> set[str]:
    return {label for split_labels in labels.values() for label in split_labels}


# Labels with a class list


def _map_to_class_list(labels: LabelsBySplit, class_list: ClassList) -> LabelMap:
    """Matches each split's labels to the list's names or codes. Integers that are not all names count its lines."""
    all_labels = set(map(normalize_name, _get_all_labels(labels)))
    if all_labels.isdisjoint(class_list.names):
        codes = class_list.get_codes()
        if not all_labels.isdisjoint(codes):
            label_map = _map_to_class_list(labels, ClassList(class_list.path, codes))
            return replace(label_map, classes=tuple(class_list.names))
        class_list = class_list.strip_line_numbers()
        if (names_by_number := class_list.get_names_by_number()) and not any(map(is_integer, all_labels)):
            class_list = ClassList(class_list.path, list(_disambiguate_names(names_by_number).values()))

    indices_by_name = class_list.get_indices_by_name()
    indices: dict[str, dict[str, int]] = {}
    line_numbers: dict[str, list[int]] = {}  # for the splits whose labels count lines
    for split, split_labels in labels.items():
        matches = {label: _find_class_index(label, indices_by_name) for label in split_labels}
        indices[split] = {label: index for label, index in matches.items() if index is not None}
        if unlisted_labels := sorted(matches.keys() - indices[split].keys()):
            if not all(map(is_integer, split_labels)):
                raise _create_unlisted_label_error(class_list, unlisted_labels)
            line_numbers[split] = list(map(int, split_labels))
    first_numbers = _infer_first_line_numbers(line_numbers, class_list)
    for split, first_number in first_numbers.items():
        indices[split] = {label: int(label) - first_number for label in labels[split]}

    used_indices = {index for split_indices in indices.values() for index in split_indices.values()}
    may_have_title = len(used_indices) < len(class_list.names) if line_numbers else 0 not in used_indices
    if may_have_title:
        _check_first_line_is_a_class(class_list)
    shifted_splits = format_list(split for split, first_number in first_numbers.items() if first_number)
    note = f"The labels in {shifted_splits} count the class list's lines from 1, so each is stored as one less."
    return LabelMap(tuple(class_list.names), indices, (note,) if shifted_splits else ())


def _find_class_index(label: str, indices_by_name: Mapping[str, int]) -> int | None:
    keys = (to_key(label) for to_key in (normalize_name, get_class_key, get_loose_key))
    return next((indices_by_name[key] for key in keys if key in indices_by_name), None)


def _infer_first_line_numbers(line_numbers: Mapping[str, Sequence[int]], class_list: ClassList) -> dict[str, int]:
    """Returns whether each split counts the list's lines from 0 or from 1. One that fits both follows the others."""
    line_count = len(class_list.names)
    allowed_starts = (0, 1) if class_list.first_line_number is None else (class_list.first_line_number,)
    fitting_starts = {}
    for split, numbers in line_numbers.items():
        fitting_starts[split] = [
            start for start in allowed_starts if start <= min(numbers) <= max(numbers) < start + line_count
        ]
        if not fitting_starts[split]:
            unlisted_labels = [str(number) for number in sorted(numbers) if not 0 <= number < line_count]
            raise _create_unlisted_label_error(class_list, unlisted_labels or ["0"])
    proven_starts = {starts[0] for starts in fitting_starts.values() if len(starts) == 1}
    if len(proven_starts) != 1 and any(len(starts) > 1 for starts in fitting_starts.values()):
        first_name = class_list.names[0]
        raise TfshardError(
            f"The integer labels may count the lines of {class_list.path} from 0 or from 1. Start each line with its "
            f"number, as in '0 {first_name}' or '1 {first_name}'.",
            "unknown_first_line_number",
        )
    return {split: starts[0] if len(starts) == 1 else min(proven_starts) for split, starts in fitting_starts.items()}


def _check_first_line_is_a_class(class_list: ClassList) -> None:
    """A title or header that is taken for a class would shift every index by one."""
    first_line = class_list.names[0]
    if _HEADER.fullmatch(first_line) or _TITLE_SYNTAX.search(first_line):
        raise TfshardError(
            f"{class_list.path} starts with {first_line!r}, which may be a title. "
            "The file must hold only class names: remove that line, or give that class a simpler name.",
            "title_in_class_list",
        )


def _create_unlisted_label_error(class_list: ClassList, labels: Sequence[str]) -> TfshardError:
    return TfshardError(
        f"{class_list.path} does not name {format_list(map(repr, labels))}; it names "
        f"{format_list(map(repr, class_list.names))}. Add a line for each class, or omit the images with --exclude.",
        "label_not_in_class_list",
    )


# Labels that are integers


def _map_class_indices(labels: LabelsBySplit, spec: LabelSpec, class_list: ClassList | None) -> LabelMap:
    """Applies `LabelPolicy.CLASS_INDICES`. A class list that has all the declared names reorders them."""
    if declared_names := list(spec.declared_names.values()):
        name_list = class_list or ClassList("", [normalize_name(name) for name in declared_names])
        indices_by_name = name_list.get_indices_by_name()
        if all(get_loose_key(name) in indices_by_name for name in declared_names):
            new_indices = [
                indices_by_name.get(normalize_name(name), indices_by_name[get_loose_key(name)])
                for name in declared_names
            ]
            indices = {split: {label: new_indices[int(label)] for label in labels[split]} for split in labels}
            return LabelMap(tuple(name_list.names), indices)

    class_count = max(spec.indicator_count, 1 + max(map(int, _get_all_labels(labels)), default=-1))
    if class_list:
        class_list = class_list.strip_line_numbers()
        if class_list.first_line_number is None and class_count <= len(class_list.names):
            class_list = replace(class_list, first_line_number=0)
        return _map_to_class_list(labels, class_list)
    if class_count > _MAX_PADDED_CLASS_COUNT:
        return _map_sorted_names(labels)
    return _map_by_class_key(labels, [str(index) for index in range(class_count)])


def _map_integer_values(
    labels: LabelsBySplit, spec: LabelSpec, class_list: ClassList | None, is_list_explicit: bool
) -> LabelMap:
    """Applies `LabelPolicy.KEEP_VALUES` or `SKIP_BACKGROUND`.

    A class list can do three things. If its lines are numbered, it names the values. If it has the declared names, it
    reorders them. Otherwise the values count its lines. A list that merely lies in the source, and shares no name
    with the declared ones, is about other data and is not used.
    """
    values = set(map(int, _get_all_labels(labels)))
    skips_background = spec.policy is LabelPolicy.SKIP_BACKGROUND
    if class_list:
        used_names = {
            value: name for value, name in _disambiguate_names(spec.declared_names).items() if value in values
        }
        has_declared_names = (
            not class_list.get_indices_by_name().keys().isdisjoint(map(get_loose_key, used_names.values()))
        )
        is_applicable = is_list_explicit or not spec.declared_by
        listed_names = class_list.get_names_by_number()
        if listed_names and not has_declared_names:
            if is_applicable or not _get_loose_keys(spec.declared_names).isdisjoint(_get_loose_keys(listed_names)):
                _check_numbered_list(listed_names, class_list.path, spec, values)
                return _keep_values(labels, values, listed_names, skips_background)
        elif is_list_explicit and has_declared_names:
            return _reorder_by_name(labels, {value: used_names.get(value, str(value)) for value in values}, class_list)
        elif is_applicable:
            return _map_to_class_list(labels, class_list)
    _check_labels(labels, spec.checks)
    return _keep_values(labels, values, spec.declared_names, skips_background)


def _get_loose_keys(names_by_value: Mapping[int, str]) -> set[str]:
    return set(map(get_loose_key, names_by_value.values()))


def _disambiguate_names(names_by_value: Mapping[int, str]) -> dict[int, str]:
    """Sorts by value, and appends the value to a repeated name: ImageNet calls a bird and a machine "crane"."""
    name_counts = Counter(names_by_value.values())
    return {
        value: f"{name} ({value})" if name_counts[name] > 1 else name for value, name in sorted(names_by_value.items())
    }


def _check_numbered_list(listed_names: Mapping[int, str], path: str, spec: LabelSpec, values: set[int]) -> None:
    """Raises `TfshardError` if the list lacks one of `values`, or gives a declared name to another value."""
    if unlisted_values := sorted(values - listed_names.keys()):
        raise TfshardError(
            f"{path} does not name the labels {format_list(unlisted_values)}; it has "
            f"{format_list(sorted(listed_names))}. Pass --classes FILE, with a line such as '1 cat' for each label.",
            "label_not_in_class_list",
        )
    listed_keys = _get_loose_keys(listed_names)
    for value in sorted(spec.declared_names.keys() & values):
        declared_key = get_loose_key(spec.declared_names[value])
        if declared_key in listed_keys and declared_key != get_loose_key(listed_names[value]):
            raise TfshardError(
                f"{value} is {spec.declared_names[value]} in {spec.declared_by}, but {listed_names[value]} in {path}. "
                f"Fix that file, or pass --keys label={spec.declared_by} to use the names.",
                "conflicting_class_names",
            )


def _reorder_by_name(labels: LabelsBySplit, names_by_value: Mapping[int, str], class_list: ClassList) -> LabelMap:
    name_map = _map_to_class_list({"train": names_by_value.values()}, class_list)
    indices = {str(value): name_map.indices["train"][name] for value, name in sorted(names_by_value.items())}
    changes = format_list(f"{label} is now {index}" for label, index in indices.items() if label != str(index))
    note = f"The class indices follow {os.path.basename(class_list.path)}: {changes}"
    return LabelMap(name_map.classes, dict.fromkeys(labels, indices), (note,) if changes else ())


def _keep_values(
    labels: LabelsBySplit, used_values: set[int], names_by_value: Mapping[int, str], skips_background: bool
) -> LabelMap:
    """Makes a class of every value up to the highest one. A value without a name is its own name."""
    is_zero_background = 0 not in used_values and _BACKGROUND.fullmatch(names_by_value.get(0, "background"))
    first_value = 1 if skips_background and is_zero_background else 0
    values: Sequence[int] = sorted(used_values | {value for value in names_by_value if value >= first_value})
    notes: tuple[str, ...] = ()
    renumbered_labels = None
    if values and (values[0] < 0 or values[-1] - len(values) > _MAX_PADDED_CLASS_COUNT):
        renumbered_labels = {str(value): index for index, value in enumerate(values)}
    elif values:
        values = range(first_value, values[-1] + 1)
        if first_value:
            notes = ("The objects' classes count from 1, after the background, so each is stored as one less.",)
    names = _disambiguate_names({value: normalize_name(names_by_value.get(value, str(value))) for value in values})
    indices = {str(value): index for index, value in enumerate(values)}
    return LabelMap(tuple(names.values()), dict.fromkeys(labels, indices), notes, renumbered_labels)
