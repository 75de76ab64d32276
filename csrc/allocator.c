/* Faulting in fresh pages costs more than converting them, so freed blocks are kept for reuse. */
#include "allocator.h"

#include <stdlib.h>
#include <string.h>

#include "platform.h"

#define ALIGNMENT 64
#define SMALLEST_MAPPED ((size_t)64 << 10) /* a multiple of every page size; below it, malloc */
#define POOL_BYTES ((size_t)256 << 20)
#define POOL_BLOCKS 64

/* AddressSanitizer knows only malloc's blocks. It is told of the slack and of pooled blocks, and
   every block gets some slack. */
#ifdef NDLAYOUT_ASAN
#include <sanitizer/asan_interface.h>
#define RED_ZONE ALIGNMENT
#define FORBID ASAN_POISON_MEMORY_REGION
#define ALLOW ASAN_UNPOISON_MEMORY_REGION
#else
#define RED_ZONE 0
#define FORBID(address, size) ((void)0)
#define ALLOW(address, size) ((void)0)
#endif

/* Scalars come and go too often for `malloc`. */
#define SPARE_LINES (RED_ZONE ? 0 : 8)
static void *spare_lines[8];
static int spare;

static Block pool[POOL_BLOCKS]; /* oldest first */
static int pooled;
static size_t pooled_bytes;

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static Block remove_at(int index) {
    Block block = pool[index];
    memmove(&pool[index], &pool[index + 1], (size_t)(--pooled - index) * sizeof(Block));
    pooled_bytes -= block.capacity;
    return block;
}

static void unmap(Block block) {
    ALLOW(block.address, block.capacity);
    platform_unmap(block.address, block.capacity);
}

/* If no block in the pool is large enough, sizes are growing. As many bytes leave the pool as are
   mapped, and the new block has room to grow in. */
static Block fresh(size_t capacity) {
    size_t released = 0;
    while (PLATFORM_SPLITS_MAPPINGS && pooled && released < capacity) {
        released += pool[0].capacity;
        unmap(remove_at(0));
    }
    if (released >= capacity / 2) capacity += capacity / 8 / SMALLEST_MAPPED * SMALLEST_MAPPED;
    return (Block){platform_map(capacity), capacity};
}

static Block take(size_t size, bool zeroed) {
    size_t capacity = round_up(size ? size + RED_ZONE : 1, ALIGNMENT);
    if (capacity == ALIGNMENT && spare && !zeroed) return (Block){spare_lines[--spare], capacity};
    if (capacity < SMALLEST_MAPPED) {
        /* `aligned_alloc` is several times slower. The byte before says how far we moved. */
        unsigned char *start = malloc(capacity + ALIGNMENT);
        if (!start) return (Block){0};
        unsigned char *address = start + (ALIGNMENT - (uintptr_t)start % ALIGNMENT);
        address[-1] = (unsigned char)(address - start);
        FORBID(start, (size_t)(address - start));
        FORBID(address + capacity, (size_t)(start + ALIGNMENT - address));
        if (zeroed) memset(address, 0, size);
        return (Block){address, capacity};
    }

    capacity = round_up(capacity, SMALLEST_MAPPED);
    /* The newest block is the likeliest to be in cache. If none fits closely, the smallest is cut. */
    int chosen = -1;
    for (int index = pooled - 1; index >= 0; index--) {
        if (pool[index].capacity < capacity) continue;
        if (pool[index].capacity - capacity <= capacity / 8) {
            chosen = index;
            break;
        }
        if (PLATFORM_SPLITS_MAPPINGS && (chosen < 0 || pool[index].capacity < pool[chosen].capacity)) chosen = index;
    }
    if (chosen < 0) return fresh(capacity);
    Block block = pool[chosen];
    if (block.capacity - capacity <= capacity / 8) remove_at(chosen);
    else {
        pool[chosen] = (Block){(char *)block.address + capacity, block.capacity - capacity};
        pooled_bytes -= block.capacity = capacity;
    }
    ALLOW(block.address, size);
    if (zeroed) memset(block.address, 0, size);
    return block;
}

Block allocator_take(size_t size, bool zeroed) {
    Block block = take(size, zeroed);
    if (!block.address && pooled) {
        while (pooled) unmap(remove_at(0));
        block = take(size, zeroed);
    }
    if (block.address) FORBID((char *)block.address + size, block.capacity - size);
    return block;
}

void allocator_give(Block block) {
    if (block.capacity == ALIGNMENT && spare < SPARE_LINES) {
        spare_lines[spare++] = block.address;
    } else if (block.capacity < SMALLEST_MAPPED) {
        unsigned char *address = block.address;
        ALLOW(address - 8, 8);
        free(address - address[-1]);
    } else if (block.capacity > POOL_BYTES) {
        unmap(block);
    } else {
        while (pooled == POOL_BLOCKS || pooled_bytes + block.capacity > POOL_BYTES)
            unmap(remove_at(0));
        FORBID(block.address, block.capacity);
        /* Neighbours join, so that the pages of a large array serve any smaller ones, and back. */
        for (int index = pooled - 1; PLATFORM_SPLITS_MAPPINGS && index >= 0; index--) {
            bool is_before = (char *)pool[index].address + pool[index].capacity == block.address;
            if (!is_before && (char *)block.address + block.capacity != pool[index].address) continue;
            Block neighbour = remove_at(index);
            block = (Block){is_before ? neighbour.address : block.address, block.capacity + neighbour.capacity};
        }
        pool[pooled++] = block;
        pooled_bytes += block.capacity;
    }
}

size_t allocator_pooled_bytes(void) { return pooled_bytes; }
