"""Runs clang-tidy on the build's C++ files, except those that have passed before with the same content."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mem-opt" / "clang-tidy"
SETTINGS = (ROOT / ".clang-tidy", ROOT / "requirements.txt", Path(__file__))
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
TORCH_INCLUDE = re.compile(r'#\s*include\s*["<](ATen|c10|torch)/')
# LibTorch's headers make each check several times slower.
TORCH_CHECKS = (
    "-*,clang-diagnostic-*,bugprone-use-after-move,bugprone-unused-raii,bugprone-integer-division,"
    "modernize-use-override,performance-for-range-copy"
)


def project_text(source: Path) -> str:
    """The file and all the project's headers that it reaches."""
    texts: dict[Path, str] = {}
    pending = [source]
    while pending:
        path = pending.pop().resolve()
        if path in texts or not path.is_file():
            continue
        texts[path] = path.read_text()
        folders = (path.parent, ROOT, ROOT / "api" / "include")
        pending += [folder / name for name in INCLUDE.findall(texts[path]) for folder in folders]
    return "\0".join(texts.values())


def passes(source: Path, compile_command: str, build: Path, settings: str) -> bool:
    text = project_text(source)
    key = "\0".join((settings, compile_command.replace(str(ROOT), ""), text))
    stamp = PASSED / hashlib.sha256(key.encode()).hexdigest()
    if stamp.exists():
        return True
    checks = [f"--checks={TORCH_CHECKS}"] if TORCH_INCLUDE.search(text) else []
    run = subprocess.run(
        ["clang-tidy", "--quiet", f"-p={build}", "--extra-arg=-Wno-unknown-warning-option", *checks, source],
        capture_output=True,
        text=True,
    )
    if run.returncode != 0:
        print(run.stdout or run.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("files", type=Path, nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()

    entries = json.loads((args.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    sources = [file.resolve() for file in args.files] or [file for file in commands if file.suffix == ".cpp"]
    if unknown := [str(source) for source in sources if source not in commands]:
        parser.error(f"not part of the build: {', '.join(unknown)}")

    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    settings = version + "".join(path.read_text() for path in SETTINGS)
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda file: passes(file, commands[file], args.build, settings), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
