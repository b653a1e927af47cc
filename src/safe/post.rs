//! Turns safe requests into raw ones, on the stack and a batch at a time.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{ptr, slice};

use super::domain::{Domain, Retained};
use super::region::Piece;
use super::request::{Data, Receive, Request};
use crate::error::{Error, PostError, Result};
use crate::types::{RecvRequest, SendRequest, Sge};

const BATCH_REQUESTS: usize = 64;
const BATCH_SGES: usize = 256;
/// The longest answer to a READ or atomic that a driver may copy while polling.
const SHORT_FETCH: u32 = 64;

pub(super) type Posted = std::result::Result<(), PostError>;

/// What requests are checked against before they reach a queue. It must outlive that queue.
#[derive(Clone)]
pub(super) struct Gate {
    domain: Arc<Domain>,
    retainer: Option<Arc<Retained>>,
}

impl Gate {
    pub fn new(domain: &Arc<Domain>) -> Self {
        Self { domain: domain.clone(), retainer: domain.retainer() }
    }

    /// Passes `submit` requests whose lists, inline data and address handles are valid until it returns.
    #[inline]
    pub fn send(
        &self,
        requests: &[Request<'_>],
        datagrams: bool,
        submit: impl Fn(&[SendRequest]) -> Posted,
    ) -> Posted {
        let entries = |request: &Request<'_>| match &request.data {
            Data::Registered(pieces) => pieces.as_slice().len(),
            Data::Inline(_) => 1,
            Data::InlineList(slices) => slices.len(),
        };
        lower_all(
            requests,
            entries,
            #[inline(always)]
            |request, list| self.lower_send(request, datagrams, list),
            submit,
        )
    }

    /// Passes `submit` receives whose lists are valid until it returns.
    #[inline]
    pub fn receive(&self, receives: &[Receive<'_>], submit: impl Fn(&[RecvRequest]) -> Posted) -> Posted {
        let lower = |receive: &Receive<'_>, list: &mut [MaybeUninit<Sge>]| {
            let pieces = receive.into.as_slice();
            self.claim(pieces.iter())?;
            Ok(RecvRequest::new(receive.id, fill(list, pieces, |piece| piece.sge)))
        };
        lower_all(receives, |receive| receive.into.as_slice().len(), lower, submit)
    }

    #[inline(always)]
    fn lower_send(
        &self,
        request: &Request<'_>,
        datagrams: bool,
        list: &mut [MaybeUninit<Sge>],
    ) -> Result<SendRequest> {
        let sges = match &request.data {
            Data::Registered(pieces) => {
                if request.op.fetches() {
                    self.claim(pieces.as_slice().iter().filter(|piece| piece.sge.length <= SHORT_FETCH))?;
                }
                fill(list, pieces.as_slice(), |piece| piece.sge)
            }
            Data::Inline(bytes) => fill(list, slice::from_ref(bytes), inline_sge),
            Data::InlineList(slices) => fill(list, slices, inline_sge),
        };
        let (remote_key, remote_qpn, address_handle) = match request.destination {
            None if !datagrams => (request.remote.key, 0, ptr::null()),
            None => {
                return Err(Error::invalid(
                    "a request on a UD queue pair needs a destination; add `.to(..)`",
                ));
            }
            Some(_) if !datagrams || !request.op.is_send() => {
                return Err(Error::invalid("only a SEND on a UD queue pair takes a destination"));
            }
            Some(to) if !Arc::ptr_eq(&to.handle.domain, &self.domain) => {
                return Err(Error::invalid(
                    "the address handle is in another protection domain than the queue pair",
                ));
            }
            Some(to) => (to.qkey, to.qpn, to.handle.raw.as_ptr()),
        };
        Ok(SendRequest {
            flags: request.flags,
            immediate: request.immediate,
            remote_address: request.remote.address,
            remote_key,
            remote_qpn,
            operand: request.operand,
            compare: request.compare,
            address_handle,
            ..SendRequest::new(request.id, request.op, sges)
        })
    }

    #[inline]
    fn claim<'a>(&self, mut targets: impl Iterator<Item = &'a Piece<'a>>) -> Result<()> {
        match &self.retainer {
            None => Ok(()),
            Some(queue) => targets.try_for_each(|piece| piece.region.claim(&self.domain, queue)),
        }
    }
}

#[inline]
fn inline_sge(bytes: &&[u8]) -> Sge {
    // Drivers add lengths up as `int`. Cut to this one, a slice is still past every limit and cannot wrap the sum.
    const TOO_LONG: usize = i32::MAX as usize / BATCH_SGES;
    Sge { address: bytes.as_ptr() as u64, length: bytes.len().min(TOO_LONG) as u32, lkey: 0 }
}

#[inline]
fn fill<'a, T>(list: &'a mut [MaybeUninit<Sge>], items: &[T], sge: impl Fn(&T) -> Sge) -> &'a [Sge] {
    let list = &mut list[..items.len()];
    list.iter_mut().zip(items).for_each(|(slot, item)| _ = slot.write(sge(item)));
    // SAFETY: every entry has just been written.
    unsafe { slice::from_raw_parts(list.as_ptr().cast(), list.len()) }
}

/// Most calls bring one item with one entry, which needs no batch.
#[inline(always)]
fn lower_all<T, Raw>(
    items: &[T],
    entries: impl Fn(&T) -> usize,
    lower: impl Fn(&T, &mut [MaybeUninit<Sge>]) -> Result<Raw>,
    submit: impl Fn(&[Raw]) -> Posted,
) -> Posted {
    match items {
        [item] if entries(item) == 1 => {
            let mut list = [MaybeUninit::uninit()];
            submit(&[lower(item, &mut list).map_err(|error| PostError { posted: 0, error })?])
        }
        _ => in_batches(items, entries, lower, submit),
    }
}

#[inline(never)]
fn in_batches<T, Raw>(
    items: &[T],
    entries: impl Fn(&T) -> usize,
    lower: impl Fn(&T, &mut [MaybeUninit<Sge>]) -> Result<Raw>,
    submit: impl Fn(&[Raw]) -> Posted,
) -> Posted {
    let mut sges = [MaybeUninit::uninit(); BATCH_SGES];
    let mut batch = [const { MaybeUninit::uninit() }; BATCH_REQUESTS];
    let mut posted = 0;
    while posted < items.len() {
        let (mut room, mut count) = (&mut sges[..], 0);
        let filled = items[posted..].iter().zip(&mut batch).try_for_each(|(item, slot)| {
            let Some(list) = room.split_off_mut(..entries(item)) else {
                // The next batch takes it, unless it fills one alone.
                return Err(
                    (count == 0).then(|| Error::invalid("the request's list is longer than max_sges"))
                );
            };
            slot.write(lower(item, list).map_err(Some)?);
            count += 1;
            Ok(())
        });
        // SAFETY: that many have just been written.
        let ready = unsafe { slice::from_raw_parts(batch.as_ptr().cast::<Raw>(), count) };
        submit(ready).map_err(|failure| PostError { posted: posted + failure.posted, ..failure })?;
        posted += count;
        if let Err(Some(error)) = filled {
            return Err(PostError { posted, error });
        }
    }
    Ok(())
}
