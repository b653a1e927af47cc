//! Checking the program's requests and copying them into rings.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::{ptr, slice};

use super::shortcuts::Shortcuts;
use crate::engine::numbering;
use crate::engine::{Path, PostedReceive, PostedSend, SGE_LEN, write_list};
use crate::error::{Error, PostError, Result};
use crate::link::Control;
use crate::queue::{Consumer, Producer, ring};
use crate::transport::MAX_MESSAGE;
use crate::transport::host::{Receive, Work};
use crate::types::{Op, QpConfig, QpType, RecvRequest, SendFlags, SendRequest, Sge, Status};

/// The end of a ring in a shared handle. The raw API's callers promise to use it from one thread at a time.
pub struct OneAtATime<T>(UnsafeCell<T>);

// SAFETY: `get` is the only way in, and its callers exclude each other.
unsafe impl<T: Send> Sync for OneAtATime<T> {}

impl<T> OneAtATime<T> {
    pub fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    /// No other borrow from this call may be alive.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn get(&self) -> &mut T {
        // SAFETY: the caller excludes other borrows.
        unsafe { &mut *self.0.get() }
    }
}

/// What an address handle points to.
pub struct Destination {
    pub path: Path,
    pub port_follows_qpn: bool,
    /// If it is on this host, and the device shares memory.
    pub nearby: Option<Arc<dyn Control>>,
    /// Identifies the device that it was made for.
    pub device: usize,
}

/// The program's end of a send queue.
pub struct SendQueue {
    requests: Producer<PostedSend>,
    /// UD only: each request's path, at the same index.
    paths: Option<Box<(Producer<Path>, Shortcuts)>>,
    qp_type: QpType,
    max_sges: u32,
    max_inline: u32,
    mtu: u32,
    forced_flags: SendFlags,
    device: usize,
}

impl SendQueue {
    pub fn new(
        config: &QpConfig,
        mtu: u32,
        device: usize,
    ) -> Result<(Self, Consumer<PostedSend>, Option<Consumer<Path>>)> {
        let short = || Error::out_of_memory("the send queue");
        let tail_len = (config.max_send_sges as usize * SGE_LEN).max(config.max_inline as usize);
        let (requests, posted) = ring(config.send_depth, tail_len).ok_or_else(short)?;
        let paths = (config.qp_type == QpType::Ud).then(|| ring(config.send_depth, 0).ok_or_else(short));
        let (paths, posted_paths) = paths.transpose()?.unzip();
        let forced_flags = if config.signal_all { SendFlags::SIGNALED } else { SendFlags::empty() };
        let (qp_type, max_sges, max_inline) = (config.qp_type, config.max_send_sges, config.max_inline);
        Ok((
            Self {
                requests,
                paths: paths.map(|paths| Box::new((paths, Shortcuts::default()))),
                qp_type,
                max_sges,
                max_inline,
                mtu,
                forced_flags,
                device,
            },
            posted,
            posted_paths,
        ))
    }

    pub fn room(&mut self) -> u32 {
        self.requests.room()
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.requests.has_room()
    }

    /// Fails if posting all of `requests` would.
    ///
    /// # Safety
    /// As for [`Self::post`].
    pub unsafe fn check_all(&mut self, requests: &[SendRequest]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        requests.iter().try_for_each(|request| unsafe { self.admit(request) }.map(drop))?;
        if requests.len() <= self.requests.room() as usize { Ok(()) } else { Err(full()) }
    }

