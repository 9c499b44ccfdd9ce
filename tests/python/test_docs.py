"""The manual's links lead somewhere, and its samples run as they stand. CONTRIBUTING.md has the rules."""

import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from manual import ROOT, anchors_of, links_of, run_samples, samples_of
from stock import download
from tool import MEM_OPT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOR_USERS = [ROOT / "README.md", *(page for page in PAGES if page.parent.name in ("guides", "reference"))]
SAMPLES = [sample for page in FOR_USERS for sample in samples_of(page)]
RUNNABLE = sorted({each.page for each in SAMPLES if each.language in ("python", "sh") and not each.installs})
PRETRAINED = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]

# What a page tells its reader to expect.
PRINTS = {
    "README.md": r"train_loss",
    "fine-tune.md": r"planned: [67]\d\d MiB in place of 2\d\d\d MiB.*assistant\nAhoy!",
    "large-lora.md": r"from the disk: [1-9]\d* MiB",
    "diffusion.md": r"torch.Size\(\[1, 64, 64\]\) planned",
    "several-gpus.md": r"sharded over 2 ranks",
    "troubleshooting.md": r"hint: raise budget.*planned: .* bound by",
}


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    assert [link for link in links_of(page) if "://" not in link and is_broken(link)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_each_sample_is_in_a_language_that_is_checked_here():
    assert {sample.language for sample in SAMPLES} <= {"python", "sh", "cpp", "cmake", "text"}


@pytest.fixture(scope="module")
def run():
    """Each page gets a process of its own, since a host budget covers all of a process. They are forked from
    one that has paid for the imports."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "transformers.trainer", "peft"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if k not in ("MEMOPT_STRESS", "TRITON_INTERPRET")} | {
        "PATH": os.pathsep.join([str(MEM_OPT.parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(MEM_OPT.parents[1] / "python"),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_MASTER_PORT": str(port),  # torchrun's default port may be taken.
    }

    def run(samples, folder):
        process = processes.Process(target=run_samples, args=(samples, folder, environment))
        with pytest.MonkeyPatch.context() as patch:  # The first start also starts the fork server.
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.delenv("TRITON_INTERPRET", raising=False)
            process.start()
        process.join(timeout=600)
        process.kill()
        output = (folder / "output.txt").read_text()
        assert process.exitcode == 0, output[-4000:]
        return output

    return run


@pytest.fixture(scope="module")
def first_run(run, tmp_path_factory):
    """The model and the batches that the command's reference saves, which other pages use too."""
    folder = tmp_path_factory.mktemp("first-run")
    run(samples_of(ROOT / "docs/reference/cli.md")[:1], folder)
    return [folder / "model.pt2", folder / "batches.pt"]


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_samples_of_a_page_run(page, run, first_run, tmp_path):
    for name in PRETRAINED:
        if name in page.read_text():
            download(hf.AutoConfig.from_pretrained, name)
    for file in first_run:
        shutil.copy(file, tmp_path)
    output = run(samples_of(page), tmp_path)
    assert re.search(PRINTS.get(page.name, ""), output, re.DOTALL), output[-4000:]
    shutil.rmtree(tmp_path)  # It may hold a whole model.


def test_the_cpp_samples_compile(tmp_path):
    includes, functions = ["#include <iostream>"], []
    for number, page in enumerate(FOR_USERS):
        samples = [sample for sample in samples_of(page) if sample.language == "cpp"]
        scopes = "".join(f'{{\n#line {sample.line} "{page}"\n{sample.text}' for sample in samples)
        includes += re.findall(r"#include.*", scopes)
        functions.append(f"void page{number}() {{{re.sub('#include.*', '', scopes)}{'}' * len(samples)}}}")
    source = tmp_path / "samples.cpp"
    source.write_text("\n".join(includes + functions))
    headers = Path(torch.__file__).parent / "include"
    folders = [f"-I{ROOT}/api/include", f"-isystem{headers}", f"-isystem{headers}/torch/csrc/api/include"]
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", *folders, source], check=True
    )


def test_the_cmake_samples_are_from_the_project_that_the_install_tests_build():
    project = (ROOT / "tests/install/consumer/CMakeLists.txt").read_text()
    assert [each.text for each in SAMPLES if each.language == "cmake" and each.text not in project] == []


def test_the_steps_that_install_name_real_targets_and_packages():
    steps = "".join(sample.text for sample in SAMPLES if sample.installs).replace("\\\n", "")
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make (\S+)", steps, re.MULTILINE)) <= set(targets)
    lists = ["scripts/install-packages.sh", "python/CMakeLists.txt"]
    packages = re.findall(r"[\w+.-]+", "".join((ROOT / file).read_text() for file in lists))
    assert set(re.search(r"apt-get install (.*)", steps)[1].split()) <= set(packages)
