"""The exchange protocols. These modules describe memory, and never allocate it."""
