/*
 * librdmacm's calls, as programs expect them to behave.
 *
 *   rdmacm OWN_IP             plays both ends, on the drop-in
 *   rdmacm OWN_IP PEER_IP     serves a peer and then calls it, on the real library too: see tests/interop/cm.sh
 */
#include "harness.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <string.h>
#include <sys/wait.h>

enum { NO_LISTENER = 8, REFUSED = 28, GRH = 40 };
static const char PORT[] = "7600", CLOSED_PORT[] = "7601";
static const char *own_ip, *peer_ip;
/* Ours as listener, and as caller. */
static struct rdma_event_channel *incoming, *outgoing;
static char inbox[4096];

static struct rdma_addrinfo *look_up(const char *ip, const char *port, int flags)
{
	struct rdma_addrinfo *found;
	CHECK(!rdma_getaddrinfo(ip, port, &(struct rdma_addrinfo){ .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, &found));
	return found;
}

/* The next event, which must be of this kind. Its private data lasts until the next call. */
static struct rdma_cm_event expect(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	static char data[256];
	struct rdma_cm_event *event, copy;
	CHECK(!rdma_get_cm_event(channel, &event));
	if (event->event != kind)
		fprintf(stderr, "%s with status %d\n", rdma_event_str(event->event), event->status);
	CHECK(event->event == kind);
	copy = *event;
	memset(data, 0, sizeof data);
	if (copy.param.conn.private_data_len)
		memcpy(data, copy.param.conn.private_data, copy.param.conn.private_data_len);
	copy.param.conn.private_data = data;
	CHECK(!rdma_ack_cm_event(event));
	return copy;
}

static int says(struct rdma_cm_event event, const char *text)
{
	return !strcmp(event.param.conn.private_data, text);
}

static struct rdma_conn_param saying(const char *text)
{
	return (struct rdma_conn_param){ .private_data = text, .private_data_len = strlen(text), .retry_count = 7,
					 .rnr_retry_count = 7, .responder_resources = 2, .initiator_depth = 2 };
}

static struct rdma_cm_id *listen_on(const char *port, enum rdma_port_space space)
{
	struct rdma_addrinfo *place = look_up(own_ip, port, RAI_PASSIVE);
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(incoming, &id, &incoming, space) && !rdma_bind_addr(id, place->ai_src_addr));
	CHECK(id->verbs && !rdma_listen(id, 4));
	rdma_freeaddrinfo(place);
	return id;
}

/* Gives it a queue pair with one receive. The id's context becomes the region. */
static void equip(struct rdma_cm_id *id)
{
	CHECK(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = id->qp_type, .cap = { 2, 2, 1, 1, 32 } }));
	CHECK(id->context = rdma_reg_msgs(id, inbox, sizeof inbox));
	CHECK(!rdma_post_recv(id, NULL, inbox, sizeof inbox, id->context));
}

static void discard(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	CHECK(!rdma_dereg_mr(id->context) && !rdma_destroy_id(id));
}

static struct rdma_cm_id *ask(const char *port, enum rdma_port_space space, const char *text)
{
	struct rdma_addrinfo *place = look_up(peer_ip, port, 0);
	struct rdma_conn_param wishes = saying(text);
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(outgoing, &id, NULL, space) && !rdma_resolve_addr(id, NULL, place->ai_dst_addr, 30000));
	CHECK(expect(outgoing, RDMA_CM_EVENT_ADDR_RESOLVED).id == id && !rdma_resolve_route(id, 30000));
	expect(outgoing, RDMA_CM_EVENT_ROUTE_RESOLVED);
	equip(id);
	CHECK(!rdma_connect(id, &wishes));
	rdma_freeaddrinfo(place);
	return id;
}

