// Connecting by IP address and port, through the C ABI.
#include "check.h"

static adv_connection *ask(struct side side, const char *host, uint16_t port) {
    adv_connect_config config = {.size = sizeof config, .flags = ADV_CONNECT_NO_WAIT, .timeout_ms = PATIENCE_MS,
                                 .source_port = 99, .private_data = "hello", .private_data_length = 5};
    adv_connection *connection;
    OK(adv_connect(side.qp, host, port, &config, &connection));
    return connection;
}

static adv_connection_request *take_request(const adv_listener *listener) {
    adv_connection_request *request;
    adv_peer_info peer = {.size = sizeof peer};
    CHECK(becomes_readable(adv_listener_event_fd(listener)) && adv_take_connection_request(listener, 0, &request) == 1);
    OK(adv_query_connection_request(request, &peer));
    CHECK(!strcmp(peer.ip, "127.0.0.1") && peer.port == 99);
    CHECK(peer.private_data_length == 56 && !strcmp((char *)peer.private_data, "hello"));
    return request;
}

static adv_peer_info peer_of(const adv_connection *connection) {
    adv_peer_info peer = {.size = sizeof peer};
    OK(adv_query_connection(connection, &peer));
    return peer;
}

static void a_refusal_tells_why(struct side client, struct side server, const adv_listener *listener) {
    adv_connection *refused = ask(client, "localhost", adv_listener_port(listener)), *none;
    OK(adv_reject(take_request(listener), "full", 4));
    CHECK(adv_take_connection_event(refused, -1) == ADV_CONNECTION_FAILED);
    REFUSED(adv_connection_error(refused), ECONNREFUSED, "its program said no");
    adv_peer_info peer = peer_of(refused);
    CHECK(peer.reject_reason == 28 && !strcmp((char *)peer.private_data, "full"));
    adv_destroy_connection(refused);

    // A failure to accept refuses too.
    refused = ask(client, " 127.0.0.1\n", adv_listener_port(listener));
    adv_accept_config wordy = {.size = sizeof wordy, .private_data = server.memory, .private_data_length = 197};
    REFUSED(adv_accept(take_request(listener), server.qp, &wordy, &none), EINVAL, "at most 196");
    CHECK(!none && adv_take_connection_event(refused, PATIENCE_MS) == ADV_CONNECTION_FAILED);
    adv_destroy_connection(refused);
}

static void mistakes_are_named(struct side side, const adv_listener *listener) {
    adv_connection *connection;
    adv_connection_request *request;
    adv_listener *second;
    adv_connect_config config = {.size = sizeof config, .timeout_ms = PATIENCE_MS};
    CHECK(adv_take_connection_request(listener, 1, &request) == 0 && !request);
    REFUSED(adv_listen(side.device, adv_listener_port(listener), NULL, &second), EADDRINUSE, "already has a listener");
    REFUSED(adv_listen(side.device, 0, &(adv_listen_config){sizeof(adv_listen_config), 0, 4097}, &second), EINVAL, "4096");
    REFUSED(adv_connect(side.qp, "127.0.0.1", 1, &config, &connection), ECONNREFUSED, "nothing listens");
    REFUSED(adv_connect(side.qp, "127.0.0.1", 0, &config, &connection), EINVAL, "port");
    REFUSED(adv_connect(side.qp, "[::1]", 1, &config, &connection), EAFNOSUPPORT, "IPv4");
    config.source_port = 65536;
    REFUSED(adv_connect(side.qp, "127.0.0.1", 1, &config, &connection), EINVAL, "source_port");
}

static void a_connection_carries_data_until_it_is_destroyed(struct side client, struct side server, const adv_listener *listener) {
    adv_accept_config welcome = {.size = sizeof welcome, .private_data = "welcome", .private_data_length = 7};
    adv_connection *outgoing = ask(client, "127.0.0.1", adv_listener_port(listener)), *incoming;
    post_receive(server, 1, 0, 100), post_receive(server, 2, 0, 100);
    OK(adv_accept(take_request(listener), server.qp, &welcome, &incoming));
    CHECK(becomes_readable(adv_connection_event_fd(outgoing)));
    CHECK(adv_take_connection_event(outgoing, 0) == ADV_CONNECTION_ESTABLISHED && adv_take_connection_event(outgoing, 0) == 0);
    OK(adv_connection_error(outgoing));
    adv_peer_info peer = peer_of(outgoing);
    CHECK(peer.endpoint.qpn == adv_qp_number(server.qp) && !strcmp((char *)peer.private_data, "welcome"));

    strcpy((char *)client.memory, "ping");
    post_request(client, (adv_send_request){.op = ADV_OP_SEND}, 0, 5);
    next_success(server.cq, 1, ADV_COMPLETION_RECV), next_success(client.cq, 0, ADV_COMPLETION_SEND);
    CHECK(!strcmp((char *)server.memory, "ping"));

    adv_destroy_connection(outgoing);
    CHECK(next_completion(server.cq).status == ADV_STATUS_FLUSHED);
    CHECK(adv_take_connection_event(incoming, PATIENCE_MS) == ADV_CONNECTION_DISCONNECTED);
    OK(adv_disconnect(incoming));
    adv_destroy_connection(incoming);
}

int main(void) {
    struct side server = open_side(NULL, NULL), client = open_side(NULL, NULL);
    adv_listener *listener;
    OK(adv_listen(server.device, 0, NULL, &listener));
    a_refusal_tells_why(client, server, listener);
    mistakes_are_named(client, listener);
    a_connection_carries_data_until_it_is_destroyed(client, server, listener);
    close_side(client), close_side(server);
    adv_destroy_listener(listener);
}
