"""Follows each call from its launch to its verdict."""
