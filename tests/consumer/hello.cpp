// A C++ program that READs a greeting from itself.
#include <adverb.h>
#include <adverb.h> // Twice, as large programs do.

#include <cstdio>
#include <cstdlib>

static int check(int result) {
    if (result < 0) std::fprintf(stderr, "%s\n", adv_last_error()), std::exit(1);
    return result;
}

int main() {
    static char text[2][16] = {"hello, RDMA"};
    adv_device *device;
    adv_pd *pd;
    adv_cq *cq;
    adv_qp *qp;
    adv_region *region;
    adv_endpoint self;
    check(adv_open_device("udp:127.0.0.1", &device));
    check(adv_create_pd(device, &pd));
    check(adv_create_cq(device, nullptr, &cq));
    check(adv_create_qp(pd, cq, cq, nullptr, &qp));
    check(adv_register(pd, text, sizeof text, ADV_ACCESS_LOCAL_WRITE | ADV_ACCESS_REMOTE_READ, &region));
    check(adv_query_endpoint(qp, &self));
    check(adv_connect_qp(qp, &self));

    adv_sge into = adv_region_sge(region, sizeof text[0], sizeof text[1]);
    adv_send_request read{};
    read.op = ADV_OP_READ;
    read.flags = ADV_SEND_SIGNALED;
    read.sges = &into;
    read.sge_count = 1;
    read.remote_address = adv_region_address(region);
    read.remote_key = adv_region_rkey(region);
    check(adv_post_send(qp, &read, 1, nullptr));
    adv_completion done;
    while (!check(adv_poll_cq(cq, &done, 1))) continue;
    std::puts(text[1]);
}
