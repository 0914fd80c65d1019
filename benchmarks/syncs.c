/* Preloaded, this makes each sync take EXTRA_NS longer. Built without EXTRA_NS, it skips them. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int sync_by(long call, int descriptor) {
#ifdef EXTRA_NS
    struct timespec left = {.tv_nsec = EXTRA_NS};
    prctl(PR_SET_TIMERSLACK, 1UL); /* or the kernel may add 50 us to the sleep */
    while (clock_nanosleep(CLOCK_MONOTONIC, 0, &left, &left) == EINTR) {
    }
    return syscall(call, descriptor);
#else
    return 0;
#endif
}

int fsync(int descriptor) { return sync_by(SYS_fsync, descriptor); }

int fdatasync(int descriptor) { return sync_by(SYS_fdatasync, descriptor); }
