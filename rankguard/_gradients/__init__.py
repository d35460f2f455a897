"""`rankguard compare --gradients`: a command's first gradient on several ranks, against one rank's.

`recorder.py` runs inside the command's processes, and `comparison.py` outside. They pass each other
only what `trial.py` and `reading.py` define.
"""
