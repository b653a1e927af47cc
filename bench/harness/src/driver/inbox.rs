//! The responder's half of a flow: counts and checks what arrives, and posts receives again in batches.

use std::sync::atomic::Ordering;

use adverb::{Completion, Op, RecvRequest, SendFlags, SendRequest, Sge};
use anyhow::{Result, ensure};

use super::layout::Layout;
use super::plan::Operation;
use super::rig::Rig;

/// Marks the id of a WRITE that grants credit. The rest is its lane.
pub const CREDIT: u64 = 1 << 63;

struct Lane {
    received: u64,
    /// Receives that have completed, and wait to be posted again.
    spent: Vec<RecvRequest>,
    /// Receives ever posted.
    posted: u64,
    /// How many of them the sender has been told of.
    granted: u64,
    granting: bool,
}

pub struct Inbox {
    lanes: Vec<Lane>,
    /// Each queue pair's number with its lane, sorted.
    lane_by_qpn: Vec<(u32, usize)>,
    /// Each receive's buffer. A receive's id is its index.
    buffers: Vec<Sge>,
    sge_count: u32,
    batch: usize,
    /// Each arrival is the empty SEND that follows a WRITE.
    announced: bool,
    /// Messages on all lanes.
    pub received: u64,
    pub received_bytes: u64,
    /// The number of the last one.
    pub last_sequence: u64,
    pub verified_bytes: u64,
}

impl Inbox {
    /// Posts every receive, if `receives`.
    pub fn new(rig: &Rig, receives: bool) -> Result<Self> {
        let Rig { plan, layout, .. } = rig;
        let depth = if receives { plan.rx_depth() as usize } else { 0 };
        let announced = plan.op == Operation::Write && plan.is_reliable();
        let length = if announced { 0 } else { plan.size + layout.header as u32 };
        let buffer =
            |id: usize| rig.memory.region.sge(layout.sink_of(id / depth, (id % depth) as u64), length);
        let mut lane_by_qpn: Vec<_> = rig.qps.iter().map(|qp| qp.qpn()).zip(0..).collect();
        lane_by_qpn.sort_unstable();
        let mut inbox = Self {
            lanes: Vec::new(),
            lane_by_qpn,
            buffers: (0..depth * rig.qps.len()).map(buffer).collect(),
            sge_count: (plan.op == Operation::Send && length > 0).into(),
            batch: (depth / 8).clamp(1, 64),
            announced,
            received: 0,
            received_bytes: 0,
            last_sequence: 0,
            verified_bytes: 0,
        };
        for index in 0..rig.qps.len() {
            let spent = (index * depth..).take(depth).map(|id| inbox.request(id as u64)).collect();
            inbox.lanes.push(Lane { received: 0, spent, posted: 0, granted: 0, granting: false });
            inbox.repost(rig, index)?;
        }
        Ok(inbox)
    }

    #[inline]
    fn request(&self, id: u64) -> RecvRequest {
        RecvRequest { id, sges: &self.buffers[id as usize], sge_count: self.sge_count, reserved: 0 }
    }

    /// Takes the completion of a receive.
    #[inline]
    pub fn arrive(&mut self, rig: &Rig, completion: &Completion) -> Result<()> {
        let index = match self.lane_by_qpn[..] {
            [_] => 0,
            ref all => all[all.partition_point(|&(qpn, _)| qpn < completion.qpn)].1,
        };
        let request = self.request(completion.id);
        let lane = &mut self.lanes[index];
        self.last_sequence = if rig.plan.is_reliable() { lane.received } else { completion.immediate.into() };
        lane.received += 1;
        lane.spent.push(request);
        let full = lane.spent.len() >= self.batch;
        self.received += 1;
        let size = rig.plan.size_of(self.last_sequence);
        self.received_bytes += u64::from(size);
        let length = if self.announced { 0 } else { size + rig.layout.header as u32 };
        ensure!(
            completion.length == length,
            "message {} arrived with {} bytes instead of {length}",
            self.last_sequence,
            completion.length
        );
        if rig.plan.verify {
            self.verify(rig, index, completion.id as usize)?;
        }
        if full { self.repost(rig, index) } else { Ok(()) }
    }

    fn verify(&mut self, rig: &Rig, lane: usize, id: usize) -> Result<()> {
        let (layout, sequence) = (&rig.layout, self.last_sequence);
        let got = match rig.plan.op {
            Operation::Write => layout.sink_of(lane, sequence),
            _ => (self.buffers[id].address - rig.memory.region.address()) as usize + layout.header,
        };
        let size = rig.plan.size_of(sequence);
        self.verified_bytes += u64::from(size);
        rig.memory.verify(got, layout.source_of(lane, sequence), size as usize, sequence)
    }

    /// Posts a lane's spent receives again.
    #[inline]
    pub fn repost(&mut self, rig: &Rig, index: usize) -> Result<()> {
        let lane = &mut self.lanes[index];
        if lane.spent.is_empty() {
            return Ok(());
        }
        // SAFETY: only this thread posts, and each list is an entry of `buffers`, which never changes.
        unsafe {
            match &rig.srq {
                Some(srq) => srq.post_recv(&lane.spent),
                None => rig.qps[index].post_recv(&lane.spent),
            }
        }?;
        // The first credit is known to both sides, since iWARP does not let a server speak first.
        let first = lane.posted == 0;
        lane.posted += lane.spent.len() as u64;
        lane.spent.clear();
        if first {
            lane.granted = lane.posted;
        }
        if rig.uses_credits { self.grant(rig, index) } else { Ok(()) }
    }

    /// Takes the completion of a WRITE that granted credit.
    pub fn granted(&mut self, rig: &Rig, id: u64) -> Result<()> {
        let index = (id & !CREDIT) as usize;
        self.lanes[index].granting = false;
        self.grant(rig, index)
    }

    /// Tells the sender how many receives have been posted, with one WRITE in flight at most.
    fn grant(&mut self, rig: &Rig, index: usize) -> Result<()> {
        let lane = &mut self.lanes[index];
        if lane.granting || lane.granted == lane.posted {
            return Ok(());
        }
        (lane.granting, lane.granted) = (true, lane.posted);
        rig.memory.word(Layout::credit_out(index)).store(lane.posted, Ordering::Release);
        let sge = [rig.memory.region.sge(Layout::credit_out(index), 8)];
        let request = SendRequest {
            flags: SendFlags::SIGNALED,
            remote_address: rig.remote_address.wrapping_add(Layout::credit_in(index) as u64),
            remote_key: rig.remote_key,
            ..SendRequest::new(CREDIT | index as u64, Op::WRITE, &sge)
        };
        // SAFETY: only this thread posts, and the list outlives the call.
        Ok(unsafe { rig.qps[index].post_send(&[request]) }?)
    }
}
