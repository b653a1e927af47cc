//! Posts many requests at once, and holds both sides' completions and memory against a model.

use std::net::IpAddr;
use std::ops::Range;

use adverb::wire::GRH_LEN;
use adverb::{Completion, CompletionFlags, CompletionKind, Endpoint, Op, QpType, SendRequest, Status};
use anyhow::{Context, Result, bail, ensure};

use super::peer::Pair;

/// The silence after which the remaining unreliable messages count as lost.
const SILENCE_MS: u64 = 200;
/// The same before any has come.
const FIRST_SILENCE_MS: u64 = 5_000;
/// Soft-RoCE ignores a UC connection once a WRITE has broken off, which can cost a whole batch.
const ATTEMPTS: usize = 3;

/// A request, whose bytes lie at the same offsets on both sides unless it is a SEND.
struct Transfer {
    op: Op,
    range: Range<usize>,
    immediate: u32,
}

pub struct Batch {
    qp_type: QpType,
    transfers: Vec<Transfer>,
    receives: Vec<Range<usize>>,
    /// The part of each buffer that is compared, gaps included.
    extent: usize,
    may_lose: bool,
}

/// What the two buffers should hold.
struct Model {
    requester: Vec<u8>,
    responder: Vec<u8>,
}

fn needs_receive(op: Op) -> bool {
    op.is_send() || op.has_immediate()
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(bytes.try_into().expect("an atomic has 8 bytes"))
}

impl Batch {
    pub fn new(qp_type: QpType, requests: &[(Op, usize)], may_lose: bool) -> Self {
        let header = if qp_type == QpType::Ud { GRH_LEN } else { 0 };
        let longest = requests.iter().map(|&(_, size)| size).max().unwrap_or(0);
        let mut batch = Self { qp_type, transfers: Vec::new(), receives: Vec::new(), extent: 0, may_lose };
        for (index, &(op, size)) in requests.iter().enumerate() {
            let misalignment = if op.is_atomic() { 0 } else { index % 8 };
            let start = batch.extent + 8 + misalignment;
            // After a loss any message may meet any receive, so each gets room of its own for the longest.
            let receive = match may_lose {
                true => start + size..start + size + header + longest,
                false => start..start + header + size,
            };
            batch.extent = receive.end.next_multiple_of(8) + 8;
            batch.receives.extend(needs_receive(op).then_some(receive));
            batch.transfers.push(Transfer {
                op,
                range: start..start + size,
                immediate: 0x0102_0300 + index as u32,
            });
        }
        batch
    }

    /// Returns how many requests were verified.
    pub fn run(&self, pair: &mut Pair<'_>, random: &mut fastrand::Rng) -> Result<usize> {
        for _ in 0..ATTEMPTS {
            match self.attempt(pair, random)? {
                0 => eprintln!("{:?}: a whole batch was lost", self.qp_type),
                verified => return Ok(verified),
            }
        }
        bail!("nothing arrived on any of {ATTEMPTS} connections")
    }

    fn attempt(&self, pair: &mut Pair<'_>, random: &mut fastrand::Rng) -> Result<usize> {
        let ends = pair.connect(self.qp_type, 7)?;
        let mut model = Model { requester: vec![0; self.extent], responder: vec![0; self.extent] };
        random.fill(&mut model.requester);
        random.fill(&mut model.responder);
        pair.requester.put(0, &model.requester)?;
        pair.responder.put(0, &model.responder)?;
        for (id, range) in (0..).zip(&self.receives) {
            pair.responder.receive(id, range.clone())?;
        }
        // UC gives no sign that a last WRITE has landed, so an empty SEND follows it.
        let marker = self.qp_type == QpType::Uc && !self.may_lose;
        if marker {
            pair.responder.receive(u64::MAX, 0..0)?;
        }
        pair.responder.settle()?;

        self.post(pair, &mut model, random)?;
        if marker {
            pair.requester.send(&SendRequest::new(u64::MAX, Op::SEND, &[]), 0..0)?;
        }
        self.complete_sends(pair)?;
        let mut arrivals = Vec::new();
        while arrivals.len() < self.receives.len() + usize::from(marker) {
            let next = match self.may_lose {
                true if arrivals.is_empty() => pair.responder.poll(FIRST_SILENCE_MS)?,
                true => pair.responder.poll(SILENCE_MS)?,
                false => Some(pair.responder.wait().with_context(|| format!("receive {}", arrivals.len()))?),
            };
            let Some(arrival) = next else { break };
            ensure!(arrival.status == Status::SUCCESS, "receive {} failed: {}", arrival.id, arrival.status);
            arrivals.push(arrival);
        }
        if marker {
            ensure!(arrivals.pop().is_some_and(|last| last.id == u64::MAX), "the receives came out of order");
        }

        let found = pair.responder.get(0..self.extent)?;
        self.match_arrivals(&arrivals, &ends, &found, &mut model)?;
        self.compare("responder", &found, &model.responder)?;
        self.compare("requester", &pair.requester.get(0..self.extent)?, &model.requester)?;
        if self.may_lose {
            return Ok(arrivals.len());
        }
        ensure!(pair.responder.poll(0)?.is_none(), "the responder has a completion too many");
        Ok(self.transfers.len())
    }

