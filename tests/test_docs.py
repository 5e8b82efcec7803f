"""The manual: its code runs, its links lead somewhere, and it names all that is public."""

import argparse
import os
import re
import runpy
import shlex
import sys

import pytest

import wavefit as wf
from support import ROOT, run, run_python
from wavefit._tuning import read_table
from wavefit.cli import main

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

# These install or build the project. .ci/run and test_packaging.py do the same.
INSTALLING = ("scripts/demo", "scripts/test", "pip install .", "pip install '.[", "cmake ")
# tests/engine has vLLM, and checks these.
SERVING = "vllm serve "


def blocks(language, pages=PAGES):
    return [code for page in pages for kind, code in FENCE.findall(PAGES[page]) if kind == language]


def commands():
    """Those of the shell blocks, and whole `wavefit` commands in tables."""
    lines = [part for code in blocks("sh") for part in re.split(r"&&|\n", code)]
    lines += re.findall(r"\| `(wavefit [^`[]+)` \|", "".join(PAGES.values()))
    bare = (re.sub(r"^(\w+=\S+ )+|\s+#.*", "", line.strip()) for line in lines)
    return sorted({line for line in bare if line and not line.startswith((*INSTALLING, SERVING))})


class Accepted(BaseException):
    pass


def assert_arguments_are_accepted(start, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse(*arguments)
        raise Accepted

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Accepted):
        start()


def test_every_block_is_of_a_kind_that_is_tested():
    kinds = {kind for text in PAGES.values() for kind, _ in FENCE.findall(text)}
    assert kinds == {"python", "sh", "cmake", "csv", "text"}
    # Nothing runs a text block, so only diagrams may be one.
    drawn = {page for page in PAGES if blocks("text", [page])}
    assert drawn == {"docs/dev/architecture.md", "docs/dev/packed.md"}


@pytest.mark.subprocess
@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", [page])])
def test_the_python_runs(page, tmp_path):
    run_python("\n".join(blocks("python", [page])), cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("command", commands())
def test_a_command_runs_or_if_it_times_things_is_accepted(command, monkeypatch, tmp_path):
    program, *arguments = shlex.split(command)
    monkeypatch.chdir(tmp_path)
    if program == "wavefit" and arguments[0] not in ("bench", "check", "tune", "generate"):
        assert main(arguments) == 0
    elif program == "wavefit":
        assert_arguments_are_accepted(lambda: main(arguments), monkeypatch)
    else:
        assert program == "python"
        script = ROOT / arguments[0]
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", arguments)
        monkeypatch.setattr(os, "environ", os.environ.copy())  # which a script may change
        assert_arguments_are_accepted(
            lambda: runpy.run_path(str(script), run_name="__main__"), monkeypatch
        )


@pytest.mark.subprocess
def test_the_plot_is_drawn_from_the_recorded_times(tmp_path):
    results = ROOT / "benchmarks/results/four_bit_h100.csv"
    run(sys.executable, ROOT / "benchmarks/plot.py", results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.subprocess
def test_the_cmake_builds_a_program(tmp_path):
    (code,) = blocks("cmake")
    (tmp_path / "main.c").write_text(
        "#include <stdio.h>\n#include <wavefit/wavefit.h>\n"
        "int main(void) { puts(wavefit_version()); }\n"
    )
    start = "cmake_minimum_required(VERSION 3.22)\nproject(p C)\nadd_executable(program main.c)\n"
    (tmp_path / "CMakeLists.txt").write_text(start + code)
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={wf.cmake_prefix()}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(tmp_path / "build/program").stdout.strip() == wf.__version__


@pytest.mark.parametrize("table", blocks("csv"), ids=lambda table: table.split()[-1])
def test_a_tuning_table_is_read(table, tmp_path):
    (tmp_path / "table.csv").write_text(table)
    rows, warnings = read_table(tmp_path / "table.csv")
    assert (len(rows), warnings) == (table.count("\n") - 1, [])


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").glob("test_*.py"))
    for path in (ROOT / "examples").iterdir():
        if path.suffix == ".py":
            assert f'"examples/{path.name}"' in tests
        elif path.suffix in (".c", ".cpp"):
            assert f'"{path.name.replace(".", "_")}"' in tests


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_is_listed_and_its_links_lead_somewhere(page):
    assert page == "README.md" or f"]({page})" in PAGES["README.md"]
    prose = re.sub("`[^`]*`", "", FENCE.sub("", PAGES[page]))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target.read_text()), anchor


def unnamed(names, *pages):
    code = " ".join(re.findall("`[^`]*`", FENCE.sub("", "".join(PAGES[page] for page in pages))))
    return sorted(set(names) - set(re.findall(r"\w+", code)))


def test_the_python_reference_names_everything_public():
    assert unnamed(wf.__all__, "docs/python.md") == []
    assert unnamed(wf.torch.__all__, *PAGES) == []


def test_the_c_reference_names_every_function():
    c, cpp = ((ROOT / f"include/wavefit/wavefit.{kind}").read_text() for kind in ("h", "hpp"))
    functions = re.findall(r"^WAVEFIT_API [^(]*?(wavefit_\w+)\(", c, re.MULTILINE)
    assert len(functions) == c.count("\nWAVEFIT_API")
    assert unnamed(functions, "docs/c-api.md") == []
    public = re.sub(r"namespace detail \{.*?// namespace detail", "", cpp, flags=re.DOTALL)
    wrappers = re.findall(r"^(?:inline|constexpr) [^(=]*?(\w+)\(", public, re.MULTILINE)
    own = [name for name in wrappers if f"wavefit_{name}" not in functions]
    assert "tensor" in own
    assert unnamed(own, "docs/c-api.md") == []
