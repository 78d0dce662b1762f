"""The fleet functions in SQL: the Java pipe, and what builds and registers it."""
