"""Repeats faults and healthy jobs under torchrun, on a machine whose cores are all busy.

python scripts/culprits.py [--times N] [SCENE...]
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter

# By scene: its ranks, and the messages that its log must have, each once and with no others.
SCENES = {
    "healthy": (3, []),
    "straggler": (3, ["straggler: rank 1 "]),
    "exception": (3, ["rank_failed .*\n  rank 1 .* raised ValueError"]),
    "killed": (3, ["rank_failed .*\n  rank 1 .* was killed by SIGKILL"]),
    "stopped": (3, []),
    "abort": (2, ["call_mismatch"]),
    "settings": (3, ["settings_differ"]),
    "late_start": (3, ["stall of .*\n.*\n.*init_process_group for rank 1", "the ranks moved on"]),
    "late_group": (3, ["stall of .*\n.*\n.*new_group .* for rank 1", "the ranks moved on"]),
    "transport": (3, ["stall of .*\n  all ranks have made this call", "the ranks moved on"]),
}
# The first lines of all messages but the summary.
MESSAGE = re.compile(r"^rankguard: (?!no finding|found )", re.MULTILINE)


def play(scene):
    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    if (scene, rank) == ("settings", 1):
        os.environ["NCCL_ALGO"] = "Tree"
    time.sleep(14 * ((scene, rank) == ("late_start", 1)))
    dist.init_process_group("gloo")
    time.sleep(14 * ((scene, rank) == ("late_group", 1)))
    dist.new_group()
    torch.manual_seed(rank)
    layers = [torch.nn.Linear(128, 128) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    steps = 200 if scene in ("healthy", "straggler") else 10
    for step in range(steps + ((scene, rank) == ("abort", 0))):
        if (scene, rank) == ("straggler", 1):
            time.sleep(0.06)
        if (scene, rank, step) == ("exception", 1, 5):
            raise ValueError("bad batch")
        if (scene, rank, step) == ("killed", 1, 5):
            os.kill(os.getpid(), signal.SIGKILL)
        if (scene, rank, step) == ("stopped", 1, 5):
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(30)
        optimizer.zero_grad()
        model(torch.randn(1024, 128)).square().mean().backward()
        optimizer.step()
    if scene == "transport":  # Both of gloo's threads on rank 1 are kept busy.
        time.sleep(2 * (rank != 1))
        for _ in range(2):
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            future.then(lambda _: time.sleep(18 * (rank == 1)))
        time.sleep(3)
    dist.all_reduce(torch.ones(1))
    time.sleep(1.5 * (scene == "transport"))
    dist.destroy_process_group()


def run(scene):
    """Returns "right", or else what was wrong."""
    size, expected = SCENES[scene]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", str(size), __file__, "--play", scene]
    with tempfile.TemporaryDirectory() as folder:
        env = {"RANKGUARD": "1", "RANKGUARD_STALL": "7", "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        job = subprocess.run(command, env=os.environ | env, capture_output=True, timeout=300)
    log = job.stderr.decode(errors="replace")
    counts = [len(re.findall(f"rankguard: {message}", log)) for message in expected]
    has_ended_well = job.returncode == 0 or scene in ("exception", "killed", "stopped", "abort")
    if has_ended_well and set(counts) <= {1} and len(MESSAGE.findall(log)) == len(expected):
        return "right"
    print(log, file=sys.stderr)
    return "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=f"any of {', '.join(SCENES)}")
    parser.add_argument("--times", type=int, default=5, help="how often to run each")
    parser.add_argument("--play", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.play:
        return play(arguments.play)
    if unknown := set(arguments.scenes) - set(SCENES):
        parser.error(f"no such scene: {', '.join(unknown)}")
    busy = [sys.executable, "-c", "while True: pass"]
    load = [subprocess.Popen(busy) for _ in os.sched_getaffinity(0)]
    try:
        results = Counter()
        for scene in arguments.scenes or SCENES:
            results += (outcomes := Counter(run(scene) for _ in range(arguments.times)))
            print(f"{scene}: {outcomes['right']} of {arguments.times} right", flush=True)
    finally:
        for process in load:
            process.kill()
    return results["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
