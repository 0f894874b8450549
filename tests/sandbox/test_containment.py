"""A probe job for each thing that a job must not see or do, and a control in which the probe succeeds."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from rvp.core.kinds import Isolation
from rvp.sandbox import ids
from rvp.sandbox.cgroups import Cgroup
from rvp.sandbox.layout import Layout
from rvp.sandbox.spec import SandboxError
from tests.support.sandboxes import job, run, sandbox_host, until_printed


def unconfined(rootfs: Path, script: str) -> subprocess.CompletedProcess[str]:
    """The probe as a plain subprocess of the host."""
    return subprocess.run([rootfs / "bin/sh", "-c", script], capture_output=True, text=True)


async def test_a_file_of_the_host_is_out_of_reach(host, tier, rootfs, tmp_path):
    secret = tmp_path / "diary"
    secret.write_text("private")
    (rootfs / "link").symlink_to(secret)
    probe = f"cat {secret}; cat /../..{secret}; cat /proc/1/root{secret}"
    assert (await run(host, job(rootfs, tier, f"{probe}; cat /link; true"))).text == ""
    assert unconfined(rootfs, probe).stdout.startswith("privateprivate")


async def test_the_path_of_the_owners_folder_is_not_shown(host, tier, rootfs, tmp_path):
    mounts = (await run(host, job(rootfs, tier, "cat /proc/self/mountinfo /proc/self/cgroup"))).text
    assert "/outputs" in mounts
    assert tmp_path.name not in mounts


async def test_the_hosts_processes_are_hidden(host, tier, rootfs):
    probe = "echo /proc/[0-9]*"
    assert (await run(host, job(rootfs, tier, probe))).text == "/proc/1"
    assert f"/proc/{os.getpid()}" in unconfined(rootfs, probe).stdout.split()


async def test_the_hosts_variables_are_hidden(host, tier, rootfs, monkeypatch):
    monkeypatch.setenv("OWNERS_TOKEN", "private")
    probe = "cat /proc/self/environ /proc/$$/environ"
    assert "private" not in (await run(host, job(rootfs, tier, probe))).text
    assert "private" in unconfined(rootfs, probe).stdout


async def test_the_renters_variables_reach_no_program_of_the_host(host, tier, rootfs, root):
    script = "echo $MARK; exec env -i sleep 600"
    sandbox = await host.start(job(rootfs, tier, script, env={"MARK": "renters-own"}))
    await until_printed(sandbox, b"renters-own")
    name = Layout(root).place(sandbox.id).name
    pids = Cgroup(f"{name}.monitor").pids() | (Cgroup(name).pids() if tier is Isolation.GVISOR else set())
    assert pids
    for pid in pids:
        for file in ("environ", "cmdline"):
            with suppress(FileNotFoundError, ProcessLookupError):
                assert b"renters-own" not in Path(f"/proc/{pid}/{file}").read_bytes()


async def test_the_hosts_sockets_are_out_of_reach(host, tier, rootfs):
    name = f"rvp-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(f"\0{name}")
        port = server.getsockname()[1]
        probe = f"grep -o {name} /proc/net/unix; nc 127.0.0.1 {port} -e true && echo connected; true"
        assert (await run(host, job(rootfs, tier, probe))).text == ""
        assert unconfined(rootfs, probe).stdout.split() == [name, "connected"]


async def test_a_job_without_a_network_has_a_working_loopback_and_its_own_name(host, tier, rootfs):
    script = """
        echo served >/tmp/page; httpd -h /tmp -p 80
        wget -qO- http://localhost/page "http://$(hostname)/page"
        ip -o link | awk -F': ' '/[<,]UP[,>]/ { print $2 }'
    """
    assert (await run(host, job(rootfs, tier, script, user="app"))).text.split() == ["served", "served", "lo"]


async def test_the_hosts_devices_are_hidden(host, tier, rootfs):
    probe = "find /dev -type b; find /sys/block/ /sys/class/ -maxdepth 2 -name 'loop*'; true"
    assert (await run(host, job(rootfs, tier, probe))).text == ""
    assert {"dev", "sys"} == {Path(line).parts[1] for line in unconfined(rootfs, probe).stdout.split()}


async def test_a_device_node_in_the_image_is_dead_and_none_can_be_made(host, tier, rootfs, tmp_path):
    os.mknod(rootfs / "zero", 0o20666, os.makedev(1, 5))
    probe = "head -c1 {0}zero | wc -c; mknod {0}null c 1 3 && echo made; true"
    assert (await run(host, job(rootfs, tier, probe.format("/")))).text == "0"
    assert unconfined(rootfs, probe.format(f"'{rootfs}'/")).stdout.split() == ["1", "made"]


async def test_root_in_each_job_is_a_different_nobody_on_the_host(host, tier, rootfs, tmp_path):
    script = "touch /outputs/file; echo $(id -u) $(stat -c %u /bin/busybox) ready; sleep 600"
    async with sandbox_host(tmp_path / "another agent") as neighbour:
        owners = []
        for agent in (host, host, neighbour):
            sandbox = await agent.start(job(rootfs, tier, script))
            await until_printed(sandbox, b"0 0 ready")
            owner = (sandbox.outputs / "file").stat().st_uid
            owners.append(owner)
            if tier is Isolation.CONTAINER:
                pid = min(Cgroup(Layout(agent.root).place(sandbox.id).name).pids())
                assert Path(f"/proc/{pid}").stat().st_uid == owner
    owners.sort()
    assert owners[0] >= ids.FIRST_HOST_ID
    assert min(owners[1] - owners[0], owners[2] - owners[1]) >= ids.RANGE_SIZE


def test_id_ranges_avoid_those_delegated_to_the_hosts_users(tmp_path, monkeypatch):
    monkeypatch.setattr(ids, "CLAIMS_DIR", tmp_path / "claims")
    subuid = tmp_path / "subuid"
    last = ids.FIRST_HOST_ID + (ids.MAX_RANGES - 1) * ids.RANGE_SIZE
    subuid.write_text(f"# comment\nalice:100000:{last - 100000 - 1}\n")
    assert ids.claim_range("first", [subuid]) == last
    with pytest.raises(SandboxError, match="No range of user ids"):
        ids.claim_range("second", [subuid])
    ids.release_range("first")
    assert ids.claim_range("second", [subuid]) == last


async def test_system_calls_off_the_list_are_refused(host, tier, rootfs, weakened):
    source = Path(__file__).with_name("syscalls.c")
    subprocess.run(["gcc", "-static", "-pthread", "-o", rootfs / "bin/syscalls", source], check=True)

    async def allowed() -> set[str]:
        lines = (await run(host, job(rootfs, tier, "syscalls"))).text.splitlines()
        return {line.split()[0] for line in lines if line.endswith(" ok")}

    harmless = {"thread", "unlisted_call_is_enosys", "debugger"}
    forbidden = {f"user_namespace_by_{call}" for call in ("unshare", "clone", "clone3")} | {"device_events"}
    if tier is Isolation.CONTAINER:
        harmless.add("filter_tracer")
        forbidden |= {"executable_data", "higher_disk_priority"}
    else:
        forbidden.add("filter_tracer")
    assert await allowed() == harmless
    with weakened(lambda config: config["linux"].pop("seccomp")):
        assert await allowed() >= forbidden


async def test_a_job_gains_no_privileges(host, tier, rootfs, weakened):
    (rootfs / "bin/busybox").chmod(0o4755)
    probe = "setpriv --dump | grep -E '^(euid|no_new_privs)'; grep CapEff /proc/self/status"
    seen = (await run(host, job(rootfs, tier, probe, user="app"))).text.split()
    assert seen == ["euid:", "1000", "no_new_privs:", "1", "CapEff:", "0000000000000000"]
    if tier is Isolation.CONTAINER:  # gVisor has no set-user-id at all.
        with weakened(lambda config: config["process"].update(noNewPrivileges=False)):
            assert "no_new_privs: 0" in (await run(host, job(rootfs, tier, probe, user="app"))).text


async def test_root_has_few_capabilities(host, tier, rootfs, weakened):
    def grant(config):
        config["linux"].pop("seccomp")
        for held in config["process"]["capabilities"].values():
            held += [name for name in ("CAP_SYS_ADMIN", "CAP_SYS_CHROOT") if name not in held]

    probe = "hostname other && echo renamed; chroot / true && echo chrooted; true"
    with weakened(lambda config: config["linux"].pop("seccomp")):
        assert (await run(host, job(rootfs, tier, probe))).text == ""
    with weakened(grant):
        assert (await run(host, job(rootfs, tier, probe))).text.split() == ["renamed", "chrooted"]


async def test_what_the_hosts_kernel_tells_about_the_machine_is_masked(host, rootfs, weakened):
    probe = job(rootfs, Isolation.CONTAINER, "cat /proc/partitions /proc/diskstats /proc/interrupts")
    assert (await run(host, probe)).text == ""
    with weakened(lambda config: config["linux"].pop("maskedPaths")):
        assert "loop" in (await run(host, probe)).text


async def test_nothing_of_one_job_is_left_for_the_next(host, tier, rootfs):
    write = "for folder in / /bin /tmp /outputs /checkpoint /dev/shm; do touch $folder/left; done; rm /bin/ls"
    look = "find / -name left ! -path '/proc/*' | wc -l; test -e /bin/ls && echo ls; true"
    assert (await run(host, job(rootfs, tier, f"{write}; {look}"))).text == "6"
    assert (await run(host, job(rootfs, tier, look))).text.split() == ["0", "ls"]
    assert not list(rootfs.rglob("left"))


async def test_the_folders_that_the_agent_collects_cannot_become_links(host, tier, rootfs):
    probe = "for folder in /outputs /checkpoint /root; do rmdir $folder && echo $folder; done"
    assert (await run(host, job(rootfs, tier, probe))).text == "/root"
