#!/usr/bin/env bash
# A PPF-FoldNet step beside PyTorch's, on the same random batch shape and the same cores.
# Usage: benches/ppf_step.sh [PATCHES]. PYTHON names an interpreter that has PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
patches="${1:-128}"

cargo run --quiet --release -- bench --config pointcloud-full.toml --input "$patches,1024,4" --chunks 4,64 --runs 3
for variant in eager accumulate; do
    "${PYTHON:-python3}" reference/peer.py ppf-step --variant "$variant" --size "$patches"
done
