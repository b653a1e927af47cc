//! One end of an RC connection on which both ends run random operations, with every byte and completion checked.
//!
//! Each request's bytes follow from the connection's seed, its direction and its number, so an end can check what
//! arrives with no word from the other.

use std::collections::VecDeque;

use adverb::raw::{ProtectionDomain, QueuePair};
use adverb::{
    Access, Completion, CompletionFlags, CompletionKind, Endpoint, Op, QpConfig, QpState, SendFlags,
    SendRequest, Sge, Status,
};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::verbs::{Buffer, Queues};

/// Requests in flight, and receives posted.
const DEPTH: u64 = 8;
/// Marks a receive's `id`, since a failed completion does not say what it was.
const RECEIVE: u64 = 1 << 63;
/// The peer may use every posted receive, and write the next message before it learns that none is left.
const TARGETS: u64 = DEPTH + 1;

/// What both ends agree on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub seed: u64,
    /// The longest message, a multiple of 8.
    pub largest: usize,
    /// The queue pairs' timeout code.
    pub timeout: u8,
}

/// What an end tells the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    endpoint: Vec<u8>,
    address: u64,
    rkey: u32,
}

/// What an end's successful requests add up to.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub requests: u64,
    pub bytes: u64,
    /// Those that took one of the peer's receives.
    messages: u64,
    /// What they made of the peer's counter.
    counter: u64,
}

/// A request, as both ends derive it.
struct Work {
    op: Op,
    length: usize,
    /// The seed of its bytes.
    content: u64,
    signalled: bool,
}

/// A request that has not completed.
struct Pending {
    number: u64,
    work: Work,
    /// The seed of the bytes that a READ must fetch, or the value that an atomic must.
    expected: u64,
    counter_after: u64,
}

pub struct Traffic {
    // Dropped first, while the memory is still registered.
    queues: Option<Queues>,
    buffer: Buffer,
    terms: Terms,
    side: u64,
    whole: Sge,
    rkey: u32,
    remote: (u64, u32),
    pending: VecDeque<Pending>,
    posted: u64,
    /// The length and seed of the last plain WRITE, which the next READ fetches.
    written: (usize, u64),
    counter: u64,
    /// Posted requests that take a receive.
    messages: u64,
    receives_posted: u64,
    receives_done: u64,
    /// The peer's first request that has not been seen.
    peer_number: u64,
    pub totals: Totals,
    /// The first status other than success.
    pub failure: Option<Status>,
    sends_failed: bool,
}

/// The parts of an end's buffer, after its counter.
enum Slot {
    /// Where the peer's plain WRITEs go and its READs come from.
    Shared,
    Local(u64),
    Receive(u64),
    /// Where the peer's WRITE with immediate data goes, by the number of its receive.
    Target(u64),
    End,
}

fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Work {
    fn takes_receive(&self) -> bool {
        self.op.is_send() || self.op.has_immediate()
    }
}

impl Terms {
    fn work(&self, side: u64, number: u64) -> Work {
        let mut random =
            fastrand::Rng::with_seed(self.seed ^ (2 * number + side).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let op = Op(random.u32(..=Op::FETCH_ADD.0));
        // Spread over the orders of magnitude.
        let bound = self.largest >> random.u32(..self.largest.ilog2());
        let length = if op.is_atomic() { 8 } else { random.usize(..=bound) };
        Work { op, length, content: random.u64(..), signalled: number % 4 == 3 || random.bool() }
    }

    fn offset(&self, slot: Slot) -> usize {
        let index = match slot {
            Slot::Shared => 0,
            Slot::Local(number) => 1 + number % DEPTH,
            Slot::Receive(number) => 1 + DEPTH + number % DEPTH,
            Slot::Target(number) => 1 + 2 * DEPTH + number % TARGETS,
            Slot::End => 1 + 2 * DEPTH + TARGETS,
        };
        8 + index as usize * self.largest
    }
}

impl Traffic {
    /// The two ends pass 0 and 1 as `side`.
    pub fn new(pd: &ProtectionDomain, terms: Terms, side: u64) -> Result<Self> {
        let size = terms.offset(Slot::End);
        let mut buffer = Buffer::new(size)?;
        let region = buffer.register(pd, size, Access::all())?;
        let (whole, rkey) = (region.sge(0, size as u32), region.rkey());
        let mut config = QpConfig::default();
        (config.send_depth, config.recv_depth, config.timeout) = (DEPTH as u32, DEPTH as u32, terms.timeout);
        (config.max_send_sges, config.max_recv_sges) = (2, 2);
        let mut traffic = Self {
            queues: Some(Queues::new(pd, &config)?),
            buffer,
            terms,
            side,
            whole,
            rkey,
            remote: (0, 0),
            pending: VecDeque::new(),
            posted: 0,
            written: (0, 0),
            counter: 0,
            messages: 0,
            receives_posted: 0,
            receives_done: 0,
            peer_number: 0,
            totals: Totals::default(),
            failure: None,
            sends_failed: false,
        };
        (0..DEPTH).try_for_each(|_| traffic.post_receive())?;
        Ok(traffic)
    }

