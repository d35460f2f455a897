"""Digests of a call's chunks, on the host and on a device."""
