// What the library does to its process: threads, their settings, signals, descriptors, NUMA policy and fork.
#include "check.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

// The numbers in a folder such as /proc/self/task.
static int list(const char *path, int numbers[256]) {
    int count = 0;
    DIR *folder = opendir(path);
    for (struct dirent *entry; (entry = readdir(folder)) && count < 256;)
        if (entry->d_name[0] != '.') numbers[count++] = atoi(entry->d_name);
    closedir(folder);
    return count;
}

static void the_progress_thread_follows_its_options(void) {
    int threads[256], cpu = sched_getcpu();
    adv_device *device;
    OK(adv_open_device("udp:127.0.0.1,progress=off", &device));
    CHECK(list("/proc/self/task", threads) == 1);
    adv_close_device(device);

    char name[64];
    cpu_set_t cores;
    sprintf(name, "udp:127.0.0.1,takeover_us=200,progress_cpu=%d", cpu);
    OK(adv_open_device(name, &device));
    // The third is the connection manager's.
    CHECK(list("/proc/self/task", threads) == 3);
    OK(sched_getaffinity(threads[1], sizeof cores, &cores));
    CHECK(CPU_COUNT(&cores) == 1 && CPU_ISSET(cpu, &cores));
    adv_close_device(device);
}

static void an_arena_prefers_its_node(void) {
    adv_arena *arena;
    int policy, outcome = adv_create_arena(1, 0, &arena);
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0, NULL, 0)) {
        // The kernel has no NUMA, or a container forbids it.
        CHECK(outcome == -errno && strstr(adv_last_error(), "NUMA node 0"));
        return;
    }
    OK(outcome || syscall(SYS_get_mempolicy, &policy, NULL, 0, adv_arena_data(arena), MPOL_F_ADDR));
    CHECK(policy == MPOL_PREFERRED);
    adv_destroy_arena(arena);
}

static void write_one_byte(struct side from, struct side to, uint8_t value) {
    from.memory[0] = value;
    post_request(from, aimed(ADV_OP_WRITE, to, 0), 0, 1);
    next_success(from.cq, ADV_OP_WRITE, ADV_COMPLETION_WRITE);
    CHECK(to.memory[0] == value);
}

static void a_child_leaves_its_parent_working_and_opens_its_own_devices(struct side a, struct side b) {
    pid_t child = fork();
    if (child == 0) {
        adv_completion done;
        adv_region *region;
        adv_send_request request = aimed(ADV_OP_WRITE, b, 0);
        REFUSED(adv_poll_cq(a.cq, &done, 1), EBADF, "fork");
        REFUSED(adv_post_send(a.qp, &request, 1, NULL), EBADF, "fork");
        REFUSED(adv_progress(a.device), EBADF, "fork");
        REFUSED(adv_take_cq_event(a.cq), EBADF, "fork");
        REFUSED(adv_register(a.pd, a.memory, 1, 0, &region), EBADF, "fork");
        close_side(a), close_side(b);
        a = open_side(NULL, NULL), b = open_side(NULL, NULL);
        connect_qps(a.qp, b.qp);
        write_one_byte(a, b, 1);
        // What it inherited is never freed, which a leak checker would report at an ordinary exit.
        execl("/bin/true", "true", (char *)NULL);
        _exit(1);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0 && b.memory[0] == 0);
    write_one_byte(a, b, 2);
}

static void a_child_holds_no_port_and_draws_other_numbers(void) {
    int report[2];
    adv_device *device;
    adv_device_info info = {.size = sizeof info};
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, report) || adv_open_device("udp:127.0.0.77", &device));
    pid_t child = fork();
    struct side side = open_side(NULL, NULL);
    uint32_t own[] = {adv_region_rkey(side.region), endpoint_of(side.qp).psn}, childs[2];
    if (child == 0) {
        CHECK(write(report[1], own, sizeof own) > 0 && read(report[1], childs, 1) == 1);
        _exit(execl("/bin/true", "true", (char *)NULL));
    }
    CHECK(read(report[0], childs, sizeof childs) > 0 && own[0] != childs[0] && own[1] != childs[1]);
    adv_close_device(device);
    OK(adv_open_device("udp:127.0.0.77", &device) || adv_query_device(device, &info));
    CHECK(info.udp_port == 4791 && write(report[0], "", 1) == 1 && waitpid(child, NULL, 0) == child);
    adv_close_device(device), close_side(side), close(report[0]), close(report[1]);
}

int main(void) {
    int before[256], during[256], count = list("/proc/self/fd", before);
    the_progress_thread_follows_its_options();
    an_arena_prefers_its_node();
    a_child_holds_no_port_and_draws_other_numbers();
    struct side a = open_side(&(adv_cq_config){.size = sizeof(adv_cq_config), .flags = ADV_CQ_EVENTS}, NULL);
    struct side b = open_side(NULL, NULL);
    connect_qps(a.qp, b.qp);
    a_child_leaves_its_parent_working_and_opens_its_own_devices(a, b);

    for (int signal = 1; signal < 32; signal++) {
        struct sigaction action;
        CHECK(sigaction(signal, NULL, &action) == 0 && (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN));
    }
    for (int i = list("/proc/self/fd", during); i--;) {
        int inherited = 0;
        for (int j = 0; j < count; j++) inherited |= before[j] == during[i];
        CHECK(inherited || fcntl(during[i], F_GETFD) & FD_CLOEXEC);
    }
    close_side(a), close_side(b);
    CHECK(list("/proc/self/fd", during) == count);
    return 0;
}
