// adverb: RDMA for any Linux machine. SPDX-License-Identifier: MIT OR Apache-2.0
//
// Errors     A call that returns int gives a negative errno on failure, and adv_last_error() then names the cause and
//            the cure. Other calls give 0 or NULL for a NULL handle.
// Ownership  A handle is the caller's until its destroy call, which takes NULL too. Objects keep what they were
//            created from alive, so they may be destroyed in any order. After a failure, *out is NULL.
// Threads    Any call may come from any thread at any time, with two exceptions. Each send queue, receive queue and
//            completion queue is posted to or polled by one thread at a time, and nobody uses a handle while it is
//            destroyed. An adv_xsk too is for one thread at a time.
// Structs    Zero a struct that begins with `size`, then set that to its sizeof. In a configuration struct 0 means
//            the default, and NULL means all defaults.
//
// docs/c-api.md is the reference. `make header` generates this file from src/ffi.

#ifndef ADVERB_H
#define ADVERB_H

#include <stddef.h>
#include <stdint.h>

#define ADV_VERSION_MAJOR 0
#define ADV_VERSION_MINOR 1
#define ADV_VERSION_PATCH 0

// In a configuration struct, where 0 means the default, this means a real zero: `retry_count = ADV_ZERO`.
#define ADV_ZERO 4294967295

// Receives, READs and atomics may put their result in the region.
#define ADV_ACCESS_LOCAL_WRITE 1

// Peers may WRITE. A region needs ADV_ACCESS_LOCAL_WRITE too.
#define ADV_ACCESS_REMOTE_WRITE 2

// Peers may READ.
#define ADV_ACCESS_REMOTE_READ 4

// Peers may use atomics. A region needs ADV_ACCESS_LOCAL_WRITE too.
#define ADV_ACCESS_REMOTE_ATOMIC 8

// Windows may be bound to the region.
#define ADV_ACCESS_WINDOW_BIND 16

// Writes to the peer's memory.
#define ADV_OP_WRITE 0

// A WRITE that also completes one of the peer's receives.
#define ADV_OP_WRITE_WITH_IMMEDIATE 1

// Fills the peer's next receive.
#define ADV_OP_SEND 2

// A SEND that also passes `immediate`.
#define ADV_OP_SEND_WITH_IMMEDIATE 3

// Reads the peer's memory.
#define ADV_OP_READ 4

// Stores `operand` in 8 of the peer's bytes if they equal `compare`, and fetches what they were.
#define ADV_OP_COMPARE_SWAP 5

// Adds `operand` to 8 of the peer's bytes, and fetches what they were.
#define ADV_OP_FETCH_ADD 6

// Closes this side's type 2 window whose key is `remote_key`.
#define ADV_OP_LOCAL_INVALIDATE 7

// Opens a window. adv_bind_request() makes such a request.
#define ADV_OP_BIND_WINDOW 8

// A SEND that also closes the peer's type 2 window whose key is `remote_key`.
#define ADV_OP_SEND_WITH_INVALIDATE 9

// Stores `operand` in 8 aligned bytes of the peer's at once, after all earlier WRITEs. It has no list.
#define ADV_OP_ATOMIC_WRITE 15

// Start only after earlier READs and atomics have completed.
#define ADV_SEND_FENCE 1

// Report success with a completion. Failure is always reported.
#define ADV_SEND_SIGNALED 2

// Wake a receiver that waits for solicited completions.
#define ADV_SEND_SOLICITED 4

// Copy the data while posting: it needs no region, and its buffer is free at once.
#define ADV_SEND_INLINE 8

// The request was carried out. adv_status_message() explains each of the other statuses.
#define ADV_STATUS_SUCCESS 0

#define ADV_STATUS_LOCAL_LENGTH 1

#define ADV_STATUS_LOCAL_OPERATION 2

#define ADV_STATUS_LOCAL_PROTECTION 4

#define ADV_STATUS_FLUSHED 5

#define ADV_STATUS_WINDOW 6

#define ADV_STATUS_BAD_RESPONSE 7

#define ADV_STATUS_LOCAL_ACCESS 8

#define ADV_STATUS_REMOTE_INVALID_REQUEST 9

#define ADV_STATUS_REMOTE_ACCESS 10

#define ADV_STATUS_REMOTE_OPERATION 11

#define ADV_STATUS_RETRY_EXCEEDED 12

#define ADV_STATUS_RNR_RETRY_EXCEEDED 13

#define ADV_STATUS_GENERAL 21

// The `kind` of a completion: a SEND of any kind. The next seven are alike.
#define ADV_COMPLETION_SEND 0

#define ADV_COMPLETION_WRITE 1

#define ADV_COMPLETION_READ 2

#define ADV_COMPLETION_COMPARE_SWAP 3

#define ADV_COMPLETION_FETCH_ADD 4

#define ADV_COMPLETION_BIND_WINDOW 5

#define ADV_COMPLETION_LOCAL_INVALIDATE 6

#define ADV_COMPLETION_ATOMIC_WRITE 9

// A receive, filled by the peer's SEND.
#define ADV_COMPLETION_RECV 128

// A receive, used up by the peer's WRITE with immediate data.
#define ADV_COMPLETION_RECV_WRITE 129

// In a completion's `flags`: the buffer's first 40 bytes hold the datagram's network header.
#define ADV_HAS_GRH 1

// In a completion's `flags`: `immediate` is valid.
#define ADV_HAS_IMMEDIATE 2

// In a completion's `flags`: the SEND closed the window whose key is in `immediate`.
#define ADV_HAS_INVALIDATED 8

// Reliable connection: every operation, exactly once and in order.
#define ADV_QP_RC 2

// Unreliable connection: SEND and WRITE.
#define ADV_QP_UC 3

// Unreliable datagram: SENDs of one packet, to and from any peer.
#define ADV_QP_UD 4

// The queue pair is empty, and takes no requests.
#define ADV_STATE_RESET 0

// It takes receives, and no packets.
#define ADV_STATE_INIT 1

// It takes receives and packets.
#define ADV_STATE_READY_TO_RECEIVE 2

// It is fully working.
#define ADV_STATE_READY_TO_SEND 3

// UC or UD after a send has failed: it still receives, and flushes sends until it is made READY_TO_SEND again.
#define ADV_STATE_SEND_QUEUE_ERROR 5

// It has failed or is disconnected: every request completes as flushed.
#define ADV_STATE_ERROR 6

