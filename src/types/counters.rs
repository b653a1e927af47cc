//! What a device or queue pair has sent, received and dropped.

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Totals since a software device or queue pair was created. A device's include all its queue pairs'.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each counter's name and value. New counters are added at the end.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name),)*].into_iter()
            }
        }

        impl core::ops::AddAssign<&Self> for Counters {
            fn add_assign(&mut self, other: &Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    /// Packets handed to the link. A channel's frame counts as the packets that it stands for.
    packets_sent,
    /// Payload bytes in them.
    bytes_sent,
    /// Packets that reached their queue pair.
    packets_received,
    /// Payload bytes in them.
    bytes_received,
    /// Request packets, or datagrams of a channel, sent again.
    retransmissions,
    /// Silences that were probed before the timeout.
    probes,
    /// Silences that lasted a whole timeout.
    timeouts,
    /// NAKs sent, other than RNR.
    naks_sent,
    /// NAKs received, other than RNR.
    naks_received,
    /// Requests refused for want of a receive.
    rnr_naks_sent,
    /// Requests that the peer refused for want of a receive.
    rnr_naks_received,
    /// Packets that arrived with a congestion mark.
    ecn_marks,
    /// Congestion notifications sent.
    cnps_sent,
    /// Congestion notifications received.
    cnps_received,
    /// Packets that had been received before.
    duplicates,
    /// Packets dropped because an earlier one is missing.
    dropped_out_of_sequence,
    /// Packets dropped because they do not parse, or do not suit their queue pair.
    dropped_malformed,
    /// Packets dropped for a wrong ICRC, or datagrams of a channel for a wrong check.
    dropped_bad_icrc,
    /// Packets dropped because their queue pair does not exist or is not ready.
    dropped_unknown_qp,
    /// Packets dropped because they do not come from the connected peer.
    dropped_wrong_source,
    /// Packets dropped for a wrong P_Key or Q_Key.
    dropped_wrong_key,
    /// Packets refused for a wrong remote key, bounds or rights.
    dropped_access,
    /// UC and UD messages dropped for want of a receive, or on UD of one that is long enough.
    dropped_no_receive,
    /// Packets or batches that the kernel dropped because the link's receive buffer was full.
    dropped_overflow,
    /// Packets that the kernel refused to send.
    send_errors,
    /// IPv4 packets whose ID had to be solved from the ICRC, which leaves 16 bits of check.
    icrc_id_solved,
    /// Asynchronous events lost because nobody read the earlier ones.
    events_lost,
    /// Bytes that the device wrote to shared memory, with their headers.
    shm_bytes_sent,
    /// Bytes that it read from there.
    shm_bytes_received,
}
