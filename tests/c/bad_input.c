// Wrong arguments give an errno and a message that names the fault, and leave everything usable.
// tests/c/nulls.awk writes the calls in which every pointer is NULL.
#include "check.h"

#include <pthread.h>

static void each_null_is_named(struct side s) {
    adv_qp *qp = s.qp;
    adv_region *region;
    adv_address_handle *handle;
    adv_endpoint endpoint = endpoint_of(s.qp);
    REFUSED(adv_open_device("udp:127.0.0.1", NULL), EINVAL, "`out`");
    REFUSED(adv_create_qp(NULL, s.cq, s.cq, NULL, &qp), EINVAL, "`pd`");
    CHECK(qp == NULL);
    REFUSED(adv_create_qp(s.pd, NULL, s.cq, NULL, &qp), EINVAL, "`send_cq`");
    REFUSED(adv_create_qp(s.pd, s.cq, NULL, NULL, &qp), EINVAL, "`recv_cq`");
    REFUSED(adv_query_device(s.device, NULL), EINVAL, "`info`");
    REFUSED(adv_take_device_event(s.device, NULL), EINVAL, "`event`");
    REFUSED(adv_register(s.pd, NULL, 8, 0, &region), EINVAL, "null");
    REFUSED(adv_register_arena(s.pd, NULL, 0, &region), EINVAL, "`arena`");
    REFUSED(adv_poll_cq(s.cq, NULL, 1), EINVAL, "`completions`");
    REFUSED(adv_query_endpoint(s.qp, NULL), EINVAL, "`endpoint`");
    REFUSED(adv_query_endpoint_toward(s.qp, NULL, &endpoint), EINVAL, "`peer_ip`");
    REFUSED(adv_connect_qp(s.qp, NULL), EINVAL, "`peer`");
    REFUSED(adv_modify_qp(s.qp, NULL), EINVAL, "`changes`");
    REFUSED(adv_query_qp(s.qp, NULL), EINVAL, "`attributes`");
    REFUSED(adv_query_qp_config(s.qp, NULL), EINVAL, "`config`");
    REFUSED(adv_create_address_handle(s.pd, NULL, NULL, &handle), EINVAL, "`peer`");
    REFUSED(adv_post_send(s.qp, NULL, 1, NULL), EINVAL, "`requests`");
    REFUSED(adv_post_recv(s.qp, NULL, 1, NULL), EINVAL, "`requests`");
    REFUSED(adv_query_qp_counter(s.qp, NULL, &(uint64_t){0}), EINVAL, "`name`");
    REFUSED(adv_query_device_counter(s.device, "timeouts", NULL), EINVAL, "`value`");
    OK(adv_poll_cq(s.cq, NULL, 0));
    OK(adv_post_recv(s.qp, NULL, 0, NULL));
}

static void struct_sizes_are_checked_and_may_grow(struct side s) {
    adv_cq *cq;
    const uint32_t wrong[] = {0, sizeof(void *), sizeof(adv_cq_config) - 1, 0xdeadbeef};
    for (int i = 0; i < 4; i++) {
        REFUSED(adv_create_cq(s.device, &(adv_cq_config){.size = wrong[i]}, &cq), EINVAL, "sizeof(adv_cq_config)");
        REFUSED(adv_query_device(s.device, &(adv_device_info){.size = wrong[i]}), EINVAL, "sizeof(adv_device_info)");
    }
    // What a program built against a later header passes.
    struct { adv_cq_config known; uint64_t newer; } config = {{.size = sizeof config}, 1};
    REFUSED(adv_create_cq(s.device, &config.known, &cq), E2BIG, "newer library");
    config.newer = 0;
    OK(adv_create_cq(s.device, &config.known, &cq));
    adv_destroy_cq(cq);
    struct { adv_device_info known; uint64_t newer, beyond; } info = {{.size = sizeof info - 8}, 1, 2};
    OK(adv_query_device(s.device, &info.known));
    CHECK(info.known.mtu >= 256 && info.newer == 0 && info.beyond == 2);
}

#define QP_WITH(...) adv_create_qp(s.pd, s.cq, s.cq, &(adv_qp_config){.size = sizeof(adv_qp_config), __VA_ARGS__}, &qp)
#define MODIFY(...) adv_modify_qp(s.qp, &(adv_qp_attributes){.size = sizeof(adv_qp_attributes), __VA_ARGS__})

