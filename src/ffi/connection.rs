//! Connecting by IP address and port.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::ptr;
use std::time::Duration;

use super::call::{guard, guard_int, guard_or};
use super::device::adv_device;
use super::growable::{self, growable, known_bits, or_default};
use super::pointers::{array, create, destroy, give, required, text};
use super::queue_pair::{adv_qp, qp_type};
use crate::error::{Error, Result};
use crate::raw;
use crate::types::{ConnectConfig, ConnectionEvent, Endpoint, ListenConfig, Offer};

/// Both queue pairs are ready.
pub const ADV_CONNECTION_ESTABLISHED: u32 = 2;
/// Either side has ended the connection.
pub const ADV_CONNECTION_DISCONNECTED: u32 = 3;
/// It was refused, or the peer did not answer: adv_connection_error() tells.
pub const ADV_CONNECTION_FAILED: u32 = 4;

static_assertions::const_assert!(
    ADV_CONNECTION_ESTABLISHED == ConnectionEvent::Established as u32
        && ADV_CONNECTION_DISCONNECTED == ConnectionEvent::Disconnected as u32
        && ADV_CONNECTION_FAILED == ConnectionEvent::Failed as u32
);

/// In adv_connect_config.flags and adv_accept_config.flags: return at once. The first event then tells the outcome.
pub const ADV_CONNECT_NO_WAIT: u32 = 1;

/// Takes connection requests for one port.
pub struct adv_listener(raw::Listener);

/// A peer's wish to connect. adv_accept() or adv_reject() ends it.
pub struct adv_connection_request(Option<raw::ConnectionRequest>);

/// A connection, or the attempt at one. When either side ends it, its queue pair moves to ADV_STATE_ERROR.
pub struct adv_connection(raw::Connection);

/// What a listener is created with.
#[repr(C)]
pub struct adv_listen_config {
    /// sizeof(adv_listen_config).
    pub size: u32,
    /// The type of queue pair that it serves. Default ADV_QP_RC. UD has ports of its own.
    pub qp_type: u32,
    /// Requests that may wait to be taken, at most 4096. Later ones are ignored, and so repeated. Default 128.
    pub backlog: u32,
}
growable!(adv_listen_config, backlog);

/// How a connection is asked for.
#[repr(C)]
pub struct adv_connect_config {
    /// sizeof(adv_connect_config).
    pub size: u32,
    /// 0 or ADV_CONNECT_NO_WAIT.
    pub flags: u32,
    /// How long the peer may take to accept. Default 10,000.
    pub timeout_ms: u32,
    /// The port that the listener sees the request come from. By default any.
    pub source_port: u32,
    /// Bytes for the listener to see before it decides.
    pub private_data: *const c_void,
    /// How many: at most 56, or 180 for UD.
    pub private_data_length: usize,
}
growable!(adv_connect_config, private_data_length);

/// How a request is accepted.
#[repr(C)]
pub struct adv_accept_config {
    /// sizeof(adv_accept_config).
    pub size: u32,
    /// 0 or ADV_CONNECT_NO_WAIT.
    pub flags: u32,
    /// Bytes for the requester.
    pub private_data: *const c_void,
    /// How many: at most 196, or 136 for UD.
    pub private_data_length: usize,
}
growable!(adv_accept_config, private_data_length);

/// What is known of the other side of a request or a connection.
#[repr(C)]
pub struct adv_peer_info {
    /// Set it to sizeof(adv_peer_info) before the call.
    pub size: u32,
    /// Its port.
    pub port: u16,
    /// After a refusal, the InfiniBand specification's reason: 8 if nothing listens, 28 if the program said no.
    pub reject_reason: u16,
    /// Its IP address, as text.
    pub ip: [c_char; 48],
    /// Its queue pair, or zeros until it has told. For UD this is where to send datagrams.
    pub endpoint: Endpoint,
    /// Bytes of `private_data` that arrived. The sender's length does not travel, so they are padded with zeros.
    pub private_data_length: u32,
    /// What it sent with its request, acceptance or refusal.
    pub private_data: [u8; 260],
}
growable!(adv_peer_info, private_data);

impl adv_peer_info {
    fn new(address: SocketAddr, offer: Option<&Offer>, private_data: &[u8]) -> Self {
        let ip = address.ip().to_string();
        let mut info = Self {
            size: 0,
            port: address.port(),
            reject_reason: 0,
            ip: std::array::from_fn(|at| ip.as_bytes().get(at).map_or(0, |&byte| byte as c_char)),
            endpoint: offer.map(|offer| offer.endpoint).unwrap_or_default(),
            private_data_length: 0,
            private_data: std::array::from_fn(|at| private_data.get(at).copied().unwrap_or(0)),
        };
        info.private_data_length = private_data.len().min(info.private_data.len()) as u32;
        info
    }
}

