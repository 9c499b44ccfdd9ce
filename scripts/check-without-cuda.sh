#!/usr/bin/env bash
# Checks that the project configures without CUDA, and that the code which differs then compiles.
# The rest is the same as in an ordinary build, so it is not compiled again.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly build=build-without-cuda
cmake -S . -B $build -G Ninja --log-level=WARNING -DMEMOPT_CUDA=OFF -DMEMOPT_UNITY=OFF

# The files that test the macro, and those that include a header which does.
patterns=(-e MEMOPT_WITH_CUDA)
for header in $(git grep -l MEMOPT_WITH_CUDA -- '*.h'); do
  patterns+=(-e "#include \"$header\"")
done

objects=()
for source in $(git grep -lF "${patterns[@]}" -- '*.cpp'); do
  if grep -qF "\"$PWD/$source\"" $build/compile_commands.json; then
    objects+=("$PWD/$source^") # To Ninja, what is made from this file.
  fi
done

if ((${#objects[@]})); then
  ninja -C $build -j "$(scripts/jobs.sh)" "${objects[@]}"
fi
echo "Without CUDA, the project configures and ${#objects[@]} files that differ compile."