// The queue pair is not connected, its peer has yet to answer, or its device is hardware.
#define ADV_WIRE_NONE 0

// Standard packets, which any RDMA stack speaks.
#define ADV_WIRE_ROCE 1

// The stream of frames between two adverb devices.
#define ADV_WIRE_CHANNEL 2

// Rings in shared memory.
#define ADV_WIRE_SHM 3

// A completion queue overflowed. Software devices wait for room instead.
#define ADV_EVENT_CQ_ERROR 0

// A queue pair failed for a local reason.
#define ADV_EVENT_QP_FATAL 1

// A queue pair failed because the peer sent an invalid request.
#define ADV_EVENT_QP_INVALID_REQUEST 2

// A queue pair failed because the peer broke a region's key, bounds or rights.
#define ADV_EVENT_QP_ACCESS 3

// A queue pair that is ready to receive got its first packet.
#define ADV_EVENT_ESTABLISHED 4

// The device failed.
#define ADV_EVENT_DEVICE_FATAL 8

// The port came up.
#define ADV_EVENT_PORT_ACTIVE 9

// The port went down.
#define ADV_EVENT_PORT_ERROR 10

// A shared receive queue failed.
#define ADV_EVENT_SRQ_ERROR 14

// A shared receive queue fell below the limit given to adv_arm_srq().
#define ADV_EVENT_SRQ_LIMIT 15

// A failed queue pair will take no more receives from its shared receive queue.
#define ADV_EVENT_LAST_RECEIVE 16

// The `kind` of a device: the part of its name before the colon.
#define ADV_DEVICE_UDP 1

#define ADV_DEVICE_XDP 2

#define ADV_DEVICE_SHM 3

#define ADV_DEVICE_VERBS 4

// The `link_layer` of a device: what its packets travel as.
#define ADV_LINK_ROCE_V2 1

#define ADV_LINK_ROCE_V1 2

#define ADV_LINK_INFINIBAND 3

#define ADV_LINK_IWARP 4

#define ADV_LINK_SHARED_MEMORY 5

// The device has fetch-and-add and compare-and-swap.
#define ADV_CAP_ATOMICS 1

// It has immediate data.
#define ADV_CAP_IMMEDIATE 2

// It has UC queue pairs.
#define ADV_CAP_UC 4

// It has UD queue pairs.
#define ADV_CAP_UD 8

// It has shared receive queues.
#define ADV_CAP_SRQ 16

// It connects by swapping endpoints.
#define ADV_CAP_ENDPOINTS 32

// It connects by IP address and port.
#define ADV_CAP_CONNECTION_MANAGER 64

// It has counters.
#define ADV_CAP_COUNTERS 128

// It has memory windows, and their invalidation.
#define ADV_CAP_WINDOWS 256

// It has ATOMIC WRITE.
#define ADV_CAP_ATOMIC_WRITE 512

// The arena is on ordinary pages.
#define ADV_PAGES_PLAIN 0

// It is on transparent hugepages, as far as the kernel finds them.
#define ADV_PAGES_TRANSPARENT_HUGE 1

// It is on reserved 2 MiB pages.
#define ADV_PAGES_HUGETLB 2

// For adv_create_arena(): leave the choice of NUMA node to the kernel.
#define ADV_ANY_NODE -1

// In adv_cq_config.flags: give the queue a descriptor to sleep on.
#define ADV_CQ_EVENTS 1

// In adv_cq_config.flags: fill in each completion's `timestamp`.
#define ADV_CQ_TIMESTAMPS 2

// For adv_arm_cq(): wake only for a failure or a solicited receive.
#define ADV_ARM_SOLICITED_ONLY 1

// In adv_qp_config.flags: treat every send request as signalled.
#define ADV_QP_SIGNAL_ALL 1

// Both queue pairs are ready.
#define ADV_CONNECTION_ESTABLISHED 2

// Either side has ended the connection.
#define ADV_CONNECTION_DISCONNECTED 3

// It was refused, or the peer did not answer: adv_connection_error() tells.
#define ADV_CONNECTION_FAILED 4

// In adv_connect_config.flags and adv_accept_config.flags: return at once. The first event then tells the outcome.
#define ADV_CONNECT_NO_WAIT 1

// In adv_qp_attributes.mask, each ADV_ATTR_ bit marks the field of the same name as valid.
#define ADV_ATTR_STATE 1

#define ADV_ATTR_ACCESS 2

#define ADV_ATTR_QKEY 4

// Marks `gid`, `udp_port` and `lid`.
#define ADV_ATTR_DESTINATION 8

// Goes only with ADV_ATTR_DESTINATION.
#define ADV_ATTR_TRAFFIC_CLASS 16

#define ADV_ATTR_REMOTE_QPN 32

#define ADV_ATTR_RECV_PSN 64

#define ADV_ATTR_SEND_PSN 128

#define ADV_ATTR_MTU 256

#define ADV_ATTR_TIMEOUT 512

#define ADV_ATTR_RETRY_COUNT 1024

#define ADV_ATTR_RNR_RETRY 2048

#define ADV_ATTR_MIN_RNR_TIMER 4096

#define ADV_ATTR_INITIATOR_DEPTH 8192

#define ADV_ATTR_RESPONDER_DEPTH 16384

// For adv_xsk_write_headers(): compute the UDP checksum too, which is otherwise left out as zero.
#define ADV_XSK_CHECKSUM 1

// An XDP mode: the NIC reads and writes our memory.
#define ADV_XSK_MODE_ZERO_COPY 1

// The driver runs the XDP program, and the kernel copies each frame.
#define ADV_XSK_MODE_NATIVE 2

// The network stack runs the XDP program, and copies each frame. It works with any driver.
#define ADV_XSK_MODE_GENERIC 3

// In adv_xsk_config.flags: stamp received frames, allow stamps and checksum offload on sent ones, and switch the
// NIC's timestamping on.
#define ADV_XSK_TIMESTAMPS 1

// In adv_xsk_config.flags: add one rule to the NIC that steers the port to `queue`, and receive only there.
#define ADV_XSK_STEER 2

// In adv_xsk_config.flags: run the driver from adv_xsk_receive(), in place of its interrupts.
#define ADV_XSK_BUSY_POLL 4

// In adv_xsk_config.flags: set napi_defer_hard_irqs=2 and gro_flush_timeout=2000000 until the socket closes.
#define ADV_XSK_DEFER_IRQS 8

