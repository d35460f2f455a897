"""Where a NaN began: at the optimizer every rank has it, but a reduction's input shows its source.

An overflow that a scaler or the program discards is ordinary. So nothing is told until the weights
have it, and a rank gives no value at all for a step in which it saw only finite numbers.
"""
