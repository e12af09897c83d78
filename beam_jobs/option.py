"""The `Option` descriptor, which declares one option of a job, and the parsers that validate option values.

One declaration gives an option its command-line flag, its keyword argument and its entry in the manifest.
"""

import codecs
import enum
import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from beam_jobs import name_patterns
from schemas.errors import UsageError, check_choice, check_integer
from schemas.storage import files

StrPath = str | os.PathLike[str]  # not a `type` alias, so that `help(beam_jobs.convert)` shows the accepted types

# Takes the option's flag, for error messages, and a value from the command line or from Python. Raises `UsageError`.
type ValueParser = Callable[[str, Any], Any]


class HelpSection(enum.StrEnum):
    """The titled groups of options in `--help`, in display order."""

    INPUT = "input"
    OUTPUT = "output"
    IMAGES = "image preprocessing"
    TARGETS = "targets (default: inferred from the source)"
    TABLES = "table columns (by header, or by position from 1)"
    SPLITS = "splits and cross-validation"
    FILTERING = "filtering"
    EXECUTION = "execution"


@dataclass
class Option[Input, Value]:
    """A descriptor for a field of a settings dataclass. It is assigned an `Input` and read as a validated `Value`.

    Assigning None selects the default.
    """

    section: HelpSection
    parser: ValueParser
    metavar: str  # empty for a boolean flag
    help: str
    _: KW_ONLY
    default: Any = None  # a value, or a function of the settings that may read the fields declared before this one
    flag: str = ""  # defaults to the field's name with dashes; the metavar for a positional argument
    is_repeated: bool = False  # accepts one value or several, and is read as a tuple
    is_comma_separated: bool = False  # each value of a repeated option is also split at commas
    is_ordered: bool = False  # the order of a repeated option's values matters, so the manifest does not sort them
    is_variadic: bool = False  # one flag may be followed by several values, as a shell expands a glob
    serializer: Callable[[Any], Any] | None = None  # converts a value for the manifest; None if it is not stored

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flag = self.flag or "--" + name.replace("_", "-")

    def __get__(self, settings: object, owner: type | None = None) -> Value:
        if settings is None:  # `dataclass` reads the class attribute to get the default of the `__init__` parameter
            return self.constant_default
        return vars(settings)[self.name]

    def __set__(self, settings: object, value: Input | None) -> None:
        if value is None:
            value = self.default(settings) if callable(self.default) else self.default
        vars(settings)[self.name] = self._parse_value(value)

    @property
    def constant_default(self) -> Any:
        """The default, or None if it depends on other options."""
        return None if callable(self.default) else self.default

    def _parse_value(self, value: Any) -> Any:
        if not self.is_repeated:
            return None if value is None else self.parser(self.flag, value)
        is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        items = value if is_collection else [value]
        parsed_items = [self.parser(self.flag, item) for item in items if item is not None]
        if self.is_comma_separated:
            return tuple(part.strip() for item in parsed_items for part in item.split(","))
        return tuple(parsed_items)

    def serialize_value(self, value: Value) -> Any:
        """Returns a parsed value as the manifest stores it. The option must have a `serializer`."""
        assert self.serializer
        if not self.is_repeated:
            return None if value is None else self.serializer(value)
        assert isinstance(value, Iterable)
        items = [self.serializer(item) for item in value]
        return items if self.is_ordered else sorted(items)


def create_boolean_option(section: HelpSection, help: str, is_stored: bool = False) -> Option[bool, bool]:
    """Returns a flag that takes no value and defaults to False. With `is_stored`, the manifest records it."""
    return Option(section, parse_boolean, "", help, default=False, serializer=bool if is_stored else None)


class SplitValue(NamedTuple):
    """An option value of the form `SPLIT=VALUE`. If `split` is empty, the value applies to all splits."""

    split: str
    value: str

    def __str__(self) -> str:
        return f"{self.split}={self.value}" if self.split else self.value

    def to_portable_string(self) -> str:
        """Returns `SPLIT=VALUE` with an absolute path or a URL reduced to its base name."""
        if os.path.isabs(self.value) or files.is_remote(self.value):
            return str(SplitValue(self.split, os.path.basename(self.value)))
        return str(self)


