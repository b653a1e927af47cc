//! Finding out whether a peer speaks the channel, agreeing on tokens, and knowing whether it is still there.
//!
//! A token is used with only one of the peer's. A pair therefore names one life of the two streams, and a late
//! hello from an earlier one changes nothing.

use crate::time::{Instant, Interval};
use crate::wire::channel::{Hello, HelloFlags};

/// How long requests wait for the first answer. A progress thread takes over within half of it.
const HOLD: Interval = Interval::millis(10);
/// How long they wait for the proof of a hello: a round trip by satellite, and a repetition.
const PROOF_WAIT: Interval = Interval::millis(2000);
const FIRST_WAIT: Interval = Interval::millis(2);
const LONGEST_WAIT: Interval = Interval::millis(500);
/// Hellos that a peer gets even if no request waits for it. Another stack counts each as a malformed packet.
const UNPROMPTED_HELLOS: u8 = 3;
/// From this attempt on, some 30 ms after the first, the other of the peer's two ports is tried too.
const BOTH_PORTS_FROM: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Nothing is known, and requests wait until then.
    Asking(Instant),
    /// Nothing is known, and requests go as RoCEv2.
    Silent,
    /// The peer has sent RoCEv2.
    Roce,
    /// The peer speaks the channel, and the tokens are on their way.
    Opening,
    /// The peer speaks the channel, but has no queue pair connected to this device.
    Absent,
    Open,
}

/// What a hello has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    None,
    /// Both streams start afresh, on a path whose round trip is at most this.
    Opened(Interval),
    /// Any stream has ended.
    Closed,
}

/// What to do about a hello.
#[derive(Clone, Copy, Debug)]
pub struct Reaction {
    pub change: Change,
    /// It proves to be from the peer.
    pub is_genuine: bool,
    /// The channel was open to another device, which has gone without a word.
    pub is_successor: bool,
    /// The token to answer with.
    pub answer: Option<u64>,
}

pub struct Session {
    pub state: State,
    /// The token for the next channel.
    offer: u64,
    /// While open: ours, the peer's, and the peer's device.
    pub local: u64,
    remote: u64,
    device: u64,
    /// The peer's port 4791 does not answer, and its other port does.
    pub alternate: bool,
    primary_has_answered: bool,
    /// Data is stuck, so hellos are repeated until one is answered.
    is_stalled: bool,
    /// Hellos since the last sign of progress.
    attempts: u8,
    hello_at: Instant,
    /// No hello is sent before this.
    quiet_until: Instant,
    /// When `offer` was first sent.
    offered_at: Option<Instant>,
    /// Until when an unproven hello is believed. Anyone on a RoCEv2 peer's host could have sent it.
    proof_due: Instant,
    /// When such a hello came, unless the peer's host has since said that its port is closed.
    claimed_at: Option<Instant>,
}

impl Session {
    pub fn new(offer: u64, now: Instant) -> Self {
        Self {
            state: State::Asking(now + HOLD),
            offer,
            local: 0,
            remote: 0,
            device: 0,
            alternate: false,
            primary_has_answered: false,
            is_stalled: false,
            attempts: 0,
            hello_at: Instant::ZERO,
            quiet_until: Instant::ZERO,
            offered_at: None,
            proof_due: Instant::NEVER,
            claimed_at: None,
        }
    }

    /// The token and echo of a hello that is no answer.
    pub fn tokens(&self) -> (u64, u64) {
        if self.state == State::Open { (self.local, self.remote) } else { (self.offer, 0) }
    }

    /// Sends a hello now, and starts the waits between them afresh.
    pub fn greet(&mut self) {
        (self.attempts, self.hello_at, self.quiet_until) = (0, Instant::ZERO, Instant::ZERO);
    }

    /// Something waits for the peer, so a hello is sent as soon as the last has had its time.
    pub fn insist(&mut self) {
        if self.state != State::Roce {
            self.hello_at = self.hello_at.min(self.quiet_until);
        }
    }

    pub fn on_stall(&mut self) {
        self.is_stalled = true;
        self.insist();
    }

    /// Another queue pair is being connected, perhaps to another process than the last.
    pub fn on_connect(&mut self, now: Instant) {
        if self.state == State::Absent {
            self.state = State::Asking(now + HOLD);
        }
        if self.state != State::Roce && (self.state != State::Silent || self.attempts == 0) {
            self.greet();
        }
    }

    #[inline]
    pub fn hello_at(&self) -> Instant {
        self.hello_at
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        if let State::Asking(until) = self.state { self.hello_at.min(until) } else { self.hello_at }
    }

