#!/usr/bin/env bash
# Installs the system packages that are missing. MEMOPT_SKIP_PACKAGES=1 leaves that to you.
set -euo pipefail

readonly packages=(
  g++ cmake ninja-build ccache python3-dev python3-venv clang-format clang-tidy
  llvm-dev # Brings FileCheck with it.
  libgloo-dev # Headers only: LibTorch has Gloo built in.
  zlib1g-dev libzstd-dev libncurses-dev libcli11-dev libcsv-dev nlohmann-json3-dev
  libgtest-dev libgmock-dev libbenchmark-dev
)

fail() {
  printf 'error: %s\nhint: %s\n' "$1" "$2" >&2
  exit 1
}

[[ -z ${MEMOPT_SKIP_PACKAGES:-} ]] || exit 0

if ! command -v apt-get >/dev/null; then
  fail "packages can only be installed for you on Debian and Ubuntu" \
    "install your system's equivalents of ${packages[*]}; then set MEMOPT_SKIP_PACKAGES=1"
fi

installed=$(dpkg-query --show --showformat='${Package} ${db:Status-Status}\n')
missing=()
for package in "${packages[@]}"; do
  grep -qxF "$package installed" <<<"$installed" || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=()
if ((EUID != 0)); then
  command -v sudo >/dev/null ||
    fail "packages are missing, and there is no sudo" "as root, run: apt-get install ${missing[*]}"
  as_root=(sudo)
fi

echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}"
