"""Compares values across ranks, through the job's store. It knows no check, tensor or report.

Each rank has a value at a channel and a number. One rank, the channel's collector, compares the
values of each number, and tells the members. `check.py` is all that a check needs to know.
"""
