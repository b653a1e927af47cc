/* What single calls promise, where the stock programs would not notice a fault. */
#include "harness.h"

#include <arpa/inet.h>
#include <sys/mman.h>
#include <time.h>

static void objects_in_use_are_not_destroyed(void)
{
	struct side s = open_side(IBV_QPT_RC, 1);
	CHECK(ibv_dealloc_pd(s.pd) == EBUSY && ibv_destroy_cq(s.cq) == EBUSY && ibv_destroy_srq(s.srq) == EBUSY);
	CHECK(ibv_destroy_comp_channel(s.channel) == EBUSY);
	CHECK(!ibv_destroy_qp(s.qp) && !ibv_destroy_srq(s.srq) && !ibv_destroy_cq(s.cq));
	CHECK(!ibv_destroy_comp_channel(s.channel) && ibv_dealloc_pd(s.pd) == EBUSY);
	CHECK(!ibv_dereg_mr(s.mr) && !ibv_dealloc_pd(s.pd));
	close_side(&s);
}

#define REFUSED(call, cause) (errno = 0, CHECK(!(call) && errno == (cause)))

static void what_is_missing_says_so(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	struct ibv_qp_init_attr qp = { .send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_XRC_SEND };
	REFUSED(ibv_create_qp(a.pd, &qp), EOPNOTSUPP);
	REFUSED(ibv_reg_mr(a.pd, a.memory, 1, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
	REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 1, 0, 0, 0), EOPNOTSUPP);
	REFUSED(ibv_import_pd(a.context, 1), EOPNOTSUPP);
	REFUSED(ibv_alloc_dm(a.context, &(struct ibv_alloc_dm_attr){ .length = 8 }), EOPNOTSUPP);
	CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD }, IBV_QP_STATE) == EOPNOTSUPP);
	CHECK(post(&a, IBV_WR_TSO, 0, 0) == EOPNOTSUPP);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, 7) && success(&a).wr_id == 7);
	close_side(&a), close_side(&b);
}

static void wrong_arguments_are_refused(void)
{
	struct side a = open_side(IBV_QPT_RC, 0), b = open_side(IBV_QPT_RC, 0);
	long page = sysconf(_SC_PAGESIZE);
	char *holed = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(holed != MAP_FAILED && !munmap(holed + page, page));
	REFUSED(ibv_reg_mr(a.pd, holed + 1, page, 0), EFAULT);
	REFUSED(ibv_reg_mr(a.pd, holed, 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK(ibv_reg_mr(a.pd, holed + 1, page - 1, 0));

	struct ibv_qp_init_attr qp = { .send_cq = a.cq, .recv_cq = b.cq, .qp_type = IBV_QPT_RC };
	REFUSED(ibv_create_qp(a.pd, &qp), EINVAL);
	qp.recv_cq = NULL;
	REFUSED(ibv_create_qp(a.pd, &qp), EINVAL);
	qp.recv_cq = a.cq, qp.cap.max_inline_data = 1 << 20;
	REFUSED(ibv_create_qp(a.pd, &qp), EINVAL);
	REFUSED(ibv_create_cq(a.context, -1, NULL, NULL, 0), EINVAL);
	CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, IBV_QP_STATE) == EINVAL);
	CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE) == EINVAL);
	CHECK(post(&a, IBV_WR_SEND, 0, 0) == EINVAL);
	close_side(&a), close_side(&b);
}

static void registration_takes_the_flags_that_the_kernel_takes(void)
{
	enum { FLUSH_GLOBAL = 1 << 8, FLUSH_PERSISTENT = 1 << 9, UNKNOWN = 1 << 12 };
	struct side s = open_side(IBV_QPT_RC, 0);
	CHECK(ibv_reg_mr(s.pd, s.memory, 1, ALL_RIGHTS | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB |
			 IBV_ACCESS_RELAXED_ORDERING | FLUSH_GLOBAL | FLUSH_PERSISTENT));
	REFUSED(ibv_reg_mr(s.pd, s.memory, 1, UNKNOWN), EINVAL);
	close_side(&s);
}

static void an_overwritten_object_is_refused(void)
{
	struct side s = open_side(IBV_QPT_RC, 0), other = open_side(IBV_QPT_RC, 0);
	s.pd->handle++, s.mr->handle++, s.qp->handle++;
	REFUSED(ibv_reg_mr(s.pd, s.memory, 1, 0), ENOENT);
	CHECK(ibv_dereg_mr(s.mr) == ENOENT && ibv_destroy_qp(s.qp) == ENOENT);
	CHECK(ibv_modify_qp(s.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) == ENOENT);
	s.pd->handle--, s.mr->handle--, s.qp->handle--;
	s.cq->context = other.context;
	CHECK(ibv_resize_cq(s.cq, 9) == ENOENT && ibv_destroy_cq(s.cq) == ENOENT);
	s.cq->context = s.context;
	struct ibv_pd copies[16] = { *s.pd };
	CHECK(ibv_dealloc_pd(copies) == ENOENT && !ibv_destroy_qp(s.qp) && !ibv_dereg_mr(s.mr));
	close_side(&s), close_side(&other);
}

