//! A packet with one thing wrong is dropped or NAKed, is counted by its cause, and touches no memory.

use adverb::wire::{Headers, Nak, Opcode, Reth, Syndrome};
use adverb::{QpState, QpType, QueuePair, Receive};

use crate::checks::rig::{self, MTU, PEER_PSN, Place, REGION_LEN, Rig, Wires};

const WRITE: u8 = 10;
const READ: u8 = 12;
const COMPARE_SWAP: u8 = 19;
const FETCH_ADD: u8 = 20;
const UC_WRITE: u8 = 0x2a;
const UD_SEND: u8 = 0x64;

/// A right request for eight bytes of the open region, until a test changes it.
struct Case {
    rig: Rig,
    qp: QueuePair,
    headers: Headers,
    length: usize,
}

impl Case {
    fn new(code: u8) -> Self {
        let mut rig = Rig::open(Wires::Roce);
        let mut qp = rig.connect([QpType::Rc, QpType::Uc, QpType::Rc, QpType::Ud][usize::from(code >> 5)]);
        qp.post_recv(&[Receive::new(rig.local())]).unwrap();
        let mut headers = Headers::new(Opcode::new(code).unwrap(), qp.qpn(), PEER_PSN);
        (headers.bth.ack_request, headers.deth.qkey, headers.atomic) = (true, qp.config().qkey, 5);
        headers.compare = u64::from_ne_bytes([1; 8]);
        Self { rig, qp, headers, length: 8 }.aimed_at(Place::Open, 0)
    }

