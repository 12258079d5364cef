"""The few S3 requests that obstore cannot make, through botocore.

obstore fails a whole listing if one name in it is not a clean path, such as `run//events.out`. And
it cannot see the uploads that killed processes left unfinished.
"""

import contextlib
import errno
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from ..messages.files import CloudSettings
from .buckets import Bucket
from .settings import is_on

Result = TypeVar("Result")


class Upload(NamedTuple):
    """An upload in parts that has been neither completed nor aborted."""

    bucket: Bucket
    key: str
    id: str

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def url(self) -> str:
        return f"{self.bucket.url}/{self.key}"

    def abort(self) -> None:
        arguments = {"Bucket": self.bucket.name, "Key": self.key, "UploadId": self.id}
        with contextlib.suppress(FileNotFoundError):
            _request(self.bucket, lambda client: client.abort_multipart_upload(**arguments))


def listing(bucket: Bucket, prefix: str) -> dict[str, Any]:
    """List the names after a prefix, in the form of obstore's `list_with_delimiter`."""
    objects, folders = [], []
    for page in _pages(bucket, "list_objects_v2", Prefix=prefix, Delimiter="/"):
        folders += [folder["Prefix"][:-1] for folder in page.get("CommonPrefixes", ())]
        for file in page.get("Contents", ()):
            described = {"path": file["Key"], "size": file["Size"], "e_tag": file.get("ETag")}
            objects.append(described | {"version": None, "last_modified": file["LastModified"]})
    return {"objects": objects, "common_prefixes": folders}


def unfinished_uploads(bucket: Bucket, prefix: str) -> list[Upload]:
    uploads = []
    for page in _pages(bucket, "list_multipart_uploads", Prefix=prefix):
        for upload in page.get("Uploads", ()):
            uploads.append(Upload(bucket, upload["Key"], upload["UploadId"]))
    return uploads


def _pages(bucket: Bucket, operation: str, **arguments: str) -> list[dict[str, Any]]:
    def fetch(client: Any) -> list[dict[str, Any]]:
        return list(client.get_paginator(operation).paginate(Bucket=bucket.name, **arguments))

    return _request(bucket, fetch)


def _request(bucket: Bucket, work: Callable[[Any], Result]) -> Result:
    """Make a request, with its errors put as `Bucket.request` knows them from obstore."""

    def attempt(client: Any) -> Result:
        from botocore import exceptions

        try:
            return work(client)
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = error.response["Error"].get("Code")
            if code == "NoSuchUpload":
                raise OSError(errno.ENOENT, "the upload has ended") from None
            if status in (401, 403):
                raise OSError(errno.EACCES, f"access was denied ({code})") from None
            if status == 501:
                raise OSError(errno.EOPNOTSUPP, "the server cannot do that") from None
            raise RuntimeError(f"status code: {status}: <Code>{code}</Code>") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise RuntimeError(f"HTTP error: {error}") from None

    return bucket.request(attempt, lambda _, settings: _client(bucket.name, settings))


@lru_cache(maxsize=4)
def _client(bucket: str, settings: CloudSettings) -> Any:
    import botocore.session
    from botocore.config import Config

    def setting(name: str) -> str | None:
        return settings.config.get(name) or settings.variables.get(f"AWS_{name.upper()}")

    endpoint, style = settings.endpoint.rstrip("/"), "path"
    if is_on(
        settings.variables, "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"
    ):  # botocore adds the bucket's name itself
        if endpoint.endswith(f"/{bucket}"):
            endpoint = endpoint.removesuffix(f"/{bucket}")
        else:
            endpoint, style = endpoint.replace(f"://{bucket}.", "://"), "virtual"
    config = Config(retries={"total_max_attempts": 1}, s3={"addressing_style": style})
    if is_on(settings.variables, "AWS_SKIP_SIGNATURE"):
        config = config.merge(Config(signature_version=botocore.UNSIGNED))
    if setting("proxy_url"):  # botocore reads HTTPS_PROXY itself, but not this variable of obstore
        proxies = dict.fromkeys(("http", "https"), setting("proxy_url"))
        config = config.merge(Config(proxies=proxies))
    return botocore.session.Session().create_client(
        "s3",
        region_name=setting("region") or setting("default_region") or "us-east-1",
        endpoint_url=endpoint or None,
        verify=_verify(settings),
        aws_access_key_id=setting("access_key_id"),
        aws_secret_access_key=setting("secret_access_key"),
        aws_session_token=setting("session_token"),
        config=config,
    )


def _verify(settings: CloudSettings) -> str | bool | None:
    """Return how botocore is to check the server. With None, it looks for AWS_CA_BUNDLE."""
    if is_on(settings.variables, "AWS_ALLOW_INVALID_CERTIFICATES"):
        return False
    if "root_certificate" in settings.options and "AWS_CA_BUNDLE" not in settings.variables:
        return os.environ.get("SSL_CERT_FILE")
    return None
