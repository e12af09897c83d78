"""Carries an error that the user can act on from a pipeline step to the caller.

Runners pass on only the text of an exception, so the error's type and code travel inside that text.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from schemas.errors import (
    AmbiguousInputError,
    DatasetError,
    Interpretation,
    MissingPathError,
    TfshardError,
    UsageError,
    is_user_error,
    to_tfshard_error,
)
from schemas.naming import escape_non_utf8

# The message stays readable, for users who meet it in a runner's log. The type and the code follow it as JSON.
_ENCODED_ERROR = re.compile(r"\[tfshard\[ (?P<message>.*?) \]\[ (?P<details>\{.*?\}) \]tfshard\]", re.DOTALL)
_ERROR_TYPES = {error_type.__name__: error_type for error_type in (UsageError, DatasetError, TfshardError)}


@contextmanager
def encode_user_errors() -> Iterator[None]:
    """Replaces an error that the user can act on with a `RuntimeError` whose text `decode_user_error` parses."""
    try:
        yield
    except Exception as error:
        if not is_user_error(error):
            raise
        raise RuntimeError(_encode_error(to_tfshard_error(error))) from None


def _encode_error(error: TfshardError) -> str:
    type_name = next(name for name, error_type in _ERROR_TYPES.items() if isinstance(error, error_type))
    details: dict[str, object] = {"type": type_name, "code": error.code}
    if isinstance(error, AmbiguousInputError):
        details["problem"] = error.problem
        details["interpretations"] = [(item.description, item.arguments) for item in error.interpretations]
    if isinstance(error, MissingPathError):
        details["missing_path"] = error.path
    return f"[tfshard[ {escape_non_utf8(str(error))} ][ {json.dumps(details)} ]tfshard]"


def decode_user_error(text: str) -> TfshardError | None:
    """Returns the error that `encode_user_errors` put into a runner's failure message, or None if it has none."""
    match = _ENCODED_ERROR.search(text)
    if not match:
        return None
    details = json.loads(match["details"])
    if "interpretations" in details:
        interpretations = [Interpretation(*fields) for fields in details["interpretations"]]
        return AmbiguousInputError(details["problem"], interpretations, details["code"])
    if "missing_path" in details:
        return MissingPathError(match["message"], details["missing_path"])
    return _ERROR_TYPES[details["type"]](match["message"], details["code"])


@contextmanager
def restore_local_errors() -> Iterator[None]:
    """Replaces a decoded error with the original if its step ran in this thread, which keeps its exact type."""
    try:
        yield
    except TfshardError as decoded_error:
        context = decoded_error.__context__
        while context and not (isinstance(context, TfshardError) and str(context) == str(decoded_error)):
            context = context.__context__
        if context:
            raise context from None
        raise


@contextmanager
def convert_user_errors() -> Iterator[None]:
    """Raises every error that the user can act on, such as an `OSError`, as a `TfshardError`."""
    try:
        yield
    except TfshardError:
        raise
    except Exception as error:
        if is_user_error(error):
            raise to_tfshard_error(error) from error
        raise
