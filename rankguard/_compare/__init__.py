"""`rankguard compare`: a command's results on several ranks, against its results on one.

`hooks.py` lists what runs inside the command's processes. The rest runs outside, from
`comparison.py`.
"""
