//! Opening a socket: each step takes the best that the driver offers, and notes why it got no better.

#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{XDP_COPY, XDP_USE_NEED_WAKEUP, XDP_USE_SG, XDP_ZEROCOPY};
use netlink_socket2::NetlinkSocket;
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::attachment::{self, Attachment};
use super::btf;
use super::envelope::{ETHERNET_LEN, VLAN_TAG_LEN};
use super::interface::{Interface, Offloads};
use super::program::{Filter, Stamping, Tags};
use super::queue::{Queue, RECEIVE_ROOM, Sizes};
use super::receiver::Receiver;
use super::router::Router;
use super::settings::Settings;
use super::transmitter::{Binding, Transmitter};
use super::types::{Config, Info, Mode};
use crate::error::{Error, Result};
use crate::net::LocalAddress;

/// How long a process that was just killed may take to let go of its program and port.
const EXIT_TIME: Duration = Duration::from_millis(300);
/// The kernel frees a closed socket's queue and locked memory later, from a work queue.
const RELEASE_TIME: Duration = Duration::from_secs(3);
/// Many drivers reset the NIC for XDP, and the link must then be negotiated again.
const CARRIER_TIME: Duration = Duration::from_secs(10);
/// The program compares with each address, and each takes a descriptor.
const MAX_ADDRESSES: usize = 256;
/// What the kernel adds to the MTU to see whether a frame fits one chunk: header, two tags and checksum.
const FRAME_OVERHEAD: usize = ETHERNET_LEN + 2 * VLAN_TAG_LEN + 4;

/// An open socket's parts. They are dropped in this order, so the settings are restored after the program is gone.
pub struct Parts {
    _attachment: Attachment,
    pub transmitter: Transmitter,
    /// The first is on the queue that sends.
    pub receivers: Vec<Receiver>,
    _settings: Settings,
    pub router: Arc<Router>,
    pub info: Info,
}

