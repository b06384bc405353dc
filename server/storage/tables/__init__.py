"""The fleet's tables. A change here needs a migration, and each says what erasure does to it."""
