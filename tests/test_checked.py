"""testing.checked(), for runners other than pytest."""

import asyncio
import contextlib
import inspect
import pickle
import unittest
from multiprocessing.pool import ThreadPool

import pytest
from check_support import checks, is_mapped
from hypothesis import given, settings
from hypothesis import strategies as st
from support import memset, run_child, with_imports

from devarray import DeviceArray, MemoryCheckError, _runner
from devarray.testing import checked


def use_scratch(count):
    scratch = DeviceArray.empty(37, "u1")
    memset(scratch.data_ptr(), 0, count, scratch.stream)
    return count


def as_block(count):
    with checked():
        return use_scratch(count)


def as_coroutine(count):
    @checked()
    async def work():
        await asyncio.sleep(0)
        return use_scratch(count)

    return asyncio.run(work())


@pytest.mark.parametrize("run", [as_block, checked()(use_scratch), as_coroutine])
def test_it_checks_on_the_way_out(run):
    with pytest.raises(MemoryCheckError, match="1 byte was written past the end of uint8"):
        run(38)
    assert run(37) == 37


@pytest.mark.parametrize("kind", [ValueError, unittest.SkipTest, SystemExit])
def test_another_exception_neither_hides_a_finding_nor_is_lost(kind):
    @checked()
    def work(count):
        use_scratch(count)
        raise kind

    with pytest.raises(kind):
        work(37)
    with pytest.raises(MemoryCheckError, match="past the end") as caught:
        work(38)
    assert type(caught.value.__context__) is kind


def is_strict():
    return not is_mapped(DeviceArray.zeros(16, "u1").data_ptr() + 16)


def test_it_chooses_the_level_for_its_block_function_or_class():
    @checked(checks="strict")
    class Case(unittest.TestCase):
        def runTest(self):
            assert is_strict()

    with pytest.raises(KeyError), checked(checks="STRICT"):  # noqa: PT012
        assert is_strict()
        assert not checked(checks="on")(is_strict)()
        assert is_strict()
        raise KeyError
    assert Case().run().wasSuccessful()
    assert not is_strict()
    with checks("off"), checked(checks="strict"):
        assert _runner.checks() == "off"
    with pytest.raises(ValueError, match="checks is 'lax'; set it to one of"):
        checked(checks="lax")


def test_a_subclass_chooses_its_own_level():
    @checked(checks="strict")
    class Base(unittest.TestCase):
        def runTest(self):
            seen.append(is_strict())

    seen = []
    for level in ("on", None):
        checked(checks=level)(type("Case", (Base,), {}))().run()
    assert seen == [False, True]


def test_blocks_may_end_in_any_order():
    @checked(checks="strict")
    async def work(turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        return is_strict()

    async def both():
        return await asyncio.gather(work(1), work(3))

    assert asyncio.run(both()) == [True, True]
    assert not is_strict()


def test_a_finding_from_a_process_pool_is_no_exception_again(cuda_device):
    with ThreadPool(1, cuda_device.set_current) as pool, pytest.raises(MemoryCheckError) as caught:
        pool.apply(as_block, [38])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (MemoryCheckError, str(caught.value))
    assert str(pickle.loads(pickle.dumps(copy))) == str(copy)


def test_ctrl_c_is_not_replaced():
    with contextlib.suppress(KeyboardInterrupt), checked():
        use_scratch(38)
        raise KeyboardInterrupt
    with pytest.raises(MemoryCheckError, match="past the end"), checked():
        pass


def test_a_decorated_function_keeps_its_signature():
    assert inspect.signature(checked()(use_scratch)) == inspect.signature(use_scratch)


def generator():
    yield


@pytest.mark.parametrize("target", [generator, type("Plain", (), {}), 3])
def test_it_refuses_what_it_would_check_too_early(target):
    with pytest.raises(TypeError, match=r"cannot tell when .* has finished; .*`with checked"):
        checked()(target)


def test_hypothesis_shrinks_an_overrun():
    counts = []

    @settings(database=None, derandomize=True, deadline=None)
    @given(st.integers(1, 200))
    @checked()
    def overruns(count):
        counts.append(count)
        use_scratch(count)

    with pytest.raises(MemoryCheckError, match="1 byte was written past the end"):
        overruns()
    assert counts[-1] == 38


def test_a_unittest_case_fails_by_itself():
    source = """
        import unittest
        def overrun():
            array = DeviceArray.zeros(4, "u1")
            memset(array.data_ptr(), 0, 5, array.stream)

        class Method(unittest.TestCase):
            @testing.checked()
            def test_guilty(self): overrun()
            @testing.checked()
            def test_innocent(self): pass

        @testing.checked()
        class Whole(unittest.TestCase):
            def test_guilty(self): overrun()
            def test_innocent(self): pass
            def test_skips(self): overrun(); self.skipTest("")

        class Heir(Whole):
            def setUp(self): pass
            def tearDown(self): overrun()
            test_guilty = test_skips = None

        Device().set_current()
        unittest.main()
    """
    result = run_child("-c", with_imports(source))
    failures = [line.split()[2] for line in result.stderr.splitlines() if line[:6] == "ERROR:"]
    names = ["Heir.test_innocent", "Method.test_guilty", "Whole.test_guilty", "Whole.test_skips"]
    assert failures == [f"(__main__.{name})" for name in names]
