"""Tags: their layout, their digests, agreement to send them, and their exchange."""
