"""A real browser that can reach no host."""

import os
import shutil

import pytest

PHONE_WIDTH = 390
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


def open_browser(width=1300, height=1000):
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    root = ["no-sandbox"] * (os.geteuid() == 0)
    for flag in (*FLAGS.split(), *root, "host-resolver-rules=MAP * ~NOTFOUND", f"window-size={width},{height}"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def settle(browser):
    """Until two frames have been drawn: a canvas paints once it has its size."""
    browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")


def visit(browser, path, fragment=""):
    if fragment:
        browser.get("about:blank")  # or a page that is open already would only change its fragment
    browser.get(path.as_uri() + fragment)
    settle(browser)
    assert browser.get_log("browser") == []


class Page:
    """A report, and a reader's mouse, fingers and keyboard. Places are offsets in pixels from an element's middle."""

    def __init__(self, browser, path):
        self.browser, self.path = browser, path

    def open(self, fragment=""):
        """Load the page anew, as a link to it does."""
        visit(self.browser, self.path, fragment)
        return self

    def fragment(self):
        return self.browser.execute_script("return location.hash")

    def back(self):
        self.browser.execute_async_script(
            "addEventListener('hashchange', () => arguments[0](), {once: true}); history.back()"
        )
        settle(self.browser)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        return self.browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)", selector
        )

    def at(self, element, x=0, y=0):
        """Actions that begin by moving the mouse to this place."""
        from selenium.webdriver import ActionChains

        self._point(element)
        return ActionChains(self.browser, duration=0).move_to_element_with_offset(element, x, y)

    def tip(self, *place):
        self.at(*place).perform()
        return self.texts("#tip")[0]

    def keys(self, *keys):
        """Press keys, wherever the focus is."""
        from selenium.webdriver import ActionChains

        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def focused(self):
        return self.browser.switch_to.active_element

    def phone(self, is_phone=True):
        """Have a touch screen that is 390 pixels wide. The `report` fixture undoes this."""
        send = self.browser.execute_cdp_cmd
        send("Emulation.setTouchEmulationEnabled", {"enabled": is_phone, "maxTouchPoints": 5})
        if is_phone:
            screen = {"width": PHONE_WIDTH, "height": 844, "deviceScaleFactor": 1, "mobile": True}
            send("Emulation.setDeviceMetricsOverride", screen)
            self.open()
        else:
            send("Emulation.clearDeviceMetricsOverride", {})
        return self

    def touch(self, element, *moments):
        """Each moment has the places of all fingers. They go down at the first, and are lifted after the last."""
        left, top = self._point(element)
        for number, places in enumerate([*moments, []]):
            kind = "touchStart" if number == 0 else "touchMove" if places else "touchEnd"
            points = [{"x": left + x, "y": top + y, "id": finger} for finger, (x, y) in enumerate(places)]
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        settle(self.browser)

    def tap(self, element, x=0, y=0):
        self.touch(element, [(x, y)])

    def too_wide(self):
        """The start of each element that makes the page, or a part of it, scroll sideways on a phone."""
        script = """return [...document.querySelectorAll('html, body *')]
            .filter((each) => each.getBoundingClientRect().right > arguments[0] + 0.5)
            .map((each) => each.outerHTML.slice(0, 80))
            .concat(document.documentElement.scrollWidth > arguments[0] ? ['text that overflows'] : [])"""
        return self.browser.execute_script(script, PHONE_WIDTH)

    def pixels(self, canvas, colour):
        """The number of the canvas's pixels that have exactly this colour."""
        script = """const [canvas, rgb] = arguments;
            const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
            return data.filter((_, n) => n % 4 == 0 && rgb.every((value, part) => data[n + part] == value)).length"""
        return self.browser.execute_script(script, canvas, list(bytes.fromhex(colour)))

    def _point(self, element):
        """Scroll to the element. Returns its middle."""
        script = """const [element, done] = arguments;
            element.scrollIntoView({block: 'center'});
            const {x, y, width, height} = element.getBoundingClientRect();
            requestAnimationFrame(() => requestAnimationFrame(() => done([x + width / 2, y + height / 2])))"""
        return self.browser.execute_async_script(script, element)
