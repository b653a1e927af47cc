//! Two managers on a virtual clock, with a network that loses and repeats what each test chooses.

use alloc::vec::Vec;
use alloc::{format, vec};
use core::time::Duration;

use ConnectionEvent::{Accepted, Disconnected, Established, Failed};

use super::*;
use crate::time::{Instant, Interval};
use crate::types::{ConnectConfig, Endpoint, Offer, QpType};
use crate::wire::cm::{Dreq, Rej, Subject};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SECOND: Interval = Interval::millis(1000);
const PORT: u16 = 7000;

fn random(mut state: u64) -> impl FnMut() -> u32 + Send {
    move || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        (state >> 32) as u32
    }
}

fn offer(qp_type: QpType, qpn: u32) -> Offer {
    let endpoint =
        Endpoint { qpn, psn: qpn + 1, qkey: qpn + 2, mtu: 4096, read_depth: 16, ..Endpoint::default() };
    Offer { endpoint, qp_type, initiator_depth: 16, ..Offer::default() }
}

struct Network {
    sides: [Manager; 2],
    qp_type: QpType,
    now: Instant,
    /// How many copies of a datagram arrive. It may change the datagram too.
    copies: Box<dyn FnMut(&mut Mad) -> usize>,
    sent: Vec<(usize, Mad)>,
}

impl Network {
    fn new(qp_type: QpType, ports: [u16; 2], copies: impl FnMut(&mut Mad) -> usize + 'static) -> Self {
        let side =
            |n: usize| Manager::new(([192, 0, 2, n as u8 + 1], ports[n]).into(), Box::new(random(n as u64)));
        let mut sides = [side(CLIENT), side(SERVER)];
        assert!(sides[SERVER].listen(
            Manager::service_id(qp_type, PORT),
            &ListenConfig { qp_type, backlog: 8, address: None }
        ));
        Self { sides, qp_type, now: Instant::ZERO, copies: Box::new(copies), sent: Vec::new() }
    }

    fn rc(copies: impl FnMut(&mut Mad) -> usize + 'static) -> Self {
        Self::new(QpType::Rc, [ROCE_PORT; 2], copies)
    }

    fn run(&mut self, time: Interval) {
        let end = self.now + time;
        loop {
            while let Some((from, (_, _, mut mad))) =
                (0..2).find_map(|n| Some((n, self.sides[n].poll_transmit()?)))
            {
                self.sent.push((from, mad));
                for _ in 0..(self.copies)(&mut mad) {
                    self.deliver(from, &Mad::parse(&mad.to_bytes()).unwrap());
                }
            }
            if self.now == end {
                return;
            }
            self.now = self.sides.iter().filter_map(Manager::next_deadline).fold(end, Instant::min);
            self.sides.iter_mut().for_each(|side| side.handle_timeout(self.now));
        }
    }

    fn deliver(&mut self, from: usize, mad: &Mad) {
        let source = self.sides[from].local.ip();
        self.sides[1 - from].handle_datagram(self.now, source, mad);
    }

    fn connect_to(&mut self, port: u16) -> Id {
        self.connect_within(port, Duration::ZERO)
    }

    fn connect_within(&mut self, port: u16, listener_grace: Duration) -> Id {
        let config = ConnectConfig { timeout: Duration::from_secs(60), source_port: 99, listener_grace };
        let server = SocketAddr::new(self.sides[SERVER].local.ip(), port);
        self.sides[CLIENT].connect(self.now, server, &offer(self.qp_type, 10), b"hello", &config)
    }

    fn take_request(&mut self) -> Option<Id> {
        self.sides[SERVER].take_request(Manager::service_id(self.qp_type, PORT))
    }

    /// Runs until the server holds the client's request.
    fn request(&mut self) -> [Id; 2] {
        let client = self.connect_to(PORT);
        self.run(SECOND * 15);
        [client, self.take_request().unwrap()]
    }

    fn accept(&mut self, id: Id) -> bool {
        self.sides[SERVER].accept(self.now, id, &offer(self.qp_type, 20), b"welcome")
    }

    fn establish(&mut self) -> [Id; 2] {
        let ids = self.request();
        assert!(self.accept(ids[SERVER]));
        self.run(SECOND * 8);
        self.sides[CLIENT].establish(ids[CLIENT]);
        self.run(SECOND * 20);
        ids
    }

    fn events(&mut self, side: usize, id: Id) -> Vec<ConnectionEvent> {
        core::iter::from_fn(|| self.sides[side].take_event(id)).collect()
    }

