/* Stands in for <liburing.h>, so that the engine's own source runs against a kernel that a seed controls.
 *
 * It does all that a real one may do, and more often: a read fills its buffer with rubbish when it is taken, and moves
 * its data only when it completes. What an engine must never do ends the process, with the seed. When the engine
 * takes up another call of liburing, the build fails until that call is added at the end of this file.
 *
 * Several threads may each have a ring. Their calls run one at a time, in an order that the seed does not fix. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "direct_alignment.h"

/* An engine must get over the faults before FAILED. Those from there up to DIRECT_READ are fatal to a job. The rest
 * are only counted. */
#define SIM_EVENTS(X)                                                                                                  \
    X(SHORT) X(SHORT_UNALIGNED) X(LATE) X(READ_EINTR) X(READ_EAGAIN) X(DIRECT_EINVAL) X(DIRECT_EFAULT)                 \
    X(SUBMIT_EINTR) X(SUBMIT_EAGAIN) X(SUBMIT_EBUSY) X(PARTIAL_SUBMIT) X(WAIT_EINTR) X(OLD_KERNEL) X(LOW_MEMLOCK)      \
    X(DIRECT_UNREGISTERED)                                                                                             \
    X(FAILED) X(EARLY_END) X(SUBMIT_FAILED)                                                                            \
    X(DIRECT_READ) X(DIRECT_FIXED) X(BUFFERED_READ) X(OUT_OF_ORDER) X(FULL_QUEUE) X(DRAINED) X(SIDE_BY_SIDE)
#define SIM_NUMBER(name) SIM_##name,
#define SIM_NAME(name) #name " "
enum { SIM_EVENTS(SIM_NUMBER) SIM_EVENT_COUNT };
enum { SIM_RUBBISH = 0xDD, SIM_MAX_CALLS = 2000000 };

/* simulation.py sets and reads these. */
const char *sim_event_names = SIM_EVENTS(SIM_NAME);
int64_t sim_odds[SIM_EVENT_COUNT]; /* in a thousand */
int64_t sim_counts[SIM_EVENT_COUNT];
int64_t sim_fatal_left; /* fatal faults that may still happen */
int64_t sim_open_rings;
uint64_t sim_trace; /* a hash of all that has happened */
int (*sim_meddle)(int length); /* if set, it gives each read of a file a shorter length, or a negative errno */

static uint64_t sim_seed, sim_state, sim_calls;

void sim_begin(uint64_t seed)
{
    sim_seed = sim_state = seed;
    sim_trace = sim_calls = 0;
}

struct sim_read {
    struct io_uring_sqe sqe;
    struct stat file;
    int alignment; /* 1 without O_DIRECT */
    int length; /* after sim_meddle */
    uint64_t number, due;
};

struct io_uring {
    unsigned entries, flags, queued, flying, completed;
    struct io_uring_sqe *sqes;
    struct sim_read *reads;
    struct io_uring_cqe *cqes;
    uint64_t clock, taken, newest_done;
    pthread_t owner;
    uint64_t registered, registered_end;
    struct io_uring *next; /* that is open */
};

static struct io_uring *sim_rings;
static pthread_mutex_t sim_mutex = PTHREAD_MUTEX_INITIALIZER;

static void sim_unlock(int *unused)
{
    pthread_mutex_unlock(&sim_mutex);
}

/* Until the end of the function. */
#define SIM_LOCK __attribute__((cleanup(sim_unlock), unused)) int locked = pthread_mutex_lock(&sim_mutex)

static void sim_require(int condition, const char *otherwise)
{
    if (!condition) {
        fprintf(stderr, "seed %llu: %s\n", (unsigned long long)sim_seed, otherwise);
        _exit(1);
    }
}

static uint64_t sim_below(uint64_t limit)
{
    sim_state = sim_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (sim_state >> 33) % limit;
}

