"""The ranks' processes, under an MPS daemon of their own, so that ending them also ends a kernel that hangs."""

import select
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

START_SECONDS = 300


class Refused(Exception):
    """Every rank raised an exception, and the team can go on."""


class Broken(Exception):
    """Some rank hangs, ended or failed alone, and the team must be replaced."""


class Team:
    def __init__(self, ranks: int, device: str, env: dict[str, str]):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes: dict[int, Connection] = {}
        run = [sys.executable, "-m", "shoal", "run", f"--ranks={ranks}", "--grace=1s", *["--mps"] * (device == "cuda")]
        rank = [sys.executable, str(Path(__file__).with_name("rank.py")), self._folder.name, device]
        with socket.create_server(f"{self._folder.name}/referee", family=socket.AF_UNIX) as server:
            self._launcher = subprocess.Popen([*run, "--", *rank], env=env, stdout=sys.stderr)
            deadline = time.monotonic() + START_SECONDS
            while len(self._pipes) < ranks:
                if select.select([server], [], [], 0.1)[0]:
                    pipe = Connection(server.accept()[0].detach())
                    self._pipes[pipe.recv()] = pipe
                elif self._launcher.poll() is not None or time.monotonic() > deadline:
                    self.close()
                    raise SystemExit("the ranks did not start; their error is above")

    def ask(self, ranks: int, seconds: float, method: str, *arguments: object) -> list[Any]:
        """Returns the answers of the first ranks."""
        pipes, answers, deadline = [self._pipes[rank] for rank in range(ranks)], [], time.monotonic() + seconds
        try:
            for pipe in pipes:
                pipe.send((method, arguments))
            for pipe in pipes:
                if not wait([pipe], max(0, deadline - time.monotonic())):
                    raise Broken(f"no answer in {seconds:g} s")
                answers.append(pipe.recv())
        except (EOFError, ConnectionError):
            raise Broken("a rank ended") from None
        if errors := [answer for answer in answers if isinstance(answer, Exception)]:
            raise (Refused if len(errors) == ranks else Broken)(str(errors[0]))
        return answers

    def close(self) -> None:
        for pipe in self._pipes.values():
            pipe.close()
        try:
            self._launcher.wait(2)
        except subprocess.TimeoutExpired:
            self._launcher.terminate()
            self._launcher.wait()
        self._folder.cleanup()
