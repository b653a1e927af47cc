//! Checking a request that is next in sequence, and carrying it out.

use super::Content;
use crate::transport::host::{Inbound, Queues, Receive, Sink};
use crate::transport::{Arrival, MAX_MESSAGE, Parameters};
use crate::types::{Access, Completion, CompletionFlags, CompletionKind, EventKind, QpType, Status};
use crate::wire::{GRH_LEN, Headers, Operation, Reth};

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// There is no receive, no room to complete one, or for a datagram none that is long enough.
    NotReady,
    /// Its opcode, length or alignment makes no sense here.
    Invalid,
    /// Its key, bounds or rights are wrong.
    Access,
    /// The receive is too short, and has completed with an error.
    ShortReceive,
    /// The receive's own buffers are wrong, and it has completed with an error.
    BadReceive,
}

#[derive(Clone, Copy, Debug, Default)]
enum Message {
    #[default]
    None,
    Send {
        received: u32,
    },
    Write {
        whole: Reth,
        received: u32,
    },
}

#[derive(Debug, Default)]
pub struct Executor {
    /// The message that has begun and not ended.
    message: Message,
    /// The receive that is being filled, or that a dropped UC message left for the next.
    receive: Option<Receive>,
    /// A completion that found its queue full, and whether it is solicited.
    unreported: Option<(Completion, bool)>,
    /// In the error state: the program has been told that no more shared receives will be taken.
    released_shared_queue: bool,
}

/// Checks a peer's access. A length of zero names no memory, so its key is not looked at.
#[inline]
pub fn authorise(
    parameters: &Parameters,
    host: &mut impl Inbound,
    range: &Reth,
    access: Access,
) -> Result<(), Refusal> {
    if !parameters.access.contains(access) || range.length > MAX_MESSAGE {
        Err(Refusal::Invalid)
    } else if range.length == 0 || host.allows(range, access) {
        Ok(())
    } else {
        Err(Refusal::Access)
    }
}

impl Executor {
    pub fn is_mid_message(&self) -> bool {
        !matches!(self.message, Message::None)
    }

    pub fn abandon(&mut self) {
        self.message = Message::None;
    }

    /// Takes a whole SEND on a connection, if that needs only a copy and a completion.
    #[inline(always)]
    pub fn deliver_plain(
        &mut self,
        parameters: &Parameters,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
    ) -> bool {
        let Arrival { headers, payload_len, packets, .. } = *arrival;
        let is_ready = self.receive.is_none() && !self.is_mid_message() && self.is_reported();
        let is_plain = is_ready && parameters.packets_in(payload_len) == packets;
        let Some(receive) = is_plain
            .then(
                #[inline(always)]
                || host.fill_next_receive(),
            )
            .flatten()
        else {
            return false;
        };
        let completion = arrived(parameters, receive, headers, CompletionKind::RECV, payload_len);
        self.end_receive(host, completion, headers.bth.solicited);
        true
    }

    #[inline(always)]
    pub fn is_reported(&self) -> bool {
        self.unreported.is_none()
    }

