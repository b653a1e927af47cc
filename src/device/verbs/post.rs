//! The posting path: each request is checked, rewritten on the stack as a work request, and given to the provider.
//!
//! The checks cover what providers would follow into a crash, or answer with a misleading errno. They are
//! folded into tables, and only a refusal works out which of them it was.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};

use rdma_sys::*;

use crate::device::port::Fabric;
use crate::error::{Error, PostError};
use crate::types::{Capabilities, Op, QpConfig, QpType, RecvRequest, SendFlags, SendRequest, Sge};

/// Requests handed over in one call, and so behind one doorbell.
const CHAIN: usize = 64;
const OPERATIONS: usize = Op::FETCH_ADD.0 as usize + 1;

type Provider<Queue, Work> = unsafe extern "C" fn(*mut Queue, *mut Work, *mut *mut Work) -> c_int;

/// One kind of queue to post to.
pub trait Poster {
    type Queue;
    type Request;
    type Work;

    fn provider(&self) -> Provider<Self::Queue, Self::Work>;

    /// Writes `request` to `work`, in front of `next`. Returns false if it must be refused.
    ///
    /// # Safety
    /// `work` must be writable, and the request's list readable unless it is null.
    unsafe fn translate(&self, request: &Self::Request, work: *mut Self::Work, next: *mut Self::Work)
    -> bool;

    /// Makes `work` the last of its chain.
    ///
    /// # Safety
    /// `work` must be writable.
    unsafe fn end_chain(work: *mut Self::Work);

    /// Why `translate` refused `request`.
    fn refusal(&self, request: &Self::Request) -> Error;

    /// What a full queue is reported with.
    const FULL: &'static str;
}

/// Posts `requests` in order.
///
/// # Safety
/// `queue` must be the live queue that `poster` was made for, and all that the requests point to must be valid.
#[inline]
pub unsafe fn post<P: Poster>(
    poster: &P,
    queue: *mut P::Queue,
    requests: &[P::Request],
) -> Result<(), PostError> {
    // SAFETY: the caller's promise.
    unsafe {
        let [request] = requests else { return post_chains(poster, queue, requests) };
        match try_post(poster, || queue, request) {
            Some(outcome) => outcome.map_err(|declined| PostError { posted: 0, error: declined.into() }),
            None => Err(PostError { posted: 0, error: poster.refusal(request) }),
        }
    }
}

/// Posts one request. `None` if it must be refused, and the provider has not seen it.
///
/// # Safety
/// As for [`post`].
#[inline(always)]
pub unsafe fn try_post<P: Poster>(
    poster: &P,
    queue: impl FnOnce() -> *mut P::Queue,
    request: &P::Request,
) -> Option<Result<(), Declined>> {
    let (mut work, mut bad) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the caller's promise, and the work request outlives the provider's call.
    unsafe {
        poster.translate(request, work.as_mut_ptr(), null_mut()).then(|| {
            match poster.provider()(queue(), work.as_mut_ptr(), bad.as_mut_ptr()) {
                0 => Ok(()),
                code => Err(Declined { code, full: &P::FULL }),
            }
        })
    }
}

/// Apart from [`post`], so that a lone request does not pay for this one's stack frame.
#[inline(never)]
unsafe fn post_chains<P: Poster>(
    poster: &P,
    queue: *mut P::Queue,
    requests: &[P::Request],
) -> Result<(), PostError> {
    let mut chain = MaybeUninit::<[P::Work; CHAIN]>::uninit();
    let (first, mut posted) = (chain.as_mut_ptr().cast::<P::Work>(), 0);
    for part in requests.chunks(CHAIN) {
        // SAFETY: the caller's promise, and a part is no longer than the chain.
        unsafe {
            let translate = |(i, request)| poster.translate(request, first.add(i), first.add(i + 1));
            let valid = part.iter().enumerate().take_while(|&entry| translate(entry)).count();
            if valid > 0 {
                P::end_chain(first.add(valid - 1));
                let mut bad = first;
                let code = poster.provider()(queue, first, &mut bad);
                if code != 0 {
                    // A provider whose doorbell failed names no request, and has queued them all.
                    posted += if bad.is_null() { valid } else { bad.offset_from_unsigned(first) };
                    return Err(PostError { posted, error: Declined { code, full: &P::FULL }.into() });
                }
            }
            posted += valid;
            if let Some(request) = part.get(valid) {
                return Err(PostError { posted, error: poster.refusal(request) });
            }
        }
    }
    Ok(())
}

/// A provider's refusal. It fits two registers.
pub struct Declined {
    code: c_int,
    full: &'static &'static str,
}

impl From<Declined> for Error {
    #[cold]
    fn from(Declined { code, full }: Declined) -> Self {
        // Soft-iWARP negates its errno.
        match code.saturating_abs() {
            libc::ENOMEM => Self::new(libc::ENOMEM, *full),
            errno => Self::new(
                errno,
                "the device refused the request: check the queue pair's state, and that an atomic's address is 8-byte aligned",
            ),
        }
    }
}

