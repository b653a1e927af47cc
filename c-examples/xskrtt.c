// Where the time of a round trip goes, on adverb's raw AF_XDP rings. Either side works against `adverb xskrtt`,
// which has the diagram, the percentiles and the options. docs/xskrtt.md explains the protocol and the figures.
//
//   xskrtt [-p PORT] IFNAME                         serves until Ctrl-C
//   xskrtt [-p PORT] [-n PROBES] -c IFNAME PEER_IP  prints the figures of each probe
#define _DEFAULT_SOURCE
#include <adverb.h>
#include <endian.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REQUEST = 1, RECEIVED, SENT, USER_TIME };
enum { BASE_LENGTH = 32, TIMEOUT_NS = 1000000000, SPIN_NS = 200000 };

// Little-endian on the wire. Only replies with software stamps have the last field.
struct message {
    uint32_t id, type;
    uint64_t value, zero[2];
    char clock[8];
};
static const char SOFTWARE[] = "software";

struct arrival {
    struct message message;
    adv_xsk_envelope envelope;
    adv_xsk_timestamps stamps;
    uint64_t time;
};

static adv_xsk *xsk;
static volatile sig_atomic_t stopping;

static void stop(int signal_number) { stopping = signal_number; }

// Closing restores the interface's settings, so every way out does it.
static void close_socket(void) { adv_close_xsk(xsk); }

static int check(int result) {
    if (result >= 0) return result;
    fprintf(stderr, "xskrtt: %s\n", adv_last_error());
    exit(1);
}

// Returns false once `since` is too long ago. After a short spin it lets others use the core.
static int keep_waiting(uint64_t since) {
    uint64_t waited = adv_xsk_now() - since;
    if (waited > SPIN_NS) sched_yield();
    check(adv_xsk_flush(xsk));
    return waited < TIMEOUT_NS && !stopping;
}

// Returns the time at which the message was submitted.
static uint64_t transmit(const adv_xsk_envelope *to, uint32_t id, uint32_t type, uint64_t value, int software) {
    struct message message = {htole32(id), htole32(type), htole64(value), {0, 0}, {0}};
    size_t headers = adv_xsk_headers_length(to), payload = software ? sizeof message : BASE_LENGTH;
    uint8_t *frame;
    memcpy(message.clock, SOFTWARE, sizeof message.clock);
    check(adv_xsk_reserve(xsk, headers + payload, &frame));
    memcpy(frame + headers, &message, payload);
    check(adv_xsk_write_headers(to, frame, headers + payload, ADV_XSK_CHECKSUM));
    if (type == REQUEST || type == RECEIVED) check(adv_xsk_request_timestamps(xsk, id));
    uint64_t submitted = adv_xsk_now();
    check(adv_xsk_flush(xsk));
    return submitted;
}

// When the message with this id left. Both stamps are 0 if the driver never says.
static adv_xsk_timestamps departure(uint32_t id, uint64_t submitted) {
    adv_xsk_timestamps stamps;
    uint64_t tag;
    do {
        if (check(adv_xsk_collect_timestamps(xsk, &tag, &stamps)) && tag == id) return stamps;
    } while (keep_waiting(submitted));
    return (adv_xsk_timestamps){0, 0};
}

static int receive(struct arrival *arrival) {
    adv_xsk_frame frame;
    const uint8_t *payload;
    if (!check(adv_xsk_receive(xsk, &frame, 1))) return 0;
    *arrival = (struct arrival){.stamps = frame.timestamps, .time = adv_xsk_now()};
    int length = adv_xsk_parse(frame.bytes, frame.length, &arrival->envelope, &payload);
    if (length < BASE_LENGTH) return 0;
    struct message *message = &arrival->message;
    memcpy(message, payload, (size_t)length < sizeof *message ? BASE_LENGTH : sizeof *message);
    message->id = le32toh(message->id);
    message->type = le32toh(message->type);
    message->value = le64toh(message->value);
    return 1;
}

static void serve(int nic_stamps_sent) {
    struct arrival request;
    for (uint64_t last = 0; !stopping;) {
        if (!receive(&request) || request.message.type != REQUEST) {
            if (!keep_waiting(last)) check(adv_xsk_wait(xsk, 100));
            continue;
        }
        // The client subtracts our two stamps, so both must come from one clock.
        int software = !(nic_stamps_sent && request.stamps.hardware);
        uint32_t id = request.message.id;
        adv_xsk_envelope *back = &request.envelope;
        check(adv_xsk_envelope_back(xsk, back));
        last = transmit(back, id, RECEIVED, software ? request.stamps.software : request.stamps.hardware, software);
        adv_xsk_timestamps sent = departure(id, last);
        transmit(back, id, SENT, software ? sent.software : sent.hardware, software);
        transmit(back, id, USER_TIME, last - request.time, software);
    }
}