    pub fn card(&self) -> Result<Card> {
        let endpoint = self.queues()?.qp.endpoint()?.to_bytes().into();
        Ok(Card { endpoint, address: self.whole.address, rkey: self.rkey })
    }

    /// Takes note of the peer's buffer, and returns the queue pair for the caller to connect.
    pub fn meet(&mut self, peer: &Card) -> Result<&QueuePair> {
        self.remote = (peer.address, peer.rkey);
        Ok(&self.queues()?.qp)
    }

    pub fn connect(&mut self, peer: &Card) -> Result<()> {
        Ok(self.meet(peer)?.connect(&Endpoint::from_bytes(peer.endpoint[..].try_into()?))?)
    }

    /// Takes the completions that are there, and replaces used receives.
    pub fn collect(&mut self) -> Result<()> {
        for _ in 0..2 * DEPTH {
            let Some(done) = self.queues()?.poll()? else { break };
            self.complete(&done)
                .with_context(|| format!("{done:?} on side {} of {:?}", self.side, self.terms))?;
        }
        Ok(())
    }

    /// Collects, and fills the send queue until `limit` requests have been posted or one has failed.
    pub fn step(&mut self, limit: u64) -> Result<()> {
        self.collect()?;
        while self.pending.len() < DEPTH as usize {
            // Only a later completion can vouch for an unsignalled request.
            let unvouched = self.pending.back().is_some_and(|last| !last.work.signalled);
            if !unvouched && (self.posted >= limit || self.failure.is_some()) {
                break;
            }
            self.post()?;
        }
        Ok(())
    }