    fn failure(&mut self, side: usize, id: Id) -> Failure {
        assert_eq!(self.events(side, id).last(), Some(&Failed));
        self.sides[side].connection(id).failure.unwrap()
    }

    /// Releases both ends, and checks that nothing is left in the end.
    fn finish(mut self, ids: [Id; 2]) {
        assert_eq!(self.take_request(), None, "one request must reach the program once");
        (0..2).for_each(|side| self.sides[side].release(self.now, ids[side]));
        self.run(SECOND * 100);
        for side in &self.sides {
            let kept = [side.remembered(), side.requests.len(), side.timers.len(), side.released.len()];
            assert_eq!(kept, [0; 4]);
        }
    }
}

/// Loses the first three messages of one kind.
fn losing(name: &'static str) -> impl FnMut(&mut Mad) -> usize {
    let mut seen = 0;
    move |mad| {
        seen += usize::from(mad.message.name() == name);
        usize::from(mad.message.name() != name || seen > 3)
    }
}

/// Makes the messages with these names look like another stack's.
fn foreign(names: &'static [&str]) -> impl FnMut(&mut Mad) -> usize {
    |mad| {
        mad.udp_port *= u16::from(!names.contains(&mad.message.name()));
        1
    }
}

fn whole_life(mut net: Network, closer: usize, case: &str) {
    let ids @ [client, server] = net.establish();
    assert_eq!(net.events(CLIENT, client), [Accepted, Established], "{case}");
    assert_eq!(net.events(SERVER, server), [Established], "{case}");
    for (side, qpn, data, port) in [(CLIENT, 20, &b"welcome\0"[..], PORT), (SERVER, 10, b"hello\0", 99)] {
        let connection = net.sides[side].connection(ids[side]);
        let peer = connection.peer_offer.unwrap().endpoint;
        assert_eq!((peer.qpn, peer.psn, peer.mtu, connection.peer_addr.port()), (qpn, qpn + 1, 4096, port));
        assert_eq!(SocketAddr::new(peer.gid.ip(), peer.udp_port), net.sides[1 - side].local);
        assert!(connection.private_data.starts_with(data));
    }
    net.sides[closer].disconnect(net.now, ids[closer]);
    net.run(DISCONNECT_TIME);
    assert_eq!(net.events(CLIENT, client), [Disconnected], "{case}");
    assert_eq!(net.events(SERVER, server), [Disconnected], "{case}");
    net.finish(ids);
}

#[test]
fn a_connection_survives_the_loss_of_each_message() {
    for name in ["nothing", "REQ", "MRA", "REP", "RTU", "DREQ", "DREP"] {
        for closer in [CLIENT, SERVER] {
            whole_life(Network::rc(losing(name)), closer, name);
        }
    }
}

#[test]
fn a_connection_survives_random_loss_and_repeats() {
    for seed in 0..200 {
        let mut next = random(seed);
        let copies = move |_: &mut Mad| [0, 1, 1, 2, 3][next() as usize % 5];
        whole_life(
            Network::new(QpType::Rc, [24792, 24793], copies),
            seed as usize % 2,
            &format!("seed {seed}"),
        );
    }
}

#[test]
fn a_prompt_handshake_takes_three_messages_and_crossing_disconnects_end_it() {
    let mut net = Network::rc(|_| 1);
    let client = net.connect_to(PORT);
    net.run(Interval::nanos(0));
    let server = net.take_request().unwrap();
    net.accept(server);
    net.run(Interval::nanos(0));
    net.sides[CLIENT].establish(client);
    net.run(SECOND * 100);
    net.sides[CLIENT].disconnect(net.now, client);
    net.sides[SERVER].disconnect(net.now, server);
    net.run(SECOND * 100);
    let names: Vec<_> = net.sent.iter().map(|(_, mad)| mad.message.name()).collect();
    assert_eq!(names, ["REQ", "REP", "RTU", "DREQ", "DREQ", "DREP", "DREP"]);
    assert_eq!(net.events(SERVER, server), [Established, Disconnected]);
    net.finish([client, server]);
}

#[test]
fn late_copies_change_nothing() {
    let mut net = Network::rc(|_| 1);
    let ids @ [client, server] = net.establish();
    let _ = (net.events(CLIENT, client), net.events(SERVER, server));
    for closed in [false, true] {
        for (from, mad) in net.sent.clone() {
            net.deliver(from, &mad);
        }
        net.run(SECOND);
        let expected = if closed { vec![Disconnected] } else { vec![] };
        assert_eq!([net.events(CLIENT, client), net.events(SERVER, server)], [expected.clone(), expected]);
        net.sides[CLIENT].disconnect(net.now, client);
        net.run(SECOND);
    }
    net.finish(ids);
}

