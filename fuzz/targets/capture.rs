//! Any file through `adverb analyze`. Start it from `tests/captures`, as `docs/analyze.md` shows.

#![no_main]

// The command is no library, so its modules are included here.
#[path = "../../bench/src/analyze"]
mod analyze {
    pub mod clues;
    pub mod findings;
    pub mod scan;
    pub mod summary;
}

#[path = "../../bench/src/page"]
mod page {
    #[expect(dead_code, reason = "findings only count things")]
    pub mod units;
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(scanned) = analyze::scan::scan(file) else { return };
    let rdma = analyze::findings::explain(scanned).rdma;
    let counts = &rdma.counts;
    assert_eq!(counts.icrc_ok + counts.icrc_bad + counts.icrc_not_checked, counts.packets);
    assert!(rdma.opcodes.values().sum::<u64>() <= counts.packets);
    assert!(counts.retransmitted + counts.gaps <= counts.packets);
});
