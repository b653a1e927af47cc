//! A channel: one reliable stream of frames each way between two adverb devices, shared by their RC queue pairs.
//!
//! It knows nothing of verbs. Queue pairs keep their PSNs, so a channel may start afresh at any time and lose
//! nothing. Like the transport it has no I/O and no clock. `docs/wire.md` specifies its bytes.

#![forbid(unsafe_code)]

mod congestion;
mod flight;
mod pages;
mod path_mtu;
mod pieces;
mod receiver;
mod rtt;
mod sender;
mod session;

use core::net::IpAddr;

pub use pages::Pool;
use path_mtu::PathMtu;
pub use pieces::Pieces;
pub use receiver::Broken;
use receiver::{Intake, Receiver, Run};
use rtt::Rtt;
use sender::Envelope;
pub use sender::{MAX_BATCH, Outlet, Rest, Sender, Stop};
use session::Session;
pub use session::{Change, Reaction, State};

use crate::time::{Instant, Interval};
use crate::types::Counters;
use crate::wire::channel::{Check, Flags, Frame, HELLO_LEN, Header, Hello, HelloFlags, Stamp};

/// 8 MiB, which fills 800 Mbit/s at a round trip of 80 ms, or 100 Gbit/s at 0.6 ms.
const STREAM_PAGES: usize = 512;
/// Probes without progress after which hellos ask whether the peer is there, and what reaches it.
const STALLED: u8 = 2;
/// The first wait for a link that has no room. It doubles, since a neighbour's address can take seconds to find.
const FIRST_LINK_WAIT: Interval = Interval::micros(20);
const MOST_LINK_DOUBLINGS: u8 = 8;

pub struct Channel {
    pub sender: Sender,
    /// What happened to datagrams. Frames are counted by their queue pairs.
    pub counters: Counters,
    /// The last proof that the peer's device is alive.
    pub heard_at: Instant,
    session: Session,
    receiver: Receiver,
    path: PathMtu,
    /// What every hello of ours says.
    ours: Hello,
    /// The peer, and the longest datagram that the route to it takes.
    route: (IpAddr, u16),
    /// The peer's number for the channel.
    remote_number: u32,
    sealing: Check,
    checking: Check,
    /// Probes since the stream last advanced, and the time of the last.
    stalls: (u8, Instant),
    /// When to try the link again, and how often it had no room.
    link_retry: (Instant, u8),
    /// The peer is known to have opened it too.
    is_confirmed: bool,
}

impl Channel {
    pub fn new(ours: Hello, peer: IpAddr, largest: u16, token: u64, now: Instant) -> Self {
        let mut path = PathMtu::new(peer, largest);
        _ = path.take_due();
        Self {
            sender: Sender::new(path.datagram, 0, Rtt::default()),
            counters: Counters::default(),
            heard_at: Instant::ZERO,
            session: Session::new(token, now),
            receiver: Receiver::default(),
            path,
            ours: Hello { length: HELLO_LEN as u16, ..ours },
            route: (peer, largest),
            remote_number: 0,
            sealing: Check::new(0),
            checking: Check::new(0),
            stalls: (0, now),
            link_retry: (Instant::NEVER, 0),
            is_confirmed: false,
        }
    }

    #[inline]
    pub fn state(&self) -> State {
        self.session.state
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.session.state == State::Open
    }

    /// Whether its queue pairs send RoCEv2.
    #[inline]
    pub fn is_bypassed(&self) -> bool {
        matches!(self.session.state, State::Silent | State::Roce)
    }

    /// Whether datagrams go to the peer's port 24791 in place of 4791.
    #[inline]
    pub fn uses_alternate(&self) -> bool {
        self.session.alternate
    }

    pub fn round_trip(&self) -> Interval {
        self.sender.flight.rtt.smoothed
    }

    /// An RC packet of standard RoCEv2 has come from the peer's address. Returns whether to take it.
    #[inline]
    pub fn admits_roce(&mut self) -> bool {
        let admits = matches!(self.session.state, State::Asking(_) | State::Silent | State::Roce);
        if admits {
            self.session.state = State::Roce;
        }
        admits
    }

    pub fn on_connect(&mut self, now: Instant) {
        self.session.on_connect(now);
    }

    /// A request waits for a peer that has not answered.
    pub fn insist(&mut self) {
        self.session.insist();
    }

    /// One keepalive period has passed. Unless the peer was heard of late, it is asked.
    pub fn on_period(&mut self, is_quiet: bool) {
        if self.is_open() {
            self.path.on_period();
            if is_quiet {
                self.session.insist();
            }
        }
    }

