/* Threads, signals, events and fork. */
#include "harness.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { THREADS = 4, EACH = 2000, TOTAL = THREADS * EACH };
static struct side a, b;
static atomic_int completed, times_seen[TOTAL];

static void reap(void)
{
	struct ibv_wc wc[5];
	int count = ibv_poll_cq(a.cq, 5, wc);
	CHECK(count >= 0);
	for (int i = 0; i < count; i++, completed++)
		CHECK(wc[i].status == IBV_WC_SUCCESS && !times_seen[wc[i].wr_id]++);
	if (!count)
		sched_yield();
}

/* Odd threads use the extended interface, and even ones the classic. Request N writes N to the peer's word N. */
static void *post_and_poll(void *number)
{
	uint64_t thread = (uintptr_t)number;
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	for (uint64_t id = thread * EACH; id < (thread + 1) * EACH;) {
		struct ibv_sge sge = { (uintptr_t)&id, 8, 0 };
		struct ibv_send_wr *bad, wr = {
			.wr_id = id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
			.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
			.wr.rdma = { a.peer.address + 8 * id, a.peer.rkey },
		};
		if (thread % 2) {
			ibv_wr_start(qp);
			qp->wr_id = id, qp->wr_flags = IBV_SEND_SIGNALED;
			ibv_wr_rdma_write(qp, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr);
			ibv_wr_set_inline_data(qp, &id, 8);
		}
		int error = thread % 2 ? ibv_wr_complete(qp) : ibv_post_send(a.qp, &wr, &bad);
		CHECK(!error || error == ENOMEM);
		id += !error;
		reap();
	}
	while (completed < TOTAL)
		reap();
	return NULL;
}

static void threads_share_a_queue_pair_and_a_completion_queue(void)
{
	pthread_t threads[THREADS];
	open_pair(&a, &b, IBV_QPT_RC, 0);
	for (uintptr_t i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, post_and_poll, (void *)i));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(threads[i], NULL));
	for (uint64_t id = 0; id < TOTAL; id++)
		CHECK(times_seen[id] == 1 && ((uint64_t *)b.memory)[id] == id);
	close_side(&a), close_side(&b);
}

static int readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds);
}

static void expect_event(struct side *s, enum ibv_event_type type, void *element)
{
	struct ibv_async_event event;
	CHECK(readable(s->context->async_fd, -1) && !ibv_get_async_event(s->context, &event));
	CHECK(event.event_type == type && event.element.qp == element);
	ibv_ack_async_event(&event);
}

static void an_event_goes_to_the_context_of_its_object(void)
{
	struct ibv_async_event event;
	struct ibv_srq_attr srq = { .srq_limit = 2 };
	open_pair(&a, &b, IBV_QPT_RC, 1);
	post_receive(&b, 0, 8), post_receive(&b, 0, 8);
	CHECK(!ibv_modify_srq(b.srq, &srq, IBV_SRQ_LIMIT) && !post(&a, IBV_WR_SEND, 8, 0));
	expect_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED, b.srq);
	CHECK(!ibv_query_srq(b.srq, &srq) && srq.srq_limit == 0);
	CHECK(!ibv_modify_qp(b.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	expect_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);
	CHECK(!readable(a.context->async_fd, 0) && !fcntl(a.context->async_fd, F_SETFL, O_NONBLOCK));
	CHECK(ibv_get_async_event(a.context, &event) == -1 && errno == EAGAIN);
	close_side(&a), close_side(&b);
}

static void events_go_with_their_object(void)
{
	open_pair(&a, &b, IBV_QPT_RC, 0);
	a.peer.rkey ^= 1;
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, 0) && completion(&a).status == IBV_WC_REM_ACCESS_ERR);
	CHECK(readable(b.context->async_fd, -1) && !ibv_destroy_qp(b.qp) && !readable(b.context->async_fd, 0));
	close_side(&a), close_side(&b);
}

static atomic_int signals;

static void count_signal(int number)
{
	signals += number == SIGUSR1;
}

/* Returns the errno, or 0 after an event. */
static void *sleep_on_channel(void *unused)
{
	struct ibv_cq *cq;
	void *context;
	if (ibv_get_cq_event(b.channel, &cq, &context))
		return (void *)(intptr_t)errno;
	CHECK(cq == b.cq && context == b.pd);
	ibv_ack_cq_events(cq, 1);
	return unused;
}

