// Threads that share the jobs of one call.
//
// A job has as many parts as the team has members. Each member takes its own part and then any that nobody has begun,
// so a thread that gets no core holds nothing up, and the result does not depend on who ran what.

#define MOST_THREADS 16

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
};

// A job takes microseconds, so waiting by sleeping would cost more than the second core gains.
static void wait_a_little(Size *waits) {
    if (++*waits < 256) spin();
    else sched_yield();
}

static void take_parts(Team *team, Size own, Size round) {
    for (Size offset = 0; offset < team->size; offset++) {
        Size part = (own + offset) % team->size;
        Member *member = &team->members[part];
        Size before = round - 1;
        if (member->begun == before && atomic_compare_exchange_strong(&member->begun, &before, round)) {
            team->job(team->context, part);
            atomic_store_explicit(&member->finished, round, memory_order_release);
        }
    }
}

static void *serve(void *argument) {
    Member *member = argument;
    Team *team = member->team;
    flush_denormals();
    for (Size seen = 0;;) {
        for (Size waits = 0; team->round == seen;) wait_a_little(&waits);
        seen = team->round;
        if (seen < 0) return NULL;
        take_parts(team, member - team->members, seen);
    }
}

// The calling thread is member 0.
static void team_start(Team *team, Size size) {
    memset(team, 0, sizeof *team);
    team->size = size;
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
    Size round = ++team->round;
    take_parts(team, 0, round);
    for (Size part = 0; part < team->size; part++)
        for (Size waits = 0; team->members[part].finished != round;) wait_a_little(&waits);
}

static void team_stop(Team *team) {
    team->round = -1;
    for (Size number = 1; number < team->size; number++)
        if (team->members[number].started) pthread_join(team->members[number].thread, NULL);
}