// 0 stands for a stamp or a figure that is unavailable.
static uint64_t minus(uint64_t whole, uint64_t part) { return part && whole > part ? whole - part : 0; }
static uint64_t inside(uint64_t whole, uint64_t part) { return part < whole ? part : 0; }

static void show(const char *name, uint64_t ns, int hardware) {
    if (ns) printf("%s %" PRIu64 "ns %s\n", name, ns, hardware ? "hardware" : SOFTWARE);
    else printf("%s unavailable\n", name);
}

// Returns false if a reply was lost.
static int probe(const adv_xsk_envelope *to, uint32_t id) {
    struct arrival arrival, replies[USER_TIME + 1] = {0};
    uint64_t submitted = transmit(to, id, REQUEST, 0, 0);
    for (int missing = 3; missing;) {
        if (!receive(&arrival)) {
            if (!keep_waiting(submitted)) return 0;
            continue;
        }
        uint32_t type = arrival.message.type;
        if (arrival.message.id != id || type < RECEIVED || type > USER_TIME || replies[type].time) continue;
        replies[type] = arrival;
        missing--;
    }
    adv_xsk_timestamps tx = departure(id, submitted), rx = replies[RECEIVED].stamps;
    int ours = tx.hardware && rx.hardware;
    int theirs = memcmp(replies[RECEIVED].message.clock, SOFTWARE, sizeof arrival.message.clock) != 0;
    uint64_t sw_rtt = minus(replies[RECEIVED].time, submitted);
    uint64_t hw_rtt = inside(sw_rtt, ours ? minus(rx.hardware, tx.hardware) : minus(rx.software, tx.software));
    uint64_t peer = inside(sw_rtt, minus(replies[SENT].message.value, replies[RECEIVED].message.value));
    uint64_t peer_xsk = inside(sw_rtt, replies[USER_TIME].message.value);
    uint64_t receiving = inside(sw_rtt, minus(replies[RECEIVED].time, rx.software));
    uint64_t sending = inside(sw_rtt, minus(tx.software, submitted));
    show("SW_RTT", sw_rtt, 0);
    show("HW_RTT", hw_rtt, ours);
    show("SW_TIME", minus(sw_rtt, hw_rtt), ours);
    show("PEER_TIME", peer, theirs);
    show("PEER_XSK_TIME", peer_xsk, 0);
    show("PEER_DRV_TIME", minus(peer, peer_xsk), theirs);
    show("FABRIC_RTT", minus(hw_rtt, peer), ours && theirs);
    show("RX_XDP_TO_XSK", receiving, 0);
    show("TX_XSK_TO_DEV", sending, 0);
    show("HW_TIME", minus(minus(minus(sw_rtt, hw_rtt), receiving), sending), ours);
    return 1;
}

static int usage(void) {
    fputs("usage: xskrtt [-p PORT] IFNAME\n       xskrtt [-p PORT] [-n PROBES] -c IFNAME PEER_IP\n", stderr);
    return 2;
}

static long number(const char *text, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    if (!*end && value >= 1 && value <= most) return value;
    fprintf(stderr, "xskrtt: \"%s\" is no number from 1 to %ld\n", text, most);
    exit(2);
}

int main(int argc, char **argv) {
    long port = 4793, probes = 5, sent = 0, answered = 0;
    int client = 0;
    for (int option; (option = getopt(argc, argv, "cn:p:")) != -1;) {
        if (option == 'c') client = 1;
        else if (option == 'n') probes = number(optarg, 1000000);
        else if (option == 'p') port = number(optarg, UINT16_MAX);
        else return usage();
    }
    if (argc - optind != 1 + client) return usage();

    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    signal(SIGPIPE, stop);
    adv_xsk_config config = {.size = sizeof config, .flags = ADV_XSK_TIMESTAMPS};
    adv_xsk_info info = {.size = sizeof info};
    check(adv_open_xsk(argv[optind], (uint16_t)port, &config, &xsk));
    atexit(close_socket);
    check(adv_query_xsk(xsk, &info));
    fprintf(stderr, "%s: %s\n", argv[optind], info.description);
    if (!client) {
        fprintf(stderr, "serving on UDP port %ld\n", port);
        serve(info.offloads & ADV_XSK_OFFLOAD_TX_TIMESTAMPS);
        return 0;
    }

    adv_xsk_envelope to;
    check(adv_xsk_envelope_to(xsk, argv[optind + 1], (uint16_t)port, &to));
    for (uint32_t id = (uint32_t)adv_xsk_now(); sent < probes && !stopping; id++) {
        printf("probe %ld\n", ++sent);
        int whole = probe(&to, id);
        answered += whole;
        puts(whole ? "" : "lost\n");
    }
    printf("%ld probes: %ld complete, %ld lost\n", sent, answered, sent - answered);
    return answered ? 0 : 1;
}
