"""Runs clang-tidy on the build's C++ files, except those that have passed before with the same content.

Nearly all of clang-tidy's time goes into the headers that a file includes. So files with the same flags are
joined and checked as one, and a group that fails is halved until the files at fault stand alone.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mem-opt" / "clang-tidy"
SETTINGS = (ROOT / ".clang-tidy", ROOT / "requirements.txt", Path(__file__))
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
TORCH_INCLUDE = re.compile(r'#\s*include\s*["<](ATen|c10|torch)/')
# Clang cannot read GCC's precompiled headers.
PRECOMPILED = re.compile(r' -fpch-preprocess| -Winvalid-pch -include ("[^"]+"|\S+)')
SEARCH_FOLDER = re.compile(r' (-I|-isystem )("[^"]+"|\S+)')
# These differ from target to target, and change nothing that the checks look at.
CODE_GENERATION = re.compile(r" (-O\w|-fPI[CE]|-D\w+_EXPORTS|-DGTEST_HAS_PTHREAD=1)(?!\S)")
# LibTorch's headers make each check several times slower.
TORCH_CHECKS = (
    "-*,clang-diagnostic-*,bugprone-use-after-move,bugprone-unused-raii,bugprone-integer-division,"
    "modernize-use-override,performance-for-range-copy"
)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\} // namespace$", re.MULTILINE | re.DOTALL)
DECLARED_NAME = re.compile(r"^(?=\w)(?!using|[A-Z_]+\().*?(\w+)(?: final)?(?:[({\[]| [={:])", re.MULTILINE)
OPENED_NAMESPACE = re.compile(r"^using namespace (\w+);", re.MULTILINE)
MAIN = re.compile(r"^(int main|BENCHMARK_MAIN)\(", re.MULTILINE)
MOST_JOINED = 24


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...]  # For clang-tidy, and after "--" for the compiler.
    folders: tuple[str, ...]  # The compiler's flags that say where headers are. A group has all its files'.
    stamp: Path  # Exists once the file has passed.
    private_names: frozenset[str]
    opened_namespaces: frozenset[str]

    def joins(self, other: "Source") -> bool:
        alike = self.flags == other.flags and self.opened_namespaces == other.opened_namespaces
        return alike and not self.private_names & other.private_names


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


def describe(path: Path, command: str, settings: str) -> Source:
    text = project_text(path)
    key = "\0".join((settings, command.replace(str(ROOT), ""), text))
    command = PRECOMPILED.sub("", command)
    folders = ["".join(shlex.split(flag + folder)) for flag, folder in SEARCH_FOLDER.findall(command)]
    words = shlex.split(CODE_GENERATION.sub("", SEARCH_FOLDER.sub("", command)))
    checks = [f"--checks={TORCH_CHECKS}"] if TORCH_INCLUDE.search(text) else []
    own_text = path.read_text()
    private_names = DECLARED_NAME.findall("".join(UNNAMED_NAMESPACE.findall(own_text)))
    return Source(
        path=path,
        flags=(*checks, "--", *words[1:]),
        folders=(f"-iquote{path.parent}", *folders),
        stamp=PASSED / hashlib.sha256(key.encode()).hexdigest(),
        private_names=frozenset(private_names + (["main"] if MAIN.search(own_text) else [])),
        opened_namespaces=frozenset(OPENED_NAMESPACE.findall(own_text)),
    )


def join(sources: list[Source]) -> list[list[Source]]:
    """Groups of files that should compile as one, the slowest first."""
    groups: list[list[Source]] = []
    for source in sources:
        for group in groups:
            if len(group) < MOST_JOINED and all(source.joins(other) for other in group):
                group.append(source)
                break
        else:
            groups.append([source])
    return sorted(groups, key=lambda group: (group[0].flags[0] == "--", -len(group)))


def findings(path: Path, group: list[Source]) -> str | None:
    folders = dict.fromkeys(folder for source in group for folder in source.folders)
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(path), *group[0].flags]
    run = subprocess.run([*command, *folders, "-Wno-unknown-warning-option"], capture_output=True, text=True)
    return run.stdout or run.stderr if run.returncode != 0 else None


def joined_findings(group: list[Source]) -> str | None:
    if len(group) == 1:
        return findings(group[0].path, group)
    # Pasted, not included, because some checks only look at the main file.
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.write("".join(source.path.read_text() for source in group))
        joined.flush()
        return findings(Path(joined.name), group)


def check(group: list[Source]) -> None:
    text = joined_findings(group)
    if text is None:
        for source in group:
            source.stamp.touch()
    elif len(group) == 1:
        print(text, flush=True)
    else:
        print(f"clang-tidy: halving {' '.join(source.path.name for source in group)}", flush=True)
        check(group[: len(group) // 2])
        check(group[len(group) // 2 :])


def unchecked(sources: list[Source]) -> list[Source]:
    return [source for source in sources if not source.stamp.exists()]


def commands_in(build: Path) -> dict[Path, str]:
    """Each source file's compiler and flags. One that is compiled in a batch has the batch's."""
    commands: dict[Path, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        members = INCLUDE.findall(file.read_text()) if file.parent.name == "Unity" else [file]
        # The output and input come last, and a batch's name changes as files are added.
        flags = entry["command"].partition(" -o ")[0]
        commands |= {Path(member).resolve(): flags for member in members}
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("files", type=Path, nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()

    commands = commands_in(args.build)
    paths = [file.resolve() for file in args.files] or [file for file in commands if file.suffix == ".cpp"]
    if unknown := [str(path) for path in paths if path not in commands]:
        parser.error(f"not part of the build: {', '.join(unknown)}")

    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    settings = version + "".join(path.read_text() for path in SETTINGS)
    PASSED.mkdir(parents=True, exist_ok=True)
    sources = [describe(path, commands[path], settings) for path in paths]
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(check, join(unchecked(sources))))
    failed = len(unchecked(sources))
    print(f"clang-tidy: {len(sources) - failed} of {len(sources)} files are clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
