//! One node against a peer whose every packet the test writes, for what no honest adverb peer would send.

use std::sync::atomic::Ordering::Relaxed;

use adverb::memory::Window;
use adverb::transport::host::{Receive, Work};
use adverb::wire::channel::{Frame, Stamp};
use adverb::wire::icrc::{self, Seed};
use adverb::wire::{Headers, Nak, Opcode, Position, Psn, Reth, Service, Syndrome};
use adverb::{EventKind, Op, QpAttributes, QpState, QpType, SendFlags, Status, WindowType, Wire};

use crate::link::Packet;
use crate::network::{MICROSECOND, Network, address};
use crate::node::{KEY, Node, Setup};
use crate::paths::Cable;

const PEER_QPN: u32 = 0x1234;
const MTU: usize = 1024;
const MEMORY: usize = 8 * MTU;
const WIRES: [Wire; 2] = [Wire::Roce, Wire::Shm];

struct Scene {
    node: Node,
    qpn: u32,
}

impl Scene {
    fn new(wire: Wire) -> Self {
        Self::with(Setup::new(wire))
    }

    /// Both sides start at PSN 0.
    fn with(setup: Setup) -> Self {
        let mut node = Network::new(Cable::default(), 0).build(0, setup, vec![0; MEMORY]);
        let (pair, qpn) = node.create();
        node.connect(pair, address(1), PEER_QPN, [0, 0]);
        Self { node, qpn }
    }

    fn headers(&self, opcode: Opcode, psn: u32) -> Headers {
        Headers::new(opcode, self.qpn, Psn::new(psn))
    }

    fn send(&self, position: Position, psn: u32) -> Headers {
        let is_reliable = self.node.setup.config.qp_type == QpType::Rc;
        let service = if is_reliable { Service::Reliable } else { Service::Unreliable };
        self.headers(Opcode::send(service, position, false).unwrap(), psn)
    }

    fn read(&self, psn: u32, address: usize, length: usize) -> Headers {
        let mut headers = self.headers(Opcode::READ_REQUEST, psn);
        headers.reth = Reth { address: address as u64, rkey: KEY, length: length as u32 };
        headers
    }

    fn answer(&self, syndrome: Syndrome, psn: u32) -> Headers {
        let mut headers = self.headers(Opcode::ACKNOWLEDGE, psn);
        headers.aeth.syndrome = syndrome;
        headers
    }

    /// The peer's packet or frame, with `length` bytes of 7.
    fn packet(&self, headers: Headers, length: usize) -> Packet {
        let mut bytes = vec![7; headers.packet_len(length)];
        if self.node.setup.wire == Wire::Shm {
            let headers_len = Frame::Packets(headers, length).write(&mut bytes);
            Stamp::new(PEER_QPN, MTU as u32).write(&headers, &mut bytes);
            bytes.truncate(headers_len + length);
        } else {
            headers.write(&mut bytes, length).fill(7);
            icrc::seal(Seed::default(), &mut bytes);
        }
        Packet { from: address(1), to: address(0), bytes, congested: false, refused: false }
    }

    fn deliver(&mut self, packet: Packet) {
        self.node.engine.link.inbox.push_back(packet);
        self.node.poll();
    }

    fn give(&mut self, headers: Headers, length: usize) {
        self.deliver(self.packet(headers, length));
    }

    /// Posts a request on the start of the memory, and sends it.
    fn post(&mut self, op: Op, length: usize, flags: SendFlags) {
        self.node.post(0, Work { op, length: length as u32, flags, ..Work::default() }, 0);
        self.node.send();
    }

    fn offer(&mut self, count: u64) {
        (0..count).for_each(|id| self.node.post_receive(0, Receive { id, capacity: MEMORY as u32 }, 0));
    }

    fn frames(&mut self) -> Vec<Frame> {
        let is_ring = self.node.setup.wire == Wire::Shm;
        let parse = |(_, Packet { bytes, .. })| match is_ring {
            true => Frame::parse(&bytes).unwrap(),
            false => {
                Headers::parse(&bytes, bytes.len()).map(|(it, length)| Frame::Packets(it, length)).unwrap()
            }
        };
        self.node.engine.link.outbox.drain(..).map(parse).collect()
    }

    fn sent(&mut self) -> Vec<Headers> {
        let headers = |frame| if let Frame::Packets(headers, _) = frame { Some(headers) } else { None };
        self.frames().into_iter().filter_map(headers).collect()
    }

