/* The worker pool without Python, for the sanitizers: concurrent callers with changing thread
   counts, forks in the middle of their jobs, and an exit in the middle of one. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "workers.h"

#define CALLERS 4
#define JOBS 20000
#define FORKS 100
#define MOST_CHUNKS 64

/* ThreadSanitizer cannot start threads in the child of a threaded process. */
#ifdef STRESS_WITHOUT_FORK
#undef FORKS
#define FORKS 0
#endif

static atomic_long jobs_done, chunks_by_workers;
static _Thread_local int is_caller;

static void fail(const char *what) {
    fprintf(stderr, "pool stress: %s\n", what);
    abort();
}

static void nap(long nanoseconds) { nanosleep(&(struct timespec){0, nanoseconds}, NULL); }

/* A plain write, so that a chunk run twice, or after its job has returned, is a race. */
static void count(const void *context, int64_t first, int64_t end, int seat) {
    int *const *counts = context;
    if (is_caller != (seat == 0)) fail("only the caller has seat 0");
    for (volatile int spin = 0; spin < 500; spin++) continue;
    for (int64_t chunk = first; chunk < end; chunk++) (*counts)[chunk]++;
    if (!is_caller) atomic_fetch_add_explicit(&chunks_by_workers, end - first, memory_order_relaxed);
}

static void one_job(unsigned *seed) {
    int chunks = 1 + rand_r(seed) % MOST_CHUNKS, threads = 1 + rand_r(seed) % 8;
    int counts[MOST_CHUNKS] = {0}, *context = counts;
    workers_run(count, &context, chunks, threads);
    for (int chunk = 0; chunk < MOST_CHUNKS; chunk++)
        if (counts[chunk] != (chunk < chunks)) fail("a chunk did not run exactly once");
    if (rand_r(seed) % 8 == 0) nap(rand_r(seed) % 200000); /* the workers may fall asleep */
}

static void *call_forever(void *argument) {
    unsigned seed = (unsigned)(uintptr_t)argument;
    is_caller = 1;
    for (;;) {
        one_job(&seed);
        atomic_fetch_add_explicit(&jobs_done, 1, memory_order_relaxed);
    }
    return NULL;
}

int main(void) {
    alarm(120); /* a deadlock fails */
    is_caller = 1;
    if (workers_init()) fail("workers_init failed");
    for (uintptr_t seed = 1; seed <= CALLERS; seed++) {
        pthread_t caller;
        if (pthread_create(&caller, NULL, call_forever, (void *)seed)) fail("no thread");
        pthread_detach(caller);
    }
    /* By then every worker has started, so no fork copies a sanitizer's own lock held. */
    while (jobs_done < JOBS) nap(1000000);

    for (unsigned seed = 1; seed <= FORKS; seed++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            for (int job = 0; job < 20; job++) one_job(&seed);
            _exit(0);
        }
        int status;
        if (child < 0 || waitpid(child, &status, 0) < 0 || status) fail("a forked child failed");
    }
    if (!chunks_by_workers) fail("no worker ever ran");
    printf("pool stress: %ld jobs, %ld chunks on workers, %d forks\n", jobs_done,
           chunks_by_workers, FORKS);
    return 0;
}
