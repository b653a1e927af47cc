//! Creating and connecting queue pairs.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::ptr;

use super::call::{guard, guard_or};
use super::completion_queue::adv_cq;
use super::constants::{ADV_QP_RC, ADV_QP_UC, ADV_QP_UD};
use super::device::adv_pd;
use super::growable::{self, byte, growable, known_bits, or_default};
use super::pointers::{create, destroy, required, text};
use super::shared_receive_queue::adv_srq;
use crate::error::{Error, Result};
use crate::raw::{self, QpQueues};
use crate::types::{Access, Endpoint, QpConfig, QpType};

/// In adv_qp_config.flags: treat every send request as signalled.
pub const ADV_QP_SIGNAL_ALL: u32 = 1;

/// A queue pair: a send queue and a receive queue.
pub struct adv_qp(pub(super) raw::QueuePair);

/// What a queue pair is created with. Where 0 is a real value too, write ADV_ZERO for it.
#[repr(C)]
pub struct adv_qp_config {
    /// sizeof(adv_qp_config).
    pub size: u32,
    /// ADV_QP_RC, which is the default, ADV_QP_UC or ADV_QP_UD.
    pub qp_type: u32,
    /// 0 or ADV_QP_SIGNAL_ALL.
    pub flags: u32,
    /// Send requests outstanding at once. Default 128.
    pub send_depth: u32,
    /// Receives posted at once. Default 512; unused with `srq`.
    pub recv_depth: u32,
    /// Entries in a send request's list. Default 1.
    pub max_send_sges: u32,
    /// Entries in a receive's list. Default 1.
    pub max_recv_sges: u32,
    /// Bytes in an inline send. Default 64.
    pub max_inline: u32,
    /// ADV_ACCESS_REMOTE_ bits: what peers may do, within each region's own rights. Default all; ADV_ZERO for none.
    pub access: u32,
    /// A cap on the path MTU in bytes. By default it follows the route.
    pub mtu: u32,
    /// UD: the Q_Key that incoming datagrams must carry. Default 0x11111111.
    pub qkey: u32,
    /// RC: wait 4.096 us * 2^timeout for an answer before a retry. Default 16 (268 ms); ADV_ZERO waits for ever.
    pub timeout: u32,
    /// RC: retries after a timeout, at most 7. Default 7; ADV_ZERO for none.
    pub retry_count: u32,
    /// RC: retries when the peer has no receive. Default 7, which means without limit; ADV_ZERO for none.
    pub rnr_retry: u32,
    /// RC: how long a peer must wait when there is no receive, as InfiniBand's 5-bit code. Default 7 (0.12 ms).
    pub min_rnr_timer: u32,
    /// RC: READs and atomics in flight in each direction, lowered to the device's limit. Default 16.
    pub read_depth: u32,
    /// Any value. It comes back in asynchronous events.
    pub context: u64,
    /// Where receives come from, if not from a queue of its own.
    pub srq: *const adv_srq,
}
growable!(adv_qp_config, srq);

impl adv_qp_config {
    fn with_defaults(&self) -> Result<QpConfig> {
        let default = QpConfig::default();
        Ok(QpConfig {
            qp_type: qp_type(self.qp_type)?,
            signal_all: known_bits(self.flags, ADV_QP_SIGNAL_ALL, "adv_qp_config.flags")? != 0,
            send_depth: or_default(self.send_depth, default.send_depth),
            recv_depth: or_default(self.recv_depth, default.recv_depth),
            max_send_sges: or_default(self.max_send_sges, default.max_send_sges),
            max_recv_sges: or_default(self.max_recv_sges, default.max_recv_sges),
            max_inline: or_default(self.max_inline, default.max_inline),
            access: access(or_default(self.access, default.access.bits()))?,
            mtu: or_default(self.mtu, default.mtu),
            qkey: or_default(self.qkey, default.qkey),
            timeout: byte(or_default(self.timeout, default.timeout), "timeout")?,
            retry_count: byte(or_default(self.retry_count, default.retry_count), "retry_count")?,
            rnr_retry: byte(or_default(self.rnr_retry, default.rnr_retry), "rnr_retry")?,
            min_rnr_timer: byte(or_default(self.min_rnr_timer, default.min_rnr_timer), "min_rnr_timer")?,
            read_depth: or_default(self.read_depth, default.read_depth).try_into().unwrap_or(u8::MAX),
            context: self.context,
        })
    }

