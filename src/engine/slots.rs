//! What the send and receive rings hold.

use crate::transport::host::{Receive, Work};
use crate::types::Sge;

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
