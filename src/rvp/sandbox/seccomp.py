"""The system calls that a job may make. Only the machine's native ABI is allowed.

A call that is on no list answers ENOSYS, so that a newer C library falls back to an older call.
"""

import errno
from typing import Any

from rvp.core.kinds import Isolation

_ALLOWED = {
    "files": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
        fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync flock fstat
        fstatfs fsync ftruncate futimesat getcwd getdents getdents64 ioctl lchown link linkat lseek lstat
        mkdir mkdirat mknod mknodat newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64
        pwritev pwritev2 read readahead readlink readlinkat readv rename renameat renameat2 rmdir sendfile
        splice stat statfs statx symlink symlinkat sync sync_file_range syncfs tee truncate umask unlink
        unlinkat utime utimensat utimes write writev
    """,
    "extended attributes": """
        fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr lremovexattr
        lsetxattr removexattr setxattr
    """,
    "waiting for events": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex
        futex_waitv inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy
        io_getevents io_pgetevents io_setup io_submit poll ppoll pselect6 select signalfd signalfd4
    """,
    "memory": """
        brk get_mempolicy madvise mbind membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect
        mremap msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect set_mempolicy
    """,
    "processes": """
        arch_prctl execve execveat exit exit_group fork get_robust_list getpgid getpgrp getpid getppid
        getrlimit getrusage getsid gettid pidfd_open prctl process_vm_readv process_vm_writev
        restart_syscall rseq seccomp set_robust_list set_tid_address setpgid setsid vfork wait4 waitid
    """,
    "scheduling": """
        getcpu getpriority ioprio_get sched_get_priority_max sched_get_priority_min sched_getaffinity
        sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr
        sched_setparam sched_setscheduler sched_yield setpriority
    """,
    "identity": """
        capget capset getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid
        setgroups setregid setresgid setresuid setreuid setuid
    """,
    "signals": """
        kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
        rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack tgkill tkill
    """,
    "time": """
        alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep setitimer time
        timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
        timerfd_settime times
    """,
    "sockets": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
        sendmmsg sendmsg sendto setsockopt shutdown
    """,
    "messages and shared memory": """
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd
        semctl semget semop semtimedop shmat shmctl shmdt shmget
    """,
    "about the system": "getrandom sysinfo uname",
}
# Old enough that "not permitted" is the answer programs expect.
_REFUSED = """
    acct chroot clock_settime delete_module finit_module init_module mount pivot_root reboot setdomainname
    sethostname setns settimeofday swapoff swapon syslog umount2
"""

_NAMESPACE_FLAGS = 0x7E020000  # Every CLONE_NEW* but CLONE_NEWTIME, whose bit clone uses for the exit signal.
_CLONE_NEWTIME = 0x80
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_NETLINK_ROUTE, _NETLINK_AUDIT = 0, 9
_PERSONALITIES = (
    0,
    0x40000,
    0xFFFFFFFF,
)  # Plain Linux, the same without ASLR (for debuggers), and the query.
_IOPRIO_CLASS_MASK, _IOPRIO_CLASS_IDLE = 0xE000, 0x6000
_RLIMIT_CORE, _RLIMIT_COUNT = 4, 16
_PTRACE_SETOPTIONS, _PTRACE_O_TRACESECCOMP = 0x4200, 0x80
_PTRACE_QUERIES = (0x4201, 0x4202, 0x4203, 0x4204, 0x4205)


def seccomp_profile(isolation: Isolation) -> dict[str, Any]:
    """The `linux.seccomp` part of an OCI configuration."""
    rules = [
        _allow(" ".join(_ALLOWED.values())),
        _refuse(_REFUSED, errno.EPERM),
        # clone3 is absent on purpose: its flags are in memory, where a filter cannot see them.
        _allow("clone", _masked(0, _NAMESPACE_FLAGS, 0)),
        _allow("unshare", _masked(0, _NAMESPACE_FLAGS | _CLONE_NEWTIME, 0)),
        *(_allow("socket", _equal(0, family)) for family in (_AF_UNIX, _AF_INET, _AF_INET6)),
        _allow("socket", _equal(0, _AF_NETLINK), _equal(2, _NETLINK_ROUTE)),
        _allow("socketpair", _equal(0, _AF_UNIX)),
        *(_allow("personality", _equal(0, value)) for value in _PERSONALITIES),
        _allow("ioprio_set", _masked(2, _IOPRIO_CLASS_MASK, _IOPRIO_CLASS_IDLE)),
    ]
    # useradd, su and sudo abort unless the audit socket fails as it does on a kernel without auditing.
    audit = (_equal(0, _AF_NETLINK), _equal(2, _NETLINK_AUDIT))
    if isolation is Isolation.CONTAINER:
        rules += [_allow("ptrace"), _refuse("socket", errno.EPROTONOSUPPORT, *audit)]
        rules += _keep_core_limit()
        return {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.ENOSYS, "syscalls": rules}
    # runsc turns every errno into EPERM, on which glibc does not fall back and cannot start a thread.
    # "Ask the tracer" gives ENOSYS when no tracer listens, so ptrace may do all but listen.
    rules += [
        _allow("socket", *audit),  # gVisor is such a kernel.
        _allow("setrlimit prlimit64"),
        _allow("ptrace", {"index": 0, "op": "SCMP_CMP_LT", "value": _PTRACE_SETOPTIONS}),
        _allow("ptrace", _masked(3, _PTRACE_O_TRACESECCOMP, 0)),
        *(_allow("ptrace", _equal(0, request)) for request in _PTRACE_QUERIES),
    ]
    return {"defaultAction": "SCMP_ACT_TRACE", "syscalls": rules}


def _keep_core_limit() -> list[dict[str, Any]]:
    """At any other limit, even 0, a crash would start the host's handler as root.

    A change seems to succeed, since programs that guard secrets abort if they cannot turn dumps off.
    """
    others = [resource for resource in range(_RLIMIT_COUNT) if resource != _RLIMIT_CORE]
    return [
        *(_allow("setrlimit", _equal(0, resource)) for resource in others),
        *(_allow("prlimit64", _equal(1, resource)) for resource in others),
        _allow("prlimit64", _equal(1, _RLIMIT_CORE), _equal(2, 0)),
        _refuse("prlimit64", 0, _equal(1, _RLIMIT_CORE), {"index": 2, "op": "SCMP_CMP_NE", "value": 0}),
        _refuse("setrlimit", 0, _equal(0, _RLIMIT_CORE)),
    ]


def _allow(names: str, *conditions: dict[str, Any]) -> dict[str, Any]:
    return {"names": names.split(), "action": "SCMP_ACT_ALLOW", "args": list(conditions)}


def _refuse(names: str, code: int, *conditions: dict[str, Any]) -> dict[str, Any]:
    return {"names": names.split(), "action": "SCMP_ACT_ERRNO", "errnoRet": code, "args": list(conditions)}


def _equal(index: int, value: int) -> dict[str, Any]:
    return {"index": index, "op": "SCMP_CMP_EQ", "value": value}


def _masked(index: int, mask: int, value: int) -> dict[str, Any]:
    return {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
