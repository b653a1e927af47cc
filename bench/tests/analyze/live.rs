//! Real devices on both wires, as tcpdump on a veth pair sees them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use adverb::{Access, Buffer, CqConfig, Device, QpConfig, Receive, Request, Status};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use test_support::{Namespace, has_program};

use crate::command::{analyze_file, dissect, kinds};

const SIZES: [usize; 6] = [1, 1025, 100_000, 64, 8192, 30_000];
const PATIENCE: Duration = Duration::from_secs(60);

/// A SEND, a WRITE and a READ of each size. Returns the capture that was taken at the responder.
fn capture(hosts: &[Namespace; 2], options: &str) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut tcpdump = Command::new("tcpdump");
    tcpdump.args(["-i", "v0", "-B", "65536", "-U", "-w", "-", "udp"]);
    tcpdump.stdout(file.reopen().unwrap()).stderr(Stdio::piped());
    let mut tcpdump = hosts[1].run(|| tcpdump.spawn()).unwrap();
    let mut messages = BufReader::new(tcpdump.stderr.take().unwrap()).lines();
    assert!(messages.any(|line| line.unwrap().contains("listening on")));

    let [mut near, mut far] = [0, 1].map(|side| {
        let name = format!("udp:192.0.2.{},{options}", side + 1);
        let device = hosts[side].run(|| Device::open(&name)).unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(&CqConfig::default()).unwrap());
        let regions = SIZES.map(|size| pd.register(&Buffer::new(size).unwrap(), Access::all()).unwrap());
        (pd.create_qp(&QpConfig::default(), &cq).unwrap(), cq, regions)
    });
    hosts[1].run(|| far.0.connect(&near.0.endpoint().unwrap())).unwrap();
    hosts[0].run(|| near.0.connect(&far.0.endpoint().unwrap())).unwrap();
    for (ours, theirs) in near.2.iter().zip(&far.2) {
        far.0.post_recv(&[Receive::new(theirs)]).unwrap();
        let remote = theirs.remote();
        near.0
            .post_send(&[
                Request::send(ours),
                Request::write(ours, remote),
                Request::read(ours, remote).signaled(),
            ])
            .unwrap();
        assert_eq!(near.1.wait(PATIENCE).unwrap().status, Status::SUCCESS);
    }

    // tcpdump hands packets on in blocks, so a last one shows when it has written them all.
    const MARK: &[u8] = b"the end of the run";
    hosts[0].run(|| std::net::UdpSocket::bind("192.0.2.1:0")?.send_to(MARK, "192.0.2.2:9")).unwrap();
    let deadline = Instant::now() + PATIENCE;
    while !fs::read(&file).unwrap().windows(MARK.len()).any(|bytes| bytes == MARK)
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    kill_process(Pid::from_child(&tcpdump), Signal::TERM).unwrap();
    tcpdump.wait().unwrap();
    fs::read(&file).unwrap()
}

/// What the requester sent, and the payload that came back.
fn work(summary: &Value, protocol: &str) -> Value {
    let flows = summary["rdma"]["flows"].as_array().unwrap();
    let from = |source: &str| {
        flows.iter().find(|flow| flow["source"] == source && flow["protocol"] == protocol).unwrap()
    };
    let (requests, responses) = (from("192.0.2.1"), from("192.0.2.2"));
    let operations = &requests["operations"];
    json!([
        operations["send"],
        operations["write"],
        requests["payload_bytes"],
        requests["message_bytes"]["max"],
        responses["payload_bytes"]
    ])
}

#[test]
fn both_wires_show_the_same_work() {
    let Some(hosts) = Namespace::pair(1500).filter(|_| has_program("tcpdump") && has_program("tshark"))
    else {
        return;
    };
    let total: usize = SIZES.iter().sum();
    let expected = json!([6, 6, 2 * total, 100_000, total]);
    assert_eq!(work(&analyze_file(&capture(&hosts, "wire=roce")), "RoCEv2"), expected);

    for (options, is_lossy) in [("wire=auto", false), ("drop=5,seed=3", true)] {
        let file = capture(&hosts, options);
        let summary = analyze_file(&file);
        let (rdma, findings) = (&summary["rdma"], kinds(&summary["findings"]));
        assert_eq!(work(&summary, "adverb channel"), expected, "{options}");
        assert!(rdma["merged_datagrams"].as_u64() > Some(0) && rdma["icrc_ok"] == rdma["packets"], "{rdma}");
        // A busy machine makes a peer slow to answer.
        let is_quiet = matches!(findings[..], ["clean" | "timeouts"]);
        assert!(if is_lossy { findings == ["loss"] } else { is_quiet }, "{}", summary["findings"]);

        let [lengths] = dissect(&file, ["adverb.frame.length"]);
        assert_eq!(lengths.iter().map(|length| length.parse::<usize>().unwrap()).sum::<usize>(), 3 * total);
    }
}
