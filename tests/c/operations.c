// Every feature of the transport, through the C ABI.
#include "check.h"

static void fill(uint8_t *bytes, size_t length, unsigned seed) {
    for (size_t i = 0; i < length; i++) bytes[i] = (i + seed) % 251;
}

static void reliable_operations_move_the_right_bytes(void) {
    struct side a = open_side(NULL, &(adv_qp_config){.size = sizeof(adv_qp_config), .max_send_sges = 2});
    struct side b = open_side(NULL, NULL);
    post_receive(b, 70, 0, 20000);
    connect_qps(a.qp, b.qp);
    fill(a.memory, MEMORY / 2, 1);

    adv_sge halves[] = {adv_region_sge(a.region, 100, 9000), adv_region_sge(a.region, 0, 100)};
    adv_send_request send = {.id = 1, .op = ADV_OP_SEND_WITH_IMMEDIATE, .immediate = 0x01020304, .sges = halves,
                             .sge_count = 2, .flags = ADV_SEND_SIGNALED};
    OK(adv_post_send(a.qp, &send, 1, NULL));
    adv_completion got = next_success(b.cq, 70, ADV_COMPLETION_RECV);
    CHECK(got.length == 9100 && got.flags == ADV_HAS_IMMEDIATE && got.immediate == 0x01020304 && got.timestamp == 0);
    CHECK(got.qpn == adv_qp_number(b.qp) && !memcmp(b.memory, a.memory + 100, 9000) && !memcmp(b.memory + 9000, a.memory, 100));
    next_success(a.cq, 1, ADV_COMPLETION_SEND);

    post_request(a, aimed(ADV_OP_WRITE, b, 20000), 7, 10000);
    for (uint64_t end = deadline(); __atomic_load_n(&b.memory[29999], __ATOMIC_ACQUIRE) != a.memory[10006]; sched_yield())
        CHECK(adv_progress(b.device) == 0 && adv_clock_ns() < end);
    CHECK(!memcmp(b.memory + 20000, a.memory + 7, 10000));
    next_success(a.cq, ADV_OP_WRITE, ADV_COMPLETION_WRITE);

    post_request(a, aimed(ADV_OP_READ, b, 20000), 40000, 10000);
    next_success(a.cq, ADV_OP_READ, ADV_COMPLETION_READ);
    CHECK(!memcmp(a.memory + 40000, a.memory + 7, 10000));

    uint64_t *word = (uint64_t *)(b.memory + 50000), *fetched = (uint64_t *)(a.memory + 50000);
    adv_send_request add = aimed(ADV_OP_FETCH_ADD, b, 50000), swap = aimed(ADV_OP_COMPARE_SWAP, b, 50000);
    *word = 40, add.operand = 2, swap.compare = 42, swap.operand = 7, swap.flags = ADV_SEND_FENCE;
    post_request(a, add, 50000, 8);
    post_request(a, swap, 50008, 8);
    next_success(a.cq, ADV_OP_FETCH_ADD, ADV_COMPLETION_FETCH_ADD);
    next_success(a.cq, ADV_OP_COMPARE_SWAP, ADV_COMPLETION_COMPARE_SWAP);
    CHECK(fetched[0] == 40 && fetched[1] == 42 && *word == 7);

    uint64_t of_device, of_qp;
    OK(adv_query_device_counter(b.device, "bytes_received", &of_device));
    OK(adv_query_qp_counter(b.qp, "bytes_received", &of_qp));
    CHECK(of_device >= of_qp && of_qp >= 19100);
    for (size_t i = 0; adv_counter_name(i); i++) OK(adv_query_qp_counter(a.qp, adv_counter_name(i), &of_qp));
    CHECK(!strcmp(adv_counter_name(0), "packets_sent"));
    close_side(a), close_side(b);
}

