/* Tries system calls that have no lasting effect, and prints "NAME ok" or "NAME refused" for each. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/personality.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static long child_exits(long pid) {
    if (pid == 0) _exit(0);
    return pid;
}
static void *nothing(void *unused) { return unused; }

static long user_namespace_by_unshare(void) { return unshare(CLONE_NEWUSER); }
static long user_namespace_by_clone(void) { return child_exits(syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0)); }
static long user_namespace_by_clone3(void) {
    uint64_t arguments[8] = {[0] = CLONE_NEWUSER, [4] = SIGCHLD};
    return child_exits(syscall(SYS_clone3, arguments, sizeof arguments));
}
static long device_events(void) { return socket(AF_NETLINK, SOCK_RAW, NETLINK_KOBJECT_UEVENT); }
static long executable_data(void) { return personality(READ_IMPLIES_EXEC); }
static long higher_disk_priority(void) { return syscall(SYS_ioprio_set, 1, 0, 2 << 13); }
static long thread(void) {
    pthread_t id;
    return pthread_create(&id, NULL, nothing, NULL) ? -1 : 0;
}
static long unlisted_call_is_enosys(void) { return syscall(SYS_clone3, NULL, 0) < 0 && errno == ENOSYS ? 0 : -1; }
static long trace_child(long options) {
    pid_t child = fork();
    if (child == 0) for (;;) pause();
    long result = ptrace(PTRACE_SEIZE, child, 0, options);
    kill(child, SIGKILL);
    return result;
}
static long debugger(void) { return trace_child(0); }
static long filter_tracer(void) { return trace_child(PTRACE_O_TRACESECCOMP); }

static void try(const char *name, long (*call)(void)) {
    int status;
    pid_t pid = fork();
    if (pid == 0) _exit(call() < 0);
    waitpid(pid, &status, 0);
    dprintf(1, "%s %s\n", name, status == 0 ? "ok" : "refused");
}
#define TRY(call) try(#call, call)

int main(void) {
    TRY(user_namespace_by_unshare);
    TRY(user_namespace_by_clone);
    TRY(user_namespace_by_clone3);
    TRY(device_events);
    TRY(executable_data);
    TRY(higher_disk_priority);
    TRY(thread);
    TRY(unlisted_call_is_enosys);
    TRY(debugger);
    TRY(filter_tracer);
    return 0;
}
