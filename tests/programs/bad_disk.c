// Preloaded, this gives gradtape's writer thread a disk that is slow, fills up, or is being written to when the job dies.
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? atol(text) : 0;
}

ssize_t write(int file, const void *bytes, size_t count) {
    static long written;
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    if (strcmp(thread, "gradtape-writer") == 0) {
        long full = setting("DISK_FULL_AT"), killed = setting("DISK_KILLS_AT"), speed = setting("DISK_BYTES_A_SECOND");
        if (full && written >= full) return errno = ENOSPC, -1;
        if (full && written + (long)count > full) count = full - written;
        written += count;
        if (killed && written > killed) kill(getpid(), SIGKILL);
        if (speed) usleep(count * 1000000 / speed);
    }
    return syscall(SYS_write, file, bytes, count);
}

int fsync(int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (setting("DISK_TELLS_OF_SYNCS") && readlink(link, path, sizeof path - 1) > 0) dprintf(2, "synced %s\n", path);
    return syscall(SYS_fsync, file);
}