// In adv_xsk_config.flags: bind without XDP_USE_NEED_WAKEUP.
#define ADV_XSK_NO_NEED_WAKEUP 16

// In adv_xsk_info.offloads: the NIC stamps received frames.
#define ADV_XSK_OFFLOAD_RX_TIMESTAMPS 1

// In adv_xsk_info.offloads: the NIC stamps sent frames on request.
#define ADV_XSK_OFFLOAD_TX_TIMESTAMPS 2

// In adv_xsk_info.offloads: adv_xsk_request_checksum() works.
#define ADV_XSK_OFFLOAD_CHECKSUM 4

// The way to a peer's device, for UD sends. It goes straight into adv_send_request.address_handle.
typedef struct adv_address_handle adv_address_handle;

// Zeroed memory on the largest pages that the host gives.
typedef struct adv_arena adv_arena;

// A connection, or the attempt at one. When either side ends it, its queue pair moves to ADV_STATE_ERROR.
typedef struct adv_connection adv_connection;

// A peer's wish to connect. adv_accept() or adv_reject() ends it.
typedef struct adv_connection_request adv_connection_request;

// A completion queue: where requests report their end.
typedef struct adv_cq adv_cq;

// An open RDMA device.
typedef struct adv_device adv_device;

// The devices that this host had when the list was made.
typedef struct adv_device_list adv_device_list;

// Takes connection requests for one port.
typedef struct adv_listener adv_listener;

// A protection domain: a set of regions, and the queue pairs that may reach them.
typedef struct adv_pd adv_pd;

// A queue pair: a send queue and a receive queue.
typedef struct adv_qp adv_qp;

// Registered memory.
typedef struct adv_region adv_region;

// A shared receive queue: receives that serve several queue pairs.
typedef struct adv_srq adv_srq;

// A key that requests open onto part of a region and close again, which costs far less than registering.
typedef struct adv_window adv_window;

// AF_XDP rings on an interface. They take the UDP datagrams for one port, and can send any Ethernet frame.
// One thread at a time may use a socket.
typedef struct adv_xsk adv_xsk;

// A global identifier. On RoCEv2 it is an IP address, with IPv4 mapped into IPv6.
typedef uint8_t adv_gid[16];

// What a device is and what it can do. Its strings last as long as the handle that it came from.
typedef struct adv_device_info {
    // Set it to sizeof(adv_device_info) before the call.
    uint32_t size;
    // Its back end: one of ADV_DEVICE_.
    uint32_t kind;
    // One of ADV_LINK_.
    uint32_t link_layer;
    // ADV_CAP_ bits: what it offers beyond SEND, WRITE and READ on RC queue pairs.
    uint32_t capabilities;
    // Its name in full, such as "udp:192.0.2.1", whatever it was opened as.
    const char *name;
    // How it works, in words: the XDP mode, the offloads in use, why "auto" chose it.
    const char *description;
    // Its network interface, or "".
    const char *interface;
    // Its address.
    adv_gid gid;
    // The UDP port that a udp or xdp device receives on, else 0.
    uint16_t udp_port;
    // Its LID on InfiniBand, else 0.
    uint16_t lid;
    // Its largest path MTU, in bytes.
    uint32_t mtu;
    // The most bytes in a message.
    uint32_t max_message;
    // The most queue pairs.
    uint32_t max_qps;
    // The most requests in a send, receive or shared receive queue.
    uint32_t max_queue_depth;
    // The most completions in a completion queue.
    uint32_t max_cq_depth;
    // The most entries in a scatter/gather list.
    uint32_t max_sges;
    // The most bytes in an inline send.
    uint32_t max_inline;
    // The most regions.
    uint32_t max_regions;
    // The most READs and atomics in flight on a queue pair.
    uint32_t max_read_depth;
} adv_device_info;

// Something that happened outside any request.
typedef struct adv_event {
    // What happened.
    uint32_t kind;
    // The queue pair concerned, or 0.
    uint32_t qpn;
    // The `context` that the queue concerned was created with, or 0.
    uint64_t context;
} adv_event;

// One of the addresses that a device can send from.
typedef struct adv_gid_info {
    // Set it to sizeof(adv_gid_info) before the call.
    uint32_t size;
    // Its place in the port's table: what the option gid_index= of a verbs device takes.
    uint32_t gid_index;
    // Its network interface, or "". It lasts as long as the list.
    const char *interface;
    // The address.
    adv_gid gid;
    // One of ADV_LINK_.
    uint32_t link_layer;
    // Zero.
    uint32_t reserved;
} adv_gid_info;

// One piece of a scatter/gather list. It has the layout of `struct ibv_sge`.
typedef struct adv_sge {
    // Where the piece starts.
    uint64_t address;
    // Its length in bytes.
    uint32_t length;
    // The local key of the region that holds it. Inline sends ignore it.
    uint32_t lkey;
} adv_sge;

// A request for the send queue.
typedef struct adv_send_request {
    // Any value. It comes back in the completion.
    uint64_t id;
    // The local memory. The list itself is copied while posting.
    const struct adv_sge *sges;
    // Entries in `sges`.
    uint32_t sge_count;
    // What to do.
    uint32_t op;
    // Options.
    uint32_t flags;
    // Immediate data, in host byte order.
    uint32_t immediate;
    // WRITE, READ and atomics: the address in the peer's region.
    uint64_t remote_address;
    // WRITE, READ and atomics: the key of the peer's region. UD: the peer's Q_Key. Invalidating: the window's key.
    uint32_t remote_key;
    // UD: the peer's queue pair number.
    uint32_t remote_qpn;
    // Atomics: the value to add, swap in or write.
    uint64_t operand;
    // Compare-and-swap: the value to expect.
    uint64_t compare;
    // UD: the way to the peer, from `AddressHandle::as_ptr`.
    const void *address_handle;
} adv_send_request;

// What a completion queue is created with.
typedef struct adv_cq_config {
    // sizeof(adv_cq_config).
    uint32_t size;
    // Completions that it holds. Default 1024.
    uint32_t depth;
    // ADV_CQ_ bits.
    uint32_t flags;
    // Must be zero.
    uint32_t reserved;
    // Any value. It comes back in asynchronous events.
    uint64_t context;
} adv_cq_config;

