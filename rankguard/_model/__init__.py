"""The types and settings that all other packages share. Nothing here imports torch."""