    /// Drops both streams.
    fn clear(&mut self, pool: &mut Pool) {
        self.sender.clear(pool);
        self.receiver.clear(pool);
        (self.sender, self.receiver) =
            (Sender::new(self.path.datagram, 0, Rtt::default()), Receiver::default());
        (self.stalls.0, self.link_retry, self.is_confirmed) = (0, (Instant::NEVER, 0), false);
    }

    /// Starts afresh, after [`Broken`] or [`Stop::PoolEmpty`].
    pub fn reopen(&mut self, pool: &mut Pool) {
        self.clear(pool);
        self.session.reopen();
    }

    /// Ends it. Returns the hello that tells the peer so, if it was open.
    pub fn close(&mut self, pool: &mut Pool) -> Option<Hello> {
        let farewell = self.is_open().then(|| self.hello(HelloFlags::ABSENT, self.session.alternate));
        self.clear(pool);
        self.session.state = State::Absent;
        farewell
    }

    /// Ends it because the peer has gone. Whoever has that port next may speak either wire.
    pub fn forget(&mut self, pool: &mut Pool) {
        self.clear(pool);
        self.session.forget();
    }

    fn hello(&self, mut flags: HelloFlags, alternate: bool) -> Hello {
        let (token, echo) = self.session.tokens();
        flags.set(HelloFlags::ALTERNATE, alternate);
        Hello { flags, token, echo, ..self.ours }
    }

    /// Whether a hello that found its port closed was meant for the device that this channel is open or opening to.
    pub fn is_refused_by(&self, returned: &Hello) -> bool {
        (matches!(self.session.state, State::Open | State::Opening) || self.interrupted_at().is_some())
            && (returned.token, returned.echo) == self.session.tokens()
            && returned.flags.contains(HelloFlags::ALTERNATE) == self.session.alternate
    }

    /// Has [`Self::expire`] give up on a handshake.
    pub fn stop_opening(&mut self, now: Instant) {
        self.session.stop_opening(now);
    }

    /// Since when the peer may have been stopped in the middle of the handshake.
    pub fn interrupted_at(&self) -> Option<Instant> {
        self.session.interrupted_at()
    }

    /// Takes a hello from the peer's address, and returns what it did and the answer to send.
    pub fn on_hello(
        &mut self,
        pool: &mut Pool,
        hello: &Hello,
        random: impl FnOnce() -> u64,
        now: Instant,
    ) -> (Reaction, Option<Hello>) {
        let reaction = self.session.on_hello(hello, random, now);
        match reaction.change {
            Change::None => self.is_confirmed |= reaction.is_genuine,
            Change::Closed => self.clear(pool),
            Change::Opened(handshake) => {
                self.path = PathMtu::new(self.route.0, self.route.1.min(hello.largest));
                self.clear(pool);
                self.sender = Sender::new(self.path.datagram, hello.grant, Rtt::after(handshake));
                (self.sealing, self.checking) = (Check::new(hello.token), Check::new(self.session.local));
                self.remote_number = hello.channel;
            }
        }
        if reaction.is_genuine {
            self.heard_at = now;
            if hello.flags.contains(HelloFlags::ANSWER) && self.is_open() {
                self.sender.flight.on_sign_of_life();
                if self.path.on_answer(hello.answered) {
                    self.sender.flight.forgive();
                }
                self.sender.set_datagram(self.path.datagram);
            }
        }
        let flags = HelloFlags::ANSWER | hello.flags & HelloFlags::ALTERNATE;
        let answer = |token| Hello { flags, token, echo: hello.token, answered: hello.length, ..self.ours };
        (reaction, reaction.answer.map(answer))
    }

    /// Takes datagrams that follow each other in `batch`, and delivers the frames that they complete.
    #[inline]
    pub fn receive(
        &mut self,
        pool: &mut Pool,
        mut batch: &[u8],
        congested: bool,
        now: Instant,
        mut deliver: impl FnMut(Frame, Stamp, Pieces<'_>),
    ) -> Result<(), Broken> {
        let (mut run, mut last_ack) = (Run::default(), None);
        while !batch.is_empty() {
            let parts = Header::parse(batch).and_then(|header| {
                let (datagram, rest) = batch.split_at_checked(header.length.into())?;
                Some((header, datagram, header.body(datagram)?, rest))
            });
            let Some((header, datagram, (sack, bytes), rest)) = parts else {
                self.counters.dropped_malformed += 1;
                break;
            };
            batch = rest;
            if !self.checking.passes(datagram) {
                self.counters.dropped_bad_icrc += 1;
                continue;
            }
            (self.heard_at, self.is_confirmed) = (now, true);
            // All datagrams of a batch say the same.
            let is_news = last_ack.replace(header.ack) != Some(header.ack) || sack.is_some();
            if is_news && self.sender.on_ack(pool, &header.ack, sack.as_ref(), now) {
                self.stalls.0 = 0;
            }
            if bytes.is_empty() {
                continue;
            }
            match self.receiver.accept(
                pool,
                &mut run,
                (header.number, header.offset, bytes),
                now,
                &mut deliver,
            )? {
                Intake::New => {}
                Intake::Duplicate => self.counters.duplicates += 1,
                Intake::NoRoom => self.counters.dropped_out_of_sequence += 1,
            }
            if congested {
                self.counters.ecn_marks += 1;
                self.receiver.on_marked();
            } else if header.flags.contains(Flags::ACK_REQUEST) {
                self.receiver.hurry();
            }
        }
        self.receiver.read(pool, &mut run, &mut deliver)
    }

    /// Whether it has something to send of its own accord.
    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        self.receiver.ack_at() <= now
            || self.sender.flight.has_gaps()
            || self.sender.uncut() > 0
            || self.has_hellos(now)
    }