#[test]
fn a_disconnect_stands_in_for_a_lost_confirmation() {
    let mut net = Network::rc(|mad| usize::from(mad.message.name() != "RTU"));
    let ids @ [client, server] = net.request();
    net.accept(server);
    net.run(Interval::nanos(0));
    net.sides[CLIENT].establish(client);
    net.sides[CLIENT].disconnect(net.now, client);
    net.run(SECOND);
    assert_eq!(net.events(SERVER, server), [Established, Disconnected]);
    net.finish(ids);
}

#[test]
fn a_refusal_arrives_with_its_data_even_if_lost_at_first() {
    for (qp_type, name) in [(QpType::Rc, "REJ"), (QpType::Ud, "SIDR_REP")] {
        let mut net = Network::new(qp_type, [ROCE_PORT; 2], losing(name));
        let [client, server] = net.request();
        net.sides[SERVER].reject(net.now, server, RejectReason::CONSUMER, b"full");
        net.sides[SERVER].release(net.now, server);
        net.run(SECOND * 10);
        assert_eq!(net.failure(CLIENT, client), Failure::Rejected(RejectReason::CONSUMER));
        assert!(net.sides[CLIENT].connection(client).private_data.starts_with(b"full\0"));
        assert_eq!(net.take_request(), None);
    }
}

#[test]
fn a_closed_port_a_closing_listener_and_the_wrong_type_are_refused() {
    let mut net = Network::rc(|_| 1);
    let (closed, waiting) = (net.connect_to(PORT + 1), net.connect_to(PORT));
    net.qp_type = QpType::Uc;
    let unreliable = net.connect_to(PORT);
    net.run(Interval::nanos(0));
    net.sides[SERVER].stop_listening(Instant::ZERO, Manager::service_id(QpType::Rc, PORT));
    net.run(Interval::nanos(0));
    assert_eq!(net.failure(CLIENT, closed), Failure::Rejected(RejectReason::INVALID_SERVICE));
    assert_eq!(net.failure(CLIENT, waiting), Failure::Rejected(RejectReason::INVALID_SERVICE));
    assert_eq!(net.failure(CLIENT, unreliable), Failure::Rejected(RejectReason::INVALID_TRANSPORT));
}

#[test]
fn a_listener_may_start_late_by_the_grace_and_no_more() {
    let mut net = Network::rc(|_| 1);
    let [_, never] = [PORT + 1, PORT + 2].map(|port| net.connect_within(port, Duration::from_secs(2)));
    net.run(SECOND);
    assert_eq!(net.events(CLIENT, never), []);
    let late = Manager::service_id(QpType::Rc, PORT + 1);
    net.sides[SERVER].listen(late, &ListenConfig::default());
    net.run(SECOND * 2);
    assert!(net.sides[SERVER].take_request(late).is_some());
    assert_eq!(net.failure(CLIENT, never), Failure::Rejected(RejectReason::INVALID_SERVICE));
}

#[test]
fn each_silence_is_told_apart() {
    for (copies, failure) in [(0, Failure::NoAnswer), (1, Failure::NotAccepted)] {
        let mut net = Network::rc(move |_| copies);
        let client = net.connect_to(PORT);
        net.run(SECOND * 60 - Interval::nanos(1));
        assert_eq!(net.events(CLIENT, client), []);
        net.run(Interval::nanos(1));
        assert_eq!(net.failure(CLIENT, client), failure);
        assert_eq!(net.take_request(), None, "the request was withdrawn");
    }
    let mut net = Network::rc(|mad| usize::from(mad.message.name() == "REQ"));
    let [_, server] = net.request();
    net.accept(server);
    net.run(CONFIRM_TIME);
    assert_eq!(net.failure(SERVER, server), Failure::NotConfirmed);
}

#[test]
fn a_listener_waits_for_a_slow_requester_that_is_alive() {
    let mut net = Network::rc(|_| 1);
    let [client, server] = net.request();
    net.accept(server);
    net.run(SECOND * 600);
    net.sides[CLIENT].establish(client);
    net.run(Interval::nanos(0));
    assert_eq!(net.events(SERVER, server), [Established]);
}

#[test]
fn a_datagram_service_is_found_despite_loss() {
    for name in ["SIDR_REQ", "SIDR_REP"] {
        let mut net = Network::new(QpType::Ud, [ROCE_PORT, 24792], losing(name));
        let ids @ [client, server] = net.establish();
        assert_eq!([net.events(CLIENT, client), net.events(SERVER, server)], [[Established]; 2]);
        let peer = net.sides[CLIENT].connection(client).peer_offer.unwrap().endpoint;
        assert_eq!((peer.qpn, peer.qkey, peer.udp_port), (20, 22, 24792));
        net.finish(ids);
    }
}

