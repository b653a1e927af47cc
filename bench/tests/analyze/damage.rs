//! No damage to a packet's bytes makes the analyser panic. `fuzz/` goes further, and this runs with every test.

use crate::channel::{batch, mixed};
use crate::files::{Form, PLAIN, stored, timed};
use crate::mirrors::{erspan2, sflow};

#[test]
fn damaged_packets_are_still_counted_consistently() {
    let (mut client, hellos, ack) = mixed();
    let datagrams = client.flush();
    let roce: Vec<_> = stored("rc-read.pcap").into_iter().map(|frame| frame.bytes).collect();
    let captures = [
        [&hellos[..], &datagrams[..4], &[ack]].concat(),
        datagrams[25..31].chunks(3).map(batch).collect(),
        roce.iter().map(|frame| erspan2(0, frame)).collect(),
        roce.iter().map(|frame| sflow(6343, 1, &[frame])).collect(),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..1000 {
        let mut frames = captures[round % captures.len()].clone();
        for _ in 0..random.usize(1..20) {
            let frame = random.choice(&mut frames).unwrap();
            let at = random.usize(14..frame.len().min(220));
            frame[at] = [0, 0xff, random.u8(..), frame[at] ^ 1][random.usize(..4)];
        }
        // Without their last bytes, damaged datagrams are not stopped by their check.
        let form = Form { snap_length: [200, 1510, 1 << 18][random.usize(..3)], ..PLAIN };
        let summary = adverb_analyze::analyze(&form.pcap(&timed(frames))[..]).unwrap();
        let counts = &summary.rdma.counts;
        assert_eq!(
            counts.icrc_ok + counts.icrc_bad + counts.icrc_not_checked,
            counts.packets,
            "round {round}"
        );
        assert!(!adverb_analyze::view::sections(&summary, 1).is_empty());
    }
}
