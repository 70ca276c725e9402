"""Headless Chromium, kept off the network."""

import json
import os
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1240,1000"
)


@contextmanager
def chromium(program, driver):
    """Given the paths of both programs, Selenium downloads nothing."""
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in _FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def open_report(browser, path):
    browser.get("about:blank")
    complaints(browser), requests(browser)
    browser.get(path.as_uri())
    WebDriverWait(browser, 90, 0.05).until(lambda _: browser.find_elements("css selector", "body.ready"))


def complaints(browser):
    """The console's errors and warnings since the last call."""
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] in ("SEVERE", "WARNING")]


def requests(browser):
    """What the page has asked for since the last call, but for what it holds itself."""
    messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = [m["params"]["request"]["url"] for m in messages if m["method"] == "Network.requestWillBeSent"]
    return [url for url in urls if not url.startswith(("data:", "blob:", "chrome:"))]
