#include "workers.h"

#include <stdatomic.h>
#include <stdbool.h>

#include "platform.h"

/* Long enough to bridge back-to-back calls from Python, short enough to leave a core to others. */
#define SPIN_NANOSECONDS 50000
/* A thread takes one of so many parts of what is left. */
#define PARTS_OF_A_SHARE 6

/* A thread's own range of chunks. Repeated calls find their data in the same core's cache. */
typedef struct {
    _Alignas(64) atomic_int_fast64_t next;
    int64_t end;
} Share;

typedef struct {
    ChunkFunction function;
    const void *context;
    int threads;
    Share *shares;
    FloatMode mode; /* the caller's */
} Job;

static struct {
    Share shares[WORKERS_MAX_THREADS];
    _Atomic(const Job *) job; /* on its caller's stack; NULL once no one may join */
    atomic_uint generation;   /* counts posted jobs */
    atomic_int wanted;        /* threads of the latest job */
    atomic_int inside;        /* workers that may be looking at `job` */
    atomic_int sleepers;
    atomic_bool taken; /* its holder owns `shares` and `started` */
    int started;
    Monitor bed;
} pool;

static PLATFORM_THREAD_LOCAL Team team;
static bool is_forked; /* an OpenMP runtime would wait for the parent's threads for ever */

static void deal(Job *job, Share *shares, int64_t chunks) {
    for (int seat = 0; seat < job->threads; seat++) {
        atomic_store(&shares[seat].next, chunks * seat / job->threads);
        shares[seat].end = chunks * (seat + 1) / job->threads;
    }
    job->shares = shares;
    platform_get_float_mode(&job->mode);
}

/* Finishes this seat's share, then helps with the others'. This is guided self-scheduling: long
   ranges keep a kernel's pipeline full, and the short ones at the end even the threads out. */
static void work(const Job *job, int seat) {
    for (int turn = 0; turn < job->threads; turn++) {
        Share *share = &job->shares[(seat + turn) % job->threads];
        for (int_fast64_t first; (first = atomic_load(&share->next)) < share->end;) {
            int64_t end = first + 1 + (share->end - first) / PARTS_OF_A_SHARE;
            if (atomic_compare_exchange_weak(&share->next, &first, end)) job->function(job->context, first, end, seat);
        }
    }
}

static void await_job(unsigned seen, bool spin) {
    int64_t deadline = platform_nanoseconds() + (spin ? SPIN_NANOSECONDS : 0);
    while (platform_nanoseconds() < deadline) {
        if (atomic_load(&pool.generation) != seen) return;
        platform_pause();
    }
    platform_lock(&pool.bed);
    atomic_fetch_add(&pool.sleepers, 1);
    while (atomic_load(&pool.generation) == seen) platform_wait(&pool.bed);
    atomic_fetch_sub(&pool.sleepers, 1);
    platform_unlock(&pool.bed);
}

static void *worker(void *argument) {
    int seat = (int)(intptr_t)argument;
    for (;;) {
        unsigned seen = atomic_load(&pool.generation);
        bool wanted = seat < atomic_load(&pool.wanted);
        if (wanted) {
            atomic_fetch_add(&pool.inside, 1);
            const Job *job = atomic_load(&pool.job);
            if (job && seat < job->threads) {
                platform_set_float_mode(&job->mode);
                work(job, seat);
            }
            atomic_fetch_sub(&pool.inside, 1);
        }
        await_job(seen, wanted);
    }
    return NULL;
}

typedef struct {
    const Job *job;
    atomic_int seats;
} Visit;

static void guest(void *argument) {
    Visit *visit = argument;
    int seat = atomic_fetch_add(&visit->seats, 1);
    if (seat >= visit->job->threads) return;
    FloatMode mode;
    platform_get_float_mode(&mode);
    platform_set_float_mode(&visit->job->mode);
    work(visit->job, seat);
    platform_set_float_mode(&mode);
}

/* Each calling thread has a team of its own. All of it is asked for, since libgomp ends the
   threads that a smaller team leaves out. */
static void run_on_team(Job *job, int64_t chunks) {
    static PLATFORM_THREAD_LOCAL Share shares[WORKERS_MAX_THREADS];
    deal(job, shares, chunks);
    team->parallel(guest, &(Visit){.job = job}, 0, 0);
}

Team workers_use_team(Team chosen) {
    Team before = team;
    team = chosen;
    return before;
}

/* Also the state of a forked child, which inherits no worker and maybe a held lock. */
static void reset(void) {
    platform_monitor_init(&pool.bed);
    atomic_store(&pool.job, NULL);
    atomic_store(&pool.inside, 0);
    atomic_store(&pool.sleepers, 0);
    atomic_store(&pool.taken, false);
    pool.started = 0;
}

static void after_fork(void) {
    reset();
    is_forked = true;
}

int workers_init(void) {
    reset();
    return platform_after_fork(after_fork);
}

void workers_run(ChunkFunction function, const void *context, int64_t chunks, int threads) {
    if (threads > chunks) threads = (int)chunks;
    if (threads > WORKERS_MAX_THREADS) threads = WORKERS_MAX_THREADS;
    if (team && threads > team->threads) threads = team->threads;
    Job job = {.function = function, .context = context, .threads = threads};
    if (threads > 1 && PLATFORM_HAS_TEAMS && team && team->parallel && !is_forked) {
        run_on_team(&job, chunks);
        return;
    }
    /* While another caller has the workers, this one's own core is all that is free. */
    if (threads <= 1 || atomic_exchange(&pool.taken, true)) {
        function(context, 0, chunks, 0);
        return;
    }

    /* The share of a thread that cannot be started is done by the others. */
    while (pool.started < threads - 1 &&
           platform_start_thread(worker, (void *)(intptr_t)(pool.started + 1)) == 0)
        pool.started++;

    deal(&job, pool.shares, chunks);
    atomic_store(&pool.job, &job);
    atomic_store(&pool.wanted, threads);
    atomic_fetch_add(&pool.generation, 1);
    if (atomic_load(&pool.sleepers)) {
        platform_lock(&pool.bed);
        platform_wake_all(&pool.bed);
        platform_unlock(&pool.bed);
    }
    work(&job, 0);

    /* Every chunk is claimed. Wait for those in progress, but for no worker to wake up. */
    atomic_store(&pool.job, NULL);
    for (unsigned spins = 1; atomic_load(&pool.inside); spins++) {
        if (spins % 256) platform_pause();
        else platform_yield();
    }
    atomic_store(&pool.taken, false);
}