pub fn open(name: &str, config: &Config) -> Result<Parts> {
    config.check()?;
    let mut netlink = NetlinkSocket::new();
    let interface = Interface::named(&mut netlink, name)?;
    let (interface, physical) = choose_device(&mut netlink, interface, config)?;
    check_capabilities(name)?;
    let host = LocalAddress::all()?;
    let addresses = choose_addresses(&interface, &host, config)?;
    let reserved = patiently(
        EXIT_TIME,
        |error: &Error| matches!(error.errno(), libc::EBUSY | libc::EADDRINUSE),
        || match Interface::with_index(&mut netlink, physical.index)?.has_program {
            true => Err(attachment::occupied(&physical)),
            false => Router::reserve_port(&interface, &addresses, config.port),
        },
    )?;

    let mut notes = Vec::new();
    let mut settings = Settings::of(&physical)?;
    let offloads = physical.offloads(&mut netlink);
    let (stamping, nic_stamps) = choose_stamping(config, offloads, &mut settings, &mut notes);
    let vlan = interface.vlan.map(|(id, _)| id);
    let from_driver = offloads.rx_vlan_tag.then(|| btf::find_function("bpf_xdp_metadata_rx_vlan_tag").ok());
    let tags = from_driver.flatten().map_or(Tags::InFrame, Tags::FromDriver);
    let filter = Filter {
        mac: interface.mac,
        addresses,
        port: config.port,
        second_port: config.second_port,
        vlan: vlan.unwrap_or(0),
        tags,
    };
    let mut attachment = settings.watching_offloads(|settings| {
        Attachment::new(&mut netlink, &physical, &filter, config.mode, stamping, || {
            if physical.vlan.is_some() || !physical.is_virtual && settings.keep_vlan_tags() {
                return Tags::InFrame;
            }
            notes.push("stripped VLAN tags cannot be checked".into());
            Tags::Hidden
        })
    })?;
    notes.append(&mut attachment.notes);

    // Attaching can change the number of queues: virtio-net adds some.
    let (receiving, sending) = settings.queues().unwrap_or((u32::MAX, u32::MAX));
    let count = receiving.min(physical.max_queues);
    // The kernel would bind a queue that only receives, and then never look at its TX ring.
    if config.queue >= count.min(sending) {
        let last = count.min(sending).saturating_sub(1);
        return Err(Error::invalid(format!(
            "{name} has no queue {}: its queues are 0 to {last}",
            config.queue
        )));
    }
    let stamped_for = config.timestamps.then_some(interface.mac);
    let (receivers, binding) =
        bind_queues(&physical, config, &attachment, count, settings.receive_ring(), stamped_for, &mut notes)?;
    let sender = receivers[0].queue.clone();
    let transmitter =
        Transmitter::new(sender.clone(), binding).map_err(|e| Error::os("map AF_XDP rings", e))?;
    if config.steer {
        settings.steer(&physical, SocketAddr::new(filter.addresses[0], config.port), config.queue)?;
    }
    if config.defer_irqs {
        settings.defer_irqs(&physical)?;
    }
    if physical.carrier {
        // If it stays away, the frames that are dropped for it are counted.
        let mut has_carrier =
            || Interface::with_index(&mut netlink, physical.index).is_ok_and(|now| now.carrier);
        let _ = patiently(CARRIER_TIME, |()| true, || has_carrier().then_some(()).ok_or(()));
    }

    let link_frame = interface.mtu as usize + ETHERNET_LEN + vlan.map_or(0, |_| VLAN_TAG_LEN);
    let ring_frame = if binding.multi_buffer { transmitter.max_frame() } else { RECEIVE_ROOM };
    let mut info = Info {
        mode: match (binding.zero_copy, attachment.native) {
            (true, _) => Mode::ZeroCopy,
            (false, true) => Mode::Native,
            (false, false) => Mode::Generic,
        },
        description: String::new(),
        mac: interface.mac,
        vlan,
        queues: receivers.len() as u32,
        ring_size: sender.sizes.receive,
        max_frame: link_frame.min(ring_frame),
        pages: sender.pages(),
        hardware_rx_timestamps: attachment.hardware_stamps,
        hardware_tx_timestamps: nic_stamps
            && offloads.tx_timestamp
            && binding.zero_copy
            && sender.tx_metadata,
        // In copy mode the kernel computes what the NIC cannot, but on virtio-net it may ignore all metadata.
        checksum_offload: sender.tx_metadata
            && if binding.zero_copy { offloads.tx_checksum } else { !physical.is_virtio },
    };
    info.description = describe(&info, config, binding, &notes);
    let router = Arc::new(Router::new(netlink, interface, host, reserved, config.port));
    Ok(Parts { _attachment: attachment, transmitter, receivers, _settings: settings, router, info })
}

/// The interface as frames show it, and the device that gets the rings.
///
/// A VLAN's rings are on its parent, unless the program would see no tags there. On the VLAN itself the kernel adds
/// and checks them.
fn choose_device(
    netlink: &mut NetlinkSocket,
    interface: Interface,
    config: &Config,
) -> Result<(Interface, Interface)> {
    let parent = interface.physical(netlink)?;
    let may_be_generic = match config.mode {
        None => !parent.offloads(netlink).rx_vlan_tag,
        mode => mode == Some(Mode::Generic),
    };
    Ok(match interface.vlan {
        Some(_) if parent.is_virtual && may_be_generic => {
            (Interface { vlan: None, ..interface.clone() }, interface)
        }
        _ => (interface, parent),
    })
}

