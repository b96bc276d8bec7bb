// Threads that share the jobs of one call.
//
// A job has as many parts as the team has members. Each member takes its own part and then any that nobody has begun,
// so a thread that gets no core holds nothing up, and the result does not depend on who ran what.

#define MOST_THREADS 16
#define SPINS 128
#define PATIENCE 100000  // nanoseconds; a longer wait is for a thread that has no core, or for another rank

typedef void (*Job)(void *context, Size part);
typedef struct Team Team;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic Size begun;  // the last round in which this member's part was taken
    _Atomic Size finished;
    Team *team;
    pthread_t thread;
    bool started;
} Member;

struct Team {
    Member members[MOST_THREADS];
    _Alignas(CACHE_LINE) _Atomic Size round;  // -1 ends the threads
    Job job;
    void *context;
    Size size;
    _Alignas(CACHE_LINE) _Atomic Size sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Returns once `watched` is no longer `old`. Most waits take microseconds, and sleeping through those would cost more
// than the second core gains. So it spins for a moment, then offers its core to anyone who wants it, and then sleeps.
static void await_change(Team *team, _Atomic Size *watched, Size old) {
    for (Size spins = 0; spins < SPINS; spins++) {
        if (*watched != old) return;
        spin();
    }
    for (int64_t start = nanoseconds(); nanoseconds() - start < PATIENCE; sched_yield())
        if (*watched != old) return;
    pthread_mutex_lock(&team->lock);
    team->sleepers++;
    while (*watched == old) pthread_cond_wait(&team->changed, &team->lock);
    team->sleepers--;
    pthread_mutex_unlock(&team->lock);
}

static void announce(Team *team, _Atomic Size *watched, Size value) {
    *watched = value;
    if (!team->sleepers) return;
    pthread_mutex_lock(&team->lock);
    pthread_cond_broadcast(&team->changed);
    pthread_mutex_unlock(&team->lock);
}

// Returns the first of `count` things that belongs to `part` of `parts`.
static Size part_start(Size count, Size part, Size parts) { return count * part / parts; }

static void take_parts(Team *team, Size own, Size round) {
    for (Size offset = 0; offset < team->size; offset++) {
        Size part = (own + offset) % team->size;
        Member *member = &team->members[part];
        Size before = round - 1;
        if (member->begun == before && atomic_compare_exchange_strong(&member->begun, &before, round)) {
            team->job(team->context, part);
            announce(team, &member->finished, round);
        }
    }
}

static void *serve(void *argument) {
    Member *member = argument;
    Team *team = member->team;
    flush_denormals();
    for (Size seen = 0;;) {
        await_change(team, &team->round, seen);
        seen = team->round;
        if (seen < 0) return NULL;
        take_parts(team, member - team->members, seen);
    }
}

// The calling thread is member 0.
static void team_start(Team *team, Size size) {
    memset(team, 0, sizeof *team);
    team->size = size;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->changed, NULL);
    for (Size number = 1; number < size; number++) {
        Member *member = &team->members[number];
        member->team = team;
        member->started = pthread_create(&member->thread, NULL, serve, member) == 0;
    }
}

// Returns once every part of the job is done.
static void team_run(Team *team, Job job, void *context) {
    team->job = job;
    team->context = context;
    Size round = team->round + 1;
    announce(team, &team->round, round);
    take_parts(team, 0, round);
    for (Size part = 0; part < team->size; part++) await_change(team, &team->members[part].finished, round - 1);
}

static void team_stop(Team *team) {
    announce(team, &team->round, -1);
    for (Size number = 1; number < team->size; number++)
        if (team->members[number].started) pthread_join(team->members[number].thread, NULL);
    pthread_cond_destroy(&team->changed);
    pthread_mutex_destroy(&team->lock);
}
