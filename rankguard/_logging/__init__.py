"""Writes to the job's log. Nothing here imports torch."""
