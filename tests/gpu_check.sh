#!/usr/bin/env bash
# `make gpu-check`: builds in place, then runs the suite, compute-sanitizer and the benchmark.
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
stage() {
  echo "== $1, at ${SECONDS}s"
  "${@:2}" || failed+=("$1")
}

pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short)
workers=()
if "$python" -c "import xdist" 2>/dev/null; then
  workers=(--numprocesses 8)
fi
OMP_NUM_THREADS=2 stage suite "${pytest[@]}" "${workers[@]}" --slow -k cuda \
  --ignore tests/csrc/test_cuda_shim.py

# Without the caching allocator, each tensor's end is a real boundary.
for tool in memcheck racecheck; do
  if ! command -v compute-sanitizer >/dev/null; then
    failed+=("$tool (no compute-sanitizer)")
    continue
  fi
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage "$tool" \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kernel_substring=qdq \
    "${pytest[@]}" tests/csrc/test_kernels.py tests/ops/test_{packed,codebook}.py \
    -k "cuda and (three_columns or rows_of_one_large_team or dequantization_of_any_length \
      or tie_goes_to_the_greater_entry or (every_tail and (float32 or int8)))"
done

stage benchmark "$python" bench/gpu.py
echo "== done at ${SECONDS}s; failed: ${failed[*]:-none}"
[ ${#failed[@]} -eq 0 ]
