"""The interface of an object store's client, and the sending of requests with or without credentials.

A request is signed with this machine's credentials, or is anonymous if the bucket is public.
"""

import errno
import functools
import importlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import IO, Any, NamedTuple

from schemas import concurrency
from schemas.errors import TfshardError

MAX_CONNECTIONS = 48
STALL_TIMEOUT_SECONDS: float = 30  # a request fails if no byte is transferred for this long, whatever its total time
# How long the first read waits for credentials. Outside a cloud, finding that there are none takes far longer.
CREDENTIALS_WAIT_SECONDS: float = 1
_AUTHENTICATION_STATUSES = (400, 401, 403)  # HTTP statuses with which a store can reject credentials
_sessions_lock = threading.Lock()


class ObjectInfo(NamedTuple):
    """An object, or a common prefix of keys, which stands for a directory and whose name ends with a slash."""

    name: str
    size: int = 0
    version: str = ""  # the ETag or the generation


class ObjectPage(NamedTuple):
    """One page of a list request. `next_token` is None on the last page."""

    items: list[ObjectInfo]
    next_token: str | None


class StoreClient(ABC):
    """Wraps a cloud library. It retries transient failures, and raises the library's exceptions for all others."""

    @abstractmethod
    def __init__(self, credentials: Any | None) -> None:
        """Creates a client whose requests are anonymous if `credentials` is None."""

    @staticmethod
    @abstractmethod
    def find_credentials() -> Any | None:
        """Runs the library's default credential search, whose last step waits for a cloud's metadata server."""

    @staticmethod
    @abstractmethod
    def get_http_status(error: Exception) -> int | None:
        """Returns the HTTP status that caused one of the library's exceptions, if a response did."""

    @abstractmethod
    def list_objects(self, bucket: str, prefix: str, page_token: str | None) -> ObjectPage:
        """Returns one page of the keys that start with `prefix`, with `/` as the delimiter."""

    @abstractmethod
    def stat_object(self, bucket: str, key: str) -> ObjectInfo: ...

    @abstractmethod
    def read_object(self, bucket: str, key: str, first_byte: int, last_byte: int | None) -> bytes:
        """Reads an inclusive byte range, which extends to the object's end if `last_byte` is None."""

    @abstractmethod
    def download_object(self, bucket: str, key: str, file: IO[bytes]) -> None: ...

    @abstractmethod
    def upload_object(self, bucket: str, key: str, file: IO[bytes]) -> None: ...

    @abstractmethod
    def move_object(self, bucket: str, key: str, new_key: str) -> None: ...

    @abstractmethod
    def delete_object(self, bucket: str, key: str) -> None: ...


class _Backend(NamedTuple):
    extra: str  # the package extra that installs its library, and also the name of its module in this package
    class_name: str


BACKENDS = {"s3": _Backend("s3", "S3Client"), "gs": _Backend("gcs", "GcsClient")}  # by URL scheme

type Request[Result] = Callable[[StoreClient, str, str], Result]  # called with a client, a bucket and a key


class ObjectUrl(NamedTuple):
    scheme: str
    bucket: str
    key: str


def parse_url(url: str) -> ObjectUrl:
    """Splits `scheme://bucket/key`. Unlike `urllib`, it gives `?`, `#` and `%` no special meaning."""
    scheme, _, path = url.partition("://")
    bucket, _, key = path.partition("/")
    return ObjectUrl(scheme, bucket, key)


