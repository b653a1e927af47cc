// A stream of SENDs as an application makes them: one post at a time, of sizes that differ.
//
//   stream server|client DEVICE SERVER_IP PORT SMALLEST LARGEST SECONDS
//
// bench/targets builds it, pins it and runs it. Sizes are log-uniform between SMALLEST and LARGEST. The server checks
// each message's length, order and last byte, and prints the payload rate.
#define _GNU_SOURCE
#include <adverb.h>
#include <arpa/inet.h>
#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEPTH = 256, RECEIVES = 1024, SIGNAL_EVERY = 32, SIZES = 4096 };
static const uint64_t OVERRUN_NS = 50000000;
static uint64_t warm_up_ns, run_ns;
static uint32_t sizes[SIZES], slot;
static adv_cq *cq;
static adv_qp *qp;
static adv_region *region;
static uint8_t *memory;

static int check(int result) {
    if (result < 0) errx(1, "%s", adv_last_error());
    return result;
}

static int poll_some(adv_completion *done) {
    int count = check(adv_poll_cq(cq, done, 64));
    for (int i = 0; i < count; i++)
        if (done[i].status != ADV_STATUS_SUCCESS) errx(1, "%s", adv_status_message(done[i].status));
    return count;
}

static void post_receive(uint64_t id) {
    adv_sge sge = adv_region_sge(region, id % RECEIVES * slot, slot);
    check(adv_post_recv(qp, &(adv_recv_request){.id = id, .sges = &sge, .sge_count = 1}, 1, NULL));
}

static void serve(void) {
    uint64_t next = 0, bytes = 0, messages = 0, first = 0, now = 0;
    for (adv_completion done[64]; !first || now < first + warm_up_ns + run_ns;) {
        int count = poll_some(done);
        now = adv_clock_ns();
        if (count && !first) first = now;
        for (int i = 0; i < count; i++, next++) {
            uint32_t size = sizes[next % SIZES];
            uint8_t *message = memory + next % RECEIVES * slot;
            if (done[i].id != next || done[i].length != size || memcmp(message, &next, 8) || message[size - 1] != next % 251)
                errx(1, "message %lu is wrong", next);
            if (now >= first + warm_up_ns) bytes += size, messages++;
            post_receive(next + RECEIVES);
        }
    }
    printf("%.6f Gbit/s, %.0f messages/s\n", bytes * 8.0 / run_ns, messages * 1e9 / run_ns);
}

static void send_all(void) {
    uint64_t posted = 0, completed = 0, end = adv_clock_ns() + warm_up_ns + run_ns + OVERRUN_NS;
    for (adv_completion done[64]; adv_clock_ns() < end;) {
        for (; posted - completed < DEPTH; posted++) {
            uint32_t size = sizes[posted % SIZES];
            uint8_t *message = memory + posted % DEPTH * slot;
            memcpy(message, &posted, 8);
            message[size - 1] = posted % 251;
            adv_sge sge = adv_region_sge(region, message - memory, size);
            adv_send_request request = {.id = posted + 1, .op = ADV_OP_SEND, .sges = &sge, .sge_count = 1,
                                        .flags = (posted + 1) % SIGNAL_EVERY ? 0 : ADV_SEND_SIGNALED};
            check(adv_post_send(qp, &request, 1, NULL));
        }
        int count = poll_some(done);
        if (count) completed = done[count - 1].id;
    }
}

static int meet(int server, const char *ip, int port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(ip)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (server ? bind(fd, (void *)&address, sizeof address) || listen(fd, 1) : connect(fd, (void *)&address, sizeof address))
        err(1, "%s", ip);
    return server ? accept(fd, NULL, NULL) : fd;
}

static void swap(int fd, const void *mine, void *theirs, size_t size) {
    if (write(fd, mine, size) < 0 || recv(fd, theirs, size, MSG_WAITALL) != (ssize_t)size) errx(1, "the other side hung up");
}

int main(int argc, char **argv) {
    if (argc != 8 || atoi(argv[5]) < 9 || atoi(argv[6]) < atoi(argv[5])) errx(2, "usage: see the top of stream.c");
    int server = !strcmp(argv[1], "server");
    double smallest = atoi(argv[5]), largest = atoi(argv[6]), seconds = atof(argv[7]);
    run_ns = seconds * 1e9, warm_up_ns = run_ns / 5;
    for (int i = 0; i < SIZES; i++) sizes[i] = lround(smallest * pow(largest / smallest, drand48()));
    slot = ((uint32_t)largest + 63) / 64 * 64;
    alarm(2 * seconds + 20);

    adv_device *device;
    adv_pd *pd;
    adv_arena *arena;
    check(adv_open_device(argv[2], &device));
    check(adv_create_pd(device, &pd));
    check(adv_create_arena((size_t)RECEIVES * slot, ADV_ANY_NODE, &arena));
    check(adv_register_arena(pd, arena, ADV_ACCESS_LOCAL_WRITE, &region));
    memory = memset(adv_arena_data(arena), 0, (size_t)RECEIVES * slot);
    check(adv_create_cq(device, &(adv_cq_config){.size = sizeof(adv_cq_config), .depth = DEPTH + RECEIVES}, &cq));
    adv_qp_config config = {.size = sizeof config, .send_depth = DEPTH, .recv_depth = RECEIVES};
    check(adv_create_qp(pd, cq, cq, &config, &qp));
    for (int id = 0; server && id < RECEIVES; id++) post_receive(id);

    int fd = meet(server, argv[3], atoi(argv[4]));
    adv_endpoint mine, theirs;
    check(adv_query_endpoint(qp, &mine));
    swap(fd, &mine, &theirs, sizeof mine);
    check(adv_connect_qp(qp, &theirs));
    swap(fd, "", &(char){0}, 1);
    server ? serve() : send_all();
    swap(fd, "", &(char){0}, 1);
}
