//! Follows connection management messages, from a request to its end.

use adverb::wire::cm::{Drep, Dreq, MAD_LEN, Mad, Message, Mra, Rej, RejectReason, Rep, Rtu, SidrRep};

use super::layers::{Bytes, Host, Sighting};
use super::table::Table;
use crate::summary::{Handshake, Outcome};

/// A datagram's start holds all that is read here, so a short snap length does no harm.
const NEEDED_LEN: usize = 40;
const MAX_LISTED: usize = 12;

/// By client, server, and the client's name for the connection. With the time of the first request.
#[derive(Default)]
pub struct Handshakes(Table<([Host; 2], u32), (Handshake, u64)>);

impl Handshakes {
    /// Takes the payload of a datagram for queue pair 1.
    pub fn add(&mut self, [from, to]: [Host; 2], payload: Bytes<'_>, sighting: Sighting) -> Option<()> {
        // A request whose answer was not sampled would seem unanswered.
        let time_ns = (!sighting.sampled).then_some(sighting.time_ns)?;
        (payload.length == MAD_LEN && payload.captured.len() >= NEEDED_LEN).then_some(())?;
        let mut whole = [0; MAD_LEN];
        whole[..payload.captured.len()].copy_from_slice(payload.captured);
        let message = Mad::parse(&whole).ok()?.message;

        let mut request = |id, port| {
            let new = || Handshake {
                client: from.to_string(),
                server: to.to_string(),
                port,
                ..Handshake::default()
            };
            self.0.index(([from, to], id), || (new(), time_ns))
        };
        let index = match message {
            Message::Req(req) => request(req.local_id, req.service.space().map(|_| req.service.port())),
            Message::SidrReq(req) => request(req.request_id, req.service.space().map(|_| req.service.port())),
            Message::SidrRep(rep) => self.0.find(&([to, from], rep.request_id)),
            Message::Rep(Rep { remote_id, .. }) => self.0.find(&([to, from], remote_id)),
            Message::Mra(Mra { local_id, remote_id, .. })
            | Message::Rej(Rej { local_id, remote_id, .. })
            | Message::Rtu(Rtu { local_id, remote_id, .. })
            | Message::Dreq(Dreq { local_id, remote_id, .. })
            | Message::Drep(Drep { local_id, remote_id, .. }) => {
                self.0.find(&([from, to], local_id)).or_else(|| self.0.find(&([to, from], remote_id)))
            }
            _ => None,
        }?;
        let (handshake, requested_ns) = &mut self.0[index];
        advance(handshake, &message, time_ns.saturating_sub(*requested_ns));
        Some(())
    }

    pub fn refused(&self) -> u64 {
        self.0.refused()
    }

    pub fn finish(self) -> Vec<Handshake> {
        self.0.into_entries().into_iter().map(|(_, (handshake, _))| handshake).collect()
    }
}

fn advance(handshake: &mut Handshake, message: &Message, elapsed_ns: u64) {
    if handshake.messages.len() < MAX_LISTED {
        handshake.messages.push(message.name().into());
    }
    let is_pending = matches!(handshake.outcome, Outcome::Unanswered | Outcome::Accepted);
    let (outcome, reason) = match message {
        Message::Dreq(_) | Message::Drep(_) => (Outcome::Disconnected, None),
        _ if !is_pending => return,
        Message::Rep(_) => (Outcome::Accepted, None),
        Message::Rtu(_) | Message::SidrRep(SidrRep { status: SidrRep::ACCEPTED, .. }) => {
            handshake.setup_ns = Some(elapsed_ns);
            (Outcome::Established, None)
        }
        Message::SidrRep(SidrRep { status: SidrRep::NO_SERVICE, .. }) => {
            (Outcome::Rejected, Some(RejectReason::INVALID_SERVICE))
        }
        Message::SidrRep(_) => (Outcome::Rejected, Some(RejectReason::CONSUMER)),
        Message::Rej(rej) => (Outcome::Rejected, Some(rej.reason)),
        _ => return,
    };
    handshake.outcome = outcome;
    handshake.reason = reason.map(in_words).or(handshake.reason.take());
}

fn in_words(reason: RejectReason) -> String {
    let words = match reason {
        RejectReason::INVALID_SERVICE => "nothing listens on that port",
        RejectReason::CONSUMER => "the program refused",
        RejectReason::TIMEOUT => "one side gave up waiting",
        RejectReason::NO_RESOURCES => "one side is out of resources",
        RejectReason::UNSUPPORTED => "the request is not supported",
        RejectReason::INVALID_ID | RejectReason::STALE => "the connection is stale or unknown",
        RejectReason::INVALID_TRANSPORT => "the listener serves another type of queue pair",
        RejectReason::INVALID_MTU => "the path MTU is too large",
        RejectReason(code) => return format!("reason {code}"),
    };
    words.into()
}
