"""The parts of a validation: scenarios, gates, the search for failures. Start at `dossier`."""
