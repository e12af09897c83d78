"""The client for Amazon S3 and S3-compatible stores. Importing it needs the `s3` extra."""

import os
from typing import IO, override

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from schemas.storage.client import MAX_CONNECTIONS, STALL_TIMEOUT_SECONDS, ObjectInfo, ObjectPage, StoreClient

_DEFAULT_REQUEST_ATTEMPTS = 6
_BODY_READ_ATTEMPTS = 3


class S3Client(StoreClient):
    """Implements `StoreClient` with boto3. If `credentials` is None, requests are unsigned, for a public bucket."""

    def __init__(self, credentials: boto3.Session | None) -> None:
        max_attempts = int(os.environ.get("AWS_MAX_ATTEMPTS", _DEFAULT_REQUEST_ATTEMPTS))
        config = Config(
            signature_version=None if credentials else UNSIGNED,
            max_pool_connections=MAX_CONNECTIONS,
            connect_timeout=STALL_TIMEOUT_SECONDS,
            read_timeout=STALL_TIMEOUT_SECONDS,
            retries={"mode": "standard", "total_max_attempts": max_attempts},
        )
        session = credentials or boto3.Session()
        self._client = session.client("s3", config=config)

    @staticmethod
    @override
    def find_credentials() -> boto3.Session | None:
        """Returns the session that holds the credentials, because it refreshes them when they expire."""
        session = boto3.Session()
        return session if session.get_credentials() else None

    @staticmethod
    @override
    def get_http_status(error: Exception) -> int | None:
        return error.response["ResponseMetadata"].get("HTTPStatusCode") if isinstance(error, ClientError) else None

    @override
    def list_objects(self, bucket: str, prefix: str, page_token: str | None) -> ObjectPage:
        page_options = {"ContinuationToken": page_token} if page_token else {}
        response = self._client.list_objects_v2(Bucket=bucket, Prefix=prefix, Delimiter="/", **page_options)
        directories = [ObjectInfo(item["Prefix"]) for item in response.get("CommonPrefixes", ())]
        objects = [ObjectInfo(item["Key"], item["Size"], item["ETag"]) for item in response.get("Contents", ())]
        return ObjectPage(directories + objects, response.get("NextContinuationToken"))

    @override
    def stat_object(self, bucket: str, key: str) -> ObjectInfo:
        response = self._client.head_object(Bucket=bucket, Key=key)
        return ObjectInfo(key, response["ContentLength"], response["ETag"])

    @override
    def read_object(self, bucket: str, key: str, first_byte: int, last_byte: int | None) -> bytes:
        range_options = {}
        if first_byte or last_byte is not None:
            range_options["Range"] = f"bytes={first_byte}-{'' if last_byte is None else last_byte}"
        # boto3 retries a failed request, but not a response whose body is interrupted.
        for _ in range(_BODY_READ_ATTEMPTS):
            body = self._client.get_object(Bucket=bucket, Key=key, **range_options)["Body"]
            try:
                return body.read()
            except BotoCoreError as error:
                last_error = error
        raise last_error

    @override
    def download_object(self, bucket: str, key: str, file: IO[bytes]) -> None:
        self._client.download_fileobj(bucket, key, file)

    @override
    def upload_object(self, bucket: str, key: str, file: IO[bytes]) -> None:
        self._client.upload_fileobj(file, bucket, key)

    @override
    def move_object(self, bucket: str, key: str, new_key: str) -> None:
        self._client.copy({"Bucket": bucket, "Key": key}, bucket, new_key)
        self.delete_object(bucket, key)

    @override
    def delete_object(self, bucket: str, key: str) -> None:
        self._client.delete_object(Bucket=bucket, Key=key)
