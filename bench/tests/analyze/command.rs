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

/// Each field's values in a whole capture, by tshark with our dissector. Nothing may be malformed or raise an error.
pub fn dissect<const N: usize>(file: &[u8], fields: [&str; N]) -> [Vec<String>; N] {
    let script = concat!("lua_script:", env!("CARGO_MANIFEST_DIR"), "/../packaging/adverb.lua");
    let mut tshark = Command::new("tshark");
    // It would take some of the test patterns in payloads for RPC.
    tshark.args(["-nr", "-", "-X", script, "--disable-protocol", "rpcordma", "-T", "fields"]);
    tshark.args(["_ws.lua.error", "_ws.malformed"].iter().chain(&fields).flat_map(|field| ["-e", field]));
    // An installed copy of the dissector would clash with this one.
    let output = feed(tshark.env("HOME", "/nonexistent"), file);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !errors.contains("Lua"), "{errors}");
    let mut values = [(); N].map(|()| Vec::new());
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let columns = line.strip_prefix("\t\t").unwrap_or_else(|| panic!("{line}")).split('\t');
        for (values, column) in values.iter_mut().zip(columns) {
            values.extend(column.split(',').filter(|value| !value.is_empty()).map(String::from));
        }
    }
    values
}

/// Packets by opcode as tshark counts them, in the form of `rdma.opcodes`.
pub fn tshark_opcodes(file: &[u8]) -> Value {
    let [roce, channel] = dissect(file, ["infiniband.bth.opcode", "adverb.opcode"]);
    let decimal = channel.iter().map(|hex| u8::from_str_radix(&hex[2..], 16).unwrap().to_string());
    let mut opcodes = Value::Object(Default::default());
    for opcode in roce.into_iter().chain(decimal) {
        opcodes[&opcode] = (opcodes[&opcode].as_u64().unwrap_or(0) + 1).into();
    }
    opcodes
}
