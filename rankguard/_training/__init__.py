"""The checks of the training state: weights, batches, and where a NaN began."""