    fn naks(&mut self) -> Vec<Nak> {
        let nak = |it: Headers| if let Syndrome::Nak(nak) = it.aeth.syndrome { Some(nak) } else { None };
        self.sent().into_iter().filter_map(nak).collect()
    }

    fn statuses(&mut self) -> Vec<Status> {
        self.node.completions().iter().map(|completion| completion.status).collect()
    }

    fn is_untouched(&self) -> bool {
        self.node.memory().iter().all(|&byte| byte == 0)
    }
}

#[test]
fn an_answer_of_the_wrong_kind_or_length_fails_its_request_and_stores_nothing() {
    let data = Opcode::read_response(Position::Only);
    for wire in WIRES {
        for (op, asked, opcode, given) in [
            (Op::READ, 100, data, 96),
            (Op::READ, 100, data, 104),
            (Op::READ, 8, Opcode::ATOMIC_ACKNOWLEDGE, 0),
            (Op::FETCH_ADD, 8, data, 8),
            (Op::FETCH_ADD, 8, data, 0),
            (Op::ATOMIC_WRITE, 0, data, 8),
        ] {
            let mut scene = Scene::new(wire);
            scene.post(op, asked, SendFlags::SIGNALED);
            let mut answer = scene.headers(opcode, 0);
            answer.atomic = 7;
            scene.give(answer, given);
            assert_eq!(scene.statuses(), [Status::BAD_RESPONSE], "{op:?} on {wire}, {given} bytes");
            assert!(scene.is_untouched());
        }
    }
}

#[test]
fn an_answer_with_a_syndrome_that_it_cannot_have_acknowledges_nothing() {
    for wire in WIRES {
        let mut scene = Scene::new(wire);
        (0..2).for_each(|_| scene.post(Op::SEND, 8, SendFlags::SIGNALED));
        let mut data = scene.answer(Syndrome::Nak(Nak::RemoteAccess), 1);
        data.bth.opcode = Opcode::read_response(Position::Only);
        scene.give(data, 0);
        scene.give(scene.answer(Syndrome::Reserved(0x40), 1), 0);
        assert_eq!((scene.statuses(), scene.node.engine.counters().dropped_malformed), (vec![], 2));
        scene.give(scene.answer(Syndrome::ACK, 0), 0);
        assert_eq!(scene.statuses(), [Status::SUCCESS]);
    }
}

#[test]
fn a_nak_fails_the_request_that_it_names_and_no_other() {
    for wire in WIRES {
        let mut scene = Scene::new(wire);
        for flags in [SendFlags::SIGNALED, SendFlags::empty(), SendFlags::empty(), SendFlags::empty()] {
            scene.post(Op::WRITE, 8, flags);
        }
        scene.give(scene.answer(Syndrome::Nak(Nak::RemoteAccess), 2), 0);
        assert_eq!(scene.statuses(), [Status::SUCCESS, Status::REMOTE_ACCESS, Status::FLUSHED]);
        assert_eq!(scene.node.engine.counters().naks_received, 1);
    }
}

#[test]
fn a_whole_send_inside_another_is_refused() {
    for wire in WIRES {
        let mut scene = Scene::new(wire);
        scene.offer(2);
        let mut first = scene.read(0, 0, 2 * MTU);
        first.bth.opcode = Opcode::write(Service::Reliable, Position::First, false).unwrap();
        scene.give(first, MTU);
        scene.give(scene.send(Position::Only, 1), 8);
        assert_eq!((scene.naks(), scene.statuses()), (vec![Nak::InvalidRequest], vec![Status::FLUSHED; 2]));
    }
}

#[test]
fn a_lost_refusal_is_repeated() {
    let mut scene = Scene::new(Wire::Roce);
    for _ in 0..2 {
        scene.give(scene.read(0, MEMORY, 1), 0);
        assert_eq!(scene.naks(), [Nak::RemoteAccess]);
    }
}

#[test]
fn a_read_is_repeated_only_within_what_was_accepted() {
    let mut scene = Scene::new(Wire::Roce);
    scene.give(scene.read(0, 0, 2 * MTU), 0);
    scene.offer(1);
    scene.give(scene.send(Position::Only, 2), 8);
    scene.sent();
    for (psn, address, length, answers) in
        [(1, MTU, MTU, 1), (0, 0, 2 * MTU, 2), (1, MTU, MTU + 1, 0), (1, 0, MTU, 0), (2, 2 * MTU, 0, 0)]
    {
        scene.give(scene.read(psn, address, length), 0);
        assert_eq!(scene.sent().len(), answers, "{length} bytes at {address}, PSN {psn}");
    }
}

