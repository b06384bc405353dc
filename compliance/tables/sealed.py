"""Column types that encrypt, so that no page, log or replica of the database has to be trusted.

Python code gives and gets plain values. The keys lie in the fleet's vault:

- Names and the records that outlive an erasure are under two keys of the fleet's.
- A value that is wrapped in `Under` is under the key that it names. Once erasure has destroyed that
  key, the value reads as None.

A sealed name can be compared with another for equality, and found by `alike`. No other sealed value
can be compared in SQL, and none can be searched or sorted there.
"""

import base64
import hmac
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    Dialect,
    Engine,
    LargeBinary,
    String,
    Text,
    TypeDecorator,
    type_coerce,
)
from sqlalchemy.exc import DontWrapMixin
from sqlalchemy.sql import operators

from covey.core.errors import RefusedError, StorageError
from covey.core.text.names import folded

T = TypeVar("T")

NAMES, RECORDS = "fleet/names", "fleet/records"
_MARK = "sealed:"
_NONCE_BYTES = 12


class KeyStore(Protocol):
    """What this layer needs of the server's vault."""

    def key(self, name: str) -> bytes:
        """Raises `RefusedError` if there is none."""

    def make_key(self, name: str) -> bytes:
        """The key of that name, which is made if there is none."""


@dataclass(frozen=True, repr=False)
class Under(Generic[T]):
    """A value to be stored under a key that erasure destroys."""

    key: str
    value: T


class SealError(StorageError, DontWrapMixin):
    """The vault cannot seal or open a value."""


class _DamagedError(SealError):
    def __init__(self) -> None:
        super().__init__(
            "a value in the database does not decrypt: it is damaged, or the vault is another "
            "fleet's; restore the fleet from a backup"
        )


class Cipher:
    """Seals one fleet's values. Names are in AES-256-SIV, and all else is in AES-256-GCM."""

    def __init__(self, keys: KeyStore) -> None:
        self.keys = keys
        self.seal_name: Callable[[str], str] = lru_cache(2**16)(self._seal_name)
        self.open_name: Callable[[str], str] = lru_cache(2**16)(self._open_name)

    def likeness(self, name: str) -> int:
        """A keyed hash that all spellings of a name share, and that starts its sealed form."""
        return int.from_bytes(hmac.digest(self._names, _bytes(folded(name)), "sha256")[:8])

    def seal(self, data: bytes, key: str = RECORDS) -> str:
        try:
            secret = self._records if key == RECORDS else self.keys.make_key(key)
        except OSError as error:
            raise SealError(f"the vault cannot take a new key: {error}") from None
        nonce = os.urandom(_NONCE_BYTES)
        return self.heading(key) + _encoded(nonce + AESGCM(secret).encrypt(nonce, data, None))

    def open(self, sealed: str) -> bytes | None:
        """None if its key was destroyed, even if a later key has the same name."""
        key = self.open_name(sealed.rpartition(":")[0])
        try:
            secret = self._records if key == RECORDS else self.keys.key(key)
            data = base64.b64decode(sealed.rpartition(":")[2])
            return AESGCM(secret).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
        except (RefusedError, InvalidTag, ValueError):
            if key == RECORDS:
                raise _DamagedError from None
            return None

    def heading(self, key: str) -> str:
        """How each value under a key begins. The name says whose key it is, so it is hidden."""
        return f"{_MARK}{self._hidden(key)}:"

    def _seal_name(self, name: str) -> str:
        return f"{_start(self.likeness(name))}:{self._hidden(name)}"

    def _open_name(self, sealed: str) -> str:
        try:
            data = self._siv.decrypt(base64.b64decode(sealed.rpartition(":")[2]), None)
        except (InvalidTag, ValueError):
            raise _DamagedError from None
        return data[1:].decode(errors="surrogatepass")

    def _hidden(self, name: str) -> str:
        return _encoded(self._siv.encrypt(b"n" + _bytes(name), None))  # SIV takes no empty text

    @cached_property
    def _siv(self) -> AESSIV:
        return AESSIV(hmac.digest(self._names, b"\xff names", "sha512"))

    @cached_property
    def _names(self) -> bytes:
        return self._fleets(NAMES)

    @cached_property
    def _records(self) -> bytes:
        return self._fleets(RECORDS)

    def _fleets(self, name: str) -> bytes:
        """It is never made anew here, or a fleet would lose sight of every subject unawares."""
        try:
            return self.keys.key(name)
        except RefusedError:
            raise SealError(
                "the fleet's vault lacks the keys to its database; copy its mirror over vault/"
            ) from None