static int sim_happens(int event)
{
    int fatal = SIM_FAILED <= event && event < SIM_DIRECT_READ;
    if ((fatal && !sim_fatal_left) || (int64_t)sim_below(1000) >= sim_odds[event])
        return 0;
    sim_fatal_left -= fatal;
    sim_counts[event]++;
    return 1;
}

static void sim_check_call(struct io_uring *ring)
{
    sim_require(ring->sqes != NULL, "a closed ring was used");
    sim_require(pthread_equal(ring->owner, pthread_self()), "a ring was used by a second thread");
    sim_require(++sim_calls < SIM_MAX_CALLS, "the engine goes round without progress");
}

#define SIM_CALL(ring) \
    SIM_LOCK;          \
    sim_check_call(ring)

/* The kernel takes the oldest entry of the queue. */
static void sim_take(struct io_uring *ring)
{
    sim_require(ring->flying + ring->completed < 2 * ring->entries, "the completion queue could overflow");
    struct sim_read *read = &ring->reads[ring->flying];
    struct io_uring_sqe *sqe = &read->sqe;
    *sqe = ring->sqes[0];
    memmove(ring->sqes, ring->sqes + 1, --ring->queued * sizeof *sqe);
    int fixed = sqe->opcode == IORING_OP_READ_FIXED;
    sim_require((fixed || sqe->opcode == IORING_OP_READ) && !sqe->flags, "only reads with no flags are simulated");
    sim_require(
        !fixed || (ring->registered <= sqe->addr && sqe->addr + sqe->len <= ring->registered_end),
        "a fixed read lies outside the registered memory"
    );
    sim_counts[SIM_DIRECT_FIXED] += fixed;
    sim_require(fstat(sqe->fd, &read->file) == 0, "a file was closed while a read of it was queued");
    read->alignment = fcntl(sqe->fd, F_GETFL) & O_DIRECT ? direct_alignment(sqe->fd) : 1;
    sim_require(sqe->len > 0, "a read is empty");
    sim_require((sqe->addr | sqe->off | sqe->len) % read->alignment == 0, "an O_DIRECT read is not aligned");
    for (struct io_uring *any = sim_rings; any; any = any->next) {
        sim_counts[SIM_SIDE_BY_SIDE] += any != ring && any->flying;
        for (struct sim_read *other = any->reads; other < any->reads + any->flying; other++)
            sim_require(
                other->sqe.addr + other->sqe.len <= sqe->addr || sqe->addr + sqe->len <= other->sqe.addr,
                "two reads in flight share memory"
            );
    }
    memset((void *)(uintptr_t)sqe->addr, SIM_RUBBISH, sqe->len);
    read->length = sim_meddle && S_ISREG(read->file.st_mode) ? sim_meddle(sqe->len) : (int)sqe->len;
    read->number = ++ring->taken;
    read->due = ring->clock + 1 + sim_below(sim_happens(SIM_LATE) ? 1000 : 4);
    sim_counts[SIM_FULL_QUEUE] += ++ring->flying == ring->entries;
}

static int sim_result(const struct sim_read *flying, char *buffer)
{
    static const int errors[] = {EIO, EIO, ESTALE, ECANCELED};
    int fd = flying->sqe.fd, direct = flying->alignment > 1;
    unsigned length = flying->sqe.len, blocks = length / flying->alignment;
    if (!S_ISREG(flying->file.st_mode)) /* the engine's probe */
        return read(fd, buffer, length);
    if (flying->length < 0)
        return flying->length;
    if ((unsigned)flying->length < length) { /* with O_DIRECT left on, so the filesystem itself may refuse it */
        int result = pread(fd, buffer, flying->length, flying->sqe.off);
        return result < 0 ? -errno : result;
    }
    if (sim_happens(SIM_READ_EINTR))
        return -EINTR;
    if (sim_happens(SIM_READ_EAGAIN))
        return -EAGAIN;
    if (direct && sim_happens(SIM_DIRECT_EINVAL))
        return -EINVAL;
    if (direct && sim_happens(SIM_DIRECT_EFAULT))
        return -EFAULT;
    if (sim_happens(SIM_FAILED))
        return !direct && sim_below(4) == 0 ? -EINVAL : -errors[sim_below(4)];
    if (sim_happens(SIM_EARLY_END))
        return 0;
    if (blocks > 1 && sim_happens(SIM_SHORT))
        length = (sim_below(4) ? 1 + sim_below(blocks - 1) : blocks - 1) * flying->alignment;
    else if (direct && sim_happens(SIM_SHORT_UNALIGNED))
        length = 1 + sim_below(length - 1);
    sim_counts[direct ? SIM_DIRECT_READ : SIM_BUFFERED_READ]++;
    int flags = fcntl(fd, F_GETFL);
    fcntl(fd, F_SETFL, flags & ~O_DIRECT); /* no trip to the disk */
    int result = pread(fd, buffer, length, flying->sqe.off);
    sim_require(result >= 0, "the simulation could not read a file");
    fcntl(fd, F_SETFL, flags);
    return result;
}