static void wall_clock_times_never_go_back(void)
{
	struct side s = open_side(IBV_QPT_RC, 0);
	struct ibv_cq_init_attr_ex wanted = { .cqe = 1000, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK };
	struct ibv_cq_ex *cq = ibv_create_cq_ex(s.context, &wanted);
	struct ibv_qp_init_attr pair = { .send_cq = s.cq, .recv_cq = ibv_cq_ex_to_cq(cq), .cap = { 1, 1000, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	CHECK(s.qp = ibv_create_qp(s.pd, &pair));
	connect_to(&s, s.card);
	for (int i = 0; i < 1000; i++)
		post_receive(&s, 0, 0);
	uint64_t last = (time(NULL) - 1) * 1000000000ull;
	CHECK(!ibv_modify_qp(s.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	for (int i = 0; i < 1000; i++) {
		while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }))
			sched_yield();
		CHECK(last <= ibv_wc_read_completion_wallclock_ns(cq));
		last = ibv_wc_read_completion_wallclock_ns(cq);
		ibv_end_poll(cq);
	}
	CHECK(last <= (time(NULL) + 2) * 1000000000ull);
	close_side(&s);
}

static void a_long_list_stops_at_the_request_at_fault(void)
{
	enum { GOOD = 41 };
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	struct ibv_send_wr list[GOOD + 2], *bad;
	for (int fault = 0; fault < 2; fault++) {
		for (int i = 0; i < GOOD + 2; i++)
			list[i] = (struct ibv_send_wr){ .wr_id = i, .next = i <= GOOD ? &list[i + 1] : NULL,
							.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
		if (fault)
			list[GOOD].opcode = IBV_WR_TSO;
		else
			list[GOOD].num_sge = -1;
		CHECK(ibv_post_send(a.qp, list, &bad) && bad == &list[GOOD]);
		for (uint64_t i = 0; i < GOOD; i++)
			CHECK(success(&a).wr_id == i);
	}
	close_side(&a), close_side(&b);
}

static void add_sends(struct ibv_qp_ex *qp, int count, uint64_t id)
{
	ibv_wr_start(qp);
	for (qp->wr_id = id, qp->wr_flags = IBV_SEND_SIGNALED; count--;) {
		ibv_wr_send(qp);
		ibv_wr_set_sge_list(qp, 0, NULL);
	}
}

static void a_batch_is_posted_whole_or_not_at_all(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	add_sends(qp, 1, 1);
	ibv_wr_abort(qp);
	add_sends(qp, 2, 1);
	ibv_wr_set_inline_data(qp, a.memory, 2000);
	CHECK(ibv_wr_complete(qp) == EINVAL);
	add_sends(qp, 1, 1);
	ibv_wr_atomic_fetch_add(qp, a.peer.rkey, a.peer.address, 1);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.memory, 4);
	CHECK(ibv_wr_complete(qp) == EINVAL);
	add_sends(qp, 1, 1);
	ibv_wr_send_tso(qp, NULL, 0, 0);
	CHECK(ibv_wr_complete(qp) == EOPNOTSUPP);

	/* With no receive posted these stay in the queue, which leaves room for only one more. */
	add_sends(qp, DEPTH - 1, 2);
	CHECK(!ibv_wr_complete(qp));
	add_sends(qp, 2, 1);
	CHECK(ibv_wr_complete(qp) == ENOMEM);
	add_sends(qp, 1, 2);
	CHECK(!ibv_wr_complete(qp));
	for (int i = 0; i < DEPTH; i++) {
		post_receive(&b, 0, 0);
		CHECK(success(&a).wr_id == 2);
	}
	close_side(&a), close_side(&b);
}

static uint64_t device_clock(struct side *s)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	CHECK(!ibv_query_rt_values_ex(s->context, &values));
	return values.raw_clock.tv_nsec;
}

