"""A file of lines that a thread writes, so that no request waits for a disk."""

import logging
import os
import sys
import threading
from collections.abc import Callable

from radixlib import ConfigError

logger = logging.getLogger("radixlib.serve")

INTERVAL = 0.2  # seconds between two writes
MAX_WAITING_BYTES = 2**26
CLOSE_SECONDS = 5


class LogFile:
    """The file is opened anew for each write, so it can be rotated at any time. `"-"` is standard output.

    Lines that cannot be written wait. Once too many do, later ones are dropped, and `note_of_loss(count)` is written.
    """

    def __init__(self, path: str, note_of_loss: Callable[[int], bytes]) -> None:
        self._path, self._note_of_loss = path, note_of_loss
        try:
            os.close(self._open())
        except OSError as error:
            raise ConfigError(f"the request log {path} cannot be written: {error.strerror}") from None
        self.dropped = 0
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._lines: list[bytes] = []
        self._waiting_bytes = self._noted = 0
        self._is_failing = False
        self._thread = threading.Thread(target=self._keep_writing, name="request log", daemon=True)
        self._thread.start()

    def add(self, line: bytes) -> None:
        with self._lock:
            if self._waiting_bytes + len(line) <= MAX_WAITING_BYTES:
                self._lines.append(line)
                self._waiting_bytes += len(line)
                return
            self.dropped += 1
        if self.dropped == self._noted + 1:
            logger.error("the request log is %d MiB behind, so lines are dropped", MAX_WAITING_BYTES >> 20)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if lost := len(self._lines) + self.dropped - self._noted:
            logger.error("%d line(s) of the request log are lost", lost)

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(INTERVAL)
            try:
                while self._lines or self.dropped > self._noted:
                    self._write_waiting()
                    if not is_last:
                        break
            except OSError as error:
                if not self._is_failing:
                    logger.error("the request log cannot be written, so its lines wait: %s", error.strerror)
                self._is_failing = True

    def _write_waiting(self) -> None:
        descriptor = self._open()
        try:
            if self._ends_in_mid_line(descriptor):  # after a crash, or a full disk
                os.write(descriptor, b"\n")
            self._write_lines(descriptor)
            if (dropped := self.dropped) > self._noted:
                note = self._note_of_loss(dropped - self._noted)
                self._noted = dropped if os.write(descriptor, note) == len(note) else self._noted
        finally:
            os.close(descriptor)
        if self._is_failing:
            logger.info("the request log is written again")
        self._is_failing = False

    def _write_lines(self, descriptor: int) -> None:
        """A line stops waiting once it has been written up to its line feed."""
        lines = self._lines[:]
        data, written = b"".join(lines), 0
        try:
            while written < len(data):
                written += os.write(descriptor, memoryview(data)[written:])
        finally:
            whole = data.rfind(b"\n", 0, written + 1) + 1
            with self._lock:
                del self._lines[: len(lines) - data.count(b"\n", whole)]
                self._waiting_bytes -= whole

    def _open(self) -> int:
        if self._path == "-":
            return os.dup(sys.stdout.fileno())
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)

    def _ends_in_mid_line(self, descriptor: int) -> bool:
        if self._path == "-" or not (size := os.fstat(descriptor).st_size):
            return False
        with open(self._path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), 1, size - 1) not in (b"\n", b"")
