"""The one way to search a list and to page through it."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field, model_validator
from sqlalchemy import Connection, Row, Select, func, select

from covey.core.values import Value
from covey.server.api.parameters import Option

PAGE_SIZE = 50
LARGEST_PAGE = 10_000
T = TypeVar("T")


class Page(Value, Generic[T]):
    """Part of a list, and how long the whole is."""

    items: tuple[T, ...]
    page: int
    total: int


class PageParams(Value):
    """Which part of a list is wanted. A command takes --search, --offset and --limit instead."""

    q: Annotated[
        str,
        Field(max_length=200, pattern=r"^[^\x00]*$"),
        Option("Search, in any letter case.", "TEXT", "--search"),
    ] = ""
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
        """The wanted part of a list that is short enough to be read whole."""
        return self.with_items(items[self.offset : self.offset + self.size], len(items))

    def of_query(
        self, connection: Connection, query: Select[Any], item: Callable[[Row[Any]], T]
    ) -> Page[T]:
        """The wanted rows of an ordered query, each made into an `item`."""
        count = select(func.count()).select_from(query.order_by(None).subquery())
        rows = connection.execute(query.offset(self.offset).limit(self.size)).all()
        return self.with_items([item(row) for row in rows], connection.scalars(count).one())

    def with_items(self, items: Sequence[T], total: int) -> Page[T]:
        """The page of `items` that were read with `offset` and `size`."""
        return Page(items=tuple(items), page=self.page, total=total)
