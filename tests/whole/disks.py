"""Two ways to leave a server no room to write."""

import ctypes
import resource
import shutil
import subprocess
from pathlib import Path

from harness import until

CLONE_NEWNS = 0x20000


class LimitedFiles:
    """No file may grow past a size, so a write that crosses it is cut short. It needs no root."""

    error = "File too large"

    def fill(self, pid: int, room: int) -> None:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))

    def clear(self, pid: int) -> None:
        self.fill(pid, resource.RLIM_INFINITY)


class Tmpfs:
    """A file system that really runs full. Only this thread, and what it starts from now on, sees it."""

    error = "No space left on device"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "a mount namespace takes root"
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)

    def resize(self, size: object) -> bool:
        command = ["mount", "-o", f"remount,size={size}", self.folder]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def fill(self, pid: int, room: int) -> None:
        # It is refused if more is in use by then.
        until(lambda: self.resize(shutil.disk_usage(self.folder).used + room), "a smaller disk")

    def clear(self, pid: int) -> None:
        assert self.resize("50%")


Disk = LimitedFiles | Tmpfs
