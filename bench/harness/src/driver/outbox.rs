//! The requester's half of a flow: posts messages in batches, and learns from sparse completions how many are done.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use adverb::{Op, SendFlags, SendRequest, Sge};
use anyhow::{Result, ensure};

use super::layout::Layout;
use super::plan::Operation;
use super::rig::{Rig, requests_per_message};

/// A signalled request's id holds its lane above these bits, and in them how many messages it completes in all.
const COUNT_BITS: u32 = 48;

#[derive(Clone, Default)]
struct Lane {
    posted: u64,
    completed: u64,
    /// The count at which to signal next.
    next_signal: u64,
    /// The count at which to stop.
    goal: u64,
    queued: bool,
}

pub struct Outbox {
    lanes: Vec<Lane>,
    /// Lanes that may have room, so that no step looks at all of them.
    ready: VecDeque<usize>,
    /// One batch, built once. Its requests point into `sges`.
    requests: Vec<SendRequest>,
    sges: Vec<Sge>,
    per_message: usize,
    depth: u64,
    cq_mod: u64,
    /// Each message differs from the last, so the batch must be rewritten for each post.
    varies: bool,
    checks_results: bool,
    /// Messages on all lanes.
    pub posted: u64,
    pub completed: u64,
    pub completed_bytes: u64,
    goal: u64,
    pub verified_bytes: u64,
}

impl Outbox {
    pub fn new(rig: &Rig) -> Self {
        let plan = &rig.plan;
        let (batch, per_message) = (plan.post_list() as usize, requests_per_message(plan) as usize);
        let cq_mod = u64::from(plan.cq_mod());
        let mut outbox = Self {
            lanes: vec![Lane { next_signal: cq_mod, ..Lane::default() }; rig.qps.len()],
            ready: VecDeque::with_capacity(rig.qps.len()),
            requests: vec![SendRequest::new(0, Op::SEND, &[]); batch * per_message],
            sges: vec![Sge::default(); batch],
            per_message,
            depth: plan.tx_depth().into(),
            cq_mod,
            varies: plan.verify || !plan.is_reliable() || plan.mix.is_some(),
            checks_results: plan.verify && plan.op.fetches(),
            posted: 0,
            completed: 0,
            completed_bytes: 0,
            goal: 0,
            verified_bytes: 0,
        };
        outbox.build(rig, 0, 0, batch);
        outbox
    }

