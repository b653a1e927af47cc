//! Runs the command, and tshark beside it.

use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::thread;

use serde_json::Value;

use crate::files::{Frame, pcap};

pub fn adverb() -> Command {
    Command::new(env!("CARGO_BIN_EXE_adverb"))
}

/// Runs a program on `input`, which it need not read to the end.
pub fn feed(command: &mut Command, input: &[u8]) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || pipe.write_all(input));
        child.wait_with_output().unwrap()
    })
}

pub fn analyze_file(file: &[u8]) -> Value {
    let output = feed(adverb().args(["analyze", "-", "--json"]), file);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

pub fn analyze(frames: &[Frame]) -> Value {
    analyze_file(&pcap(frames))
}

/// The `kind` of each finding or warning.
pub fn kinds(remarks: &Value) -> Vec<&str> {
    remarks.as_array().unwrap().iter().map(|remark| remark["kind"].as_str().unwrap()).collect()
}

/// Packets by opcode as tshark counts them, in the form of `rdma.opcodes`. It must find none malformed.
pub fn tshark_opcodes(file: &[u8]) -> Value {
    let mut tshark = Command::new("tshark");
    tshark.args([
        "-nr",
        "-",
        "-Y",
        "infiniband",
        "-T",
        "fields",
        "-e",
        "infiniband.bth.opcode",
        "-e",
        "_ws.malformed",
    ]);
    // It would take some of the test patterns in payloads for this protocol.
    let output = feed(tshark.args(["--disable-protocol", "rpcordma"]), file);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut opcodes = Value::Object(Default::default());
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let (opcode, malformed) = line.split_once('\t').unwrap();
        assert_eq!(malformed, "");
        opcodes[opcode] = (opcodes[opcode].as_u64().unwrap_or(0) + 1).into();
    }
    opcodes
}
