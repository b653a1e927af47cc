/* An MPI job whose every result is checked. Its sizes take UCX through its inline, copied and rendezvous paths. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 1 << 16 };
static int rank, ranks;

static int word(int from, int to, int index)
{
	return from * 1000003 + to * 10007 + index;
}

static void expect(int found, int wanted, const char *what)
{
	if (found != wanted) {
		fprintf(stderr, "rank %d: %s gave %d, not %d\n", rank, what, found, wanted);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int *out = calloc(ranks * MOST, sizeof(int)), *in = calloc(ranks * MOST, sizeof(int));

	for (int count = 1; count <= MOST; count *= 16) {
		for (int i = 0; i < ranks * count; i++)
			out[i] = word(rank, i / count, i % count);
		MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
		for (int i = 0; i < ranks * count; i++)
			expect(in[i], word(i / count, rank, i % count), "MPI_Alltoall");
	}

	int sum;
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	expect(sum, ranks * (ranks - 1) / 2, "MPI_Allreduce");

	MPI_Win window;
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	MPI_Win_create(in, MOST * sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_fence(0, window);
	MPI_Put(out + next * MOST, MOST, MPI_INT, next, 0, MOST, MPI_INT, window);
	MPI_Win_fence(0, window);
	for (int i = 0; i < MOST; i++)
		expect(in[i], word(previous, rank, i), "MPI_Put");
	MPI_Win_free(&window);

	printf("rank %d of %d: all results are right\n", rank, ranks);
	return MPI_Finalize();
}
