"""Runs each page's `sh` and `python` blocks, in order. A `console` block shows output, or needs other hardware."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh|python")], ids=lambda page: page.name)
def test_examples_run(page):
    for folder in ("traces", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in blocks(page, "sh|python"):
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(
            command, env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
        )
        assert done.returncode == 0, code + done.stderr


def test_shown_output_is_what_the_commands_print():
    shown = [
        code for page in PAGES for _, code in blocks(page, "console") if re.match(r"\$ torchflops \w+ traces/", code)
    ]
    assert shown
    for code in shown:
        command, *lines = code.splitlines()
        printed = run(*command.split()[2:], cwd=ROOT).stdout.splitlines()
        assert [line for line in lines if line != "..." and line not in printed] == [], command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
            anchor
        )
