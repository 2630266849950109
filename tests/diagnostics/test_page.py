"""The profile's page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import tensorkiln as kiln
from tensorkiln.diagnostics.profiling.exports import html_page
from tests.diagnostics.planting import network

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "</script><script>document.title = 'broken'</script><img src=x>{{data}}[red]"

# What a user would do. It frames the page, whose own policy admits no other script.
DRIVER = """<iframe src="page.html" width="1280" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const column = (number) => all("tr.dispatch").map((row) => row.cells[number].textContent);
  const seen = { title: page.title, injected: all("img, script").length, circles: all("circle").length };
  seen.slowest = column(0);
  all("th button")[0].click();
  seen.sorted = column(0).slice(0, 3);
  page.getElementById("more").click();
  seen.rows = column(0).length;
  all("#flame div").find((frame) => frame.textContent === "stage.3").click();
  seen.zoomed = column(1).length;
  page.getElementById("everything").click();
  Object.assign(page.getElementById("filter"), { value: "<img" }).oninput();
  seen.filtered = column(1);
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def large_profile():
    model, feeds = network()
    small = kiln.compile(model).profile(feeds, seconds=0)
    names = [f"/stage.{number // 200}/block.{number // 10}/node.{number}" for number in range(1999)] + [HOSTILE]
    dispatches = tuple(
        replace(small.dispatches[number % 4], number=number, name=name, origins=(name,), seconds=1e-6 + number * 1e-9)
        for number, name in enumerate(names)
    )
    return replace(small, dispatches=dispatches, seconds=1.01 * sum(each.seconds for each in dispatches))


def test_the_page_names_no_other_file_and_hides_markup_in_names():
    page = html_page(large_profile(), HOSTILE)
    assert page.count("<script") == page.count("</script>") == 2
    assert not re.search(r"https?:|url\(|@import|<link|<img", page)


@pytest.mark.extended
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_two_thousand_dispatches_can_be_sorted_zoomed_and_filtered(tmp_path):
    (tmp_path / "page.html").write_text(html_page(large_profile(), HOSTILE), encoding="utf-8")
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    options = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    command = [BROWSER, *options, (tmp_path / "driver.html").as_uri()]
    document = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    assert json.loads(html.unescape(re.search("<pre>(.*)</pre>", document)[1])) == {
        "title": f"{HOSTILE} · Tensorkiln profile",
        "injected": 2,
        "circles": 2000,
        "slowest": list(map(str, range(1999, 1799, -1))),
        "sorted": ["0", "1", "2"],
        "rows": 2000,
        "zoomed": 200,
        "filtered": [HOSTILE],
    }
