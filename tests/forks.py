"""Runs the command in real processes, which are forks of one that has done their imports."""

import gc
import importlib
import json
import os
import signal
import sys

import jax
import psutil

from jaxgae.cli import app

IMPORTS = "jaxgae.api", "jaxgae.storage.orbax", "matplotlib.backends.backend_agg"


class Fork(psutil.Process):
    """`server` runs `serve`. The output is a pipe, which a limit on the size of files spares."""

    def __init__(self, server, pipe, arguments, devices, variables):
        os.mkfifo(pipe)
        order = str(pipe), list(map(str, arguments)), devices, variables
        print(json.dumps(order), file=server.stdin, flush=True)
        self.output = pipe.open()
        super().__init__(int(self.output.readline()))

    def ending(self, timeout):
        """Wait for the exit code and the output."""
        self.wait(timeout)
        text, _, code = self.output.read().rpartition("\n")
        return int(code), text

    def close(self):
        if self.is_running():
            self.kill()
        self.output.close()


def serve():
    for name in IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    # A shell that runs the tests in the background has turned Ctrl-C off.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("ready", flush=True)
    watchers = []
    for line in sys.stdin:
        watchers.append(os.fork() or _run_and_watch(*json.loads(line)))
    for watcher in watchers:
        os.waitpid(watcher, 0)


def _run_and_watch(pipe, arguments, devices, variables):
    """Write the command's process id, its output and its exit code. This never returns."""
    output = os.open(pipe, os.O_WRONLY)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    if command := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
        print(f"\n{code}", end="", flush=True)
        os._exit(0)
    print(os.getpid(), flush=True)
    os.environ.update(variables)
    jax.config.update("jax_num_cpu_devices", devices)
    app(arguments)  # It raises SystemExit, so Python ends as it does for a user.