    /// A request's list, its length and, for UD, its path, if it is one that this queue can take.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    unsafe fn admit<'a>(
        &self,
        request: &'a SendRequest,
    ) -> Result<(&'a [Sge], u64, Option<&'a Destination>)> {
        if request.sge_count > self.max_sges {
            return Err(Error::invalid("the request's list is longer than the queue pair's max_send_sges"));
        }
        // SAFETY: the caller vouches for the list.
        let (sges, length) = unsafe { list(request.sges, request.sge_count) }?;
        self.check(request, sges, length)?;
        if self.paths.is_none() {
            return Ok((sges, length, None));
        }
        // SAFETY: the caller vouches for the handle.
        let destination = unsafe { request.address_handle.cast::<Destination>().as_ref() };
        Ok((sges, length, Some(self.check_destination(destination, length)?)))
    }

    /// Posts one request, and returns its length.
    ///
    /// # Safety
    /// Its list must be readable, its inline data too, and its address handle null or alive.
    #[inline(always)]
    pub unsafe fn post(&mut self, request: &SendRequest) -> Result<u32> {
        let inline = request.flags.contains(SendFlags::INLINE);
        // SAFETY: the caller's promise is the same.
        let (sges, length, destination) = unsafe { self.admit(request) }?;
        if !self.requests.has_room() {
            return Err(full());
        }
        if let Some(destination) = destination {
            self.post_path(destination, request.remote_qpn);
        }
        let work = Work {
            id: request.id,
            op: request.op,
            flags: request.flags | self.forced_flags,
            length: length as u32,
            immediate: request.immediate,
            remote_address: request.remote_address,
            remote_key: request.remote_key,
            remote_qpn: request.remote_qpn,
            operand: request.operand,
            compare: request.compare,
        };
        self.requests.push_with(PostedSend { work, sge_count: request.sge_count }, |mut tail| {
            if !inline {
                return write_list(tail, sges);
            }
            for sge in sges {
                let (part, rest) = tail.split_at_mut(sge.length as usize);
                // SAFETY: the caller vouches for inline data, and `check` has ruled out null.
                unsafe {
                    crate::memory::Span::new(ptr::with_exposed_provenance(sge.address as usize), part.len())
                }
                .copy_to(part);
                tail = rest;
            }
        });
        Ok(work.length)
    }

    #[inline(always)]
    fn check(&self, request: &SendRequest, sges: &[Sge], length: u64) -> Result<()> {
        let (op, inline) = (request.op, request.flags.contains(SendFlags::INLINE));
        let fault = if op.0 > Op::FETCH_ADD.0
            && let Some(fault) = self.fault_of_rare(request)
        {
            fault
        } else if !SendFlags::all().contains(request.flags) {
            "the request's flags hold an unknown bit"
        } else if self.qp_type == QpType::Ud && !op.is_send() {
            "a UD queue pair takes only SENDs; use RC or UC for WRITE, and RC for READ and atomics"
        } else if self.qp_type == QpType::Uc && op.fetches() {
            "a UC queue pair takes only SENDs and WRITEs; use RC for READ and atomics"
        } else if op.is_atomic() && length != 8 {
            "an atomic needs exactly 8 bytes of local memory for its result"
        } else if length > MAX_MESSAGE.into() {
            return Err(Error::new(
                libc::EMSGSIZE,
                "the message is longer than max_message, which is 1 GiB; split it",
            ));
        } else if !inline {
            return Ok(());
        } else if op.fetches() {
            "READs and atomics cannot be inline, since they write to local memory"
        } else if length > self.max_inline.into() {
            "the inline data is longer than the queue pair's max_inline; raise that, or send from a region"
        } else if sges.iter().any(|sge| sge.address == 0 && sge.length != 0) {
            "the inline data is at a null pointer"
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }

    /// What is wrong with a request that is no plain SEND, WRITE, READ or atomic.
    #[cold]
    fn fault_of_rare(&self, request: &SendRequest) -> Option<&'static str> {
        match request.op {
            Op::SEND_WITH_INVALIDATE | Op::ATOMIC_WRITE if self.qp_type != QpType::Rc => {
                Some("SEND with invalidate and ATOMIC WRITE need an RC queue pair")
            }
            Op::SEND_WITH_INVALIDATE => None,
            Op::ATOMIC_WRITE | Op::BIND_WINDOW | Op::LOCAL_INVALIDATE => (request.sge_count != 0)
                .then_some("ATOMIC WRITE, binding and invalidating take no list; set sge_count to 0"),
            _ => Some("the request's operation is unknown"),
        }
    }

    /// Posts a request that only completes with `status`.
    pub fn post_failure(&mut self, id: u64, status: Status) -> Result<()> {
        if !self.requests.has_room() {
            return Err(full());
        }
        self.paths.as_mut().map(|paths| paths.0.push(Path::NOWHERE));
        let work = Work { id, op: Op::FAILURE, operand: status.0.into(), ..Work::default() };
        self.requests.push_with(PostedSend { work, sge_count: 0 }, |_| ());
        Ok(())
    }

    fn check_destination<'a>(
        &self,
        destination: Option<&'a Destination>,
        length: u64,
    ) -> Result<&'a Destination> {
        let Some(destination) = destination.filter(|destination| destination.device == self.device) else {
            return Err(Error::invalid("a UD send needs an address handle of its own device"));
        };
        if length > self.mtu.min(destination.path.route.mtu).into() {
            return Err(Error::new(
                libc::EMSGSIZE,
                "a UD message must fit the path MTU; split it, or use RC or UC",
            ));
        }
        Ok(destination)
    }

    fn post_path(&mut self, destination: &Destination, qpn: u32) {
        let mut path = destination.path;
        if let Some(port) = numbering::port_of(qpn).filter(|_| destination.port_follows_qpn) {
            path.route.peer.set_port(port);
        }
        let Some((paths, shortcuts)) = self.paths.as_deref_mut() else { return };
        if let Some(control) = &destination.nearby {
            path.route = shortcuts.find(&**control, path.route);
        }
        // The engine frees a path before its request, so there is room.
        paths.push(path);
    }
}

