"""A call takes one value and gives one, so that it can be made here or through the API."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar, get_type_hints

from pydantic import Field, model_validator

from covey.core.errors import InputError
from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.console.routing import PAGE_SIZE, Page
from covey.server.fleet import Fleet

LARGEST_PAGE = 10_000
Id = Annotated[int, Field(ge=1, le=2**31 - 2)]
Method: TypeAlias = Literal["GET", "POST"]
Q = TypeVar("Q", bound=Value)
A = TypeVar("A", bound=Value)
T = TypeVar("T")


@dataclass(frozen=True)
class Call(Generic[Q, A]):
    method: Method
    path: str
    scopes: tuple[Scope, ...]  # it needs all of them
    function: Callable[[Fleet, Q], A]

    def __call__(self, fleet: Fleet, asked: Q) -> A:
        return self.function(fleet, asked)

    @property
    def takes(self) -> type[Q]:
        return get_type_hints(self.function)["asked"]  # type: ignore[no-any-return]

    @property
    def gives(self) -> type[A]:
        return get_type_hints(self.function)["return"]  # type: ignore[no-any-return]


def call(
    method: Method, path: str, *scopes: Scope
) -> Callable[[Callable[[Fleet, Q], A]], Call[Q, A]]:
    return lambda function: Call(method, path, scopes, function)


class One(Value):
    id: Id


class Listing(Value):
    """Which part of a list is wanted. `q` is matched anywhere, in any letter case."""

    q: str = Field(default="", max_length=200, pattern=r"^[^\x00]*$", description="Search")
    page: int = Field(default=1, ge=1, le=10**6)
    size: int = Field(default=PAGE_SIZE, ge=1, le=LARGEST_PAGE)

    @model_validator(mode="before")
    @classmethod
    def _blanks_are_not_given(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value not in ("", [""])}

    @property
    def offset(self) -> int:
        return (self.page - 1) * self.size

    def matches(self, *texts: object) -> bool:
        return any(self.q.strip().casefold() in str(text).casefold() for text in texts)

    def of(self, items: Sequence[T]) -> Page[T]:
        return self.holding(items[self.offset : self.offset + self.size], len(items))

    def holding(self, items: Sequence[T], total: int) -> Page[T]:
        return Page(items=tuple(items), page=self.page, total=total)


def person(fleet: Fleet, by: str | None) -> str | None:
    """Whom the ledger names. A user of the console cannot act in another's name."""
    if fleet.actor and by not in (None, fleet.actor):
        raise InputError(f"the ledger names the token's holder, {fleet.actor}; leave out `by`")
    return fleet.actor or by