/// Listens on `port` of the device's IP address, or on any free port if that is 0. `config` may be NULL.
/// These ports are librdmacm's, not those of TCP or UDP. One that is taken gives -EADDRINUSE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_listen(
    device: Option<&adv_device>,
    port: u16,
    config: *const adv_listen_config,
    out: Option<&mut MaybeUninit<*mut adv_listener>>,
) -> c_int {
    create(out, || {
        // SAFETY: the caller's struct has the size that it states.
        let given = unsafe { growable::read(config) }?;
        let backlog = or_default(given.backlog, ListenConfig::default().backlog);
        let config = ListenConfig { qp_type: qp_type(given.qp_type)?, backlog, address: None };
        required(device, "device")?.raw.listen(port, &config).map(adv_listener)
    })
}

/// Stops listening, and refuses the requests that were not taken. Its connections go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_listener(listener: *mut adv_listener) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(listener) }
}

/// The port that it listens on.
#[unsafe(no_mangle)]
pub extern "C" fn adv_listener_port(listener: Option<&adv_listener>) -> u16 {
    guard_or(0, || Ok(required(listener, "listener")?.0.local_addr().port()))
}

/// Returns a descriptor that is readable while a request waits. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn adv_listener_event_fd(listener: Option<&adv_listener>) -> c_int {
    guard_int(|| Ok(required(listener, "listener")?.0.event_fd().as_raw_fd()))
}

/// Takes the oldest request and returns 1, or returns 0 if none comes within `timeout_ms`. A negative timeout waits
/// for ever.
#[unsafe(no_mangle)]
pub extern "C" fn adv_take_connection_request(
    listener: Option<&adv_listener>,
    timeout_ms: c_int,
    out: Option<&mut MaybeUninit<*mut adv_connection_request>>,
) -> c_int {
    guard_int(|| {
        let out = required(out, "out")?.write(ptr::null_mut());
        let Some(request) = required(listener, "listener")?.0.wait_request(timeout(timeout_ms))? else {
            return Ok(0);
        };
        *out = give(adv_connection_request(Some(request)));
        Ok(1)
    })
}

/// Fills `info`, whose `size` must be set, with who asks and with what private data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_connection_request(
    request: Option<&adv_connection_request>,
    info: *mut adv_peer_info,
) -> c_int {
    guard(|| {
        let request = required(request.and_then(|request| request.0.as_ref()), "request")?;
        let value = adv_peer_info::new(request.peer_addr(), Some(request.offer()), request.private_data());
        // SAFETY: the caller's struct has the size that it states.
        unsafe { growable::write(info, "info", value) }
    })
}

/// Accepts with `qp`, whose receives should be posted, and waits until both queue pairs are ready. `config` may be
/// NULL. It destroys `request` in any case, and a failure refuses it. A requester that has gone gives -ETIMEDOUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_accept(
    request: *mut adv_connection_request,
    qp: Option<&adv_qp>,
    config: *const adv_accept_config,
    out: Option<&mut MaybeUninit<*mut adv_connection>>,
) -> c_int {
    // SAFETY: the caller gives up its handle.
    let request = unsafe { consume(request) };
    create(out, || {
        // SAFETY: the caller's struct has the size that it states.
        let given = unsafe { growable::read(config) }?;
        // SAFETY: the caller passes that many bytes.
        let data = unsafe { array(given.private_data.cast(), given.private_data_length, "private_data") }?;
        let (request, qp) = (request?, &required(qp, "qp")?.0);
        match known_bits(given.flags, ADV_CONNECT_NO_WAIT, "adv_accept_config.flags")? {
            0 => request.accept(qp, data),
            _ => request.start_accept(qp, data),
        }
        .map(adv_connection)
    })
}

/// Refuses, with at most 148 bytes of private data, or 136 for UD. It destroys and refuses `request` in any case.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_reject(
    request: *mut adv_connection_request,
    private_data: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the caller gives up its handle, and passes that many bytes.
    guard(|| unsafe { consume(request)?.reject(array(private_data.cast(), length, "private_data")?) })
}