fn full() -> Error {
    Error::new(
        libc::ENOMEM,
        "the send queue is full; poll for completions (signalling some requests), or raise send_depth",
    )
}

/// The program's end of a receive queue.
pub struct RecvQueue {
    requests: OneAtATime<Producer<PostedReceive>>,
    max_sges: u32,
}

impl RecvQueue {
    pub fn new(depth: u32, max_sges: u32) -> Result<(Self, Consumer<PostedReceive>)> {
        let (requests, posted) = ring(depth, max_sges as usize * SGE_LEN)
            .ok_or_else(|| Error::out_of_memory("the receive queue"))?;
        Ok((Self { requests: OneAtATime::new(requests), max_sges }, posted))
    }

    /// # Safety
    /// No other thread may be posting to this queue, and each request's list must be readable.
    #[inline(always)]
    pub unsafe fn post(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the caller is the only poster.
        let ring = unsafe { self.requests.get() };
        let mut post_one = |request: &RecvRequest| {
            if request.sge_count > self.max_sges {
                return Err(Error::invalid(
                    "the receive's list is longer than the max_recv_sges that its queue has",
                ));
            }
            if request.reserved != 0 {
                return Err(Error::invalid(
                    "the receive's reserved field is not zero; zero the struct before filling it",
                ));
            }
            // SAFETY: the caller vouches for the list.
            let (sges, length) = unsafe { list(request.sges, request.sge_count) }?;
            let receive = Receive { id: request.id, capacity: length.try_into().unwrap_or(u32::MAX) };
            match ring.push_with(PostedReceive { receive, sge_count: request.sge_count }, |tail| {
                write_list(tail, sges)
            }) {
                true => Ok(()),
                false => Err(Error::new(
                    libc::ENOMEM,
                    "the receive queue is full; post fewer, or raise recv_depth (or a shared queue's depth)",
                )),
            }
        };
        requests
            .iter()
            .enumerate()
            .try_for_each(|(posted, request)| post_one(request).map_err(|error| PostError { posted, error }))
    }
}

/// A request's list, and the bytes that it covers.
///
/// # Safety
/// `sges` must be null, or point to `count` entries that stay readable for `'a`.
#[inline]
unsafe fn list<'a>(sges: *const Sge, count: u32) -> Result<(&'a [Sge], u64)> {
    if count == 0 {
        return Ok((&[], 0));
    }
    if sges.is_null() {
        return Err(Error::invalid("the request's list is a null pointer, and its count is not zero"));
    }
    // SAFETY: the caller vouches for it.
    let sges = unsafe { slice::from_raw_parts(sges, count as usize) };
    Ok((sges, sges.iter().map(|sge| u64::from(sge.length)).sum()))
}