/* Refuses until a caller is polite. The kernel forgets a refusal at once, so a repeated request can come again. */
static struct rdma_cm_id *take_request(void)
{
	for (;;) {
		struct rdma_cm_event request = expect(incoming, RDMA_CM_EVENT_CONNECT_REQUEST);
		CHECK(request.id->context == &incoming && request.listen_id != request.id);
		if (says(request, "hello"))
			return request.id;
		CHECK(says(request, "let me in") && !rdma_reject(request.id, "no room", 7) && !rdma_destroy_id(request.id));
	}
}

static struct rdma_cm_id *accept_request(void)
{
	struct rdma_cm_id *id = take_request();
	struct rdma_conn_param wishes = saying("welcome");
	equip(id);
	CHECK(!rdma_accept(id, &wishes));
	return id;
}

static void send_text(struct rdma_cm_id *id, char *text)
{
	struct ibv_wc wc;
	CHECK(!rdma_post_send(id, NULL, text, strlen(text) + 1, NULL, IBV_SEND_INLINE | IBV_SEND_SIGNALED));
	CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

static void receive_text(struct rdma_cm_id *id, size_t offset, const char *text)
{
	struct ibv_wc wc;
	CHECK(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS && !strcmp(inbox + offset, text));
}

static void part(struct rdma_cm_id *id, int begins)
{
	CHECK(!begins || !rdma_disconnect(id));
	expect(id->channel, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(begins || !rdma_disconnect(id));
	discard(id);
}

static void serve(void)
{
	struct rdma_cm_id *id;
	for (int round = 0; round < 2; round++) {
		id = accept_request();
		expect(incoming, RDMA_CM_EVENT_ESTABLISHED);
		receive_text(id, 0, "ping");
		send_text(id, "pong");
		part(id, round == 1);
	}
	receive_text(id = accept_request(), GRH, "found");
	discard(id);
}

static void call(void)
{
	struct rdma_cm_event event;
	struct rdma_cm_id *id;
	/* Until the peer listens. */
	do {
		usleep(100000);
		id = ask(PORT, RDMA_PS_TCP, "let me in");
		event = expect(outgoing, RDMA_CM_EVENT_REJECTED);
		discard(id);
	} while (event.status == NO_LISTENER);
	CHECK(event.status == REFUSED && says(event, "no room"));
	id = ask(CLOSED_PORT, RDMA_PS_TCP, "");
	CHECK(expect(outgoing, RDMA_CM_EVENT_REJECTED).status == NO_LISTENER);
	discard(id);

	for (int round = 0; round < 2; round++) {
		id = ask(PORT, RDMA_PS_TCP, "hello");
		CHECK(says(expect(outgoing, RDMA_CM_EVENT_ESTABLISHED), "welcome"));
		send_text(id, "ping");
		receive_text(id, 0, "pong");
		part(id, round == 0);
	}

	id = ask(PORT, RDMA_PS_UDP, "hello");
	event = expect(outgoing, RDMA_CM_EVENT_ESTABLISHED);
	struct ibv_ah *way = ibv_create_ah(id->pd, &event.param.ud.ah_attr);
	struct ibv_wc wc;
	CHECK(way && says(event, "welcome") && event.param.ud.qkey == RDMA_UDP_QKEY);
	CHECK(!rdma_post_ud_send(id, NULL, "found", 6, NULL, IBV_SEND_INLINE | IBV_SEND_SIGNALED, way, event.param.ud.qp_num));
	CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS && !ibv_destroy_ah(way));
	discard(id);
}

static int is_readable(struct rdma_event_channel *channel)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, 0);
}