    #[inline]
    pub fn has_hellos(&self, now: Instant) -> bool {
        self.session.hello_at() <= now || self.path.is_due()
    }

    /// Passes the hellos that are due to `send`.
    #[cold]
    pub fn send_hellos(&mut self, now: Instant, mut send: impl FnMut(&Hello)) {
        let alternate = self.session.alternate;
        let hello = self.hello(HelloFlags::empty(), alternate);
        if self.session.hello_at() <= now {
            send(&hello);
            if self.session.on_hello_sent(now) {
                send(&self.hello(HelloFlags::empty(), !alternate));
            }
        }
        for length in self.path.take_due().filter(|_| self.session.state == State::Open) {
            send(&Hello { length, ..hello });
        }
    }

    /// Sends what was lost, as far as the window allows.
    #[inline]
    pub fn send_lost(
        &mut self,
        pool: &mut Pool,
        outlet: &mut impl Outlet,
        grant: u16,
        now: Instant,
    ) -> Result<(), Stop> {
        while self.sender.flight.has_gaps() {
            let (ack, sack) = self.receiver.ack(grant, now);
            let envelope = Envelope { channel: self.remote_number, check: &self.sealing, ack, sack };
            match self.sender.send_lost(pool, outlet, &envelope, now)? {
                0 => break,
                count => self.counters.retransmissions += count as u64,
            }
        }
        Ok(())
    }

    /// Sends one batch of what has been appended.
    #[inline]
    pub fn send_new(
        &mut self,
        pool: &mut Pool,
        outlet: &mut impl Outlet,
        grant: u16,
        rest: Rest,
        now: Instant,
    ) -> Result<(), Stop> {
        let (ack, sack) = self.receiver.ack(grant, now);
        let envelope = Envelope { channel: self.remote_number, check: &self.sealing, ack, sack };
        self.sender.send_new(pool, outlet, &envelope, rest, now)?;
        self.receiver.on_ack_sent();
        self.link_retry.1 = 0;
        Ok(())
    }

    /// Sends an ACK if one is due by `now`, and no data has carried it.
    #[inline]
    pub fn send_ack(&mut self, outlet: &mut impl Outlet, grant: u16, now: Instant) -> Result<(), Stop> {
        if self.receiver.ack_at() <= now {
            let (ack, sack) = self.receiver.ack(grant, now);
            let envelope = Envelope { channel: self.remote_number, check: &self.sealing, ack, sack };
            self.sender.send_bare_ack(outlet, &envelope)?;
            self.receiver.on_ack_sent();
        }
        Ok(())
    }

    /// Makes a delayed ACK due now.
    pub fn hurry(&mut self) {
        if self.receiver.ack_at() != Instant::NEVER {
            self.receiver.hurry();
        }
    }

    /// The link or the pool has no room, and nothing will tell when that ends.
    pub fn retry_later(&mut self, now: Instant) {
        let doublings = self.link_retry.1;
        self.link_retry = (now + (FIRST_LINK_WAIT << doublings), (doublings + 1).min(MOST_LINK_DOUBLINGS));
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        let ack_at =
            if self.link_retry.0 == Instant::NEVER { self.receiver.ack_at() } else { self.link_retry.0 };
        self.session.deadline().min(self.sender.flight.deadline()).min(ack_at)
    }

    /// Acts on the deadlines that have passed. Calling it early does no harm.
    pub fn expire(&mut self, pool: &mut Pool, now: Instant) {
        self.session.expire(now);
        if self.link_retry.0 <= now {
            self.link_retry.0 = Instant::NEVER;
        }
        if !self.sender.expire(pool, now) {
            return;
        }
        self.counters.probes += 1;
        let (stalls, probed_at) = self.stalls;
        self.stalls = (stalls.saturating_add(1), now);
        if self.stalls.0 >= STALLED || !self.is_confirmed {
            self.session.on_stall();
        }
        if stalls >= STALLED && self.heard_at > probed_at {
            self.path.on_black_hole();
        }
    }
}
