/* An ordinary libibverbs program with one queue pair, steered line by line on standard input.
 * It knows nothing of adverb. tests/trials/src/interop/peer.rs lists the commands. */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BUFFER_BYTES (8u << 20)
#define DEPTH 256
#define READ_DEPTH 4
#define QKEY 0x11111111
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
/* Close to the end, so that every long message wraps the sequence number. */
#define FIRST_PSN 0xfffff0

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *region, *private_region;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_ah *ah;
static union ibv_gid gid;
static int gid_index;
static uint32_t remote_qpn;
static uint8_t *buffer;

static void need(int holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "peer: cannot %s: %s\n", what, strerror(errno));
    exit(1);
}

static uint64_t number(void)
{
    uint64_t value;
    need(scanf("%" SCNu64, &value) == 1, "read a number");
    return value;
}

static void open_device(void)
{
    char address[64];
    need(scanf("%63s", address) == 1 && inet_pton(AF_INET6, address, gid.raw) == 1, "read a GID");
    struct ibv_device **devices = ibv_get_device_list(NULL);
    need(devices && devices[0] && (context = ibv_open_device(devices[0])), "open a device");
    ibv_free_device_list(devices);
    for (union ibv_gid found;; gid_index++) {
        need(!ibv_query_gid(context, 1, gid_index, &found), "find the GID");
        if (!memcmp(&found, &gid, sizeof gid))
            break;
    }
    need(!!(pd = ibv_alloc_pd(context)), "allocate a protection domain");
    need(!!(buffer = aligned_alloc(4096, BUFFER_BYTES)), "allocate the buffer");
    region = ibv_reg_mr(pd, buffer, BUFFER_BYTES, IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS);
    private_region = ibv_reg_mr(pd, buffer, 4096, IBV_ACCESS_LOCAL_WRITE);
    need(region && private_region, "register the buffer");
    printf("%" PRIuPTR " %u %u", (uintptr_t)buffer, region->rkey, private_region->rkey);
}

static void modify(struct ibv_qp_attr *attributes, enum ibv_qp_state state, int mask)
{
    attributes->qp_state = state;
    need(!(errno = ibv_modify_qp(qp, attributes, IBV_QP_STATE | mask)), "modify the queue pair");
}

static void create_qp(void)
{
    need(!qp || (!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq)), "destroy the queues");
    need(!!(cq = ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0)), "create a completion queue");
    struct ibv_qp_init_attr init = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = number(),
        .sq_sig_all = 1,
    };
    need(!!(qp = ibv_create_qp(pd, &init)), "create a queue pair");
    struct ibv_qp_attr attributes = {.port_num = 1, .qkey = QKEY, .qp_access_flags = REMOTE_ACCESS};
    int by_type = qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    modify(&attributes, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | by_type);
    printf("%u %u %" PRIu64 " %" PRIu64, qp->qp_num, FIRST_PSN, (uint64_t)be64toh(gid.global.subnet_prefix),
           (uint64_t)be64toh(gid.global.interface_id));
}

static void connect_qp(void)
{
    struct ibv_qp_attr attributes = {
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = gid_index, .hop_limit = 64}},
        .sq_psn = FIRST_PSN,
        .max_rd_atomic = READ_DEPTH,
        .max_dest_rd_atomic = READ_DEPTH,
        .min_rnr_timer = 12,
        .timeout = 13,
        .retry_cnt = 7,
    };
    attributes.dest_qp_num = remote_qpn = number();
    attributes.rq_psn = number();
    attributes.ah_attr.grh.dgid.global.subnet_prefix = htobe64(number());
    attributes.ah_attr.grh.dgid.global.interface_id = htobe64(number());
    attributes.path_mtu = IBV_MTU_256 + __builtin_ctzll(number() / 256);
    attributes.rnr_retry = number();

    int to_receive = 0, to_send = IBV_QP_SQ_PSN;
    if (qp->qp_type == IBV_QPT_UD) {
        need(!ah || !ibv_destroy_ah(ah), "destroy the address handle");
        need(!!(ah = ibv_create_ah(pd, &attributes.ah_attr)), "create an address handle");
    } else {
        to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    }
    if (qp->qp_type == IBV_QPT_RC) {
        to_receive |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        to_send |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    }
    modify(&attributes, IBV_QPS_RTR, to_receive);
    modify(&attributes, IBV_QPS_RTS, to_send);
}

/* Reads an offset and a length. */
static struct ibv_sge range(void)
{
    uint64_t offset = number(), length = number();
    need(offset <= BUFFER_BYTES && length <= BUFFER_BYTES - offset, "reach past the buffer");
    return (struct ibv_sge){(uintptr_t)buffer + offset, length, region->lkey};
}

static void post_recv(void)
{
    struct ibv_recv_wr *bad, request = {.wr_id = number(), .num_sge = 1};
    struct ibv_sge sge = range();
    request.sg_list = &sge;
    need(!(errno = ibv_post_recv(qp, &request, &bad)), "post a receive");
}

static void post_send(void)
{
    struct ibv_send_wr *bad, request = {.wr_id = number()};
    struct ibv_sge sge = range();
    request.sg_list = &sge;
    request.num_sge = sge.length > 0;
    request.opcode = number();
    request.imm_data = htonl(number());
    uint64_t address = number(), rkey = number(), operand = number(), compare = number();

    if (qp->qp_type == IBV_QPT_UD) {
        request.wr.ud.ah = ah;
        request.wr.ud.remote_qpn = remote_qpn;
        request.wr.ud.remote_qkey = QKEY;
    } else if (request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.wr.atomic.remote_addr = address;
        request.wr.atomic.rkey = rkey;
        request.wr.atomic.compare_add = request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? compare : operand;
        request.wr.atomic.swap = operand;
    } else {
        request.wr.rdma.remote_addr = address;
        request.wr.rdma.rkey = rkey;
    }
    need(!(errno = ibv_post_send(qp, &request, &bad)), "post a send");
}

static void poll_cq(void)
{
    struct ibv_wc wc;
    int found;
    for (uint64_t milliseconds = number(); !(found = ibv_poll_cq(cq, 1, &wc)); usleep(1000))
        if (!milliseconds--)
            return;
    need(found == 1, "poll");
    printf("%" PRIu64 " %u %u %u %u %u %u", wc.wr_id, wc.status, wc.opcode, wc.byte_len, wc.wc_flags,
           ntohl(wc.imm_data), wc.src_qp);
}

int main(void)
{
    setsockopt(STDOUT_FILENO, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    for (char command[16]; scanf("%15s", command) == 1;) {
        if (!strcmp(command, "put")) {
            struct ibv_sge sge = range();
            need(getchar() == '\n' && fread((void *)sge.addr, 1, sge.length, stdin) == sge.length, "read bytes");
            continue;
        } else if (!strcmp(command, "send")) {
            post_send();
            continue;
        } else if (!strcmp(command, "recv")) {
            post_recv();
            continue;
        } else if (!strcmp(command, "get")) {
            struct ibv_sge sge = range();
            fwrite((void *)sge.addr, 1, sge.length, stdout);
        } else if (!strcmp(command, "open")) {
            open_device();
        } else if (!strcmp(command, "create")) {
            create_qp();
        } else if (!strcmp(command, "connect")) {
            connect_qp();
        } else {
            need(!strcmp(command, "poll"), "understand the command");
            poll_cq();
        }
        putchar('\n');
        fflush(stdout);
    }
    return 0;
}