/// Connects `qp`, whose receives should be posted, to the listener on `port` of `host`, a name or an IP address.
/// It waits until both queue pairs are ready, and `config` may be NULL. A refusal gives -ECONNREFUSED and silence
/// -ETIMEDOUT; `qp` may then try again. For UD it only looks up the listener's queue pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_connect(
    qp: Option<&adv_qp>,
    host: *const c_char,
    port: u16,
    config: *const adv_connect_config,
    out: Option<&mut MaybeUninit<*mut adv_connection>>,
) -> c_int {
    create(out, || {
        // SAFETY: the caller passes a C string or NULL, and a struct with the size that it states.
        let (host, given) = unsafe { (required(text(host, "host")?, "host")?, growable::read(config)?) };
        // SAFETY: the caller passes that many bytes.
        let data = unsafe { array(given.private_data.cast(), given.private_data_length, "private_data") }?;
        let default_ms = ConnectConfig::default().timeout.as_millis() as u32;
        let no_port =
            |_| Error::invalid(format!("source_port is {}, and can be at most 65535", given.source_port));
        let config = ConnectConfig {
            timeout: Duration::from_millis(or_default(given.timeout_ms, default_ms).into()),
            source_port: given.source_port.try_into().map_err(no_port)?,
            ..ConnectConfig::default()
        };
        let qp = &required(qp, "qp")?.0;
        let peer = resolve(host.trim(), port, qp.device().info().gid.ip().is_ipv4())?;
        match known_bits(given.flags, ADV_CONNECT_NO_WAIT, "adv_connect_config.flags")? {
            0 => qp.connect_to(peer, data, &config),
            _ => qp.start_connect(peer, data, &config),
        }
        .map(adv_connection)
    })
}

/// Fills `info`, whose `size` must be set. To read a refusal's private data, connect with ADV_CONNECT_NO_WAIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_connection(
    connection: Option<&adv_connection>,
    info: *mut adv_peer_info,
) -> c_int {
    guard(|| {
        let connection = &required(connection, "connection")?.0;
        let value = adv_peer_info {
            reject_reason: connection.reject_reason().unwrap_or(0),
            ..adv_peer_info::new(
                connection.peer_addr(),
                connection.peer_offer().as_ref(),
                &connection.private_data(),
            )
        };
        // SAFETY: the caller's struct has the size that it states.
        unsafe { growable::write(info, "info", value) }
    })
}

/// Returns a descriptor that is readable while an event waits. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn adv_connection_event_fd(connection: Option<&adv_connection>) -> c_int {
    guard_int(|| Ok(required(connection, "connection")?.0.event_fd().as_raw_fd()))
}

/// Takes the oldest event and returns it, as one of ADV_CONNECTION_, or returns 0 if none comes within `timeout_ms`.
/// A negative timeout waits for ever.
#[unsafe(no_mangle)]
pub extern "C" fn adv_take_connection_event(connection: Option<&adv_connection>, timeout_ms: c_int) -> c_int {
    guard_int(|| {
        let event = required(connection, "connection")?.0.wait_event(timeout(timeout_ms))?;
        Ok(event.map_or(0, |event| event as c_int))
    })
}

/// Returns 0, or after ADV_CONNECTION_FAILED the negative errno that a waiting call would have, with its message.
#[unsafe(no_mangle)]
pub extern "C" fn adv_connection_error(connection: Option<&adv_connection>) -> c_int {
    guard(|| required(connection, "connection")?.0.error().map_or(Ok(()), Err))
}

/// Ends the connection or the attempt, without waiting. Both sides then get ADV_CONNECTION_DISCONNECTED.
#[unsafe(no_mangle)]
pub extern "C" fn adv_disconnect(connection: Option<&adv_connection>) -> c_int {
    guard(|| required(connection, "connection")?.0.disconnect())
}

/// Disconnects, if nobody has, and gives up the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_connection(connection: *mut adv_connection) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(connection) }
}

/// # Safety
/// `handle` must be NULL, or a live handle that is never used again.
unsafe fn consume(handle: *mut adv_connection_request) -> Result<raw::ConnectionRequest> {
    // SAFETY: the caller's promise is the same.
    unsafe {
        let request = handle.as_mut().and_then(|handle| handle.0.take());
        destroy(handle);
        required(request, "request")
    }
}

fn timeout(milliseconds: c_int) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

/// The address of `host`, in the device's family if it has one there.
fn resolve(host: &str, port: u16, ipv4: bool) -> Result<SocketAddr> {
    let unknown =
        || Error::new(libc::EHOSTUNREACH, format!("cannot find the host {host:?}; give its IP address"));
    let found = (host.trim_matches(['[', ']']), port).to_socket_addrs().map_err(|_| unknown())?;
    found.min_by_key(|address| address.is_ipv4() != ipv4).ok_or_else(unknown)
}
