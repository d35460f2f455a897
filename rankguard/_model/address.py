"""Where a job's guards keep their keys, so that a process outside the job can find them too."""

from __future__ import annotations

import json
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

# A store counts the jobs that have used it under this key, and lists each under its number.
JOBS_KEY = "jobs"


class JobAddress(NamedTuple):
    store: str  # `host:port`, or the absolute path of a file. It is "" for any other store.
    root: str  # The store's identity.
    epoch: int
    fingerprint: str  # Equal for the ranks whose guards can work together.
    size: int
    inbox_kind: str
    wire_version: int

    @property
    def name(self) -> str:
        return xxh3_64_hexdigest(self.key("").encode())

    def key(self, name: str) -> str:
        return f"{self.root}/{self.epoch}/{self.fingerprint}/{name}"

    def entry_key(self, rank: int) -> str:
        """It holds the address of the rank's inbox, and later the rank's last message."""
        return self.key(f"rank/{rank}")

    def status_key(self, rank: int) -> str:
        return self.key(f"status/{rank}")

    def election_key(self, act: str) -> str:
        return f"{self.root}/{self.epoch}/first/{act}"

    def inbox(self, address: bytes) -> str:
        return f"{self.root}/inbox/{address.hex()}"

    def encode(self) -> bytes:
        return json.dumps(self).encode()
