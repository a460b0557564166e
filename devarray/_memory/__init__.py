"""Device memory from allocation to release. Callers use `heap` and the records in `block`."""
