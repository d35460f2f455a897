"""Finds out whether anything can run here, before it imports what may be missing."""

import argparse
import importlib.util
import sys


def reason_not_to_run(rehearses):
    if importlib.util.find_spec("torch") is None:
        return f"no GPU can be used, because {sys.executable} has no torch"
    import torch

    if not (rehearses or torch.cuda.is_available()):
        return f"there is no GPU that torch {torch.__version__} can use"
    missing = [n for n in ("structlog", "wrapt", "xxhash") if not importlib.util.find_spec(n)]
    return missing and f"{', '.join(missing)} missing: set WHEELS to a folder of their wheels"


def main():
    parser = argparse.ArgumentParser("scripts/gpu.sh")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run only these")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU stand-in for NCCL")
    parser.add_argument("--seconds", type=float, default=440, help="start or let run nothing later")
    arguments = parser.parse_args()
    if reason := reason_not_to_run(arguments.rehearse):
        print(f"Nothing was run: {reason}.", file=sys.stderr)
        return 2
    from tests.gpu.runner import CHECKS, run

    if unknown := set(arguments.checks) - CHECKS.keys():
        parser.error(f"no check is named {min(unknown)}; choose from {', '.join(CHECKS)}")
    return run(arguments.checks or list(CHECKS), arguments.rehearse, arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())