_CIPHERS: WeakKeyDictionary[Dialect, Cipher] = WeakKeyDictionary()  # each engine has its own


def attach(engine: Engine, cipher: Cipher) -> None:
    """Make the engine's sealed columns use that cipher."""
    _CIPHERS[engine.dialect] = cipher


def cipher_of(connection: Connection) -> Cipher:
    return _CIPHERS[connection.dialect]


def subject_key(subject: str) -> str:
    """The key to a subject's ledger bodies and remarks, and to their rows in backups."""
    return f"subjects/{subject}"


def plain_name(connection: Connection, stored: str | None) -> str | None:
    """Open a name that was read without its column's type."""
    return SealedName().process_result_value(stored, connection.dialect)


def alike(connection: Connection, column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """Where a `SealedName` column has any spelling of the name. It can use the column's index."""
    likeness, stored = cipher_of(connection).likeness(name), type_coerce(column, String)
    return (stored > _start(likeness)) & (stored < _start(likeness + 1))


def is_under(connection: Connection, column: ColumnElement[Any], key: str) -> ColumnElement[bool]:
    """Where a `SealedText` column was sealed under that key, whether or not it still opens."""
    return type_coerce(column, Text).startswith(cipher_of(connection).heading(key))


class _Opaque(TypeDecorator[T]):
    class Comparator(TypeDecorator.Comparator[Any]):
        def operate(self, op: Any, *other: Any, **kwargs: Any) -> Any:
            """Ciphertext would quietly match nothing."""
            is_null_test = op in _EQUALITY and other[0] is None
            if not (is_null_test or op in getattr(self.expr.type, "operations", ())):
                raise TypeError(f"{self.expr} is sealed, so SQL cannot do {op.__name__} on it")
            return super().operate(op, *other, **kwargs)

    comparator_factory = Comparator
    operations: tuple[Any, ...] = (operators.is_, operators.is_not)


_EQUALITY = operators.eq, operators.ne


class SealedName(_Opaque[str]):
    """A name. Equal names are stored alike, so a column can be joined, grouped and indexed."""

    impl = String
    cache_ok = True
    operations = (
        *_Opaque.operations,
        *_EQUALITY,
        operators.in_op,
        operators.not_in_op,
        operators.distinct_op,
    )

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else _CIPHERS[dialect].seal_name(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return _CIPHERS[dialect].open_name(str(value)) if _is_sealed(value) else value


class _Payload(_Opaque[T]):
    """Text or bytes. A `public` column seals only what is wrapped in `Under`."""

    def __init__(self, *, public: bool = False) -> None:
        super().__init__()
        self.public = public

    def _open(self, sealed: str, dialect: Dialect) -> bytes | None:
        """The public one is the ledger's, whose verification names an entry that lost its body."""
        try:
            return _CIPHERS[dialect].open(sealed)
        except _DamagedError:
            if self.public:
                return None
            raise


class SealedText(_Payload[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | Under[str] | None, dialect: Dialect) -> str | None:
        if isinstance(value, Under):
            return _CIPHERS[dialect].seal(_bytes(value.value), value.key)
        return value if value is None or self.public else _CIPHERS[dialect].seal(_bytes(value))

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        if not _is_sealed(value):
            return value
        data = self._open(str(value), dialect)
        return None if data is None else data.decode(errors="surrogatepass")


class SealedBytes(_Payload[bytes]):
    impl = LargeBinary
    cache_ok = True

    def process_bind_param(
        self, value: bytes | Under[bytes] | None, dialect: Dialect
    ) -> bytes | None:
        if isinstance(value, Under):
            return _CIPHERS[dialect].seal(value.value, value.key).encode()
        return value if value is None or self.public else _CIPHERS[dialect].seal(value).encode()

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        if isinstance(value, bytes) and value.startswith(_MARK.encode()):
            return self._open(value.decode("latin-1"), dialect)
        return value


class SealedJSON(_Opaque[Any]):
    """Any JSON value, stored as a JSON string. None is SQL's NULL."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        key, plain = (value.key, value.value) if isinstance(value, Under) else (RECORDS, value)
        return None if plain is None else _CIPHERS[dialect].seal(json.dumps(plain).encode(), key)

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        if not _is_sealed(value):
            return value
        data = _CIPHERS[dialect].open(value)
        return None if data is None else json.loads(data)


def _is_sealed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_MARK)


def _start(likeness: int) -> str:
    """Digits of one length, which every collation puts in the same order."""
    return f"{_MARK}{likeness:020d}"


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
