#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "platform.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>

#define HUGE_PAGE ((size_t)2 << 20)

static void *map_anonymous(size_t size) {
    void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return address == MAP_FAILED ? NULL : address;
}

void *platform_map(size_t size) {
#ifdef MADV_HUGEPAGE
    /* Transposes touch many pages at once, and only aligned ranges get huge ones. */
    if (size >= HUGE_PAGE) {
        char *wide = map_anonymous(size + HUGE_PAGE);
        if (!wide) return NULL;
        size_t head = -(uintptr_t)wide % HUGE_PAGE;
        if (head) munmap(wide, head);
        munmap(wide + head + size, HUGE_PAGE - head);
        madvise(wide + head, size, MADV_HUGEPAGE);
        return wide + head;
    }
#endif
    return map_anonymous(size);
}

void platform_unmap(void *address, size_t size) { munmap(address, size); }

int platform_start_thread(void *(*body)(void *), void *argument) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_detach(thread);
    return error;
}

int64_t platform_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void platform_yield(void) { sched_yield(); }
