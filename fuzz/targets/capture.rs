//! Any file through `adverb analyze`. Start it from `tests/captures`.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(summary) = adverb_analyze::analyze(file) else { return };
    let rdma = summary.rdma;
    let counts = &rdma.counts;
    assert_eq!(counts.icrc_ok + counts.icrc_bad + counts.icrc_not_checked, counts.packets);
    assert!(rdma.opcodes.values().sum::<u64>() <= counts.packets);
    // One datagram of a channel holds many frames, and each may be a repeat.
    assert!(!rdma.channels.is_empty() || counts.retransmitted + counts.gaps <= counts.packets);
    for channel in &rdma.channels {
        assert!(channel.probes <= channel.counts.retransmitted);
        assert!(channel.counts.retransmitted + channel.reordered <= channel.counts.packets);
    }
});
