// The scratch memory of one call, which is freed all at once.

#define CACHE_LINE 64

typedef struct {
    void *newest;  // each allocation begins with a pointer to the one before it
    bool failed;   // callers look at this once, after their last allocation
} Arena;

// Returns uninitialised memory that starts on a cache line.
static void *allocate(Arena *arena, Size count, Size size) {
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, CACHE_LINE + count * size)) {
        arena->failed = true;
        return NULL;
    }
    *(void **)memory = arena->newest;
    arena->newest = memory;
    return (char *)memory + CACHE_LINE;
}

static float *allocate_floats(Arena *arena, Size count) { return allocate(arena, count, sizeof(float)); }

static float *allocate_zeros(Arena *arena, Size count) {
    float *memory = allocate_floats(arena, count);
    return memory ? memset(memory, 0, count * sizeof(float)) : NULL;
}

static void release(Arena *arena) {
    while (arena->newest) {
        void *before = *(void **)arena->newest;
        free(arena->newest);
        arena->newest = before;
    }
}
