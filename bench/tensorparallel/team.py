"""A contender's ranks, which stay alive and sleep between their turns."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from shapes import Work

PATIENCE_SECONDS, SILENT_SECONDS = 300, 15


class Team:
    def __init__(self, name: str, backend: str, work: Work, launchers: Sequence[Sequence[str]], env: dict[str, str]):
        """Starts a rank behind each launcher's words. The first call of answers waits for them to join."""
        self.name, self._asked = name, "join"
        self._meeting = tempfile.TemporaryDirectory()
        self._ranks: dict[Connection, subprocess.Popen[bytes]] = {}
        for rank, launcher in enumerate(launchers):
            ours, theirs = Pipe()
            command = [*launcher, sys.executable, str(Path(__file__).with_name("worker.py")), str(theirs.fileno())]
            with theirs:
                self._ranks[ours] = subprocess.Popen(
                    command, env=os.environ | env, pass_fds=[theirs.fileno()], stdout=sys.stderr
                )
            ours.send(("join", (backend, f"{self._meeting.name}/store", rank, len(launchers), work)))

    def answers(self) -> list[Any]:
        answers: dict[Any, Any] = {}
        began = time.monotonic()
        while len(answers) < len(self._ranks):
            ready = wait([pipe for pipe in self._ranks if pipe not in answers], SILENT_SECONDS)
            if not ready:
                self._report_wait(time.monotonic() - began)
            for rank, pipe in enumerate(self._ranks):
                try:
                    if pipe in ready:
                        answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise SystemExit(f"{self.name}: rank {rank} ended; its error is above") from None
        return [answers[pipe] for pipe in self._ranks]

    def _report_wait(self, seconds: float) -> None:
        print(f"{self.name}: still in {self._asked} after {seconds:.0f} s", file=sys.stderr)
        if seconds >= PATIENCE_SECONDS:
            for process in self._ranks.values():
                process.send_signal(signal.SIGUSR1)
            raise SystemExit(f"{self.name}: no answer; the ranks' stacks show where they are")

    def ask(self, method: str, *arguments: object) -> list[Any]:
        self._asked = method
        for pipe in self._ranks:
            pipe.send((method, arguments))
        return self.answers()

    def close(self) -> None:
        for pipe in self._ranks:
            pipe.close()
        deadline = time.monotonic() + 10
        for process in self._ranks.values():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._meeting.cleanup()
