import os
import shutil

import pytest
import torch
import torch.nn.functional as F

import lora_fused
from peft_models import adapted
from support import ints, randn

NAME = "</script><img src=x onerror=alert(1)><!-- $style"
OFFLINE = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.v_proj = torch.nn.Linear(32, 32), torch.nn.Linear(32, 16)

    def forward(self, x):
        return self.q_proj(x) * self.v_proj(x).sum()


@pytest.fixture(scope="module")
@torch.no_grad()
def report():
    def run(tokens, table, a):
        x = F.embedding(tokens, table.index_copy(0, tokens[:1], a.T[:1]))
        for layer in (*parts["layers"], parts[NAME]):
            x = layer(x)
        return (x @ a).tanh() @ a.T

    parts = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(Layer() for _ in range(20)), NAME: Layer()})
    adapted(parts, (4,), target_modules=["q_proj", "v_proj"])
    return lora_fused.explain(run, ints(3, 1, 2), randn(9, 32), randn(32, 4))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE.split(), "--disable-sync"])


@pytest.fixture
def page(browser, report, tmp_path):
    """It fails the test on any error, dialog or further request."""
    report.save(path := tmp_path / "report.html")
    page, events = browser.new_page(offline=True), []
    for kind in ("pageerror", "console", "dialog", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert events == [path.as_uri()]


def shown(page, selector):
    return page.locator(f"{selector}:visible").all_text_contents()


def test_a_place_is_drawn_before_and_after(page):
    assert "42 of 42 adapted layers" in page.inner_text("#findings")
    assert shown(page, ".row > code")[0] == "layers.0-19: q, v"
    page.select_option("#place", "layers.17.v_proj")
    before, after = page.locator("#sides > div").all()
    assert shown(before, "svg .title").count("linear") == 6 and shown(after, ".fused .title") == [
        "lora_fused.project"
    ]
    assert "v_proj.lora_B.a0.weight f32[16, 4]" in shown(after, "svg text")
    assert "F.linear(" in shown(before, ".removed")[0] and "project" in "".join(shown(after, ".added"))
    left, right = before.bounding_box(), after.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    assert page.locator("svg").count() == 2  # the other places cost nothing until they are chosen


def test_search_and_filter(page):
    page.fill("#search", "LAYERS.17. v_proj")
    assert shown(page, ".row > code") == ["layers.0-19: q, v"] and not shown(page, ".note")
    assert page.locator("#place option").all_text_contents() == ["layers.17.v_proj"]
    page.fill("#search", "tanh")
    assert not shown(page, ".row") and not shown(page, "svg") and "between A and B" in shown(page, ".note")[0]
    page.fill("#search", "")
    page.click("button[value=embedding]")
    assert len(shown(page, ".row")) == 1 and shown(page, ".fused .title") == ["lora_fused.lookup"]


def test_the_whole_diff_comes_in_parts(page):
    page.click("#graphs summary")
    more = page.locator("#graphs button")
    more.wait_for()
    first = page.locator("#graphs pre div").count()
    more.click()
    assert page.locator("#graphs pre div").count() > first and shown(page, "#graphs .added")


def test_names_stay_text(page):
    page.fill("#search", "onerror")
    assert shown(page, ".row > code") == [f"{NAME}: q, v"] and not page.locator("img").count()


def test_it_runs_inside_a_notebook(page, report):
    page.goto("about:blank")
    page.set_content(f"<p id=search>the notebook's own</p>{report._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.locator("svg").first.wait_for()
    assert len(shown(frame, ".row")) == 3 and not page.locator(".row").count()
