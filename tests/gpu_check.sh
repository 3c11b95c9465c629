#!/usr/bin/env bash
# `make gpu-check`: builds in place, then runs the tests, compute-sanitizer and the benchmark.
# A stage that fails does not stop the later ones, as time on a GPU may be short.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
PATH=$PATH:$(dirname "$(command -v "$python")"):${CUDA_HOME:-/usr/local/cuda}/bin

"$python" -c "import torch; print(torch.cuda.get_device_name())" 2>/dev/null || {
  echo "gpu-check needs a GPU that $python's torch can use" >&2
  exit 1
}
TORCH_QDQ_CUDA=1 "$python" setup.py --quiet build_ext --inplace || exit 1

failed=()
# Takes a limit in seconds, a name and a command. PATIENCE multiplies the limit.
stage() {
  echo "== $2, at ${SECONDS}s"
  timeout --foreground --signal INT --kill-after 10 $(($1 * ${PATIENCE:-1})) "${@:3}"
  case $? in
    0) ;;
    124 | 137) failed+=("$2 (out of time)") ;;
    *) failed+=("$2") ;;
  esac
}

pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short)
workers=()
if "$python" -c "import xdist" 2>/dev/null; then
  workers=(--numprocesses 8)
fi
# Only the files that have tests for a device, as others need packages that may not be there.
mapfile -t files < <(grep -rlE 'def \w+\(.*\bdevice\b|needs a GPU' tests --include 'test_*.py' |
  grep -vE 'test_(devices|other_devices).py')
export OMP_NUM_THREADS=2
stage 150 ops "${pytest[@]}" "${workers[@]}" --quick -k cuda "${files[@]}"
stage 60 workflow "${pytest[@]}" "${workers[@]}" -k cuda tests/workflow/test_devices.py
stage 90 "compiled and large" "${pytest[@]}" "${workers[@]}" --slow -k cuda -m "long or slow" \
  "${files[@]}"

# Without the caching allocator, each tensor's end is a real boundary.
for tool in memcheck racecheck; do
  if ! command -v compute-sanitizer >/dev/null; then
    failed+=("$tool (no compute-sanitizer)")
    continue
  fi
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage 45 "$tool" \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kernel_substring=qdq \
    "${pytest[@]}" tests/csrc/test_kernels.py tests/ops/test_{packed,codebook}.py \
    -k "cuda and (three_columns or rows_of_one_large_team or dequantization_of_any_length \
      or tie_goes_to_the_greater_entry or (every_tail and (float32 or int8)))"
done

stage 90 benchmark "$python" bench/gpu.py
echo "== done at ${SECONDS}s; failed: ${failed[*]:-none}"
[ ${#failed[@]} -eq 0 ]
