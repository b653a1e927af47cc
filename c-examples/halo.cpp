// Heat spreading over a grid whose rows are shared out among MPI ranks. In each step a rank WRITEs its edge rows
// straight into its neighbours' ghost rows: through shared memory on the same host, and over the network otherwise.
// MPI only introduces the ranks. At the end the grid must equal, bit for bit, one computed with MPI_Sendrecv.
//
//   mpirun -n 4 halo [NETWORK_DEVICE [RANKS_PER_HOST]]
//
// RANKS_PER_HOST treats the ranks of one host as if they were on several, to try both ways on one machine.
#define OMPI_SKIP_MPICXX // Only the C interface is used.
#include <adverb.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int rows = 64, columns = 1024, steps = 50;
enum Side { above, below };
constexpr Side sides[] = {above, below};
constexpr Side opposite(Side side) { return side == above ? below : above; }
constexpr int edge_row[] = {1, rows}, ghost_row[] = {0, rows + 1};

using Row = std::array<double, columns>;
using Grid = std::array<Row, rows + 2>;

// The steps take the two grids in turn, so a neighbour that is one step ahead writes to the one not being read.
struct State {
    Grid grids[2];
    // The latest step whose ghost row has come from each side.
    uint64_t arrived[2];
};

[[noreturn]] void fail(const char *message) {
    std::fprintf(stderr, "halo: %s\n", message);
    MPI_Abort(MPI_COMM_WORLD, 1);
    std::abort();
}

int check(int result) {
    if (result < 0) fail(adv_last_error());
    return result;
}

template <class T> using Handle = std::unique_ptr<T, void (*)(T *)>;

template <class T, class Create, class... Arguments>
Handle<T> make(Create create, void (*destroy)(T *), Arguments... arguments) {
    T *handle;
    check(create(arguments..., &handle));
    return {handle, destroy};
}

// A device with the state registered on it. The same memory may be registered on any number of devices.
struct Port {
    Port(const char *name, State &state)
        : device(make(adv_open_device, adv_close_device, name)), pd(make(adv_create_pd, adv_destroy_pd, device.get())),
          cq(make(adv_create_cq, adv_destroy_cq, device.get(), nullptr)),
          region(make(adv_register, adv_deregister, pd.get(), &state, sizeof state,
                      ADV_ACCESS_LOCAL_WRITE | ADV_ACCESS_REMOTE_WRITE)) {}

    // Drives the device, and returns how many requests have completed.
    int poll() const {
        adv_completion done;
        int count = check(adv_poll_cq(cq.get(), &done, 1));
        if (count && done.status != ADV_STATUS_SUCCESS) fail(adv_status_message(done.status));
        return count;
    }

    Handle<adv_device> device;
    Handle<adv_pd> pd;
    Handle<adv_cq> cq;
    Handle<adv_region> region;
};

// What a rank tells the neighbour on one side.
struct Card {
    adv_endpoint endpoint;
    uint64_t address, key;
};

struct Neighbour {
    int rank;
    const Port *port = nullptr;
    Handle<adv_qp> qp{nullptr, adv_destroy_qp};
    Card card{};
};

// The edge row, and then the step's number. A queue pair's WRITEs land in order, so the number vouches for the row.
void send_edge(const Neighbour &to, Side side, const State &state, uint64_t step) {
    auto offset = [&](const void *at) { return uintptr_t(at) - uintptr_t(&state); };
    const Grid &grid = state.grids[step % 2];
    adv_sge sges[] = {adv_region_sge(to.port->region.get(), offset(&grid[edge_row[side]]), sizeof(Row)),
                      {uintptr_t(&step), sizeof step, 0}};
    const void *targets[] = {&grid[ghost_row[opposite(side)]], &state.arrived[opposite(side)]};
    adv_send_request requests[2] = {};
    for (int i : {0, 1}) {
        requests[i].op = ADV_OP_WRITE;
        requests[i].sges = &sges[i];
        requests[i].sge_count = 1;
        requests[i].remote_address = to.card.address + offset(targets[i]);
        requests[i].remote_key = to.card.key;
    }
    requests[1].flags = ADV_SEND_INLINE | ADV_SEND_SIGNALED;
    check(adv_post_send(to.qp.get(), requests, 2, nullptr));
}

void exchange_by_rdma(const Neighbour (&neighbours)[2], State &state, uint64_t step) {
    for (Side side : sides) send_edge(neighbours[side], side, state, step);
    auto has_arrived = [&](Side side) { return __atomic_load_n(&state.arrived[side], __ATOMIC_ACQUIRE) >= step; };
    for (int completed = 0; completed < 2 || !has_arrived(above) || !has_arrived(below);) {
        for (Side side : sides) completed += neighbours[side].port->poll();
        std::this_thread::yield(); // There may be more ranks than cores.
    }
}

