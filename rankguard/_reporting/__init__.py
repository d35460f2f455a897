"""The log, the counters and the report files. Nothing here imports torch."""