def parse_text(flag: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UsageError(f"{flag} must be a non-empty string, got {value!r}.", "invalid_string")
    return os.fspath(value)


def parse_path(flag: str, value: Any) -> str:
    """Returns `value` as an absolute path or a URL."""
    return files.get_absolute_path(parse_text(flag, value))


def parse_column(flag: str, value: Any) -> str:
    """Returns a column's header, or its 1-based position, as a string."""
    is_integer = hasattr(value, "__index__")
    return parse_text(flag, str(value) if is_integer else value)


def parse_boolean(flag: str, value: Any) -> bool:
    check_choice(flag, value, (True, False))
    return bool(value)


def parse_fraction(flag: str, value: Any) -> float:
    """Returns `value` as a float. Raises `UsageError` unless it is in [0, 1]."""
    with suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(str(value))  # through `str`, so that a float32 of 0.2 does not become 0.20000000298
    raise UsageError(f"{flag} must be a number in [0, 1], such as 0.2, got {value!r}.", "invalid_fraction")


def create_integer_parser(minimum: int, maximum: int) -> ValueParser:
    """Returns a parser of integers, or their decimal strings, in [minimum, maximum]."""

    def parse_integer(flag: str, value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"-?\d{1,30}", value):
            value = int(value)
        check_integer(flag, value, minimum, maximum)
        return operator.index(value)

    return parse_integer


def create_choice_parser(choices: Sequence[Any]) -> ValueParser:
    """Returns a parser that matches a value against the strings of `choices`, ignoring its case."""
    choices_by_text = {str(choice): choice for choice in choices}

    def parse_choice(flag: str, value: Any) -> Any:
        text = str(value).lower()
        check_choice(flag, text, choices_by_text)
        return choices_by_text[text]

    return parse_choice


def parse_regex(flag: str, value: Any) -> str:
    """Returns `value`. Raises `UsageError` unless it is a regular expression with exactly one capturing group."""
    pattern = parse_text(flag, value)
    try:
        group_count = re.compile(pattern).groups
    except re.PatternError as error:
        raise UsageError(f"{flag} must be a regular expression, got {value!r}: {error}.", "invalid_regex") from None
    if group_count != 1:
        raise UsageError(
            rf"{flag} must have exactly one capturing group, as in '^([a-z]+)\.', got {group_count} in {value!r}.",
            "invalid_regex_group_count",
        )
    return pattern


def _match_split_prefix(text: str) -> SplitValue | None:
    """Returns the parts of `SPLIT=VALUE`, or None if the prefix is not a split name or the value is empty."""
    prefix, _, value = text.partition("=")
    split = name_patterns.parse_split_name(prefix)
    return SplitValue(split, value) if split and value else None


def parse_split_value(flag: str, value: Any) -> SplitValue:
    """Parses `SPLIT=VALUE`."""
    split_value = _match_split_prefix(parse_text(flag, value))
    if split_value is None:
        raise UsageError(
            f"{flag} must be train=PATH, validation=PATH or test=PATH, got {value!r}.", "invalid_split_prefix"
        )
    return split_value


def parse_split_keys(flag: str, value: Any) -> SplitValue:
    """Parses `[SPLIT=]KEYS`. Any other prefix, as in `image=KEY`, is part of the keys."""
    text = parse_text(flag, value)
    return _match_split_prefix(text) or SplitValue("", text)


def parse_split_path(flag: str, value: Any) -> SplitValue:
    """Parses `[SPLIT=]PATH`. A prefix that is not purely alphabetic, as in `./train=1`, is part of the path."""
    text = parse_text(flag, value)
    has_alphabetic_prefix = text.partition("=")[0].isalpha()
    split_value = _match_split_prefix(text) if has_alphabetic_prefix else None
    split, path = split_value or ("", text)
    return SplitValue(split, parse_path(flag, path))


def parse_text_encoding(flag: str, value: Any) -> str:
    """Returns the canonical name of a text codec."""
    encoding = parse_text(flag, value)
    try:
        "".encode(encoding)  # unlike `codecs.lookup`, this refuses binary codecs such as base64
    except LookupError:
        raise UsageError(
            f"{flag} must be a text encoding, such as cp1252, cp932 or gbk, got {value!r}.", "invalid_text_encoding"
        ) from None
    return codecs.lookup(encoding).name