// The end of a request. After a failure only `id`, `status`, `vendor_error` and `qpn` are valid.
//
// Its first 48 bytes line up with `struct ibv_wc`, so that hardware completions need next to no conversion.
typedef struct adv_completion {
    // The request's `id`.
    uint64_t id;
    // How it ended.
    uint32_t status;
    // What it was.
    uint32_t kind;
    // A hardware vendor's detail on a failure.
    uint32_t vendor_error;
    // Bytes received or read. For UD this includes the 40 bytes of the GRH.
    uint32_t length;
    // The sender's immediate data, in host byte order.
    uint32_t immediate;
    // The local queue pair.
    uint32_t qpn;
    // UD: the sender's queue pair.
    uint32_t source_qpn;
    // Which fields are valid.
    uint32_t flags;
    // The P_Key index, on InfiniBand.
    uint16_t pkey_index;
    // UD: the sender's LID, on InfiniBand.
    uint16_t source_lid;
    // UD: the service level on InfiniBand. On RoCEv2, 1 if the header is IPv6 and 2 if it is IPv4.
    uint8_t service_level;
    // UD: the low bits of the destination LID, on InfiniBand.
    uint8_t path_bits;
    // Unused.
    uint16_t reserved;
    // Nanoseconds on the library's clock if the queue asked for timestamps, else 0. Taken in software.
    uint64_t timestamp;
} adv_completion;

// What a queue pair is created with. Where 0 is a real value too, write ADV_ZERO for it.
typedef struct adv_qp_config {
    // sizeof(adv_qp_config).
    uint32_t size;
    // ADV_QP_RC, which is the default, ADV_QP_UC or ADV_QP_UD.
    uint32_t qp_type;
    // 0 or ADV_QP_SIGNAL_ALL.
    uint32_t flags;
    // Send requests outstanding at once. Default 128.
    uint32_t send_depth;
    // Receives posted at once. Default 512; unused with `srq`.
    uint32_t recv_depth;
    // Entries in a send request's list. Default 1.
    uint32_t max_send_sges;
    // Entries in a receive's list. Default 1.
    uint32_t max_recv_sges;
    // Bytes in an inline send. Default 64.
    uint32_t max_inline;
    // ADV_ACCESS_REMOTE_ bits: what peers may do, within each region's own rights. Default all; ADV_ZERO for none.
    uint32_t access;
    // A cap on the path MTU in bytes. By default it follows the route.
    uint32_t mtu;
    // UD: the Q_Key that incoming datagrams must carry. Default 0x11111111.
    uint32_t qkey;
    // RC: wait 4.096 us * 2^timeout for an answer before a retry. Default 16 (268 ms); ADV_ZERO waits for ever.
    uint32_t timeout;
    // RC: retries after a timeout, at most 7. Default 7; ADV_ZERO for none.
    uint32_t retry_count;
    // RC: retries when the peer has no receive. Default 7, which means without limit; ADV_ZERO for none.
    uint32_t rnr_retry;
    // RC: how long a peer must wait when there is no receive, as InfiniBand's 5-bit code. Default 7 (0.12 ms).
    uint32_t min_rnr_timer;
    // RC: READs and atomics in flight in each direction, lowered to the device's limit. Default 16.
    uint32_t read_depth;
    // Any value. It comes back in asynchronous events.
    uint64_t context;
    // Where receives come from, if not from a queue of its own.
    const struct adv_srq *srq;
} adv_qp_config;

// All that a peer needs to reach a queue pair. Swap it by any means, then call `connect`.
typedef struct adv_endpoint {
    // The device's address.
    adv_gid gid;
    // The queue pair's number.
    uint32_t qpn;
    // The first sequence number that it will send.
    uint32_t psn;
    // The largest path MTU that it can use, in bytes.
    uint32_t mtu;
    // UD: the Q_Key that datagrams to it must carry.
    uint32_t qkey;
    // The UDP port that the device receives on. 0 marks a stack that sends only to port 4791, such as a NIC.
    uint16_t udp_port;
    // The port's LID on InfiniBand, else 0.
    uint16_t lid;
    // READs and atomics that it serves at once.
    uint8_t read_depth;
    // Zero.
    uint8_t reserved[11];
} adv_endpoint;


// What a listener is created with.
typedef struct adv_listen_config {
    // sizeof(adv_listen_config).
    uint32_t size;
    // The type of queue pair that it serves. Default ADV_QP_RC. UD has ports of its own.
    uint32_t qp_type;
    // Requests that may wait to be taken, at most 4096. Later ones are ignored, and so repeated. Default 128.
    uint32_t backlog;
} adv_listen_config;

// What is known of the other side of a request or a connection.
typedef struct adv_peer_info {
    // Set it to sizeof(adv_peer_info) before the call.
    uint32_t size;
    // Its port.
    uint16_t port;
    // After a refusal, the InfiniBand specification's reason: 8 if nothing listens, 28 if the program said no.
    uint16_t reject_reason;
    // Its IP address, as text.
    char ip[48];
    // Its queue pair, or zeros until it has told. For UD this is where to send datagrams.
    struct adv_endpoint endpoint;
    // Bytes of `private_data` that arrived. The sender's length does not travel, so they are padded with zeros.
    uint32_t private_data_length;
    // What it sent with its request, acceptance or refusal.
    uint8_t private_data[260];
} adv_peer_info;

// How a request is accepted.
typedef struct adv_accept_config {
    // sizeof(adv_accept_config).
    uint32_t size;
    // 0 or ADV_CONNECT_NO_WAIT.
    uint32_t flags;
    // Bytes for the requester.
    const void *private_data;
    // How many: at most 196, or 136 for UD.
    size_t private_data_length;
} adv_accept_config;

// How a connection is asked for.
typedef struct adv_connect_config {
    // sizeof(adv_connect_config).
    uint32_t size;
    // 0 or ADV_CONNECT_NO_WAIT.
    uint32_t flags;
    // How long the peer may take to accept. Default 10,000.
    uint32_t timeout_ms;
    // The port that the listener sees the request come from. By default any.
    uint32_t source_port;
    // Bytes for the listener to see before it decides.
    const void *private_data;
    // How many: at most 56, or 180 for UD.
    size_t private_data_length;
} adv_connect_config;