    /// Writes the requests for `count` messages, from number `first` on.
    fn build(&mut self, rig: &Rig, lane: usize, first: u64, count: usize) {
        let Rig { plan, layout, .. } = rig;
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::FENCE, plan.fence);
        for (index, sequence) in (first..).take(count).enumerate() {
            let (source, sink) = (layout.source_of(lane, sequence), layout.sink_of(lane, sequence));
            let size = plan.size_of(sequence);
            flags.set(SendFlags::INLINE, (1..=rig.inline_limit).contains(&size));
            let (op, local, remote) = match plan.op {
                // Messages of every size end at the byte that the other side watches.
                Operation::Write if plan.spins_on_memory() => {
                    let unused = (plan.size - size) as usize;
                    (Op::WRITE, layout.draft + unused, sink + unused)
                }
                // Where messages may be lost, each carries its number.
                Operation::Send if !plan.is_reliable() => (Op::SEND_WITH_IMMEDIATE, source, 0),
                Operation::Write if !plan.is_reliable() => (Op::WRITE_WITH_IMMEDIATE, source, sink),
                Operation::Send => (Op::SEND, source, 0),
                Operation::Write => (Op::WRITE, source, sink),
                Operation::Read => (Op::READ, sink, source),
                Operation::FetchAdd => (Op::FETCH_ADD, sink, Layout::counter(lane)),
                Operation::CompareSwap => (Op::COMPARE_SWAP, sink, Layout::counter(lane)),
            };
            let sge = self.sges.as_mut_ptr().wrapping_add(index);
            // SAFETY: a batch has an entry for each message. No reference is made, so earlier pointers stay valid.
            unsafe { sge.write(rig.memory.region.sge(local, size)) };
            let mut request = SendRequest {
                sges: sge,
                sge_count: (size > 0).into(),
                flags,
                immediate: sequence as u32,
                remote_address: rig.remote_address.wrapping_add(remote as u64),
                remote_key: rig.remote_key,
                operand: if op == Op::FETCH_ADD { 1 } else { sequence + 1 },
                compare: sequence,
                ..SendRequest::new(0, op, &[])
            };
            if let Some(handle) = &rig.address_handle {
                request.address_handle = handle.as_ptr();
                (request.remote_qpn, request.remote_key) = (rig.peers[lane].qpn, rig.peers[lane].qkey);
            }
            self.requests[index * self.per_message] = request;
        }
    }

    /// Whether the first lane's send queue takes another message.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.posted - self.completed < self.depth
    }

    /// Posts message number `sequence` on the first lane, which must have room.
    #[inline]
    pub fn post_one(&mut self, rig: &Rig, sequence: u64) -> Result<()> {
        self.post(rig, 0, sequence, 1)
    }

    #[inline]
    fn post(&mut self, rig: &Rig, index: usize, first: u64, count: usize) -> Result<()> {
        if self.varies {
            self.build(rig, index, first, count);
        }
        let lane = &mut self.lanes[index];
        let (start, end) = (lane.posted, lane.posted + count as u64);
        let first_signal = lane.next_signal;
        let last_request = |messages: u64| (messages - start) as usize * self.per_message - 1;
        while lane.next_signal <= end {
            let request = &mut self.requests[last_request(lane.next_signal)];
            request.flags |= SendFlags::SIGNALED;
            request.id = (index as u64) << COUNT_BITS | lane.next_signal;
            lane.next_signal = next_signal(lane.next_signal, self.cq_mod, lane.goal);
        }
        lane.posted = end;
        self.posted += count as u64;
        // SAFETY: only this thread posts, and the lists, the data and the address handle all outlive the call.
        unsafe { rig.qps[index].post_send(&self.requests[..count * self.per_message]) }?;
        if first_signal <= end {
            let signalled = &mut self.requests[last_request(first_signal)..=last_request(end)];
            signalled.iter_mut().for_each(|request| request.flags.remove(SendFlags::SIGNALED));
        }
        Ok(())
    }

    /// Lets [`Self::pump`] post at most `count` more messages on each lane. The last will be signalled.
    pub fn allow(&mut self, count: u64) {
        self.ready.clear();
        self.ready.extend(0..self.lanes.len());
        for lane in &mut self.lanes {
            lane.goal = lane.posted + count;
            lane.next_signal = lane.next_signal.min(lane.goal.max(lane.posted + 1));
            lane.queued = true;
        }
        self.goal = self.lanes.iter().map(|lane| lane.goal).sum();
    }

    /// Whether all that was allowed has completed.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.completed == self.goal
    }

    /// Fills the send queues of a few lanes, and says whether it posted anything.
    #[inline]
    pub fn pump(&mut self, rig: &Rig) -> Result<bool> {
        const LANES_PER_STEP: usize = 16;
        let before = self.posted;
        for _ in 0..self.ready.len().min(LANES_PER_STEP) {
            let Some(index) = self.ready.pop_front() else { break };
            let lane = &self.lanes[index];
            let wanted = lane.goal.min(lane.completed + self.depth);
            let end = match rig.uses_credits {
                true => wanted.min(rig.memory.word(Layout::credit_in(index)).load(Ordering::Acquire)),
                false => wanted,
            };
            let batch = self.sges.len();
            for first in (lane.posted..end).step_by(batch) {
                self.post(rig, index, first, batch.min((end - first) as usize))?;
            }
            // No completion announces new credit, so a lane that waits for it keeps its turn.
            self.lanes[index].queued = end < wanted;
            if end < wanted {
                self.ready.push_back(index);
            }
        }
        Ok(self.posted != before)
    }

    /// Takes the completion of a signalled request.
    #[inline]
    pub fn complete(&mut self, rig: &Rig, id: u64) -> Result<()> {
        let (index, count) = ((id >> COUNT_BITS) as usize, id & ((1 << COUNT_BITS) - 1));
        let lane = &mut self.lanes[index];
        let earlier = std::mem::replace(&mut lane.completed, count);
        ensure!(earlier < count && count <= lane.posted, "a send completed twice or out of order");
        let bytes = match rig.plan.mix {
            Some(_) => (earlier..count).map(|sequence| u64::from(rig.plan.size_of(sequence))).sum(),
            None => (count - earlier) * u64::from(rig.plan.size),
        };
        self.completed += count - earlier;
        self.completed_bytes += bytes;
        if !lane.queued && lane.posted < lane.goal {
            lane.queued = true;
            self.ready.push_back(index);
        }
        if self.checks_results {
            (earlier..count).try_for_each(|sequence| check_result(rig, index, sequence))?;
            self.verified_bytes += bytes;
        }
        Ok(())
    }
}

/// The count at which to signal after `previous`: `interval` later, or at the goal if that comes first.
#[inline]
fn next_signal(previous: u64, interval: u64, goal: u64) -> u64 {
    if previous < goal { goal.min(previous + interval) } else { previous + interval }
}

fn check_result(rig: &Rig, lane: usize, sequence: u64) -> Result<()> {
    let sink = rig.layout.sink_of(lane, sequence);
    if rig.plan.op == Operation::Read {
        return rig.memory.verify(
            sink,
            rig.layout.source_of(lane, sequence),
            rig.plan.size_of(sequence) as usize,
            sequence,
        );
    }
    // Each atomic raises the counter by one, so it fetches its own number unless one ran twice or never.
    let fetched = rig.memory.word(sink).swap(u64::MAX, Ordering::Acquire);
    ensure!(fetched == sequence, "verification failed: {} number {sequence} fetched {fetched}", rig.plan.op);
    Ok(())
}
