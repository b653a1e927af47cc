//! Queue pair 1, with its buffers: datagrams in, datagrams out.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use crate::device::soft;
use crate::error::{Error, Result};
use crate::types::{
    Access, Address, Completion, CqConfig, Op, QpConfig, QpState, QpType, RecvRequest, SendFlags,
    SendRequest, Sge, Status,
};
use crate::wire::GRH_LEN;
use crate::wire::cm::{MAD_LEN, MANAGEMENT_QKEY, MANAGEMENT_QPN, Mad};

/// Datagrams that can wait in each direction. What does not fit is lost, and repeated later.
const DEPTH: usize = 512;
const SLOT_LEN: usize = GRH_LEN + MAD_LEN;
const MEMORY_LEN: usize = DEPTH * SLOT_LEN;

pub struct Mailbox {
    // In the order in which they must go.
    qp: soft::QueuePair,
    sending: VecDeque<soft::AddressHandle>,
    region: soft::MemoryRegion,
    memory: memmap2::MmapRaw,
    pd: soft::ProtectionDomain,
    send_cq: soft::CompletionQueue,
    recv_cq: soft::CompletionQueue,
    ipv4: bool,
}

impl Mailbox {
    pub fn open(device: &soft::Device) -> Result<Self> {
        let send_cq = device.create_cq(&CqConfig { depth: DEPTH as u32, ..CqConfig::default() })?;
        let (pd, recv_cq) = (device.create_pd(), device.create_management_cq(DEPTH as u32)?);
        let memory = memmap2::MmapMut::map_anon(MEMORY_LEN);
        let memory =
            memmap2::MmapRaw::from(memory.map_err(|e| Error::os("map the connection manager's buffers", e))?);
        // SAFETY: the mapping outlives the region, and is reached only through pointers.
        let region = unsafe { pd.register(memory.as_mut_ptr(), MEMORY_LEN, 0, Access::LOCAL_WRITE, None) }?;
        let config = QpConfig {
            qp_type: QpType::Ud,
            send_depth: DEPTH as u32,
            recv_depth: DEPTH as u32,
            max_inline: MAD_LEN as u32,
            signal_all: true,
            qkey: MANAGEMENT_QKEY,
            ..QpConfig::default()
        };
        let qp = pd.create_management_qp(&config, &send_cq, &recv_cq)?;
        let ipv4 = device.info().gid.ip().is_ipv4();
        let mut mailbox = Self { qp, sending: VecDeque::new(), region, memory, pd, send_cq, recv_cq, ipv4 };
        mailbox.qp.modify(&QpState::Init.into())?;
        (0..DEPTH).try_for_each(|slot| mailbox.post_receive(slot))?;
        mailbox.qp.modify(&QpState::ReadyToReceive.into())?;
        mailbox.qp.modify(&QpState::ReadyToSend.into())?;
        Ok(mailbox)
    }

    /// Readable after [`Self::arm`], once a datagram has arrived.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.recv_cq.event_fd().expect("the queue was created with events")
    }

    /// Call [`Self::receive`] afterwards, for what came before.
    pub fn arm(&self) {
        while self.recv_cq.take_event() == Ok(true) {}
        self.recv_cq.arm_quietly();
    }

    /// Takes one datagram: its source, and `None` if it is no connection management message.
    pub fn receive(&mut self) -> Option<(IpAddr, Option<Mad>)> {
        let completion = poll_one(&mut self.recv_cq)?;
        let slot = completion.id as usize;
        // SAFETY: the slot is inside the mapping, and the device is done with it until it is posted again.
        let bytes = unsafe { self.memory.as_ptr().cast::<[u8; SLOT_LEN]>().add(slot).read() };
        let whole = completion.status == Status::SUCCESS && completion.length as usize == SLOT_LEN;
        if completion.status != Status::FLUSHED {
            let _ = self.post_receive(slot);
        }
        // An IPv4 header fills the second half of the GRH.
        let source = match self.ipv4 {
            true => IpAddr::from(std::array::from_fn::<u8, 4, _>(|i| bytes[32 + i])),
            false => IpAddr::from(std::array::from_fn::<u8, 16, _>(|i| bytes[8 + i])),
        };
        Some((source, Mad::parse(&bytes[GRH_LEN..]).ok().filter(|_| whole)))
    }

    /// Fails, with the reason, if there is no way to `to`.
    pub fn route(&self, to: SocketAddr) -> Result<soft::AddressHandle> {
        self.pd.create_address_handle(&Address {
            udp_port: to.port(),
            ..Address::from(crate::types::Gid::from(to.ip()))
        })
    }

    /// Sends at once. A failure is one more way to lose a datagram.
    pub fn send(&mut self, datagrams: impl IntoIterator<Item = (SocketAddr, Mad)>) {
        if datagrams.into_iter().map(|(to, mad)| self.post(to, &mad)).count() > 0 {
            // Like any wait for the engine, this sends the posts that were held for a batch.
            self.recv_cq.arm_quietly();
        }
    }

    fn post(&mut self, to: SocketAddr, mad: &Mad) {
        let Ok(handle) = self.route(to) else { return };
        let payload = mad.to_bytes();
        let sges = [Sge { address: payload.as_ptr() as u64, length: MAD_LEN as u32, lkey: 0 }];
        let request = SendRequest {
            flags: SendFlags::INLINE,
            remote_qpn: MANAGEMENT_QPN,
            remote_key: MANAGEMENT_QKEY,
            address_handle: handle.as_ptr(),
            ..SendRequest::new(0, Op::SEND, &sges)
        };
        // SAFETY: `&mut self` excludes other posters, the payload is readable, and the handle is kept until it completes.
        if unsafe { self.qp.post_send(&[request]) }.is_ok() {
            self.sending.push_back(handle);
        }
        while poll_one(&mut self.send_cq).is_some() {
            self.sending.pop_front();
        }
    }

    fn post_receive(&mut self, slot: usize) -> Result<()> {
        let sges =
            [Sge { address: (slot * SLOT_LEN) as u64, length: SLOT_LEN as u32, lkey: self.region.key() }];
        // SAFETY: `&mut self` excludes other posters, and the list is readable.
        Ok(unsafe { self.qp.post_recv(&[RecvRequest::new(slot as u64, &sges)]) }?)
    }
}

fn poll_one(cq: &mut soft::CompletionQueue) -> Option<Completion> {
    // SAFETY: only the mailbox polls its queues, under `&mut`.
    unsafe { cq.take_quietly() }
}
