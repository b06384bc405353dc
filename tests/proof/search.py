"""Look for bytes as someone would who has every file and every key, and none of Covey's indexes."""

import base64
import io
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_PLAIN = re.compile(rb"PK\x03\x04|PAR1|[ -~]{8}")
_BASE64 = re.compile(rb'"([A-Za-z0-9+/]{40,}={0,2})"')
_SEALED = re.compile(rb"sealed:(?=[\w+/=]+:((?:[A-Za-z0-9+/]{4}){7,}(?:[\w+/]{2,3}=+)?))")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def postgresql_files(fleet, folder):
    with fleet.database.writing() as connection:
        connection.exec_driver_sql("CHECKPOINT")
        data, number = connection.exec_driver_sql(
            "SELECT current_setting('data_directory'), oid"
            " FROM pg_database WHERE datname = current_database()"
        ).one()
    return list(files(Path(data, folder.format(number))).values())


class Search:
    def __init__(self, keys):
        self._keys = [
            (key, Cipher(algorithms.AES(key), modes.ECB()).encryptor()) for key in set(keys)
        ]

    def found(self, markers, blobs):
        """The names of the markers in any of the blobs. A marker is a list of its spellings."""
        return {
            name
            for blob in blobs
            for layer in self._layers(blob)
            for name, spellings in markers.items()
            if any(spelling in layer for spelling in spellings)
        }

    def _layers(self, data):
        yield data
        for inner in *_unpacked(data), *self._decrypted(data):
            yield from self._layers(inner)

    def _decrypted(self, data):
        """GCM is counter mode and a tag. Without the tag, no object's name need be known."""
        counter, sealed = data[:12] + (2).to_bytes(4), data[12:-16]
        for key, block in self._keys if len(sealed) >= 8 else ():
            head = bytes(a ^ b for a, b in zip(block.update(counter), sealed, strict=False))
            if _PLAIN.match(head):
                yield Cipher(algorithms.AES(key), modes.CTR(counter)).decryptor().update(sealed)


def _unpacked(data):
    for value in set(_SEALED.findall(data)):
        with suppress(ValueError):
            yield base64.b64decode(value)
    if data.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield from map(archive.read, archive.infolist())
    elif data.startswith(b"PAR1"):
        table = pq.read_table(pa.BufferReader(data), use_threads=False)
        yield from (table.schema.metadata or {}).values()
        for column in table.columns:
            yield from map(bytes, filter(None, column.combine_chunks().buffers()))
    elif data.startswith(b"{"):
        yield from (
            base64.b64decode(encoded) for encoded in _BASE64.findall(data) if not len(encoded) % 4
        )
    elif named := re.match(rb"(files|tables|objects)/[^\0]+\0", data):  # a member of a backup
        yield data[named.end() :]
    else:
        with suppress(zlib.error):
            yield zlib.decompress(data)
