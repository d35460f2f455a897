"""`python -S warm.py ARGS` is like `python ARGS`, but does not spend seconds on imports.

A server has imported torch, and rankguard's parts without switching it on. It forks to run the
program, which has the caller's streams, folder and environment, and whose ranks end through
Python's own shutdown. The caller passes signals on, and ends as the program did.
"""

import json
import os
import signal
import socket
import sys


def ask(arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["WARM_SOCKET"])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
    answers = connection.makefile()
    pid = int(answers.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    if (status := int(answers.readline())) < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    ask(sys.argv[1:])