#[test]
fn a_repeated_read_of_a_region_that_has_gone_is_refused_and_the_connection_lives() {
    let mut scene = Scene::new(Wire::Shm);
    scene.give(scene.read(0, 0, 8), 0);
    scene.sent();
    scene.node.engine.scheduler.resources.regions.remove(KEY);
    scene.give(scene.read(0, 0, 8), 0);
    assert_eq!((scene.naks(), scene.node.events()), (vec![Nak::RemoteAccess], vec![]));
}

#[test]
fn a_repeated_atomic_write_is_answered_and_not_carried_out() {
    let mut scene = Scene::new(Wire::Roce);
    let mut write = scene.read(0, 0, 8);
    write.bth.opcode = Opcode::ATOMIC_WRITE;
    for value in [0, 7] {
        write.atomic = value;
        scene.give(write, 0);
        assert!(scene.sent().len() == 1 && scene.is_untouched());
    }
}

#[test]
fn an_ack_reaches_past_a_request_that_sends_nothing() {
    for wire in WIRES {
        let mut scene = Scene::new(wire);
        let regions = &mut scene.node.engine.scheduler.resources.regions;
        let window = regions.insert(Window::new(WindowType::Two, 0), || 0x7700).unwrap();
        let flags = SendFlags::SIGNALED;
        let bind = Work {
            op: Op::BIND_WINDOW,
            flags,
            remote_key: window,
            immediate: KEY,
            operand: 8,
            ..Work::default()
        };
        scene.post(Op::SEND, 8, flags);
        scene.node.post(0, bind, 0);
        (0..2).for_each(|_| scene.post(Op::SEND, 8, flags));
        for (psn, completions) in [(0, 2), (1, 1), (2, 1)] {
            scene.give(scene.answer(Syndrome::ACK, psn), 0);
            assert_eq!(scene.statuses(), vec![Status::SUCCESS; completions]);
        }
    }
}

#[test]
fn nothing_is_sent_for_as_long_as_a_receiver_that_is_not_ready_asks() {
    for wire in WIRES {
        let mut scene = Scene::new(wire);
        scene.post(Op::SEND, 8, SendFlags::empty());
        scene.sent();
        // This code stands for 1.28 ms.
        scene.give(scene.answer(Syndrome::ReceiverNotReady(14), 0), 0);
        scene.post(Op::SEND, 8, SendFlags::empty());
        for (time, packets) in [(1270 * MICROSECOND, 0), (30 * MICROSECOND, 1)] {
            scene.node.engine.link.clock.fetch_add(time, Relaxed);
            scene.node.poll();
            assert_eq!(scene.sent().len(), packets);
        }
    }
}

#[test]
fn more_reads_than_agreed_are_refused() {
    let mut setup = Setup::new(Wire::Roce);
    setup.config.read_depth = 2;
    for (reads, events) in [(2, vec![]), (3, vec![EventKind::QP_INVALID_REQUEST])] {
        let mut scene = Scene::with(setup);
        // No answer can leave while the NIC is busy.
        scene.node.engine.link.free_at = u64::MAX / 2;
        (0..reads).for_each(|psn| scene.give(scene.read(psn, 0, MTU), 0));
        scene.node.engine.link.free_at = 0;
        scene.node.poll();
        assert_eq!(scene.node.events(), events);
    }
}

#[test]
fn an_unreliable_message_with_a_packet_missing_is_dropped_whole() {
    let mut setup = Setup::new(Wire::Roce);
    setup.config.qp_type = QpType::Uc;
    let mut scene = Scene::with(setup);
    scene.offer(2);
    // The first lacks its middle, and the second its end.
    for (position, psn) in
        [(Position::First, 0), (Position::Last, 2), (Position::First, 3), (Position::Only, 4)]
    {
        scene.give(scene.send(position, psn), MTU);
    }
    let arrived: Vec<_> = scene.node.completions().iter().map(|it| (it.id, it.status, it.length)).collect();
    assert_eq!(arrived, [(0, Status::SUCCESS, MTU as u32)]);
    assert_eq!(scene.node.engine.counters().dropped_out_of_sequence, 1);
}

#[test]
fn only_the_connected_peer_is_heard() {
    for wire in WIRES {
        let mut scene = Scene::new(wire);
        scene.offer(1);
        let packet = scene.packet(scene.send(Position::Only, 0), 8);
        scene.deliver(Packet { from: address(2), ..packet.clone() });
        if wire == Wire::Shm {
            let mut forged = packet.clone();
            Stamp::new(PEER_QPN + 1, MTU as u32).write(&scene.send(Position::Only, 0), &mut forged.bytes);
            scene.deliver(forged);
            assert_eq!(scene.frames(), [Frame::Closed(scene.qpn); 2]);
        }
        assert!(scene.statuses().is_empty() && scene.is_untouched());
        scene.deliver(packet);
        assert_eq!(scene.statuses(), [Status::SUCCESS]);
    }
}

