// Round trips between two processes: a ping-pong for SEND and WRITE, post to completion for READ and atomics.
//
//   server$ latency -d udp:192.0.2.1
//   client$ latency -d udp:192.0.2.2 192.0.2.1 -s 64 -n 100000 --op write --cpu 1
#include "pair.h"

enum { SEND_DEPTH = 128, RECV_DEPTH = 64, MAX_INLINE = 256 };

// A WRITE's last byte lands last, so it can announce the message. It differs from one message to the next.
static uint8_t marker(uint64_t sequence) { return sequence % 255 + 1; }

static void transmit(struct pair *p, adv_send_request *request, uint64_t sequence) {
    if (p->test.op == ADV_OP_WRITE) p->memory[p->source + p->test.size - 1] = marker(sequence);
    post(p, request, 1, fetches(p->test.op) || sequence % (SEND_DEPTH / 2) == 0);
    // The receive is replaced while the message is on its way.
    if (p->test.op == ADV_OP_SEND) replenish(p);
}

static bool has_arrived(const struct pair *p, uint64_t sequence) {
    if (p->test.op == ADV_OP_SEND) return p->received > sequence;
    if (p->test.op == ADV_OP_WRITE)
        return __atomic_load_n(&p->memory[p->sink + p->test.size - 1], __ATOMIC_ACQUIRE) == marker(sequence);
    return p->completed > sequence;
}

static void echo(struct pair *p, adv_send_request *request) {
    for (uint64_t sequence = 0; !p->peer_finished;) {
        poll_pair(p);
        if (has_arrived(p, sequence)) transmit(p, request, sequence++);
    }
}

static uint64_t round_trip(struct pair *p, adv_send_request *request) {
    uint64_t sequence = p->posted, start = adv_clock_ns();
    transmit(p, request, sequence);
    do poll_pair(p);
    while (!has_arrived(p, sequence));
    return adv_clock_ns() - start;
}

static int ascending(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static void probe(struct pair *p, adv_send_request *request) {
    uint64_t count = p->test.iterations, *ns = calloc(count, sizeof *ns);
    if (!ns) err(1, "cannot keep %" PRIu64 " samples", count);
    for (uint64_t warm = adv_clock_ns() + WARM_UP_NS; adv_clock_ns() < warm;) round_trip(p, request);
    for (uint64_t i = 0; i < count; i++) ns[i] = round_trip(p, request);

    qsort(ns, count, sizeof *ns, ascending);
    printf("%s of %" PRIu32 " bytes on %s, %" PRIu64 " round trips in us: min %.3f p50 %.3f", p->op_name, p->test.size,
           p->info.name, count, ns[0] / 1e3, ns[count / 2] / 1e3);
    // A percentile says something only if a sample lies beyond it.
    if (count >= 100) printf(" p99 %.3f", ns[(count - 1) * 99 / 100] / 1e3);
    if (count >= 1000) printf(" p99.9 %.3f", ns[(count - 1) * 999 / 1000] / 1e3);
    printf(" max %.3f\n", ns[count - 1] / 1e3);
    free(ns);
}

int main(int argc, char **argv) {
    struct pair p = {.test = {.name = "latency", .size = 64, .iterations = 100000}};
    start(&p, argc, argv);
    meet(&p);
    uint32_t max_inline = p.info.max_inline < MAX_INLINE ? p.info.max_inline : MAX_INLINE;
    bool is_inline = p.test.size <= max_inline && !fetches(p.test.op);
    connect_pair(&p, SEND_DEPTH, RECV_DEPTH, is_inline ? p.test.size : ADV_ZERO);

    adv_sge sge;
    adv_send_request request = test_request(&p, &sge);
    request.flags = is_inline ? ADV_SEND_INLINE : 0;
    if (p.server) probe(&p, &request);
    else echo(&p, &request);
    finish(&p);
    return 0;
}
