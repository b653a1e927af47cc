/* The ways in which a program looks for a device without linking to libibverbs. Run it with `--name mlx5_7`. */
#include "harness.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <rdma/rdma_cma.h>
#include <sys/stat.h>

#define OWN "/sys/class/infiniband/mlx5_7"
#define FIND(library, name, version) ((__typeof__(name) *)dlvsym(library, #name, version))

static void by_name_and_by_version(void)
{
	void *verbs = dlopen("libibverbs.so", RTLD_NOW), *cm = dlopen("librdmacm.so.1", RTLD_NOW);
	CHECK(verbs && cm && !dlerror());
	CHECK(dlsym(verbs, "ibv_get_device_list") == FIND(verbs, ibv_get_device_list, "IBVERBS_1.1"));
	struct ibv_device **list = FIND(verbs, ibv_get_device_list, "IBVERBS_1.1")(NULL);
	CHECK(list && !strcmp(list[0]->name, "mlx5_7") && !strcmp(list[0]->ibdev_path, OWN));
	CHECK(FIND(verbs, ibv_open_device, "IBVERBS_1.1")(list[0]));
	CHECK(!strcmp(FIND(verbs, ibv_event_type_str, "IBVERBS_1.1")(IBV_EVENT_PORT_ERR), "port error"));
	CHECK(FIND(cm, rdma_create_event_channel, "RDMACM_1.0")());
	CHECK(!dlvsym(verbs, "ibv_cmd_alloc_pd", "IBVERBS_PRIVATE_34") && dlerror());
	CHECK(!dlclose(verbs) && !dlclose(cm));
}

/* The build leaves this library in the program's own run path, which dlopen knows by its caller. */
static void other_libraries_load_as_before(void)
{
	CHECK(dlopen("quick-clock.so", RTLD_NOW));
	CHECK(!dlopen("libibverbs-shim.so", RTLD_NOW) && strstr(dlerror(), "libibverbs-shim.so"));
}

/* A second namespace of the loader has the real libraries, and no drop-in. */
static void names_and_rates_are_those_of_rdma_core(void)
{
	const char *names[] = { "ibv_node_type_str", "ibv_port_state_str", "ibv_event_type_str", "ibv_wc_status_str", "rdma_event_str" };
	const int last[] = { IBV_NODE_UNSPECIFIED, IBV_PORT_ACTIVE_DEFER, IBV_EVENT_WQ_FATAL, IBV_WC_TM_RNDV_INCOMPLETE,
			     RDMA_CM_EVENT_TIMEWAIT_EXIT };
	void *real = dlmopen(LM_ID_NEWLM, "librdmacm.so.1", RTLD_NOW);
	CHECK(real);
	for (int i = 0; i < 5; i++) {
		const char *(*ours)(int) = dlsym(RTLD_DEFAULT, names[i]), *(*theirs)(int) = dlsym(real, names[i]);
		CHECK(ours && theirs && ours != theirs);
		for (int value = 1; value <= last[i]; value++)
			CHECK(!strcmp(ours(value), theirs(value)));
		CHECK(!strcmp(ours(99), theirs(99)));
	}
	const char *rates[][2] = { { "ibv_rate_to_mbps", "mbps_to_ibv_rate" }, { "ibv_rate_to_mult", "mult_to_ibv_rate" } };
	for (int i = 0; i < 2; i++) {
		int (*ours)(int) = dlsym(RTLD_DEFAULT, rates[i][0]), (*theirs)(int) = dlsym(real, rates[i][0]);
		int (*ours_back)(int) = dlsym(RTLD_DEFAULT, rates[i][1]), (*theirs_back)(int) = dlsym(real, rates[i][1]);
		for (int rate = 0; rate <= IBV_RATE_600_GBPS; rate++)
			CHECK(ours(rate) == theirs(rate) && ours_back(ours(rate)) == theirs_back(ours(rate)));
	}
}

static int holds(int fd, const char *text)
{
	char found[64] = "";
	return read(fd, found, sizeof found - 1) > 0 && !close(fd) && !strcmp(found, text);
}

static void in_sysfs(void)
{
	CHECK(holds(open(OWN "/ports/1/state", O_RDONLY), "4: ACTIVE\n"));
	CHECK(holds(openat(AT_FDCWD, OWN "/ports/1/gids/3", O_RDONLY), "0000:0000:0000:0000:0000:ffff:c000:0201\n"));
	CHECK(holds(openat(open(OWN, O_DIRECTORY), "ports/1/gid_attrs/ndevs/0", O_RDONLY), "v0\n"));
	CHECK(holds(fileno(fopen("/sys/class/infiniband_verbs/uverbs0/ibdev", "r")), "mlx5_7\n"));
	CHECK(open(OWN "/ports/2/state", O_RDONLY) == -1 && errno == ENOENT);

	struct dirent **entries;
	CHECK(scandir("/sys/class/infiniband/", &entries, NULL, alphasort) == 3 && !strcmp(entries[2]->d_name, "mlx5_7"));
	glob_t matches;
	CHECK(!glob("/sys/class/infiniband/*/device/net/*", 0, NULL, &matches) && matches.gl_pathc == 1);
	CHECK(!strcmp(matches.gl_pathv[0], OWN "/device/net/v0"));
	CHECK(!strcmp(realpath(OWN "/ports/../device", NULL), OWN "/device"));
	CHECK(!strcmp(realpath(OWN "/../..", NULL), "/sys/class") && !access(OWN "/../../net/lo", R_OK));
}

/* Before glibc 2.33 the headers turned stat() into this. */
int old_stat(int, const char *, struct stat *);
#ifdef __x86_64__
__asm__(".symver old_stat, __xstat@GLIBC_2.2.5");
enum { LAYOUT = 1 };
#else
__asm__(".symver old_stat, __xstat@GLIBC_2.17");
enum { LAYOUT = 0 };
#endif

static void in_dev(void)
{
	struct stat found;
	CHECK(!lstat("/dev/infiniband/rdma_cm", &found) && S_ISCHR(found.st_mode));
	CHECK(!old_stat(LAYOUT, "/dev/infiniband/uverbs0", &found) && S_ISCHR(found.st_mode));
	CHECK(!old_stat(LAYOUT, "/", &found) && S_ISDIR(found.st_mode));
	/* A copy of the real library that gets this far must fail, and not take silence for an answer. */
	int node = open("/dev/infiniband/rdma_cm", O_RDWR);
	CHECK(node >= 0 && write(node, &found, sizeof found) == -1);
}

int main(void)
{
	RUN(by_name_and_by_version);
	RUN(other_libraries_load_as_before);
	RUN(names_and_rates_are_those_of_rdma_core);
	RUN(in_sysfs);
	RUN(in_dev);
}