static void a_window_takes_an_atomic_write_until_it_is_invalidated(void) {
    struct side a = open_side(NULL, NULL), b = open_side(NULL, NULL);
    adv_region *hidden;
    adv_window *window;
    adv_send_request bind;
    OK(adv_register(b.pd, b.memory, MEMORY, ADV_ACCESS_LOCAL_WRITE | ADV_ACCESS_WINDOW_BIND, &hidden));
    REFUSED(adv_create_window(b.pd, 3, &window), EINVAL, "1 or 2");
    OK(adv_create_window(b.pd, 2, &window));
    OK(adv_bind_request(window, hidden, 64, 8, ADV_ACCESS_REMOTE_WRITE, &bind));
    post_receive(b, 1, 0, 8);
    connect_qps(a.qp, b.qp);
    bind.flags = ADV_SEND_SIGNALED;
    OK(adv_post_send(b.qp, &bind, 1, NULL));
    next_success(b.cq, 0, ADV_COMPLETION_BIND_WINDOW);

    adv_send_request write = {.op = ADV_OP_ATOMIC_WRITE, .remote_key = bind.remote_key, .remote_address = bind.remote_address, .operand = 7};
    adv_send_request steps[] = {write, {.op = ADV_OP_SEND_WITH_INVALIDATE, .remote_key = bind.remote_key}, write};
    steps[2].operand = 8, steps[2].id = 2;
    OK(adv_post_send(a.qp, steps, 3, NULL));
    adv_completion got = next_success(b.cq, 1, ADV_COMPLETION_RECV), refused = next_completion(a.cq);
    CHECK(got.flags == ADV_HAS_INVALIDATED && got.immediate == bind.remote_key);
    CHECK(refused.id == 2 && refused.status == ADV_STATUS_REMOTE_ACCESS && *(uint64_t *)(b.memory + 64) == 7);
    adv_deregister(hidden);
    adv_destroy_window(window);
    close_side(a), close_side(b);
}

static void datagrams_carry_their_header_and_sender(void) {
    adv_qp_config ud = {.size = sizeof ud, .qp_type = ADV_QP_UD, .qkey = 99};
    struct side a = open_side(NULL, &ud), b = open_side(NULL, &ud);
    adv_endpoint peer = endpoint_of(b.qp);
    adv_address_handle *handle;
    OK(adv_create_address_handle(a.pd, &peer, &(adv_address_config){sizeof(adv_address_config), 26 * 4}, &handle));
    post_receive(b, 1, 0, 140);
    fill(a.memory, 100, 2);
    adv_send_request send = {.op = ADV_OP_SEND, .address_handle = handle, .remote_qpn = peer.qpn, .remote_key = peer.qkey};
    post_request(a, send, 0, 100);
    adv_completion got = next_success(b.cq, 1, ADV_COMPLETION_RECV);
    CHECK(got.length == 140 && got.flags == ADV_HAS_GRH && got.source_qpn == adv_qp_number(a.qp));
    // An IPv4 header takes the last 20 of the 40 bytes.
    CHECK(peer.qkey == 99 && b.memory[21] >> 2 == 26 && !memcmp(b.memory + 40, a.memory, 100));
    next_success(a.cq, 0, ADV_COMPLETION_SEND);
    adv_destroy_address_handle(handle);
    close_side(a), close_side(b);
}

static void a_shared_receive_queue_serves_uc_and_warns_when_low(void) {
    adv_qp_config uc = {.size = sizeof uc, .qp_type = ADV_QP_UC};
    struct side a = open_side(NULL, &uc), b = open_side(NULL, NULL);
    adv_srq *srq;
    adv_srq_config config = {.size = sizeof config, .depth = 4, .context = 55}, granted = {.size = sizeof granted};
    OK(adv_create_srq(b.pd, &config, &srq));
    OK(adv_query_srq_config(srq, &granted));
    CHECK(granted.depth >= 4 && granted.max_sges == 1 && granted.context == 55);
    adv_destroy_qp(b.qp);
    uc.srq = srq;
    OK(adv_create_qp(b.pd, b.cq, b.cq, &uc, &b.qp));
    connect_qps(a.qp, b.qp);
    OK(adv_post_srq_recv(srq, &(adv_recv_request){.id = 3}, 1, NULL));
    OK(adv_arm_srq(srq, 1));
    adv_destroy_srq(srq);

    fill(a.memory, 64, 3);
    post_request(a, aimed(ADV_OP_WRITE_WITH_IMMEDIATE, b, 0), 0, 64);
    CHECK(next_success(b.cq, 3, ADV_COMPLETION_RECV_WRITE).length == 64 && !memcmp(a.memory, b.memory, 64));
    adv_event event;
    CHECK(becomes_readable(adv_device_event_fd(b.device)) && adv_take_device_event(b.device, &event) == 1);
    CHECK(event.kind == ADV_EVENT_SRQ_LIMIT && event.context == 55 && !strcmp(adv_event_name(event.kind), "SRQ_LIMIT"));
    CHECK(adv_take_device_event(b.device, &event) == 0);
    close_side(a), close_side(b);
}

