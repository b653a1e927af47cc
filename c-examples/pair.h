// What latency.c and bandwidth.c share: options, one connected queue pair, and posting and polling on it.
// Both sides must have the same byte order, since structs cross the TCP connection as they are.
#ifndef PAIR_H
#define PAIR_H

#define _GNU_SOURCE
#include <adverb.h>
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <netdb.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WARM_UP_NS = 100000000, MAX_RECEIVES = 2048, POLL_BATCH = 256, PAGE = 4096 };
// The clock is read once in so many empty polls. A shorter wait than this makes no system call.
enum { SPINS = 128, UNDISTURBED_NS = 30000 };

// What the client asks for.
struct test {
    char name[16];
    uint32_t op, size;
    uint64_t iterations;
};

// What each side tells the other.
struct greeting {
    adv_endpoint endpoint;
    uint64_t address;
    uint32_t key, listener_port;
};

struct pair {
    struct test test;
    const char *server; // NULL on the server itself.
    const char *op_name, *port;
    int socket;
    char peer_ip[NI_MAXHOST];
    struct greeting peer;
    bool peer_finished;

    adv_device *device;
    adv_device_info info;
    adv_region *region;
    adv_cq *cq;
    adv_qp *qp;
    adv_connection *connection;
    // The region holds a page of control words, then what is sent, then what arrives.
    uint8_t *memory;
    size_t source, sink;
    adv_sge sink_sge;

    uint32_t send_depth, recv_depth, idle_polls;
    uint64_t posted, completed, receives_posted, received, idle_since;
};

static int check(int result) {
    if (result < 0) errx(1, "%s", adv_last_error());
    return result;
}

static uint64_t number(const char *option, uint64_t least, uint64_t most) {
    char *end;
    uint64_t value = strtoull(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
        errx(2, "%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not '%s'", option, least, most, optarg);
    return value;
}

static void pin(uint64_t cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set)) err(1, "cannot run on CPU %" PRIu64, cpu);
}

static bool fetches(uint32_t op) { return op == ADV_OP_READ || op == ADV_OP_FETCH_ADD || op == ADV_OP_COMPARE_SWAP; }

// Reads the options, whose defaults are in p->test, and opens the device.
static void start(struct pair *p, int argc, char **argv) {
    static const struct option options[] = {{"op", 1, 0, 'o'}, {"cpu", 1, 0, 'c'}, {"help", 0, 0, 'h'}, {0, 0, 0, 0}};
    static const char *const names[] = {"send", "write", "read", "fetch-add", "compare-swap"};
    static const uint32_t ops[] = {ADV_OP_SEND, ADV_OP_WRITE, ADV_OP_READ, ADV_OP_FETCH_ADD, ADV_OP_COMPARE_SWAP};
    const char *device = "";
    int64_t cpu = -1;
    p->op_name = "send", p->port = "18516";
    for (int option; (option = getopt_long(argc, argv, "d:s:n:p:h", options, NULL)) != -1;) {
        if (option == 'd') device = optarg;
        else if (option == 's') p->test.size = number("-s", 1, 1 << 30);
        else if (option == 'n') p->test.iterations = number("-n", 1, 1000000000);
        else if (option == 'p') number("-p", 1, 65535), p->port = optarg;
        else if (option == 'o') p->op_name = optarg;
        else if (option == 'c') cpu = number("--cpu", 0, CPU_SETSIZE - 1);
        else {
            fprintf(option == 'h' ? stdout : stderr,
                    "usage: %s [SERVER] [-d DEVICE] [-s BYTES] [-n ITERATIONS] [-p TCP_PORT] [--cpu N]\n"
                    "       [--op send|write|read|fetch-add|compare-swap]\n"
                    "Without SERVER it serves one run, with the client's -s, -n and --op.\n", argv[0]);
            exit(option == 'h' ? 0 : 2);
        }
    }
    if (argc - optind > 1) errx(2, "there is one SERVER, so '%s' is too much", argv[optind + 1]);
    p->server = argv[optind];
    size_t op = 0;
    while (strcmp(names[op], p->op_name))
        if (++op == 5) errx(2, "--op takes send, write, read, fetch-add or compare-swap, not '%s'", p->op_name);
    p->test.op = ops[op];
    if (fetches(p->test.op) && p->test.op != ADV_OP_READ) p->test.size = 8;

    // Where the name leaves a choice, as "auto" does, the route to the server settles it.
    char name[1024];
    snprintf(name, sizeof name, "%s%s%s", device, p->server ? ",peer=" : "", p->server ? p->server : "");
    check(adv_open_device(name, &p->device));
    p->info.size = sizeof p->info;
    check(adv_query_device(p->device, &p->info));
    // After opening, so that the device's progress thread is not confined to the same core.
    if (cpu >= 0) pin(cpu);
}

