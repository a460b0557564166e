"""The manual's examples run, its reports are real, and its links lead somewhere."""

import re
import sys
import types

import kernel_support
import pytest
from support import HERE, run_child

ROOT = HERE.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def read(path):
    return (ROOT / path).read_text("utf-8")


def blocks(page):
    return re.findall(r"^```\w*\n(.*?)^```", read(page), re.S | re.M)


def define(source, **names):
    namespace = {}
    exec(source, namespace)
    namespace.update(names)
    return namespace


def test_the_card_runs(cuda_stream, monkeypatch):
    def twice(x, y, stream):
        y.copy_from_host(2 * x.to_numpy())
        calls.append(stream)

    calls = []
    monkeypatch.setitem(sys.modules, "mylib", types.SimpleNamespace(twice=twice))
    define(blocks("README.md")[0])["test_twice"](cuda_stream)
    assert calls == [cuda_stream]


def test_the_failing_examples_give_the_reports_that_the_manual_shows(monkeypatch):
    shown = {
        "examples/test_row_stride.py": blocks("README.md")[2:4],
        "examples/test_overrun.py": blocks("docs/checks.md")[:2],
    }
    monkeypatch.chdir(ROOT)
    result = run_child("-m", "pytest", "-p", "no:cacheprovider", *shown, DEVARRAY_SIMULATE="1")
    output = result.stdout.replace("\\", "/")
    assert "2 failed" in output
    for example, (code, report) in shown.items():
        assert read(example).endswith(code)
        for line in report.splitlines():
            assert line.strip(" .") in output


def test_the_failing_examples_pass_once_corrected(cuda_device, cuda_stream):
    source = read("examples/test_overrun.py").replace("0, 2, stream", "0, 1, stream")
    define(source)["test_clear"](cuda_stream)
    source = read("examples/test_row_stride.py").replace("y[i]", "y[row * y_row + column]")
    runner = {"Program": kernel_support.Program, "launch": kernel_support.launch}
    define(source, **runner)["test_add"](cuda_device)


def test_each_recipe_comes_from_a_test():
    examples = [read(path) for path in ROOT.glob("examples/*.py")]
    recipes = blocks("docs/operations.md")[1:]
    assert len(recipes) == 4
    for recipe in recipes:
        assert any(recipe in example for example in examples), recipe


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", read(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
