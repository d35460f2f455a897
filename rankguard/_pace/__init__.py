"""Finds the rank that keeps the others waiting.

All ranks of a job take equally long over a step, so the late rank is the one that waits least.
Each rank adds up its own waits, in all its groups. That needs no shared clock, and a rank that is
only held up in another group has waited as long as any.

Once a rank is suspected, the audit samples its stack and that of one punctual rank, 50 times a
second for at most 20 s. The line is where the two profiles differ most.
"""