// Sends `size` bytes to the other side, and takes as many from it.
static void swap(struct pair *p, const void *mine, void *theirs, size_t size) {
    if (send(p->socket, mine, size, MSG_NOSIGNAL) < 0 || recv(p->socket, theirs, size, MSG_WAITALL) != (ssize_t)size)
        errx(1, "%s hung up: its own messages say why", p->peer_ip);
}

static void barrier(struct pair *p) { swap(p, "", &(char){0}, 1); }

// Makes the TCP connection that carries the set-up. The server listens on its device's address, and takes the test.
static void meet(struct pair *p) {
    char host[NI_MAXHOST] = "127.0.0.1";
    if (p->info.kind == ADV_DEVICE_VERBS) strcpy(host, access("/proc/net/if_inet6", F_OK) ? "0.0.0.0" : "::");
    else if (p->info.kind != ADV_DEVICE_SHM) inet_ntop(AF_INET6, p->info.gid, host, sizeof host);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    const char *name = p->server ? p->server : strncmp(host, "::ffff:", 7) ? host : host + 7;
    int failure = getaddrinfo(name, p->port, &hints, &found);
    if (failure) errx(1, "cannot find %s: %s", name, gai_strerror(failure));

    if (p->server) {
        // For five seconds, so that a script may start both sides at once.
        struct addrinfo *to = found;
        for (int tries = 0;; to = to->ai_next ? to->ai_next : found) {
            p->socket = socket(to->ai_family, SOCK_STREAM, 0);
            if (!connect(p->socket, to->ai_addr, to->ai_addrlen)) break;
            if (++tries == 100 || errno == ETIMEDOUT) err(1, "no server at %s port %s", name, p->port);
            close(p->socket), usleep(50000);
        }
    } else {
        int listener = socket(found->ai_family, SOCK_STREAM, 0);
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        if (bind(listener, found->ai_addr, found->ai_addrlen) || listen(listener, 1))
            err(1, "cannot listen on %s port %s (-p picks another)", name, p->port);
        warnx("%s waits for a client on %s port %s", p->info.name, name, p->port);
        if ((p->socket = accept(listener, NULL, NULL)) < 0) err(1, "cannot accept the client");
        close(listener);
    }
    freeaddrinfo(found);
    struct sockaddr_storage peer;
    socklen_t length = sizeof peer;
    if (getpeername(p->socket, (struct sockaddr *)&peer, &length)) err(1, "the other side hung up");
    getnameinfo((struct sockaddr *)&peer, length, p->peer_ip, sizeof p->peer_ip, NULL, 0, NI_NUMERICHOST);

    struct test theirs;
    swap(p, &p->test, &theirs, sizeof theirs);
    if (memcmp(theirs.name, p->test.name, sizeof theirs.name) || theirs.size < 1 || theirs.size > 1 << 30)
        errx(1, "%s does not run the %s example", p->peer_ip, p->test.name);
    if (!p->server) p->test = theirs;
}

// Posts receives until the queue is full again.
static void replenish(struct pair *p) {
    static adv_recv_request receives[MAX_RECEIVES];
    size_t count = p->recv_depth - (p->receives_posted - p->received);
    for (size_t i = 0; i < count; i++) receives[i] = (adv_recv_request){.sges = &p->sink_sge, .sge_count = 1};
    check(adv_post_recv(p->qp, receives, count, NULL));
    p->receives_posted += count;
}

// Connects the two queue pairs by swapping endpoints. iWARP has none, and connects by address and port.
static void introduce(struct pair *p) {
    struct greeting mine = {.address = adv_region_address(p->region), .key = adv_region_rkey(p->region)};
    if (p->info.capabilities & ADV_CAP_ENDPOINTS) {
        check(adv_query_endpoint_toward(p->qp, p->peer_ip, &mine.endpoint));
        swap(p, &mine, &p->peer, sizeof mine);
        check(adv_connect_qp(p->qp, &p->peer.endpoint));
    } else if (p->server) {
        swap(p, &mine, &p->peer, sizeof mine);
        check(adv_connect(p->qp, p->peer_ip, p->peer.listener_port, NULL, &p->connection));
    } else {
        adv_listener *listener;
        adv_connection_request *request;
        check(adv_listen(p->device, 0, NULL, &listener));
        mine.listener_port = adv_listener_port(listener);
        swap(p, &mine, &p->peer, sizeof mine);
        if (!check(adv_take_connection_request(listener, 10000, &request))) errx(1, "%s did not connect", p->peer_ip);
        check(adv_accept(request, p->qp, NULL, &p->connection));
        adv_destroy_listener(listener);
    }
    barrier(p);
}