fn check_capabilities(name: &str) -> Result<()> {
    let held = rustix::thread::capabilities(None)
        .map_err(|e| Error::os("read this thread's capabilities", e))?
        .effective;
    let needed = [
        (CapabilitySet::NET_RAW, "CAP_NET_RAW"),
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
        (CapabilitySet::BPF | CapabilitySet::SYS_ADMIN, "CAP_BPF"),
    ];
    let missing: Vec<_> =
        needed.into_iter().filter(|(any, _)| !held.intersects(*any)).map(|(_, name)| name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let missing = missing.join(", ");
    let message = format!(
        "AF_XDP needs {missing}, which this process lacks; run it as root, grant {} with setcap, or use udp:{name}",
        missing.to_lowercase().replace(' ', "") + "+ep"
    );
    Err(Error::new(libc::EPERM, message))
}

fn choose_addresses(interface: &Interface, host: &[LocalAddress], config: &Config) -> Result<Vec<IpAddr>> {
    if let Some(address) = config.address {
        return Ok(vec![address.to_canonical()]);
    }
    let own = host.iter().filter(|address| address.index == interface.index).map(|address| address.ip);
    let mut addresses = Vec::new();
    for ip in own.take(if config.steer { 1 } else { MAX_ADDRESSES + 1 }) {
        if !addresses.contains(&ip) {
            addresses.push(ip);
        }
    }
    let problem = match addresses.len() {
        0 => "has no IP address; give it one with `ip address add`".into(),
        1..=MAX_ADDRESSES => return Ok(addresses),
        _ => format!("has more than {MAX_ADDRESSES} addresses; name the one to use"),
    };
    Err(Error::new(libc::EADDRNOTAVAIL, format!("{} {problem}", interface.name)))
}

/// What the program should stamp, and whether the NIC's timestamping is on.
fn choose_stamping(
    config: &Config,
    offloads: Offloads,
    settings: &mut Settings,
    notes: &mut Vec<String>,
) -> (Stamping, bool) {
    if !config.timestamps {
        return (Stamping::Off, false);
    }
    if config.mode == Some(Mode::Generic) || !(offloads.rx_timestamp || offloads.tx_timestamp) {
        return (Stamping::Software, false);
    }
    if let Err(error) = settings.enable_timestamping() {
        notes.push(format!("no hardware timestamps: {error}"));
        return (Stamping::Software, false);
    }
    match offloads.rx_timestamp.then(|| btf::find_function("bpf_xdp_metadata_rx_timestamp")) {
        Some(Ok(function)) => return (Stamping::Hardware(function), true),
        Some(Err(error)) => {
            notes.push(format!("no hardware RX timestamps, for want of the kernel's BTF: {error}"))
        }
        None => {}
    }
    (Stamping::Software, true)
}

/// Binds the queue that sends and then, unless traffic is steered there, all the others.
fn bind_queues(
    interface: &Interface,
    config: &Config,
    attachment: &Attachment,
    count: u32,
    nic_ring: Option<u32>,
    stamped_for: Option<[u8; 6]>,
    notes: &mut Vec<String>,
) -> Result<(Vec<Receiver>, Binding)> {
    let name = &interface.name;

    let others = (0..count).filter(|&id| id != config.queue && !config.steer);
    let mut wanted = Binding {
        zero_copy: attachment.native && config.mode != Some(Mode::Native),
        // Generic XDP sees a sender's whole GSO batch on a virtual link. Some drivers refuse zero-copy with this.
        multi_buffer: !attachment.native || interface.mtu as usize + FRAME_OVERHEAD > RECEIVE_ROOM,
        need_wakeup: config.need_wakeup,
        busy_poll: config.busy_poll,
    };
    let ring_size =
        choose_ring_size(config, others.clone().count() + 1, nic_ring.filter(|_| wanted.zero_copy));
    let mut receivers = Vec::new();
    for id in [config.queue].into_iter().chain(others) {
        let sends = receivers.is_empty();
        let sizes = Sizes { receive: ring_size, send: if sends { ring_size / 2 } else { 0 } };
        let short_of_memory = |error: &Error| error.errno() == libc::ENOBUFS;
        let queue =
            patiently(EXIT_TIME, short_of_memory, || Queue::create(id, sizes, sends && config.timestamps))?;
        let receiver =
            Receiver::new(Arc::new(queue), stamped_for).map_err(|e| Error::os("map AF_XDP rings", e))?;
        match bind(&receiver.queue, interface, wanted, config.mode, notes) {
            Ok(binding) if sends => wanted = binding,
            Ok(_) => {}
            // A driver that does not report its queues may use fewer than it can have.
            Err(Errno::INVAL) if !sends && config.mode != Some(Mode::ZeroCopy) => break,
            Err(errno) => {
                let error = Error::os(format_args!("bind an AF_XDP socket to queue {id} of {name}"), errno);
                return Err(match errno {
                    Errno::BUSY => error.cure(format_args!("another program has one there; use udp:{name}")),
                    _ if config.mode == Some(Mode::ZeroCopy) => error.cure(
                        "the driver refuses zero-copy, at least at this MTU; native mode copies instead",
                    ),
                    _ => error,
                });
            }
        }
        if config.busy_poll {
            receiver.queue.prefer_busy_polling()?;
        }
        attachment.add(&receiver.queue)?;
        receivers.push(receiver);
    }
    Ok((receivers, wanted))
}

/// A zero-copy driver fills all of `nic_ring` from the fill ring, and stalls or drops if that leaves it empty.
fn choose_ring_size(config: &Config, queues: usize, nic_ring: Option<u32>) -> u32 {
    let asked = config.ring_size.unwrap_or(if queues <= 8 { 1024 } else { 512 });
    let most = *Config::RING_SIZES.end();
    asked.max(nic_ring.map_or(0, |frames| (2 * frames.min(most / 2)).next_power_of_two()))
}

/// Binds one queue, giving up zero-copy and then multi-buffer if it must.
fn bind(
    queue: &Queue,
    interface: &Interface,
    mut binding: Binding,
    forced: Option<Mode>,
    notes: &mut Vec<String>,
) -> rustix::io::Result<Binding> {
    let attempt = |binding: Binding| {
        let flags = if binding.zero_copy { XDP_ZEROCOPY } else { XDP_COPY }
            | if binding.multi_buffer { XDP_USE_SG } else { 0 }
            | if binding.need_wakeup { XDP_USE_NEED_WAKEUP } else { 0 };
        patiently(RELEASE_TIME, |&errno| errno == Errno::BUSY, || queue.bind(interface.index, flags))
    };
    let mut refusal = None;
    let mut outcome = attempt(binding);
    if let Err(errno) = outcome
        && binding.zero_copy
        && forced.is_none()
        && errno != Errno::BUSY
    {
        (binding.zero_copy, refusal) = (false, Some(errno));
        outcome = attempt(binding);
    }
    if outcome == Err(Errno::INVAL) && binding.multi_buffer {
        binding.multi_buffer = false;
        outcome = attempt(binding).inspect(|()| notes.push("no multi-buffer: it needs Linux 6.6".into()));
    }
    outcome?;
    let place = if queue.sizes.send > 0 { String::new() } else { format!(" on queue {}", queue.id) };
    notes.extend(refusal.map(|errno| format!("no zero-copy{place}: {errno}")));
    Ok(binding)
}

fn describe(info: &Info, config: &Config, binding: Binding, notes: &[String]) -> String {
    let source = |hardware| if hardware { "hardware" } else { "software" };
    let facts = [
        Some(format!("{} XDP", info.mode)),
        info.vlan.map(|id| format!("VLAN {id}")),
        Some(match (config.steer, info.queues) {
            (true, _) => format!("steered to queue {}", config.queue),
            (false, 1) => "1 queue".into(),
            (false, queues) => format!("{queues} queues"),
        }),
        Some(format!("rings of {} on {}", info.ring_size, info.pages)),
        binding.multi_buffer.then(|| "multi-buffer".into()),
        config.need_wakeup.then(|| "need_wakeup".into()),
        config.busy_poll.then(|| "busy polling".into()),
        config.defer_irqs.then(|| "deferred interrupts".into()),
        config.timestamps.then(|| {
            format!(
                "{} RX and {} TX timestamps",
                source(info.hardware_rx_timestamps),
                source(info.hardware_tx_timestamps)
            )
        }),
    ];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
    notes.iter().fold(facts, |text, note| format!("{text}; {note}"))
}

/// Repeats `attempt` for up to `patience`, while its error is one that `passes` with time.
fn patiently<T, E>(
    patience: Duration,
    passes: impl Fn(&E) -> bool,
    mut attempt: impl FnMut() -> std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if passes(&error) && started.elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(5))
            }
            outcome => return outcome,
        }
    }
}

#[test]
fn in_zero_copy_mode_a_ring_holds_twice_the_nics() {
    let size =
        |ring_size, queues, nic| choose_ring_size(&Config { ring_size, ..Config::new(1) }, queues, nic);
    assert_eq!([size(None, 8, None), size(None, 9, None), size(None, 1, Some(256))], [1024, 512, 1024]);
    assert_eq!([size(None, 9, Some(1024)), size(Some(64), 1, Some(2040))], [2048, 4096]);
    assert_eq!(size(None, 1, Some(u32::MAX)), 32768);
}
