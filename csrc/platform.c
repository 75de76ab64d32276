#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#define _CRT_SECURE_NO_WARNINGS
#define WIN32_LEAN_AND_MEAN
#include "platform.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <process.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#endif

#if defined(__APPLE__)
#include <libkern/OSCacheControl.h>
#include <pthread/qos.h>
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#define HUGE_PAGE ((size_t)2 << 20)
#define SMALLEST_STACK ((size_t)2 << 20) /* for kernels' spills; musl's default is 128 KiB */

/* The processor */

#if defined(__x86_64__) || defined(_M_X64)

#ifdef _MSC_VER
#include <intrin.h>

static void cpuid(unsigned leaf, unsigned subleaf, uint32_t *words) {
    int highest[4];
    __cpuid(highest, (int)(leaf & 0x80000000));
    if (leaf <= (unsigned)highest[0]) __cpuidex((int *)words, (int)leaf, (int)subleaf);
}

static uint32_t enabled_registers(void) { return (uint32_t)_xgetbv(0); }
#else
#include <cpuid.h>
#include <emmintrin.h>

static void cpuid(unsigned leaf, unsigned subleaf, uint32_t *words) {
    __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3);
}

static uint32_t enabled_registers(void) {
    uint32_t mask;
    __asm__ volatile("xgetbv" : "=a"(mask) : "c"(0) : "edx");
    return mask;
}
#endif

int platform_cpu(uint32_t *words) {
    /* The leaves that name the model and its features. */
    static const unsigned leaves[][2] = {{0, 0},  {1, 0},    {7, 0},          {7, 1},
                                         {13, 1}, {0x24, 0}, {0x80000001, 0}, {0x80000008, 0}};
    int count = 0;
    memset(words, 0, PLATFORM_CPU_WORDS * sizeof *words);
    for (; count < 4 * 8; count += 4) cpuid(leaves[count / 4][0], leaves[count / 4][1], words + count);
    words[5] = words[17] = 0; /* which core asks; the size of its saved state */
    if (words[6] & 1 << 27) words[count++] = enabled_registers(); /* OSXSAVE */
    return count;
}

void platform_pause(void) { _mm_pause(); }

#elif defined(__aarch64__)

int platform_cpu(uint32_t *words) {
#if defined(__APPLE__)
    size_t size = sizeof *words; /* LLVM too names the CPU by its family */
    return sysctlbyname("hw.cpufamily", words, &size, NULL, 0) == 0;
#elif defined(__linux__)
    uint64_t facts[3] = {getauxval(AT_HWCAP), getauxval(AT_HWCAP2), 0};
    if (facts[0] & 1 << 11) __asm__("mrs %0, midr_el1" : "=r"(facts[2])); /* HWCAP_CPUID */
    memcpy(words, facts, sizeof facts);
    return 6;
#else
    return (void)words, 0;
#endif
}

void platform_pause(void) { __asm__ volatile("yield"); }

#else

int platform_cpu(uint32_t *words) { return (void)words, 0; }
void platform_pause(void) {}

#endif

/* The system */

#ifdef _WIN32

