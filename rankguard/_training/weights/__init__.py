"""Whether the weights that should be equal on some ranks are, and if not why."""