    fn granted(config: &QpConfig) -> Self {
        Self {
            size: 0,
            qp_type: config.qp_type as u32,
            flags: if config.signal_all { ADV_QP_SIGNAL_ALL } else { 0 },
            send_depth: config.send_depth,
            recv_depth: config.recv_depth,
            max_send_sges: config.max_send_sges,
            max_recv_sges: config.max_recv_sges,
            max_inline: config.max_inline,
            access: config.access.bits(),
            mtu: config.mtu,
            qkey: config.qkey,
            timeout: config.timeout.into(),
            retry_count: config.retry_count.into(),
            rnr_retry: config.rnr_retry.into(),
            min_rnr_timer: config.min_rnr_timer.into(),
            read_depth: config.read_depth.into(),
            context: config.context,
            srq: ptr::null(),
        }
    }
}

pub(super) fn qp_type(number: u32) -> Result<QpType> {
    match number {
        0 | ADV_QP_RC => Ok(QpType::Rc),
        ADV_QP_UC => Ok(QpType::Uc),
        ADV_QP_UD => Ok(QpType::Ud),
        other => Err(Error::invalid(format!("qp_type is {other}; use ADV_QP_RC, ADV_QP_UC or ADV_QP_UD"))),
    }
}

pub(super) fn access(bits: u32) -> Result<Access> {
    known_bits(bits, (Access::all() - Access::WINDOW_BIND).bits(), "access").map(Access::from_bits_retain)
}

/// Creates a queue pair. The two completion queues may be the same, and `config` may be NULL.
/// RC and UC start in ADV_STATE_INIT, so receives can be posted before connecting. UD is ready at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_create_qp(
    pd: Option<&adv_pd>,
    send_cq: Option<&adv_cq>,
    recv_cq: Option<&adv_cq>,
    config: *const adv_qp_config,
    out: Option<&mut MaybeUninit<*mut adv_qp>>,
) -> c_int {
    create(out, || {
        // SAFETY: the caller's struct has the size that it states.
        let given = unsafe { growable::read(config) }?;
        let queues = QpQueues {
            send_cq: &required(send_cq, "send_cq")?.0,
            recv_cq: &required(recv_cq, "recv_cq")?.0,
            // SAFETY: it is NULL or a live handle.
            srq: unsafe { given.srq.as_ref() }.map(|srq| &srq.0),
        };
        required(pd, "pd")?.0.create_qp(&given.with_defaults()?, queues).map(adv_qp)
    })
}

/// Destroys a queue pair. What is outstanding is discarded, with no completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_qp(qp: *mut adv_qp) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(qp) }
}

/// Its number, as completions and peers know it.
#[unsafe(no_mangle)]
pub extern "C" fn adv_qp_number(qp: Option<&adv_qp>) -> u32 {
    guard_or(0, || Ok(required(qp, "qp")?.0.qpn()))
}

/// Fills `config`, whose `size` must be set, with what the device granted. Here 0 means 0, and `srq` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_qp_config(qp: Option<&adv_qp>, config: *mut adv_qp_config) -> c_int {
    // SAFETY: the caller's struct has the size that it states.
    guard(|| unsafe {
        growable::write(config, "config", adv_qp_config::granted(required(qp, "qp")?.0.config()))
    })
}

/// Fills `endpoint` with what a peer needs to reach this queue pair. A reset changes it.
#[unsafe(no_mangle)]
pub extern "C" fn adv_query_endpoint(
    qp: Option<&adv_qp>,
    endpoint: Option<&mut MaybeUninit<Endpoint>>,
) -> c_int {
    guard(|| {
        required(endpoint, "endpoint")?.write(required(qp, "qp")?.0.endpoint()?);
        Ok(())
    })
}

/// Like adv_query_endpoint(), with the GID and MTU of the route to `peer_ip`, a numeric IPv4 or IPv6 address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_endpoint_toward(
    qp: Option<&adv_qp>,
    peer_ip: *const c_char,
    endpoint: Option<&mut MaybeUninit<Endpoint>>,
) -> c_int {
    guard(|| {
        // SAFETY: the caller passes a C string or NULL.
        let peer = unsafe { ip_address(peer_ip, "peer_ip") }?;
        required(endpoint, "endpoint")?.write(required(qp, "qp")?.0.endpoint_toward(peer)?);
        Ok(())
    })
}

/// # Safety
/// `start` must be NULL or a C string.
pub(super) unsafe fn ip_address(start: *const c_char, name: &str) -> Result<IpAddr> {
    // SAFETY: the caller's promise is the same.
    let ip = required(unsafe { text(start, name) }?, name)?;
    ip.trim()
        .parse()
        .map(|ip: IpAddr| ip.to_canonical())
        .map_err(|_| Error::invalid(format!("`{name}` is {ip:?}, which is not a numeric IP address")))
}

/// Connects an RC or UC queue pair to the peer's, with the smaller of the two path MTUs. It sends nothing, and
/// the peer must make the same call.
#[unsafe(no_mangle)]
pub extern "C" fn adv_connect_qp(qp: Option<&adv_qp>, peer: Option<&Endpoint>) -> c_int {
    guard(|| required(qp, "qp")?.0.connect(required(peer, "peer")?))
}
