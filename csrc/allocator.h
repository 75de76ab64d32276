/* Aligned blocks, with a bounded pool of freed ones. Callers hold the GIL. */
#ifndef NDLAYOUT_ALLOCATOR_H
#define NDLAYOUT_ALLOCATOR_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    void *address; /* 64-byte aligned; NULL if there was no memory */
    size_t capacity;
} Block;

Block allocator_take(size_t size, bool zeroed);
void allocator_give(Block block);
size_t allocator_pooled_bytes(void);

#endif