// Creates the memory and the queues, posts the receives, and connects.
static void connect_pair(struct pair *p, uint32_t send_depth, uint32_t recv_depth, uint32_t max_inline) {
    adv_pd *pd;
    adv_arena *arena;
    size_t room = (p->test.size + PAGE - 1) / PAGE * PAGE;
    uint32_t access = ADV_ACCESS_LOCAL_WRITE | ADV_ACCESS_REMOTE_WRITE | ADV_ACCESS_REMOTE_READ;
    if (p->info.capabilities & ADV_CAP_ATOMICS) access |= ADV_ACCESS_REMOTE_ATOMIC;
    check(adv_create_pd(p->device, &pd));
    check(adv_create_arena(PAGE + 2 * room, ADV_ANY_NODE, &arena));
    check(adv_register_arena(pd, arena, access, &p->region));
    p->memory = adv_arena_data(arena), p->source = PAGE, p->sink = PAGE + room;
    p->sink_sge = adv_region_sge(p->region, p->sink, p->test.size);
    memset(p->memory + p->source, 0x5a, room);

    adv_cq_config cq = {.size = sizeof cq, .depth = send_depth + recv_depth};
    adv_qp_config qp = {.size = sizeof qp, .send_depth = send_depth, .recv_depth = recv_depth, .max_inline = max_inline};
    check(adv_create_cq(p->device, &cq, &p->cq));
    check(adv_create_qp(pd, p->cq, p->cq, &qp, &p->qp));
    // The region and the queue pair keep these alive.
    adv_destroy_arena(arena), adv_destroy_pd(pd);
    p->send_depth = send_depth, p->recv_depth = recv_depth;
    replenish(p);

    introduce(p);
}

// The test's operation, between this side's memory and the other's. `sge` must last as long as the request.
static adv_send_request test_request(const struct pair *p, adv_sge *sge) {
    bool inward = fetches(p->test.op);
    *sge = adv_region_sge(p->region, inward ? p->sink : p->source, p->test.size);
    return (adv_send_request){.op = p->test.op, .sges = sge, .sge_count = 1, .operand = 1, .remote_key = p->peer.key,
                              .remote_address = p->peer.address + (inward ? p->source : p->sink)};
}

// During a long wait, sees whether the other side has finished or gone.
static void rest(struct pair *p) {
    uint64_t now = adv_clock_ns();
    if (p->idle_polls == SPINS) p->idle_since = now;
    if (now - p->idle_since < UNDISTURBED_NS) return;
    ssize_t got = recv(p->socket, &(char){0}, 1, MSG_DONTWAIT | MSG_PEEK);
    if (got == 0 || (got < 0 && errno != EAGAIN)) errx(1, "%s has failed or was killed", p->peer_ip);
    p->peer_finished = got > 0;
    sched_yield(); // The other side may be waiting for this very core.
}

// Counts what has completed. A software device does its work inside this call.
static void poll_pair(struct pair *p) {
    static adv_completion done[POLL_BATCH];
    int count = check(adv_poll_cq(p->cq, done, POLL_BATCH));
    for (int i = 0; i < count; i++) {
        if (done[i].status != ADV_STATUS_SUCCESS)
            errx(1, "%s: %s", adv_status_name(done[i].status), adv_status_message(done[i].status));
        if (done[i].kind == ADV_COMPLETION_RECV) p->received++;
        else p->completed = done[i].id;
    }
    if (count) p->idle_polls = 0;
    else if (++p->idle_polls % SPINS == 0) rest(p);
}

// Posts requests once there is room. The last one's completion, if it is signalled, stands for all before it.
static void post(struct pair *p, adv_send_request *requests, size_t count, bool signaled) {
    while (p->posted + count - p->completed > p->send_depth) poll_pair(p);
    adv_send_request *last = &requests[count - 1];
    last->id = p->posted += count;
    last->flags |= signaled ? ADV_SEND_SIGNALED : 0;
    check(adv_post_send(p->qp, requests, count, NULL));
    last->flags &= ~ADV_SEND_SIGNALED;
    p->idle_polls = 0;
}

// Waits for the other side, prints the counters that are not zero, and closes everything.
static void finish(struct pair *p) {
    barrier(p);
    for (size_t i = 0; p->info.capabilities & ADV_CAP_COUNTERS && adv_counter_name(i); i++) {
        uint64_t value;
        check(adv_query_device_counter(p->device, adv_counter_name(i), &value));
        if (value) fprintf(stderr, "  %s %" PRIu64 "\n", adv_counter_name(i), value);
    }
    adv_destroy_connection(p->connection);
    adv_destroy_qp(p->qp), adv_destroy_cq(p->cq), adv_deregister(p->region), adv_close_device(p->device);
    close(p->socket);
}

#endif
