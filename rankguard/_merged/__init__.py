"""Reads the report files of a job, merges them, and shows the result. It needs no torch."""
