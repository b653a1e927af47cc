//! librdmacm's channels, identifiers and events.
//!
//! librdmacm opens each device for itself, so an identifier never owns a queue pair. It is told the number, and
//! says which attributes each state needs, as rdma_init_qp_attr(3) describes.

use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::time::Duration;

use rdma_sys::*;
use rustix::net::SocketAddrAny;

use super::handle::{Handle, check, check_ready, name_of, set_nonblocking};
use crate::error::{Error, Result};
use crate::types::{Endpoint, Gid, Offer, QpState, QpType};

/// `RDMA_OPTION_ID`, and two of its options.
const OPTION_ID: c_int = 0;
const OPTION_TOS: c_int = 0;
const OPTION_ACK_TIMEOUT: c_int = 3;

/// Where the events of several identifiers arrive.
pub struct Channel(Handle<rdma_event_channel>);

/// An event, copied and acknowledged.
pub struct Report {
    /// The key of the identifier concerned. For a request, that is the listener.
    pub key: usize,
    pub kind: rdma_cm_event_type::Type,
    /// A negative errno, or the reason for a refusal.
    pub status: c_int,
    pub private_data: Vec<u8>,
    /// What the peer has said of its queue pair, if this kind of event tells.
    pub offer: Offer,
    /// The new identifier that comes with a request.
    pub request: Option<Identifier>,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        unsafe extern "C" fn destroy(channel: *mut rdma_event_channel) -> c_int {
            // SAFETY: the handle calls this once, on its own channel.
            unsafe { rdma_destroy_event_channel(channel) };
            0
        }
        // SAFETY: the channel is new, and `destroy` is its destructor.
        let handle = unsafe {
            Handle::new(rdma_create_event_channel(), destroy, "open the kernel's RDMA connection manager")
        };
        let channel = Self(handle.map_err(|error| error.cure("try `sudo modprobe rdma_ucm`"))?);
        set_nonblocking(channel.as_fd()).map(|()| Arc::new(channel))
    }

    /// Takes the oldest event. No identifier of this channel may be dropped meanwhile.
    pub fn next(self: &Arc<Self>) -> Result<Option<Report>> {
        let mut raw = null_mut();
        // SAFETY: the event and its identifier are valid until it is acknowledged. The port space says which member
        // of its union is set, and both begin with the private data. A request's identifier is ours to destroy.
        unsafe {
            if !check_ready(rdma_get_cm_event(self.0.as_ptr(), &mut raw), "read a connection event")? {
                return Ok(None);
            }
            let (event, id) = (&*raw, (*raw).id);
            let data = ptr::slice_from_raw_parts(
                event.param.conn.private_data.cast::<u8>(),
                event.param.conn.private_data_len.into(),
            );
            let adopt = || Handle::new(id, rdma_destroy_id, "take a request").ok();
            let request =
                (event.event == rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST).then(adopt).flatten();
            let report = Report {
                key: (*id).context.addr(),
                kind: event.event,
                status: event.status,
                private_data: data.as_ref().unwrap_or_default().to_vec(),
                offer: offer_in(event),
                request: request.map(|handle| Identifier { handle, _channel: self.clone() }),
            };
            rdma_ack_cm_event(raw);
            Ok(Some(report))
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}

/// # Safety
/// `event` must not be acknowledged yet.
unsafe fn offer_in(event: &rdma_cm_event) -> Offer {
    // SAFETY: the port space says which member of the union is set, and every view of a GID is plain bytes.
    unsafe {
        let id = &*event.id;
        let path = id.route.path_rec.as_ref().filter(|_| id.route.num_paths > 0);
        let endpoint = Endpoint {
            gid: Gid(id.route.addr.addr.ibaddr.dgid.raw),
            lid: path.map_or(0, |path| u16::from_be(path.dlid)),
            mtu: path.map_or(0, |path| 128 << path.mtu.min(5)),
            ..Endpoint::default()
        };
        if id.ps == rdma_port_space::RDMA_PS_UDP {
            let endpoint = Endpoint { qpn: event.param.ud.qp_num, qkey: event.param.ud.qkey, ..endpoint };
            return Offer { endpoint, qp_type: QpType::Ud, ..Offer::default() };
        }
        // An event states both depths from its reader's side: see rdma_get_cm_event(3).
        let told = &event.param.conn;
        Offer {
            endpoint: Endpoint { qpn: told.qp_num, read_depth: told.initiator_depth, ..endpoint },
            initiator_depth: told.responder_resources,
            retry_count: told.retry_count,
            rnr_retry: told.rnr_retry_count,
            srq: told.srq != 0,
            ..Offer::default()
        }
    }
}

/// One listener, or one end of a connection. Dropping it refuses or disconnects.
pub struct Identifier {
    handle: Handle<rdma_cm_id>,
    _channel: Arc<Channel>,
}

impl Identifier {
    /// One that is bound to `address`.
    pub fn new(channel: &Arc<Channel>, qp_type: QpType, address: SocketAddr) -> Result<Self> {
        let space = match qp_type {
            QpType::Rc => rdma_port_space::RDMA_PS_TCP,
            QpType::Ud => rdma_port_space::RDMA_PS_UDP,
            QpType::Uc => {
                return Err(Error::unsupported(
                    "librdmacm connects only RC and UD queue pairs; swap endpoints for UC",
                ));
            }
        };
        let (mut id, action) = (null_mut(), "create a connection identifier");
        // SAFETY: the channel is alive and is kept so, and the address is only read.
        unsafe {
            check(rdma_create_id(channel.0.as_ptr(), &mut id, null_mut(), space), action)?;
            let handle = Handle::new(id, rdma_destroy_id, action)?;
            let code = rdma_bind_addr(id, SocketAddrAny::from(address).as_mut_ptr().cast());
            check(code, format_args!("bind to {address}"))?;
            Ok(Self { handle, _channel: channel.clone() })
        }
    }

    fn as_ptr(&self) -> *mut rdma_cm_id {
        self.handle.as_ptr()
    }

    /// Sets the key that its events carry.
    pub fn set_key(&mut self, key: usize) {
        // SAFETY: the identifier is alive, and this field is its user's.
        unsafe { (*self.as_ptr()).context = ptr::without_provenance_mut(key) };
    }

    /// The device and port that its address leads to.
    pub fn port(&self) -> Option<(String, u8)> {
        // SAFETY: the identifier is alive, and keeps its context open.
        unsafe {
            (*self.as_ptr())
                .verbs
                .as_ref()
                .map(|context| (name_of(context.device), (*self.as_ptr()).port_num))
        }
    }

    /// Its own address and its peer's. One that is not known yet is all zeros.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        // SAFETY: the identifier is alive, and each of these holds a whole `sockaddr_storage`.
        unsafe {
            let both = &(*self.as_ptr()).route.addr;
            [&both.src_addr_union.src_storage, &both.dst_addr_union.dst_storage].map(|storage| {
                let any =
                    SocketAddrAny::read(ptr::from_ref(storage).cast(), size_of::<libc::sockaddr_in6>() as _);
                any.try_into().unwrap_or(SocketAddr::from(([0; 4], 0)))
            })
        }
    }

    pub fn listen(&self, backlog: u32) -> Result<()> {
        // SAFETY: the identifier is alive.
        check(unsafe { rdma_listen(self.as_ptr(), backlog as c_int) }, "listen")
    }

    /// Sets what the route and the request will carry. Transports that lack an option refuse it, which is harmless.
    pub fn propose(&self, offer: &Offer) {
        for (option, mut value) in [(OPTION_TOS, offer.traffic_class), (OPTION_ACK_TIMEOUT, offer.timeout)] {
            // SAFETY: the identifier is alive, and both options are one byte.
            unsafe { rdma_set_option(self.as_ptr(), OPTION_ID, option, (&raw mut value).cast(), 1) };
        }
    }

    pub fn resolve_address(&self, peer: SocketAddr, timeout: Duration) -> Result<()> {
        let [mut from, mut to] = [self.addresses()[0], peer].map(SocketAddrAny::from);
        // SAFETY: the identifier is alive, and the addresses are only read.
        let code = unsafe {
            rdma_resolve_addr(
                self.as_ptr(),
                from.as_mut_ptr().cast(),
                to.as_mut_ptr().cast(),
                milliseconds(timeout),
            )
        };
        check(code, format_args!("find a route to {}", peer.ip()))
    }

    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        // SAFETY: the identifier is alive.
        check(unsafe { rdma_resolve_route(self.as_ptr(), milliseconds(timeout)) }, "find a path to the peer")
    }

    /// The attributes that its queue pair needs for `state`.
    pub fn attributes(&self, state: QpState) -> Result<ibv_qp_attr> {
        // SAFETY: the identifier is alive, and the query fills a plain struct.
        unsafe {
            let mut attributes = ibv_qp_attr { qp_state: state as _, ..zeroed() };
            check(
                rdma_init_qp_attr(self.as_ptr(), &mut attributes, &mut 0),
                "read what the two sides have agreed",
            )?;
            Ok(attributes)
        }
    }

    pub fn connect(&self, offer: &Offer, private_data: &[u8]) -> Result<()> {
        // SAFETY: the identifier is alive, and the private data outlives the call.
        check(
            unsafe { rdma_connect(self.as_ptr(), &mut parameters(offer, private_data)) },
            "send a connection request",
        )
    }

    pub fn accept(&self, offer: &Offer, private_data: &[u8]) -> Result<()> {
        // SAFETY: the identifier is alive, and the private data outlives the call.
        check(
            unsafe { rdma_accept(self.as_ptr(), &mut parameters(offer, private_data)) },
            "accept the connection",
        )
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let (data, length) = pointer_to(private_data);
        // SAFETY: the identifier is alive, and the private data outlives the call.
        check(unsafe { rdma_reject(self.as_ptr(), data, length) }, "refuse the connection")
    }

    pub fn establish(&self) -> Result<()> {
        // SAFETY: the identifier is alive.
        check(unsafe { rdma_establish(self.as_ptr()) }, "confirm the connection")
    }

    /// Asks the peer to disconnect, or answers its asking. That fails only where the connection has already ended.
    pub fn disconnect(&self) {
        // SAFETY: the identifier is alive.
        unsafe { rdma_disconnect(self.as_ptr()) };
    }
}

fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

/// The raw API has already refused more than a message carries.
fn pointer_to(private_data: &[u8]) -> (*const c_void, u8) {
    if private_data.is_empty() {
        (ptr::null(), 0)
    } else {
        (private_data.as_ptr().cast(), private_data.len() as u8)
    }
}

fn parameters(offer: &Offer, private_data: &[u8]) -> rdma_conn_param {
    let (private_data, private_data_len) = pointer_to(private_data);
    rdma_conn_param {
        private_data,
        private_data_len,
        responder_resources: offer.endpoint.read_depth,
        initiator_depth: offer.initiator_depth,
        flow_control: 0,
        retry_count: offer.retry_count,
        rnr_retry_count: offer.rnr_retry,
        srq: offer.srq.into(),
        qp_num: offer.endpoint.qpn,
    }
}
