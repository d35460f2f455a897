"""Whether the tests bite: python scripts/mutants.py [--count N] [--seed N] FILE... -- PYTEST_ARGS

It makes one small change at a time to a copy of the files, and lists those that no test notices.
"""

import argparse
import ast
import random
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS = 180  # A mutant that makes the tests take longer has been noticed.
COMPARISONS = {ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.Eq: ast.NotEq, ast.In: ast.NotIn}
OPERATORS = {ast.And: ast.Or, ast.Add: ast.Sub}
SWAPS = {a: b for pair in (COMPARISONS | OPERATORS).items() for a, b in (pair, pair[::-1])}


def changes_to(node):
    """Functions that each change `node` in place."""
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        yield lambda: node.ops.__setitem__(0, SWAPS[type(node.ops[0])]())
    if isinstance(node, ast.BoolOp | ast.BinOp) and type(node.op) in SWAPS:
        yield lambda: setattr(node, "op", SWAPS[type(node.op)]())
    if isinstance(node, ast.If | ast.IfExp):
        yield lambda: setattr(node, "test", ast.Constant(False))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        yield lambda: setattr(node, "value", ast.Constant(None))


def changes_in(tree):
    return [(node, change) for node in ast.walk(tree) for change in changes_to(node)]


def survives(path, index, pytest_arguments):
    tree = ast.parse((ROOT / path).read_text())
    node, change = changes_in(tree)[index]
    change()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("rankguard", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        Path(folder, path).write_text(ast.unparse(tree))
        command = sys.executable, "-m", "pytest", "-x", *pytest_arguments
        try:
            status = subprocess.run(command, cwd=folder, capture_output=True, timeout=SECONDS)
        except subprocess.TimeoutExpired:
            return False
    if status.returncode == 0:
        print(f"{path}:{node.lineno}: {ast.unparse(node).splitlines()[0]}", flush=True)
    return status.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("files", nargs="+")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, tests = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if subprocess.run([sys.executable, "-m", "pytest", "-xq", *tests], cwd=ROOT).returncode:
        sys.exit("the tests fail without a mutant")
    counts = {path: len(changes_in(ast.parse((ROOT / path).read_text()))) for path in options.files}
    mutants = [(path, index) for path, count in counts.items() for index in range(count)]
    chosen = random.Random(options.seed).sample(mutants, min(options.count, len(mutants)))
    with ThreadPoolExecutor(2) as pool:
        survivors = sum(pool.map(lambda mutant: survives(*mutant, tests), sorted(chosen)))
    print(f"{survivors} of {len(chosen)} mutants survived, out of {len(mutants)} possible")


if __name__ == "__main__":
    main()
