"""The service's child processes, `training` and `ingestion`. Start at `child`."""
