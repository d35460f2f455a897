"""Which Python runs the tests' commands. This module must not import rankguard."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
THOROUGH = bool(os.environ.get("THOROUGH"))
WARM_PYTHON = sys.executable, "-S", str(ROOT / "tests" / "warm.py")
FRESH_PYTHON = (sys.executable,)  # For a test of what is imported, and when.
PYTHON = FRESH_PYTHON if THOROUGH or os.environ.get("LIBRARIES") else WARM_PYTHON
