//! `adverb top`, looking at devices in this process and in others.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, process};

use adverb::{
    Access, CompletionQueue, CqConfig, Device, QpConfig, QueuePair, Receive, Region, Request, Status,
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use test_support::{Namespace, skip};

const ADVERB: &str = env!("CARGO_BIN_EXE_adverb");
const PATIENCE: Duration = Duration::from_secs(60);

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn top(pid: u32, options: &[&str]) -> String {
    run(Command::new(ADVERB).args(["top", "--once", "-p", &pid.to_string()]).args(options))
}

/// Looks until one of the process's devices is as `wanted`, since a busy machine may be slow to get there.
#[track_caller]
fn await_device(pid: u32, wanted: impl Fn(&Value) -> bool) -> Value {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let document: Value = serde_json::from_str(&top(pid, &["--json"])).unwrap();
        assert_eq!(document["schema"], 1);
        let mut devices = document["processes"][0]["devices"].as_array().into_iter().flatten();
        if let Some(device) = devices.find(|device| wanted(device)) {
            return device.clone();
        }
        assert!(Instant::now() < deadline, "{document}");
    }
}

fn says(value: &Value, words: &str) -> bool {
    value.as_str().is_some_and(|text| text.contains(words))
}

struct Side {
    qp: QueuePair,
    cq: CompletionQueue,
    region: Region,
    device: Device,
}

impl Side {
    fn open(name: &str, cq_depth: u32) -> Self {
        let (device, mut cq_config, mut config) =
            (Device::open(name).unwrap(), CqConfig::default(), QpConfig::default());
        // No request ever times out.
        (cq_config.depth, config.timeout) = (cq_depth, 0);
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(&cq_config).unwrap());
        let region = pd.register(&b"secret payload".to_vec().into(), Access::all()).unwrap();
        Self { qp: pd.create_qp(&config, &cq).unwrap(), cq, region, device }
    }

    fn pair(name: &str, cq_depth: u32) -> [Self; 2] {
        let [near, far] = [(); 2].map(|()| Self::open(name, cq_depth));
        near.qp.connect(&far.qp.endpoint().unwrap()).unwrap();
        far.qp.connect(&near.qp.endpoint().unwrap()).unwrap();
        [near, far]
    }

    fn send(&mut self) {
        self.qp.post_send(&[Request::send(&self.region).signaled()]).unwrap();
    }

    /// Its entry, once `field` has these words.
    #[track_caller]
    fn shown_with(&self, field: &str, words: &str) -> Value {
        let (name, qpn) = (&self.device.info().name, self.qp.endpoint().unwrap().qpn);
        let is_it = |device: &Value| device["name"] == **name && device["qps"][0]["qpn"] == qpn;
        await_device(process::id(), |device| is_it(device) && says(&device["qps"][0][field], words))["qps"][0]
            .clone()
    }
}

#[test]
fn both_sides_of_a_missing_receive_are_told_on_every_wire() {
    for (name, wire, link) in [
        ("udp:127.0.8.1", "channel", "udp"),
        ("udp:127.0.8.1,wire=roce", "roce", "udp"),
        ("shm:top", "shm", "shm"),
    ] {
        let [mut near, mut far] = Side::pair(name, 16);
        (0..3).for_each(|_| near.send());
        let sender = near.shown_with("waiting_for", "the peer to post a receive");
        assert_eq!(["type", "state", "wire", "link"].map(|field| &sender[field]), ["RC", "RTS", wire, link]);
        assert_eq!([&sender["sends_outstanding"], &sender["peer_qpn"]], [3, far.qp.endpoint().unwrap().qpn]);
        assert!(
            sender["stuck"] == true && sender["counters"]["rnr_naks_received"].as_u64() > Some(0),
            "{sender}"
        );
        assert_eq!(far.shown_with("waiting_for", "the program to post a receive")["stuck"], true);

        far.qp.post_recv(&[(); 5].map(|()| Receive::new(&far.region))).unwrap();
        (0..3).for_each(|_| assert_eq!(near.cq.wait(PATIENCE).unwrap().status, Status::SUCCESS));
        let receiver = far.shown_with("waiting_for", "a message");
        assert!(receiver["stuck"] == false && receiver["receives_posted"] == 2, "{receiver}");
    }
}

