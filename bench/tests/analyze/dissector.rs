//! The Wireshark dissector, run by tshark.

use std::process::Command;

use test_support::has_program;

use crate::channel::{SIZES, batch, mixed};
use crate::command::feed;
use crate::files::{Form, PLAIN, pcap, stored, timed};

/// Each field's values in a whole capture. The dissector must raise no error.
pub fn dissect<const N: usize>(file: &[u8], fields: [&str; N]) -> [Vec<String>; N] {
    let script = concat!("lua_script:", env!("CARGO_MANIFEST_DIR"), "/../packaging/adverb.lua");
    let mut tshark = Command::new("tshark");
    tshark.args(["-nr", "-", "-X", script, "-T", "fields", "-e", "_ws.lua.error"]);
    // An installed copy would clash with this one.
    tshark.env("HOME", "/nonexistent").args(fields.iter().flat_map(|field| ["-e", field]));
    let output = feed(&mut tshark, file);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !errors.contains("Lua"), "{errors}");
    let mut values = [(); N].map(|()| Vec::new());
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let mut columns = line.split('\t');
        assert_eq!(columns.next(), Some(""), "{line}");
        for (values, column) in values.iter_mut().zip(columns) {
            values.extend(column.split(',').filter(|value| !value.is_empty()).map(String::from));
        }
    }
    values
}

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
