//! Creating, configuring and destroying ids, and listing the device.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use super::abi::*;
use super::id::Id;
use super::{events, table};
use crate::abi::ibv_context;
use crate::call;

#[unsafe(no_mangle)]
pub extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    out: Option<&mut MaybeUninit<*mut rdma_cm_id>>,
    context: *mut c_void,
    port_space: u32,
) -> c_int {
    call::minus_one("rdma_create_id", || {
        call::required(out)?
            .write(table::with(|table| table.add_id(Id::new(port_space, context)?, channel))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    call::minus_one("rdma_destroy_id", || {
        let removed =
            table::with(|table| events::release_held(table, id).and_then(|()| table.remove_id(id)))?;
        removed.unacknowledged.wait();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int {
    call::minus_one("rdma_migrate_id", || {
        table::with(|table| events::release_held(table, id).and_then(|()| table.migrate(id, channel)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: Option<&u8>,
    length: usize,
) -> c_int {
    call::minus_one("rdma_set_option", || {
        let byte = || {
            value.copied().filter(|_| length == 1).ok_or_else(|| call::invalid("the option takes one byte"))
        };
        table::with(|table| {
            let id = table.id(id)?;
            match (level, name) {
                (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => id.ours.traffic_class = byte()?,
                (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) if byte()? < 32 => {
                    (id.ours.timeout, id.ack_timeout) = (byte()?, Some(byte()?));
                }
                (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                    return Err(call::invalid("the timeout is at most 31"));
                }
                // Only listening takes a port, so that holds already.
                (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {}
                (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                    id.is_family_only = value.is_some_and(|&first| first != 0)
                }
                _ => return Err(call::unsupported(format_args!("option {name} of level {level}"))),
            }
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Option<&mut MaybeUninit<c_int>>) -> *mut *mut ibv_context {
    let list = call::pointer("rdma_get_devices", || {
        let (context, _) = table::with(|table| table.verbs())?;
        Ok(Box::into_raw(Box::new([context, std::ptr::null_mut()])))
    });
    count.map(|count| count.write((!list.is_null()).into()));
    list.cast()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(_list: Option<Box<[*mut ibv_context; 2]>>) {}

/// Each ignores its arguments, which the C calling convention allows.
macro_rules! unsupported {
    ($($feature:literal: $($name:ident)+;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            call::minus_one(stringify!($name), || Err(call::unsupported($feature)))
        }
    )+)*};
}

unsupported! {
    "enhanced connection establishment": rdma_set_local_ece rdma_get_remote_ece;
    "extended shared receive queues": rdma_create_srq_ex;
    "this call of later rdma-core releases": rdma_resolve_addrinfo rdma_query_addrinfo rdma_write_cm_event;
}
