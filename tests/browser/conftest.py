"""Fixtures for a browser page, and the server fixtures of the integration tests."""

import pytest
from lab_page import LabPage, create_launch_options
from playwright.sync_api import sync_playwright

from tests.integration.server.conftest import notebook_path, server

__all__ = ["notebook_path", "server"]

# Without a GPU, the animation takes CPU time from loading the page.
_STOP_SPLASH_ANIMATION = """
    const sheet = new CSSStyleSheet();
    sheet.insertRule('#jupyterlab-splash * { animation: none !important }');
    document.adoptedStyleSheets.push(sheet);
"""


@pytest.fixture(scope="module")
def browser_context(tmp_path_factory):
    """Yield a browser context whose profile keeps JupyterLab's compiled code between modules.

    The scope is not the session, because Playwright occupies the thread's event loop.
    """
    profile_directory = tmp_path_factory.getbasetemp() / "chromium"
    options = create_launch_options() | {"viewport": {"width": 1200, "height": 900}}
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch_persistent_context(profile_directory, **options) as context,
    ):
        context.add_init_script(_STOP_SPLASH_ANIMATION)
        yield context


@pytest.fixture
def lab(browser_context, server):
    with browser_context.new_page() as page:
        yield LabPage(page, server)
    server.stop_kernels()