static void a_sleeper_is_woken_and_told_when_the_message_came(void) {
    adv_cq_config cq = {.size = sizeof cq, .depth = 8, .flags = ADV_CQ_EVENTS | ADV_CQ_TIMESTAMPS};
    struct side a = open_side(NULL, NULL), b = open_side(&cq, NULL);
    connect_qps(a.qp, b.qp);
    post_receive(b, 1, 0, 8);
    OK(adv_arm_cq(b.cq, ADV_ARM_SOLICITED_ONLY));
    CHECK(adv_cq_depth(b.cq) >= 8 && adv_take_cq_event(b.cq) == 0);
    uint64_t before = adv_clock_ns();
    post_request(a, (adv_send_request){.op = ADV_OP_SEND, .flags = ADV_SEND_SOLICITED}, 0, 8);
    CHECK(becomes_readable(adv_cq_event_fd(b.cq)) && adv_take_cq_event(b.cq) == 1);
    uint64_t stamp = next_success(b.cq, 1, ADV_COMPLETION_RECV).timestamp;
    CHECK(before <= stamp && stamp <= adv_clock_ns());
    close_side(a), close_side(b);
}

static void move_to(const adv_qp *qp, uint32_t state) {
    OK(adv_modify_qp(qp, &(adv_qp_attributes){.size = sizeof(adv_qp_attributes), .mask = ADV_ATTR_STATE, .state = state}));
    CHECK(adv_qp_state(qp) == (int)state);
}

static void a_failed_queue_pair_says_why_and_can_be_used_again(void) {
    struct side a = open_side(NULL, NULL), b = open_side(NULL, &(adv_qp_config){.size = sizeof(adv_qp_config), .context = 9});
    connect_qps(a.qp, b.qp);
    post_receive(a, 5, 0, 8);
    post_request(a, aimed(ADV_OP_WRITE, b, MEMORY - 7), 0, 8);
    adv_completion failed = next_completion(a.cq), flushed = next_completion(a.cq);
    CHECK(!strcmp(adv_status_name(failed.status), "REMOTE_ACCESS") && strstr(adv_status_message(failed.status), "rkey"));
    CHECK(flushed.id == 5 && flushed.status == ADV_STATUS_FLUSHED && adv_qp_state(a.qp) == ADV_STATE_ERROR);
    adv_event event;
    CHECK(becomes_readable(adv_device_event_fd(b.device)) && adv_take_device_event(b.device, &event) == 1);
    CHECK(event.kind == ADV_EVENT_QP_ACCESS && event.qpn == adv_qp_number(b.qp) && event.context == 9);

    // One side connects in one call, and the other step by step.
    move_to(a.qp, ADV_STATE_RESET), move_to(b.qp, ADV_STATE_RESET), move_to(b.qp, ADV_STATE_INIT);
    adv_endpoint of_a = endpoint_of(a.qp), of_b;
    OK(adv_query_endpoint_toward(b.qp, " 127.0.0.1\n", &of_b));
    OK(adv_connect_qp(a.qp, &of_b));
    adv_qp_attributes ready = {.size = sizeof ready, .state = ADV_STATE_READY_TO_RECEIVE, .udp_port = of_a.udp_port,
                               .remote_qpn = of_a.qpn, .recv_psn = of_a.psn, .mtu = of_a.mtu, .min_rnr_timer = 3};
    ready.mask = ADV_ATTR_STATE | ADV_ATTR_DESTINATION | ADV_ATTR_REMOTE_QPN | ADV_ATTR_RECV_PSN | ADV_ATTR_MTU |
                 ADV_ATTR_MIN_RNR_TIMER;
    memcpy(ready.gid, of_a.gid, sizeof ready.gid);
    OK(adv_modify_qp(b.qp, &ready));
    move_to(b.qp, ADV_STATE_READY_TO_SEND);
    adv_qp_attributes now = {.size = sizeof now};
    OK(adv_query_qp(b.qp, &now));
    CHECK((now.mask & ready.mask) == ready.mask && now.remote_qpn == of_a.qpn && now.min_rnr_timer == 3);
    post_request(a, aimed(ADV_OP_WRITE, b, MEMORY - 8), 0, 8);
    next_success(a.cq, ADV_OP_WRITE, ADV_COMPLETION_WRITE);
    close_side(a), close_side(b);
}

static void arenas_and_offset_regions_are_reachable(void) {
    struct side a = open_side(NULL, NULL), b = open_side(NULL, NULL);
    connect_qps(a.qp, b.qp);
    adv_arena *arena;
    adv_deregister(a.region), adv_deregister(b.region);
    OK(adv_create_arena(5000, ADV_ANY_NODE, &arena));
    uint8_t *bytes = adv_arena_data(arena);
    CHECK(adv_arena_size(arena) == 5000 && (uintptr_t)bytes % (2 << 20) == 0 && adv_arena_pages(arena) >= ADV_PAGES_PLAIN);
    OK(adv_register_arena(a.pd, arena, 0, &a.region));
    adv_destroy_arena(arena);
    OK(adv_register_at(b.pd, b.memory, MEMORY, 0, ALL_ACCESS, &b.region));
    CHECK(adv_region_address(b.region) == 0 && adv_region_size(a.region) == 5000);
    CHECK(adv_region_lkey(a.region) == adv_region_sge(a.region, 0, 1).lkey);
    fill(bytes, 5000, 4);
    post_request(a, aimed(ADV_OP_WRITE, b, 16), 0, 5000);
    next_success(a.cq, ADV_OP_WRITE, ADV_COMPLETION_WRITE);
    CHECK(!memcmp(b.memory + 16, bytes, 5000));
    close_side(a), close_side(b);
}