#[test]
fn a_smaller_mtu_is_agreed_with_adverb_and_refused_to_other_stacks() {
    let mut small = offer(QpType::Rc, 20);
    (small.endpoint.mtu, small.endpoint.read_depth) = (1024, 2);
    for names in [&[][..], &["REQ"]] {
        let mut net = Network::rc(foreign(names));
        let [client, server] = net.request();
        assert_eq!(net.sides[SERVER].accept(net.now, server, &small, &[]), names.is_empty());
        net.run(Interval::nanos(0));
        match net.sides[CLIENT].connection(client).peer_offer {
            Some(agreed) => assert_eq!((agreed.endpoint.mtu, agreed.endpoint.read_depth), (1024, 2)),
            None => assert_eq!(net.failure(CLIENT, client), Failure::Rejected(RejectReason::INVALID_MTU)),
        }
    }
}

#[test]
fn a_device_without_port_4791_and_another_stack_part_at_once() {
    let mut net = Network::new(QpType::Rc, [ROCE_PORT, 24792], foreign(&["REQ"]));
    let client = net.connect_to(PORT);
    net.run(Interval::nanos(0));
    assert_eq!(net.failure(CLIENT, client), Failure::Rejected(RejectReason::UNSUPPORTED));

    let mut net = Network::new(QpType::Rc, [24792, ROCE_PORT], foreign(&["REP"]));
    let [client, server] = net.request();
    net.accept(server);
    net.run(Interval::nanos(0));
    assert_eq!(net.failure(CLIENT, client), Failure::PeerNeedsStandardPort);
    assert_eq!(net.failure(SERVER, server), Failure::Rejected(RejectReason::UNSUPPORTED));
    let (_, rep) = net.sent.iter().find(|(_, mad)| mad.message.name() == "REP").unwrap();
    assert_eq!(requester_port(&Mad { udp_port: 0, ..*rep }), Some(24792));
}

#[test]
fn only_the_peers_address_can_end_a_connection() {
    let mut net = Network::rc(|_| 1);
    let [client, server] = net.establish();
    net.events(SERVER, server);
    let (local_id, remote_id) = (client.0, server.0);
    let rej = Rej { local_id, remote_id, subject: Subject::OTHER, ..Rej::default() };
    let mads = [rej.into(), Dreq { local_id, remote_id, remote_qpn: 20 }.into()].map(|message| Mad {
        transaction: 0,
        udp_port: ROCE_PORT,
        message,
    });
    mads.iter().for_each(|mad| net.sides[SERVER].handle_datagram(Instant::ZERO, [192, 0, 2, 66].into(), mad));
    assert_eq!(net.events(SERVER, server), []);
    net.deliver(CLIENT, &mads[1]);
    assert_eq!(net.events(SERVER, server), [Disconnected]);
}

#[test]
fn a_flood_of_requests_holds_bounded_memory() {
    let mut net = Network::rc(|_| 1);
    let honest = net.connect_to(PORT);
    let (_, _, mut mad) = net.sides[CLIENT].poll_transmit().unwrap();
    for n in 1..=30_000u32 {
        let Message::Req(req) = &mut mad.message else { unreachable!() };
        req.local_id = n;
        net.sides[SERVER].handle_datagram(Instant::ZERO, (0x0a00_0000 + n).to_be_bytes().into(), &mad);
        // At first the program is away, and then it refuses each request.
        while let Some(id) = (n > 10_000).then(|| net.take_request()).flatten() {
            net.sides[SERVER].release(Instant::ZERO, id);
        }
        let server = &mut net.sides[SERVER];
        while server.poll_transmit().is_some() || server.poll_wakeup().is_some() {}
        let most = if n > 10_000 { MAX_RELEASED } else { 8 };
        assert!(
            [server.remembered(), server.requests.len(), server.timers.len()]
                .iter()
                .all(|&kept| kept <= most)
        );
    }
    net.run(SECOND);
    let request = net.take_request().unwrap();
    net.finish([honest, request]);
}

#[test]
fn a_queue_pair_that_tries_again_does_not_look_stale_to_the_kernel() {
    let mut net = Network::rc(|_| 1);
    let guids = [0; 2].map(|_| {
        net.connect_to(PORT);
        let Some((_, _, Mad { message: Message::Req(req), .. })) = net.sides[CLIENT].poll_transmit() else {
            panic!("no request was sent")
        };
        req.guid
    });
    assert_ne!(guids[0], guids[1]);
}
