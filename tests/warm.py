"""`python -S warm.py ARGS` is like `python ARGS`, but does not spend seconds on imports.

A server has imported torch, and rankguard's parts without switching it on. It forks to run the
program, which has the caller's streams, folder and environment. A rank that still has its process
group ends through Python's own shutdown. The caller passes signals on, and ends as the program did.
"""

# The suite starts this a thousand times, and `json`, `signal` and `socket` are slow to import.
import _signal as signal
import _socket as socket
import marshal
import os
import sys


def ask(arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["WARM_SOCKET"])
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    connection.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, streams)])
    connection.sendall(marshal.dumps([arguments, dict(os.environ), os.getcwd()]))
    with open(connection.detach(), "rb") as answers:
        pid = int(answers.readline())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        status = int(answers.readline())
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    ask(sys.argv[1:])