static void a_wait_ends_and_a_queue_pair_tells_its_wire(void) {
    struct side a = open_side(NULL, NULL), b = open_side(NULL, NULL);
    adv_completion done;
    uint64_t start = adv_clock_ns();
    CHECK(adv_wait_cq(a.cq, &done, 1, 0) == 0 && adv_wait_cq(a.cq, &done, 1, 20) == 0);
    CHECK(adv_clock_ns() - start >= 20000000);
    REFUSED(adv_wait_cq(a.cq, &done, 0, -1), EINVAL, "at least one");
    CHECK(adv_qp_wire(a.qp) == ADV_WIRE_NONE);
    connect_qps(a.qp, b.qp);
    // Under valgrind the handshake may take longer than the first requests wait for it.
    for (uint64_t end = deadline(); adv_qp_wire(a.qp) != ADV_WIRE_CHANNEL; sched_yield()) CHECK(adv_clock_ns() < end);
    post_request(a, aimed(ADV_OP_WRITE, b, 0), 0, 8);
    CHECK(adv_wait_cq(a.cq, &done, 1, -1) == 1 && done.status == ADV_STATUS_SUCCESS);
    close_side(a), close_side(b);
}

static void zero_is_the_default_and_adv_zero_is_zero(void) {
    adv_qp_config config = {.size = sizeof config, .retry_count = ADV_ZERO, .flags = ADV_QP_SIGNAL_ALL};
    struct side side = open_side(NULL, &config);
    OK(adv_query_qp_config(side.qp, &config));
    CHECK(config.retry_count == 0 && config.rnr_retry == 7 && config.send_depth == 128 && config.qp_type == ADV_QP_RC);
    CHECK(config.flags == ADV_QP_SIGNAL_ALL && config.size == sizeof config);
    adv_device_info info = {.size = sizeof info};
    OK(adv_query_device(side.device, &info));
    CHECK(info.kind == ADV_DEVICE_UDP && info.link_layer == ADV_LINK_ROCE_V2 && info.max_message == 1 << 30);
    CHECK(!strcmp(info.name, "udp:127.0.0.1") && !strcmp(info.interface, "lo") && info.capabilities & ADV_CAP_ATOMICS);
    char version[32];
    sprintf(version, "%d.%d.%d", ADV_VERSION_MAJOR, ADV_VERSION_MINOR, ADV_VERSION_PATCH);
    CHECK(!strcmp(adv_version(), version));
    close_side(side);
}

static void a_listed_device_opens_as_described(void) {
    adv_device_list *list;
    adv_device_info listed = {.size = sizeof listed}, opened = listed;
    adv_gid_info address = {.size = sizeof address};
    size_t index = 0;
    OK(adv_list_devices(&list));
    do OK(adv_query_listed_device(list, index, &listed));
    while (strcmp(listed.interface, "lo") && ++index);
    OK(adv_query_listed_gid(list, index, 0, &address));
    CHECK(!*adv_listed_device_obstacle(list, index) && !strcmp(address.interface, "lo"));
    adv_device *device;
    OK(adv_open_device(listed.name, &device));
    OK(adv_query_device(device, &opened));
    CHECK(!memcmp(opened.gid, address.gid, sizeof(adv_gid)) && opened.mtu == listed.mtu && opened.max_qps == listed.max_qps);
    REFUSED(adv_query_listed_gid(list, index, 1000, &address), ENOENT, "`entry`");
    REFUSED(adv_query_listed_device(list, adv_device_list_length(list), &listed), ENOENT, "`index`");
    adv_close_device(device);
    adv_destroy_device_list(list);
}

int main(void) {
    a_listed_device_opens_as_described();
    reliable_operations_move_the_right_bytes();
    a_window_takes_an_atomic_write_until_it_is_invalidated();
    datagrams_carry_their_header_and_sender();
    a_shared_receive_queue_serves_uc_and_warns_when_low();
    a_sleeper_is_woken_and_told_when_the_message_came();
    a_failed_queue_pair_says_why_and_can_be_used_again();
    arenas_and_offset_regions_are_reachable();
    a_wait_ends_and_a_queue_pair_tells_its_wire();
    zero_is_the_default_and_adv_zero_is_zero();
    return 0;
}
