//! Evidence that the scan gathers for the findings, and that the summary has no field for.

/// About the capture as a whole.
#[derive(Default)]
pub struct Clues {
    /// The file ends inside a record.
    pub cut_off: bool,
    /// Frames that the snap length shortened.
    pub snapped: u64,
    /// Frames that were already short when they were captured.
    pub truncated: u64,
    /// Frames out of sFlow datagrams, and the most frames that one of them stands for.
    pub samples: u64,
    pub sampling_rate: u32,
    /// Frames of a link type that is not understood, and that type.
    pub unknown_link: Option<(u16, u64)>,
    /// RDMA packets and frames that found no room in a table.
    pub untracked_packets: u64,
    pub untracked_frames: u64,
    /// Datagrams that hold several packets, and those of them that the snap length hides some of.
    pub merged: u64,
    pub merged_unseen: u64,
    /// RoCE datagrams that IP fragmented.
    pub fragmented: u64,
    /// Wrong ICRCs that another IPv4 ID would make right.
    pub rewritten_ids: u64,
    /// RoCE frames cut off before their opcode.
    pub headless: u64,
    pub hellos: u64,
    /// Channel streams with frames that the capture does not show.
    pub incomplete_channels: u64,
    pub pause_frames: u64,
    /// The smallest MTU that an ICMP error about RoCE named.
    pub icmp_mtu: Option<u32>,
    /// An ICMP error said that nothing listens on port 4791.
    pub port_unreachable: bool,
    /// Services named by their port.
    pub saw_set_up: bool,
    pub saw_ssh: bool,
    /// One for each of the summary's flows.
    pub flows: Vec<FlowClues>,
}

/// About one flow.
#[derive(Clone, Default)]
pub struct FlowClues {
    /// Reliable requests.
    pub requests: u64,
    /// An answer to one of them was seen.
    pub answered: bool,
    /// The largest payload that the other end is known to have received.
    pub largest_delivered: u32,
    /// The payload of a packet that was sent again and again and never acknowledged. On a channel, 0.
    pub stuck_payload: Option<u32>,
    /// Messages' last packets arrive, of at most this payload, and their full-sized packets never do.
    pub only_tails: Option<u32>,
    /// Packets that filled a gap.
    pub late: u64,
    /// The receiver said on a channel that the queue pair takes no requests.
    pub closed: bool,
    /// Why an iWARP end gave up.
    pub terminated: Option<&'static str>,
}
