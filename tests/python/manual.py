"""Reads the pages of the manual, and runs a page's samples as its reader would."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INSTALLERS = {"make", "pip", "sudo", "cmake", "source"}


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    language: str
    text: str

    @property
    def installs(self):
        return self.language == "sh" and self.text.split()[0] in INSTALLERS


def samples_of(page):
    text = page.read_text()
    return [
        Sample(page, text.count("\n", 0, match.start(2)) + 1, match[1], match[2])
        for match in FENCED.finditer(text)
    ]


def prose_of(page):
    return FENCED.sub("", page.read_text())


def links_of(page):
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))
    return re.findall(r"\]\(([^)\s]+)\)", without_code)


def anchors_of(page):
    """The names that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_samples(samples, folder, environment):
    """Takes over this process, whose output then goes to `output.txt` in `folder`."""
    import torchscript

    torchscript.restore()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open("output.txt", "a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    variables = {"__name__": "__main__"}
    for sample in samples:
        if sample.language == "sh" and not sample.installs:
            subprocess.run(["bash", "-e", "-o", "pipefail", "-c", sample.text], check=True)
        elif sample.language == "python" and (file := re.match(r"# (\w+\.py)\n", sample.text)):
            Path(file[1]).write_text(sample.text)
        elif sample.language == "python":
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * (sample.line - 1) + sample.text, sample.page, "exec"), variables)
        sys.stdout.flush()
