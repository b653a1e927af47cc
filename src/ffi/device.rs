//! Devices and protection domains.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use super::call::{c_string, guard, guard_int};
use super::growable::{self, growable};
use super::pointers::{create, destroy, required, text};
use crate::raw;
use crate::types::{DeviceInfo, Event, Gid};

/// An open RDMA device.
pub struct adv_device {
    pub(super) raw: raw::Device,
    strings: InfoStrings,
}

/// A protection domain: a set of regions, and the queue pairs that may reach them.
pub struct adv_pd(pub(super) raw::ProtectionDomain);

/// What a device is and what it can do. Its strings last as long as the handle that it came from.
#[repr(C)]
pub struct adv_device_info {
    /// Set it to sizeof(adv_device_info) before the call.
    pub size: u32,
    /// Its back end: one of ADV_DEVICE_.
    pub kind: u32,
    /// One of ADV_LINK_.
    pub link_layer: u32,
    /// ADV_CAP_ bits: what it offers beyond SEND, WRITE and READ on RC queue pairs.
    pub capabilities: u32,
    /// Its name in full, such as "udp:192.0.2.1", whatever it was opened as.
    pub name: *const c_char,
    /// How it works, in words: the XDP mode, the offloads in use, why "auto" chose it.
    pub description: *const c_char,
    /// Its network interface, or "".
    pub interface: *const c_char,
    /// Its address.
    pub gid: Gid,
    /// The UDP port that a udp or xdp device receives on, else 0.
    pub udp_port: u16,
    /// Its LID on InfiniBand, else 0.
    pub lid: u16,
    /// Its largest path MTU, in bytes.
    pub mtu: u32,
    /// The most bytes in a message.
    pub max_message: u32,
    /// The most queue pairs.
    pub max_qps: u32,
    /// The most requests in a send, receive or shared receive queue.
    pub max_queue_depth: u32,
    /// The most completions in a completion queue.
    pub max_cq_depth: u32,
    /// The most entries in a scatter/gather list.
    pub max_sges: u32,
    /// The most bytes in an inline send.
    pub max_inline: u32,
    /// The most regions.
    pub max_regions: u32,
    /// The most READs and atomics in flight on a queue pair.
    pub max_read_depth: u32,
}
growable!(adv_device_info, max_read_depth);

/// What an [`adv_device_info`] points to.
pub(super) struct InfoStrings {
    name: CString,
    description: CString,
    interface: CString,
}

impl InfoStrings {
    pub(super) fn new(facts: &DeviceInfo) -> Self {
        let [name, description, interface] =
            [&facts.name, &facts.description, &facts.interface].map(|text| c_string(text));
        Self { name, description, interface }
    }

    pub(super) fn with(&self, facts: &DeviceInfo) -> adv_device_info {
        let limits = &facts.limits;
        adv_device_info {
            size: 0,
            kind: facts.kind as u32,
            link_layer: facts.link_layer as u32,
            capabilities: facts.capabilities.bits(),
            name: self.name.as_ptr(),
            description: self.description.as_ptr(),
            interface: self.interface.as_ptr(),
            gid: facts.gid,
            udp_port: facts.udp_port,
            lid: facts.lid,
            mtu: facts.mtu,
            max_message: limits.max_message,
            max_qps: limits.max_qps,
            max_queue_depth: limits.max_queue_depth,
            max_cq_depth: limits.max_cq_depth,
            max_sges: limits.max_sges,
            max_inline: limits.max_inline,
            max_regions: limits.max_regions,
            max_read_depth: limits.max_read_depth,
        }
    }
}

/// Opens "udp:IP", "udp:IFNAME", "udp:SUBNET", "xdp:IFNAME", "shm:NAME", "verbs:DEVICE" or "auto", with options as
/// ",key=value". A name that is NULL, empty or only options extends the variable ADVERB_DEVICE, or else "auto".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_open_device(
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut adv_device>>,
) -> c_int {
    create(out, || {
        // SAFETY: the caller passes a C string or NULL.
        let raw = raw::Device::open(unsafe { text(name, "name") }?.unwrap_or_default())?;
        Ok(adv_device { strings: InfoStrings::new(raw.info()), raw })
    })
}

/// Gives up the handle. The device closes once all that was created from it is destroyed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_close_device(device: *mut adv_device) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(device) }
}

/// Fills `info`, whose `size` must be set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_device(device: Option<&adv_device>, info: *mut adv_device_info) -> c_int {
    guard(|| {
        let device = required(device, "device")?;
        // SAFETY: the caller's struct has the size that it states.
        unsafe { growable::write(info, "info", device.strings.with(device.raw.info())) }
    })
}

/// Sends, receives and retransmits what is due, without blocking. Polling does this too: call it while spinning on
/// memory that a peer will write, so as not to wait for the progress thread. On hardware it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn adv_progress(device: Option<&adv_device>) -> c_int {
    guard(|| required(device, "device")?.raw.try_progress())
}

/// Returns a descriptor that is readable while adv_take_device_event() has something. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn adv_device_event_fd(device: Option<&adv_device>) -> c_int {
    guard_int(|| Ok(required(device, "device")?.raw.event_fd().as_raw_fd()))
}

/// Takes the oldest asynchronous event and returns 1, or returns 0 if there is none. It never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn adv_take_device_event(
    device: Option<&adv_device>,
    event: Option<&mut MaybeUninit<Event>>,
) -> c_int {
    guard_int(|| {
        let (device, event) = (required(device, "device")?, required(event, "event")?);
        let Some(oldest) = device.raw.next_event()? else { return Ok(0) };
        event.write(oldest);
        Ok(1)
    })
}

/// Creates a protection domain. Most programs need one for each device.
#[unsafe(no_mangle)]
pub extern "C" fn adv_create_pd(
    device: Option<&adv_device>,
    out: Option<&mut MaybeUninit<*mut adv_pd>>,
) -> c_int {
    create(out, || required(device, "device")?.raw.create_pd().map(adv_pd))
}

/// Gives up the handle. What was created in the domain goes on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_pd(pd: *mut adv_pd) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(pd) }
}
