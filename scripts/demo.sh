#!/usr/bin/env bash
# Runs a job that drifts, crawls and hangs, and then one on a transport that misorders messages.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
use_venv .venv-demo .

unset "${!RANKGUARD@}" RANKGUARD
GLOO_SOCKET_IFNAME=$([ "$(uname)" = Darwin ] && echo lo0 || echo lo)
export GLOO_SOCKET_IFNAME OMP_NUM_THREADS=1 PYTHONPATH="$PWD" PYTHONWARNINGS=ignore

# job PROGRAM RANKS [VARIABLE=VALUE ...] shows the output of the ranks that match the pattern RANKS.
job() {
  local program=$1 shown=$2
  shift 2
  printf '\n$ %s\n' "${*:+$* }torchrun --nproc-per-node 3 $program"
  # torchrun's own filter for ranks would mix up the order of stdout and stderr.
  env "$@" torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 --no-python \
    sh -c 'case $RANK in $1) ;; *) exec >/dev/null ;; esac; exec python "$0" 2>&1' "$program" "$shown"
}

echo "In this job one rank changes its learning rate, one is slow, and one enters a barrier alone."
echo "Unguarded, it would say nothing of the first two, and then hang for 30 minutes."
if job examples/three_faults.py '*' RANKGUARD=1 RANKGUARD_ON_HANG=exit 2>/dev/null; then
  echo "That job should have failed." >&2
  exit 1
fi

echo
echo "The next job's transport is miswired on purpose, for large messages only. Its model is"
echo "perfect, so the right accuracy is 100%."
job scripts/demo_job.py 0
job scripts/demo_job.py 0 RANKGUARD=1 RANKGUARD_ACTION=repair