static void wrong_values_are_named(struct side s) {
    adv_device *device;
    adv_qp *qp;
    adv_cq *cq;
    adv_arena *arena;
    adv_region *region;
    REFUSED(adv_open_device("tcp:127.0.0.1", &device), ENODEV, "udp");
    REFUSED(adv_open_device("udp:127.0.0.1,takeover_us=0", &device), EINVAL, "takeover_us");
    REFUSED(adv_open_device("udp:127.0.0.1,progress_cpu=1023", &device), EINVAL, "progress_cpu");
    REFUSED(adv_open_device("udp:\xff", &device), EINVAL, "UTF-8");
    char endless[5000] = "udp:127.0.0.1,";
    for (size_t at = strlen(endless); at < sizeof endless - 4; at += 2) strcpy(endless + at, "\xc3\xa9");
    REFUSED(adv_open_device(endless, &device), EINVAL, "device option");

    REFUSED(QP_WITH(.qp_type = 9), EINVAL, "qp_type");
    REFUSED(QP_WITH(.flags = 2), EINVAL, "flags");
    REFUSED(QP_WITH(.access = 16), EINVAL, "access");
    REFUSED(QP_WITH(.send_depth = 1u << 31), EINVAL, "max_queue_depth");
    REFUSED(QP_WITH(.max_send_sges = 1000), EINVAL, "max_sges");
    REFUSED(QP_WITH(.max_inline = 1 << 20), EINVAL, "max_inline");
    REFUSED(QP_WITH(.mtu = 1500), EINVAL, "path MTU");
    REFUSED(QP_WITH(.retry_count = 8), EINVAL, "retry_count");
    REFUSED(QP_WITH(.timeout = 256 + 14), EINVAL, "timeout");
    REFUSED(MODIFY(.mask = 1u << 31), EINVAL, "mask");
    REFUSED(MODIFY(.mask = ADV_ATTR_STATE, .state = 4), EINVAL, "ADV_STATE_");
    CHECK(MODIFY(.mask = ADV_ATTR_STATE, .state = ADV_STATE_READY_TO_SEND) == -EINVAL);
    REFUSED(adv_connect_qp(s.qp, &(adv_endpoint){.qpn = 0}), EINVAL, "endpoint is empty");
    REFUSED(adv_query_endpoint_toward(s.qp, "localhost", &(adv_endpoint){.qpn = 0}), EINVAL, "numeric");
    CHECK(adv_qp_state(s.qp) == ADV_STATE_INIT);

    REFUSED(adv_create_cq(s.device, &(adv_cq_config){.size = sizeof(adv_cq_config), .depth = -2}, &cq), EINVAL, "max_cq_depth");
    REFUSED(adv_cq_event_fd(s.cq), EINVAL, "ADV_CQ_EVENTS");
    REFUSED(adv_arm_cq(s.cq, 2), EINVAL, "flags");
    REFUSED(adv_poll_cq(s.cq, &(adv_completion){.id = 0}, -1), EINVAL, "negative");
    REFUSED(adv_create_arena(0, ADV_ANY_NODE, &arena), EINVAL, "0 bytes");
    REFUSED(adv_create_arena(SIZE_MAX, ADV_ANY_NODE, &arena), EINVAL, "bytes");
    REFUSED(adv_create_arena(8, -2, &arena), EINVAL, "NUMA node -2");
    REFUSED(adv_create_arena(8, 5000, &arena), EINVAL, "NUMA node 5000");
    REFUSED(adv_register(s.pd, s.memory, SIZE_MAX, 0, &region), EINVAL, "address space");
    REFUSED(adv_register(s.pd, s.memory, 8, ADV_ACCESS_REMOTE_WRITE, &region), EINVAL, "LOCAL_WRITE");
    REFUSED(adv_register(s.pd, s.memory, 8, 1 << 30, &region), EINVAL, "unknown bit");
    REFUSED(adv_query_qp_counter(s.qp, "pakcets_sent", &(uint64_t){0}), ENOENT, "adv_counter_name");
    CHECK(!strcmp(adv_status_name(999), "UNKNOWN") && adv_status_message(999) && !adv_counter_name(SIZE_MAX));
}

