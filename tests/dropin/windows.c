/*
 * Memory windows, invalidation and ATOMIC WRITE between two processes, each of which plays both parts.
 *
 *   windows PORT [SERVER_IP]     It runs on Soft-RoCE too.
 */
#include "harness.h"

#include <arpa/inet.h>

enum { OFFSET = 64, LENGTH = 3000, INBOX = 8192, OUTBOX = 16384 };
static struct side s;
static int line, is_client;

/* Returns once the peer has got as far. */
static struct card swap(struct card ours)
{
	struct card theirs;
	CHECK(write(line, &ours, sizeof ours) == sizeof ours && recv(line, &theirs, sizeof theirs, MSG_WAITALL) == sizeof theirs);
	return theirs;
}

static struct ibv_wc finish(struct ibv_qp_ex *qp)
{
	CHECK(!ibv_wr_complete(qp));
	return completion(&s);
}

static struct ibv_qp_ex *start(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(s.qp);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static enum ibv_wc_status write_to(struct card window, uint8_t value)
{
	memset(s.memory + OUTBOX, value, LENGTH);
	struct ibv_qp_ex *qp = start();
	ibv_wr_rdma_write(qp, window.rkey, window.address);
	ibv_wr_set_sge(qp, s.mr->lkey, (uintptr_t)s.memory + OUTBOX, LENGTH);
	return finish(qp).status;
}

static struct ibv_mw_bind_info range(struct ibv_mr *region)
{
	return (struct ibv_mw_bind_info){ region, (uintptr_t)s.memory + OFFSET, LENGTH, IBV_ACCESS_REMOTE_WRITE };
}

/* Each side writes through the other's window. Returns that window. */
static struct card exchange(uint32_t key, uint8_t value)
{
	struct card window = swap((struct card){ .rkey = key, .address = (uintptr_t)s.memory + OFFSET });
	CHECK(write_to(window, value) == IBV_WC_SUCCESS);
	swap(s.card);
	CHECK(!s.memory[OFFSET - 1] && s.memory[OFFSET] == value && s.memory[OFFSET + LENGTH - 1] == value);
	return window;
}

static void an_atomic_write_keeps_its_byte_order(void)
{
	struct ibv_qp_ex *qp = start();
	ibv_wr_atomic_write(qp, s.peer.rkey, s.peer.address + 8, "in order");
	struct ibv_wc wc = finish(qp);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_ATOMIC_WRITE);
	swap(s.card);
	CHECK(!strcmp((char *)s.memory + 8, "in order"));
}

static void a_window_of_type_1_keeps_its_region(void)
{
	struct ibv_mr *region = ibv_reg_mr(s.pd, s.memory, SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	struct ibv_mw *window = ibv_alloc_mw(s.pd, IBV_MW_TYPE_1);
	CHECK(region && window);
	uint32_t next = ibv_inc_rkey(window->rkey);
	CHECK(!ibv_bind_mw(s.qp, window, &(struct ibv_mw_bind){ 0, IBV_SEND_SIGNALED, range(region) }));
	CHECK(success(&s).opcode == IBV_WC_BIND_MW && window->rkey == next);
	exchange(window->rkey, 1);
	CHECK(ibv_dereg_mr(region) && !ibv_dealloc_mw(window) && !ibv_dereg_mr(region));
}

static void a_window_of_type_2_is_closed_by_either_side(void)
{
	struct ibv_mw_bind_info to = range(ibv_reg_mr(s.pd, s.memory, SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
	struct ibv_mw *window = ibv_alloc_mw(s.pd, IBV_MW_TYPE_2);
	struct ibv_qp_ex *qp = start();
	ibv_wr_bind_mw(qp, window, ibv_inc_rkey(window->rkey), &to);
	CHECK(finish(qp).status == IBV_WC_SUCCESS);
	window->rkey = ibv_inc_rkey(window->rkey);
	exchange(window->rkey, 2);
	ibv_wr_local_inv(start(), window->rkey);
	CHECK(finish(qp).status == IBV_WC_SUCCESS);

	ibv_wr_bind_mw(start(), window, ibv_inc_rkey(window->rkey), &to);
	CHECK(finish(qp).status == IBV_WC_SUCCESS);
	window->rkey = ibv_inc_rkey(window->rkey);
	post_receive(&s, INBOX, LENGTH);
	struct card theirs = exchange(window->rkey, 3);
	ibv_wr_send_inv(start(), theirs.rkey);
	ibv_wr_set_sge(qp, s.mr->lkey, (uintptr_t)s.memory + OUTBOX, LENGTH);
	CHECK(!ibv_wr_complete(qp));
	struct ibv_wc first = success(&s), second = success(&s), received = first.opcode == IBV_WC_RECV ? first : second;
	/* Soft-RoCE, which is the side without timestamps, passes on the kernel's own number for the flag. */
	unsigned with_invalidate = s.cq_ex ? IBV_WC_WITH_INV : 4;
	CHECK(received.byte_len == LENGTH && received.wc_flags & with_invalidate && received.invalidated_rkey == window->rkey);

	/* Only one side tries, since a refusal fails both queue pairs. */
	swap(s.card);
	CHECK(!is_client || write_to(theirs, 4) == IBV_WC_REM_ACCESS_ERR);
	swap(s.card);
	CHECK(s.memory[OFFSET] == 3);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { AF_INET, htons(atoi(argv[1])), { argc > 2 ? inet_addr(argv[2]) : 0 }, { 0 } };
	line = socket(AF_INET, SOCK_STREAM, 0);
	if ((is_client = argc > 2))
		CHECK(!connect(line, (struct sockaddr *)&address, sizeof address));
	else
		CHECK(!bind(line, (struct sockaddr *)&address, sizeof address) && !listen(line, 1) && (line = accept(line, NULL, NULL)) >= 0);
	s = open_side(IBV_QPT_RC, 0);
	connect_to(&s, swap(s.card));
	swap(s.card);
	RUN(an_atomic_write_keeps_its_byte_order);
	RUN(a_window_of_type_1_keeps_its_region);
	RUN(a_window_of_type_2_is_closed_by_either_side);
}
