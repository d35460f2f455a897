"""Plumbing that knows nothing of collectives."""
