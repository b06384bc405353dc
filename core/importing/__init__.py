"""Turn logs of other formats into a Covey package."""