    /// Posts every request, and enters in the model what those that need no receive will do.
    fn post(&self, pair: &mut Pair<'_>, model: &mut Model, random: &mut fastrand::Rng) -> Result<()> {
        let keys = pair.responder.keys();
        for (id, Transfer { op, range, immediate }) in (0..).zip(&self.transfers) {
            let mut request = SendRequest::new(id, *op, &[]);
            (request.remote_address, request.remote_key) = (keys.address + range.start as u64, keys.rkey);
            (request.immediate, request.operand) = (*immediate, random.u64(..));
            let (local, remote) = (&mut model.requester[range.clone()], &mut model.responder[range.clone()]);
            if op.fetches() {
                local.copy_from_slice(remote);
            }
            match *op {
                Op::FETCH_ADD => {
                    remote.copy_from_slice(&word(local).wrapping_add(request.operand).to_ne_bytes())
                }
                Op::COMPARE_SWAP if id % 2 == 0 => request.compare = !word(local),
                Op::COMPARE_SWAP => {
                    request.compare = word(local);
                    remote.copy_from_slice(&request.operand.to_ne_bytes());
                }
                Op::WRITE | Op::WRITE_WITH_IMMEDIATE if !self.may_lose => remote.copy_from_slice(local),
                _ => {}
            }
            pair.requester.send(&request, range.clone())?;
        }
        Ok(())
    }

    fn complete_sends(&self, pair: &mut Pair<'_>) -> Result<()> {
        for (id, Transfer { op, range, .. }) in (0..).zip(&self.transfers) {
            let what = || format!("request {id}, {op:?} of {} bytes", range.len());
            let done = pair.requester.wait().with_context(what)?;
            ensure!(done.status == Status::SUCCESS, "{} failed: {}", what(), done.status);
            let kind = match *op {
                Op::READ => CompletionKind::READ,
                Op::FETCH_ADD => CompletionKind::FETCH_ADD,
                Op::COMPARE_SWAP => CompletionKind::COMPARE_SWAP,
                _ if op.is_send() => CompletionKind::SEND,
                _ => CompletionKind::WRITE,
            };
            let length_fits = !op.fetches() || done.length as usize == range.len();
            ensure!((done.id, done.kind) == (id, kind) && length_fits, "{} completed as {done:?}", what());
        }
        Ok(())
    }

    /// Finds the request behind each receive completion, and enters its bytes in the model.
    fn match_arrivals(
        &self,
        arrivals: &[Completion],
        ends: &[Endpoint; 2],
        found: &[u8],
        model: &mut Model,
    ) -> Result<()> {
        let header = if self.qp_type == QpType::Ud { GRH_LEN } else { 0 };
        let mut waiting: Vec<_> =
            self.transfers.iter().filter(|transfer| needs_receive(transfer.op)).collect();
        if self.may_lose {
            self.allow_partial_messages(found, model);
        }
        for ((id, arrival), receive) in (0..).zip(arrivals).zip(&self.receives) {
            let immediate = arrival.flags.contains(CompletionFlags::IMMEDIATE).then_some(arrival.immediate);
            let fits = |transfer: &&Transfer| {
                let kind =
                    if transfer.op.is_send() { CompletionKind::RECV } else { CompletionKind::RECV_WRITE };
                (arrival.id, arrival.kind, arrival.length as usize)
                    == (id, kind, header + transfer.range.len())
                    && immediate == transfer.op.has_immediate().then_some(transfer.immediate)
            };
            let index = waiting.iter().position(fits).filter(|&index| index == 0 || self.may_lose);
            let transfer =
                waiting.remove(index.with_context(|| format!("receive {id} was not sent: {arrival:?}"))?);
            let start = if transfer.op.is_send() { receive.start + header } else { transfer.range.start };
            let sent = &model.requester[transfer.range.clone()];
            model.responder[start..][..sent.len()].copy_from_slice(sent);
            if self.qp_type == QpType::Ud {
                let grh = &found[receive.start..start];
                check_grh(grh, ends)?;
                let described =
                    arrival.flags.contains(CompletionFlags::GRH) && arrival.source_qpn == ends[0].qpn;
                ensure!(described, "the datagram's completion does not name its sender: {arrival:?}");
                model.responder[receive.start..start].copy_from_slice(grh);
            }
        }
        Ok(())
    }

    /// A message that lost a packet may leave anything in a receive, and part of its bytes at a WRITE's target.
    fn allow_partial_messages(&self, found: &[u8], model: &mut Model) {
        for receive in &self.receives {
            model.responder[receive.clone()].copy_from_slice(&found[receive.clone()]);
        }
        let writes = self.transfers.iter().filter(|transfer| !transfer.op.is_send());
        for at in writes.flat_map(|transfer| transfer.range.clone()) {
            if found[at] == model.requester[at] {
                model.responder[at] = found[at];
            }
        }
    }

    fn compare(&self, side: &str, found: &[u8], expected: &[u8]) -> Result<()> {
        let wrong =
            || found.iter().zip(expected).position(|(found, expected)| found != expected).unwrap_or(0);
        let request = || self.transfers.iter().rposition(|transfer| transfer.range.start <= wrong());
        ensure!(
            found == expected,
            "the {side}'s byte {} is wrong, in or after request {:?}",
            wrong(),
            request()
        );
        Ok(())
    }
}

/// The GRH holds the IPv6 header, or the IPv4 header in its second half. Both end with the two addresses.
fn check_grh(grh: &[u8], ends: &[Endpoint; 2]) -> Result<()> {
    let (version, at, width) = match ends[0].gid.ip() {
        IpAddr::V4(_) => (4, 20, 4),
        IpAddr::V6(_) => (6, 0, 16),
    };
    let addresses = [&ends[0].gid.0[16 - width..], &ends[1].gid.0[16 - width..]].concat();
    ensure!(grh[at] >> 4 == version && grh.ends_with(&addresses), "the GRH is wrong: {grh:02x?}");
    Ok(())
}
