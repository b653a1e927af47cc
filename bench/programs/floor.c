// What the kernel and CPU allow with no protocol at all: the floor to hold the engine against.
//
//   floor udp-lat|udp-bw SIZE SECONDS server|client LOCAL_IP PEER_IP
//   floor xdp-lat|xdp-bw SIZE SECONDS server|client IFNAME generic|native
//   floor shm-lat SIZE SECONDS SERVER_CPU
//
// bench/targets builds it, pins it and runs it in namespaces: its XDP program takes every packet of the interface.
// SIZE is the payload; each packet also carries RoCEv2's 16 bytes of BTH and ICRC. Both sides spin. Bandwidth is
// what the server received and copied out, with no CRC, no ACKs and no flow control.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <bpf/bpf.h>
#include <err.h>
#include <errno.h>
#include <linux/if_link.h>
#include <linux/if_xdp.h>
#include <net/if.h>
#include <netinet/udp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { MAX_ROUNDS = 1 << 22, ROCE = 16, ETH_IP_UDP = 42, RING = 1024, CHUNK = 4096, BATCH = 32 };
static const double WARM_UP_SHARE = 0.2, OVERRUN_SECONDS = 0.05, GIVE_UP_SECONDS = 20;
static double seconds;
static int size, server;
static char wire[1 << 16], sink[1 << 16];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}
static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }
static void pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set)) err(1, "run on CPU %d", cpu);
}

// A link sends up to `count` packets and receives whatever has arrived, returning the packets seen.
static void (*send_packets)(int count);
static int (*receive_packets)(void);

static int udp;
static struct sockaddr_in peer;
static void udp_send(int count) {
    int stride = size + ROCE, fit = 65000 / stride;
    sendto(udp, wire, stride * (count < fit ? count : fit), 0, (void *)&peer, sizeof peer);
}
static int udp_receive(void) {
    int got = recv(udp, wire, sizeof wire, MSG_DONTWAIT);
    if (got <= 0) return 0;
    memcpy(sink, wire, got);
    return got / (size + ROCE);
}
static struct sockaddr_in roce_address(const char *ip) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(4791), .sin_addr = {inet_addr(ip)}};
}
static void udp_open(const char *local, const char *remote, int batched) {
    struct sockaddr_in self = roce_address(local);
    int on = 1, buffer = 4 << 20, stride = size + ROCE, df = IP_PMTUDISC_DO;
    peer = roce_address(remote);
    udp = socket(AF_INET, SOCK_DGRAM, 0);
    setsockopt(udp, SOL_SOCKET, SO_RCVBUFFORCE, &buffer, sizeof buffer);
    setsockopt(udp, SOL_IP, IP_MTU_DISCOVER, &df, sizeof df);
    if (batched) {
        setsockopt(udp, SOL_UDP, UDP_SEGMENT, &stride, sizeof stride);
        setsockopt(udp, SOL_UDP, UDP_GRO, &on, sizeof on);
    }
    if (bind(udp, (void *)&self, sizeof self)) err(1, "bind");
    send_packets = udp_send, receive_packets = udp_receive;
}

