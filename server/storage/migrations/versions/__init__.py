"""One module for each version of the schema. Start with the newest."""
