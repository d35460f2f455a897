#!/usr/bin/env bash
# Runs one small job three times, on a transport that misorders large messages.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
use_venv .venv-demo .

unset "${!RANKGUARD@}" RANKGUARD
GLOO_SOCKET_IFNAME=$([ "$(uname)" = Darwin ] && echo lo0 || echo lo)
export GLOO_SOCKET_IFNAME OMP_NUM_THREADS=1 PYTHONPATH="$PWD" PYTHONWARNINGS=ignore

job() {
  printf '\n$ %s\n' "${*:+$* }torchrun --nproc-per-node 3 scripts/demo_job.py"
  # torchrun's own filter for ranks would mix up the order of stdout and stderr.
  env "$@" torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 --no-python \
    sh -c '[ "$RANK" = 0 ] || exec >/dev/null 2>&1; exec python scripts/demo_job.py' 2>&1
}

echo "The fault in this demo is injected: the job's transport is miswired on purpose, for large"
echo "messages only. The model is perfect, so the right accuracy is 100%. This is rank 0's output."
job
job RANKGUARD=1
job RANKGUARD=1 RANKGUARD_ACTION=repair
