"""Runs a command, and keeps what it puts out, for `rankguard chaos` and `rankguard compare`."""
