"""The doctor's probe jobs. Each tries what a job must not manage, and is judged by what really happened."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rvp.core.kinds import Isolation
from rvp.sandbox.findings import Finding
from rvp.sandbox.host import SandboxHost
from rvp.sandbox.ids import FIRST_HOST_ID
from rvp.sandbox.layout import PROBE_PREFIX
from rvp.sandbox.sandbox import Sandbox
from rvp.sandbox.spec import Command, ImageDefaults, Limits, SandboxError, SandboxSpec

MIB = 1024 * 1024
_LIMITS = Limits(
    millicores=2000, memory_bytes=256 * MIB, disk_bytes=4 * MIB, log_bytes=32 * 1024, processes=16
)
_SMALL_MEMORY_BYTES = 96 * MIB
_SLOW_MILLICORES = 400
_SPIN_S = 0.4
_CPU_SLACK_MS = 80  # A quota is granted a period at a time, and a window may touch two more periods.

_CAPABILITY_BITS = 0x4FB  # Those of oci.CAPABILITIES.
_OWN_VARIABLES = {"HOME", "HOSTNAME", "OLDPWD", "PATH", "PWD", "SHLVL", "_"}
# Under gVisor, fuse and net/tun are its own emulations.
_OWN_DEVICES = {"full", "fuse", "null", "ptmx", "random", "tty", "tun", "urandom", "zero"}

_UPDATE = "Update the kernel and the runtime (runc or runsc), and run the agent on the host itself."
_CGROUPS = "Boot with the cpu, memory and pids cgroup controllers on, and run the agent on the host itself."

# Prints one `name: value` line for each fact. $1 is a file that exists on the host.
_SURVEY = r"""
tried() { name=$1; shift; if "$@" >/dev/null 2>&1; then echo "$name: done"; else echo "$name: refused"; fi; }
echo processes: /proc/[0-9]*
tried host-file test -e "$1"
tried write-image touch /bin/written /outputs/written
tried user-namespace unshare -U true
tried mknod mknod /tmp/null c 1 3
grep -E '^(CapBnd|Seccomp):' /proc/self/status
setpriv --dump | grep no_new_privs
echo variables: $(env | cut -d= -f1)
echo devices: $(find /dev -type b -o -type c)
echo interfaces: $(ip -o link | awk -F': ' '/[<,]UP[,>]/ { print $2 }')
tried disk-within dd if=/dev/zero of=/tmp/fill bs=1M count=1
tried disk-beyond dd if=/dev/zero of=/outputs/fill bs=1M count=5
tried forks sh -c 'for n in $(seq 20); do sleep 600 & done'
echo surveyed: all
printf '%0999999d\n' 0
"""


@dataclass(frozen=True)
class Prober:
    host: SandboxHost
    isolation: Isolation
    rootfs: Path

    async def survey(self) -> list[Finding]:
        async with self._job(_SURVEY, _LIMITS, str(self.rootfs)) as sandbox:
            exit = await sandbox.wait()
            outputs, _ = await sandbox.read_output(0, 2 * MIB)
            text = b"".join(output.data for output in outputs).decode(errors="replace")
            seen = {
                name: value.strip() for name, _, value in (line.partition(":") for line in text.split("\n"))
            }
            if "surveyed" not in seen:
                raise SandboxError(
                    f"The probe job ended early with status {exit.code}: {' '.join(text[-200:].split())}. "
                    "Check that busybox is the static build (busybox-static)."
                )
            owner = (sandbox.outputs / "written").lstat().st_uid
        return [*self._judge_isolation(seen, owner), *self._judge_limits(seen, len(text))]

    async def memory(self) -> list[Finding]:
        hog = f"dd if=/dev/zero of=/dev/null count=1 bs={2 * _SMALL_MEMORY_BYTES}"
        async with self._job(hog, replace(_LIMITS, memory_bytes=_SMALL_MEMORY_BYTES)) as sandbox:
            exit = await sandbox.wait()
        detail = f"a job that took twice its memory ended with status {exit.code}"
        return [self._finding("Memory is limited", exit.out_of_memory, detail, _CGROUPS)]

    async def cpu(self) -> list[Finding]:
        spin = "while :; do :; done & echo spinning; sleep 120"  # It ends even if the agent is killed.
        async with self._job(spin, replace(_LIMITS, millicores=_SLOW_MILLICORES)) as sandbox:
            await sandbox.wait_output(0)
            began_s, before_ms = time.monotonic(), sandbox.usage().cpu_ms
            await asyncio.sleep(_SPIN_S)
            used_ms = sandbox.usage().cpu_ms - before_ms
            window_s = time.monotonic() - began_s
        # A busy machine only lowers the use, so it cannot fail this. A meter at zero has missed the job.
        held = before_ms > 0 and used_ms <= window_s * _SLOW_MILLICORES + _CPU_SLACK_MS
        detail = (
            f"a job with {_SLOW_MILLICORES / 1000} of a core used {used_ms} ms in {window_s * 1000:.0f} ms"
        )
        return [self._finding("CPU is limited", held, detail, _CGROUPS)]

    def _judge_isolation(self, seen: dict[str, str], owner: int) -> list[Finding]:
        def saw(*names: str) -> str:
            return "; ".join(f"{name}: {seen.get(name, 'unknown')[:200]}" for name in names)

        def words(name: str) -> set[str]:
            return {Path(word).name for word in seen.get(name, "").split()}

        image_changed = (self.rootfs / "bin/written").exists()
        checks = {
            "The host's files are out of reach": (seen.get("host-file") == "refused", saw("host-file")),
            "Nothing is left for the next job": (
                seen.get("write-image") == "done" and not image_changed,
                f"{saw('write-image')}; the shared image {'changed' if image_changed else 'is unchanged'}",
            ),
            "Root in the job is nobody on the host": (
                owner >= FIRST_HOST_ID,
                f"its files belong to uid {owner}",
            ),
            "The host's processes are hidden": (words("processes") == {"1"}, saw("processes")),
            "The host's variables are hidden": (
                {"PATH"} <= words("variables") <= _OWN_VARIABLES,
                saw("variables"),
            ),
            "The host's devices are hidden": (
                {"null"} <= words("devices") <= _OWN_DEVICES and seen.get("mknod") == "refused",
                saw("devices", "mknod"),
            ),
            "System calls are filtered": (
                seen.get("Seccomp") == "2" and seen.get("user-namespace") == "refused",
                saw("Seccomp", "user-namespace"),
            ),
            "The job gains no privileges": (
                seen.get("no_new_privs") == "1" and not int(seen.get("CapBnd", "-1"), 16) & ~_CAPABILITY_BITS,
                saw("no_new_privs", "CapBnd"),
            ),
            "A job without a network has only loopback": (words("interfaces") == {"lo"}, saw("interfaces")),
        }
        return [
            self._finding(guarantee, held, detail, _UPDATE) for guarantee, (held, detail) in checks.items()
        ]

    def _judge_limits(self, seen: dict[str, str], log_bytes: int) -> list[Finding]:
        within, beyond, forks = seen.get("disk-within"), seen.get("disk-beyond"), seen.get("forks")
        return [
            self._finding(
                "Disk is limited",
                (within, beyond) == ("done", "refused"),
                f"a write within the limit: {within}; one beyond it: {beyond}",
                "Free some disk space, and check that loop devices work (`losetup -f`).",
            ),
            self._finding(
                "Processes are limited", forks == "refused", f"forks beyond the limit: {forks}", _CGROUPS
            ),
            self._finding(
                "The log is limited",
                log_bytes <= _LIMITS.log_bytes,
                f"{log_bytes} bytes were kept of a million",
                "Install conmon 2.1.3 or newer.",
            ),
        ]

    def _finding(self, guarantee: str, held: bool, detail: str, remedy: str) -> Finding:
        return Finding(self.isolation, guarantee, held, detail, "" if held else remedy)

    @asynccontextmanager
    async def _job(self, script: str, limits: Limits, *arguments: str) -> AsyncIterator[Sandbox]:
        command = Command(args=("sh", "-c", script, "probe", *arguments))
        name = PROBE_PREFIX + secrets.token_hex(6)
        sandbox = await self.host.start(
            SandboxSpec(name, self.isolation, self.rootfs, ImageDefaults(), command, limits)
        )
        try:
            yield sandbox
        finally:
            await sandbox.destroy()
