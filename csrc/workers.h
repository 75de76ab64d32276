/* The worker pool. Nothing here touches Python. */
#ifndef NDLAYOUT_WORKERS_H
#define NDLAYOUT_WORKERS_H

#include <stdint.h>

#define WORKERS_MAX_THREADS 256

/* `seat` numbers the thread within this job, from 0. */
typedef void (*ChunkFunction)(const void *context, int64_t chunk, int seat);

/* An OpenMP runtime's GOMP_parallel. */
typedef void (*Team)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);

/* Call once. Returns 0 on success. */
int workers_init(void);

/* Runs every chunk in [0, chunks) once, on at most `threads` threads, the caller among them.
   All compute in the caller's floating-point mode. Returns when all are done. */
void workers_run(ChunkFunction function, const void *context, int64_t chunks, int threads);

/* This thread's later jobs run on its OpenMP team, whose threads would otherwise spin beside the
   pool's; or with NULL, on the pool. Returns the earlier choice. */
Team workers_use_team(Team team);

#endif
