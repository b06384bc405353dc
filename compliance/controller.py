"""The [controller] table of fleet.toml: what receipts and the record of processing must name."""

from typing import Annotated

from pydantic import Field

from covey.core.values import Value

Text = Annotated[str, Field(min_length=1, max_length=2000)]


class Controller(Value):
    name: Text | None = None
    address: Text | None = None
    contact: Text | None = None
    protection_officer: Text | None = None
    representative: Text | None = None
    authority: Text | None = None  # to which a subject can complain
    jurisdiction: Text | None = None
    storage_location: Text | None = None
    recipients: tuple[Text, ...] = ()
    transfers: tuple[Text, ...] = ()  # to third countries, each with its safeguard

    def missing(self) -> list[str]:
        """The settings that a receipt or a record is incomplete without."""
        needed = "name", "address", "contact", "jurisdiction", "storage_location"
        return [f"controller.{each}" for each in needed if getattr(self, each) is None]