/* Time passes until the next read is due, and that one completes. */
static void sim_complete(struct io_uring *ring)
{
    sim_require(ring->flying > 0, "the engine waits for more reads than are in flight, which would never end");
    struct sim_read *first = ring->reads;
    for (struct sim_read *other = first; other < ring->reads + ring->flying; other++)
        first = other->due < first->due ? other : first;
    struct sim_read done = *first;
    *first = ring->reads[--ring->flying];
    ring->clock = done.due;
    if (done.number < ring->newest_done)
        sim_counts[SIM_OUT_OF_ORDER]++;
    else
        ring->newest_done = done.number;

    char *buffer = (char *)(uintptr_t)done.sqe.addr;
    size_t into_page = done.sqe.addr % getpagesize();
    struct stat file;
    sim_require(
        msync(buffer - into_page, into_page + done.sqe.len, MS_ASYNC) == 0, "memory was given up under a read in flight"
    );
    sim_require(
        buffer[0] == (char)SIM_RUBBISH && !memcmp(buffer, buffer + 1, done.sqe.len - 1),
        "memory was written under a read in flight"
    );
    sim_require(
        fstat(done.sqe.fd, &file) == 0 && file.st_ino == done.file.st_ino, "a file was closed under a read in flight"
    );
    int result = sim_result(&done, buffer);
    sim_trace = ((sim_trace * 1000003 + done.sqe.off) * 1000003 + done.sqe.len) * 1000003 + result;
    ring->cqes[ring->completed++] = (struct io_uring_cqe){.user_data = done.sqe.user_data, .res = result};
}

static void sim_wait(struct io_uring *ring, unsigned wanted)
{
    while (ring->completed < wanted || (ring->flying && sim_below(3) == 0))
        sim_complete(ring);
}

/* What the engine calls. */

#define usleep(microseconds) ((void)0)

static int io_uring_queue_init(unsigned entries, struct io_uring *ring, unsigned flags)
{
    SIM_LOCK;
    if (flags && sim_happens(SIM_OLD_KERNEL))
        return -EINVAL;
    if (entries > 8 && sim_happens(SIM_LOW_MEMLOCK))
        return -ENOMEM;
    *ring = (struct io_uring){.entries = 1, .flags = flags, .owner = pthread_self(), .next = sim_rings};
    sim_rings = ring;
    while (ring->entries < entries)
        ring->entries *= 2;
    ring->sqes = calloc(ring->entries, sizeof *ring->sqes);
    ring->reads = calloc(2 * ring->entries, sizeof *ring->reads);
    ring->cqes = calloc(2 * ring->entries, sizeof *ring->cqes);
    sim_open_rings++;
    return 0;
}

static int io_uring_ring_dontfork(struct io_uring *ring)
{
    SIM_CALL(ring);
    return 0;
}

static void io_uring_queue_exit(struct io_uring *ring)
{
    SIM_CALL(ring);
    sim_require(!ring->flying, "a ring was closed with reads in flight");
    struct io_uring **link = &sim_rings;
    while (*link != ring)
        link = &(*link)->next;
    *link = ring->next;
    free(ring->sqes);
    free(ring->reads);
    free(ring->cqes);
    ring->sqes = NULL;
    sim_open_rings--;
}

