// What an MPI code asks of its network, with every result checked.
//
//   mpirun -np 2 mpi-work ping-pong|exchange|allreduce|put SIZE SECONDS
//   mpirun -np N mpi-work all-to-all SIZE SECONDS
//
// bench/targets builds it and runs it. It prints how long one step takes.
#include <err.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST = 1 << 20, WINDOW = 64, MOST_STEPS = 1 << 20, PILOT_STEPS = 10 };
static int rank, ranks, peer;
static unsigned char *out, *in;
static MPI_Win window;

static void expect(int holds) {
    if (!holds) errx(1, "rank %d received a wrong value", rank);
}

static void ping_pong(int size, unsigned char step) {
    out[size - 1] = step;
    if (rank == 0) MPI_Send(out, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
    MPI_Recv(in, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
    expect(in[size - 1] == step);
}

// Both ranks send WINDOW messages of unequal sizes at once, as in the halo of an irregular mesh.
static void exchange(int largest, unsigned char step) {
    MPI_Request requests[2 * WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        int at = i * largest, size = 8 + i * 7919 % (largest - 8);
        out[at] = step;
        MPI_Irecv(in + at, size, MPI_BYTE, peer, i, MPI_COMM_WORLD, &requests[i]);
        MPI_Isend(out + at, size, MPI_BYTE, peer, i, MPI_COMM_WORLD, &requests[WINDOW + i]);
    }
    MPI_Waitall(2 * WINDOW, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < WINDOW; i++) expect(in[i * largest] == step);
}

static void allreduce(int size, unsigned char step) {
    out[size - 1] = step;
    MPI_Allreduce(out, in, size, MPI_UNSIGNED_CHAR, MPI_MAX, MPI_COMM_WORLD);
    expect(in[size - 1] == step);
}

static void put(int size, unsigned char step) {
    out[size - 1] = step;
    MPI_Win_fence(0, window);
    MPI_Put(out, size, MPI_BYTE, peer, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    expect(in[size - 1] == step);
}

static void all_to_all(int size, unsigned char step) {
    for (int to = 0; to < ranks; to++) out[(to + 1) * size - 1] = step + rank;
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++) expect(in[(from + 1) * size - 1] == (unsigned char)(step + from));
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

// Takes `steps` steps and sorts their times.
static void measure(void (*work)(int, unsigned char), int size, int steps, double *samples) {
    static unsigned char step;
    for (int i = 0; i < steps; i++) {
        double start = MPI_Wtime();
        work(size, ++step);
        samples[i] = MPI_Wtime() - start;
    }
    qsort(samples, steps, sizeof *samples, ascending);
}

// All ranks must take the same number of steps, so rank 0 decides how many fit.
static int steps_in(double seconds, double each) {
    int steps = seconds / each > MOST_STEPS ? MOST_STEPS : seconds / each < PILOT_STEPS ? PILOT_STEPS : seconds / each;
    MPI_Bcast(&steps, 1, MPI_INT, 0, MPI_COMM_WORLD);
    return steps;
}

int main(int argc, char **argv) {
    static double samples[MOST_STEPS];
    const char *name = argc == 4 ? argv[1] : "";
    void (*work)(int, unsigned char) = !strcmp(name, "ping-pong")    ? ping_pong
                                       : !strcmp(name, "exchange")   ? exchange
                                       : !strcmp(name, "allreduce")  ? allreduce
                                       : !strcmp(name, "put")        ? put
                                       : !strcmp(name, "all-to-all") ? all_to_all
                                                                     : NULL;
    if (!work) errx(2, "usage: see the top of mpi-work.c");
    int size = atoi(argv[2]);
    double seconds = atof(argv[3]);
    if (work == exchange ? size <= 8 || size > LARGEST / WINDOW : size < 1 || size > LARGEST) errx(2, "SIZE is out of range");

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    peer = !rank;
    if (!(out = calloc(ranks, LARGEST)) || !(in = calloc(ranks, LARGEST))) err(1, "calloc");
    if (work == put) MPI_Win_create(in, LARGEST, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    // A pilot run, a fifth of the time to warm up, and the measurement.
    int steps = PILOT_STEPS;
    measure(work, size, steps, samples);
    for (int run = 0; run < 2; run++) {
        steps = steps_in(run ? seconds : seconds / 5, samples[steps / 2]);
        measure(work, size, steps, samples);
    }
    if (rank == 0) printf("%d steps in us: p50 %.3f\n", steps, samples[steps / 2] * 1e6);
    if (work == put) MPI_Win_free(&window);
    MPI_Finalize();
}
