"""The pytest plugin. Loading it imports neither NumPy nor CUDA."""

pytest_plugins = [
    f"{__name__}.{part}"
    for part in ("_options", "_gpu", "_fixtures", "_after_test", "_summary", "_xdist", "_spread")
]
