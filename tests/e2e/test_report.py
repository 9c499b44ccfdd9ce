"""The HTML report, as Chromium lays it out."""

import html
import json
import re
import shutil
import subprocess

import pytest
import torch
from tool import mem_opt
from torch import nn

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "<img src=x onerror=alert(1)>&lt;'"

# The report has no script and forbids any, so a page around it takes the measurements.
PROBE = """<!doctype html><body><script>
const found = {};
for (const [name, page, width] of %s) {
  const frame = Object.assign(document.createElement("iframe"), {srcdoc: page, width, height: 900});
  frame.onload = () => {
    const inner = frame.contentDocument, all = query => [...inner.querySelectorAll(query)];
    const box = query => all(query).map(element => element.getBoundingClientRect());
    found[name] = {
      title: inner.querySelector("h1").textContent,
      text: inner.body.textContent,
      sections: all("section").map(element => element.id),
      lanes: all(".label b").map(element => element.textContent),
      modules: all(".name").map(element => element.textContent),
      foreign: all("img, script, link, [src], [href]").length,
      overflow: inner.documentElement.scrollWidth - inner.documentElement.clientWidth,
      memory: box("#step .tall path:not(.rule, .limit)").map(area => [area.top, area.width]),
      budget: box(".limit").map(line => line.top),
    };
    document.querySelector("output").textContent = JSON.stringify(found);
  };
  document.body.append(frame);
}
</script><output></output>"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(12)))
        self.blocks.add_module(HOSTILE, nn.Linear(64, 64))

    def forward(self, x):
        return self.blocks(x).square().mean()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("report"), torch.randn(128, 64)
    model = folder / f"{HOSTILE}.pt"
    torch.jit.trace(Net(), x).save(model)
    torch.save(x, folder / "x.pt")
    for mode in ("planned", "paged"):
        flags = ("--budget", "300KiB", "--device", "cpu", "--mode", mode, "--report", folder / f"{mode}.html")
        mem_opt("optimize", model, "--inputs", folder / "x.pt", *flags).succeeded()
    return {mode: (folder / f"{mode}.html").read_text() for mode in ("planned", "paged")}


@pytest.fixture(scope="module")
def rendered(pages, tmp_path_factory):
    if not BROWSER:
        pytest.skip("needs Chromium")
    folder = tmp_path_factory.mktemp("browser")
    views = [
        ("wide", pages["planned"], 1200),
        ("narrow", pages["planned"], 360),
        ("paged", pages["paged"], 360),
    ]
    (folder / "probe.html").write_text(PROBE % json.dumps(views).replace("<", "\\u003c"))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder}", "--dump-dom"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [BROWSER, *flags, *offline, (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", dom, re.DOTALL)[1]))


def test_the_page_is_small_and_loads_nothing(pages):
    for page in pages.values():
        assert len(page) < 200_000
        assert not re.search(r"https?:|url\(|@import|<script|<img", page)


@pytest.mark.parametrize("view", ["wide", "narrow"])
def test_a_browser_draws_the_plan_under_its_budget(rendered, view):
    page = rendered[view]
    assert page["sections"] == ["step", "limits", "sweep", "modules"]
    assert page["lanes"] == ["Compute", "To device", "To host", "CPU"]
    assert page["overflow"] <= 0
    assert len(page["memory"]) >= 4
    for top, width in page["memory"]:
        assert top >= page["budget"][0] - 1
        assert width > 200


def test_a_browser_shows_names_as_text(rendered):
    assert HOSTILE in rendered["wide"]["modules"]
    for page in rendered.values():
        assert HOSTILE in page["title"]
        assert page["foreign"] == 0


def test_a_paged_model_gets_its_reason_and_what_was_measured(rendered):
    page = rendered["paged"]
    assert "paged mode was asked for" in page["text"]
    assert "to the device" in page["text"]
    assert page["overflow"] <= 0