#[test]
fn a_full_completion_queue_and_a_peer_that_never_connected_are_named() {
    let [mut near, mut far] = Side::pair("udp:127.0.8.2", 1);
    far.qp.post_recv(&[(); 8].map(|()| Receive::new(&far.region))).unwrap();
    (0..8).for_each(|_| near.send());
    far.shown_with("waiting_for", "a completion queue is full");

    for (name, words) in
        [("udp:127.0.8.3", "not connected"), ("udp:127.0.8.3,wire=roce", "an acknowledgement")]
    {
        let [mut near, far] = [(); 2].map(|()| Side::open(name, 16));
        near.qp.connect(&far.qp.endpoint().unwrap()).unwrap();
        near.send();
        near.shown_with("waiting_for", words);
        far.shown_with("waiting_for", "the program to connect it");
    }
}

#[test]
fn the_last_error_is_shown_and_no_key_or_payload() {
    let [mut near, far] = Side::pair("udp:127.0.8.4,delay_us=1", 16);
    let mut remote = far.region.remote();
    remote.address += 1;
    near.qp.post_send(&[Request::write(&near.region, remote)]).unwrap();
    assert_eq!(near.cq.wait(PATIENCE).unwrap().status, Status::REMOTE_ACCESS);
    assert_eq!(near.shown_with("last_error", "check the rkey")["state"], "ERR");
    far.shown_with("last_error", "it refused a request");

    let shown = top(process::id(), &[]) + &top(process::id(), &["--json"]);
    assert!(
        shown.contains("last error: the peer refused access")
            && shown.contains("faults on purpose: delay_us=1")
    );
    for secret in [remote.key.to_string(), format!("{:08x}", remote.key), "secret payload".into()] {
        assert!(!shown.contains(&secret), "{shown}");
    }
}

#[test]
fn a_device_without_a_thread_is_listed_and_a_closed_one_is_not() {
    let device = Device::open("udp:127.0.8.5,progress=off").unwrap();
    await_device(process::id(), |device| {
        says(&device["name"], "127.0.8.5") && says(&device["silent"], "progress=off")
    });
    drop(device);
    assert!(!top(process::id(), &[]).contains("127.0.8.5"));
}

struct Job(Child);

impl Drop for Job {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn a_job_in_another_namespace_is_seen_running_and_stopped() {
    let Some(hosts) = Namespace::pair(1500) else { return };
    let [server, client] = [(0, ""), (1, "192.0.2.1 -D 100")].map(|(side, rest)| {
        let mut command = Command::new(ADVERB);
        command
            .args(["bw", "-d", "udp:v0"])
            .args(rest.split_whitespace())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Job(hosts[side].run(|| command.spawn()).unwrap())
    });
    let is_flowing = |qp: &Value| qp["rates"]["bytes_sent"].as_f64() > Some(1e5) && qp["stuck"] == false;
    let qp = &await_device(client.0.id(), |device| is_flowing(&device["qps"][0]))["qps"][0];
    assert!(qp["peer"] == "192.0.2.1" && qp["round_trip_ns"].as_u64() > Some(0), "{qp}");
    assert!(top(client.0.id(), &[]).contains("bw -d udp:v0 192.0.2.1"));

    kill_process(Pid::from_child(&server.0), Signal::STOP).unwrap();
    await_device(server.0.id(), |device| says(&device["silent"], "is stopped"));
    await_device(client.0.id(), |device| says(&device["qps"][0]["waiting_for"], "has been silent for"));
}

#[test]
fn another_user_sees_nothing() {
    const NOBODY: u32 = 65534;
    if !rustix::process::geteuid().is_root() {
        return skip("only root can become another user");
    }
    let _device = Device::open("udp:127.0.8.6").unwrap();
    assert!(top(process::id(), &[]).contains("127.0.8.6"));
    // The build folder may be closed to that user. A copy made by this process could still be open in a forked child.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    run(Command::new("cp").arg(ADVERB).arg(folder.path()));
    let mut stranger = Command::new(folder.path().join("adverb"));
    stranger.args(["top", "--once", "--json", "-p", &process::id().to_string()]).uid(NOBODY).gid(NOBODY);
    assert_eq!(run(&mut stranger), "{\"schema\":1,\"processes\":[]}\n");
}
