"""A real browser that can reach no host."""

import os
import shutil

import pytest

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


def visit(browser, path):
    browser.get(path.as_uri())
    settle(browser)
    assert browser.get_log("browser") == []
