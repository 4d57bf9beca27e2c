"""The report by keyboard, by touch and by link."""

import re

import pytest
from selenium.webdriver import Keys

from support.browser import settle
from support.made_up_runs import sample_line, step_line, write_lines, write_long_run, write_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """90 steps, at each of which the reward is the step's number."""
    lines = [step_line(n) | {"reward": n} for n in range(1, 91)]
    events = [{"kind": "train", "time": n, "seconds": 1, "step": n} for n in range(1, 91)]
    rollouts = {n: [sample_line(f"at {n}")] for n in (1, 44, 45, 46, 88, 90)}
    return write_run(tmp_path_factory.mktemp("run"), lines, events, rollouts)


def zoom(page, section="curves"):
    found = re.search(rf"{section}\.zoom=([\d.]+)_([\d.]+)", page.fragment())
    return found and (float(found[1]), float(found[2]))


def value(page):
    return page.texts("#tip:not([hidden]) > :first-child")


def test_the_keyboard_alone_reads_zooms_resets_and_opens_a_step(report, run):
    page = report(run)
    for _ in range(20):
        page.keys(Keys.TAB)
        assert page.focused().value_of_css_property("outline-style") == "solid"
        if page.focused().tag_name == "canvas":
            break
    assert value(page) == ["step 90: 90"]
    page.keys(Keys.PAGE_UP, Keys.LEFT, Keys.LEFT, Keys.RIGHT, "+")
    low, high = zoom(page)
    assert value(page) == ["step 80: 80"] and low < 80 < high and high - low == pytest.approx(30)
    page.keys(Keys.HOME)
    assert value(page) == ["step 1: 1"] and zoom(page) == (0, 30)
    page.keys("0", Keys.END, Keys.LEFT, Keys.LEFT, Keys.ESCAPE)
    assert not zoom(page) and not value(page)
    page.keys(Keys.ENTER)
    assert page.fragment() == "#rollouts&rollouts.run=0&rollouts.step=88" and "at 88" in page.texts("#rollouts")[0]
    page.keys(Keys.TAB)
    assert page.focused() in page.all("#rollouts *")


def test_fingers_read_zoom_and_open_a_step(report, browser, run):
    page = report(run).phone()
    reward = page.one("#curves canvas")
    page.touch(reward, [(-50, 0)], [(-20, 2)], [(50, 4)])
    low, high = zoom(page)
    assert high - low == pytest.approx(90 * 100 / (reward.size["width"] - 38), abs=1)
    page.tap(page.one("#curves [aria-label='Show all']"))
    assert not zoom(page)
    page.touch(reward, *([(13 - apart, 0), (13 + apart, 0)] for apart in (30, 60, 90)))
    assert zoom(page) == pytest.approx((30, 60), abs=1)
    page.back()  # a whole pinch is one change
    assert not zoom(page)
    page.tap(reward, 13)
    assert value(page) == ["step 45: 45"] and not page.too_wide()
    page.tap(page.one("#tip a"))
    assert "at 45" in page.texts("#rollouts")[0] and not value(page)
    page.touch(reward, [(0, 40)], [(2, 0)], [(4, -40)])  # this scrolls the page
    assert page.fragment() == "#rollouts&rollouts.run=0&rollouts.step=45"


def test_nothing_scrolls_sideways_on_a_phone(report, browser, tmp_path):
    long = "w" * 120
    first = write_long_run(tmp_path / long, 12, 2)
    status, data = {"state": "failed", "error": long}, {"train": "rows.jsonl", "system_prompt": long}
    events = [{"kind": "fault", "time": 1, "worker": long, "error": long}]
    second = write_run(tmp_path / "b", [step_line(1) | {long: 1, "loss": None}], events, None, status, data=data)
    write_lines(second / "changes.jsonl", [{"after_step": 1, "changes": [f'data.template: null -> "{long}"']}, {}])
    page = report(first, second).phone()
    browser.execute_script("for (const each of document.querySelectorAll('summary, #curves .more')) each.click()")
    settle(browser)
    assert long in page.texts(".chart h3") and page.too_wide() == []


def test_a_link_opens_the_same_view_and_back_undoes_a_change(report, browser, run):
    page = report(run)
    page.at(page.one("#curves canvas")).click_and_hold().move_by_offset(60, 0).release().perform()
    page.one("#timeline [aria-label='Zoom in']").click()
    assert zoom(page, "timeline") == (30, 60)

    def pictures():
        return browser.execute_script("return [...document.querySelectorAll('canvas')].map((x) => x.toDataURL())")

    zoomed, fragment = pictures(), page.fragment()
    page.back()
    assert zoom(page) and not zoom(page, "timeline") and pictures()[0] == zoomed[0] and pictures()[-1] != zoomed[-1]
    page.back()
    assert page.fragment() == "" and pictures()[0] != zoomed[0]
    page.open(fragment)
    assert pictures() == zoomed and page.focused().get_attribute("id") == "timeline"
    browser.execute_script("location.hash = 'rollouts&rollouts.step=44'")  # as if pasted into the address bar
    settle(browser)
    assert "at 44" in page.texts("#rollouts")[0] and page.focused() in page.all("#rollouts, #rollouts *")


def test_a_bad_link_is_harmless(report, run):
    page = report(run)
    values = [
        "NaN_x",
        "9_3",
        "1e999_-1e999",
        "__proto__",
        "%E0%A4%A",
        "%3Cimg%20src%3Dx%3E",
        "5e-324_1e-323",
        "1e9_2e9",
    ]
    keys = [f"curves.{key}" for key in ("zoom", "axis", "metric", "__proto__")]
    keys += ["timeline.zoom", "rollouts.run", "rollouts.step"]
    for text in values:
        page.open("&".join([f"#{text}", *(f"{key}={text}" for key in keys)]))
        assert page.pixels(page.one("#curves canvas"), "2f7fd1") > 20 and not page.all("img"), text
