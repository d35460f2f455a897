#!/usr/bin/env bash
# Runs one small job three times, on a transport that misorders large messages.
# Then runs one that hangs.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
use_venv .venv-demo .

unset "${!RANKGUARD@}" RANKGUARD
GLOO_SOCKET_IFNAME=$([ "$(uname)" = Darwin ] && echo lo0 || echo lo)
export GLOO_SOCKET_IFNAME OMP_NUM_THREADS=1 PYTHONPATH="$PWD" PYTHONWARNINGS=ignore

job() {
  local program=$1
  shift
  printf '\n$ %s\n' "${*:+$* }torchrun --nproc-per-node 3 $program"
  # torchrun's own filter for ranks would mix up the order of stdout and stderr.
  env "$@" torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 --no-python \
    sh -c '[ "$RANK" = 0 ] || exec >/dev/null; exec python "$0" 2>&1' "$program"
}

echo "The fault in this demo is injected: the job's transport is miswired on purpose, for large"
echo "messages only. The model is perfect, so the right accuracy is 100%. This is rank 0's output."
job scripts/demo_job.py
job scripts/demo_job.py RANKGUARD=1
job scripts/demo_job.py RANKGUARD=1 RANKGUARD_ACTION=repair

echo
echo "In the next job one rank is slow once, and later enters a barrier alone. Unguarded, it would"
echo "hang for 30 minutes and name no line."
if job scripts/demo_hang.py RANKGUARD=1 RANKGUARD_STALL=2 RANKGUARD_ON_HANG=exit 2>/dev/null; then
  echo "That job should have failed." >&2
  exit 1
fi