    /// Takes a packet of a SEND or WRITE. After `NotReady` nothing has changed, so the same packet may come again.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        parameters: &Parameters,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
    ) -> Result<(), Refusal> {
        let (opcode, length) = (arrival.headers.bth.opcode, arrival.payload_len);
        let position = opcode.position();
        let fits = parameters.packets_in(length) == arrival.packets
            && (position.ends() || length == arrival.packets * parameters.mtu);
        if !fits {
            return Err(Refusal::Invalid);
        }
        match (opcode.operation(), position.starts(), self.message) {
            (Operation::Send, true, Message::None) => self.deliver_send(parameters, host, arrival, 0),
            (Operation::Send, false, Message::Send { received }) => {
                self.deliver_send(parameters, host, arrival, received)
            }
            (Operation::Write, true, Message::None) => {
                authorise(parameters, host, &arrival.headers.reth, Access::REMOTE_WRITE)?;
                self.deliver_write(parameters, host, arrival, arrival.headers.reth, 0)
            }
            (Operation::Write, false, Message::Write { whole, received }) => {
                self.deliver_write(parameters, host, arrival, whole, received)
            }
            _ => Err(Refusal::Invalid),
        }
    }

    #[inline(always)]
    fn deliver_send(
        &mut self,
        parameters: &Parameters,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
        received: u32,
    ) -> Result<(), Refusal> {
        let receive = self.hold_receive(host)?;
        let is_datagram = parameters.qp_type == QpType::Ud;
        let offset = if is_datagram { GRH_LEN as u32 } else { received };
        let received = offset + arrival.payload_len;
        if received > receive.capacity.min(MAX_MESSAGE) {
            // Anyone can send a datagram, so one that is too long only leaves the receive for the next.
            if is_datagram {
                return Err(Refusal::NotReady);
            }
            self.end_receive(host, failed(parameters, receive, Status::LOCAL_LENGTH), true);
            return Err(Refusal::ShortReceive);
        }
        let header_type = if is_datagram { host.store_grh() } else { Ok(0) };
        if header_type.is_err() || host.store_payload(Sink::Receive { offset }).is_err() {
            self.end_receive(host, failed(parameters, receive, Status::LOCAL_PROTECTION), true);
            return Err(Refusal::BadReceive);
        }
        if arrival.headers.bth.opcode.has_invalidate()
            && host.invalidate(arrival.headers.immediate, true).is_err()
        {
            self.end_receive(host, failed(parameters, receive, Status::WINDOW), true);
            return Err(Refusal::Access);
        }
        if arrival.headers.bth.opcode.position().ends() {
            let mut completion =
                arrived(parameters, receive, arrival.headers, CompletionKind::RECV, received);
            if is_datagram {
                completion.source_qpn = arrival.headers.deth.source_qp;
                completion.flags |= CompletionFlags::GRH;
                completion.service_level = header_type.unwrap_or(0);
            }
            self.end_receive(host, completion, arrival.headers.bth.solicited);
        } else {
            self.message = Message::Send { received };
        }
        Ok(())
    }

    #[inline(always)]
    fn deliver_write(
        &mut self,
        parameters: &Parameters,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
        whole: Reth,
        offset: u32,
    ) -> Result<(), Refusal> {
        let (headers, received) = (arrival.headers, offset + arrival.payload_len);
        let ends = headers.bth.opcode.position().ends();
        if if ends { received != whole.length } else { received >= whole.length } {
            return Err(Refusal::Invalid);
        }
        let receive = headers.bth.opcode.has_immediate().then(|| self.hold_receive(host)).transpose()?;
        if arrival.payload_len > 0 {
            let sink =
                Sink::Region { address: whole.address.wrapping_add(offset.into()), rkey: whole.rkey, ends };
            host.store_payload(sink).map_err(|_| Refusal::Access)?;
        }
        self.message = if ends { Message::None } else { Message::Write { whole, received } };
        if let Some(receive) = receive {
            let completion = arrived(parameters, receive, headers, CompletionKind::RECV_WRITE, received);
            self.end_receive(host, completion, headers.bth.solicited);
        }
        Ok(())
    }

    /// Checks a READ or executes an atomic, and returns what to answer.
    pub fn fetch(
        &mut self,
        parameters: &Parameters,
        host: &mut impl Inbound,
        headers: &Headers,
    ) -> Result<Content, Refusal> {
        let (range, operation) = (&headers.reth, headers.bth.opcode.operation());
        if self.is_mid_message() {
            return Err(Refusal::Invalid);
        }
        if operation == Operation::ReadRequest {
            authorise(parameters, host, range, Access::REMOTE_READ)?;
            return Ok(Content::Read(*range));
        }
        if operation == Operation::AtomicWrite {
            return write_word(parameters, host, headers);
        }
        if !range.address.is_multiple_of(8) {
            return Err(Refusal::Invalid);
        }
        authorise(parameters, host, range, Access::REMOTE_ATOMIC)?;
        let update = |old: u64| match operation {
            Operation::FetchAdd => Some(old.wrapping_add(headers.atomic)),
            _ => (old == headers.compare).then_some(headers.atomic),
        };
        host.update_word(range, Access::REMOTE_ATOMIC, update)
            .map(Content::Atomic)
            .map_err(|_| Refusal::Access)
    }

    /// Tells the receive that a refused WRITE with immediate data was meant for.
    #[cold]
    pub fn fail_receive(&mut self, parameters: &Parameters, host: &mut impl Queues) {
        if let Ok(receive) = self.hold_receive(host) {
            self.end_receive(host, failed(parameters, receive, Status::LOCAL_ACCESS), true);
        }
    }

    #[inline(always)]
    fn hold_receive(&mut self, host: &mut impl Queues) -> Result<Receive, Refusal> {
        if self.receive.is_none() && self.report(host) {
            self.receive = host.take_receive();
        }
        self.receive.ok_or(Refusal::NotReady)
    }

    #[inline(always)]
    fn end_receive(&mut self, host: &mut impl Queues, completion: Completion, solicited: bool) {
        (self.message, self.receive) = (Message::None, None);
        if !host.complete_receive(&completion, solicited) {
            self.unreported = Some((completion, solicited));
        }
    }

    /// Reports the completion that found no room before. Returns false if there still is none.
    #[inline]
    pub fn report(&mut self, host: &mut impl Queues) -> bool {
        self.unreported.take_if(|(completion, solicited)| host.complete_receive(completion, *solicited));
        self.unreported.is_none()
    }

    /// Completes every receive as flushed. Returns false if it must wait for room.
    #[cold]
    pub fn flush(&mut self, parameters: &Parameters, host: &mut impl Queues) -> bool {
        while let Some(receive) =
            self.receive.or_else(|| (!parameters.shares_receives).then(|| host.take_receive())?)
        {
            self.end_receive(host, failed(parameters, receive, Status::FLUSHED), true);
            if self.unreported.is_some() {
                return false;
            }
        }
        if parameters.shares_receives && !core::mem::replace(&mut self.released_shared_queue, true) {
            host.raise(EventKind::LAST_RECEIVE);
        }
        true
    }
}

