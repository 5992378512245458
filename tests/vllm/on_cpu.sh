#!/usr/bin/env bash
# Set vLLM up on a CPU, in a venv of its own (about 3 GB), and run the tests that need it.
#
#     tests/vllm/on_cpu.sh [VENV] [PYTEST OPTIONS]
#
# The stock wheel is built for CUDA, so only its Python half is used: the loader, the models, the
# scheduler and the parallelism. cpu_platform/ stands in for its compiled operators.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=${1:-build/vllm}

if [ ! -e "$venv/ready" ]; then
    python3 -m venv "$venv"
    pip=("$venv/bin/pip" install --quiet --no-compile)
    "${pip[@]}" --no-deps vllm==0.36.0 xgrammar==0.2.9  # both would bring Triton
    gpu_only='^(torch|flashinfer|nvidia|nvtx|numba|tilelang|quack|tokenspeed|humming|PyNv'
    gpu_only+='|fastsafetensors|instanttensor|xgrammar)'
    sed -n '/extra ==/d; s/^Requires-Dist: //p' "$venv"/lib/*/site-packages/vllm-*-info/METADATA |
        grep -Ev "$gpu_only" >"$venv/requirements.txt"
    "${pip[@]}" --no-warn-conflicts torch==2.13.0 pytest hypothesis -r "$venv/requirements.txt" -e .
    "${pip[@]}" --no-deps -e tests/vllm/cpu_platform
    touch "$venv/ready"
fi
"$venv/bin/pytest" tests/vllm/test_serving.py "${@:2}"
