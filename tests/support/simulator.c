/* Stands in for libcuda.so.1. Python supplies the driver's functions; here kernels' threads run as
   coroutines, and each of their accesses is checked and logged. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define TAG (1ull << 60) /* on every device address, so that the host crashes if it follows one */
#define MOST_THREADS 1024
#define WARP 32
#define STACK_BYTES (256 << 10)
#define SHARED_SLOTS 16

typedef uint64_t Word;
typedef int Function(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

/* The driver */

Function *(*find)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, Word flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? (void *)find(name) : (void *)cuGetProcAddress_v2;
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
static enum { RUNS, AT_SHUFFLE, AT_BARRIER, FINISHED } states[MOST_THREADS];
static int offered[2][MOST_THREADS], shuffles[MOST_THREADS];
static char *stacks;
static _Alignas(16) char shared[SHARED_SLOTS][48 << 10], nowhere[16];
static int thread, block;
static void (*kernel)(void *);
static void *parameters;

int thread_index(void) { return thread; }
int block_index(void) { return block; }

void barrier(int number) {
    states[thread] = AT_BARRIER;
    swapcontext(contexts + thread, &scheduler);
}

int butterfly(int members, int value, int mask, int last) {
    int *values = offered[shuffles[thread]++ % 2];
    values[thread] = value, states[thread] = AT_SHUFFLE;
    faults += members != -1 || last != WARP - 1 || mask >= WARP;
    swapcontext(contexts + thread, &scheduler);
    return values[thread ^ mask];
}

/* Instructions of PTX. The hardware's power of two is less exact, which only a real GPU shows. */

float ex2_approx_ftz_f32(float x) { return x < -126 ? 0 : exp2f(x); }

static uint32_t narrowed(float x, int fraction_bits, int bias) {
    if (isnan(x)) return 0x7FFF;
    int exponent = fabsf(x) >= ldexpf(1, bias + 1) || isinf(x) ? bias + 1 : x && ilogbf(x) > -bias ? ilogbf(x) : 1 - bias;
    double digits = exponent > bias ? 1 << fraction_bits : nearbyint(ldexp(fabs(x), fraction_bits - exponent));
    return !!signbit(x) << 15 | (((exponent + bias - 1) << fraction_bits) + (uint32_t)digits);
}

uint32_t cvt_rn_f16x2_f32(float high, float low) { return narrowed(high, 10, 15) << 16 | narrowed(low, 10, 15); }
uint32_t cvt_rn_bf16x2_f32(float high, float low) { return narrowed(high, 7, 127) << 16 | narrowed(low, 7, 127); }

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
    states[thread] = FINISHED;
}

/* On to the next barrier or the end, which it gives; or RUNS if the threads part ways. */
static int run_warp(int first, int count, int backwards) {
    do {
        for (int t = 0; t < count; t++) {
            thread = first + (backwards ? count - 1 - t : t);
            swapcontext(&scheduler, contexts + thread);
        }
        for (int t = 0; t < count; t++)
            if (states[first + t] != states[first] || (states[first] == AT_SHUFFLE && count < WARP)) return RUNS;
    } while (states[first] == AT_SHUFFLE);
    return states[first];
}

/* Each warp runs on to its next barrier before the next one starts, and so does each of its threads. */
void run(void (*entry)(void *), void *words, int blocks, int threads, int slots, int backwards) {
    stacks = stacks ? stacks : malloc((size_t)MOST_THREADS * STACK_BYTES);
    kernel = entry, parameters = words;
    for (int b = 0; b < blocks; b++) {
        block = backwards ? blocks - 1 - b : b;
        memset(shared, 0xCD, slots * sizeof *shared);
        for (int t = 0; t < threads; t++) {
            getcontext(contexts + t);
            contexts[t].uc_stack = (stack_t){.ss_sp = stacks + (size_t)t * STACK_BYTES, .ss_size = STACK_BYTES};
            contexts[t].uc_link = &scheduler, shuffles[t] = 0;
            makecontext(contexts + t, start, 0);
        }
        for (int warps = (threads + WARP - 1) / WARP, done = 0; done < warps;) {
            for (int w = done = 0; w < warps; w++) {
                int first = WARP * (backwards ? warps - 1 - w : w);
                int state = run_warp(first, threads - first < WARP ? threads - first : WARP, backwards);
                if (state == RUNS) return (void)faults++;
                done += state == FINISHED;
            }
            if (done && done < warps) return (void)faults++; /* some missed a barrier */
        }
    }
}