#[test]
fn a_frame_cut_at_another_mtu_is_refused() {
    let mut scene = Scene::new(Wire::Shm);
    scene.offer(1);
    let headers = scene.send(Position::Only, 0);
    let mut packet = scene.packet(headers, MTU);
    Stamp::new(PEER_QPN, MTU as u32 / 2).write(&headers, &mut packet.bytes);
    scene.deliver(packet);
    assert_eq!((scene.naks(), scene.statuses()), (vec![Nak::InvalidRequest], vec![Status::FLUSHED]));
}

#[test]
fn a_frame_that_is_not_as_long_as_it_says_ends_the_connection() {
    for change in [-1, 1] {
        let mut scene = Scene::new(Wire::Shm);
        scene.offer(1);
        let mut packet = scene.packet(scene.send(Position::Only, 0), 8);
        packet.bytes.resize(packet.bytes.len().wrapping_add_signed(change), 7);
        scene.deliver(packet);
        assert_eq!(
            (scene.statuses(), scene.node.events()),
            (vec![Status::FLUSHED], vec![EventKind::QP_FATAL])
        );
        assert!(scene.is_untouched());
    }
}

#[test]
fn a_full_completion_queue_keeps_one_arrival_and_refuses_the_next() {
    for wire in WIRES {
        let mut scene = Scene::with(Setup { cq_depth: 1, ..Setup::new(wire) });
        scene.offer(3);
        (0..2).for_each(|psn| scene.give(scene.send(Position::Only, psn), 8));
        for id in 0..2 {
            assert_eq!(scene.node.completions().iter().map(|it| it.id).collect::<Vec<_>>(), [id]);
            scene.node.poll();
        }
        scene.offer(2);
        (2..5).for_each(|psn| scene.give(scene.send(Position::Only, psn), 8));
        let last = scene.sent().pop().unwrap();
        assert!(matches!(last.aeth.syndrome, Syndrome::ReceiverNotReady(_)) && last.bth.psn == Psn::new(4));
    }
}

#[test]
fn a_request_says_what_it_was_posted_with_and_is_counted() {
    for wire in WIRES {
        let mut scene = Scene::new(wire);
        let all = SendFlags::SIGNALED | SendFlags::SOLICITED;
        scene.post(Op::SEND, 8, SendFlags::empty());
        scene.sent();
        for (op, flags) in [(Op::SEND, all), (Op::WRITE, all), (Op::SEND, SendFlags::empty())] {
            scene.post(op, 8, flags);
        }
        let bits: Vec<_> = scene.sent().iter().map(|it| (it.bth.ack_request, it.bth.solicited)).collect();
        assert_eq!(bits, [(true, true), (true, false), (false, false)]);
        scene.post(Op::SEND, 2 * MTU + 1, SendFlags::empty());
        scene.offer(1);
        scene.give(scene.send(Position::Only, 0), 100);
        let counters = scene.node.engine.counters();
        // The last packet is the ACK.
        assert_eq!([counters.packets_sent, counters.bytes_sent, counters.bytes_received], [8, 2081, 100]);
    }
}

#[test]
fn a_wrong_change_is_refused_with_its_cause() {
    let mut scene = Scene::new(Wire::Roce);
    let change = |edit: fn(&mut QpAttributes)| {
        let mut changes = QpAttributes::default();
        edit(&mut changes);
        changes
    };
    for (changes, cause) in [
        (QpState::Init.into(), "Init"),
        (change(|it| it.remote_qpn = Some(1)), "remote_qpn can be set only"),
        (change(|it| it.send_psn = Some(1)), "send_psn cannot change"),
        (change(|it| it.responder_depth = Some(17)), "max_read_depth"),
    ] {
        let error = scene.node.try_modify(0, &changes).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    // A change that keeps the state keeps the sequence too.
    scene.post(Op::SEND, 8, SendFlags::empty());
    scene.node.modify(0, QpState::ReadyToSend);
    scene.post(Op::SEND, 8, SendFlags::empty());
    assert_eq!(scene.sent().iter().map(|it| it.bth.psn.get()).collect::<Vec<_>>(), [0, 1]);
}
