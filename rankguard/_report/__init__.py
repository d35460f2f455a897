"""One process's counts, findings and report file. Nothing here imports torch."""
