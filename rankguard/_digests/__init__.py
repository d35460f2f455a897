"""Digests of a call's chunks, on the host and on a device.

On the host a digest is xxh3. On a device it is a keyed sum of 32-bit words, which is linear: so its
kernel loads aligned words at any address, and credits each part of one to the word that it belongs
to. Both guard against accidents, and not against an adversary.
"""
