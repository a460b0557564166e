import pytest


@pytest.fixture(autouse=True)
def _current_device(cuda_device):
    """Tests make driver calls of their own, which need a current context."""


@pytest.fixture
def run_pytest(pytester):
    """Run a test file in a new pytest process, with the usual imports in place."""
    import support

    def run(source, *options):
        pytester.makepyfile(test_inner=support.with_imports(source))
        return pytester.runpytest_subprocess(
            "-p", "no:cacheprovider", "-o", f"pythonpath={support.HERE}", *options, timeout=300
        )

    return run
