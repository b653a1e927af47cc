//! The engine's record of one queue pair, and what its rings hold.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use super::resources::Receives;
use crate::link::Route;
use crate::queue::Consumer;
use crate::transport::host::{Receive, Work};
use crate::transport::{self, Load};
use crate::types::{Address, Sge};

/// Bytes that a list entry takes in a slot's tail.
pub const SGE_LEN: usize = size_of::<Sge>();

/// A send queue's slot. Its tail holds the list, or the inline data.
#[derive(Clone, Copy)]
pub struct PostedSend {
    pub work: Work,
    pub sge_count: u32,
}

/// A receive queue's slot. Its tail holds the list.
#[derive(Clone, Copy)]
pub struct PostedReceive {
    pub receive: Receive,
    pub sge_count: u32,
}

#[inline]
pub fn write_list(tail: &mut [u8], sges: &[Sge]) {
    for (entry, sge) in tail.as_chunks_mut::<SGE_LEN>().0.iter_mut().zip(sges) {
        *entry = (u128::from(sge.address) | u128::from(sge.length) << 64 | u128::from(sge.lkey) << 96)
            .to_ne_bytes();
    }
}

#[inline]
pub fn read_list(tail: &[u8], count: u32) -> impl Iterator<Item = Sge> {
    tail.as_chunks::<SGE_LEN>().0.iter().take(count as usize).map(|&entry| {
        let bits = u128::from_ne_bytes(entry);
        Sge { address: bits as u64, length: (bits >> 64) as u32, lkey: (bits >> 96) as u32 }
    })
}

/// Where packets go, and in which class.
#[derive(Clone, Copy)]
pub struct Path {
    pub route: Route,
    pub traffic_class: u8,
}

pub enum ReceiveSource {
    Own(Receives),
    Shared(usize),
}

/// The list of the receive that is being filled. It is copied out, because a shared ring moves on meanwhile.
pub struct TakenList {
    pub tail: Box<[u8]>,
    pub sge_count: u32,
    pub domain: u64,
}

/// The engine's ends of a queue pair's rings, and what it is tied to.
pub struct Ends {
    pub(super) sends: Consumer<PostedSend>,
    /// UD only: each request's path, at the same index.
    pub(super) paths: Option<Box<Consumer<Path>>>,
    pub(super) receives: ReceiveSource,
    pub(super) taken: TakenList,
    pub(super) send_cq: usize,
    pub(super) recv_cq: usize,
    pub(super) domain: u64,
    pub(super) context: u64,
    pub(super) qpn: u32,
    /// Once RC or UC is connected.
    pub(super) path: Option<Path>,
}

impl Ends {
    pub fn new(
        sends: Consumer<PostedSend>,
        paths: Option<Consumer<Path>>,
        receives: ReceiveSource,
        max_recv_sges: u32,
        [send_cq, recv_cq]: [usize; 2],
        domain: u64,
        context: u64,
    ) -> Self {
        let taken =
            TakenList { tail: vec![0; max_recv_sges as usize * SGE_LEN].into(), sge_count: 0, domain };
        Self {
            sends,
            paths: paths.map(Box::new),
            receives,
            taken,
            send_cq,
            recv_cq,
            domain,
            context,
            qpn: 0,
            path: None,
        }
    }

    /// Frees the oldest send request's slot.
    #[inline]
    pub(super) fn pop_send(&mut self) -> bool {
        if let Some(paths) = &mut self.paths {
            paths.pop();
        }
        self.sends.pop().is_some()
    }
}

/// Which of the scheduler's lists a queue pair is on.
#[derive(Default)]
pub struct Standing {
    pub active: bool,
    pub stalled: bool,
    pub share: Option<Share>,
}

/// An RC queue pair's part in what is in flight to its peer.
pub struct Share {
    pub peer: usize,
    pub counted: Load,
    pub waiting: bool,
    /// It has waited, and its turn has come.
    pub granted: bool,
}

pub struct Pair {
    pub transport: transport::QueuePair,
    pub ends: Ends,
    pub standing: Standing,
    /// The handle's copy of the state.
    pub published_state: Arc<AtomicU8>,
    /// The peer's address and first PSN, as they were given.
    pub connected_to: Option<(Address, u32)>,
}
