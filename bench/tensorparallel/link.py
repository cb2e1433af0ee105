"""Two network namespaces, joined by a link whose rate can be changed. They end with this process."""

import shutil
import subprocess
from pathlib import Path

INTERFACE = "fabric"
# An idle link saves up a burst, which then passes at once. A long one would favour short messages.
BURST_SECONDS = 250e-6
LEAST_BURST_BYTES = 4096


class Link:
    def __init__(self) -> None:
        for tool in ("unshare", "nsenter", "ip", "tc"):
            if not shutil.which(tool):
                raise SystemExit(f"{tool} is not on PATH: install util-linux and iproute2")
        self._holders: list[subprocess.Popen[bytes]] = []
        self.launchers: list[list[str]] = []
        self._add_host(["unshare", "--user", "--map-root-user", "--net"])
        self._add_host([*self.launchers[0], "unshare", "--net"])
        self._run(0, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {self._holders[1].pid}")
        for host in range(2):
            self._run(host, f"ip address add 10.78.0.{host + 1}/24 dev {INTERFACE}")
            self._run(host, f"ip link set {INTERFACE} up")
            self._run(host, "ip link set lo up")

    def _add_host(self, unshare: list[str]) -> None:
        holder = subprocess.Popen([*unshare, "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not (holder.stdout and holder.stdout.readline()):
            raise SystemExit("cannot make a network namespace: this needs a system that permits user namespaces")
        self._holders.append(holder)
        self.launchers.append(["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"])

    def _run(self, host: int, command: str) -> None:
        if subprocess.run([*self.launchers[host], *command.split()], check=False).returncode:
            raise SystemExit(f"cannot set up the link: {command} failed")

    def shape(self, megabits: int) -> None:
        """Limits each direction to so many megabits a second."""
        burst = max(LEAST_BURST_BYTES, int(megabits * 1e6 / 8 * BURST_SECONDS))
        for host in range(2):
            self._run(host, f"tc qdisc replace dev {INTERFACE} root tbf rate {megabits}mbit burst {burst} latency 20ms")

    def sent(self) -> int:
        """Returns the bytes that the first host has sent so far."""
        counters = Path(f"/proc/{self._holders[0].pid}/net/dev").read_text().partition(f"{INTERFACE}:")[2]
        return int(counters.split()[8])

    def close(self) -> None:
        for holder in self._holders:
            holder.communicate()
