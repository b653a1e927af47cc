// A stream of messages between two processes, posted in batches with one completion for each batch.
//
//   server$ bandwidth -d udp:192.0.2.1
//   client$ bandwidth -d udp:192.0.2.2 192.0.2.1 -s 3500 -n 1000000 --cpu 1
#include "pair.h"

enum { BYTES_IN_FLIGHT = 8 << 20, MAX_DEPTH = MAX_RECEIVES / 4 };

// iWARP ends a connection when a SEND finds no receive. So there the server WRITEs how many it has posted again
// to the first word of the client's region.
static bool needs_credit(const struct pair *p) { return p->info.link_layer == ADV_LINK_IWARP && p->test.op == ADV_OP_SEND; }

static uint64_t credit(const struct pair *p) {
    return p->recv_depth + __atomic_load_n((const uint64_t *)p->memory, __ATOMIC_ACQUIRE);
}

static void grant_credit(struct pair *p) {
    uint64_t reposted = p->receives_posted - p->recv_depth;
    adv_sge sge = {.address = (uintptr_t)&reposted, .length = sizeof reposted};
    adv_send_request request = {.op = ADV_OP_WRITE, .flags = ADV_SEND_INLINE, .sges = &sge, .sge_count = 1,
                                .remote_address = p->peer.address, .remote_key = p->peer.key};
    post(p, &request, 1, true);
}

static void serve(struct pair *p) {
    while (!p->peer_finished) {
        poll_pair(p);
        if (p->receives_posted - p->received > p->recv_depth - p->recv_depth / 8) continue;
        replenish(p);
        if (needs_credit(p)) grant_credit(p);
    }
}

// Sends `count` messages, and returns once all have completed.
static void stream(struct pair *p, adv_send_request *batch, uint64_t batch_size, uint64_t count) {
    for (uint64_t left = count; left;) {
        uint64_t now = left < batch_size ? left : batch_size;
        while (needs_credit(p) && p->posted + now > credit(p)) poll_pair(p);
        post(p, batch, now, true);
        left -= now;
    }
    while (p->completed < p->posted) poll_pair(p);
}

static void measure(struct pair *p) {
    adv_sge sge;
    adv_send_request batch[MAX_DEPTH / 4];
    uint32_t batch_size = (p->send_depth + 3) / 4;
    for (uint32_t i = 0; i < batch_size; i++) batch[i] = test_request(p, &sge);

    for (uint64_t warm = adv_clock_ns() + WARM_UP_NS; adv_clock_ns() < warm;) stream(p, batch, batch_size, p->send_depth);
    uint64_t start = adv_clock_ns();
    stream(p, batch, batch_size, p->test.iterations);
    double per_ns = (double)p->test.iterations / (adv_clock_ns() - start);
    printf("%s of %" PRIu32 " bytes on %s, %" PRIu64 " messages: %.3f Gbit/s, %.0f messages/s\n", p->op_name, p->test.size,
           p->info.name, p->test.iterations, per_ns * p->test.size * 8, per_ns * 1e9);
}

int main(int argc, char **argv) {
    struct pair p = {.test = {.name = "bandwidth", .size = 65536, .iterations = 50000}};
    start(&p, argc, argv);
    meet(&p);
    uint32_t depth = BYTES_IN_FLIGHT / p.test.size;
    depth = depth < 2 ? 2 : depth > MAX_DEPTH ? MAX_DEPTH : depth;
    connect_pair(&p, depth, 4 * depth, needs_credit(&p) ? sizeof(uint64_t) : ADV_ZERO);
    if (p.server) measure(&p);
    else serve(&p);
    finish(&p);
    return 0;
}