/// Posts to a send queue.
pub struct Sender {
    provider: Provider<ibv_qp, ibv_send_wr>,
    /// By operation, one more than the entries that its list may have, and 0 if it is refused.
    list_limits: [u32; OPERATIONS],
    /// `OPERATIONS` while the queue pair takes sends, and otherwise 0: the operation's check then covers the state.
    operations: AtomicU32,
    max_inline: u32,
    /// Operations below this need only an address and a key. On UD there are none.
    plain_operations: u32,
    capabilities: Capabilities,
}

impl Sender {
    pub fn new(
        provider: Option<Provider<ibv_qp, ibv_send_wr>>,
        granted: &QpConfig,
        capabilities: Capabilities,
        max_read_sges: u32,
    ) -> Self {
        let list_limits = std::array::from_fn(|op| {
            let op = Op(op as u32);
            let suits = op.is_send()
                || granted.qp_type == QpType::Rc
                || granted.qp_type == QpType::Uc && !op.fetches();
            match op {
                _ if !suits || lacking(op, capabilities).is_some() => 0,
                Op::READ => granted.max_send_sges.min(max_read_sges) + 1,
                _ => granted.max_send_sges + 1,
            }
        });
        Self {
            provider: provider.expect("libibverbs fills in every operation"),
            list_limits,
            operations: AtomicU32::new(0),
            max_inline: granted.max_inline,
            plain_operations: if granted.qp_type == QpType::Ud { 0 } else { Op::COMPARE_SWAP.0 },
            capabilities,
        }
    }

    /// Some providers queue a send that comes too early, and run it once the queue pair is connected.
    pub fn set_open(&self, open: bool) {
        self.operations.store(if open { OPERATIONS as u32 } else { 0 }, Ordering::Relaxed);
    }
}

/// Keeps a branch out of the straight line.
#[cold]
#[inline(always)]
fn seldom() {}

fn lacking(op: Op, capabilities: Capabilities) -> Option<&'static str> {
    if op.is_atomic() && !capabilities.contains(Capabilities::ATOMICS) {
        Some("this device has no atomics: check its capabilities before using them")
    } else if op.has_immediate() && !capabilities.contains(Capabilities::IMMEDIATE) {
        Some("this device has no immediate data: send the value in the message")
    } else if matches!(
        op,
        Op::LOCAL_INVALIDATE | Op::BIND_WINDOW | Op::SEND_WITH_INVALIDATE | Op::ATOMIC_WRITE
    ) {
        Some("only a software device has windows and ATOMIC WRITE: check its capabilities before using them")
    } else {
        None
    }
}

/// # Safety
/// The list must be readable.
#[inline(always)]
unsafe fn fits_inline(request: &SendRequest, mut room: u32) -> bool {
    let mut fits = |i| {
        // SAFETY: the caller's promise.
        let Sge { address, length, .. } = unsafe { *request.sges.add(i) };
        room.checked_sub(length).map(|left| room = left).is_some() && (address != 0 || length == 0)
    };
    if request.sge_count == 1 { fits(0) } else { (0..request.sge_count as usize).all(fits) }
}

impl Poster for Sender {
    type Queue = ibv_qp;
    type Request = SendRequest;
    type Work = ibv_send_wr;

    const FULL: &'static str =
        "the send queue is full: poll for completions, signal more often, or raise send_depth";

    #[inline]
    fn provider(&self) -> Provider<ibv_qp, ibv_send_wr> {
        self.provider
    }

    #[inline(always)]
    unsafe fn translate(
        &self,
        request: &SendRequest,
        work: *mut ibv_send_wr,
        next: *mut ibv_send_wr,
    ) -> bool {
        let (op, flags, count) = (request.op, request.flags.bits(), request.sge_count);
        // SAFETY: `operations` is at most the table's length. The caller vouches for `work` and for the list,
        // which is read only once it is known not to be null. Providers read no field that is left unset here.
        unsafe {
            if op.0 >= self.operations.load(Ordering::Relaxed)
                || count >= *self.list_limits.get_unchecked(op.0 as usize)
                || request.sges.is_null() && count != 0
            {
                return false;
            }
            // INLINE is the highest flag, so this also finds the unknown ones.
            if flags >= SendFlags::INLINE.bits()
                && (flags > SendFlags::all().bits()
                    || op.0 >= Op::READ.0
                    || !fits_inline(request, self.max_inline))
            {
                return false;
            }
            ((*work).wr_id, (*work).next) = (request.id, next);
            ((*work).sg_list, (*work).num_sge) = (request.sges.cast_mut().cast(), count as c_int);
            ((*work).opcode, (*work).send_flags) = (op.0, flags);
            (*work).imm_data_invalidated_rkey_union.imm_data = request.immediate.to_be();
            // An atomic's address has the same place.
            (*work).wr.rdma = rdma_t { remote_addr: request.remote_address, rkey: request.remote_key };
            if op.0 < self.plain_operations {
                return true;
            }
            seldom();
            if self.plain_operations == 0 {
                let ah = request.address_handle.cast_mut().cast();
                (*work).wr.ud = ud_t { ah, remote_qpn: request.remote_qpn, remote_qkey: request.remote_key };
                !ah.is_null()
            } else {
                let atomic = &raw mut (*work).wr.atomic;
                ((*atomic).swap, (*atomic).rkey) = (request.operand, request.remote_key);
                (*atomic).compare_add = if op == Op::FETCH_ADD { request.operand } else { request.compare };
                count == 1 && (*request.sges).length == 8
            }
        }
    }

