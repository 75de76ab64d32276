/* Stands in for libcuda.so.1. Python supplies the driver's functions; here kernels' threads run as
   coroutines, and each of their accesses is checked and logged. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define TAG (1ull << 60) /* on every device address, so that the host crashes if it follows one */
#define MOST_THREADS 1024
#define STACK_BYTES (256 << 10)
#define SHARED_SLOTS 16

typedef uint64_t Word;
typedef int Function(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

/* The driver */

Function *(*find)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, Word flags, int *status) {
    *function = find(name);
    if (status) *status = !*function;
    return 0;
}

/* For exported headers, which link against these. */
#define FORWARD(symbol, name)                                                                    \
    int symbol(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j,   \
               Word k) {                                                                         \
        return find(name)(a, b, c, d, e, f, g, h, i, j, k);                                      \
    }
FORWARD(cuLaunchKernel, "cuLaunchKernel")
FORWARD(cuMemAllocAsync, "cuMemAllocFromPoolAsync")
FORWARD(cuMemFreeAsync, "cuMemFreeAsync")
FORWARD(cuMemcpyDtoHAsync_v2, "cuMemcpyDtoHAsync")
FORWARD(cuStreamSynchronize, "cuStreamSynchronize")
FORWARD(cuModuleGetFunction, "cuModuleGetFunction")
FORWARD(cuModuleGetGlobal_v2, "cuModuleGetGlobal")

/* Kernels */

typedef struct {
    Word site, block, thread, address, nbytes;
} Access;

Access *accesses;
Word access_room, access_count, faults;

static ucontext_t scheduler, contexts[MOST_THREADS];
static char finished[MOST_THREADS], *stacks;
static _Alignas(16) char shared[SHARED_SLOTS][48 << 10], nowhere[16];
static int thread, block;
static void (*kernel)(void *);
static void *parameters;

int thread_index(void) { return thread; }
int block_index(void) { return block; }
void barrier(int number) { swapcontext(contexts + thread, &scheduler); }

static void *checked(Word site, Word address, Word nbytes, int sound, void *real) {
    if (access_count < access_room)
        accesses[access_count++] = (Access){site, block, thread, address, nbytes};
    faults += !sound;
    return sound ? real : nowhere;
}

void *global_address(Word site, Word address, Word nbytes, Word alignment) {
    int sound = address >> 60 == 1 && address % alignment == 0;
    return checked(site, address, nbytes, sound, (void *)(address ^ TAG));
}

/* The high half of an address is the size of its variable, and the next byte that one's number. */
void *shared_address(Word site, Word address, Word nbytes, Word alignment) {
    Word offset = address & 0xFFFFFF, slot = address >> 24 & 0xFF;
    int sound = slot < SHARED_SLOTS && offset + nbytes <= address >> 32 && offset % alignment == 0;
    return checked(site, offset, nbytes, sound, shared[sound ? slot : 0] + (sound ? offset : 0));
}

static void start(void) {
    kernel(parameters);
    finished[thread] = 1;
}

/* Each thread runs on to its next barrier before the next one starts. */
void run(void (*entry)(void *), void *words, int blocks, int threads, int slots, int backwards) {
    stacks = stacks ? stacks : malloc((size_t)MOST_THREADS * STACK_BYTES);
    kernel = entry, parameters = words;
    for (int b = 0; b < blocks; b++) {
        block = backwards ? blocks - 1 - b : b;
        memset(shared, 0xCD, slots * sizeof *shared);
        for (int t = 0; t < threads; t++) {
            getcontext(contexts + t);
            contexts[t].uc_stack = (stack_t){.ss_sp = stacks + (size_t)t * STACK_BYTES, .ss_size = STACK_BYTES};
            contexts[t].uc_link = &scheduler, finished[t] = 0;
            makecontext(contexts + t, start, 0);
        }
        for (int done = 0; done < threads;) {
            for (int t = done = 0; t < threads; t++) {
                thread = backwards ? threads - 1 - t : t;
                swapcontext(&scheduler, contexts + thread);
                done += finished[thread];
            }
            if (done && done < threads) return (void)faults++; /* some missed a barrier */
        }
    }
}
