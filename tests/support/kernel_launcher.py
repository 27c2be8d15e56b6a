"""Starts real kernels by forking a process that has already imported ipykernel.

Imports are most of a kernel's start-up time. The modules that `%load_ext` needs are imported in
advance too, unless the kernel runs other code first. Those that nbcheckpoint imports lazily are not.
"""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache

import psutil
from jupyter_client.provisioning import LocalProvisioner

# The interpreter reads these when it starts, so each combination needs a server of its own.
_STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LANG", "LC_", "TZ", "OMP_")
# Consecutive kernels come from different servers, and so have different hash seeds and addresses.
_server_indexes = itertools.cycle(range(2))

_SERVER_CODE = """
import gc, json, os, signal, sys
del sys.path[0]
import ipykernel.debugger, ipykernel.ipkernel, IPython.core.debugger, IPython.core.magics, sqlite3
from ipykernel.kernelapp import launch_new_instance

for module in sys.argv[1:]:
    __import__(module)
gc.collect()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if pid := os.fork():
        print(pid, flush=True)
        continue
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    arguments, directory, environment = json.loads(line)
    sys.argv[:] = sys.orig_argv[1:] = arguments
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    launch_new_instance()
    break
"""


@cache
def _start_server(_index, startup_variables, modules):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_STARTUP_VARIABLE_PREFIXES)
    }
    seed = {"PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**31))}
    return subprocess.Popen(
        [sys.executable, "-c", _SERVER_CODE, *modules],
        env=inherited | dict(startup_variables) | seed,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


class _ForkedProcess(psutil.Process):
    """The part of `Popen` that a provisioner uses, for a process that is not a child."""

    stdin = stdout = stderr = None

    def poll(self):
        return None if self.is_running() else -signal.SIGKILL

    def send_signal(self, signal_number):
        with suppress(psutil.NoSuchProcess):
            super().send_signal(signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkingProvisioner(LocalProvisioner):
    """A provisioner for ipykernel on a POSIX system."""

    preloaded_modules = ()

    async def launch_kernel(self, cmd, **options):
        environment = options["env"]
        startup_variables = frozenset(
            (name, value)
            for name, value in environment.items()
            if name.startswith(_STARTUP_VARIABLE_PREFIXES) and name != "PYTHONHASHSEED"
        )
        server = _start_server(next(_server_indexes), startup_variables, self.preloaded_modules)
        arguments = cmd[cmd.index("ipykernel_launcher") :]
        print(json.dumps([arguments, options["cwd"], environment]), file=server.stdin, flush=True)
        self.pid = self.pgid = int(server.stdout.readline())
        self.process = _ForkedProcess(self.pid)
        return self.connection_info
