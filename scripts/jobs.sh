#!/usr/bin/env bash
# Prints how many compilers can run at once: one per core, as far as memory goes.
set -euo pipefail

readonly bytes_per_job=$((2 << 30)) # A file that includes LibTorch.

bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then
  bytes=$limit
fi

cores=$(env -u OMP_NUM_THREADS nproc)
jobs=$((bytes / bytes_per_job))
echo $((jobs < 1 ? 1 : jobs < cores ? jobs : cores))
