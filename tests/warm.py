"""`python -S warm.py SOCKET SCRIPT ARGS` is like `RANKGUARD=1 python SCRIPT ARGS`, but starts in a
tenth of the time: a server that has imported torch, and not rankguard, forks to run it.
"""

import json
import os
import socket
import sys


def serve(address):
    import gc
    import signal

    import torch._dynamo
    import torch.distributed

    torch.set_num_threads(1)  # conftest.py has the reasons for these three lines.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        connection = listener.accept()[0]
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.alarm(100)
            run(connection)
        connection.close()


def run(connection):
    import runpy
    import traceback

    streams = socket.recv_fds(connection, 1, 2)[1]
    sys.argv, environment, folder = json.loads(connection.makefile().readline())
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environ.update(environment)
    try:
        __import__("rankguard")
        runpy.run_path(sys.argv[0], run_name="__main__")
        connection.send(b"0")
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def ask(address, *argv):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [1, 2])
        connection.sendall(json.dumps([argv, dict(os.environ), os.getcwd()]).encode() + b"\n")
        return int(connection.recv(1) or 1)


if __name__ == "__main__":
    sys.exit(ask(*sys.argv[1:]) if sys.argv[2:] else serve(sys.argv[1]))
