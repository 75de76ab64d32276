/* A set-associative cache. Dropping a record can run any Python code, so that always comes last. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

#define SET_BITS 9
#define MOST_ALIKE 4 /* records with one key, which differ in their guards */
#define BUDGET ((size_t)32 << 20) /* bytes that the records may keep alive */
#define HEAVY (BUDGET >> SET_BITS >> 3) /* a table full of lighter ones is within the budget */

uint64_t table_version;
size_t table_bytes;
static uint64_t clock_ticks;
static Record *sets[1 << SET_BITS][WAYS]; /* the most recently useful first */

static Record **set_of(uint64_t hash) { return sets[hash >> (64 - SET_BITS)]; }

static bool matches(const Record *record, const Key *key) {
    int same = 0;
    if (record->hash != key->hash || record->key_length != key->length) return false;
    while (same < key->length && record->words[same] == key->words[same]) same++;
    return same == key->length;
}

static void put_first(Record **set, int way, Record *record) {
    memmove(set + 1, set, (size_t)way * sizeof *set);
    set[0] = record;
}

Record *table_find(const Key *key, int *way) {
    for (Record **set = set_of(key->hash), *record; *way < WAYS && (record = set[(*way)++]);)
        if (matches(record, key)) return record->users++, record;
    return NULL;
}

void table_release(Record *record, bool was_useful) {
    Record **set = set_of(record->hash);
    if (was_useful) record->last_used = ++clock_ticks;
    if (was_useful && set[0] != record)
        for (int way = 1; way < WAYS; way++)
            if (set[way] == record) put_first(set, way, record);
    if (--record->users) return;
    PyObject *kept = record->kept;
    free(record);
    Py_DECREF(kept);
}

void table_drop(Record *record) {
    Record **set = set_of(record->hash);
    int way = 0;
    while (way < WAYS && set[way] != record) way++;
    if (way < WAYS) {
        memmove(set + way, set + way + 1, (size_t)(WAYS - 1 - way) * sizeof *set);
        set[WAYS - 1] = NULL;
    }
    if (record->link && (*record->link = record->next)) record->next->link = record->link;
    table_bytes -= record->nbytes;
    table_release(record, false);
}

static Record *stalest_heavy(void) {
    Record *stalest = NULL;
    for (int number = 0; number < 1 << SET_BITS; number++)
        for (int way = 0; way < WAYS && sets[number][way]; way++) {
            Record *record = sets[number][way];
            if (record->nbytes >= HEAVY && (!stalest || record->last_used < stalest->last_used)) stalest = record;
        }
    return stalest;
}

void table_store(const Key *key, const intptr_t *words, size_t count, PyObject *kept, size_t nbytes,
                 Record **family) {
    size_t size = sizeof(Record) + ((size_t)key->length + count) * sizeof(intptr_t);
    Record *record = nbytes + size > BUDGET / 4 ? NULL : malloc(size);
    if (!record) return;
    *record = (Record){1, key->length, key->hash, ++clock_ticks, nbytes + size, NULL, family, Py_NewRef(kept)};
    memcpy(record->words, key->words, (size_t)key->length * sizeof(intptr_t));
    memcpy(record->words + key->length, words, count * sizeof(intptr_t));
    if (family && (record->next = *family)) record->next->link = &record->next;
    if (family) *family = record;
    table_bytes += record->nbytes;

    Record **set = set_of(key->hash);
    int way = 0, alike = 0;
    while (way < WAYS - 1 && set[way] && !(matches(set[way], key) && ++alike == MOST_ALIKE)) way++;
    Record *evicted = set[way];
    put_first(set, way, record);
    if (evicted) table_drop(evicted);
    while (table_bytes > BUDGET && (evicted = stalest_heavy())) table_drop(evicted);
}

void table_forget(void) {
    table_version++;
    for (int number = 0; number < 1 << SET_BITS; number++)
        for (int way = WAYS - 1; way >= 0; way--)
            if (sets[number][way]) table_drop(sets[number][way]);
}
