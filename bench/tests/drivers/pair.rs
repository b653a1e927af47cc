//! A server and its client.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, ChildStderr, Command, Output, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::Value;

/// The command, which cannot outlast a test that hangs. `arguments` are split at spaces.
pub fn adverb(arguments: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "120", env!("CARGO_BIN_EXE_adverb")]).args(arguments.split_whitespace());
    command.env_remove("ADVERB_DEVICE").stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Signals the command that [`adverb`] started under `timeout`.
pub fn signal(timeout: &Child, name: &str) {
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", timeout.id())).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {children}")]).status().unwrap().success());
}

/// A loopback address that no other test uses.
pub fn address() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [low, high, ..] = std::process::id().to_le_bytes();
    format!("127.{}.{low}.{}", high | 1, NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn udp() -> String {
    format!("udp:{}", address())
}

pub fn shm() -> String {
    format!("shm:test-{}", address())
}

/// How a process ended.
#[derive(Debug)]
pub struct Ending {
    pub status: Option<i32>,
    pub output: String,
    pub errors: String,
}

impl From<Output> for Ending {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [output, errors] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: status.code(), output, errors }
    }
}

impl Ending {
    pub fn of(mut command: Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn document(&self) -> Value {
        assert_eq!(self.status, Some(0), "{self:?}");
        serde_json::from_str(&self.output).unwrap()
    }

    #[track_caller]
    pub fn failed(&self, status: i32, words: &str) {
        assert!(self.status == Some(status) && self.errors.contains(words), "wanted {words:?} from {self:?}");
    }
}

pub struct Server {
    pub child: Child,
    errors: BufReader<ChildStderr>,
    pub address: SocketAddr,
}

impl Server {
    /// Returns once it listens, on a port of its own choice.
    pub fn start(arguments: &str) -> Self {
        let mut child = adverb(arguments).args(["-p", "0"]).spawn().unwrap();
        let (mut errors, mut line) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        errors.read_line(&mut line).unwrap();
        let address = line.strip_prefix("Listening on ").and_then(|rest| rest.split_whitespace().next());
        Self { child, errors, address: address.unwrap_or_else(|| panic!("{line}")).parse().unwrap() }
    }

    pub fn client(&self, arguments: &str) -> Command {
        adverb(&format!("{arguments} {} -p {}", self.address.ip(), self.address.port()))
    }

    pub fn end(mut self) -> Ending {
        let mut errors = String::new();
        self.errors.read_to_string(&mut errors).unwrap();
        Ending { errors, ..self.child.wait_with_output().unwrap().into() }
    }
}

/// Runs `command` with `options` on `device`, and returns the client's document after checking the server's.
#[track_caller]
pub fn measure(command: &str, device: &str, options: &str) -> Value {
    let server = Server::start(&format!("{command} -d {device} --json"));
    let client = Ending::of(server.client(&format!("{command} -d {device} --json --warmup 0.001 {options}")));
    let (ours, theirs) = (client.document(), server.end().document());
    assert_eq!(ours["schema"], 1);
    let counts = |document: &Value| -> Vec<_> {
        document["results"].as_array().unwrap().iter().map(|result| result["messages"].clone()).collect()
    };
    assert_eq!(counts(&ours), counts(&theirs), "{command} {options}");
    ours
}