#define SEND_WITH(...) adv_post_send(a.qp, &(adv_send_request){__VA_ARGS__}, 1, NULL)

static void wrong_requests_and_full_queues_lose_nothing(void) {
    adv_qp_config small = {.size = sizeof small, .send_depth = 4, .recv_depth = 4, .flags = ADV_QP_SIGNAL_ALL};
    struct side a = open_side(NULL, &small), b = open_side(NULL, &small);
    adv_sge sge = adv_region_sge(a.region, 0, 100), huge = adv_region_sge(a.region, 0, (1 << 30) + 1), null = {0, 8, 0};
    adv_qp *qp;
    REFUSED(adv_create_qp(a.pd, b.cq, b.cq, NULL, &qp), EINVAL, "another device");
    REFUSED(SEND_WITH(.op = ADV_OP_SEND), EINVAL, "connect it first");
    connect_qps(a.qp, b.qp);
    adv_endpoint peer = endpoint_of(b.qp);
    REFUSED(adv_connect_qp(a.qp, &peer), EISCONN, "reset");
    REFUSED(SEND_WITH(.op = 99), EINVAL, "operation");
    REFUSED(SEND_WITH(.flags = 1 << 20), EINVAL, "flags");
    REFUSED(SEND_WITH(.sge_count = 1), EINVAL, "null");
    REFUSED(SEND_WITH(.sges = &sge, .sge_count = -1), EINVAL, "max_send_sges");
    REFUSED(SEND_WITH(.sges = &sge, .sge_count = 1, .flags = ADV_SEND_INLINE), EINVAL, "max_inline");
    REFUSED(SEND_WITH(.sges = &null, .sge_count = 1, .flags = ADV_SEND_INLINE), EINVAL, "null");
    REFUSED(SEND_WITH(.sges = &huge, .sge_count = 1), EMSGSIZE, "max_message");
    REFUSED(SEND_WITH(.sges = &sge, .sge_count = 1, .op = ADV_OP_FETCH_ADD), EINVAL, "8 bytes");
    REFUSED(adv_post_recv(b.qp, &(adv_recv_request){.sge_count = 1}, 1, NULL), EINVAL, "null");

    adv_send_request sends[6];
    adv_recv_request receives[6];
    for (int i = 0; i < 6; i++) sends[i] = (adv_send_request){.id = i, .op = ADV_OP_SEND}, receives[i] = (adv_recv_request){.id = i};
    size_t posted;
    // With no receive at the peer, no send can complete and make room.
    REFUSED(adv_post_send(a.qp, sends, 6, &posted), ENOMEM, "send queue is full");
    CHECK(posted == 4);
    REFUSED(adv_post_recv(a.qp, receives, 6, &posted), ENOMEM, "receive queue is full");
    CHECK(posted == 4);
    OK(adv_post_recv(b.qp, receives, 4, &posted));
    for (int i = 0; i < 4; i++) next_success(b.cq, i, ADV_COMPLETION_RECV), next_success(a.cq, i, ADV_COMPLETION_SEND);

    post_request(a, aimed(ADV_OP_WRITE, b, 0), MEMORY - 1, 2);
    CHECK(next_completion(a.cq).status == ADV_STATUS_LOCAL_PROTECTION);
    close_side(a), close_side(b);
}

static void *fail_elsewhere(void *unused) {
    CHECK(!*adv_last_error());
    REFUSED(adv_progress(NULL), EINVAL, "`device`");
    return unused;
}

static void each_thread_has_its_own_message(void) {
    pthread_t thread;
    CHECK(adv_qp_state(NULL) == -EINVAL);
    OK(pthread_create(&thread, NULL, fail_elsewhere, NULL) || pthread_join(thread, NULL));
    CHECK(strstr(adv_last_error(), "`qp`"));
}

int main(void) {
    struct side side = open_side(NULL, NULL);
    each_null_is_named(side);
    struct_sizes_are_checked_and_may_grow(side);
    wrong_values_are_named(side);
    close_side(side);
    wrong_requests_and_full_queues_lose_nothing();
    each_thread_has_its_own_message();
    return 0;
}
