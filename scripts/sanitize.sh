#!/usr/bin/env bash
# Usage: sanitize.sh address|thread BUILD [CMAKE_FLAG...]
# Builds the CPU backend with a sanitizer, and runs the tests that drive the runtime. TESTS picks others.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly sanitizer=$1 build=$2
shift 2
tests="api_tests random_model_tests"
[[ $sanitizer == thread ]] || tests+=" fuzz_tests" # They start no threads.
read -ra programs <<<"${TESTS:-$tests}"

cmake -S . -B "$build" -G Ninja --log-level=WARNING -DMEMOPT_CUDA=OFF -DMEMOPT_SANITIZE="$sanitizer" "$@"
cmake --build "$build" -j "${JOBS:-$(scripts/jobs.sh)}" --target "${programs[@]}"

# ThreadSanitizer cannot see how OpenMP orders LibTorch's threads. mem-opt's own threads all stay.
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 MEMOPT_THREADS=4
export ASAN_OPTIONS=detect_stack_use_after_return=1:allocator_may_return_null=1
export LSAN_OPTIONS=suppressions=$PWD/scripts/leaks.supp:print_suppressions=0
export UBSAN_OPTIONS=print_stacktrace=1:halt_on_error=1
export TSAN_OPTIONS=suppressions=$PWD/scripts/races.supp:allocator_may_return_null=1

# GCC's sanitizers fail to start where addresses are randomised as widely as recent kernels do it.
launcher=(setarch -R)
"${launcher[@]}" true 2>/dev/null || launcher=()

left_out='*Cuda*:*Gpu*'
[[ $sanitizer != thread ]] || left_out+=':Fork.*' # ThreadSanitizer ends a forked child that starts threads.

status=0
for program in "${programs[@]}"; do
  "${launcher[@]}" "$build/bin/$program" --gtest_brief=1 --gtest_filter="-$left_out" || status=1
done
exit $status