    /// Whether every send request has completed.
    pub fn drained(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether all that the peer reports as done has arrived.
    pub fn has_received(&self, peer: &Totals) -> bool {
        self.receives_done >= peer.messages
    }

    /// Holds what arrived against the totals of a peer that has drained without a failure.
    pub fn audit(&self, peer: &Totals) -> Result<()> {
        ensure!(
            self.receives_done == peer.messages,
            "{} messages came of {}",
            self.receives_done,
            peer.messages
        );
        ensure!(self.buffer.read(0, 8) == peer.counter.to_ne_bytes(), "the peer's atomics do not add up");
        Ok(())
    }

    /// Fails the queue pair, so that everything outstanding is flushed.
    pub fn flush(&mut self) -> Result<()> {
        Ok(self.queues()?.qp.modify(&QpState::Error.into())?)
    }

    /// Whether every request and receive has completed.
    pub fn flushed(&self) -> bool {
        self.drained() && self.receives_done == self.receives_posted
    }

    pub fn deregister(&mut self) {
        self.buffer.deregister();
    }

    pub fn destroy_queues(&mut self) {
        self.queues = None;
    }

    pub fn has_queues(&self) -> bool {
        self.queues.is_some()
    }

    pub fn snapshot(&self) -> Vec<u8> {
        self.buffer.read(0, self.whole.length as usize)
    }

    fn queues(&self) -> Result<&Queues> {
        self.queues.as_ref().context("the queue pair is destroyed")
    }

    /// A slot's first `length` bytes in two pieces.
    fn list(&self, slot: Slot, length: usize) -> [Sge; 2] {
        let address = self.whole.address + self.terms.offset(slot) as u64;
        let (length, head) = (length as u32, length as u32 / 3);
        [
            Sge { address, length: head, ..self.whole },
            Sge { address: address + u64::from(head), length: length - head, ..self.whole },
        ]
    }

    fn post_receive(&mut self) -> Result<()> {
        let number = self.receives_posted;
        self.receives_posted += 1;
        Ok(self.queues()?.receive(RECEIVE | number, &self.list(Slot::Receive(number), self.terms.largest))?)
    }

    fn post(&mut self) -> Result<()> {
        let number = self.posted;
        let mut work = self.terms.work(self.side, number);
        let mut request = SendRequest::new(number, work.op, &[]);
        let (mut target, mut expected) = (self.terms.offset(Slot::Shared), self.counter);
        match work.op {
            Op::WRITE => {
                // Without a fence it could overtake an earlier READ of the same bytes.
                request.flags |= SendFlags::FENCE;
                self.written = (work.length, work.content);
            }
            Op::READ => (work.length, expected) = self.written,
            Op::WRITE_WITH_IMMEDIATE => target = self.terms.offset(Slot::Target(self.messages)),
            Op::FETCH_ADD => (target, self.counter) = (0, self.counter.wrapping_add(work.content)),
            Op::COMPARE_SWAP => (target, request.compare, self.counter) = (0, self.counter, work.content),
            _ => {}
        }
        (request.remote_address, request.remote_key) = (self.remote.0 + target as u64, self.remote.1);
        (request.immediate, request.operand) = (number as u32, work.content);
        request.flags.set(SendFlags::SIGNALED, work.signalled);
        request
            .flags
            .set(SendFlags::INLINE, !work.op.fetches() && work.length <= 64 && number.is_multiple_of(2));
        self.buffer.write(self.terms.offset(Slot::Local(number)), &pattern(work.content, work.length));

        let list = self.list(Slot::Local(number), work.length);
        let single = [Sge { length: work.length as u32, ..list[0] }];
        self.queues()?.send(request, if work.op.is_atomic() { &single } else { &list })?;
        self.posted += 1;
        self.messages += u64::from(work.takes_receive());
        self.pending.push_back(Pending { number, work, expected, counter_after: self.counter });
        Ok(())
    }

    fn complete(&mut self, done: &Completion) -> Result<()> {
        if done.status != Status::SUCCESS && self.failure.is_none_or(|first| first == Status::FLUSHED) {
            self.failure = Some(done.status);
        }
        if done.id & RECEIVE == 0 { self.complete_send(done) } else { self.complete_receive(done) }
    }

    fn complete_send(&mut self, done: &Completion) -> Result<()> {
        loop {
            let oldest = self.pending.pop_front().context("a request completed twice")?;
            if oldest.number == done.id && done.status != Status::SUCCESS {
                ensure!(!self.sends_failed || done.status == Status::FLUSHED, "a second request failed");
                self.sends_failed = true;
                return Ok(());
            }
            ensure!(!self.sends_failed, "request {} was not flushed after a failure", oldest.number);
            let reported = oldest.number == done.id;
            ensure!(
                reported == oldest.work.signalled,
                "request {} lost or gained a completion",
                oldest.number
            );
            self.succeed(&oldest)?;
            if reported {
                return Ok(());
            }
        }
    }

    fn succeed(&mut self, Pending { number, work, expected, counter_after }: &Pending) -> Result<()> {
        if work.op.fetches() {
            let expected = if work.op == Op::READ {
                pattern(*expected, work.length)
            } else {
                expected.to_ne_bytes().into()
            };
            let found = self.buffer.read(self.terms.offset(Slot::Local(*number)), work.length);
            ensure!(found == expected, "request {number}, a {:?}, fetched a wrong byte", work.op);
        }
        self.totals.requests += 1;
        self.totals.bytes += work.length as u64;
        self.totals.messages += u64::from(work.takes_receive());
        self.totals.counter = *counter_after;
        Ok(())
    }

    fn complete_receive(&mut self, done: &Completion) -> Result<()> {
        let receive = self.receives_done;
        ensure!(done.id == RECEIVE | receive && receive < self.receives_posted, "receive {receive} was due");
        self.receives_done += 1;
        if done.status != Status::SUCCESS {
            return Ok(());
        }
        let requests = (self.peer_number..).map(|number| (number, self.terms.work(1 - self.side, number)));
        let (number, work) =
            { requests }.find(|(_, work)| work.takes_receive()).expect("the requests never end");
        self.peer_number = number + 1;

        let (kind, slot) = match work.op.is_send() {
            true => (CompletionKind::RECV, Slot::Receive(receive)),
            false => (CompletionKind::RECV_WRITE, Slot::Target(receive)),
        };
        let immediate = done.flags.contains(CompletionFlags::IMMEDIATE).then_some(done.immediate);
        let expected = (kind, work.length, work.op.has_immediate().then_some(number as u32));
        ensure!((done.kind, done.length as usize, immediate) == expected, "{expected:?} was due");
        let found = self.buffer.read(self.terms.offset(slot), work.length);
        ensure!(
            found == pattern(work.content, work.length),
            "the peer's request {number} brought a wrong byte"
        );
        if self.failure.is_none() {
            self.post_receive()?;
        }
        Ok(())
    }
}