static void waiting_for_a_completion_is_like_read(void)
{
	pthread_t sleeper;
	void *outcome;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	post_receive(&b, 0, 8);
	CHECK(!ibv_req_notify_cq(b.cq, 0) && !readable(b.channel->fd, 0));

	CHECK(!sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART }, NULL));
	CHECK(!pthread_create(&sleeper, NULL, sleep_on_channel, NULL));
	for (; signals < 5; usleep(2000))
		CHECK(!pthread_kill(sleeper, SIGUSR1));
	CHECK(!post(&a, IBV_WR_SEND, 8, 0) && !pthread_join(sleeper, &outcome) && !outcome);

	CHECK(!sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal }, NULL));
	CHECK(!pthread_create(&sleeper, NULL, sleep_on_channel, NULL));
	for (; pthread_tryjoin_np(sleeper, &outcome); usleep(2000))
		pthread_kill(sleeper, SIGUSR1);
	CHECK(outcome == (void *)EINTR);

	CHECK(!pthread_create(&sleeper, NULL, sleep_on_channel, NULL) && !pthread_cancel(sleeper));
	CHECK(!pthread_join(sleeper, &outcome) && outcome == PTHREAD_CANCELED);

	CHECK(!fcntl(b.channel->fd, F_SETFL, O_NONBLOCK) && sleep_on_channel(NULL) == (void *)EAGAIN);
	CHECK(!ibv_destroy_qp(b.qp) && !ibv_destroy_cq(b.cq));
	close_side(&a), close_side(&b);
}

static void *poll_until_cancelled(void *unused)
{
	for (struct ibv_wc wc; !ibv_poll_cq(b.cq, 1, &wc); pthread_testcancel())
		;
	return unused;
}

static void a_polling_thread_can_be_cancelled(void)
{
	pthread_t poller;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	CHECK(!pthread_create(&poller, NULL, poll_until_cancelled, NULL));
	CHECK(!pthread_cancel(poller) && !pthread_join(poller, NULL));
	CHECK(!post(&b, IBV_WR_RDMA_WRITE, 8, 5) && success(&b).wr_id == 5);
	close_side(&a), close_side(&b);
}

/* Connects `a` to a child process that runs `child` on `b`, and returns a socket to it. */
static int fork_peer(void (*child)(int))
{
	int ends[2];
	struct card peer;
	a = open_side(IBV_QPT_RC, 0);
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	if (!fork()) {
		alarm(120);
		CHECK(ibv_resize_cq(a.cq, 9) == ENODEV);
		/* This must leave the parent's objects alone. */
		CHECK(!ibv_destroy_qp(a.qp) && !ibv_close_device(a.context));
		b = open_side(IBV_QPT_RC, 0);
		connect_to(&b, a.card);
		post_receive(&b, 0, 8);
		CHECK(write(ends[1], &b.card, sizeof(peer)) == sizeof(peer));
		child(ends[1]);
		exit(0);
	}
	close(ends[1]);
	CHECK(read(ends[0], &peer, sizeof(peer)) == sizeof(peer));
	connect_to(&a, peer);
	return ends[0];
}

static void join_peer(int socket)
{
	int status;
	CHECK(wait(&status) > 0 && status == 0 && !close(socket));
	close_side(&a);
}

enum { ROUNDS = 50 };

static uint32_t length_in(int round)
{
	return SIZE - 1297 * round;
}

static void watch_memory(int socket)
{
	for (uint8_t round = 1; round <= ROUNDS; round++) {
		while (__atomic_load_n(&b.memory[length_in(round) - 1], __ATOMIC_ACQUIRE) != round)
			sched_yield();
		for (uint32_t i = length_in(round); i--;)
			CHECK(b.memory[i] == round);
		CHECK(write(socket, &round, 1) == 1);
	}
	CHECK(read(socket, &(char){ 0 }, 1) == 1);
}

static void a_peer_that_makes_no_call_is_written_in_order_and_read(void)
{
	int socket = fork_peer(watch_memory);
	for (uint8_t round = 1, seen; round <= ROUNDS; round++) {
		memset(a.memory, round, SIZE);
		CHECK(!post(&a, IBV_WR_RDMA_WRITE, length_in(round), 0));
		success(&a);
		CHECK(read(socket, &seen, 1) == 1 && seen == round);
	}
	CHECK(!post(&a, IBV_WR_RDMA_READ, SIZE, 0) && success(&a).opcode == IBV_WC_RDMA_READ);
	CHECK(a.memory[length_in(1) - 1] == 1 && write(socket, "", 1) == 1);
	join_peer(socket);
}

static void receive_one(int socket)
{
	(void)socket;
	success(&b);
}

static void a_peer_that_exits_on_its_completion_has_acknowledged(void)
{
	int socket = fork_peer(receive_one);
	CHECK(!post(&a, IBV_WR_SEND, 8, 0));
	success(&a);
	join_peer(socket);
}

int main(void)
{
	RUN(threads_share_a_queue_pair_and_a_completion_queue);
	RUN(an_event_goes_to_the_context_of_its_object);
	RUN(events_go_with_their_object);
	RUN(waiting_for_a_completion_is_like_read);
	RUN(a_polling_thread_can_be_cancelled);
	RUN(a_peer_that_makes_no_call_is_written_in_order_and_read);
	RUN(a_peer_that_exits_on_its_completion_has_acknowledged);
}