    fn aimed_at(mut self, place: Place, offset: i64) -> Self {
        let remote = self.rig.remote(place);
        self.headers.reth =
            Reth { address: remote.address.wrapping_add_signed(offset), rkey: remote.key, length: 8 };
        self
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn packet(&self) -> Vec<u8> {
        let mut packet = rig::packet(&self.headers, self.length);
        self.rig.seal(&self.rig.peer, &mut packet);
        packet
    }

    /// Checks the cause that was counted, the answer, and the memory.
    #[track_caller]
    fn expect(&self, raised: Vec<&str>, cause: &str, answer: Option<Nak>) {
        assert_eq!(
            raised.into_iter().filter(|name| name.starts_with("dropped")).collect::<Vec<_>>(),
            [cause]
        );
        let answers: Vec<_> =
            self.rig.answers().into_iter().map(|(headers, _)| headers.aeth.syndrome).collect();
        assert_eq!(answers, Vec::from_iter(answer.map(Syndrome::Nak)));
        assert!(self.rig.memory.to_vec(..) == self.rig.pristine(), "memory changed");
        let is_fatal = answer.is_some_and(|nak| nak != Nak::Sequence);
        assert_eq!(self.qp.state(), Ok(if is_fatal { QpState::Error } else { QpState::ReadyToSend }));
    }

    #[track_caller]
    fn is_refused(&self, cause: &str, answer: Option<Nak>) {
        self.expect(self.rig.deliver(&self.rig.peer, &self.packet()), cause, answer);
    }

    #[track_caller]
    fn is_carried_out(&self) {
        let raised = self.rig.deliver(&self.rig.peer, &self.packet());
        assert!(!raised.iter().any(|name| name.starts_with("dropped")), "{raised:?}");
        let has_read = self.rig.answers().iter().any(|(_, payload)| payload == &[1; 8]);
        assert!(has_read || self.rig.memory.to_vec(..) != self.rig.pristine());
    }
}

#[test]
fn the_packets_that_these_tests_start_from_are_right() {
    for code in [WRITE, READ, COMPARE_SWAP, FETCH_ADD, UC_WRITE] {
        Case::new(code).aimed_at(Place::Open, REGION_LEN as i64 - 8).is_carried_out();
    }
    Case::new(UD_SEND).is_carried_out();
}

#[test]
fn malformed_packets_are_dropped_and_the_connection_goes_on() {
    let case = Case::new(WRITE);
    let damages: [fn(&mut Vec<u8>); 7] = [
        |packet| packet.clear(),
        |packet| packet.truncate(11),
        |packet| packet.truncate(24),
        |packet| packet.push(0),
        |packet| packet[0] = 0x1f,
        |packet| packet[0] = READ,
        |packet| packet[1] |= 1,
    ];
    for damage in damages {
        let mut packet = case.packet();
        damage(&mut packet);
        case.rig.seal(&case.rig.peer, &mut packet);
        case.expect(case.rig.deliver(&case.rig.peer, &packet), "dropped_malformed", None);
    }
    let mut corrupt = case.packet();
    corrupt[30] ^= 1;
    case.expect(case.rig.deliver(&case.rig.peer, &corrupt), "dropped_bad_icrc", None);
    case.is_carried_out();
}

#[test]
fn requests_that_make_no_sense_are_refused() {
    let invalid = |case: Case| case.is_refused("dropped_malformed", Some(Nak::InvalidRequest));
    invalid(Case::new(WRITE).with(|case| case.length = 12));
    invalid(
        Case::new(WRITE).with(|case| (case.length, case.headers.reth.length) = (MTU + 4, MTU as u32 + 4)),
    );
    invalid(Case::new(READ).with(|case| case.headers.reth.length = u32::MAX));
    // Misalignment is found before the key and the bounds are looked at.
    for (place, offset) in [(Place::Open, 4), (Place::Open, -1), (Place::Deregistered, 1)] {
        invalid(Case::new(FETCH_ADD).aimed_at(place, offset));
    }
    // The middle of a WRITE that never began.
    invalid(Case::new(7).with(|case| case.length = MTU));
    Case::new(WRITE)
        .with(|case| case.headers.bth.opcode = Opcode::new(UC_WRITE).unwrap())
        .is_refused("dropped_malformed", None);
}

#[test]
fn misaddressed_packets_are_dropped() {
    for flipped in [1, 1 << 20] {
        Case::new(WRITE)
            .with(|case| case.headers.bth.dest_qp ^= flipped)
            .is_refused("dropped_unknown_qp", None);
    }
    Case::new(WRITE).with(|case| case.headers.bth.pkey = 0x8001).is_refused("dropped_wrong_key", None);
    Case::new(UD_SEND).with(|case| case.headers.deth.qkey ^= 1).is_refused("dropped_wrong_key", None);
    Case::new(WRITE)
        .with(|case| case.headers.bth.psn += 1)
        .is_refused("dropped_out_of_sequence", Some(Nak::Sequence));
}

#[test]
fn a_right_packet_from_another_address_changes_nothing() {
    for code in [WRITE, READ, FETCH_ADD, UC_WRITE] {
        let mut case = Case::new(code);
        let mut packet = case.packet();
        case.rig.seal(&case.rig.stranger, &mut packet);
        case.expect(case.rig.deliver(&case.rig.stranger, &packet), "dropped_wrong_source", None);
        assert_eq!(case.rig.completions(), []);
        case.is_carried_out();
    }
}

#[test]
fn a_repeated_read_gets_only_what_was_accepted() {
    let accepted = || {
        let case = Case::new(READ).with(|case| case.headers.reth.length = 2 * MTU as u32);
        case.rig.deliver(&case.rig.peer, &case.packet());
        assert_eq!(case.rig.answers().len(), 2);
        case
    };
    let second_packet = |case: &mut Case| case.headers.bth.psn += 1;
    accepted().aimed_at(Place::Open, 0).is_carried_out();
    accepted().aimed_at(Place::Open, MTU as i64).with(second_packet).is_carried_out();
    for changed in [
        accepted().aimed_at(Place::ReadOnly, 0),
        accepted().aimed_at(Place::Open, 8),
        accepted().aimed_at(Place::Open, 0).with(second_packet),
        accepted().with(|case| case.headers.reth.length += 1),
    ] {
        changed.is_refused("dropped_access", None);
    }
}

#[test]
fn unauthorised_requests_are_refused() {
    for code in [WRITE, READ, COMPARE_SWAP, FETCH_ADD, UC_WRITE] {
        let refused =
            |case: Case| case.is_refused("dropped_access", (code != UC_WRITE).then_some(Nak::RemoteAccess));
        for place in [Place::Private, Place::OtherDomain, Place::Deregistered] {
            refused(Case::new(code).aimed_at(place, 0));
        }
        let suits = |offset: &i64| offset % 8 == 0 || ![COMPARE_SWAP, FETCH_ADD].contains(&code);
        for offset in [-8, -1, REGION_LEN as i64 - 7, REGION_LEN as i64].into_iter().filter(suits) {
            refused(Case::new(code).aimed_at(Place::Open, offset));
        }
        refused(Case::new(code).with(|case| case.headers.reth.rkey ^= 1 << 31));
        refused(Case::new(code).with(|case| case.headers.reth.address = u64::MAX - 7));
        if code != READ {
            refused(Case::new(code).aimed_at(Place::ReadOnly, 0));
        }
    }
    // The first packet of a WRITE is inside the region, and the whole is not.
    let long =
        Case::new(6).with(|case| (case.length, case.headers.reth.length) = (MTU, REGION_LEN as u32 + 1));
    long.is_refused("dropped_access", Some(Nak::RemoteAccess));
}
