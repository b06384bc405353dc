"""Places become regions."""

import math

from covey.core.episode import Place


def region(place: Place) -> str:
    """The one-degree cell, about 100 km across, named by its south-west corner."""
    north, east = math.floor(place.latitude_deg), math.floor(place.longitude_deg)
    return f"{abs(north)}{'N' if north >= 0 else 'S'} {abs(east)}{'E' if east >= 0 else 'W'}"