void exchange_by_mpi(const Neighbour (&neighbours)[2], State &state, uint64_t step) {
    Grid &grid = state.grids[step % 2];
    for (Side side : sides)
        MPI_Sendrecv(&grid[edge_row[side]], columns, MPI_DOUBLE, neighbours[side].rank, side,
                     &grid[ghost_row[opposite(side)]], columns, MPI_DOUBLE, neighbours[opposite(side)].rank, side,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

template <class Exchange> void simulate(const Neighbour (&neighbours)[2], State &state, int rank, Exchange exchange) {
    for (int y = 1; y <= rows; y++)
        for (int x = 0; x < columns; x++) state.grids[1][y][x] = ((rank * rows + y) * 131 + x * 17) % 1009;
    for (uint64_t step = 1; step <= steps; step++) {
        exchange(neighbours, state, step);
        const Grid &now = state.grids[step % 2];
        for (int y = 1; y <= rows; y++)
            for (int x = 1; x < columns - 1; x++)
                state.grids[(step + 1) % 2][y][x] = (now[y - 1][x] + now[y + 1][x] + now[y][x - 1] + now[y][x + 1]) / 4;
    }
}

// For each rank, the first rank of its host and that one's process id.
std::vector<std::array<int, 2>> find_hosts(int rank, int size, int ranks_per_host) {
    MPI_Comm host, group;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Comm_split(host, rank / ranks_per_host, rank, &group);
    std::array<int, 2> first = {rank, getpid()};
    MPI_Bcast(first.data(), 2, MPI_INT, 0, group);
    std::vector<std::array<int, 2>> hosts(size);
    MPI_Allgather(first.data(), 2, MPI_INT, hosts.data(), 2, MPI_INT, MPI_COMM_WORLD);
    MPI_Comm_free(&group);
    MPI_Comm_free(&host);
    return hosts;
}

bool run(int rank, int size, const char *network_device, int ranks_per_host) {
    auto state = std::make_unique<State>(), reference = std::make_unique<State>();
    auto hosts = find_hosts(rank, size, ranks_per_host);
    Port network(network_device, *state), local(("shm:halo-" + std::to_string(hosts[rank][1])).c_str(), *state);

    Neighbour neighbours[] = {{(rank + size - 1) % size}, {(rank + 1) % size}};
    std::array<Card, 2> mine{};
    for (Side side : sides) {
        Neighbour &neighbour = neighbours[side];
        const Port &port = *(neighbour.port = hosts[neighbour.rank] == hosts[rank] ? &local : &network);
        neighbour.qp = make(adv_create_qp, adv_destroy_qp, port.pd.get(), port.cq.get(), port.cq.get(), nullptr);
        check(adv_query_endpoint(neighbour.qp.get(), &mine[side].endpoint));
        mine[side].address = adv_region_address(port.region.get());
        mine[side].key = adv_region_rkey(port.region.get());
    }
    std::vector<std::array<Card, 2>> cards(size);
    MPI_Allgather(&mine, sizeof mine, MPI_BYTE, cards.data(), sizeof mine, MPI_BYTE, MPI_COMM_WORLD);
    for (Side side : sides) {
        neighbours[side].card = cards[neighbours[side].rank][opposite(side)];
        check(adv_connect_qp(neighbours[side].qp.get(), &neighbours[side].card.endpoint));
    }
    MPI_Barrier(MPI_COMM_WORLD);

    simulate(neighbours, *state, rank, exchange_by_rdma);
    simulate(neighbours, *reference, rank, exchange_by_mpi);
    bool equal = std::equal(std::begin(state->grids), std::end(state->grids), reference->grids);

    adv_device_info used[2] = {};
    for (Side side : sides) {
        used[side].size = sizeof used[side];
        check(adv_query_device(neighbours[side].port->device.get(), &used[side]));
    }
    std::printf("rank %d: %d steps with %s above and %s below %s plain MPI\n", rank, steps, used[above].name,
                used[below].name, equal ? "match" : "DIFFER from");
    // A neighbour may still need this rank's last acknowledgement.
    MPI_Barrier(MPI_COMM_WORLD);
    return equal;
}

} // namespace

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int ranks_per_host = argc > 2 ? std::atoi(argv[2]) : size;
    if (argc > 3 || ranks_per_host < 1) fail("usage: mpirun -n RANKS halo [NETWORK_DEVICE [RANKS_PER_HOST]]");
    bool equal = run(rank, size, argc > 1 ? argv[1] : nullptr, ranks_per_host);
    MPI_Finalize();
    return equal ? 0 : 1;
}
