"""Headless Chromium, for the pages that the product shows."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

_OFFLINE_FLAGS = "no-first-run disable-background-networking disable-component-update disable-sync disable-quic"
# Software WebGL occupies every core at the usual sixty frames a second.
_LIMIT_FRAME_RATE = """
window.requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), 200);
window.cancelAnimationFrame = clearTimeout;
"""


@contextmanager
def open_chromium(width=1200, height=900):
    """It resolves no host name, as on a machine that is offline."""
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = ["headless", "enable-unsafe-swiftshader", f"window-size={width},{height}", *_OFFLINE_FLAGS.split()]
    flags.append("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _LIMIT_FRAME_RATE})
        yield browser
