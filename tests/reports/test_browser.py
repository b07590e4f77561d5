"""The reports in Chromium: Playwright's own, or the system's."""

import contextlib
import math
import shutil

import numpy as np
import pytest

from monai_ext.reports.outlines import draw_outlines
from monai_ext.reports.review import Result, save_review
from tests.support.judged import boxes
from tests.support.results import command, write_label_scores

MARKUP = "<img src=x onerror=alert(1)>'\"&amp;</table><script>alert(2)</script>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which(playwright.chromium.executable_path)
        if path is None:
            pytest.skip("needs Chromium")
        with contextlib.closing(playwright.chromium.launch(executable_path=path, args=QUIET)) as started:
            yield started


@contextlib.contextmanager
def opened(browser, path):
    """The page at a laptop's width. It may ask for nothing, say nothing, and be no wider than that."""
    events = []
    with contextlib.closing(browser.new_page(viewport={"width": 1280, "height": 800})) as page:
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, events.append)
        page.goto(path.as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        images = "Promise.all([...document.images].map(image => (image.loading = 'eager', image.decode())))"
        assert page.evaluate(images)
    assert events == [path.as_uri()]


def result(name, confidence, reason=""):
    row = {"label": MARKUP, "volume_ml": 1.5, "parts": 1, "confidence": confidence, "agreement": math.nan}
    row |= {"voxels": 1500, "reason": reason, "usual_volumes": [2.0, 3.0]}
    image, label = boxes()
    drawing = draw_outlines(image, label, {1: (MARKUP, 1), 2: ("dark", 2)}, 1, [1] * 3, np.eye(4), True)
    return Result(name, f"/{name}", True, [reason] if reason else [], "", confidence, [row], drawing if reason else {})


def test_the_review_sorts_and_filters_and_keeps_names_as_text(browser, tmp_path):
    results = [
        result("scan 10", 0.5),
        result("scan 9", 0.95),
        result(MARKUP, 0.8, "It is cut."),
        result("scan 2", 0.7, f"{MARKUP} is small."),
    ]
    save_review(tmp_path / "review.html", results)
    with opened(browser, tmp_path / "review.html") as page:
        names = page.locator(".filtered > table > tbody > tr:visible > td:first-child")
        assert names.all_text_contents() == ["scan 2", MARKUP, "scan 10", "scan 9"]
        assert page.locator("img").count() == 6
        confidence = page.locator(".filtered > table > thead").get_by_text("Confidence")
        confidence.click()
        assert names.all_text_contents() == ["scan 10", "scan 2", MARKUP, "scan 9"]
        confidence.click()
        page.get_by_label("Filter").fill("SCAN")
        assert names.all_text_contents() == ["scan 9", "scan 2", "scan 10"]
        page.get_by_label("Only the doubtful ones").check()
        assert names.all_text_contents() == ["scan 2"] and page.locator("output").text_content() == "1 of 4"
        page.get_by_label("Filter").fill("cut")
        assert names.all_text_contents() == [MARKUP]
        for _ in range(3):
            page.locator("td summary:visible").click()
        cells = page.locator("details[open] td")
        cells.first.wait_for()
        assert [text.strip() for text in cells.all_text_contents()] == [MARKUP, "1.500", "2.000 to 3.000", "1", "0.800"]


@pytest.mark.parametrize("name", ["summarize", "compare"])
def test_the_reports_of_scores_sort_and_keep_names_as_text(browser, tmp_path, name):
    folders = [write_label_scores(tmp_path / side, [MARKUP, "liver"], shift) for side, shift in (("a", 0), ("b", 0.02))]
    assert command(name, *folders[: 1 + (name == "compare")], "--output", tmp_path / "out") == 0
    with opened(browser, next((tmp_path / "out").glob("*.html"))) as page:
        assert page.get_by_role("cell", name=MARKUP, exact=True).count()
        cases = page.locator("table", has=page.get_by_text("c11"))
        cases.locator("th").nth(2).click()
        values = list(map(float, cases.locator("td:nth-child(3)").all_text_contents()))
        assert len(values) == 12 and values == sorted(values)
