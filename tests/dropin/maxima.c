/* Each maximum of ibv_query_device can be reached, and one more is refused. */
#include "harness.h"

static struct ibv_device_attr most;
static struct side s;

/* open_side has made one of most things already. */
#define EXHAUST(limit, made, create) \
	do { \
		s = open_side(IBV_QPT_UD, 1); \
		int count = made; \
		while (count <= most.limit && (create)) \
			count++; \
		printf("%s: %d of %d\n", #limit, count, most.limit); \
		CHECK(count == most.limit && errno == ENOMEM); \
		close_side(&s); \
	} while (0)

static struct ibv_qp *qp_with(struct ibv_qp_cap cap)
{
	return ibv_create_qp(s.pd, &(struct ibv_qp_init_attr){ .send_cq = s.cq, .recv_cq = s.cq, .cap = cap, .qp_type = IBV_QPT_RC });
}

static struct ibv_srq *srq_with(uint32_t depth, uint32_t entries)
{
	return ibv_create_srq(s.pd, &(struct ibv_srq_init_attr){ .attr = { depth, entries, 0 } });
}

#define FITS(create) CHECK(((create) != NULL) == (extra == 0))

static void sizes(void)
{
	s = open_side(IBV_QPT_RC, 0);
	CHECK(!ibv_query_device(s.context, &most));
	for (int extra = 0; extra < 2; extra++) {
		uint32_t depth = most.max_qp_wr + extra, entries = most.max_sge + extra;
		FITS(qp_with((struct ibv_qp_cap){ depth, 1, 1, 1, 0 }));
		FITS(qp_with((struct ibv_qp_cap){ 1, depth, 1, 1, 0 }));
		FITS(qp_with((struct ibv_qp_cap){ 1, 1, entries, 1, 0 }));
		FITS(qp_with((struct ibv_qp_cap){ 1, 1, 1, entries, 0 }));
		FITS(srq_with(most.max_srq_wr + extra, 1));
		FITS(srq_with(1, most.max_srq_sge + extra));
		FITS(ibv_create_cq(s.context, most.max_cqe + extra, NULL, NULL, 0));
	}
	close_side(&s);
}

static struct ibv_ah *handle(void)
{
	struct ibv_ah_attr way = way_to(s.card);
	return ibv_create_ah(s.pd, &way);
}

static void counts(void)
{
	EXHAUST(max_pd, 1, ibv_alloc_pd(s.context));
	EXHAUST(max_cq, 1, ibv_create_cq(s.context, 1, NULL, NULL, 0));
	EXHAUST(max_srq, 1, srq_with(1, 1));
	EXHAUST(max_qp, 1, qp_with((struct ibv_qp_cap){ 1, 1, 1, 1, 0 }));
	/* Regions share a table with windows, which are far quicker to make. */
	CHECK(most.max_mr == most.max_mw);
	EXHAUST(max_mw, 1, ibv_alloc_mw(s.pd, IBV_MW_TYPE_2));
	EXHAUST(max_mcast_grp, 0, !ibv_attach_mcast(s.qp, &(union ibv_gid){ .raw = { [10] = 0xff, 0xff, 239, 9, 9, count } }, 0));
	EXHAUST(max_ah, 0, handle());
}

int main(void)
{
	RUN(sizes);
	RUN(counts);
}