    #[inline]
    unsafe fn end_chain(work: *mut ibv_send_wr) {
        // SAFETY: the caller's promise.
        unsafe { (*work).next = null_mut() };
    }

    #[cold]
    fn refusal(&self, request: &SendRequest) -> Error {
        let (op, inline) = (request.op, request.flags.contains(SendFlags::INLINE));
        if let Some(lack) = lacking(op, self.capabilities) {
            return Error::unsupported(lack);
        }
        Error::invalid(match self.list_limits.get(op.0 as usize) {
            None => "the request's operation is unknown",
            Some(0) => {
                "this type of queue pair lacks the operation: UD has only SEND, and UC has SEND and WRITE"
            }
            _ if self.operations.load(Ordering::Relaxed) == 0 => {
                "the queue pair is not ready to send: connect it first"
            }
            Some(&limit) if request.sge_count >= limit && limit < self.list_limits[Op::SEND.0 as usize] => {
                "the list is longer than this device allows a READ, which on iWARP is one entry"
            }
            Some(&limit) if request.sge_count >= limit => {
                "the list is longer than the queue pair's max_send_sges"
            }
            _ if request.sges.is_null() && request.sge_count != 0 => "the request's list is a null pointer",
            _ if !SendFlags::all().contains(request.flags) => "the request has an unknown flag",
            _ if inline && op.fetches() => "a READ or an atomic cannot be inline",
            _ if op.is_atomic() => "an atomic needs one local buffer of 8 bytes",
            _ if self.plain_operations == 0 && request.address_handle.is_null() => {
                "a UD send needs an address handle"
            }
            _ => "the inline data is longer than the queue pair's max_inline, or at a null pointer",
        })
    }
}

/// Posts to a queue pair's receive queue, or to a shared one.
pub struct Receiver<Queue> {
    provider: Provider<Queue, ibv_recv_wr>,
    /// One more than the entries that a list may have, and 0 while no receive is taken.
    list_limit: AtomicU32,
    max_sges: u32,
    /// The entries, of no bytes, that stand for an empty list. Soft-iWARP refuses a receive with none.
    fillers: u32,
}

impl<Queue> Receiver<Queue> {
    pub fn new(provider: Option<Provider<Queue, ibv_recv_wr>>, max_sges: u32, fabric: Fabric) -> Self {
        let provider = provider.expect("libibverbs fills in every operation");
        let fillers = (fabric == Fabric::Iwarp).into();
        Self { provider, list_limit: AtomicU32::new(max_sges + 1), max_sges, fillers }
    }

    pub fn set_open(&self, open: bool) {
        self.list_limit.store(if open { self.max_sges + 1 } else { 0 }, Ordering::Relaxed);
    }
}

impl<Queue> Poster for Receiver<Queue> {
    type Queue = Queue;
    type Request = RecvRequest;
    type Work = ibv_recv_wr;

    const FULL: &'static str = "the receive queue is full: poll for completions, or raise its depth";

    #[inline]
    fn provider(&self) -> Provider<Queue, ibv_recv_wr> {
        self.provider
    }

    #[inline(always)]
    unsafe fn translate(
        &self,
        request: &RecvRequest,
        work: *mut ibv_recv_wr,
        next: *mut ibv_recv_wr,
    ) -> bool {
        static FILLER: Sge = Sge { address: 0, length: 0, lkey: 0 };
        let (list, count) = match request.sge_count {
            0 => (&raw const FILLER, self.fillers),
            count => (request.sges, count),
        };
        let sg_list = list.cast_mut().cast();
        // SAFETY: the caller vouches for `work`.
        unsafe { work.write(ibv_recv_wr { wr_id: request.id, next, sg_list, num_sge: count as c_int }) };
        request.sge_count < self.list_limit.load(Ordering::Relaxed)
            && !list.is_null()
            && request.reserved == 0
    }

    #[inline]
    unsafe fn end_chain(work: *mut ibv_recv_wr) {
        // SAFETY: the caller's promise.
        unsafe { (*work).next = null_mut() };
    }

    #[cold]
    fn refusal(&self, request: &RecvRequest) -> Error {
        Error::invalid(match self.list_limit.load(Ordering::Relaxed) {
            0 => "the queue pair takes no receives: it has a shared receive queue, or is in the state Reset",
            limit if request.sge_count >= limit => {
                "the list is longer than the queue's max_recv_sges or max_sges"
            }
            _ if request.reserved != 0 => "the receive's reserved field must be zero",
            _ => "the receive's list is a null pointer",
        })
    }
}