    /// Books the hello that is due. Returns whether the peer's other port is to get one too.
    pub fn on_hello_sent(&mut self, now: Instant) -> bool {
        let wait = (FIRST_WAIT << self.attempts).min(LONGEST_WAIT);
        (self.attempts, self.quiet_until) = (self.attempts.saturating_add(1), now + wait);
        if self.state != State::Open {
            self.offered_at.get_or_insert(now);
        }
        let repeats = match self.state {
            State::Opening => true,
            State::Open => self.is_stalled,
            State::Absent => false,
            State::Asking(_) | State::Silent | State::Roce => self.attempts < UNPROMPTED_HELLOS,
        };
        self.hello_at = if repeats { self.quiet_until } else { Instant::NEVER };
        self.primary_has_answered = false;
        self.attempts > BOTH_PORTS_FROM
    }

    /// Stops waiting for a peer that has not shown that it speaks the channel.
    pub fn expire(&mut self, now: Instant) {
        match self.state {
            State::Asking(until) if until <= now => self.state = State::Silent,
            State::Opening if self.proof_due <= now => self.state = State::Silent,
            _ => {}
        }
    }

    fn believes(&mut self, now: Instant) -> bool {
        self.proof_due = self.proof_due.min(now + PROOF_WAIT);
        if now < self.proof_due {
            self.claimed_at.get_or_insert(now);
        }
        now < self.proof_due
    }

    /// Since when the peer may have been stopped in the middle of the handshake: a hello came, and then neither its
    /// proof nor RoCEv2.
    pub fn interrupted_at(&self) -> Option<Instant> {
        self.claimed_at.filter(|_| self.state == State::Silent)
    }

    pub fn stop_opening(&mut self, now: Instant) {
        (self.proof_due, self.claimed_at) = (now, None);
    }

    pub fn forget(&mut self) {
        (self.state, self.alternate, self.attempts, self.hello_at) =
            (State::Silent, false, 0, Instant::NEVER);
    }

    /// Ends the channel, and asks for the next.
    pub fn reopen(&mut self) {
        self.state = State::Opening;
        self.greet();
    }

    pub fn on_hello(&mut self, hello: &Hello, random: impl FnOnce() -> u64, now: Instant) -> Reaction {
        let (is_open, is_answer) = (self.state == State::Open, hello.flags.contains(HelloFlags::ANSWER));
        let is_current = is_open && (hello.token, hello.echo) == (self.remote, self.local);
        let mut reaction = Reaction {
            change: Change::None,
            is_genuine: is_current || hello.echo == self.offer,
            is_successor: false,
            answer: None,
        };
        if hello.flags.contains(HelloFlags::ABSENT) {
            reaction.is_genuine &= is_current || !is_open;
            if reaction.is_genuine && self.state != State::Absent {
                (self.state, self.hello_at, reaction.change) =
                    (State::Absent, Instant::NEVER, Change::Closed);
            }
        } else if is_open && hello.token == self.remote {
            reaction.answer = (!is_current || !is_answer).then_some(self.local);
        } else if reaction.is_genuine {
            self.local = core::mem::replace(&mut self.offer, random());
            (self.state, self.remote, self.hello_at) = (State::Open, hello.token, Instant::NEVER);
            (reaction.change, reaction.answer) =
                (Change::Opened(now - self.offered_at.take().unwrap_or(Instant::ZERO)), Some(self.local));
        } else if !is_open || hello.echo == 0 || hello.echo == self.local {
            // Anyone may have sent it, but only the peer sees the answer.
            reaction.answer = Some(self.offer);
            self.offered_at.get_or_insert(now);
            if self.state == State::Absent
                || matches!(self.state, State::Asking(_) | State::Silent) && self.believes(now)
            {
                (self.state, reaction.change) = (State::Opening, Change::Closed);
                self.insist();
            }
        }
        if reaction.is_genuine {
            (self.proof_due, self.claimed_at) = (Instant::NEVER, None);
            reaction.is_successor =
                core::mem::replace(&mut self.device, hello.device) != hello.device && is_open;
            if is_answer {
                self.primary_has_answered |= !hello.flags.contains(HelloFlags::ALTERNATE);
                (self.alternate, self.attempts) = (!self.primary_has_answered, 0);
                if core::mem::take(&mut self.is_stalled) && is_current {
                    self.hello_at = Instant::NEVER;
                }
            } else if hello.flags.contains(HelloFlags::ALTERNATE) != self.alternate && is_current {
                // The peer has found reason to try the other port.
                (self.attempts, self.hello_at) = (self.attempts.max(BOTH_PORTS_FROM), Instant::ZERO);
            }
        }
        reaction
    }
}
