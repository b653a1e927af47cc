//! The devices of this host.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;

use super::call::{c_string, guard, guard_or};
use super::device::{InfoStrings, adv_device_info};
use super::growable::{self, growable};
use super::pointers::{create, destroy, required};
use crate::device::listing::list_devices;
use crate::error::{Error, Result};
use crate::types::{Gid, ListedDevice};

/// The devices that this host had when the list was made.
pub struct adv_device_list(Vec<Listed>);

struct Listed {
    device: ListedDevice,
    strings: InfoStrings,
    obstacle: CString,
    gid_interfaces: Vec<CString>,
}

/// One of the addresses that a device can send from.
#[repr(C)]
pub struct adv_gid_info {
    /// Set it to sizeof(adv_gid_info) before the call.
    pub size: u32,
    /// Its place in the port's table: what the option gid_index= of a verbs device takes.
    pub gid_index: u32,
    /// Its network interface, or "". It lasts as long as the list.
    pub interface: *const c_char,
    /// The address.
    pub gid: Gid,
    /// One of ADV_LINK_.
    pub link_layer: u32,
    /// Zero.
    pub reserved: u32,
}
growable!(adv_gid_info, reserved);

impl From<ListedDevice> for Listed {
    fn from(device: ListedDevice) -> Self {
        Self {
            strings: InfoStrings::new(&device.info),
            obstacle: c_string(&device.obstacle.as_ref().map(ToString::to_string).unwrap_or_default()),
            gid_interfaces: device.gids.iter().map(|entry| c_string(&entry.interface)).collect(),
            device,
        }
    }
}

fn item<'a, T>(items: &'a [T], index: usize, name: &str) -> Result<&'a T> {
    let past_the_end = || format!("`{name}` is {index}, and there are only {}", items.len());
    items.get(index).ok_or_else(|| Error::new(libc::ENOENT, past_the_end()))
}

fn listed(list: Option<&adv_device_list>, index: usize) -> Result<&Listed> {
    item(&required(list, "list")?.0, index, "index")
}

/// Lists the devices of every kind, usable or not: hardware first, then udp and xdp for each interface, then shm.
#[unsafe(no_mangle)]
pub extern "C" fn adv_list_devices(out: Option<&mut MaybeUninit<*mut adv_device_list>>) -> c_int {
    create(out, || Ok(adv_device_list(list_devices()?.into_iter().map(Listed::from).collect())))
}

/// Frees the list and its strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_device_list(list: *mut adv_device_list) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(list) }
}

/// The number of devices in the list.
#[unsafe(no_mangle)]
pub extern "C" fn adv_device_list_length(list: Option<&adv_device_list>) -> usize {
    guard_or(0, || Ok(required(list, "list")?.0.len()))
}

/// Fills `info`, whose `size` must be set, with what opening its `name` would give. Past the end it is -ENOENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_listed_device(
    list: Option<&adv_device_list>,
    index: usize,
    info: *mut adv_device_info,
) -> c_int {
    guard(|| {
        let listed = listed(list, index)?;
        // SAFETY: the caller's struct has the size that it states.
        unsafe { growable::write(info, "info", listed.strings.with(&listed.device.info)) }
    })
}

/// Why a device cannot be used, with the command that cures it, or "" if it can. NULL past the end.
#[unsafe(no_mangle)]
pub extern "C" fn adv_listed_device_obstacle(list: Option<&adv_device_list>, index: usize) -> *const c_char {
    guard_or(ptr::null(), || Ok(listed(list, index)?.obstacle.as_ptr()))
}

/// Fills `info`, whose `size` must be set, with a device's address number `entry`. Past the last it is -ENOENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_listed_gid(
    list: Option<&adv_device_list>,
    index: usize,
    entry: usize,
    info: *mut adv_gid_info,
) -> c_int {
    guard(|| {
        let listed = listed(list, index)?;
        let address = item(&listed.device.gids, entry, "entry")?;
        let value = adv_gid_info {
            size: 0,
            gid_index: address.index,
            interface: listed.gid_interfaces[entry].as_ptr(),
            gid: address.gid,
            link_layer: address.link_layer as u32,
            reserved: 0,
        };
        // SAFETY: the caller's struct has the size that it states.
        unsafe { growable::write(info, "info", value) }
    })
}
