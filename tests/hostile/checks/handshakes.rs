//! Two connection managers, with programs that call in any order and a network that loses, repeats and alters.
//!
//! Each connection's events must come in a possible order, and in the end nothing may be remembered.

use std::net::{IpAddr, SocketAddr};

use adverb::ConnectionEvent::{self, Accepted, Disconnected, Established, Failed};
use adverb::time::{Instant, Interval};
use adverb::transport::cm::{Id, Manager};
use adverb::wire::cm::{Mad, RejectReason};
use adverb::{ConnectConfig, ListenConfig, Offer, QpType};

use super::choices::Choices;

const SECOND: Interval = Interval::millis(1000);
const PORT: u16 = 7000;
const TYPES: [QpType; 2] = [QpType::Rc, QpType::Ud];

struct Side {
    manager: Manager,
    /// The program's connections, each with its events so far.
    held: Vec<(Id, Vec<ConnectionEvent>)>,
}

fn ip(side: usize) -> IpAddr {
    [192, 0, 2, side as u8].into()
}

fn offer(qp_type: QpType, mtu: u32) -> Offer {
    let mut offer = Offer::default();
    (offer.qp_type, offer.endpoint.qpn, offer.endpoint.mtu) = (qp_type, 7, mtu);
    offer
}

impl Side {
    fn new(side: usize, port: u16) -> Self {
        let mut count = 0;
        let names = move || {
            count += 1;
            count
        };
        let mut manager = Manager::new(SocketAddr::new(ip(side), port), Box::new(names));
        for qp_type in TYPES {
            let mut config = ListenConfig::default();
            (config.qp_type, config.backlog) = (qp_type, 2);
            manager.listen(Manager::service_id(qp_type, PORT), &config);
        }
        Self { manager, held: Vec::new() }
    }

    /// Answers its oldest or newest connection as a willing program would, or else makes any call.
    fn call(&mut self, now: Instant, choices: &mut Choices<'_>) {
        let Some(last) = self.held.len().checked_sub(1) else { return };
        let (manager, at) = (&mut self.manager, choices.pick(&[last, last, 0]));
        let id = self.held[at].0;
        match choices.below(10) {
            0 => manager.reject(now, id, RejectReason::CONSUMER, b"no"),
            1 => manager.disconnect(now, id),
            2 => manager.release(now, self.held.remove(at).0),
            _ => {
                let qp_type = manager.connection(id).peer_offer.unwrap_or_default().qp_type;
                manager.accept(now, id, &offer(qp_type, choices.pick(&[1024, 1024, 256])), b"yes");
                manager.establish(id);
            }
        }
    }

    /// Takes what waits, and returns how many connections were established.
    fn collect(&mut self) -> usize {
        while self.manager.poll_wakeup().is_some() {}
        let mut established = 0;
        for (id, events) in &mut self.held {
            while let Some(event) = self.manager.take_event(*id) {
                let possible = match event {
                    Accepted => events.is_empty(),
                    Established | Failed => matches!(events[..], [] | [Accepted]),
                    _ => !events.contains(&Disconnected) && !events.contains(&Failed),
                };
                assert!(possible, "{event:?} after {events:?}");
                events.push(event);
                established += usize::from(event == Established);
            }
        }
        established
    }
}

/// Returns how many ends were established.
pub fn run(bytes: &[u8]) -> usize {
    let choices = &mut Choices(bytes);
    let mut sides = [0, 1].map(|side| Side::new(side, choices.pick(&[4791, 24792])));
    let (mut now, mut established, mut delivered, mut sent) =
        (Instant::ZERO, 0, 0, Vec::<(usize, Mad)>::new());
    while choices.remain() {
        let (at, qp_type) = (choices.below(2), choices.pick(&[QpType::Rc, QpType::Rc, QpType::Ud]));
        let (side, service) = (&mut sides[at], Manager::service_id(qp_type, PORT));
        match choices.below(16) {
            0 => {
                let (peer, config) = (SocketAddr::new(ip(1 - at), PORT), ConnectConfig::default());
                side.held.push((
                    side.manager.connect(now, peer, &offer(qp_type, 1024), b"hi", &config),
                    Vec::new(),
                ));
            }
            1..=2 => side.held.extend(side.manager.take_request(service).map(|id| (id, Vec::new()))),
            3..=6 => side.call(now, choices),
            7 if choices.rarely(8) => side.manager.stop_listening(now, service),
            7 => now += choices.pick(&[SECOND / 20, SECOND / 20, SECOND, SECOND * 20]),
            8 => delivered = sent.len().min(delivered + 1),
            9..=10 if !sent.is_empty() => {
                let (from, mad) = sent[sent.len() - 1 - choices.below(sent.len())];
                let mut altered = mad.to_bytes();
                for _ in 0..choices.below(4) {
                    altered[choices.pick(&[6, 7, 17, 27, 31, 32, 35, 67, 74])] =
                        choices.pick(&[0, 1, 2, 5, 0x12, 0x15]);
                    altered[usize::from(choices.byte())] ^= choices.pick(&[0, 0, 1, 0x80, 0xff]);
                }
                let source = ip(choices.pick(&[from, from, from, 9]));
                let target = &mut sides[choices.pick(&[1 - from, 1 - from, from])];
                Mad::parse(&altered)
                    .into_iter()
                    .for_each(|mad| target.manager.handle_datagram(now, source, &mad));
            }
            _ => {
                for (from, mad) in &sent[std::mem::replace(&mut delivered, sent.len())..] {
                    sides[1 - from].manager.handle_datagram(now, ip(*from), mad);
                }
            }
        }
        for (at, side) in sides.iter_mut().enumerate() {
            side.manager.handle_timeout(now);
            established += side.collect();
            sent.extend(std::iter::from_fn(|| side.manager.poll_transmit()).map(|(_, _, mad)| (at, mad)));
        }
    }
    for Side { mut manager, held } in sides {
        TYPES.into_iter().for_each(|qp_type| manager.stop_listening(now, Manager::service_id(qp_type, PORT)));
        held.into_iter().for_each(|(id, _)| manager.release(now, id));
        while let Some(due) = manager.next_deadline() {
            assert!(due <= now + SECOND * 100, "a timer runs on and on");
            manager.handle_timeout(due);
        }
        assert_eq!(manager.remembered(), 0);
    }
    established
}
