"""An in-memory StoragePath, and a scheduler that switches jobs at every call."""

import threading
from dataclasses import dataclass

SEMANTICS = ("posix", "delete-then-rename", "object-store")


class JobKilled(BaseException):
    """Raised by every file-system call of a killed job, so its cleanup has no effect."""


class Job(threading.Thread):
    """Runs `function` one file-system call at a time."""

    def __init__(self, function):
        super().__init__(daemon=True)
        self.function, self.error = function, None
        self.is_killed = self.is_done = False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self._resumed.acquire()
        try:
            self.function()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._paused.release()

    def run_step(self):
        self._resumed.release()
        assert self._paused.acquire(timeout=60)

    def pause(self):
        if not self.is_killed:
            self._paused.release()
            self._resumed.acquire()
        if self.is_killed:
            raise JobKilled


class MemoryFileSystem:
    """Directories are implicit. Deleting or listing a directory tree is never atomic."""

    def __init__(self, semantics):
        self.semantics = semantics
        self.files = {}
        self.call_count = 0
        self.on_change = lambda: None

    def begin_call(self):
        if isinstance(job := threading.current_thread(), Job):
            job.pause()
        self.call_count += 1

    def find_files(self, directory):
        prefix = f"{directory}/"
        return sorted(path.removeprefix(prefix) for path in self.files if path.startswith(prefix))

    def put(self, path, content):
        self.begin_call()
        self.files[path] = content
        self.on_change()

    def remove(self, path):
        self.begin_call()
        self.files.pop(path, None)
        self.on_change()

    def rename(self, source, target):
        self.begin_call()
        if source not in self.files:
            raise FileNotFoundError(source)
        if target in self.files and self.semantics != "posix":
            raise FileExistsError(target)
        self.files[target] = self.files[source]
        if self.semantics != "object-store":
            del self.files[source]
        self.on_change()
        if self.semantics == "object-store":
            self.remove(source)


@dataclass(frozen=True)
class MemoryPath:
    system: MemoryFileSystem
    path: str

    def __truediv__(self, name):
        return MemoryPath(self.system, f"{self.path}/{name}")

    def __str__(self):
        return self.path

    @property
    def is_object_store(self):
        return self.system.semantics == "object-store"

    def is_file(self):
        self.system.begin_call()
        return self.path in self.system.files

    def exists(self):
        return self.is_file() or bool(self.system.find_files(self.path))

    def is_dir(self):
        return bool(self.list_files())

    def list_files(self):
        self.system.begin_call()
        return self.system.find_files(self.path)

    def list_names(self):
        return sorted({name.partition("/")[0] for name in self.list_files()})

    def read_bytes(self):
        if not self.is_file():
            raise FileNotFoundError(self.path)
        return self.system.files[self.path]

    def write_bytes(self, data):
        if self.system.semantics == "delete-then-rename":
            self.system.remove(self.path)
        self.system.put(self.path, data)

    def replace(self, target):
        if self.system.semantics != "posix":
            self.system.remove(target.path)
        self.system.rename(self.path, target.path)

    def move_files(self, names, target):
        for name in names:
            self.system.rename((self / name).path, (target / name).path)

    def delete(self):
        self.system.remove(self.path)
        for name in self.system.find_files(self.path):
            self.system.remove((self / name).path)

    def delete_if_empty(self):
        self.system.begin_call()
