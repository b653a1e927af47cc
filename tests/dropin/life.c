/* A server's life. It needs root, and a namespace of its own where v0 has 192.0.2.1. */
#include "harness.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/wait.h>

#define PORT "/sys/class/infiniband/adverb0/ports/1/"

static long number_in(const char *path)
{
	long value;
	FILE *file = fopen(path, "r");
	CHECK(file && fscanf(file, "%ld", &value) == 1 && !fclose(file));
	return value;
}

static void write_4096_bytes(void)
{
	struct side a, b;
	open_pair(&a, &b, IBV_QPT_RC, 0);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 4096, 0));
	success(&a);
}

static void await(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static int port_4791_is_free(void)
{
	struct sockaddr_in address = { AF_INET, htons(4791), { inet_addr("192.0.2.1") }, { 0 } };
	int probe = socket(AF_INET, SOCK_DGRAM, 0), failed = bind(probe, (struct sockaddr *)&address, sizeof address);
	return close(probe), !failed;
}

static struct ibv_context *context;

static void a_child_goes_on_where_its_parent_only_looked(void)
{
	struct ibv_context **list = rdma_get_devices(NULL);
	struct ibv_pd *pd = ibv_alloc_pd(context = list[0]);
	CHECK(!ibv_dereg_mr(ibv_reg_mr(pd, &pd, 1, 0)) && !ibv_destroy_cq(ibv_create_cq(context, 1, NULL, NULL, 0)));
	CHECK(!port_4791_is_free());
	pid_t child = fork();
	if (!child) {
		CHECK(port_4791_is_free() && ibv_reg_mr(pd, &pd, 1, 0) && !port_4791_is_free());
		CHECK(rdma_get_devices(NULL)[0] == context);
		_exit(0);
	}
	await(child);
	CHECK(!ibv_dealloc_pd(pd));
}

static void a_child_that_ends_with_underscore_exit_is_counted(void)
{
	long before = number_in(PORT "counters/port_rcv_data");
	pid_t child = fork();
	if (!child)
		write_4096_bytes(), _exit(0);
	await(child);
	CHECK(number_in(PORT "counters/port_rcv_data") == before + 4096 / 4);
	char command[300];
	snprintf(command, sizeof command, "grep -q '^pid=%d .* bytes_received=4096 ' $ADVERB_COUNTERS", child);
	CHECK(!system(command));
}

static void causes(const char *command, enum ibv_event_type wanted)
{
	struct ibv_async_event event;
	CHECK(!system(command));
	do {
		CHECK(poll(&(struct pollfd){ context->async_fd, POLLIN, 0 }, 1, 30000) == 1);
		CHECK(!ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != wanted);
	CHECK(event.element.port_num == 1);
}

static enum ibv_port_state port_state(void)
{
	struct ibv_port_attr port;
	CHECK(!ibv_query_port(context, 1, &port) && number_in(PORT "state") == port.state);
	return port.state;
}

static void the_port_follows_its_link(void)
{
	causes("ip link set v0 down", IBV_EVENT_PORT_ERR);
	CHECK(port_state() == IBV_PORT_DOWN);
	causes("ip link set v0 up", IBV_EVENT_PORT_ACTIVE);
	CHECK(port_state() == IBV_PORT_ACTIVE);
	causes("ip link set v1 down", IBV_EVENT_PORT_ERR);
	CHECK(!system("ip link set v1 up") && port_state() == IBV_PORT_ACTIVE);
}

/* In a /8, the LID 1 could be 10.0.0.1 or 10.7.0.1. */
static void a_new_address_is_announced_and_used(void)
{
	causes("ip address add 10.1.0.9/8 dev v0 && ip address del 192.0.2.1/24 dev v0", IBV_EVENT_GID_CHANGE);
	struct side s = open_side(IBV_QPT_UD, 0);
	CHECK(!memcmp(s.card.gid.raw + 12, (uint8_t[]){ 10, 1, 0, 9 }, 4));
	CHECK(!ibv_create_ah(s.pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 }) && errno == EINVAL);
	CHECK(ibv_create_ah(s.pd, &(struct ibv_ah_attr){ .dlid = 9, .port_num = 1 }));
	write_4096_bytes();
}

/* Both ends are here, at an address that came after the device was opened and put to use. */
static void a_further_address_becomes_a_gid(void)
{
	struct side s = open_side(IBV_QPT_UD, 0);
	struct ibv_ah_attr way = way_to(s.card);
	context = s.context;
	connect_to(&s, s.card);
	post_receive(&s, 0, 64);
	causes("ip address add 198.51.100.5/24 dev v0", IBV_EVENT_GID_CHANGE);
	CHECK(!ibv_query_gid(context, 1, way.grh.sgid_index = 4, &way.grh.dgid) && way.grh.dgid.raw[15] == 5);
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(s.pd, &way), s.card.qpn, QKEY } };
	CHECK(!ibv_post_send(s.qp, &wr, &bad));
	struct ibv_wc wc = success(&s);
	CHECK(!ibv_init_ah_from_wc(context, 1, &wc, (struct ibv_grh *)s.memory, &way));
	CHECK(way.grh.sgid_index == 4 && way.grh.dgid.raw[15] == 5);

	/* Programs hold indices, so another address's going moves none. */
	causes("ip address add 203.0.113.6/24 dev v0", IBV_EVENT_GID_CHANGE);
	struct ibv_gid_entry before[64], after[64];
	ssize_t count = ibv_query_gid_table(context, before, 64, 0);
	causes("ip address del 198.51.100.5/24 dev v0", IBV_EVENT_GID_CHANGE);
	CHECK(ibv_query_gid_table(context, after, 64, 0) == count - 1 && count >= 6);
	CHECK(!memcmp(after + 4, before + 5, (count - 5) * sizeof *after));
}

int main(void)
{
	RUN(a_child_goes_on_where_its_parent_only_looked);
	RUN(a_child_that_ends_with_underscore_exit_is_counted);
	RUN(the_port_follows_its_link);
	RUN(a_new_address_is_announced_and_used);
	RUN(a_further_address_becomes_a_gid);
}
