"""Errors that a user can act on, and helpers for their messages. Any other exception is a bug."""

import enum
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


class TfshardError(Exception):
    """An error whose message names the file and the remedy.

    `code` is a snake_case name for the cause, such as `unclosed_quote`. Programs and tests check the type and the
    code, because the message may be reworded.
    """

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without calling `__init__`, whose parameters differ between subclasses."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class UsageError(TfshardError, ValueError):
    """An option has an invalid value, or options contradict each other."""


class DatasetError(TfshardError):
    """A dataset is missing, damaged, replaced or too new."""


class MissingPathError(TfshardError):
    """The operating system found no file or directory at `path`."""

    def __init__(self, message: str, path: str) -> None:
        super().__init__(message, "io_error")
        self.path = path


@dataclass(frozen=True)
class Interpretation:
    """One way to read an ambiguous input.

    `description` completes "For ...", as in "the boxes", and may be empty where the arguments explain themselves.
    `arguments` are the unquoted command-line arguments that select the interpretation.
    """

    description: str
    arguments: Sequence[str]

    @classmethod
    def from_option(cls, description: str, flag: str, values: Iterable[str]) -> Interpretation:
        """Returns the interpretation that `flag` selects when it is passed once for each of `values`."""
        return cls(description, [argument for value in values for argument in (flag, value)])

    def __str__(self) -> str:
        command_line = shlex.join(self.arguments)
        return f"For {self.description}, pass {command_line}" if self.description else f"Pass {command_line}"


class AmbiguousInputError(TfshardError):
    """Several interpretations explain the input. The message is `problem`, then one line for each of them."""

    def __init__(self, problem: str, interpretations: Iterable[Interpretation], code: str) -> None:
        self.problem = problem
        self.interpretations = tuple(interpretations)
        super().__init__("\n  ".join([problem, *map(str, self.interpretations)]), code)


class RejectionCode(enum.StrEnum):
    """Why an image was rejected. The values are stored in `rejected.jsonl`."""

    # The image
    EMPTY_FILE = enum.auto()
    BROKEN_LINK = enum.auto()
    NOT_AN_IMAGE = enum.auto()
    UNSUPPORTED_FORMAT = enum.auto()  # an image format, or a variant of one, that is not decoded
    DAMAGED_FILE = enum.auto()
    TRUNCATED_FILE = enum.auto()
    MISSING_PIXELS = enum.auto()  # a decoder would fill in a part of the image
    TOO_LARGE = enum.auto()
    TOO_DARK_FOR_8_BITS = enum.auto()
    INVALID_SHAPE = enum.auto()
    INVALID_VALUES = enum.auto()  # NaN, infinite, or outside the dtype's range

    # Its annotation
    NOT_ANNOTATED = enum.auto()  # no table row, annotation file or list mentions the image
    MISSING_TARGET = enum.auto()  # it is mentioned, but its target is empty
    PLACEHOLDER_LABEL = enum.auto()  # its label is -1; `--max-rejected` does not count it
    MULTIPLE_LABELS = enum.auto()
    CONFLICTING_ANNOTATIONS = enum.auto()
    INVALID_ANNOTATION = enum.auto()
    SIZE_MISMATCH = enum.auto()  # the annotation or mask is for an image of another size
    BOX_OUTSIDE_IMAGE = enum.auto()
    UNKNOWN_MASK_VALUE = enum.auto()
    CONFLICTING_SPLITS = enum.auto()
    MISSING_SPLIT = enum.auto()

    UNKNOWN = enum.auto()  # read from a dataset that stores no codes


class BadImage(TfshardError):
    """One image cannot be converted correctly. The message is the `reason` in `rejected.jsonl`, and follows the id."""

    code: RejectionCode

    def __init__(self, message: str, code: RejectionCode) -> None:
        super().__init__(message, code)


def check_choice(option_name: str, value: object, choices: Iterable[object]) -> None:
    """Raises `UsageError` unless `value` is one of `choices`."""
    allowed_values = list(choices)
    if value not in allowed_values:
        allowed_text = ", ".join(map(str, allowed_values))
        raise UsageError(f"{option_name} must be one of {allowed_text}, got {value!r}.", "invalid_choice")


def check_integer(option_name: str, value: object, minimum: int, maximum: int) -> None:
    """Raises `UsageError` unless `value` is an integer in [minimum, maximum]. A bool does not count as one."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not minimum <= value.__index__() <= maximum:
        raise UsageError(
            f"{option_name} must be an integer from {minimum:,} to {maximum:,}, got {value!r}.", "invalid_integer"
        )


def _is_thread_limit_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "can't start new thread" in str(error)  # Python has no type for it


def is_user_error(error: BaseException) -> bool:
    """Returns whether the cause lies in the input or the machine, so that a message serves better than a traceback."""
    return isinstance(error, TfshardError | OSError | MemoryError) or _is_thread_limit_error(error)


def to_tfshard_error(error: BaseException) -> TfshardError:
    """Converts an error for which `is_user_error` holds to a `TfshardError` whose message gives the remedy."""
    if isinstance(error, TfshardError):
        return error
    if isinstance(error, MemoryError):
        message = "Out of memory. Lower --workers or use a larger machine, then run the command again."
        return TfshardError(message, "out_of_memory")
    if _is_thread_limit_error(error):
        message = "The system allows no more threads. Lower --workers or raise its limits, then run the command again."
        return TfshardError(message, "thread_limit")
    if not isinstance(error, OSError) or not error.strerror:
        return TfshardError(str(error), "io_error")
    location = f"{error.filename}: " if error.filename else ""
    remedy = "Change its permissions or exclude it" if isinstance(error, PermissionError) else "Fix the cause"
    message = f"{location}{error.strerror}. {remedy}, then run the command again."
    if isinstance(error, FileNotFoundError) and error.filename:
        return MissingPathError(message, str(error.filename))
    return TfshardError(message, "io_error")


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Formats at most `max_count` items for a message, as in `a, b, c and 7 more`."""
    texts = [str(item) for item in items]
    shown_text = ", ".join(texts[:max_count])
    return f"{shown_text} and {len(texts) - max_count:,} more" if len(texts) > max_count else shown_text
