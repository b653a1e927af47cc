// Memory that is missing when it is registered, or is unmapped afterwards.
#include "check.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THIRD = 1 << 16, SIZE = 3 * THIRD };

static struct side a, b;

static uint8_t *map_at(void *place, size_t size, int protection) {
    void *memory = mmap(place, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED : 0), -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static uint8_t *map(void) { return map_at(NULL, SIZE, PROT_READ | PROT_WRITE); }

// `side` with another region.
static struct side offering(struct side side, uint8_t *memory) {
    side.memory = memory;
    OK(adv_register(side.pd, memory, SIZE, ALL_ACCESS, &side.region));
    return side;
}

static void reconnect(void) {
    adv_qp_attributes reset = {.size = sizeof reset, .mask = ADV_ATTR_STATE, .state = ADV_STATE_RESET};
    OK(adv_modify_qp(a.qp, &reset) || adv_modify_qp(b.qp, &reset));
    connect_qps(a.qp, b.qp);
}

// The status of one request from `from` to `offset` in `to`, on a fresh connection.
static uint32_t outcome(struct side from, uint32_t op, struct side to, size_t offset) {
    reconnect();
    post_request(from, aimed(op, to, offset), 0, op == ADV_OP_FETCH_ADD ? 8 : 5000);
    return next_completion(from.cq).status;
}

static void registration_refuses_what_it_could_not_use_and_touches_nothing(void) {
    adv_region *region;
    uint8_t *memory = map(), resident[SIZE / 4096] = {0};
    OK(adv_register(b.pd, memory, SIZE, ALL_ACCESS, &region));
    OK(mincore(memory, SIZE, resident));
    CHECK(!memchr(resident, 1, sizeof resident));
    adv_deregister(region);

    OK(mprotect(memory + THIRD, THIRD, PROT_READ));
    REFUSED(adv_register(b.pd, memory, THIRD + 1, ADV_ACCESS_LOCAL_WRITE, &region), EFAULT, "read-only");
    OK(adv_register(b.pd, memory, SIZE, ADV_ACCESS_REMOTE_READ, &region));
    adv_deregister(region);
    OK(mprotect(memory + THIRD, THIRD, PROT_NONE));
    REFUSED(adv_register(b.pd, memory, SIZE, 0, &region), EFAULT, "PROT_NONE");
    OK(munmap(memory + THIRD, THIRD));
    REFUSED(adv_register(b.pd, memory, SIZE, 0, &region), EFAULT, "not mapped");
    OK(munmap(memory, SIZE));
}

static void a_new_mapping_is_neither_changed_nor_disclosed_and_the_rest_still_works(void) {
    struct side target = offering(b, map());
    uint8_t *middle = target.memory + THIRD;
    memset(map_at(middle, THIRD, PROT_READ | PROT_WRITE), 'S', THIRD);
    memset(a.memory, 'x', MEMORY);
    CHECK(outcome(a, ADV_OP_WRITE, target, THIRD) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(outcome(a, ADV_OP_WRITE, target, THIRD - 4999) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(outcome(a, ADV_OP_FETCH_ADD, target, THIRD) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(outcome(a, ADV_OP_READ, target, 2 * THIRD - 1) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(!memchr(middle, 'x', THIRD) && !memchr(a.memory, 'S', MEMORY));
    CHECK(outcome(a, ADV_OP_WRITE, target, THIRD - 5000) == ADV_STATUS_SUCCESS && middle[-1] == 'x');
    CHECK(outcome(a, ADV_OP_WRITE, target, 2 * THIRD) == ADV_STATUS_SUCCESS && middle[THIRD] == 'x');

    // As a registration cache does, the new memory is registered before the old region is gone.
    struct side successor = offering(b, target.memory);
    adv_deregister(target.region);
    CHECK(outcome(a, ADV_OP_WRITE, successor, THIRD) == ADV_STATUS_SUCCESS && *middle == 'x');
    memset(map_at(middle, THIRD, PROT_READ | PROT_WRITE), 'S', THIRD);
    CHECK(outcome(a, ADV_OP_WRITE, successor, THIRD) == ADV_STATUS_REMOTE_ACCESS);
    adv_deregister(successor.region);
}

static void a_local_buffer_that_was_freed_fails_its_request(void) {
    // Above the size up to which malloc may keep what is freed.
    struct side source = offering(a, malloc(64 << 20));
    free(source.memory);
    memset(b.memory, 'b', MEMORY);
    CHECK(outcome(source, ADV_OP_WRITE, b, 0) == ADV_STATUS_LOCAL_PROTECTION);
    CHECK(outcome(source, ADV_OP_READ, b, 0) == ADV_STATUS_LOCAL_PROTECTION);
    CHECK(b.memory[0] == 'b' && b.memory[4999] == 'b');
    adv_deregister(source.region);
}

static uint64_t repeats(void) {
    uint64_t count;
    OK(adv_query_qp_counter(a.qp, "retransmissions", &count));
    return count;
}

// The hole is there before the monitor hears of it, and the progress thread is copying all the while.
static void unmapping_under_traffic_gives_an_error(void) {
    for (int round = 0; round < 20; round++) {
        struct side target = offering(b, map());
        uint32_t op = round % 2 ? ADV_OP_WRITE : ADV_OP_READ, status = ADV_STATUS_SUCCESS;
        int outstanding = 32;
        uint64_t before = repeats();
        reconnect();
        for (int i = 0; i < outstanding; i++) post_request(a, aimed(op, target, 0), 0, MEMORY);
        CHECK(next_completion(a.cq).status == ADV_STATUS_SUCCESS);
        OK(munmap(target.memory, SIZE));
        post_request(a, aimed(op, target, 0), 0, MEMORY);
        while (outstanding--) {
            uint32_t next = next_completion(a.cq).status;
            if (status == ADV_STATUS_SUCCESS) status = next;
        }
        // A queue pair that has failed does not answer an earlier READ again.
        CHECK(status == ADV_STATUS_REMOTE_ACCESS || (status == ADV_STATUS_RETRY_EXCEEDED && repeats() > before));
        adv_deregister(target.region);
    }
}

// The kernel reports neither of these.
static void a_fault_in_a_copy_fails_the_request(void) {
    struct side target = offering(b, map()), source = offering(a, map());
    OK(mprotect(target.memory + 4096, 4096, PROT_NONE) || mprotect(source.memory + 4096, 4096, PROT_NONE));
    CHECK(outcome(a, ADV_OP_WRITE, target, 0) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(outcome(a, ADV_OP_WRITE, target, 4096) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(outcome(a, ADV_OP_READ, target, 0) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(outcome(a, ADV_OP_FETCH_ADD, target, 4096) == ADV_STATUS_REMOTE_ACCESS);
    CHECK(outcome(source, ADV_OP_WRITE, b, 0) == ADV_STATUS_LOCAL_PROTECTION);
    CHECK(outcome(source, ADV_OP_READ, b, 0) == ADV_STATUS_LOCAL_PROTECTION);
    adv_deregister(target.region), adv_deregister(source.region);

    int file = memfd_create("shrinks", MFD_CLOEXEC);
    OK(ftruncate(file, SIZE));
    target = offering(b, mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    OK(ftruncate(file, 0));
    CHECK(outcome(a, ADV_OP_WRITE, target, 0) == ADV_STATUS_REMOTE_ACCESS);
    adv_deregister(target.region);
}

static sigjmp_buf rescue;

static void on_own_fault(int signal) { siglongjmp(rescue, signal); }

static void the_programs_own_faults_go_where_they_went_before(void) {
    volatile uint8_t *forbidden = map_at(NULL, 1, PROT_NONE);
    if (sigsetjmp(rescue, 1) == 0) CHECK(*forbidden && !"reached");

    int status;
    if (fork() == 0) setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}), raise(SIGBUS), _exit(0);
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGBUS);
}

static int watch(int monitor, uint8_t *memory) {
    struct uffdio_register request = {.range = {(uintptr_t)memory, SIZE}, .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(monitor, UFFDIO_REGISTER, &request);
}

static void another_monitor_keeps_its_memory_and_gets_ours_afterwards(int monitor) {
    uint8_t *memory = map_at(NULL, 3 * SIZE, PROT_READ | PROT_WRITE);
    OK(watch(monitor, memory));
    struct side theirs = offering(b, memory), ours = offering(b, memory + SIZE);
    CHECK(outcome(a, ADV_OP_WRITE, theirs, 0) == ADV_STATUS_SUCCESS);
    OK(watch(monitor, memory + 2 * SIZE));
    adv_deregister(theirs.region), adv_deregister(ours.region);
    OK(watch(monitor, memory + SIZE));
}

int main(void) {
    const char *devices[] = {"udp:127.0.0.1", "udp:127.0.0.1,wire=roce", "shm:unmapping"};
    int monitor = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    CHECK(monitor < 0 || ioctl(monitor, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
    for (int i = 0; i < 3; i++) {
        signal(SIGSEGV, on_own_fault);
        a = open_side_on(devices[i], NULL, NULL), b = open_side_on(devices[i], NULL, NULL);
        registration_refuses_what_it_could_not_use_and_touches_nothing();
        the_programs_own_faults_go_where_they_went_before();
#ifdef __x86_64__
        a_fault_in_a_copy_fails_the_request();
        if (monitor >= 0) unmapping_under_traffic_gives_an_error();
#endif
        if (monitor >= 0) {
            a_new_mapping_is_neither_changed_nor_disclosed_and_the_rest_still_works();
            a_local_buffer_that_was_freed_fails_its_request();
            another_monitor_keeps_its_memory_and_gets_ours_afterwards(monitor);
        }
        close_side(a), close_side(b);
        CHECK(signal(SIGSEGV, SIG_DFL) == on_own_fault && signal(SIGBUS, SIG_DFL) == SIG_DFL);
    }
    return monitor < 0 ? SKIPPED : 0;
}
