"""Where tensors lie in memory, and moving them there."""
