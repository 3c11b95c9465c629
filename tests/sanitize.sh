#!/usr/bin/env bash
# `make test-sanitized`: the suite on a copy that is built with ASan and UBSan. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
copy=build/sanitized
mkdir -p $copy
git ls-files --cached --others --exclude-standard -z | xargs -0 cp --parents --preserve -t $copy
cd $copy
TORCH_QDQ_SANITIZE=1 TORCH_QDQ_CUDA=0 python setup.py --quiet build_ext --inplace

# Python is not built with ASan, so its runtime has to be loaded first. It needs C++'s to throw.
compiler=${CXX:-c++}
LD_PRELOAD="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)"
export LD_PRELOAD PYTHONPATH=$PWD ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
# Older sanitizers cannot place their shadow memory among fully randomised addresses.
exec setarch --addr-no-randomize python -m pytest --capture=sys "$@"