static struct io_uring_sqe *io_uring_get_sqe(struct io_uring *ring)
{
    SIM_CALL(ring);
    sim_require(ring->queued < ring->entries, "the submission queue is full");
    return &ring->sqes[ring->queued++];
}

static void io_uring_prep_read(struct io_uring_sqe *sqe, int fd, void *buffer, unsigned length, uint64_t offset)
{
    *sqe = (struct io_uring_sqe){
        .opcode = IORING_OP_READ, .fd = fd, .addr = (uintptr_t)buffer, .len = length, .off = offset
    };
}

static void io_uring_prep_read_fixed(
    struct io_uring_sqe *sqe, int fd, void *buffer, unsigned length, uint64_t offset, int index)
{
    sim_require(index == 0, "only one buffer is simulated");
    io_uring_prep_read(sqe, fd, buffer, length, offset);
    sqe->opcode = IORING_OP_READ_FIXED;
}

static int io_uring_register_buffers(struct io_uring *ring, const struct iovec *buffers, unsigned count)
{
    SIM_CALL(ring);
    sim_require(count == 1 && !ring->registered, "only one buffer is simulated");
    if (sim_happens(SIM_DIRECT_UNREGISTERED))
        return -ENOMEM;
    ring->registered = (uintptr_t)buffers->iov_base;
    ring->registered_end = ring->registered + buffers->iov_len;
    return 0;
}

/* As in the kernel: once it has taken any entry it returns their number, even if the wait is then cut short, and it
 * does not wait at all unless it has taken every one. */
static int io_uring_submit_and_wait(struct io_uring *ring, unsigned wanted)
{
    unsigned count = ring->queued;
    if (ring->flying && sim_open_rings > 1) /* another reader gets a turn, even on one core */
        sched_yield();
    SIM_CALL(ring);
    if (ring->newest_done && sim_happens(SIM_SUBMIT_FAILED)) /* not in the probe, where it would mean no io_uring */
        return -EBADR;
    if (count && sim_happens(SIM_SUBMIT_EAGAIN))
        return -EAGAIN;
    if (count && sim_happens(SIM_SUBMIT_EBUSY))
        return -EBUSY;
    if (sim_happens(SIM_SUBMIT_EINTR))
        return -EINTR;
    if (count > 1 && sim_happens(SIM_PARTIAL_SUBMIT)) {
        count = 1 + sim_below(count - 1);
        wanted = 0;
    }
    for (unsigned i = 0; i < count; i++)
        sim_take(ring);
    if (ring->completed < wanted && sim_happens(SIM_WAIT_EINTR))
        return count ? (int)count : -EINTR;
    sim_wait(ring, wanted);
    return count;
}

static int io_uring_wait_cqe(struct io_uring *ring, struct io_uring_cqe **cqe)
{
    SIM_CALL(ring);
    if (!ring->completed && sim_happens(SIM_WAIT_EINTR))
        return -EINTR;
    sim_counts[SIM_DRAINED] += !ring->completed;
    sim_wait(ring, 1);
    *cqe = ring->cqes;
    return 0;
}

static int io_uring_peek_cqe(struct io_uring *ring, struct io_uring_cqe **cqe)
{
    SIM_CALL(ring);
    if (!ring->flags) /* an old kernel posts completions at any time */
        sim_wait(ring, 0);
    *cqe = ring->completed ? ring->cqes : NULL;
    return ring->completed ? 0 : -EAGAIN;
}

/* The entry is overwritten at once. */
static void io_uring_cqe_seen(struct io_uring *ring, struct io_uring_cqe *cqe)
{
    sim_require(ring->completed && cqe == ring->cqes, "a completion was consumed twice");
    memmove(cqe, cqe + 1, --ring->completed * sizeof *cqe);
    memset(cqe + ring->completed, 0xFF, sizeof *cqe);
}
