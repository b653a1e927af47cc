/* perftest spins for 0.22 s on gettimeofday to calibrate each figure that it prints, which is nine tenths of a short
 * test. Preloading this makes that one clock run a hundred times faster. It spoils the figures and nothing else. */
#include <sys/time.h>
#include <time.h>

int gettimeofday(struct timeval *restrict now, void *restrict zone)
{
	struct timespec real;
	(void)zone;
	clock_gettime(CLOCK_MONOTONIC, &real);
	*now = (struct timeval){ 100 * real.tv_sec + real.tv_nsec / 10000000, real.tv_nsec % 10000000 / 10 };
	return 0;
}
