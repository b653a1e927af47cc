// The verbs device on a model of a ConnectX. Built as libmlx5.so.1 with MODEL defined, this is the provider, which
// stands on the drop-in. Otherwise it is the program that checks what the provider was asked.
#define _GNU_SOURCE
#ifdef MODEL
#include <dlfcn.h>
#include <infiniband/mlx5dv.h>

int scatters_to_cqe = 1, reads_in_flight;

bool mlx5dv_is_supported(struct ibv_device *device) { return device; }

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *wish,
                                struct mlx5dv_qp_init_attr *extras) {
    if (wish->comp_mask != IBV_QP_INIT_ATTR_PD || wish->pd->context != context) return NULL;
    scatters_to_cqe = !(extras->comp_mask == MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS &&
                        extras->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE);
    wish->cap.max_send_wr++;  // A NIC grants more than it is asked for.
    return ibv_create_qp(wish->pd, (struct ibv_qp_init_attr *)wish);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) {
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
        for (reads_in_flight = 1; reads_in_flight < attributes->max_rd_atomic;) reads_in_flight *= 2;
    return ((__typeof__(ibv_modify_qp) *)dlsym(RTLD_NEXT, "ibv_modify_qp"))(qp, attributes, mask);
}
#else
#include <adverb.h>
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

static void check(int result) {
    if (result < 0) errx(1, "%s", adv_last_error());
}

static int model(const char *name) { return *(int *)dlsym(RTLD_DEFAULT, name); }

int main(void) {
    adv_device *device;
    adv_pd *pd;
    adv_cq *cq;
    adv_qp *qp;
    adv_endpoint peer;
    adv_qp_config config = {.size = sizeof config, .send_depth = 31};
    check(adv_open_device("verbs", &device));
    check(adv_create_pd(device, &pd));
    check(adv_create_cq(device, NULL, &cq));
    check(adv_create_qp(pd, cq, cq, &config, &qp));
    if (model("scatters_to_cqe")) errx(1, "the provider would copy short messages to a request's address");
    check(adv_query_qp_config(qp, &config));
    if (config.send_depth != 32) errx(1, "32 requests were granted, and %u reported", config.send_depth);
    check(adv_query_endpoint(qp, &peer));
    peer.read_depth = 6;
    check(adv_connect_qp(qp, &peer));
    if (model("reads_in_flight") != 4) errx(1, "%d READs at once to a peer that serves 6", model("reads_in_flight"));

    // A NIC's queues are mapped into a forked child too, which must not poll or post there.
    int status;
    adv_completion done;
    if (fork() == 0)
        _exit(adv_poll_cq(cq, &done, 1) != -EBADF || adv_post_recv(qp, &(adv_recv_request){0}, 1, NULL) != -EBADF);
    if (wait(&status) < 0 || status != 0) errx(1, "a forked child could use its parent's queues");
    return 0;
}
#endif
