//! The Wireshark dissector, run by tshark.

use test_support::has_program;

use crate::channel::{SIZES, batch, mixed};
use crate::command::dissect;
use crate::files::{Form, PLAIN, pcap, stored, timed};

#[test]
fn it_shows_each_frame_once_in_datagrams_in_batches_and_out_of_order() {
    if !has_program("tshark") {
        return;
    }
    let (mut client, hellos, ack) = mixed();
    let datagrams = client.flush();
    let mut swapped = datagrams.clone();
    swapped.swap(0, 5);
    for (data, late) in [(datagrams.clone(), 0), (datagrams.chunks(30).map(batch).collect(), 0), (swapped, 5)]
    {
        let file = pcap(&timed([hellos.clone(), data, vec![ack.clone()]].concat()));
        let fields = [
            "adverb.frame.opcode",
            "adverb.frame.length",
            "adverb.number",
            "adverb.hello.token",
            "adverb.late",
        ];
        let [opcodes, lengths, numbers, tokens, notes] = dissect(&file, fields);
        assert_eq!(opcodes.join(" "), "4 4 4 0 1 2 4 4 4 4 17");
        assert_eq!(
            lengths.iter().map(|length| length.parse::<usize>().unwrap()).sum::<usize>(),
            SIZES.iter().sum::<usize>()
        );
        assert_eq!((numbers.len(), notes.len()), (datagrams.len() + 1, late));
        assert_eq!(tokens, ["0x0000000012345601", "0x0000000012345602"]);
    }
}

#[test]
fn it_finds_frames_in_a_capture_that_starts_late_or_is_snapped() {
    if !has_program("tshark") {
        return;
    }
    let (mut client, hellos, ack) = mixed();
    let datagrams = client.flush();
    let [lengths] = dissect(&pcap(&timed(datagrams[20..].to_vec())), ["adverb.frame.length"]);
    // One frame alone proves nothing, so it starts with the second.
    assert_eq!(lengths.join(" "), "7 16384 3000 1");

    let frames = timed([hellos, datagrams.chunks(7).map(batch).collect(), vec![ack]].concat());
    let file = Form { snap_length: 96, ..PLAIN }.pcap(&frames);
    let [opcodes, gaps] = dissect(&file, ["adverb.frame.opcode", "adverb.gap"]);
    assert_eq!((opcodes.join(" ").as_str(), gaps.len()), ("4 17", 0));
}

#[test]
fn standard_roce_keeps_its_own_dissector() {
    if has_program("tshark") {
        let [roce, ours] =
            dissect(&pcap(&stored("rc-write.pcap")), ["infiniband.bth.opcode", "adverb.opcode"]);
        assert_eq!((roce.len(), ours.len()), (25, 0));
    }
}
