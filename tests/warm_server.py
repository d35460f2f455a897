"""The server behind `warm.py`. Its stdin is the socket that it listens on."""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib.util
import marshal
import multiprocessing
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
import weakref
from importlib.machinery import SourceFileLoader

import torch
from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

import rankguard_start
import tests.forking
import tests.preloading  # noqa: F401

NOT_PRELOADED = "__main__", "pytest_plugin", "triton"


def preload_rankguard():
    """All but the package's own `__init__`, which switches the guard on."""
    spec = importlib.util.find_spec("rankguard")
    package = sys.modules["rankguard"] = importlib.util.module_from_spec(spec)
    for module in pkgutil.walk_packages(package.__path__, "rankguard."):
        if not any(name in module.name for name in NOT_PRELOADED):
            importlib.import_module(module.name)
    del sys.modules["rankguard"]
    # The real import then runs in the same module, which has the parts as its attributes.
    spec.loader.create_module = lambda _: package
    finder = types.SimpleNamespace(find_spec=lambda name, *_: spec if name == spec.name else None)
    sys.meta_path.insert(0, finder)


def spare_idle_work():
    """Each of these would take a short run as long as all the rest."""
    # For its log, torchrun looks up the caller's name in a way that searches all modules.
    dynamic_rendezvous.get_method_name = lambda depth=2: "a method"
    for finalizer in list(weakref.finalize._registry):  # Torch would unregister each op at exit.
        finalizer.atexit = False


def serve():
    """Returns only in a child, with its caller's connection. It ends when its parent does."""
    listener, parent, callers = socket.socket(fileno=0), os.getppid(), {}
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    while os.getppid() == parent:
        ready = select.select([listener, woken], [], [], 1)[0]
        if woken in ready:
            woken.recv(4096)
        if listener in ready:
            caller = listener.accept()[0]
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (woken, wake, *callers.values()):
                    each.close()
                listener.detach()  # The caller's stdin takes its place.
                return caller
            callers[pid] = caller
        while callers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with callers.pop(ended[0]) as caller, contextlib.suppress(OSError):
                caller.send(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def stand_in_for(caller):
    """Returns its arguments and environment."""
    for number, stream in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    arguments, environment, folder = marshal.load(caller.makefile("rb"))
    os.chdir(folder)
    os.setsid()
    # If the caller is killed its socket closes, and the SIGIO for that ends this process's group.
    fcntl.fcntl(caller, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(caller, fcntl.F_SETFL, os.O_ASYNC)
    caller.send(b"%d\n" % os.getpid())
    caller.detach()
    return arguments, environment


def fork_workers(count):
    """Gives torchrun warm workers that are its own children, for their pids and statuses matter.

    In a worker it returns the arguments and environment that torchrun starts it with.
    """
    idle = []
    for _ in range(count):
        theirs, ours = multiprocessing.Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            for pipe in (ours, *(pipe for _, pipe in idle)):
                pipe.close()
            os.setsid()
            with theirs, contextlib.suppress(EOFError):
                return theirs.recv()
            os._exit(0)
        theirs.close()
        idle.append((pid, ours))

    class Worker(subprocess.Popen):
        def _execute_child(self, *arguments):
            if not idle:  # It is a restart.
                return super()._execute_child(*arguments)
            (self.pid, pipe), self._child_created = idle.pop(0), True
            with pipe:
                return pipe.send((self.args[1:], self.environment))

        def __init__(self, *, env, **options):
            self.environment = env
            super().__init__(env=env, **options)

    subprocess_handler.Popen = Worker
    return None


def run(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if arguments[0] == "-u":
        arguments = arguments[1:]
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(write_through=True)
    rankguard_start.start()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = list(arguments[1:]), os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        exec(arguments[1], vars(main))
    else:
        sys.argv, main.__file__ = list(arguments), os.path.abspath(arguments[0])
        sys.path[0] = os.path.dirname(main.__file__)
        exec(SourceFileLoader("__main__", main.__file__).get_code(None), vars(main))


def end_if_no_rank(first, status):
    """Python's shutdown is half of a short run. It matters to a rank that still has its groups."""
    if os.getpid() == first and not torch.distributed.is_initialized():
        # These run last to first, so a status that the guard sets at exit still wins.
        (libc := ctypes.CDLL(None))["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        libc.exit(status)


if __name__ == "__main__":
    preload_rankguard()
    spare_idle_work()
    gc.freeze()
    if "triton" in sys.modules:  # It would report its frozen objects as leaks.
        atexit.register(gc.unfreeze)
    arguments, environment = request = stand_in_for(serve())
    if "--nproc-per-node" in arguments[:3]:
        request = fork_workers(int(arguments[3])) or request
    first = os.getpid()  # What the program forks for itself always has the whole shutdown.
    try:
        run(*request)
    except SystemExit as error:
        if isinstance(error.code, int):
            end_if_no_rank(first, error.code)
        raise
    end_if_no_rank(first, 0)
