// An imperfect Ethernet cable between two network namespaces, for kernels without netem. It needs root.
//
//   relay NAMESPACE_FILE NAMESPACE_FILE [reorder=PERCENT] [late=US] [delay=US] [rate=MBIT] [queue=US]
//
// It makes a TAP interface t0 in each, prints "ready", and runs until it is killed. A TAP has no offloads, so every
// packet is judged alone. Each figure holds each way: `delay` is half a round trip, a reordered packet comes `late`
// (100) after its time, and packets that would wait longer than `queue` (20000) for the `rate` are dropped.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

struct packet { struct packet *next; double due; int length; char bytes[]; };
// For each side, the packets on their way to it: those on time, and the late ones.
static struct line { struct packet *first, *last; } lines[2][2];
static double reorder, late = 100, delay, rate, queue = 20000;

static double now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int happens(double percent) { return drand48() * 100 < percent; }

static int make_tap(const char *path) {
    if (setns(open(path, O_RDONLY), CLONE_NEWNET)) err(1, "%s", path);
    struct ifreq request = {.ifr_name = "t0", .ifr_flags = IFF_TAP | IFF_NO_PI};
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (ioctl(tap, TUNSETIFF, &request)) err(1, "/dev/net/tun");
    return tap;
}

static void admit(int side, const char *bytes, int length, double now) {
    static double busy_until[2];
    if (busy_until[side] > now + queue) return;
    busy_until[side] = (busy_until[side] > now ? busy_until[side] : now) + (rate ? length * 8 / rate : 0);
    int is_late = happens(reorder);
    struct packet *packet = malloc(sizeof *packet + length);
    *packet = (struct packet){.due = busy_until[side] + delay + is_late * late, .length = length};
    memcpy(packet->bytes, bytes, length);
    struct line *line = &lines[side][is_late];
    *(line->first ? &line->last->next : &line->first) = packet;
    line->last = packet;
}

// Returns the microseconds until the next packet is due.
static double deliver(int side, int tap, double now) {
    for (;;) {
        struct line *line = &lines[side][0], *other = &lines[side][1];
        if (!line->first || (other->first && other->first->due < line->first->due)) line = other;
        struct packet *packet = line->first;
        if (!packet || packet->due > now) return packet ? packet->due - now : 5e5;
        if (write(tap, packet->bytes, packet->length) < 0) {} // The interface is down.
        line->first = packet->next;
        free(packet);
    }
}

int main(int argc, char **argv) {
    if (argc < 3) errx(2, "usage: relay NAMESPACE_FILE NAMESPACE_FILE [NAME=VALUE...]");
    for (char **a = argv + 3; *a; a++)
        if (!sscanf(*a, "reorder=%lf", &reorder) && !sscanf(*a, "late=%lf", &late) && !sscanf(*a, "delay=%lf", &delay) &&
            !sscanf(*a, "rate=%lf", &rate) && !sscanf(*a, "queue=%lf", &queue))
            errx(2, "unknown option %s", *a);
    struct pollfd taps[2] = {{make_tap(argv[1]), POLLIN, 0}, {make_tap(argv[2]), POLLIN, 0}};
    prctl(PR_SET_TIMERSLACK, 1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // It is started by one side, and must not compete for that side's core alone.
    cpu_set_t every_core;
    sched_setaffinity(0, sizeof every_core, memset(&every_core, 0xff, sizeof every_core));
    puts("ready");
    fflush(stdout);
    for (;;) {
        static char bytes[1 << 16];
        double wait = 5e5;
        for (int side = 0; side < 2; side++) {
            for (int count = 0, length; count < 64 && (length = read(taps[!side].fd, bytes, sizeof bytes)) > 0; count++)
                admit(side, bytes, length, now_us());
            double next = deliver(side, taps[side].fd, now_us());
            if (next < wait) wait = next;
        }
        ppoll(taps, 2, &(struct timespec){.tv_nsec = wait * 1e3}, NULL);
    }
}
