/* All that the C core asks of the operating system. It needs Windows, or POSIX with anonymous
   mappings. */
#ifndef NDLAYOUT_PLATFORM_H
#define NDLAYOUT_PLATFORM_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
/* An SRWLOCK and a CONDITION_VARIABLE. <windows.h> has too many macros to be included here. */
typedef struct {
    void *lock, *condition;
} Monitor;
typedef unsigned FloatMode;
#else
#include <fenv.h>
#include <pthread.h>
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} Monitor;
typedef fenv_t FloatMode;
#endif

#ifdef _WIN32
#define PLATFORM_SPLITS_MAPPINGS 0
#else
#define PLATFORM_SPLITS_MAPPINGS 1 /* whether any range of mapped pages can be unmapped by itself */
#endif

/* Whether jobs may run on an OpenMP team. MinGW's thread-local variables would need another DLL. */
#ifdef _WIN32
#define PLATFORM_HAS_TEAMS 0
#define PLATFORM_THREAD_LOCAL
#else
#define PLATFORM_HAS_TEAMS 1
#define PLATFORM_THREAD_LOCAL _Thread_local
#endif

/* Zeroed, page-aligned memory, or NULL. Give it back with the same size. */
void *platform_map(size_t size);
void platform_unmap(void *address, size_t size);

/* An executable copy of `code`, or NULL with `errno` set. Give it back as any other mapping. */
void *platform_map_code(const void *code, size_t size);

/* The address of a function of the C or the maths library, or NULL. */
void *platform_symbol(const char *name);

/* Writes words that are equal only for CPUs that run the same code, and says how many: 0 if the
   system does not tell. */
#define PLATFORM_CPU_WORDS 48
int platform_cpu(uint32_t *words);

/* Starts a detached thread that receives no signals. Returns 0 on success. */
int platform_start_thread(void *(*body)(void *), void *argument);

/* A thread's rounding, and whether it flushes subnormals. */
void platform_get_float_mode(FloatMode *mode);
void platform_set_float_mode(const FloatMode *mode);

/* Has `handler` called in every forked child. Returns 0 on success. */
int platform_after_fork(void (*handler)(void));

/* A monitor is a lock with one condition. Waiting and waking need the lock. */
void platform_monitor_init(Monitor *monitor);
void platform_lock(Monitor *monitor);
void platform_unlock(Monitor *monitor);
void platform_wait(Monitor *monitor);
void platform_wake_all(Monitor *monitor);

int64_t platform_nanoseconds(void);
void platform_yield(void);

/* Tells the CPU that this is a spin loop. */
void platform_pause(void);

#endif