// A queue pair's attributes, or changes to them. Only the fields in `mask` count, and in them 0 means 0.
// Those without a comment are as in adv_qp_config.
typedef struct adv_qp_attributes {
    // sizeof(adv_qp_attributes).
    uint32_t size;
    // ADV_ATTR_ bits.
    uint32_t mask;
    // One of ADV_STATE_.
    uint32_t state;
    uint32_t access;
    uint32_t qkey;
    // The peer's address.
    adv_gid gid;
    // Its UDP port. With 0, the port follows from `remote_qpn`.
    uint16_t udp_port;
    // Its LID, on InfiniBand.
    uint16_t lid;
    // The IP traffic class (DSCP * 4), if not the device's.
    uint32_t traffic_class;
    // The peer's queue pair.
    uint32_t remote_qpn;
    // The first PSN that the peer sends.
    uint32_t recv_psn;
    // The first PSN to send, if not the one in this queue pair's endpoint.
    uint32_t send_psn;
    // The path MTU in bytes, the same on both sides.
    uint32_t mtu;
    uint32_t timeout;
    uint32_t retry_count;
    uint32_t rnr_retry;
    uint32_t min_rnr_timer;
    // READs and atomics that this side may have in flight.
    uint32_t initiator_depth;
    // READs and atomics that this side serves at once.
    uint32_t responder_depth;
} adv_qp_attributes;

// What an address handle is created with.
typedef struct adv_address_config {
    // sizeof(adv_address_config).
    uint32_t size;
    // The IP traffic class (DSCP * 4). By default the device's; ADV_ZERO for 0.
    uint32_t traffic_class;
} adv_address_config;

// What a shared receive queue is created with.
typedef struct adv_srq_config {
    // sizeof(adv_srq_config).
    uint32_t size;
    // Receives that it holds. Default 512.
    uint32_t depth;
    // Entries in a receive's list. Default 1.
    uint32_t max_sges;
    // Must be zero.
    uint32_t reserved;
    // Any value. It comes back in asynchronous events.
    uint64_t context;
} adv_srq_config;

// A request for a receive queue.
typedef struct adv_recv_request {
    // Any value. It comes back in the completion.
    uint64_t id;
    // Where the message goes. The list itself is copied while posting.
    const struct adv_sge *sges;
    // Entries in `sges`.
    uint32_t sge_count;
    // Must be zero.
    uint32_t reserved;
} adv_recv_request;

// Everything that addresses a UDP datagram on Ethernet. Numbers are in host byte order.
typedef struct adv_xsk_envelope {
    // The sender's IP address. An IPv4 one is written as ::ffff:a.b.c.d.
    adv_gid source;
    // The receiver's, in the same address family.
    adv_gid destination;
    // The sender's MAC address, or the last router's.
    uint8_t source_mac[6];
    // The receiver's, or the next router's.
    uint8_t destination_mac[6];
    // The sender's UDP port.
    uint16_t source_port;
    // The receiver's.
    uint16_t destination_port;
    // The 802.1Q tag's priority and VLAN ID, or 0 for no tag.
    uint16_t vlan;
    // DSCP and ECN.
    uint8_t traffic_class;
    // The time to live.
    uint8_t hop_limit;
    // Must be zero.
    uint32_t reserved[3];
} adv_xsk_envelope;

// What a socket is opened with.
typedef struct adv_xsk_config {
    // sizeof(adv_xsk_config).
    uint32_t size;
    // ADV_XSK_TIMESTAMPS, ADV_XSK_STEER, ADV_XSK_BUSY_POLL, ADV_XSK_DEFER_IRQS and ADV_XSK_NO_NEED_WAKEUP.
    uint32_t flags;
    // The one IP address to receive on, as text. Default: each that the interface has now.
    const char *address;
    // The ADV_XSK_MODE_ to use or fail. Default: the fastest that works.
    uint32_t mode;
    // The queue to send on.
    uint32_t queue;
    // Frames that each queue holds, a power of two from 64 to 32768. Default 1024, or 512 past eight queues.
    uint32_t ring_size;
    // Must be zero.
    uint32_t reserved;
} adv_xsk_config;

// What an open socket got, and what it has lost so far.
typedef struct adv_xsk_info {
    // Set it to sizeof(adv_xsk_info) before the call.
    uint32_t size;
    // One of ADV_XSK_MODE_.
    uint32_t mode;
    // The mode and all else in words, with the reason for anything refused. It lasts until adv_close_xsk().
    const char *description;
    // ADV_XSK_OFFLOAD_ bits.
    uint32_t offloads;
    // The queues that it receives on.
    uint32_t queues;
    // Frames that each holds. A frame counts once for every 3840 bytes.
    uint32_t ring_size;
    // Bytes in the longest frame that it sends.
    uint32_t max_frame;
    // The interface's address.
    uint8_t mac[6];
    // Its VLAN ID, or 0.
    uint16_t vlan;
    // Frames that found their ring full.
    uint64_t dropped;
    // Datagrams for the port that went to the kernel instead: fragmented, with IP options, or from this host.
    uint64_t bypassed;
    // Frames that the kernel or the driver refused to send.
    uint64_t send_errors;
} adv_xsk_info;

// When a frame passed, in nanoseconds, with 0 for a missing stamp. Never subtract one field from the other.
typedef struct adv_xsk_timestamps {
    // On the clock of adv_xsk_now(). Received: when the XDP program saw it. Sent: the earliest time at which the
    // driver is known to have had it.
    uint64_t software;
    // On the NIC's clock.
    uint64_t hardware;
} adv_xsk_timestamps;

// A received frame.
typedef struct adv_xsk_frame {
    // From the Ethernet header on. They last until the next adv_xsk_receive() or adv_xsk_wait().
    uint8_t *bytes;
    // How many they are.
    uint32_t length;
    // The queue that it came on.
    uint32_t queue;
    // Zero without ADV_XSK_TIMESTAMPS.
    struct adv_xsk_timestamps timestamps;
    // Zero.
    uint64_t reserved[2];
} adv_xsk_frame;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library that is loaded, such as "1.2.3". The ADV_VERSION_ macros give the header's.
const char *adv_version(void);

// The cause and the cure of this thread's latest failed call, or "". The thread's next failure overwrites it.
const char *adv_last_error(void);

// A completion status as a constant string without its prefix, such as "RETRY_EXCEEDED".
const char *adv_status_name(uint32_t status);

// The likely cause and the cure of a completion status, as a constant string.
const char *adv_status_message(uint32_t status);

// An event's kind as a constant string without its prefix, such as "QP_ACCESS".
const char *adv_event_name(uint32_t kind);

// Nanoseconds on the clock behind completion timestamps, which is CLOCK_MONOTONIC.
uint64_t adv_clock_ns(void);

