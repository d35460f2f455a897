"""Python calls `start` as it starts, through rankguard.start, or before 3.15 rankguard.pth.

It stands outside the package, because to import that switches the guard on.
"""

import os

_OFF = {"", "0", "false", "no", "off"}


def start() -> None:
    """Import rankguard if a variable asks for the guard. `RANKGUARD` overrules the others."""
    main, *others = (
        os.environ.get(name, "").strip().lower()
        for name in ("RANKGUARD", "RANKGUARD_CHAOS", "RANKGUARD_DEEP")
    )
    if not _OFF.issuperset([main] if main else others):
        import rankguard  # noqa: F401
