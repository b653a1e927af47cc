// Posts and polls on a verbs device in phases, and has callgrind write out each phase's count. See tests/verbs/cost.
#define _GNU_SOURCE
#include <adverb.h>
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { EACH = 256, BATCH = 16, SEND_PHASES = 4, ALL = SEND_PHASES * EACH, SIZE = 8 };

static int check(int result) {
    if (result < 0) errx(1, "%s", adv_last_error());
    return result;
}

static void end_phase(int budget, int count, const char *name) {
    char label[100];
    snprintf(label, sizeof label, "%d %d %s", budget, count, name);
    CALLGRIND_DUMP_STATS_AT(label);
}

static void send_phase(adv_qp *qp, adv_send_request request, int batch, const char *name) {
    adv_send_request requests[BATCH];
    for (int i = 0; i < batch; i++) requests[i] = request;
    for (int i = 0; i < EACH; i += batch) check(adv_post_send(qp, requests, batch, NULL));
    // The aim is 60 for all. These two miss it by their further checks, and are only kept from growing.
    end_phase(request.flags & ADV_SEND_INLINE || request.op == ADV_OP_FETCH_ADD ? 72 : 60, EACH, name);
}

static void receive_phase(adv_qp *qp, const adv_sge *sge, int batch, const char *name) {
    adv_recv_request requests[BATCH];
    for (int i = 0; i < batch; i++) requests[i] = (adv_recv_request){.sges = sge, .sge_count = 1};
    for (int i = 0; i < ALL / 2; i += batch) check(adv_post_recv(qp, requests, batch, NULL));
    end_phase(60, ALL / 2, name);
}

static void poll_phase(adv_cq *cq, int batch, const char *name) {
    adv_completion done[BATCH];
    for (int i = 0; i < EACH; i += batch)
        if (check(adv_poll_cq(cq, done, batch)) != batch || done[0].status) errx(1, "a completion is missing");
    end_phase(40, EACH, name);
}

int main(void) {
    adv_device *device;
    adv_pd *pd;
    adv_arena *arena;
    adv_region *region;
    adv_cq *cq;
    adv_qp *qp;
    adv_endpoint itself;
    adv_cq_config cq_config = {.size = sizeof cq_config, .depth = ALL};
    adv_qp_config qp_config = {.size = sizeof qp_config, .send_depth = ALL + EACH, .recv_depth = ALL};
    check(adv_open_device("verbs", &device));
    check(adv_create_pd(device, &pd));
    check(adv_create_arena(4096, ADV_ANY_NODE, &arena));
    check(adv_register_arena(pd, arena, ADV_ACCESS_LOCAL_WRITE | ADV_ACCESS_REMOTE_WRITE | ADV_ACCESS_REMOTE_ATOMIC, &region));
    check(adv_create_cq(device, &cq_config, &cq));
    check(adv_create_qp(pd, cq, cq, &qp_config, &qp));
    check(adv_query_endpoint(qp, &itself));
    check(adv_connect_qp(qp, &itself));

    adv_sge from = adv_region_sge(region, 0, SIZE), to = adv_region_sge(region, SIZE, SIZE);
    receive_phase(qp, &to, 1, "receive");
    receive_phase(qp, &to, BATCH, "receive, 16 in a call");
    adv_send_request send = {.op = ADV_OP_SEND, .sges = &from, .sge_count = 1}, inlined = send, add = send;
    inlined.flags = ADV_SEND_INLINE;
    add.op = ADV_OP_FETCH_ADD, add.operand = 1;
    add.remote_key = adv_region_rkey(region), add.remote_address = adv_region_address(region) + 2 * SIZE;
    send_phase(qp, send, 1, "send");
    send_phase(qp, send, BATCH, "send, 16 in a call");
    send_phase(qp, inlined, 1, "inline send");
    send_phase(qp, inlined, BATCH, "inline send, 16 in a call");
    send_phase(qp, add, 1, "fetch-and-add");

    // The additions come last, so once they have landed every receive has completed, and no poll is empty.
    const volatile uint64_t *sum = (uint64_t *)adv_arena_data(arena) + 2;
    while (*sum < EACH) usleep(1000);
    poll_phase(cq, 1, "completion");
    poll_phase(cq, BATCH, "completion, 16 in a call");

    // The short way for a lone request must fail as the general one does.
    size_t posted = 1;
    adv_recv_request receive = {.sges = &to, .sge_count = 1};
    send.op = 99;
    if (adv_post_send(qp, &send, 1, &posted) != -EINVAL || posted) errx(1, "an unknown operation was posted");
    for (int i = 0; i < 4 * ALL && !adv_post_recv(qp, &receive, 1, &posted); i++)
        if (posted != 1) errx(1, "a receive was not counted");
    if (posted || !strstr(adv_last_error(), "receive queue is full")) errx(1, "a full queue gave: %s", adv_last_error());
    return 0;
}