struct ring { _Atomic unsigned *producer, *consumer; void *slots; };
static struct ring fill, done, rx, tx;
static int xsk;
static char *umem;
static void xdp_send(int count) {
    unsigned head = *tx.producer, room = RING - (head - *done.producer);
    *done.consumer = *done.producer;
    if (count > BATCH) count = BATCH;
    for (; count && room; count--, room--, head++) {
        struct xdp_desc desc = {.addr = (RING + head % RING) * CHUNK, .len = ETH_IP_UDP + ROCE + size};
        memset(umem + desc.addr, 0xff, 14);
        memcpy(umem + desc.addr + ETH_IP_UDP, wire, size);
        ((struct xdp_desc *)tx.slots)[head % RING] = desc;
    }
    *tx.producer = head;
    sendto(xsk, NULL, 0, MSG_DONTWAIT, NULL, 0);
}
static int xdp_receive(void) {
    unsigned tail = *rx.consumer, end = *rx.producer, head = *fill.producer;
    int count = 0;
    if (tail == end) return 0;
    for (; tail != end; tail++) {
        struct xdp_desc desc = ((struct xdp_desc *)rx.slots)[tail % RING];
        count += (unsigned char)umem[desc.addr + 12] == 0xff;
        memcpy(sink, umem + desc.addr, desc.len);
        ((__u64 *)fill.slots)[head++ % RING] = desc.addr & ~(CHUNK - 1ull);
    }
    *rx.consumer = tail;
    *fill.producer = head;
    return count;
}
static struct ring map_ring(struct xdp_ring_offset at, size_t slot, off_t page) {
    char *base = mmap(NULL, at.desc + RING * slot, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, xsk, page);
    if (base == MAP_FAILED) err(1, "mmap ring");
    return (struct ring){(void *)(base + at.producer), (void *)(base + at.consumer), base + at.desc};
}
static void xdp_open(const char *name, int native) {
    int ifindex = if_nametoindex(name), entries = RING, queue = 0;
    struct xdp_mmap_offsets at;
    socklen_t length = sizeof at;
    umem = mmap(NULL, 2 * RING * CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    struct xdp_umem_reg reg = {.addr = (__u64)umem, .len = 2 * RING * CHUNK, .chunk_size = CHUNK};
    xsk = socket(AF_XDP, SOCK_RAW, 0);
    if (setsockopt(xsk, SOL_XDP, XDP_UMEM_REG, &reg, sizeof reg)) err(1, "register UMEM");
    int rings[] = {XDP_UMEM_FILL_RING, XDP_UMEM_COMPLETION_RING, XDP_RX_RING, XDP_TX_RING};
    for (int i = 0; i < 4; i++) setsockopt(xsk, SOL_XDP, rings[i], &entries, sizeof entries);
    getsockopt(xsk, SOL_XDP, XDP_MMAP_OFFSETS, &at, &length);
    fill = map_ring(at.fr, 8, XDP_UMEM_PGOFF_FILL_RING), done = map_ring(at.cr, 8, XDP_UMEM_PGOFF_COMPLETION_RING);
    rx = map_ring(at.rx, 16, XDP_PGOFF_RX_RING), tx = map_ring(at.tx, 16, XDP_PGOFF_TX_RING);
    for (int i = 0; i < RING; i++) ((__u64 *)fill.slots)[i] = i * CHUNK;
    *fill.producer = RING;
    struct sockaddr_xdp address = {.sxdp_family = AF_XDP, .sxdp_flags = XDP_COPY, .sxdp_ifindex = ifindex};
    // The queue stays busy for a moment after its last socket has closed.
    for (; bind(xsk, (void *)&address, sizeof address); usleep(5000))
        if (errno != EBUSY) err(1, "bind AF_XDP");

    int map = bpf_map_create(BPF_MAP_TYPE_XSKMAP, NULL, 4, 4, 1, NULL);
    bpf_map_update_elem(map, &queue, &xsk, 0);
    struct bpf_insn redirect_all[] = {
        {BPF_LD | BPF_DW | BPF_IMM, 1, BPF_PSEUDO_MAP_FD, 0, map}, {0},
        {BPF_ALU64 | BPF_MOV, 2, 0, 0, queue}, {BPF_ALU64 | BPF_MOV, 3, 0, 0, XDP_PASS},
        {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_redirect_map}, {BPF_JMP | BPF_EXIT, 0, 0, 0, 0}};
    LIBBPF_OPTS(bpf_link_create_opts, link, .flags = native ? XDP_FLAGS_DRV_MODE : XDP_FLAGS_SKB_MODE);
    LIBBPF_OPTS(bpf_prog_load_opts, jumbo, .prog_flags = BPF_F_XDP_HAS_FRAGS);
    int program = bpf_prog_load(BPF_PROG_TYPE_XDP, NULL, "GPL", redirect_all, 6, &jumbo);
    if (bpf_link_create(program, ifindex, BPF_XDP, &link) < 0) err(1, "attach XDP");
    send_packets = xdp_send, receive_packets = xdp_receive;
}

static struct mailbox { _Alignas(128) _Atomic unsigned sequence; char data[8192]; } *boxes;
static unsigned sent, seen;
static void shm_send(int count) {
    memcpy(boxes[server].data, wire, size);
    __atomic_store_n(&boxes[server].sequence, sent += count, __ATOMIC_RELEASE);
}
static int shm_receive(void) {
    if (boxes[!server].sequence == seen) return 0;
    memcpy(sink, boxes[!server].data, size);
    return seen++, 1;
}

static void echo(void) {
    for (;;)
        if (receive_packets()) send_packets(1);
}
static long probe(double *samples, double duration) {
    long rounds = 0;
    for (double start, end = now() + duration; rounds < MAX_ROUNDS;) {
        if ((start = now()) > end && rounds) break;
        send_packets(1);
        while (!receive_packets()) {}
        samples[rounds++] = now() - start;
    }
    return rounds;
}
static void latency(void) {
    static double samples[MAX_ROUNDS];
    probe(samples, WARM_UP_SHARE * seconds);
    long rounds = probe(samples, seconds);
    qsort(samples, rounds, sizeof *samples, ascending);
    printf("%ld round trips in us: p50 %.3f p99 %.3f\n", rounds, samples[rounds / 2] * 1e6, samples[rounds * 99 / 100] * 1e6);
}

static void flood(void) {
    for (double end = now() + (1 + WARM_UP_SHARE) * seconds + OVERRUN_SECONDS; now() < end;) send_packets(64);
}
static long count_packets(double duration) {
    long packets = 0;
    for (double end = now() + duration; now() < end;) packets += receive_packets();
    return packets;
}
static void bandwidth(void) {
    while (!receive_packets()) {}
    count_packets(WARM_UP_SHARE * seconds);
    double rate = count_packets(seconds) / seconds;
    printf("%.3f Gbit/s, %.0f messages/s\n", rate * size * 8e-9, rate);
}

int main(int argc, char **argv) {
    if (argc != 7 && !(argc == 5 && !strcmp(argv[1], "shm-lat"))) errx(2, "usage: see the top of floor.c");
    int batched = !!strstr(argv[1], "-bw");
    size = atoi(argv[2]), seconds = atof(argv[3]);
    if (size < 1 || size > (argv[1][0] == 'x' ? 3400 : 8192) || !(seconds > 0)) errx(2, "SIZE or SECONDS is out of range");
    if (argc == 5) {
        boxes = mmap(NULL, 2 * sizeof *boxes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        server = !fork(), send_packets = shm_send, receive_packets = shm_receive;
        if (server) prctl(PR_SET_PDEATHSIG, SIGKILL), pin(atoi(argv[4]));
    } else {
        server = !strcmp(argv[4], "server");
    }
    alarm(2 * seconds + GIVE_UP_SECONDS);
    if (argv[1][0] == 'u') udp_open(argv[5], argv[6], batched);
    if (argv[1][0] == 'x') xdp_open(argv[5], !strcmp(argv[6], "native"));
    if (server) fputs("ready\n", stderr);
    if (batched) server ? bandwidth() : flood();
    else server ? echo() : latency();
}