static void the_extended_interfaces_carry_every_field(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	post_receive(&b, 0, 16), post_receive(&b, 16, 16);
	uint64_t before = device_clock(&b);
	char text[] = "ab";
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(qp);
	qp->wr_flags = 0;
	ibv_wr_send_imm(qp, htonl(0x01020304));
	ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){ { text, 2 }, { text, 1 } });
	text[0] = 'x';
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, text, 2);
	text[0] = '?';
	CHECK(!ibv_wr_complete(qp));
	success(&a);

	struct ibv_cq_ex *cq = b.cq_ex;
	CHECK(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
	CHECK(cq->status == IBV_WC_SUCCESS && cq->wr_id == 0 && ibv_wc_read_opcode(cq) == IBV_WC_RECV);
	CHECK(ibv_wc_read_byte_len(cq) == 3 && ibv_wc_read_qp_num(cq) == b.qp->qp_num);
	CHECK(ibv_wc_read_wc_flags(cq) == IBV_WC_WITH_IMM && ibv_wc_read_imm_data(cq) == htonl(0x01020304));
	CHECK(before <= ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) <= device_clock(&b));
	CHECK(!ibv_next_poll(cq) && cq->wr_id == 16 && ibv_next_poll(cq) == ENOENT);
	ibv_end_poll(cq);
	CHECK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT);
	CHECK(!strcmp((char *)b.memory, "aba") && !strcmp((char *)b.memory + 16, "xb"));
	close_side(&a), close_side(&b);
}

static void send_datagram(struct side *s, struct ibv_ah *ah, uint32_t qpn, uint32_t immediate)
{
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(immediate),
					.wr.ud = { ah, qpn, QKEY } };
	CHECK(ah && !ibv_post_send(s->qp, &wr, &bad));
	/* The manual says to wait for the completion, but NICs do not need that, so programs do not. */
	CHECK(!ibv_destroy_ah(ah));
}

static void a_datagram_can_be_answered(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_UD, 0);
	post_receive(&a, 0, 64), post_receive(&b, 0, 64);
	struct ibv_ah_attr way = way_to(b.card);
	send_datagram(&a, ibv_create_ah(a.pd, &way), b.card.qpn, 1);
	struct ibv_wc wc = success(&b);
	CHECK(wc.byte_len == sizeof(struct ibv_grh) && wc.imm_data == htonl(1));
	/* UCX tells IPv4 from IPv6 by this. */
	CHECK(wc.sl == (IN6_IS_ADDR_V4MAPPED(b.card.gid.raw) ? 2 : 1));
	send_datagram(&b, ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.memory, 1), wc.src_qp, 2);
	CHECK(success(&a).imm_data == htonl(2));
	close_side(&a), close_side(&b);
}

static void a_bad_datagram_fails_in_its_turn(void)
{
	for (int is_read = 0; is_read < 2; is_read++) {
		struct side a, b;
		open_pair(&a, &b, IBV_QPT_UD, 0);
		struct ibv_ah_attr way = way_to(b.card);
		struct ibv_sge sge = piece(&a, 0, 4097);
		struct ibv_send_wr *bad, list[3];
		for (int i = 0; i < 3; i++)
			list[i] = (struct ibv_send_wr){ .wr_id = i, .next = i < 2 ? &list[i + 1] : NULL, .opcode = IBV_WR_SEND,
							.send_flags = IBV_SEND_SIGNALED, .wr.ud = { ibv_create_ah(a.pd, &way), b.card.qpn, QKEY } };
		if (is_read)
			list[1].opcode = IBV_WR_RDMA_READ;
		else
			list[1].sg_list = &sge, list[1].num_sge = 1;
		CHECK(!ibv_post_send(a.qp, list, &bad) && success(&a).wr_id == 0);
		struct ibv_wc wc = completion(&a);
		CHECK(wc.wr_id == 1 && wc.status == (is_read ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_LOC_LEN_ERR));
		CHECK(completion(&a).status == IBV_WC_WR_FLUSH_ERR);
		struct ibv_qp_attr attr;
		CHECK(!ibv_query_qp(a.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }) && attr.qp_state == IBV_QPS_SQE);
		CHECK(!ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE));
		CHECK(!ibv_post_send(a.qp, &list[2], &bad) && success(&a).wr_id == 2);
		close_side(&a), close_side(&b);
	}
}

static void every_member_of_a_group_gets_its_datagrams(void)
{
	struct side sender = open_side(IBV_QPT_UD, 0), members[2];
	struct card group = { .gid.raw = { [10] = 0xff, 0xff, 239, 1, 2, getpid() % 200 } };
	connect_to(&sender, group);
	struct ibv_ah_attr way = way_to(group);
	CHECK(ibv_attach_mcast(sender.qp, &sender.card.gid, 0) == EINVAL && ibv_detach_mcast(sender.qp, &group.gid, 0) == EINVAL);
	for (int i = 0; i < 2; i++) {
		members[i] = open_side(IBV_QPT_UD, 0);
		connect_to(&members[i], group);
		post_receive(&members[i], 0, 64), post_receive(&members[i], 0, 64);
		CHECK(!ibv_attach_mcast(members[i].qp, &group.gid, 0) && ibv_destroy_qp(members[i].qp) == EBUSY);
	}
	send_datagram(&sender, ibv_create_ah(sender.pd, &way), 0xffffff, 1);
	for (int i = 0; i < 2; i++)
		CHECK(success(&members[i]).imm_data == htonl(1) && !memcmp(members[i].memory + 36, group.gid.raw + 12, 4));
	CHECK(!ibv_detach_mcast(members[0].qp, &group.gid, 0));
	send_datagram(&sender, ibv_create_ah(sender.pd, &way), 0xffffff, 2);
	CHECK(success(&members[1]).imm_data == htonl(2) && !ibv_poll_cq(members[0].cq, 1, &(struct ibv_wc){ 0 }));
	close_side(&sender), close_side(&members[0]), close_side(&members[1]);
}

