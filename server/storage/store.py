"""Where clips and trained policies lie: a folder, or a bucket on S3."""

import errno
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol
from urllib.parse import parse_qsl, urlsplit

from covey.core.errors import InputError, StorageError
from covey.core.system.files import remove, write_atomically

_CREDENTIALS = "AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"
_DELETES_AT_ONCE = 8  # where each object needs a request of its own


class ObjectStore(Protocol):
    """Any call may stall on the network, so make none inside a transaction."""

    def put(self, key: str, data: bytes) -> None:
        """Returns once the object is durable."""

    def get(self, key: str) -> bytes:
        """Raises `FileNotFoundError` if there is none."""

    def keys(self, folder: str) -> list[str]:
        """At any depth."""

    def delete(self, *keys: str) -> None:
        """A key that has no object is no error."""


class FolderStore:
    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, key: str, data: bytes) -> None:
        write_atomically(self._path / key, data, private=True)

    def get(self, key: str) -> bytes:
        return (self._path / key).read_bytes()

    def keys(self, folder: str) -> list[str]:
        return [
            file.relative_to(self._path).as_posix()
            for file in (self._path / folder).rglob("*")
            if file.is_file()
        ]

    def delete(self, *keys: str) -> None:
        remove(*(self._path / key for key in keys))


class BucketStore:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query))
        if parts.scheme != "s3" or not parts.netloc or set(options) - {"endpoint", "region"}:
            raise InputError("store: write s3://BUCKET/PREFIX?endpoint=URL&region=NAME, or less")
        if not find_spec("obstore"):
            raise InputError("the S3 client is not installed; install covey[s3]")
        if not any(map(os.environ.get, _CREDENTIALS)):  # or it would ask a cloud's metadata address
            raise InputError(f"{url} needs credentials: set {' or '.join(_CREDENTIALS)}")
        from obstore.store import S3Store

        self._url = url
        with self._failures():
            self._bucket, self._singly = (
                S3Store(
                    parts.netloc,
                    prefix=parts.path.strip("/") or None,
                    config={**options, "disable_bulk_delete": singly},  # type: ignore[arg-type]
                    client_options={"allow_http": True},  # if the endpoint says so
                    retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=15)},
                )
                for singly in (False, True)
            )

    def put(self, key: str, data: bytes) -> None:
        with self._failures():
            self._bucket.put(key, data, use_multipart=False)

    def get(self, key: str) -> bytes:
        with self._failures(), _unless_absent():
            return bytes(self._bucket.get(key).bytes())
        raise FileNotFoundError(errno.ENOENT, "no such object", f"{self._url} {key}")

    def keys(self, folder: str) -> list[str]:
        with self._failures():
            return [listed["path"] for batch in self._bucket.list(folder) for listed in batch]

    def delete(self, *keys: str) -> None:
        """With DeleteObjects, or singly: Google Cloud Storage and Alibaba OSS lack that call."""
        if not keys:
            return
        with suppress(StorageError), self._failures():
            self._bucket.delete(keys)
            return
        self._delete_one(keys[0])  # a store that is down fails here, and not once for each key
        with ThreadPoolExecutor(_DELETES_AT_ONCE) as threads:
            list(threads.map(self._delete_one, keys[1:]))

    def _delete_one(self, key: str) -> None:
        with self._failures(), _unless_absent():
            self._singly.delete(key)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, FileNotFoundError, ValueError) as error:
            raise StorageError(f"{self._url}: {str(error).splitlines()[0]}") from None


@contextmanager
def _unless_absent() -> Iterator[None]:
    """S3 answers 404 for a missing bucket too, which must not pass for a missing object."""
    try:
        yield
    except FileNotFoundError as error:
        if "NoSuchBucket" in str(error):
            raise FileNotFoundError("the bucket does not exist; correct `store`") from None
