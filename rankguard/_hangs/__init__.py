"""Notices a long wait, asks every rank where it is, and works out who waits for whom.

To hold a Work pins its tensors, and DDP waits in C++, so a stall is read from launches. A rank
suspects one when a group has made no launch for the stall time, and it has a call that is unpaired
or a thread that is in a wait. On NCCL it also asks just before the timeout of its oldest open call.

- `stall_clock.py` and `watch.py` elect the first such rank to count in the store, and another if
  that one dies. Open calls are paired first.
- `inquiry.py` and `positions.py` ask every rank for its *position*: its counts, its last calls and
  what its threads do. That is repeated after each stall time, within the store's budget.
- `streams.py` and `waits.py` find who waits for whom, any cycle, and the waits that cannot end. On
  a device, a call that is queued behind a deadlock counts as not made.
- `stall.py` and `stall_message.py` make one message of that, and `open_stall.py` follows the stall
  to its end.

A rank may be asked in the midst of a call that is about to end, as a heartbeat's. So a wait is left
out if its group is *moving*: the audit has seen new launches three times within the stall time (at
least 3 s), and the present pause is at most twice the longer of those gaps. A wait that has failed
or is hopeless, or that lacks a rank that does not answer, always counts.

A position also says how a rank is ending, and `failure.py` picks the first failure. The failing
rank looks by an inquiry, after a second in which others may fail too. A rank whose call has failed
looks at once, at the last words of ranks that left and at the files on its host, because a launcher
ends the survivors within moments. The launcher looks at its workers' files before it stops them.
They elect one speaker, through a file on the host and a key in the store. A rank whose end an
earlier finding explains is *excused*.
"""