// Opens "udp:IP", "udp:IFNAME", "udp:SUBNET", "xdp:IFNAME", "shm:NAME", "verbs:DEVICE" or "auto", with options as
// ",key=value". A name that is NULL, empty or only options extends the variable ADVERB_DEVICE, or else "auto".
int adv_open_device(const char *name, struct adv_device **out);

// Gives up the handle. The device closes once all that was created from it is destroyed too.
void adv_close_device(struct adv_device *device);

// Fills `info`, whose `size` must be set.
int adv_query_device(const struct adv_device *device, struct adv_device_info *info);

// Sends, receives and retransmits what is due, without blocking. Polling does this too: call it while spinning on
// memory that a peer will write, so as not to wait for the progress thread. On hardware it does nothing.
int adv_progress(const struct adv_device *device);

// Returns a descriptor that is readable while adv_take_device_event() has something. Do not read or close it.
int adv_device_event_fd(const struct adv_device *device);

// Takes the oldest asynchronous event and returns 1, or returns 0 if there is none. It never blocks.
int adv_take_device_event(const struct adv_device *device, struct adv_event *event);

// Creates a protection domain. Most programs need one for each device.
int adv_create_pd(const struct adv_device *device, struct adv_pd **out);

// Gives up the handle. What was created in the domain goes on working.
void adv_destroy_pd(struct adv_pd *pd);

// Lists the devices of every kind, usable or not: hardware first, then udp and xdp for each interface, then shm.
int adv_list_devices(struct adv_device_list **out);

// Frees the list and its strings.
void adv_destroy_device_list(struct adv_device_list *list);

// The number of devices in the list.
size_t adv_device_list_length(const struct adv_device_list *list);

// Fills `info`, whose `size` must be set, with what opening its `name` would give. Past the end it is -ENOENT.
int adv_query_listed_device(const struct adv_device_list *list, size_t index, struct adv_device_info *info);

// Why a device cannot be used, with the command that cures it, or "" if it can. NULL past the end.
const char *adv_listed_device_obstacle(const struct adv_device_list *list, size_t index);

// Fills `info`, whose `size` must be set, with a device's address number `entry`. Past the last it is -ENOENT.
int adv_query_listed_gid(const struct adv_device_list *list, size_t index, size_t entry, struct adv_gid_info *info);

// Maps `size` zeroed bytes, aligned to 2 MiB, on hugetlb pages, else transparent hugepages, else plain ones. They
// come from `numa_node` while it has any, or with ADV_ANY_NODE from wherever they are first touched.
int adv_create_arena(size_t size, int numa_node, struct adv_arena **out);

// Gives up the handle. The memory is unmapped once the regions from adv_register_arena() are deregistered too.
void adv_destroy_arena(struct adv_arena *arena);

// The arena's first byte.
void *adv_arena_data(const struct adv_arena *arena);

// The size that the arena was created with.
size_t adv_arena_size(const struct adv_arena *arena);

// Returns the pages that the arena got: one of ADV_PAGES_.
int adv_arena_pages(const struct adv_arena *arena);

// Registers a whole arena with the ADV_ACCESS_ bits in `access`. The region keeps the arena's memory mapped.
int adv_register_arena(const struct adv_pd *pd,
                       const struct adv_arena *arena,
                       uint32_t access,
                       struct adv_region **out);

// Registers `size` bytes of the caller's with the ADV_ACCESS_ bits in `access`; local reading is always allowed.
// It fails with -EFAULT unless they are mapped, and writable if any writing is allowed. Requests for a part that is
// unmapped later fail.
int adv_register(const struct adv_pd *pd, void *start, size_t size, uint32_t access, struct adv_region **out);

// Like adv_register(), but requests and peers call the first byte `address`. With 0 they use plain offsets.
int adv_register_at(const struct adv_pd *pd,
                    void *start,
                    size_t size,
                    uint64_t address,
                    uint32_t access,
                    struct adv_region **out);

// Ends a registration. Once it returns no peer touches that memory, and requests that still name it fail.
void adv_deregister(struct adv_region *region);

// What requests and peers call the region's first byte.
uint64_t adv_region_address(const struct adv_region *region);

// The region's length in bytes.
size_t adv_region_size(const struct adv_region *region);

// The key for local scatter/gather entries.
uint32_t adv_region_lkey(const struct adv_region *region);

// The key to give to peers.
uint32_t adv_region_rkey(const struct adv_region *region);

// The scatter/gather entry for `length` bytes at `offset`. Its bounds are checked when it is used.
struct adv_sge adv_region_sge(const struct adv_region *region, size_t offset, uint32_t length);

// Creates a closed window, on a device with ADV_CAP_WINDOWS. Of `kind` 1, any queue pair of `pd` reaches it, and
// binding it again moves it. Of `kind` 2, only the one that bound it does, until it is invalidated.
int adv_create_window(const struct adv_pd *pd, uint32_t kind, struct adv_window **out);

// Closes and destroys a window. Deregistering its region closes it too.
void adv_destroy_window(struct adv_window *window);

// Fills in the unsignalled request that opens `window` onto `length` bytes at `offset` of `region`, with the
// ADV_ACCESS_REMOTE_ bits in `access`. Give the peer its `remote_address` and its `remote_key`, which is new each time.
int adv_bind_request(const struct adv_window *window,
                     const struct adv_region *region,
                     size_t offset,
                     size_t length,
                     uint32_t access,
                     struct adv_send_request *out);

// Creates a completion queue. `config` may be NULL.
int adv_create_cq(const struct adv_device *device, const struct adv_cq_config *config, struct adv_cq **out);

// Gives up the handle. The queue ends with the last queue pair that uses it.
void adv_destroy_cq(struct adv_cq *cq);

// The completions that it holds, which may be more than were asked for.
uint32_t adv_cq_depth(const struct adv_cq *cq);

// Moves up to `capacity` completions into `completions`, and returns how many. It never blocks.
// One thread at a time may poll a queue.
int adv_poll_cq(const struct adv_cq *cq, struct adv_completion *completions, size_t capacity);

// Like adv_poll_cq(), but waits for the first completion: it spins for a millisecond, and then sleeps. Returns 0
// after `timeout_ms`. A negative timeout never passes.
int adv_wait_cq(const struct adv_cq *cq, struct adv_completion *completions, size_t capacity, int timeout_ms);

