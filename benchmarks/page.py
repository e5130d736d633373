"""What the page adds to `analyze`, and how quickly it answers with 20,000 shapes. It needs Chromium.

python benchmarks/page.py TRACE.json
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from timing import TORCHFLOPS, seconds

UNTIL_PAINTED = """async selector => {
    const target = document.querySelector(selector);
    const painted = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    target.scrollIntoView({ block: "center" });
    await painted();
    const start = performance.now();
    if (target.type === "search") (target.value = target.value ? "" : "mm 17"), target.oninput();
    else target.click();
    await painted();
    return performance.now() - start;
}"""
ACTIONS = {
    "choose a category": "#category tbody button",
    "choose a shape": "#shape tbody button",
    "choose an operator": "#op tbody button",
    "sort by rate": "#shape th:nth-child(8) button",
    "sort by name": "#shape th:nth-child(2) button",
    "filter": "#shape input",
}

with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
    shapes, page_file = Path(name, "shapes.json"), Path(name, "page.html")
    with torch.profiler.profile(record_shapes=True) as profile:
        for shape in range(20_000):
            torch.ones(1 + shape // 200, 4) @ torch.ones(4, 1 + shape % 200)
    profile.export_chrome_trace(str(shapes))
    for trace in sys.argv[1], shapes:
        analyze = [TORCHFLOPS, "analyze", trace]
        times = seconds({"text": analyze, "page": [*analyze, "-o", page_file]}, runs=5)
        size = page_file.stat().st_size / 1e6
        print(f"{Path(trace).name}: text {times['text']:.2f} s, page {times['page']:.2f} s and {size:.2f} MB")
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.goto(page_file.as_uri())
    for title, selector in ACTIONS.items():
        times = []
        for _ in range(6):
            page.wait_for_selector("body[aria-busy=false]")
            times.append(page.evaluate(UNTIL_PAINTED, selector))
        print(f"{title:20} median {statistics.median(times):4.0f} ms, at most {max(times):4.0f} ms")
