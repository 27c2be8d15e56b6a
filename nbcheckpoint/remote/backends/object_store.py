"""The backend for Amazon S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, override

import obstore
from obstore.store import AzureStore, GCSStore, S3Store

from nbcheckpoint.remote.backends.base import (
    CONNECT_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    Backend,
    Listing,
)
from nbcheckpoint.remote.url import RemoteURL
from nbcheckpoint.storage.checksums import BytesLike
lazy from nbcheckpoint.remote.backends import aws

# The options, and in upper case the `AWS_*` variables, that make obstore need no other credentials.
_S3_CREDENTIAL_OPTIONS = ("access_key_id", "skip_signature")


class _CloudService(NamedTuple):
    client_class: Any
    # The names of the options that the URL's user and password set.
    credential_options: tuple[str, ...]


_SERVICES = {
    "s3": _CloudService(S3Store, ("access_key_id", "secret_access_key")),
    "gs": _CloudService(GCSStore, ()),
    "az": _CloudService(AzureStore, ("account_name", "account_key")),
}


class ObjectStoreBackend(Backend):
    """A bucket, or a prefix in one."""

    def __init__(self, url: RemoteURL) -> None:
        service = _SERVICES[url.scheme]
        credentials = zip(service.credential_options, (url.user, url.password), strict=False)
        config = {name: value for name, value in credentials if value} | url.options
        arguments = _resolve_s3_arguments(config) if url.scheme == "s3" else {"config": config}
        self._client = service.client_class(
            url.host,
            prefix=url.path.strip("/") or None,
            **arguments,
            client_options={
                "allow_http": True,  # Only an endpoint that the user specifies can be plain HTTP.
                "connect_timeout": timedelta(seconds=CONNECT_TIMEOUT_SECONDS),
                "timeout": timedelta(seconds=REQUEST_TIMEOUT_SECONDS),
            },
            # These retries cover transient errors. The upload queue retries after longer outages.
            retry_config={
                "max_retries": 2,
                "backoff": {
                    "init_backoff": timedelta(seconds=0.05),
                    "max_backoff": timedelta(seconds=0.2),
                    "base": 2,
                },
                "retry_timeout": timedelta(seconds=30),
            },
        )

    @override
    def put_object(self, key: str, data: BytesLike) -> None:
        # Each object fits in one request, which leaves no orphaned parts if it is interrupted.
        obstore.put(self._client, key, data, use_multipart=False)

    @override
    def get_object(self, key: str, max_bytes: int) -> BytesLike | None:
        try:
            response = obstore.get(self._client, key)
        except FileNotFoundError:
            return None
        return memoryview(response.bytes()) if response.meta["size"] <= max_bytes else None

    @override
    def list_objects(self, prefix: str) -> Listing:
        pages = obstore.list(self._client, prefix, chunk_size=1000)
        return {
            metadata["path"][len(prefix) + 1 :]: metadata["size"]
            for page in pages
            for metadata in page
        }

    @override
    def delete_object(self, key: str) -> None:
        with suppress(FileNotFoundError):
            obstore.delete(self._client, key)


def _resolve_s3_arguments(config: dict[str, str]) -> dict[str, Any]:
    """Return the arguments of `S3Store` for `config`, and use `~/.aws` unless keys are given."""
    options = {name.lower().removeprefix("aws_"): value for name, value in config.items()}
    profile = options.pop("profile", None)
    has_credentials = any(
        options.get(name, os.environ.get(f"AWS_{name.upper()}", "")).lower()
        not in ("", "0", "false")
        for name in _S3_CREDENTIAL_OPTIONS
    )
    if has_credentials and not profile:
        return {"config": config}
    return aws.resolve_s3_arguments(profile, options)
