//! Queue pair 1, which carries connection management. Its datagrams wait here for the connection manager.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use core::net::IpAddr;

use super::numbering::TABLE_LEN;
use super::resources::Notify;
use super::{Engine, Host, Path};
use crate::link::Link;
use crate::memory::Span;
use crate::types::Counters;
use crate::wire::cm::{MAD_LEN, MANAGEMENT_QKEY, MANAGEMENT_QPN, Mad};
use crate::wire::{Deth, Headers, Opcode, Position, Psn, Service};

/// Datagrams that can wait. What does not fit is lost, and its sender repeats it.
const DEPTH: usize = 512;

/// What the connection manager has to know.
#[expect(clippy::large_enum_variant, reason = "it is only ever returned")]
pub enum Notice {
    Datagram(IpAddr, Mad),
    /// The peer of the queue pair with this number has gone.
    PeerLost(u32),
}

pub struct Management {
    datagrams: VecDeque<(IpAddr, Mad)>,
    lost: VecDeque<u32>,
    notify: Arc<dyn Notify>,
    next_psn: Psn,
}

fn opcode() -> Opcode {
    Opcode::send(Service::Datagram, Position::Only, false).expect("UD has this opcode")
}

impl Management {
    pub fn on_packet(
        &mut self,
        source: IpAddr,
        headers: &Headers,
        payload: Span<'_>,
        counters: &mut Counters,
    ) {
        counters.packets_received += 1;
        counters.bytes_received += payload.len() as u64;
        let is_whole = headers.bth.opcode == opcode() && payload.len() == MAD_LEN;
        match Mad::parse(payload.copy_start(&mut [0; MAD_LEN])).ok().filter(|_| is_whole) {
            None => counters.dropped_malformed += 1,
            Some(_) if headers.deth.qkey != MANAGEMENT_QKEY => counters.dropped_wrong_key += 1,
            Some(_) if self.datagrams.len() == DEPTH => counters.dropped_no_receive += 1,
            Some(mad) => {
                self.wake();
                self.datagrams.push_back((source, mad));
            }
        }
    }

    pub fn on_peer_lost(&mut self, qpn: u32) {
        if self.lost.len() < TABLE_LEN as usize {
            self.wake();
            self.lost.push_back(qpn);
        }
    }

    fn wake(&self) {
        if self.datagrams.is_empty() && self.lost.is_empty() {
            self.notify.raise();
        }
    }
}

impl<L: Link, H: Host> Engine<L, H> {
    /// Starts to keep notices. `notify` is raised when there is one after [`Self::take_notice`] found none.
    pub fn open_management(&mut self, notify: Arc<dyn Notify>) {
        let (datagrams, lost) = (VecDeque::with_capacity(DEPTH), VecDeque::with_capacity(TABLE_LEN as usize));
        self.scheduler.management = Some(Management { datagrams, lost, notify, next_psn: Psn::new(0) });
    }

    pub fn take_notice(&mut self) -> Option<Notice> {
        let management = self.scheduler.management.as_mut()?;
        let datagram = management.datagrams.pop_front().map(|(source, mad)| Notice::Datagram(source, mad));
        datagram.or_else(|| management.lost.pop_front().map(Notice::PeerLost))
    }

    /// Sends at once. A link with no room is one more way to lose a datagram.
    pub fn send_management(&mut self, path: &Path, mad: &Mad) {
        let Some(management) = &mut self.scheduler.management else { return };
        let mut headers = Headers::new(opcode(), MANAGEMENT_QPN, management.next_psn);
        headers.deth = Deth { qkey: MANAGEMENT_QKEY, source_qp: MANAGEMENT_QPN };
        management.next_psn += 1;
        let fill = |packet: &mut [u8]| headers.write(packet, MAD_LEN).copy_from_slice(&mad.to_bytes());
        if self.link.send(&path.route, path.traffic_class, headers.packet_len(MAD_LEN), fill) {
            self.scheduler.counters.packets_sent += 1;
            self.scheduler.counters.bytes_sent += MAD_LEN as u64;
        }
        self.settle();
    }
}
