//! The other process: this program again, which does as it is told on its standard input.

use std::io::{Read, Write, stdin, stdout};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use adverb::{
    Access, Buffer, Completion, CompletionQueue, Device, Endpoint, ProtectionDomain, QueuePair, Receive,
    Region, Request, Source, Status, Wire,
};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use test_support::Namespace;

pub const PATIENCE: Duration = Duration::from_secs(30);

/// A device with one of everything.
pub struct End {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub inbox: Region,
    pub pd: ProtectionDomain,
}

impl End {
    pub fn open(name: &str) -> Self {
        let device = Device::open(name).unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(&Default::default()).unwrap());
        let inbox = pd.register(&Buffer::new(7).unwrap(), Access::LOCAL_WRITE).unwrap();
        Self { qp: pd.create_qp(&Default::default(), &cq).unwrap(), cq, inbox, pd }
    }

    /// Posts a receive, and swaps endpoints.
    fn connect(&mut self, from: &mut impl Read, to: &mut impl Write) {
        self.qp.post_recv(&[Receive::new(&self.inbox)]).unwrap();
        let mut theirs = [0; Endpoint::LEN];
        to.write_all(&self.qp.endpoint().unwrap().to_bytes()).and_then(|()| to.flush()).unwrap();
        from.read_exact(&mut theirs).unwrap();
        self.qp.connect(&Endpoint::from_bytes(&theirs)).unwrap();
    }

    pub fn send(&mut self) {
        self.qp.post_send(&[Request::send(Source::inline(b"genuine")).signaled()]).unwrap();
    }

    pub fn next(&mut self) -> Completion {
        self.cq.wait(PATIENCE).unwrap()
    }
}

/// It is killed when this goes.
pub struct Peer(Child);

impl Peer {
    /// Returns once it listens on `port`.
    pub fn listening(place: &Namespace, device: &str, port: u16) -> Self {
        let mut peer = Self::spawn(place, device, &port.to_string());
        peer.await_ready();
        peer
    }

    /// Starts one that plays `role`, and connects `end`, which is in the current namespace, to it.
    pub fn connected(place: &Namespace, device: &str, role: &str, end: &mut End) -> Self {
        let mut peer = Self::spawn(place, device, role);
        end.connect(peer.0.stdout.as_mut().unwrap(), peer.0.stdin.as_mut().unwrap());
        peer.await_ready();
        let deadline = Instant::now() + PATIENCE;
        while !device.contains("wire=roce") && end.qp.wire() != Ok(Some(Wire::Channel)) {
            assert!(Instant::now() < deadline, "no channel");
            std::thread::yield_now();
        }
        // After this, both ends are past the handshake.
        end.qp.post_send(&[Request::write(Source::inline(&[]), Default::default()).signaled()]).unwrap();
        assert_eq!(end.next().status, Status::SUCCESS);
        peer
    }

    fn spawn(place: &Namespace, device: &str, role: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["peer", device, role]).stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(place.run(|| command.spawn()).unwrap())
    }

    fn await_ready(&mut self) {
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("the peer has failed");
    }

    /// Has the role "send" do so.
    pub fn prompt(&mut self) {
        self.0.stdin.as_mut().unwrap().write_all(&[0]).unwrap();
    }

    pub fn stop(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.0)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn has_succeeded(mut self) -> bool {
        self.0.wait().unwrap().success()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The peer's `main`. A role is a port to listen on, "send", or how to end after one message.
pub fn play(device: &str, role: &str) {
    let (mut end, say_ready) = (End::open(device), || stdout().write_all(b"\n").unwrap());
    if let Ok(port) = role.parse() {
        let listener = end.pd.device().listen(port, &Default::default()).unwrap();
        say_ready();
        let _connection =
            listener.wait_request(Some(PATIENCE)).unwrap().unwrap().accept(&end.qp, &[]).unwrap();
        let _ = stdin().read(&mut [0]);
        return;
    }
    end.connect(&mut stdin(), &mut stdout());
    say_ready();
    if role == "send" {
        stdin().read_exact(&mut [0]).unwrap();
        end.send();
    }
    // Polling without pause, the program sees the message before any thread of the library's does.
    let (mut done, deadline) = ([Completion::default()], Instant::now() + PATIENCE);
    while end.cq.poll(&mut done).unwrap() == 0 {
        assert!(Instant::now() < deadline);
    }
    assert_eq!(done[0].status, Status::SUCCESS);
    match role {
        "exit" => std::process::exit(0),
        // SAFETY: it only ends the process.
        "_exit" => unsafe { libc::_exit(0) },
        "exec" => panic!("{}", Command::new("true").exec()),
        _ => drop(end),
    }
}
