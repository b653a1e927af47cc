// Assertions, and two devices to test with.
#ifndef CHECK_H
#define CHECK_H

#define _GNU_SOURCE
#include <adverb.h>
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: %s is false; the last error is \"%s\"\n", __FILE__, __LINE__, #condition, \
                            adv_last_error()), \
                    exit(1)))
#define OK(call) CHECK((call) == 0)
// The call fails with that errno, and its message holds those words.
#define REFUSED(call, number, words) CHECK((call) == -(number) && strstr(adv_last_error(), words))

enum { PATIENCE_MS = 60000, MEMORY = 1 << 16, ALL_ACCESS = 15, SKIPPED = 77 };

static inline uint64_t deadline(void) { return adv_clock_ns() + PATIENCE_MS * 1000000ull; }

static inline int becomes_readable(int fd) { return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PATIENCE_MS); }

// A device with one of everything.
struct side {
    adv_device *device;
    adv_pd *pd;
    adv_cq *cq;
    adv_qp *qp;
    adv_region *region;
    uint8_t *memory;
};

static inline struct side open_side_on(const char *device, const adv_cq_config *cq, const adv_qp_config *qp) {
    struct side side = {.memory = calloc(MEMORY, 1)};
    OK(adv_open_device(device, &side.device));
    OK(adv_create_pd(side.device, &side.pd));
    OK(adv_create_cq(side.device, cq, &side.cq));
    OK(adv_create_qp(side.pd, side.cq, side.cq, qp, &side.qp));
    OK(adv_register(side.pd, side.memory, MEMORY, ALL_ACCESS, &side.region));
    return side;
}

static inline struct side open_side(const adv_cq_config *cq, const adv_qp_config *qp) {
    return open_side_on("udp:127.0.0.1", cq, qp);
}

// Parents go first, which is allowed.
static inline void close_side(struct side side) {
    adv_close_device(side.device);
    adv_destroy_pd(side.pd);
    adv_destroy_cq(side.cq);
    adv_deregister(side.region);
    adv_destroy_qp(side.qp);
    free(side.memory);
}

static inline adv_endpoint endpoint_of(const adv_qp *qp) {
    adv_endpoint endpoint;
    OK(adv_query_endpoint(qp, &endpoint));
    return endpoint;
}

static inline void connect_qps(const adv_qp *a, const adv_qp *b) {
    adv_endpoint of_a = endpoint_of(a), of_b = endpoint_of(b);
    OK(adv_connect_qp(a, &of_b));
    OK(adv_connect_qp(b, &of_a));
}

static inline adv_completion next_completion(const adv_cq *cq) {
    adv_completion done;
    CHECK(adv_wait_cq(cq, &done, 1, PATIENCE_MS) == 1);
    return done;
}

static inline adv_completion next_success(const adv_cq *cq, uint64_t id, uint32_t kind) {
    adv_completion done = next_completion(cq);
    CHECK(done.status == ADV_STATUS_SUCCESS && done.id == id && done.kind == kind);
    return done;
}

static inline void post_receive(struct side side, uint64_t id, size_t offset, uint32_t length) {
    adv_sge sge = adv_region_sge(side.region, offset, length);
    OK(adv_post_recv(side.qp, &(adv_recv_request){.id = id, .sges = &sge, .sge_count = 1}, 1, NULL));
}

// Posts `request`, signalled, on `length` bytes at `offset`.
static inline void post_request(struct side side, adv_send_request request, size_t offset, uint32_t length) {
    adv_sge sge = adv_region_sge(side.region, offset, length);
    request.sges = &sge, request.sge_count = 1, request.flags |= ADV_SEND_SIGNALED;
    OK(adv_post_send(side.qp, &request, 1, NULL));
}

// A request aimed at `offset` in the other side's memory.
static inline adv_send_request aimed(uint32_t op, struct side target, size_t offset) {
    return (adv_send_request){.id = op, .op = op, .remote_key = adv_region_rkey(target.region),
                              .remote_address = adv_region_address(target.region) + offset};
}

#endif
