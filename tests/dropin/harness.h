/* What the drop-in's C tests share. They use only libibverbs, and run under `adverb run`. */
#pragma once
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(claim) \
	((claim) ? (void)0 \
		 : (fprintf(stderr, "%s:%d: not true: %s (errno: %m)\n", __FILE__, __LINE__, #claim), _exit(1)))

#define RUN(test) (puts(#test), fflush(stdout), alarm(120), test())

enum { DEPTH = 64, SIZE = 1 << 16, QKEY = 0x1234 };
enum {
	ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC
};

enum {
	RC_OPERATIONS = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
			IBV_QP_EX_WITH_SEND_WITH_INV | IBV_QP_EX_WITH_ATOMIC_WRITE
};
/* Soft-RoCE has its IPv4 address there. */
enum { GID_INDEX = 1 };

/* What a peer needs. */
struct card {
	union ibv_gid gid;
	uint32_t qpn, rkey;
	uint64_t address;
};

/* A context with one of everything. */
struct side {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *memory;
	struct card card, peer;
};

static inline struct side open_side(enum ibv_qp_type type, int with_srq)
{
	struct side s = { 0 };
	struct ibv_device **list = ibv_get_device_list(NULL);
	CHECK(list && (s.context = ibv_open_device(list[0])));
	ibv_free_device_list(list);
	CHECK(s.pd = ibv_alloc_pd(s.context));
	CHECK(s.channel = ibv_create_comp_channel(s.context));
	struct ibv_cq_init_attr_ex cq = {
		.cqe = 4 * DEPTH, .channel = s.channel, .cq_context = s.pd,
		.wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
	};
	/* Soft-RoCE has no timestamps. */
	s.cq_ex = ibv_create_cq_ex(s.context, &cq);
	CHECK(s.cq = s.cq_ex ? ibv_cq_ex_to_cq(s.cq_ex) : ibv_create_cq(s.context, cq.cqe, s.pd, s.channel, 0));
	if (with_srq)
		CHECK(s.srq = ibv_create_srq(s.pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } }));
	CHECK(s.memory = calloc(1, SIZE));
	CHECK(s.mr = ibv_reg_mr(s.pd, s.memory, SIZE, ALL_RIGHTS));
	struct ibv_qp_init_attr_ex qp = {
		.send_cq = s.cq, .recv_cq = s.cq, .srq = s.srq, .qp_type = type, .pd = s.pd,
		.cap = { DEPTH, DEPTH, 2, 1, 64 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM |
				  (type == IBV_QPT_RC ? RC_OPERATIONS : 0),
	};
	CHECK(s.qp = ibv_create_qp_ex(s.context, &qp));
	CHECK(qp.cap.max_send_wr == DEPTH || !s.cq_ex);
	s.card = (struct card){ .qpn = s.qp->qp_num, .rkey = s.mr->rkey, .address = (uintptr_t)s.memory };
	CHECK(!ibv_query_gid(s.context, 1, GID_INDEX, &s.card.gid));
	return s;
}

static inline struct ibv_ah_attr way_to(struct card peer)
{
	return (struct ibv_ah_attr){ .is_global = 1, .port_num = 1, .grh = { .dgid = peer.gid, .sgid_index = GID_INDEX, .hop_limit = 1 } };
}

static inline void connect_to(struct side *s, struct card peer)
{
	int rc = s->qp->qp_type == IBV_QPT_RC;
	struct ibv_qp_attr a = {
		.port_num = 1, .qp_access_flags = ALL_RIGHTS, .qkey = QKEY, .ah_attr = way_to(peer),
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer.qpn, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
		.min_rnr_timer = 12, .timeout = 17, .retry_cnt = 7, .rnr_retry = 7,
	};
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY),
		rc * (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
		      IBV_QP_MIN_RNR_TIMER),
		IBV_QP_SQ_PSN | rc * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
	};
	for (a.qp_state = IBV_QPS_INIT; a.qp_state <= IBV_QPS_RTS; a.qp_state++)
		CHECK(!ibv_modify_qp(s->qp, &a, IBV_QP_STATE | masks[a.qp_state - IBV_QPS_INIT]));
	s->peer = peer;
}

static inline void open_pair(struct side *a, struct side *b, enum ibv_qp_type type, int b_has_srq)
{
	*a = open_side(type, 0);
	*b = open_side(type, b_has_srq);
	connect_to(a, b->card);
	connect_to(b, a->card);
}

/* Closing a context destroys what is left in it. */
static inline void close_side(struct side *s)
{
	CHECK(!ibv_close_device(s->context));
	free(s->memory);
}

static inline struct ibv_sge piece(struct side *s, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)s->memory + offset, length, s->mr->lkey };
}

static inline void post_receive(struct side *s, size_t offset, uint32_t length)
{
	struct ibv_sge sge = piece(s, offset, length);
	struct ibv_recv_wr wr = { .wr_id = offset, .sg_list = &sge, .num_sge = 1 }, *bad;
	CHECK(!(s->srq ? ibv_post_srq_recv(s->srq, &wr, &bad) : ibv_post_recv(s->qp, &wr, &bad)));
}

/* Posts a signalled request on the start of both sides' memory. */
static inline int post(struct side *s, enum ibv_wr_opcode opcode, uint32_t length, uint64_t id)
{
	struct ibv_sge sge = piece(s, 0, length);
	struct ibv_send_wr *bad, wr = {
		.wr_id = id, .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { s->peer.address, s->peer.rkey },
	};
	return ibv_post_send(s->qp, &wr, &bad);
}

static inline struct ibv_wc completion(struct side *s)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(s->cq, 1, &wc)))
		sched_yield();
	CHECK(count == 1);
	return wc;
}

static inline struct ibv_wc success(struct side *s)
{
	struct ibv_wc wc = completion(s);
	CHECK(wc.status == IBV_WC_SUCCESS);
	return wc;
}