static void waiting_events_move_with_their_id_and_go_with_it(void)
{
	struct rdma_addrinfo *place = look_up(own_ip, PORT, 0);
	struct rdma_event_channel *first = rdma_create_event_channel(), *second = rdma_create_event_channel();
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	CHECK(!fcntl(first->fd, F_SETFL, O_NONBLOCK) && rdma_get_cm_event(first, &event) == -1 && errno == EAGAIN);
	CHECK(!rdma_create_id(first, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, place->ai_dst_addr, 30000));
	CHECK(poll(&(struct pollfd){ .fd = first->fd, .events = POLLIN }, 1, -1) == 1);
	CHECK(!rdma_migrate_id(id, second) && id->channel == second && !is_readable(first));
	expect(second, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!is_readable(second) && !rdma_resolve_route(id, 30000) && !rdma_destroy_id(id) && !is_readable(second));
	rdma_destroy_event_channel(first);
	rdma_destroy_event_channel(second);
	rdma_freeaddrinfo(place);
}

static void calls_out_of_order_fail(void)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(outgoing, &id, NULL, RDMA_PS_TCP));
	CHECK(rdma_resolve_route(id, 1000) == -1 && errno == EINVAL);
	CHECK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC }) == -1 && errno == EINVAL);
	CHECK(rdma_establish(id) == -1 && errno == EINVAL);
	CHECK(rdma_reject(id, NULL, 0) == -1 && errno == EINVAL);
	CHECK(!rdma_destroy_id(id));
}

static void a_port_has_one_listener_and_port_0_picks_one(void)
{
	struct rdma_cm_id *first = listen_on("0", RDMA_PS_TCP), *second;
	CHECK(rdma_get_src_port(first) != 0 && !rdma_create_id(incoming, &second, NULL, RDMA_PS_TCP));
	CHECK((rdma_bind_addr(second, rdma_get_local_addr(first)) || rdma_listen(second, 1)) && errno == EADDRINUSE);
	CHECK(!rdma_destroy_id(first) && !rdma_destroy_id(second));
}

static void a_synchronous_endpoint_reports_its_refusal(void)
{
	struct rdma_addrinfo *place = look_up(own_ip, CLOSED_PORT, 0);
	struct rdma_cm_id *id;
	CHECK(!rdma_create_ep(&id, place, NULL, &(struct ibv_qp_init_attr){ .cap = { 1, 1, 1, 1, 0 } }) && id->qp);
	CHECK(rdma_connect(id, NULL) == -1 && errno == ECONNREFUSED && id->event->status == NO_LISTENER);
	rdma_destroy_ep(id);
	rdma_freeaddrinfo(place);
}

/* Once the program has used the library, a child starts afresh. This one exits with its connection open. */
static void a_process_that_exits_disconnects(void)
{
	if (!fork()) {
		outgoing = rdma_create_event_channel();
		ask(PORT, RDMA_PS_TCP, "hello");
		expect(outgoing, RDMA_CM_EVENT_ESTABLISHED);
		exit(0);
	}
	struct rdma_cm_id *id = accept_request();
	expect(incoming, RDMA_CM_EVENT_ESTABLISHED);
	part(id, 0);
}

static void a_failed_acceptance_leaves_the_request_open(void)
{
	static const char too_long[200];
	struct rdma_cm_id *caller = ask(PORT, RDMA_PS_TCP, "hello"), *id = take_request();
	CHECK(rdma_accept(id, &(struct rdma_conn_param){ .responder_resources = 200 }) == -1 && errno == EINVAL);
	CHECK(rdma_accept(id, &(struct rdma_conn_param){ .private_data = too_long, .private_data_len = sizeof too_long }) == -1);
	CHECK(!rdma_reject(id, "sorry", 5) && !rdma_destroy_id(id));
	CHECK(says(expect(outgoing, RDMA_CM_EVENT_REJECTED), "sorry"));
	discard(caller);
}

static void both_ends_leave_time_wait(void)
{
	struct rdma_cm_id *ends[2];
	ends[0] = ask(PORT, RDMA_PS_TCP, "hello"), ends[1] = accept_request();
	for (int i = 0; i < 2; i++)
		expect(ends[i]->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!rdma_disconnect(ends[0]));
	for (int i = 0; i < 2; i++) {
		expect(ends[i]->channel, RDMA_CM_EVENT_DISCONNECTED);
		CHECK(expect(ends[i]->channel, RDMA_CM_EVENT_TIMEWAIT_EXIT).id == ends[i] && !is_readable(ends[i]->channel));
		discard(ends[i]);
	}
}

