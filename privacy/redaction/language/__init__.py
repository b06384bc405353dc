"""The rules and models with which `redaction.text` finds personal details. Start with `rules`."""
