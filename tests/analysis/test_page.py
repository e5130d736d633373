"""The pages, in a real browser. Every test also checks that there was no error, dialog or request."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from support import DATA, HOSTILE, ROOT, h200, hostile_trace, loaded, run, saved, script

import torchflops
from torchflops.analysis.reports.views.catalogue import VIEWS

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
TRAIN, COMPILED = (ROOT / "traces" / f"train_{name}.parquet" for name in ("bf16", "compiled"))
ALL_ROWS = """() => Object.fromEntries(state.panels.filter(panel => panel instanceof Table).map(table => {
    const cells = row => table.view.columns.map(each => [each.name, table.data.text(each, row)]);
    return [table.view.id, table.shown.map(row => Object.fromEntries(cells(row)))];
}))"""
PLACE_OF = """title => {
    const { chart, canvas } = state.panels.find(panel => panel.view?.title === title);
    canvas.scrollIntoView({ block: "center" });
    const { x, y } = chart.getDatasetMeta(0).data[0].getCenterPoint(), box = canvas.getBoundingClientRect();
    return [box.left + x, box.top + y];
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser):
    context, trouble = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))

    def open_page(*command):
        run(*command, "-o", "page.html")
        page = context.new_page()
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: trouble.append(problem))
        page.goto(Path("page.html").resolve().as_uri())
        return settled(page)

    yield open_page
    context.close()
    assert not trouble


def settled(page):
    page.wait_for_selector("body[aria-busy=false]")
    return page


def rows(page, table):
    return settled(page).evaluate(ALL_ROWS)[table]


def a_job():
    for rank in (0, 1):
        saved(loaded(h200("gpt_train")) | {"distributedInfo": {"rank": rank, "world_size": 2}}, f"job/{rank}.json")
    return "job"


def a_meters_file():
    program = """
        import torch
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(30):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """
    run("meter", "-o", "steps.csv", script(program))
    return "steps.csv"


