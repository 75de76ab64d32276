/* All that the C core asks of the operating system. It needs POSIX, and anonymous mappings. */
#ifndef NDLAYOUT_PLATFORM_H
#define NDLAYOUT_PLATFORM_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

/* Zeroed, page-aligned memory, or NULL. Give it back with the same size. */
void *platform_map(size_t size);
void platform_unmap(void *address, size_t size);

/* Starts a detached thread that receives no signals. Returns 0 on success. */
int platform_start_thread(void *(*body)(void *), void *argument);

/* Has `handler` called in every forked child. Returns 0 on success. */
int platform_after_fork(void (*handler)(void));

/* A lock with one condition. Waiting and waking need the lock. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} Monitor;

void platform_monitor_init(Monitor *monitor);
void platform_lock(Monitor *monitor);
void platform_unlock(Monitor *monitor);
void platform_wait(Monitor *monitor);
void platform_wake_all(Monitor *monitor);

int64_t platform_nanoseconds(void);
void platform_yield(void);

/* Tells the CPU that this is a spin loop. */
static inline void platform_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
