//! Completion queues and their events.

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::AsFd;

use adverb::{Completion, CompletionFlags, CqConfig, Result, Status, raw};

use super::channel::CompChannel;
use crate::abi::*;
use crate::context::Context;
use crate::latch::Latch;
use crate::object::{Allotment, Dependent, Kind, Object, Quota, Serial};
use crate::registry::Member;
use crate::{adapter, call, wait};

/// There are no interrupts to spread, so one vector is enough.
pub const VECTORS: u32 = 1;

/// Completions converted at a time.
const BATCH: usize = 64;

pub static QUEUES: Quota = Quota::new("max_cq", 1 << 16);

pub type Cq = Object<Queue>;

pub struct Queue {
    pub raw: raw::CompletionQueue,
    /// Held by whoever polls. It guards the completion that the extended interface is reading.
    pub poller: Latch<Completion>,
    _channel: Option<Dependent>,
    _allotment: Allotment,
}

impl Kind for Queue {
    type Public = ibv_cq_ex;
    const HANDLE: Option<usize> = Some(offset_of!(ibv_cq_ex, handle));
    const BUSY: &'static str = "a queue pair still uses the completion queue";
}

/// Creates a queue whose C struct has the functions of `template`.
///
/// # Safety
/// The verbs contract.
pub unsafe fn create(
    context: *mut ibv_context,
    wanted: &ibv_cq_init_attr_ex,
    template: ibv_cq_ex,
) -> Result<*mut ibv_cq> {
    // SAFETY: the verbs contract.
    let (owner, channel) = unsafe { (Context::from_c(context)?, CompChannel::optional(wanted.channel)?) };
    if wanted.comp_vector >= VECTORS {
        return Err(call::invalid(format!("there is no completion vector {}; use 0", wanted.comp_vector)));
    }
    let serial = Serial::next();
    let mut config = CqConfig::default();
    config.depth = wanted.cqe;
    config.events = channel.is_some();
    config.timestamps = wanted.wc_flags & !IBV_WC_STANDARD_FLAGS != 0;
    config.context = serial.0;
    let (allotment, session) = (QUEUES.take()?, adapter::session()?);
    let raw = session.device.create_cq(&config)?;
    let public = ibv_cq_ex {
        context: context.cast(),
        channel: wanted.channel,
        cq_context: wanted.cq_context,
        handle: serial.handle(),
        cqe: raw.depth(),
        ..template
    };
    let dependent = channel.map(|channel| channel.dependent(owner)).transpose()?;
    let cq = Cq::create(
        owner,
        Some(session),
        serial,
        public,
        Queue { raw, poller: Latch::default(), _channel: dependent, _allotment: allotment },
    );
    if let Some((channel, events)) = channel.zip(cq.raw.event_fd()) {
        let cq = cq.as_c();
        // SAFETY: nobody else has seen the queue.
        channel.watch(cq, events).inspect_err(|_| _ = unsafe { ibv_destroy_cq(cq) })?;
    }
    Ok(cq.as_c())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    let wanted = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    // SAFETY: the verbs contract.
    call::pointer("ibv_create_cq", || unsafe { create(context, &wanted, ibv_cq_ex::default()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    let leave_channel = |cq: &Cq| {
        // SAFETY: the queue has kept its channel alive.
        let channel = unsafe { CompChannel::from_c((*cq.public()).channel) };
        if let Some((channel, events)) = channel.ok().zip(cq.raw.event_fd()) {
            channel.forget(cq.as_c(), events);
        }
    };
    // SAFETY: the verbs contract.
    call::errno("ibv_destroy_cq", || unsafe { Cq::destroy(cq, leave_channel) }.map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Option<&Cq>, depth: u32) -> c_int {
    call::errno("ibv_resize_cq", || {
        let cq = Cq::checked(cq)?;
        let _poller = cq.poller.lock();
        // SAFETY: the lock keeps pollers out, and guards the field.
        unsafe {
            cq.raw.resize(depth)?;
            (*cq.public()).cqe = cq.raw.depth();
        }
        Ok(())
    })
}

/// As NICs' libraries do for a queue pair that is reset or destroyed. Programs count on it, and free what the ids name.
///
/// # Safety
/// The verbs contract.
pub unsafe fn discard_completions(qp: &ibv_qp) -> Result<()> {
    [qp.send_cq, qp.recv_cq].into_iter().try_for_each(|cq| {
        // SAFETY: the verbs contract. The lock keeps pollers out.
        unsafe {
            let cq = Cq::called(cq);
            let _poller = cq.poller.lock();
            cq.raw.discard(qp.qp_num)
        }
    })
}

/// Gives `ADVERB_VERBOSE` the cause of a failure, where the program would show only a number.
#[inline]
pub fn explain(completion: &Completion) {
    let Completion { status, id, qpn, .. } = *completion;
    if status != Status::SUCCESS && status != Status::FLUSHED {
        call::explain(format_args!("request {id:#x} on queue pair {qpn:#x} failed: {status}"));
    }
}

/// Immediate data is in network order, and a key that shares its field is not.
#[inline]
pub fn immediate(completion: &Completion) -> u32 {
    if completion.flags.contains(CompletionFlags::INVALIDATED) {
        completion.immediate
    } else {
        completion.immediate.to_be()
    }
}

#[inline]
fn translate(completion: &Completion) -> ibv_wc {
    explain(completion);
    ibv_wc {
        wr_id: completion.id,
        status: completion.status.0,
        opcode: completion.kind.0,
        vendor_err: completion.vendor_error,
        byte_len: completion.length,
        imm_data: immediate(completion),
        qp_num: completion.qpn,
        src_qp: completion.source_qpn,
        wc_flags: completion.flags.bits(),
        sl: completion.service_level,
        ..Default::default()
    }
}

pub unsafe extern "C" fn poll(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller found this function through `cq`, so that is not null.
    let cq = unsafe { Cq::called(cq) };
    let (room, mut count) = (usize::try_from(room).unwrap_or(0), 0);
    let mut batch = [MaybeUninit::uninit(); BATCH];
    let _poller = cq.poller.lock();
    loop {
        // SAFETY: the lock makes this the only poller.
        let found = match unsafe { cq.raw.poll_uninit(&mut batch[..BATCH.min(room - count)]) } {
            Ok(found) => found,
            Err(error) if count == 0 => return -call::fail("ibv_poll_cq", &error),
            Err(_) => 0,
        };
        for completion in &batch[..found] {
            // SAFETY: the poll wrote that many, and `out` has `room` entries.
            unsafe { out.add(count).write(translate(completion.assume_init_ref())) };
            count += 1;
        }
        if found < BATCH || count == room {
            return count as c_int;
        }
    }
}

pub unsafe extern "C" fn request_notification(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    call::errno("ibv_req_notify_cq", || {
        // SAFETY: the verbs contract.
        let cq = unsafe { Cq::from_c(cq) }?;
        // Arming a queue that has no channel is allowed, and tells nobody.
        cq.raw.event_fd().map_or(Ok(()), |_| cq.raw.arm(solicited_only != 0))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: &CompChannel,
    cq_out: &mut MaybeUninit<*mut ibv_cq>,
    context_out: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    let mut take = |ready: *mut ibv_cq| {
        // SAFETY: a queue leaves its channel before it is destroyed.
        let (cq, context) = unsafe { (Cq::from_c(ready)?, (*ready).cq_context) };
        Ok(cq.raw.take_event()?.then(|| {
            cq.unacknowledged().add();
            cq_out.write(ready);
            context_out.write(context);
        }))
    };
    wait::until("ibv_get_cq_event", channel.fd.as_fd(), || channel.with_ready(&mut take)).map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: Option<&Cq>, events: u32) {
    if let Some(cq) = cq {
        cq.unacknowledged().acknowledge(events);
    }
}
