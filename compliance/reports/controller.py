"""The [controller] table of fleet.toml: what receipts and the record of processing must name."""

from typing import Annotated

from pydantic import Field

from covey.core.values import Value

Text = Annotated[str, Field(min_length=1, max_length=2000)]


class DataController(Value):
    name: Text | None = None  # of the controller
    address: Text | None = None  # its postal address
    contact: Text | None = None  # where a subject writes, to withdraw consent or to ask
    protection_officer: Text | None = None  # the data protection officer's contact
    representative: Text | None = None  # in the EU, for a controller outside it
    authority: Text | None = None  # to which a subject can complain
    jurisdiction: Text | None = None  # whose law applies
    storage_location: Text | None = None  # where the server keeps its data
    recipients: tuple[Text, ...] = ()  # of personal data, or their categories
    transfers: tuple[Text, ...] = ()  # to third countries, each with its safeguard

    def missing(self) -> list[str]:
        """The settings that a receipt or a record is incomplete without."""
        needed = "name", "address", "contact", "jurisdiction", "storage_location"
        return [f"controller.{setting}" for setting in needed if getattr(self, setting) is None]