// Asks for one event on adv_cq_event_fd() at the next completion. `flags` is 0 or ADV_ARM_SOLICITED_ONLY.
// Poll again after arming, since earlier completions raise none.
int adv_arm_cq(const struct adv_cq *cq, uint32_t flags);

// Returns a descriptor that is readable while an event waits. Do not read or close it. It needs ADV_CQ_EVENTS.
int adv_cq_event_fd(const struct adv_cq *cq);

// Takes one event and returns 1, or returns 0 if there is none. It never blocks.
int adv_take_cq_event(const struct adv_cq *cq);

// Creates a queue pair. The two completion queues may be the same, and `config` may be NULL.
// RC and UC start in ADV_STATE_INIT, so receives can be posted before connecting. UD is ready at once.
int adv_create_qp(const struct adv_pd *pd,
                  const struct adv_cq *send_cq,
                  const struct adv_cq *recv_cq,
                  const struct adv_qp_config *config,
                  struct adv_qp **out);

// Destroys a queue pair. What is outstanding is discarded, with no completion.
void adv_destroy_qp(struct adv_qp *qp);

// Its number, as completions and peers know it.
uint32_t adv_qp_number(const struct adv_qp *qp);

// Fills `config`, whose `size` must be set, with what the device granted. Here 0 means 0, and `srq` is NULL.
int adv_query_qp_config(const struct adv_qp *qp, struct adv_qp_config *config);

// Fills `endpoint` with what a peer needs to reach this queue pair. A reset changes it.
int adv_query_endpoint(const struct adv_qp *qp, struct adv_endpoint *endpoint);

// Like adv_query_endpoint(), with the GID and MTU of the route to `peer_ip`, a numeric IPv4 or IPv6 address.
int adv_query_endpoint_toward(const struct adv_qp *qp, const char *peer_ip, struct adv_endpoint *endpoint);

// Connects an RC or UC queue pair to the peer's, with the smaller of the two path MTUs. It sends nothing, and
// the peer must make the same call.
int adv_connect_qp(const struct adv_qp *qp, const struct adv_endpoint *peer);

// Listens on `port` of the device's IP address, or on any free port if that is 0. `config` may be NULL.
// These ports are librdmacm's, not those of TCP or UDP. One that is taken gives -EADDRINUSE.
int adv_listen(const struct adv_device *device,
               uint16_t port,
               const struct adv_listen_config *config,
               struct adv_listener **out);

// Stops listening, and refuses the requests that were not taken. Its connections go on.
void adv_destroy_listener(struct adv_listener *listener);

// The port that it listens on.
uint16_t adv_listener_port(const struct adv_listener *listener);

// Returns a descriptor that is readable while a request waits. Do not read or close it.
int adv_listener_event_fd(const struct adv_listener *listener);

// Takes the oldest request and returns 1, or returns 0 if none comes within `timeout_ms`. A negative timeout waits
// for ever.
int adv_take_connection_request(const struct adv_listener *listener,
                                int timeout_ms,
                                struct adv_connection_request **out);

// Fills `info`, whose `size` must be set, with who asks and with what private data.
int adv_query_connection_request(const struct adv_connection_request *request, struct adv_peer_info *info);

// Accepts with `qp`, whose receives should be posted, and waits until both queue pairs are ready. `config` may be
// NULL. It destroys `request` in any case, and a failure refuses it. A requester that has gone gives -ETIMEDOUT.
int adv_accept(struct adv_connection_request *request,
               const struct adv_qp *qp,
               const struct adv_accept_config *config,
               struct adv_connection **out);

// Refuses, with at most 148 bytes of private data, or 136 for UD. It destroys and refuses `request` in any case.
int adv_reject(struct adv_connection_request *request, const void *private_data, size_t length);

// Connects `qp`, whose receives should be posted, to the listener on `port` of `host`, a name or an IP address.
// It waits until both queue pairs are ready, and `config` may be NULL. A refusal gives -ECONNREFUSED and silence
// -ETIMEDOUT; `qp` may then try again. For UD it only looks up the listener's queue pair.
int adv_connect(const struct adv_qp *qp,
                const char *host,
                uint16_t port,
                const struct adv_connect_config *config,
                struct adv_connection **out);

// Fills `info`, whose `size` must be set. To read a refusal's private data, connect with ADV_CONNECT_NO_WAIT.
int adv_query_connection(const struct adv_connection *connection, struct adv_peer_info *info);

// Returns a descriptor that is readable while an event waits. Do not read or close it.
int adv_connection_event_fd(const struct adv_connection *connection);

// Takes the oldest event and returns it, as one of ADV_CONNECTION_, or returns 0 if none comes within `timeout_ms`.
// A negative timeout waits for ever.
int adv_take_connection_event(const struct adv_connection *connection, int timeout_ms);

// Returns 0, or after ADV_CONNECTION_FAILED the negative errno that a waiting call would have, with its message.
int adv_connection_error(const struct adv_connection *connection);

// Ends the connection or the attempt, without waiting. Both sides then get ADV_CONNECTION_DISCONNECTED.
int adv_disconnect(const struct adv_connection *connection);

// Disconnects, if nobody has, and gives up the handle.
void adv_destroy_connection(struct adv_connection *connection);

// Changes a queue pair's state or attributes: all of them, or on failure none.
//
// The states go RESET, INIT, READY_TO_RECEIVE, READY_TO_SEND, and from anywhere to ERROR or RESET. RC and UC need
// the destination, `remote_qpn`, `recv_psn` and `mtu` for READY_TO_RECEIVE. adv_connect_qp() does all of that.
int adv_modify_qp(const struct adv_qp *qp, const struct adv_qp_attributes *changes);

// Fills `attributes`, whose `size` must be set. Its `mask` tells which have a value.
int adv_query_qp(const struct adv_qp *qp, struct adv_qp_attributes *attributes);

// Returns the queue pair's state: one of ADV_STATE_.
int adv_qp_state(const struct adv_qp *qp);

// Returns how the queue pair's messages travel now: one of ADV_WIRE_.
int adv_qp_wire(const struct adv_qp *qp);

// Finds the way to a peer's device from the `gid`, `udp_port` and `lid` of `peer`. `config` may be NULL.
int adv_create_address_handle(const struct adv_pd *pd,
                              const struct adv_endpoint *peer,
                              const struct adv_address_config *config,
                              struct adv_address_handle **out);

// Destroys an address handle. The requests that name it must have completed.
void adv_destroy_address_handle(struct adv_address_handle *handle);