def make_not_found_error(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object or bucket", url)


class _Session:
    """The credentials and the clients of one process for one backend."""

    def __init__(self, client_type: type[StoreClient]) -> None:
        self.public_buckets: set[str] = set()  # those whose last successful request was anonymous
        self._client_type = client_type
        self._lock = threading.Lock()
        self._credential_search: Future[Any] | None = None
        self._clients: dict[bool, StoreClient] = {}  # by whether the client signs its requests

    def _start_credential_search(self) -> Future[Any]:
        """Returns the search, which the first call starts in a daemon thread so that it cannot delay the exit."""

        def search_credentials(future: Future[Any]) -> None:
            try:
                future.set_result(self._client_type.find_credentials())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            if not self._credential_search:
                self._credential_search = Future()
                threading.Thread(target=search_credentials, args=(self._credential_search,), daemon=True).start()
                wait([self._credential_search], CREDENTIALS_WAIT_SECONDS)
            return self._credential_search

    def _get_client(self, credentials: Any | None) -> StoreClient:
        is_signed = credentials is not None
        with self._lock:
            if is_signed not in self._clients:
                self._clients[is_signed] = self._client_type(credentials)
            return self._clients[is_signed]

    def send_request[Result](self, url: str, request: Request[Result], is_write: bool) -> Result:
        """Sends a write signed. A read is tried both signed and anonymously, until one is not rejected.

        That is needed because credentials for one bucket can be rejected by another bucket that is public.
        """
        _, bucket, key = parse_url(url)
        search = self._start_credential_search()
        if is_write:
            signing_modes = [True]
        elif bucket in self.public_buckets or not search.done():
            signing_modes = [False, True]
        else:
            signing_modes = [True, False]

        failure = None
        for is_signed in signing_modes:
            try:
                credentials = concurrency.wait_for_result(search) if is_signed else None
                if is_signed and credentials is None:
                    continue
                result = request(self._get_client(credentials), bucket, key)
            except Exception as error:
                status = self._client_type.get_http_status(error)
                failure = _translate_error(url, status, error)
                if status not in _AUTHENTICATION_STATUSES:
                    break
            else:
                if is_signed:
                    self.public_buckets.discard(bucket)
                else:
                    self.public_buckets.add(bucket)
                return result

        is_denied = failure is None or isinstance(failure, PermissionError)
        if search.done() and (search.exception() or (is_denied and search.result() is None)):
            self._credential_search = None  # search again next time, since a notebook's user may sign in and retry
            if is_denied:
                failure = PermissionError(errno.EACCES, "The store needs credentials, and none were found", url)
        assert failure
        raise failure


def _translate_error(url: str, status: int | None, error: Exception) -> Exception:
    """Converts a library's exception to a built-in one. Its text is dropped, since it can quote a secret."""
    if status == 416:  # Range Not Satisfiable
        return EOFError(url)
    if status == 404:
        return make_not_found_error(url)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return error  # the local disk that a download is written to is full
    cause = f"HTTP {int(status)}" if status else type(error).__name__
    error_number = errno.EACCES if status in (401, 403) else errno.EIO
    return OSError(error_number, f"The store failed ({cause}); check the credentials and the network", url)


@functools.cache
def _create_session(scheme: str, process_id: int) -> _Session:
    """`process_id` is part of the cache key, because a forked child must not share its parent's sockets."""
    extra, class_name = BACKENDS[scheme]
    try:
        module = importlib.import_module(f"schemas.storage.{extra}")
    except ImportError:
        message = f'{scheme}:// needs the "{extra}" extra. In the checkout: pip install ".[{extra}]"'
        raise TfshardError(message, "missing_extra") from None
    return _Session(getattr(module, class_name))


def _get_session(url: str) -> _Session:
    with _sessions_lock:
        return _create_session(parse_url(url).scheme, os.getpid())


def clear_sessions() -> None:
    """Discards the cached credentials and clients, so that the next request reads the environment again."""
    _create_session.cache_clear()


def send_request[Result](url: str, request: Request[Result], is_write: bool = False) -> Result:
    """Calls `request` for `url`. Raises `OSError`, or `EOFError` for a range that starts beyond an object's end."""
    return _get_session(url).send_request(url, request, is_write)


def is_public(url: str) -> bool:
    """Returns whether this process's last successful request to the URL's bucket was anonymous."""
    return parse_url(url).bucket in _get_session(url).public_buckets