static void closing_a_context_ends_access_to_its_memory(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	CHECK(!ibv_close_device(b.context));
	a.memory[0] = 1;
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 1, 0) && completion(&a).status == IBV_WC_RETRY_EXC_ERR && !b.memory[0]);
	close_side(&a);
}

static void a_resized_queue_keeps_its_completions(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	for (int i = 0; i < 3; i++) {
		post_receive(&b, i, 0);
		CHECK(!post(&a, IBV_WR_SEND, 0, 0));
		success(&a);
	}
	CHECK(ibv_resize_cq(b.cq, 2) == EINVAL && ibv_resize_cq(b.cq, 0) == EINVAL && b.cq->cqe == 4 * DEPTH);
	CHECK(!ibv_resize_cq(b.cq, 3) && b.cq->cqe == 3 && !ibv_resize_cq(b.cq, 4));
	post_receive(&b, 3, 0);
	CHECK(!post(&a, IBV_WR_SEND, 0, 0));
	for (uint64_t i = 0; i < 4; i++)
		CHECK(success(&b).wr_id == i);
	close_side(&a), close_side(&b);
}

static void reset_and_destroy_remove_their_own_completions(void)
{
	struct side a, b;
	struct ibv_qp *others[3];
	struct ibv_recv_wr *bad;
	struct ibv_qp_attr to_init = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	open_pair(&a, &b, IBV_QPT_RC, 0);
	for (uint64_t i = 0; i < 3; i++) {
		struct ibv_qp_init_attr wanted = { .send_cq = a.cq, .recv_cq = a.cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
		CHECK(others[i] = ibv_create_qp(a.pd, &wanted));
		CHECK(!ibv_modify_qp(others[i], &to_init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
		CHECK(!ibv_post_recv(others[i], &(struct ibv_recv_wr){ .wr_id = i }, &bad));
		CHECK(!ibv_modify_qp(others[i], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	}
	CHECK(!ibv_modify_qp(others[0], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
	CHECK(!ibv_destroy_qp(others[2]));
	CHECK(completion(&a).wr_id == 1 && ibv_poll_cq(a.cq, 1, &(struct ibv_wc){ 0 }) == 0);
	close_side(&a), close_side(&b);
}

static void a_changed_region_keeps_its_key(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	CHECK(!ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b.memory + 8, 8, 0));
	CHECK(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b.memory, 0, 0) == IBV_REREG_MR_ERR_INPUT);
	CHECK(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, ALL_RIGHTS) == IBV_REREG_MR_ERR_INPUT);
	REFUSED(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_PD, a.pd, NULL, 0, 0) != IBV_REREG_MR_ERR_CMD, EINVAL);
	REFUSED(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE) != IBV_REREG_MR_ERR_CMD, EINVAL);
	CHECK(b.mr->rkey == a.peer.rkey && b.mr->pd == b.pd && b.mr->addr == b.memory + 8 && b.mr->length == 8);
	a.memory[0] = 1, a.peer.address += 8;
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, 0) && success(&a).wr_id == 0 && b.memory[8] == 1);
	a.peer.address -= 8;
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, 0) && completion(&a).status == IBV_WC_REM_ACCESS_ERR && !b.memory[0]);
	close_side(&a), close_side(&b);
}

int main(void)
{
	RUN(objects_in_use_are_not_destroyed);
	RUN(what_is_missing_says_so);
	RUN(wrong_arguments_are_refused);
	RUN(registration_takes_the_flags_that_the_kernel_takes);
	RUN(an_overwritten_object_is_refused);
	RUN(wall_clock_times_never_go_back);
	RUN(a_long_list_stops_at_the_request_at_fault);
	RUN(a_batch_is_posted_whole_or_not_at_all);
	RUN(the_extended_interfaces_carry_every_field);
	RUN(a_resized_queue_keeps_its_completions);
	RUN(reset_and_destroy_remove_their_own_completions);
	RUN(a_changed_region_keeps_its_key);
	RUN(a_datagram_can_be_answered);
	RUN(a_bad_datagram_fails_in_its_turn);
	RUN(every_member_of_a_group_gets_its_datagrams);
	RUN(closing_a_context_ends_access_to_its_memory);
}