// Creates a shared receive queue, to be named in adv_qp_config.srq. `config` may be NULL.
int adv_create_srq(const struct adv_pd *pd, const struct adv_srq_config *config, struct adv_srq **out);

// Gives up the handle. The queue ends with the last queue pair that uses it.
void adv_destroy_srq(struct adv_srq *srq);

// Fills `config`, whose `size` must be set, with what the device granted.
int adv_query_srq_config(const struct adv_srq *srq, struct adv_srq_config *config);

// Asks for one ADV_EVENT_SRQ_LIMIT when fewer than `limit` receives remain. 0 withdraws the request.
int adv_arm_srq(const struct adv_srq *srq, uint32_t limit);

// Posts `count` send requests in order. One thread at a time may post sends to a queue pair.
//
// Unless `posted` is NULL it gets the number that were posted. After a failure the next one is at fault, and none
// after it was posted. A full queue is -ENOMEM: a slot is free again once its request, or a later one, has completed.
int adv_post_send(const struct adv_qp *qp, const struct adv_send_request *requests, size_t count, size_t *posted);

// Posts `count` receives in order, as adv_post_send() does. One thread at a time may post receives to a queue pair.
int adv_post_recv(const struct adv_qp *qp, const struct adv_recv_request *requests, size_t count, size_t *posted);

// Like adv_post_recv(), for a shared receive queue.
int adv_post_srq_recv(const struct adv_srq *srq, const struct adv_recv_request *requests, size_t count, size_t *posted);

// The name of counter number `index`, such as "retransmissions", as a constant string. NULL past the last one.
const char *adv_counter_name(size_t index);

// Reads the named total for the device and all its queue pairs, past and present. An unknown name is -ENOENT.
int adv_query_device_counter(const struct adv_device *device, const char *name, uint64_t *value);

// Like adv_query_device_counter(), for one queue pair.
int adv_query_qp_counter(const struct adv_qp *qp, const char *name, uint64_t *value);

// The bytes in front of the payload, in a frame with this envelope.
size_t adv_xsk_headers_length(const struct adv_xsk_envelope *envelope);

// Writes the headers of a datagram that fills the rest of `frame`. `flags` is 0, or ADV_XSK_CHECKSUM once the
// payload is in place. Fails with -EMSGSIZE if `length` is less than the headers or more than a datagram has.
int adv_xsk_write_headers(const struct adv_xsk_envelope *envelope, uint8_t *frame, size_t length, uint32_t flags);

// Reads a frame's envelope, points `payload` into the frame, and returns the payload's length.
// Fails with -EBADMSG unless it holds a whole UDP datagram. Checksums are not checked.
int adv_xsk_parse(const uint8_t *frame, size_t length, struct adv_xsk_envelope *envelope, const uint8_t **payload);

// Opens rings for UDP `port` on `interface`. `config` may be NULL. Fails with -EPERM without CAP_NET_RAW,
// CAP_NET_ADMIN and CAP_BPF, -EBUSY if the interface has an XDP program, and -EADDRINUSE if the port is taken.
int adv_open_xsk(const char *interface, uint16_t port, const struct adv_xsk_config *config, struct adv_xsk **out);

// Closes the socket, and restores each setting of the interface that it changed.
void adv_close_xsk(struct adv_xsk *xsk);

// Fills `info`, whose `size` must be set. This makes system calls.
int adv_query_xsk(const struct adv_xsk *xsk, struct adv_xsk_info *info);

// Gives the envelope for datagrams to `port` at the IP `address`, by the kernel's route and neighbour tables.
// If the next hop does not answer, it fails with -EHOSTUNREACH after 3.5 seconds.
int adv_xsk_envelope_to(const struct adv_xsk *xsk,
                        const char *address,
                        uint16_t port,
                        struct adv_xsk_envelope *envelope);

// Turns a request's envelope into that of its reply, which goes back the way that the request came.
int adv_xsk_envelope_back(const struct adv_xsk *xsk, struct adv_xsk_envelope *envelope);

// Queues a frame of `length` bytes, and points `frame` at it, to be filled before the next adv_xsk_flush().
// Fails with -ENOMEM while the ring is full, and with -EMSGSIZE below 14 bytes or past `max_frame`.
int adv_xsk_reserve(struct adv_xsk *xsk, size_t length, uint8_t **frame);

// Asks for the timestamps of the frame that was reserved last, before it is flushed. It needs ADV_XSK_TIMESTAMPS.
// Of more than 64 that wait for adv_xsk_collect_timestamps(), the oldest is forgotten.
int adv_xsk_request_timestamps(struct adv_xsk *xsk, uint64_t tag);

// Leaves the UDP checksum of the frame that was reserved last to the NIC. Its headers must be written.
// Fails with -EOPNOTSUPP without ADV_XSK_OFFLOAD_CHECKSUM.
int adv_xsk_request_checksum(struct adv_xsk *xsk);

// Sends the reserved frames. Returns 1, or 0 if the driver has not taken them all yet: call it again soon.
// Fails with -ENETDOWN while the interface is down, and the frames then stay queued.
int adv_xsk_flush(struct adv_xsk *xsk);

// Gives the tag and timestamps of the oldest request whose frame has left and returns 1, or returns 0 if there is
// none. Call it often: the software stamp may be as late as the call that notices it.
int adv_xsk_collect_timestamps(struct adv_xsk *xsk, uint64_t *tag, struct adv_xsk_timestamps *timestamps);

// Lends out up to `capacity` frames from one queue, each queue in turn, and returns how many. It never blocks.
int adv_xsk_receive(struct adv_xsk *xsk, struct adv_xsk_frame *frames, size_t capacity);

// Sleeps until a frame has arrived and returns 1, or returns 0 after `timeout_ms` or a signal. A negative timeout
// never passes.
int adv_xsk_wait(struct adv_xsk *xsk, int timeout_ms);

// Nanoseconds on CLOCK_TAI, the clock of software timestamps.
uint64_t adv_xsk_now(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// The library reads and writes these as they are, so a compiler that packs them differently must stop here.
typedef char adv_layouts_are_as_the_library_expects
    [sizeof(adv_endpoint) == 48 && sizeof(adv_sge) == 16 && sizeof(adv_completion) == 56 && sizeof(adv_event) == 16 &&
             (sizeof(void *) != 8 || (sizeof(adv_send_request) == 72 && sizeof(adv_recv_request) == 24))
         ? 1
         : -1];

#endif  // ADVERB_H
