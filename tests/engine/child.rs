//! A peer in another process, which can be stopped and killed: the calling test, run again.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use adverb::{Endpoint, QpConfig, QueuePair, Receive};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::rig::Host;

/// The longest message that a peer takes. It takes eight.
pub const INBOX_BYTES: usize = 3 << 20;
pub const OWN_USER: Option<u32> = None;

pub struct Peer {
    child: Child,
    /// Its endpoint, or why it could not connect.
    pub answer: String,
}

/// `None`, with the test reported as skipped, without root.
pub fn another_user() -> Option<u32> {
    if !rustix::process::geteuid().is_root() {
        test_support::skip("becoming another user needs root");
        return None;
    }
    Some(65534)
}

/// The arguments that run the calling test again.
pub fn this_test() -> [String; 3] {
    ["--exact", "--nocapture", std::thread::current().name().unwrap()].map(String::from)
}

impl Peer {
    /// Returns once it has opened `device` and connected to `qp`, or has failed to.
    pub fn start(device: &str, qp: &QueuePair, user: Option<u32>) -> Self {
        let user = user.unwrap_or(rustix::process::geteuid().as_raw());
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(this_test())
            .env("PEER", format!("{user};{device};{}", text_of(qp)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let answer = lines.find_map(|line| Some(line.unwrap().split_once("peer: ")?.1.to_owned())).unwrap();
        Self { child, answer }
    }

    pub fn endpoint(&self) -> Endpoint {
        endpoint_in(&self.answer)
    }

    pub fn stop(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Has it call `exit`, with everything still open.
    pub fn dismiss(&mut self) {
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn text_of(qp: &QueuePair) -> String {
    qp.endpoint().unwrap().to_bytes().map(|byte| byte.to_string()).join(" ")
}

fn endpoint_in(text: &str) -> Endpoint {
    let bytes: Vec<u8> = text.split(' ').map(|byte| byte.parse().expect(text)).collect();
    Endpoint::from_bytes(&bytes.try_into().unwrap())
}

/// In the process that [`Peer::start`] starts: prints its endpoint or its error, and stays until its input closes.
pub fn play_the_peer() {
    let Ok(orders) = std::env::var("PEER") else { return };
    let [user, device, endpoint] = orders.split(';').collect::<Vec<_>>().try_into().unwrap();
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::setuid(user.parse().unwrap()) }, 0);
    let host = Host::open(device);
    let (mut side, inbox) = (host.side(&QpConfig::default()), host.region(vec![0; INBOX_BYTES]));
    side.qp.post_recv(&[Receive::new(&inbox); 8]).unwrap();
    match side.qp.connect(&endpoint_in(endpoint)) {
        Ok(()) => println!("peer: {}", text_of(&side.qp)),
        Err(error) => println!("peer: {error}"),
    }
    std::io::stdin().lines().count();
    std::process::exit(0);
}