void *platform_map(size_t size) {
    return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void platform_unmap(void *address, size_t size) { (void)size, VirtualFree(address, 0, MEM_RELEASE); }

void *platform_map_code(const void *code, size_t size) {
    void *address = platform_map(size);
    if (!address) return errno = ENOMEM, NULL;
    memcpy(address, code, size);
    DWORD before;
    if (VirtualProtect(address, size, PAGE_EXECUTE_READ, &before) &&
        FlushInstructionCache(GetCurrentProcess(), address, size))
        return address;
    platform_unmap(address, size);
    return errno = EACCES, NULL;
}

void *platform_symbol(const char *name) {
    /* A frame of a page or more calls ntdll's __chkstk, since the stack grows page by page. */
    const char *library = strcmp(name, "__chkstk") ? "ucrtbase.dll" : "ntdll.dll";
    return (void *)(uintptr_t)GetProcAddress(GetModuleHandleA(library), name);
}

typedef struct {
    void *(*body)(void *);
    void *argument;
} Start;

static unsigned __stdcall start_thread(void *given) {
    Start start = *(Start *)given;
    free(given);
    start.body(start.argument);
    return 0;
}

int platform_start_thread(void *(*body)(void *), void *argument) {
    Start *start = malloc(sizeof *start);
    if (!start) return ENOMEM;
    *start = (Start){body, argument};
    uintptr_t thread = _beginthreadex(NULL, (unsigned)SMALLEST_STACK, start_thread, start,
                                      STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!thread) return free(start), EAGAIN;
    CloseHandle((HANDLE)thread);
    return 0;
}

/* MinGW and Microsoft disagree on `fenv_t`, and kernels obey only this register. */
void platform_get_float_mode(FloatMode *mode) { *mode = _mm_getcsr(); }
void platform_set_float_mode(const FloatMode *mode) { _mm_setcsr(*mode); }

int platform_after_fork(void (*handler)(void)) { return (void)handler, 0; }

void platform_monitor_init(Monitor *monitor) {
    InitializeSRWLock((SRWLOCK *)&monitor->lock);
    InitializeConditionVariable((CONDITION_VARIABLE *)&monitor->condition);
}

void platform_lock(Monitor *monitor) { AcquireSRWLockExclusive((SRWLOCK *)&monitor->lock); }
void platform_unlock(Monitor *monitor) { ReleaseSRWLockExclusive((SRWLOCK *)&monitor->lock); }

void platform_wait(Monitor *monitor) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)&monitor->condition, (SRWLOCK *)&monitor->lock,
                              INFINITE, 0);
}

void platform_wake_all(Monitor *monitor) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)&monitor->condition);
}

int64_t platform_nanoseconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (int64_t)((double)now.QuadPart * 1e9 / (double)rate.QuadPart);
}

void platform_yield(void) { SwitchToThread(); }

#else

static void *map_anonymous(size_t size) {
    void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return address == MAP_FAILED ? NULL : address;
}

void *platform_map(size_t size) {
#ifdef MADV_HUGEPAGE
    /* Transposes touch many pages at once, and only aligned ranges get huge ones. */
    char *wide = size >= HUGE_PAGE ? map_anonymous(size + HUGE_PAGE) : NULL;
    if (wide) {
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

void *platform_map_code(const void *code, size_t size) {
#if defined(__APPLE__) && defined(__aarch64__)
    /* The Hardened Runtime allows this way or the one below, by the program's entitlements. Each
       thread sees these pages as writable or as executable, so running kernels are not disturbed. */
    void *jit = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_JIT, -1, 0);
    if (jit != MAP_FAILED) {
        pthread_jit_write_protect_np(0);
        memcpy(jit, code, size);
        pthread_jit_write_protect_np(1);
        sys_icache_invalidate(jit, size);
        return jit;
    }
#endif
    char *address = map_anonymous(size);
    if (!address) return NULL;
    memcpy(address, code, size);
    __builtin___clear_cache(address, address + size);
    if (mprotect(address, size, PROT_READ | PROT_EXEC) == 0) return address;
    munmap(address, size);
    return NULL;
}

void *platform_symbol(const char *name) { return dlsym(RTLD_DEFAULT, name); }

int platform_start_thread(void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error) return error;
    size_t stack = 0;
    pthread_attr_getstacksize(&attributes, &stack);
    if (stack < SMALLEST_STACK) pthread_attr_setstacksize(&attributes, SMALLEST_STACK);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
#ifdef __APPLE__
    /* There is no affinity. This class, whoever calls first, prefers the performance cores. */
    pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
#endif

    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    error = pthread_create(&thread, &attributes, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

void platform_get_float_mode(FloatMode *mode) { fegetenv(mode); }
void platform_set_float_mode(const FloatMode *mode) { fesetenv(mode); }

int platform_after_fork(void (*handler)(void)) { return pthread_atfork(NULL, NULL, handler); }

void platform_monitor_init(Monitor *monitor) {
    pthread_mutex_init(&monitor->lock, NULL);
    pthread_cond_init(&monitor->condition, NULL);
}

void platform_lock(Monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
void platform_unlock(Monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
void platform_wait(Monitor *monitor) { pthread_cond_wait(&monitor->condition, &monitor->lock); }
void platform_wake_all(Monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }

int64_t platform_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void platform_yield(void) { sched_yield(); }

#endif
