// Whichever call finds no memory or no descriptor gives an error. None aborts or waits.
#include "check.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

// Connects pairs until a call fails, and returns its error.
static int use_up(void) {
    static char bytes[64];
    adv_device *device;
    adv_pd *pd;
    adv_listener *listener;
    adv_cq_config events = {.size = sizeof events, .flags = ADV_CQ_EVENTS};
    adv_connect_config ask = {.size = sizeof ask, .flags = ADV_CONNECT_NO_WAIT};
    adv_accept_config answer = {.size = sizeof answer, .flags = ADV_CONNECT_NO_WAIT};
    int error;
#define TRY(call) if ((error = (call)) < 0) return -error
    TRY(adv_open_device("udp:127.0.0.1", &device));
    TRY(adv_create_pd(device, &pd));
    TRY(adv_listen(device, 0, NULL, &listener));
    for (;;) {
        adv_region *region;
        adv_cq *cq;
        adv_qp *qps[2];
        adv_connection *connections[2];
        adv_connection_request *request;
        TRY(adv_register(pd, bytes, sizeof bytes, ALL_ACCESS, &region));
        TRY(adv_create_cq(device, &events, &cq));
        TRY(adv_create_qp(pd, cq, cq, NULL, &qps[0]));
        TRY(adv_create_qp(pd, cq, cq, NULL, &qps[1]));
        TRY(adv_connect(qps[0], "127.0.0.1", adv_listener_port(listener), &ask, &connections[0]));
        TRY(adv_take_connection_request(listener, PATIENCE_MS, &request));
        CHECK(error == 1);
        TRY(adv_accept(request, qps[1], &answer, &connections[1]));
    }
}

static void fails_cleanly(int resource, rlim_t limit, int expected) {
    int status;
    if (fork() == 0) {
        OK(setrlimit(resource, &(struct rlimit){limit, limit}));
        CHECK(use_up() == expected);
        _exit(0);
    }
    if (wait(&status) < 0 || status != 0) fprintf(stderr, "with a limit of %lu\n", (unsigned long)limit), exit(1);
}

int main(void) {
    unsigned long pages;
    CHECK(fscanf(fopen("/proc/self/statm", "r"), "%lu", &pages) == 1);
    for (rlim_t spare = 0; spare < 32 << 20; spare += 600 << 10) fails_cleanly(RLIMIT_AS, pages * getpagesize() + spare, ENOMEM);
    for (rlim_t descriptors = 4; descriptors < 48; descriptors++) fails_cleanly(RLIMIT_NOFILE, descriptors, EMFILE);
    return 0;
}