/// Carries out an ATOMIC WRITE, which is answered like a READ of no bytes.
fn write_word(
    parameters: &Parameters,
    host: &mut impl Inbound,
    headers: &Headers,
) -> Result<Content, Refusal> {
    let (range, value) = (&headers.reth, u64::from_ne_bytes(headers.atomic.to_be_bytes()));
    if range.length != 8 || !range.address.is_multiple_of(8) {
        return Err(Refusal::Invalid);
    }
    authorise(parameters, host, range, Access::REMOTE_WRITE)?;
    host.update_word(range, Access::REMOTE_WRITE, |_| Some(value)).map_err(|_| Refusal::Access)?;
    Ok(Content::Read(Reth::default()))
}

#[inline(always)]
fn arrived(
    parameters: &Parameters,
    receive: Receive,
    headers: &Headers,
    kind: CompletionKind,
    length: u32,
) -> Completion {
    let mut flags = CompletionFlags::empty();
    flags.set(CompletionFlags::IMMEDIATE, headers.bth.opcode.has_immediate());
    flags.set(CompletionFlags::INVALIDATED, headers.bth.opcode.has_invalidate());
    let (qpn, source_qpn) = (parameters.qpn, parameters.remote_qpn);
    Completion {
        id: receive.id,
        kind,
        length,
        immediate: headers.immediate,
        qpn,
        source_qpn,
        flags,
        ..Completion::default()
    }
}

fn failed(parameters: &Parameters, receive: Receive, status: Status) -> Completion {
    Completion {
        id: receive.id,
        status,
        kind: CompletionKind::RECV,
        qpn: parameters.qpn,
        ..Completion::default()
    }
}
