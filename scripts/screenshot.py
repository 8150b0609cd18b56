"""Draws docs/report.png, the HTML page of the tutorial's example. It needs the test extra and chromium."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    html = Path(folder, "report.html")
    command = [sys.executable, "-m", "whynan", "run", "--html", str(html), "examples/travel_times.py"]
    if subprocess.run(command, cwd=ROOT).returncode != 3:
        sys.exit("the example gave no finding")
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": 1100, "height": 1180})
    page.goto(html.as_uri())
    page.screenshot(path=ROOT / "docs" / "report.png")
