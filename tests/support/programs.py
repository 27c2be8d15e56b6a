"""Installs the programs that tests need and that pip cannot provide, on first use.

They go into the virtual environment, from conda-forge. `conftest.py` calls these functions after
collection, so that no installation counts against a test's timeout. As a script, it installs all.
"""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

INSTALL_DIRECTORY = Path(sys.prefix, "test-programs")


def install_concurrently(installers):
    """Call each of `installers` on a thread of its own, and raise the first error."""
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(install) for install in installers]
    for future in futures:
        future.result()


def install_postgresql():
    """Return the installation prefix, as the functions for the other servers do."""
    # Under root the server runs as `nobody`, who may be unable to enter the virtual environment.
    parent = Path("/var/cache/nbcheckpoint-tests") if os.geteuid() == 0 else INSTALL_DIRECTORY
    return _install_environment(parent / "postgresql", ["postgresql>=18"])


def install_redis():
    return _install_environment(INSTALL_DIRECTORY / "redis", ["redis-server>=8"])


def install_redis_7():
    """Install Redis 7.0, which rejects more commands than later versions when it is full."""
    return _install_environment(INSTALL_DIRECTORY / "redis7", ["redis-server=7.0"])


def install_dynalite():
    prefix = INSTALL_DIRECTORY / "dynalite"
    with _lock_installation(prefix):
        if not (prefix / "bin/dynalite").exists():
            command = ["npm", "install", "--global", f"--prefix={prefix}", "--ignore-scripts"]
            _run_command([*command, "dynalite@4"], install_azurite())  # That has Node.js.
    return prefix


def install_minio():
    return _install_environment(INSTALL_DIRECTORY / "minio", ["minio-server"])


def install_azurite():
    command = ["npm", "install", "--global", "--prefix=.", "--ignore-scripts", "azurite@3"]
    return _install_environment(INSTALL_DIRECTORY / "azurite", ["nodejs=26"], command)


def install_servers():
    install_postgresql()
    install_redis()
    install_redis_7()
    install_minio()
    install_azurite()
    install_dynalite()


def install_h5py():
    """Build h5py, which has no wheel for Python 3.15, and install Keras, which requires it."""
    with _lock_installation(INSTALL_DIRECTORY / "h5py"):
        if find_spec("h5py") and find_spec("keras"):
            return
        prefix = _install_environment(INSTALL_DIRECTORY / "hdf5", ["hdf5 * nompi*", "gcc"])
        # Compiler optimization would take most of the build time.
        variables = {"HDF5_DIR": str(prefix), "CC": "gcc", "CFLAGS": "-O0 -g0"}
        command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--no-compile"]
        _run_command([*command, "h5py>=3.16", "keras>=3.16"], prefix, variables)


def install_chromium():
    """Return the path of the browser's executable, or None for Playwright's own build."""
    prefix = INSTALL_DIRECTORY / "chromium"
    with _lock_installation(prefix):
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        if path := path or shutil.which("google-chrome"):
            return path
        if os.geteuid() == 0 and platform.freedesktop_os_release()["ID"] == "debian":
            # Unlike Playwright's download, Debian's package brings its shared libraries.
            _run_command(["apt-get", "update"])
            _run_command(["apt-get", "install", "--yes", "--no-install-recommends", "chromium"])
            return "/usr/bin/chromium"
        os.environ.setdefault("PLAYWRIGHT_BROWSERS_PATH", str(prefix))
        _run_command([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"])
        return None


def _install_environment(prefix, specs, post_install_command=None):
    """Install the conda-forge packages `specs` in `prefix`, unless a previous call completed."""
    marker, description = prefix / ".installed", repr((specs, post_install_command))
    with _lock_installation(prefix):
        if not marker.exists() or marker.read_text() != description:
            shutil.rmtree(prefix, ignore_errors=True)
            # Playwright's synchronous API may be running an event loop in the calling thread.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(asyncio.run, _install_packages(specs, prefix)).result()
            if post_install_command:
                _run_command(post_install_command, prefix)
            marker.write_text(description)
    return prefix


async def _install_packages(specs, prefix):
    import rattler

    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=virtual_packages)
    await rattler.install(records, prefix, show_progress=False)


def _lock_installation(prefix):
    """Exclude other pytest-xdist workers, and other test runs, from `prefix`."""
    prefix.parent.mkdir(exist_ok=True)
    return FileLock(prefix.with_suffix(".lock"))


def _run_command(command, prefix=None, variables=None):
    """Run `command`; with `prefix`, in that directory and with its executables first on PATH."""
    environment = os.environ | (variables or {})
    if prefix:
        environment["PATH"] = f"{prefix / 'bin'}{os.pathsep}{environment['PATH']}"
    result = subprocess.run(command, cwd=prefix, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(
            f"{command} exited with status {result.returncode}, so a test dependency is missing. "
            f"Fix the error below and run the tests again.\n{result.stdout}{result.stderr}"
        )


if __name__ == "__main__":
    install_concurrently([install_servers, install_h5py, install_chromium])
