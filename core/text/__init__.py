"""Names, dates and sheets, as people write them."""
