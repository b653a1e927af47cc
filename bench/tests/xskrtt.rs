//! `adverb xskrtt` on veth pairs, against itself and against peers made of ordinary UDP sockets.
//!
//! The only times asserted are delays that a test puts in, as lower bounds, and how figures add up.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, UdpSocket};
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use test_support::Namespace;

const PATIENCE: Duration = Duration::from_secs(30);
const DELAY: Duration = Duration::from_millis(50);

fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_adverb"));
    command.arg("xskrtt").args(line.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// It is killed when dropped.
struct Server(Child);

impl Server {
    fn start(place: &Namespace, line: &str) -> Self {
        let mut server = Self(place.run(|| command(line).spawn()).unwrap());
        let log = BufReader::new(server.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        assert!(log.inspect(|line| eprintln!("{line}")).any(|line| line.starts_with("serving")));
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn run(place: &Namespace, line: &str) -> Output {
    place.run(|| command(line).output()).unwrap()
}

fn probe(place: &Namespace, line: &str) -> Value {
    let output = run(place, &format!("-c --json {line}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn figure<'d>(document: &'d Value, name: &str) -> &'d Value {
    document["figures"].as_array().unwrap().iter().find(|figure| figure["name"] == name).unwrap()
}

fn least(document: &Value, name: &str) -> Duration {
    Duration::from_nanos(figure(document, name)["ns"]["min"].as_u64().expect(name))
}

fn udp(place: &Namespace, address: &str) -> UdpSocket {
    let socket = place.run(|| UdpSocket::bind(address)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn read(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut bytes = [0; 2048];
    let (length, from) = socket.recv_from(&mut bytes).unwrap();
    (bytes[..length].into(), from)
}

fn message(id: &[u8], kind: u32, value: u64) -> Vec<u8> {
    [&id[..4], &kind.to_le_bytes(), &value.to_le_bytes(), &[0; 16]].concat()
}

#[test]
fn every_form_and_mode_measures_with_software_stamps() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let [ours, theirs] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];
    here.sh(&format!("ip link set v0 address {ours}"));
    there.sh(&format!("ip link set v0 address {theirs}"));
    for (server, client, mode) in [
        ("v0".into(), "v0 192.0.2.2".into(), "native"),
        (
            "v0 --port 7 --mode generic -i".into(),
            "v0 2001:db8::2 --port 7 --mode generic -s 1452".into(),
            "generic",
        ),
        (
            format!("-p -w -f v0 {theirs} {ours} 2001:db8::2 2001:db8::1 7 0"),
            format!("-C -d -p -t -R 256 -S v0 {ours} {theirs} 2001:db8::1 2001:db8::2 7 0"),
            "native",
        ),
    ] {
        let _server = Server::start(&there, &server);
        let run = probe(&here, &format!("-n 20 --timeout 30s {client}"));
        assert_eq!(
            (&run["schema"], &run["mode"], &run["counts"]["complete"]),
            (&json!(1), &json!(mode), &json!(20))
        );
        for figure in run["figures"].as_array().unwrap() {
            let expected = if figure["name"] == "HW_TIME" { "unavailable" } else { "software" };
            assert_eq!(figure["basis"], expected, "{figure}");
        }
        // Both sides read one clock here, so all stamps can be put in order.
        for probe in run["probes"].as_array().unwrap() {
            let stamps =
                ["tx_user", "peer_rx", "rx_xdp", "rx_user"].map(|name| probe[name].as_u64().unwrap());
            assert!(
                stamps.is_sorted() && probe["rx_hardware"].is_null() && probe["tx_hardware"].is_null(),
                "{probe}"
            );
        }
    }
}

#[test]
fn a_delay_in_the_server_shows_in_peer_xsk_time() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let _server = Server::start(&there, &format!("v0 --delay {DELAY:?}"));
    let run = probe(&here, "v0 192.0.2.2 -n 8 --timeout 30s");
    assert!(least(&run, "PEER_XSK_TIME") >= DELAY && least(&run, "FABRIC_RTT") < DELAY, "{run}");
}

#[test]
fn a_delay_in_the_path_shows_in_fabric_rtt() {
    let (Some([here, near]), Some([far, there])) = (Namespace::pair(1500), Namespace::pair(1500)) else {
        return;
    };
    let _server = Server::start(&there, "v0");
    let (front, back) = (udp(&near, "192.0.2.2:4793"), udp(&far, "192.0.2.1:4793"));
    let relay = thread::spawn(move || {
        for _ in 0..8 {
            let (request, client) = read(&front);
            thread::sleep(DELAY);
            back.send_to(&request, "192.0.2.2:4793").unwrap();
            for _ in 0..3 {
                front.send_to(&read(&back).0, client).unwrap();
            }
        }
    });
    let run = probe(&here, "v0 192.0.2.2 -n 8 --timeout 30s");
    relay.join().unwrap();
    assert!(least(&run, "FABRIC_RTT") >= DELAY && least(&run, "PEER_TIME") < DELAY, "{run}");
}

#[test]
fn the_server_speaks_the_protocol_and_ignores_all_else() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let mut server = Server::start(&there, "v0 -n 1 --json");
    let client = udp(&here, "[2001:db8::1]:4793");
    for packet in
        [vec![], vec![1; 31], message(b"junk", 2, 0), message(b"junk", 9, 0), message(b"ours", 1, 0)]
    {
        client.send_to(&packet, "[2001:db8::2]:4793").unwrap();
    }
    let [received, sent, user] = [2, 3, 4].map(|kind| {
        let reply = read(&client).0;
        let value = u64::from_le_bytes(reply[8..16].try_into().unwrap());
        assert_eq!(reply, [message(b"ours", kind, value), b"software".into()].concat());
        value
    });
    assert!(user > 0 && received + user < sent);
    let counts: Value = serde_json::from_reader(server.0.stdout.take().unwrap()).unwrap();
    assert_eq!(counts, json!({ "schema": 1, "answered": 1, "foreign": 4 }));
    assert!(server.0.wait().unwrap().success());
}

#[test]
fn lost_late_duplicate_and_foreign_packets_are_counted_and_survived() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let (socket, stranger) = (udp(&there, "192.0.2.2:4793"), udp(&there, "192.0.2.2:4794"));
    // A simulated NIC, whose clock has nothing to do with the client's.
    let server = thread::spawn(move || {
        let mut previous = Vec::new();
        for turn in 0..4 {
            let (id, client) = read(&socket);
            assert_eq!(id, message(&id, 1, 0));
            let replies =
                [(2, 5_000_000), (3, 5_000_300), (4, 100)].map(|(kind, value)| message(&id, kind, value));
            let [first, second, third] = replies.clone();
            let packets = match turn {
                0 => vec![],
                1 => [previous, vec![first, third]].concat(),
                2 => vec![third, first.clone(), first, second],
                _ => {
                    stranger.send_to(&first, client).unwrap();
                    let other_id: Vec<_> = id.iter().map(|byte| !byte).collect();
                    vec![vec![], id, message(&other_id, 2, 1), first, second, third]
                }
            };
            for packet in packets {
                socket.send_to(&packet, client).unwrap();
            }
            previous = replies.into();
        }
    });
    let run = probe(&here, "v0 192.0.2.2 -n 4 --timeout 1s");
    server.join().unwrap();
    let counts =
        json!({ "sent": 4, "complete": 2, "partial": 1, "lost": 1, "late": 3, "duplicate": 1, "foreign": 4 });
    assert_eq!(run["counts"], counts);
    for (name, basis, ns) in [("PEER_TIME", "hardware", 300), ("PEER_DRV_TIME", "hardware", 200)] {
        assert_eq!((&figure(&run, name)["basis"], least(&run, name).as_nanos()), (&json!(basis), ns));
    }
    assert_eq!(figure(&run, "FABRIC_RTT")["basis"], "software");
}

#[test]
fn a_silent_server_and_a_wrong_command_are_explained() {
    let Some([here, _there]) = Namespace::pair(1500) else { return };
    for (line, status, words) in [
        (
            "-c v0 192.0.2.2 -n 2 --timeout 10ms",
            1,
            "answered none of 2 probes; run `adverb xskrtt IFNAME --port 4793`",
        ),
        ("-c v0 192.0.2.2 -s 1473", 1, "the most is 1472"),
        ("v0 192.0.2.2", 2, "add -c"),
    ] {
        let output = run(&here, line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && message.contains(words), "{line}: {message}");
    }
}