/* libfabric lists every address that has a device, and would offer these to other hosts. */
static void wildcard_and_loopback_addresses_have_no_device(void)
{
	const char *addresses[] = { "0.0.0.0", "127.0.0.9", "::", "198.51.100.77" };
	for (int i = 0; i < 4; i++) {
		struct rdma_cm_id *id;
		CHECK(!rdma_create_id(incoming, &id, NULL, RDMA_PS_TCP));
		int failed = rdma_bind_addr(id, look_up(addresses[i], "0", RAI_PASSIVE)->ai_src_addr);
		CHECK((i < 3 ? !failed : failed && errno == EADDRNOTAVAIL) && !id->verbs && !rdma_destroy_id(id));
	}
}

static struct rdma_cm_id *try_listening(const char *ip)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(incoming, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){ 1 }, sizeof(int)));
	CHECK(!rdma_bind_addr(id, look_up(ip, "7602", RAI_PASSIVE)->ai_src_addr));
	return rdma_listen(id, 1) ? NULL : id;
}

/* The host also has the addresses 198.51.100.1, 198.51.100.11 and 2001:db8::1. */
static void one_port_has_a_listener_on_each_address(void)
{
	const char *asked[] = { own_ip, "198.51.100.1", "2001:db8::1" };
	struct rdma_cm_id *listeners[] = { try_listening(asked[0]), try_listening(asked[1]), try_listening("::") };
	CHECK(!try_listening("0.0.0.0") && errno == EADDRINUSE);
	for (int i = 0; i < 3; i++) {
		peer_ip = asked[i];
		struct rdma_cm_id *caller = ask("7602", RDMA_PS_TCP, "");
		struct rdma_cm_event request = expect(incoming, RDMA_CM_EVENT_CONNECT_REQUEST);
		CHECK(request.listen_id == listeners[i]);
		CHECK(!memcmp(&request.id->route.addr.addr.ibaddr.sgid, &caller->route.addr.addr.ibaddr.dgid, sizeof(union ibv_gid)));
		CHECK(!rdma_reject(request.id, NULL, 0) && expect(outgoing, RDMA_CM_EVENT_REJECTED).status == REFUSED);
	}
	peer_ip = "198.51.100.11";
	ask("7602", RDMA_PS_TCP, "");
	CHECK(expect(outgoing, RDMA_CM_EVENT_REJECTED).status == NO_LISTENER);
	peer_ip = own_ip;
}

static void two_processes_converse(void)
{
	int status;
	pid_t child = fork();
	if (!child) {
		outgoing = rdma_create_event_channel();
		call();
		_exit(0);
	}
	serve();
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2 || argc == 3);
	own_ip = argv[1], peer_ip = argv[argc - 1];
	CHECK((incoming = rdma_create_event_channel()) && (outgoing = rdma_create_event_channel()));
	listen_on(PORT, RDMA_PS_UDP);
	listen_on(PORT, RDMA_PS_TCP);
	RUN(waiting_events_move_with_their_id_and_go_with_it);
	RUN(a_port_has_one_listener_and_port_0_picks_one);
	if (argc == 2) {
		RUN(calls_out_of_order_fail);
		RUN(a_synchronous_endpoint_reports_its_refusal);
		RUN(a_failed_acceptance_leaves_the_request_open);
		RUN(both_ends_leave_time_wait);
		RUN(wildcard_and_loopback_addresses_have_no_device);
		RUN(one_port_has_a_listener_on_each_address);
		RUN(two_processes_converse);
		RUN(a_process_that_exits_disconnects);
	} else {
		RUN(serve);
		RUN(call);
	}
}
