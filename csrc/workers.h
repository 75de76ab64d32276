/* The worker pool. Nothing here touches Python. */
#ifndef NDLAYOUT_WORKERS_H
#define NDLAYOUT_WORKERS_H

#include <stdint.h>

#define WORKERS_MAX_THREADS 256

/* Runs the chunks in [first, end). `seat` numbers the thread within this job, from 0. */
typedef void (*ChunkFunction)(const void *context, int64_t first, int64_t end, int seat);

/* The threads of a library that calls us. */
typedef const struct {
    /* Its OpenMP runtime's GOMP_parallel, or NULL. */
    void (*parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
    int threads;
} *Team;

/* Call once. Returns 0 on success. */
int workers_init(void);

/* Runs every chunk in [0, chunks) once, on at most `threads` threads, the caller among them.
   All compute in the caller's floating-point mode. Returns when all are done. */
void workers_run(ChunkFunction function, const void *context, int64_t chunks, int threads);

/* This thread's later jobs take at most the team's number of threads. Where they can, they run on
   OpenMP's, which would otherwise spin beside the pool's. NULL undoes that. The team is borrowed
   until the next call. Returns the earlier choice. */
Team workers_use_team(Team team);

#endif
