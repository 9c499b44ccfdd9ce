#!/usr/bin/env bash
# Usage: install-python.sh REQUIREMENTS
# Makes .venv if need be, and installs the packages unless that has been done. PYTHON picks the interpreter,
# MEMOPT_VENV another folder, and TORCH another release of torch than the file's.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly file=$1 python=${PYTHON:-python3} venv=${MEMOPT_VENV:-.venv}
requirements=$(<"$file")
if [[ -n ${TORCH:-} ]]; then
  requirements=$(sed -E "s/^torch==.*/torch==$TORCH/; s/^torchvision==.*/torchvision/" "$file")
fi
stamp=$venv/installed-$(sha256sum <<<"$requirements" | cut -c 1-16)
[[ ! -e $stamp ]] || exit 0

if [[ ! -x $venv/bin/pip ]]; then
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    printf 'error: Python 3.11 or later is needed\nhint: name one with PYTHON=python3.12\n' >&2
    exit 1
  fi
  "$python" -m venv "$venv"
fi

echo "Installing $file into $venv"
# uv unpacks torch's gigabytes in seconds, where pip takes minutes.
[[ -x $venv/bin/uv ]] || "$venv/bin/pip" install --quiet uv
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --requirements - <<<"$requirements"
touch "$stamp"
