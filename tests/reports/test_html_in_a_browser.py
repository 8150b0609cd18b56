import re
import shutil

import pytest
from reports.report_samples import FINDING, MARKUP, REPORT, history, with_texts

from whynan.reports.html import comparison_page, findings_fragment, report_page
from whynan.results.history import compare
from whynan.results.report import Report

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
COLOURS = """() => [...document.querySelectorAll('.whynan *')]
    .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
    .map(e => {
        let under = e;
        while (getComputedStyle(under).backgroundColor == 'rgba(0, 0, 0, 0)') under = under.parentElement;
        const style = getComputedStyle(e);
        return [e.tagName == 'text' ? style.fill : style.color, getComputedStyle(under).backgroundColor];
    })"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens some HTML from a file. Afterwards it must have fetched nothing and logged no error."""
    path, events, context = tmp_path / "page.html", [], browser.new_context(offline=True)

    def visit(text, width=1200, scheme="light"):
        path.write_text(text, encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())
        return page

    yield visit
    context.close()
    assert set(events) == {path.as_uri()}


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def style(page, selector, name):
    return page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")


def test_the_headline_and_the_diff_are_on_the_first_screen_of_a_phone(visit):
    page = visit(report_page(REPORT), width=360)
    diff = page.locator(".wn-diff").first.bounding_box()
    assert page.locator("h1").bounding_box()["y"] < diff["y"] < 700 - diff["height"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks(visit, scheme):
    page = visit(report_page(REPORT), scheme=scheme)
    page.evaluate(OPEN_ALL)
    pairs = {(luminance(ink), luminance(paper)) for ink, paper in page.evaluate(COLOURS)}
    assert len(pairs) > 10
    assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5
    assert all((ink > paper) == (scheme == "dark") for ink, paper in pairs)


@pytest.mark.parametrize("tail", ["", "W" * 150], ids=["ordinary", "unbreakable"])
def test_nothing_scrolls_sideways_on_a_narrow_screen(visit, tail):
    page = visit(report_page(with_texts(REPORT, lambda text: text + tail)), width=320)
    page.evaluate(OPEN_ALL)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator(".wn-plot text").first.bounding_box()["height"] >= 12


def test_the_keyboard_opens_a_section_and_picks_out_a_layer(visit):
    page = visit(report_page(REPORT))
    page.keyboard.press("Tab")
    assert style(page, ":focus", "outlineStyle") == "solid"
    assert not page.get_by_text("Raise the temperature.").first.is_visible()
    page.keyboard.press("Enter")
    assert page.get_by_text("Raise the temperature.").first.is_visible()

    def picked_out():
        return [layer for layer in range(6) if style(page, f".wn-plot .wn-l{layer}", "opacity") == "1"]

    assert picked_out() == [1]
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert picked_out() == [2]


def test_markup_in_any_text_stays_text(visit):
    count = "document.querySelectorAll('*').length"
    innocent = visit(report_page(with_texts(REPORT, lambda text: text and text + "x"))).evaluate(count)
    page = visit(report_page(with_texts(REPORT, lambda text: text and text + MARKUP)))
    spelled = MARKUP.encode("unicode_escape").decode()
    assert page.locator("h1").inner_text().endswith(spelled)
    assert page.title().endswith(spelled)
    assert page.locator(".wn-where").first.get_attribute("title").endswith(spelled)
    assert page.locator("img").count() == 0
    assert page.evaluate(count) == innocent


def test_a_comparison_fits_a_narrow_screen_and_keeps_markup_as_text(visit):
    reports = Report(findings=(), history=history(onset=999)), REPORT
    a, b = with_texts(reports, lambda text: text + MARKUP)
    page = visit(comparison_page(compare(a.history, b.history), [(MARKUP, a), ("b.json", b)]), width=320)
    page.evaluate(OPEN_ALL)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("img").count() == 0
    assert style(page, ".wn-plot .wn-run0", "strokeDasharray") != style(
        page, ".wn-plot .wn-run1", "strokeDasharray"
    )


def test_a_fragment_leaves_its_host_alone_and_takes_its_theme(visit):
    host = '<body data-jp-theme-light="false"><div id="host"><h1>a</h1><p><mark>b</mark><code>c</code></div>'
    styles = """[...document.querySelectorAll('body, #host *')].map(e => getComputedStyle(e))
        .map(s => [s.font, s.color, s.background, s.margin])"""
    page = visit(host + findings_fragment([FINDING]))
    assert page.evaluate(styles) == visit(host).evaluate(styles)
    assert luminance(style(page, ".whynan", "backgroundColor")) < 0.1