KINDS = {
    "recording": lambda: ("analyze", TRAIN),
    "mangled names": lambda: ("analyze", h200("resnet_train")),
    "no shapes": lambda: ("analyze", h200("gpt_train_no_shapes")),
    "graphs": lambda: ("analyze", DATA / "stock" / "graphs.json.gz"),
    "job": lambda: ("analyze", a_job()),
    "bench": lambda: ("analyze", ROOT / "traces" / "gemm.parquet"),
    "counters": lambda: ("analyze", ROOT / "traces" / "counted.parquet"),
    "compare": lambda: ("compare", TRAIN, COMPILED),
    "project": lambda: ("project", TRAIN, "--to", "B200"),
    "meter": lambda: ("analyze", a_meters_file()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_fits_and_every_row_has_a_name_of_its_own(opened, kind):
    page = opened(*KINDS[kind]())
    for table in page.evaluate(ALL_ROWS).values():
        texts = [" ".join(row.values()) for row in table]
        assert texts and len(set(texts)) == len(texts)
        assert not [text for text in texts if re.search(r"^- |unknown unknown|undefined|NaN|null", text)]
    assert page.locator("nav a").count() == page.locator("section").count() and page.locator("canvas").count()
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        too_wide = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.ariaLabel)"
        assert page.eval_on_selector_all(".scroll, .tree", too_wide) == []


@pytest.mark.parametrize("trace", [TRAIN, h200("resnet_train"), DATA / "stock" / "graphs.json.gz"], ids=str)
def test_the_pages_own_sums_are_those_of_the_views(opened, trace):
    page, results = opened("analyze", trace), torchflops.analyze(trace).results
    for name in page.evaluate(ALL_ROWS).keys() & {"op", "line", "class", "phase", "label"}:
        view, table = VIEWS[name], rows(page, name)
        shared = [field for field in view.shown if field.quantity.type is not str and field.name in table[0]]
        expected = [[field.text(row[field.name]) for field in shared] for row in view.build(results).rows()]
        assert sorted([row[field.name].lstrip("<>= ") for field in shared] for row in table) == sorted(
            [text.lstrip("<") for text in row] for row in expected
        )


def test_all_of_many_shapes_are_sorted_and_found(opened):
    with torchflops.record("shapes.parquet"):
        for size in range(1, 357):
            torch.ones(size, 3) @ torch.ones(3, 5)
    shapes = torchflops.analyze("shapes.parquet").by("shape").query("flops > 0")
    page = opened("analyze", "shapes.parquet")
    page.fill("#shape input", "  MM  fp32 ")
    assert page.inner_text("#shape .count").startswith("356 of ")
    for slowest_first in (False, True):
        page.click("#shape th:has-text('FLOP/s') button")
        expected = shapes.sort_values("tflops", ascending=slowest_first)["shape"].iloc[0]
        assert page.inner_text("#shape tbody td:nth-child(2)") == expected
    while page.locator("#shape tbody tr").count() < 356:
        page.eval_on_selector("#shape .scroll", "box => box.scrollTo(0, box.scrollHeight)")
    assert "356 shapes" in page.inner_text("figcaption:has-text('Products by size')")
    page.fill("#shape input", "nothing like it")
    assert "No row matches" in page.inner_text("#shape .nothing")


def test_a_finding_leads_to_its_line_and_back_restores_the_page(opened):
    page = opened("analyze", TRAIN)
    everything = rows(page, "op")
    page.fill("#kernel input", "softmax")
    page.click(".finding:has-text('The loss') button:has-text('Show this work')")
    assert [row["line"] for row in rows(page, "line")] == torchflops.analyze(TRAIN).findings[1]["lines"]
    assert page.locator("#module .name").all_inner_texts() == ["(loss)"]
    page.go_back()
    page.wait_for_selector("#chosen", state="hidden")
    assert rows(page, "op") == everything
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#kernel input") == "softmax" and len(rows(page, "kernel")) == 2


def test_a_module_a_bar_and_a_point_narrow_the_rest(opened):
    page = opened("analyze", TRAIN)
    page.click("#module .branch:has-text('head')")
    assert {row["class"] for row in rows(page, "class")} == {"Linear"}
    page.keyboard.press("Escape")
    page.mouse.click(*settled(page).evaluate(PLACE_OF, "Where the time goes."))
    page.wait_for_selector("#chosen:has-text('category: matmul')")
    assert {row["op"] for row in rows(page, "op")} == {"aten::mm", "aten::addmm"}
    page.mouse.move(*(point := page.evaluate(PLACE_OF, "Roofline.")))
    tooltip = "() => state.panels.find(panel => panel.view?.title === 'Roofline.').chart.tooltip.title"
    named = page.wait_for_function(tooltip).json_value()
    page.mouse.click(*point)
    page.wait_for_selector(f"#chosen:has-text('{' '.join(named)}')")
    assert [row["op"] for row in rows(page, "op")] == named[:1]


def test_a_chosen_row_stays_under_the_pointer_and_a_findings_module_is_its_share(opened):
    page = opened("analyze", TRAIN, "--step", 21)
    assert page.inner_text("h1") == "train_bf16.parquet, step 21"
    row = page.locator("#kernel tbody tr").first
    row.evaluate("row => row.scrollIntoView({ block: 'center' })")
    top = row.bounding_box()["y"]
    row.click()
    assert settled(page) and row.bounding_box()["y"] == pytest.approx(top, abs=8)
    page.click(".finding:has-text('Chains') button:text-is('blocks.*')")
    assert {row["category"] for row in rows(page, "category")} == {"elementwise", "reduction and norm"}


def test_a_categorys_share_is_that_of_the_view(opened):
    shares = torchflops.analyze(h200("resnet_train")).by("category").set_index("category").time_pct
    first = rows(opened("analyze", h200("resnet_train")), "category")[0]
    assert first["busy_pct"] == f"{shares[first['category']]:.1f}%"


def test_it_works_by_keyboard_in_the_dark_and_on_paper(opened):
    page = opened("analyze", TRAIN)
    page.focus("nav a:has-text('Classes')")
    for key in ["Enter"] + ["Tab"] * (2 + page.locator("#class th").count()) + ["Enter"]:
        page.keyboard.press(key)
    assert "class: Linear" in page.inner_text("#chosen") and page.inner_text(":focus") == "Linear"
    paper = "() => getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light
    page.emulate_media(media="print")
    assert page.evaluate(paper) == light and page.pdf().startswith(b"%PDF")


def test_a_benchmarks_table_sorts_and_filters(opened):
    page = opened("analyze", ROOT / "traces" / "gemm.parquet")
    page.fill("#bench1 input", "4096 tensor")
    page.click("#bench1 th:has-text('TFLOP/s') button")
    assert [row["precision"] for row in rows(page, "bench1")] == ["fp8", "int8", "bf16", "fp16", "tf32", "fp64"]


def test_a_job_says_what_it_sums_and_shows_its_ranks(opened):
    page = opened("analyze", a_job())
    assert "sums over 2 steps and 2 GPUs" in page.inner_text("#op .about")
    assert [row["rank"] for row in rows(page, "rank")] == ["0", "1"] and page.locator("#rank canvas").count()


def test_names_from_a_trace_stay_text(opened):
    page = opened("analyze", hostile_trace(), "--hardware", "H200 SXM")
    assert "<img src=x" in HOSTILE and "<img src=x" in page.inner_text("#answer h3")
    page.click("#label tbody button:has-text('<img')")
    assert "label:" in page.inner_text("#chosen") and not settled(page).locator("img").count()


def test_a_notebook_shows_a_plot_and_takes_a_recording():
    with torchflops.record("cell.parquet") as recording:
        torch.ones(4, 5) @ torch.ones(5, 6)
        with pytest.raises(torchflops.TorchflopsError, match="after its `with` block"):
            torchflops.analyze(recording)
    assert torchflops.analyze(recording).plot()._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(torchflops.TorchflopsError, match="overwrite=True"), torchflops.record("cell.parquet"):
        pass
