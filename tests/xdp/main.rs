//! Raw AF_XDP rings and the `xdp` link, on veth pairs. The conformance suite covers the verbs on that link.

mod frames;
mod host;
mod link;

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use adverb::xsk::{Config, Envelope, Socket, Timestamps};
use test_support::Namespace;

const PORT: u16 = 9000;
const PATIENCE: Duration = Duration::from_secs(30);

fn try_open(place: &Namespace, change: impl FnOnce(&mut Config)) -> adverb::Result<Socket> {
    let mut config = Config::new(PORT);
    change(&mut config);
    place.run(|| Socket::open("v0", &config))
}

/// One of the kernel's own sockets, which drops what has a wrong checksum.
fn kernel_socket(place: &Namespace, address: &str) -> UdpSocket {
    let socket = place.run(|| UdpSocket::bind(address)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn read(socket: &UdpSocket) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 16];
    let length = socket.recv(&mut bytes).unwrap();
    bytes[..length].into()
}

fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|at| ((at + seed) % 251) as u8).collect()
}

fn reserve<'s>(socket: &'s mut Socket, envelope: &Envelope, payload: &[u8]) -> &'s mut [u8] {
    let frame = socket.reserve(envelope.headers_len() + payload.len()).unwrap();
    frame[envelope.headers_len()..].copy_from_slice(payload);
    envelope.write(frame);
    frame
}

fn send(socket: &mut Socket, envelope: &Envelope, payload: &[u8]) {
    envelope.write_checksum(reserve(socket, envelope, payload));
    until("the driver to take a frame", || socket.flush().unwrap().then_some(()));
}

struct Datagram {
    envelope: Envelope,
    payload: Vec<u8>,
    queue: u32,
    timestamps: Timestamps,
}

fn receive(socket: &mut Socket) -> Datagram {
    assert!(socket.wait(PATIENCE).unwrap(), "no frame came");
    let mut datagram = None;
    socket.receive(1, |frame| {
        let (envelope, payload) = Envelope::parse(frame.bytes).unwrap();
        let (payload, queue, timestamps) = (frame.bytes[payload].into(), frame.queue, frame.timestamps);
        datagram = Some(Datagram { envelope, payload, queue, timestamps });
    });
    datagram.unwrap()
}

#[track_caller]
fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn assert_refused<T>(outcome: adverb::Result<T>, errno: i32, words: &str) {
    let error = outcome.err().expect("it should have been refused");
    assert!(error.errno() == errno && error.message().contains(words), "{error:?}");
}
