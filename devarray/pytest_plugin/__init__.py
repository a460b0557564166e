"""The pytest plugin. Loading it imports neither NumPy nor CUDA."""

# Each part precedes those that import it, or pytest warns that it came too late to be rewritten.
pytest_plugins = [
    f"{__name__}.{part}"
    for part in ("_options", "_gpu", "_fixtures", "_summary", "_xdist", "_spread", "_after_test")
]
