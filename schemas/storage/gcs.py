"""The client for Google Cloud Storage. Importing it needs the `gcs` extra."""

import io
import os
from typing import IO, Any, override

import google.auth
from google.api_core.exceptions import GoogleAPICallError, NotFound
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import DefaultCredentialsError, InvalidOperation, RefreshError
from google.cloud import storage
from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter

from schemas.storage.client import MAX_CONNECTIONS, STALL_TIMEOUT_SECONDS, ObjectInfo, ObjectPage, StoreClient

_UPLOAD_CHUNK_BYTES = 16 << 20  # the amount that is held in memory, and sent again after a failure
_REQUEST_RETRY = storage.retry.DEFAULT_RETRY.with_timeout(60)
_TRANSFER_RETRY = _REQUEST_RETRY.with_timeout(600)  # this deadline includes the time spent transferring bytes
_MOVE_UNSUPPORTED_STATUSES = (400, 404, 405, 501)  # the responses of an emulator or a gateway to an unknown call


class _StreamingAdapter(HTTPAdapter):
    """Sends a `bytes` body as a file, so that the socket timeout applies to each small write and not to their total."""

    def send(self, request: PreparedRequest, *arguments: Any, **options: Any) -> Response:
        body = request.body
        if isinstance(body, bytes):
            request = request.copy()
            request.body = io.BytesIO(body)
        return super().send(request, *arguments, **options)


class GcsClient(StoreClient):
    def __init__(self, credentials: Credentials | None) -> None:
        self._client = storage.Client(project=None, credentials=credentials or AnonymousCredentials())
        self._request_options = {"timeout": STALL_TIMEOUT_SECONDS, "retry": _REQUEST_RETRY}
        for url_prefix in ("http://", "https://"):
            self._client._http.mount(url_prefix, _StreamingAdapter(pool_maxsize=MAX_CONNECTIONS))

    @staticmethod
    @override
    def find_credentials() -> Credentials | None:
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            return AnonymousCredentials()
        try:
            credentials, _ = google.auth.default(storage.Client.SCOPE)
        except DefaultCredentialsError:
            return None
        return credentials

    @staticmethod
    @override
    def get_http_status(error: Exception) -> int | None:
        if isinstance(error, InvalidOperation | RefreshError):
            return 401  # the library received a 401, and then failed to refresh the credentials
        return error.code if isinstance(error, GoogleAPICallError) else None

    def _get_blob(self, bucket: str, key: str) -> storage.Blob:
        return self._client.bucket(bucket).blob(key)

    @override
    def list_objects(self, bucket: str, prefix: str, page_token: str | None) -> ObjectPage:
        blobs = self._client.list_blobs(
            bucket, prefix=prefix, delimiter="/", page_token=page_token, **self._request_options
        )
        objects = [_to_object_info(blob) for blob in next(blobs.pages)]
        directories = [ObjectInfo(name) for name in blobs.prefixes]  # set only once the page has been fetched
        return ObjectPage(directories + objects, blobs.next_page_token)

    @override
    def stat_object(self, bucket: str, key: str) -> ObjectInfo:
        blob = self._get_blob(bucket, key)
        blob.reload(**self._request_options)
        return _to_object_info(blob)

    @override
    def read_object(self, bucket: str, key: str, first_byte: int, last_byte: int | None) -> bytes:
        range_options = {}
        if first_byte or last_byte is not None:
            range_options = {"start": first_byte, "end": last_byte, "checksum": None}  # a range has no checksum
        return self._get_blob(bucket, key).download_as_bytes(**self._request_options, **range_options)

    @override
    def download_object(self, bucket: str, key: str, file: IO[bytes]) -> None:
        self._get_blob(bucket, key).download_to_file(file, timeout=STALL_TIMEOUT_SECONDS, retry=_TRANSFER_RETRY)

    @override
    def upload_object(self, bucket: str, key: str, file: IO[bytes]) -> None:
        blob = self._client.bucket(bucket).blob(key, chunk_size=_UPLOAD_CHUNK_BYTES)
        size = os.fstat(file.fileno()).st_size
        blob.upload_from_file(file, size=size, timeout=STALL_TIMEOUT_SECONDS, retry=_TRANSFER_RETRY)

    @override
    def move_object(self, bucket: str, key: str, new_key: str) -> None:
        source = self._get_blob(bucket, key)
        retried_errors: list[Exception] = []
        move_with_retries = _REQUEST_RETRY(source.bucket.move_blob, on_error=retried_errors.append)
        try:
            move_with_retries(source, new_key, timeout=STALL_TIMEOUT_SECONDS, retry=None)
        except GoogleAPICallError as error:
            if retried_errors and isinstance(error, NotFound) and not source.exists(**self._request_options):
                self.stat_object(bucket, new_key)  # an earlier attempt succeeded, and only its response was lost
            elif error.code in _MOVE_UNSUPPORTED_STATUSES:
                source.bucket.copy_blob(source, source.bucket, new_key, **self._request_options)
                self.delete_object(bucket, key)
            else:
                raise

    @override
    def delete_object(self, bucket: str, key: str) -> None:
        self._get_blob(bucket, key).delete(**self._request_options)


def _to_object_info(blob: storage.Blob) -> ObjectInfo:
    return ObjectInfo(blob.name, blob.size, str(blob.generation))
