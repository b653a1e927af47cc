//! The command line, in its short form and in that of the original xskrtt.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use adverb::xsk::{Config, Envelope, Mode};
use clap::value_parser;
use macaddr::MacAddr6;

use super::message;
use crate::usage::Usage;

const DEFAULT_PORT: u16 = 4793;
/// Every probe's stamps are kept until the end.
const MAX_COUNT: i64 = 1_000_000;
const MAX_DURATION: Duration = Duration::from_secs(60);

/// Split a round trip into host, driver and fabric time, with AF_XDP and the NIC's timestamps
///
/// One side serves and the other probes. Where a NIC has no timestamps the nearest software ones are used, and
/// each figure says which it rests on. It needs CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF.
#[derive(clap::Parser)]
#[command(override_usage = "adverb xskrtt [OPTIONS] IFNAME
       adverb xskrtt [OPTIONS] -c IFNAME PEER_IP
       adverb xskrtt [OPTIONS] [-c] IFNAME SRC_MAC DST_MAC SRC_IP DST_IP PORT QUEUE")]
pub struct Args {
    /// The Ethernet or VLAN interface
    #[arg(value_name = "IFNAME")]
    pub interface: String,
    /// With -c, the server's IPv4 or IPv6 address; or the six addresses and numbers of the original xskrtt
    #[arg(value_name = "PEER_IP")]
    rest: Vec<String>,
    /// Probe, instead of serving
    #[arg(short, long)]
    client: bool,
    /// The UDP port, the same on both sides [default: 4793]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Probes to send [default: 1000], or to answer before exiting [default: no limit]
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..=MAX_COUNT))]
    pub count: Option<u32>,
    /// From one probe to the next
    #[arg(long, default_value = "1ms", value_parser = duration)]
    pub interval: Duration,
    /// How long a probe waits for its replies
    #[arg(long, default_value = "200ms", value_parser = duration)]
    pub timeout: Duration,
    /// Bytes of UDP payload [default: 32, and in a reply as many as in its request]
    #[arg(short, long, value_parser = value_parser!(u16).range(message::LEN as i64..))]
    pub size: Option<u16>,
    /// Have the server wait this long before it answers, to see that it shows in PEER_XSK_TIME
    #[arg(long, conflicts_with = "client", value_parser = duration)]
    pub delay: Option<Duration>,
    /// Run on this CPU, and the thread of -t on the next
    #[arg(short = 'a', long)]
    pub cpu: Option<u32>,

    /// Print the figures of every probe too
    #[arg(long, help_heading = "Output", conflicts_with = "json")]
    pub each: bool,
    /// One line for each figure, in place of the diagram and the table
    #[arg(short = 'P', long, help_heading = "Output", conflicts_with = "json")]
    pub plain: bool,
    /// One JSON document, with every raw timestamp
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Describe every packet on standard error
    #[arg(short, long, help_heading = "Output")]
    pub debug: bool,

    /// zero-copy, native or generic [default: the first that works]
    #[arg(long, help_heading = "AF_XDP")]
    mode: Option<Mode>,
    /// The queue to send on [default: 0]
    #[arg(long, help_heading = "AF_XDP")]
    queue: Option<u32>,
    /// Add a rule to the NIC that steers the port to that queue, instead of receiving on all
    #[arg(long, help_heading = "AF_XDP")]
    steer: bool,
    /// Use only this IP address of the interface
    #[arg(long, help_heading = "AF_XDP", value_name = "IP", value_parser = ip)]
    address: Option<IpAddr>,
    /// Frames in each ring, a power of two [default: 1024]
    #[arg(short = 'R', long, help_heading = "AF_XDP", value_name = "FRAMES")]
    ring_size: Option<u32>,
    /// Run the driver by polling, in preference to its interrupts
    #[arg(short = 'p', long, help_heading = "AF_XDP")]
    busy_poll: bool,
    /// Do that polling on a second thread
    #[arg(short, long, help_heading = "AF_XDP", requires = "busy_poll")]
    pub threaded: bool,
    /// Set napi_defer_hard_irqs=2 and gro_flush_timeout=2000000 for the run, which keeps interrupts off
    #[arg(long, help_heading = "AF_XDP", requires = "busy_poll")]
    defer_irqs: bool,
    /// Bind without XDP_USE_NEED_WAKEUP
    #[arg(long, help_heading = "AF_XDP", conflicts_with = "need_wakeup")]
    no_need_wakeup: bool,
    /// Leave UDP checksums to the NIC
    #[arg(short = 'C', long, help_heading = "AF_XDP", conflicts_with = "no_checksum")]
    pub offload_checksum: bool,
    /// Send no UDP checksums
    #[arg(short = 'i', long, help_heading = "AF_XDP")]
    pub no_checksum: bool,

    /// Bind with XDP_USE_NEED_WAKEUP
    #[arg(short = 'w', help_heading = "Flags of the original that are always in effect")]
    need_wakeup: bool,
    /// Measure TX_XSK_TO_DEV
    #[arg(short = 'S', help_heading = "Flags of the original that are always in effect")]
    _scheduled_time: bool,
    /// Build a request's headers before its clock starts
    #[arg(short = 'f', help_heading = "Flags of the original that are always in effect")]
    _prefill: bool,
}

/// What to be. The envelope is the one that the original's form spells out.
#[derive(Debug, PartialEq)]
pub enum Role {
    Server(Option<Envelope>),
    Client(SocketAddr, Option<Envelope>),
}

impl Args {
    pub fn resolve(&self) -> Result<(Role, Config), Usage> {
        let mut config = Config::new(self.port.unwrap_or(DEFAULT_PORT));
        (config.address, config.mode, config.queue) = (self.address, self.mode, self.queue.unwrap_or(0));
        (config.steer, config.need_wakeup, config.timestamps) = (self.steer, !self.no_need_wakeup, true);
        (config.busy_poll, config.defer_irqs) = (self.busy_poll, self.defer_irqs);
        config.ring_size = self.ring_size.map(ring_size).transpose()?;
        if self.timeout.is_zero() {
            return Err(Usage("--timeout must be more than 0".into()));
        }
        let role = match (self.client, &self.rest[..]) {
            (false, []) => Role::Server(None),
            (true, [peer]) => Role::Client(SocketAddr::new(ip(peer)?, config.port), None),
            (_, [source_mac, destination_mac, source, destination, port, queue]) => {
                if self.port.is_some() || self.queue.is_some() || self.address.is_some() {
                    return Err(Usage("the long form already gives --port, --queue and --address".into()));
                }
                config.port = field::<std::num::NonZeroU16>(port, "UDP port from 1 to 65535")?.get();
                config.queue = field(queue, "queue number")?;
                let [from, to] = [ip(source)?, ip(destination)?].map(|ip| SocketAddr::new(ip, config.port));
                if from.is_ipv4() != to.is_ipv4() {
                    return Err(Usage(format!("{source} and {destination} must both be IPv4, or both IPv6")));
                }
                config.address = Some(from.ip());
                let mac =
                    |text| field(text, "MAC address such as 02:00:5e:10:00:01").map(MacAddr6::into_array);
                let envelope = Some(Envelope::new(mac(source_mac)?, mac(destination_mac)?, from, to));
                if self.client { Role::Client(to, envelope) } else { Role::Server(envelope) }
            }
            (true, []) => return Err(Usage(format!("name the server: -c {} PEER_IP", self.interface))),
            (false, [peer]) => return Err(Usage(format!("to probe {peer}, add -c; a server takes no peer"))),
            _ => {
                let forms = "nothing, or PEER_IP, or SRC_MAC DST_MAC SRC_IP DST_IP PORT QUEUE";
                return Err(Usage(format!("after IFNAME comes {forms}, not {} arguments", self.rest.len())));
            }
        };
        Ok((role, config))
    }

    pub(super) fn request_len(&self) -> usize {
        self.size.map_or(message::LEN, usize::from)
    }
}

fn field<T: FromStr>(text: &str, what: &str) -> Result<T, Usage> {
    text.trim().parse().map_err(|_| Usage(format!("{text:?} is no {what}")))
}

/// Brackets and a zone are allowed, and add nothing: the interface is named anyway.
fn ip(text: &str) -> Result<IpAddr, Usage> {
    let bare = text.trim().trim_matches(['[', ']']).split('%').next().unwrap_or_default();
    field(bare, "IP address").map(|ip: IpAddr| ip.to_canonical())
}

/// The original takes smaller rings than a socket has.
fn ring_size(frames: u32) -> Result<u32, Usage> {
    let (least, most) = Config::RING_SIZES.into_inner();
    match frames.is_power_of_two() && frames <= most {
        true => Ok(frames.max(least)),
        false => Err(Usage(format!("-R takes a power of two up to {most}, not {frames}"))),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if time <= MAX_DURATION { Ok(time) } else { Err("the most is 60s".into()) }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn resolve(line: &str) -> Result<(Role, Config), String> {
        let args = Args::try_parse_from(line.split(' ')).map_err(|error| error.to_string())?;
        args.resolve().map_err(|error| error.0)
    }

    #[test]
    fn the_form_and_flags_of_the_original_are_taken() {
        let line = "xskrtt -a 1 -C -d -f -p -P -R 16 -s 100 -S -t -w -c eth0 02:00:00:00:00:0A 02:00:00:00:00:0b ::1 ::2 7 3";
        let (role, config) = resolve(line).unwrap();
        let [from, to] = ["[::1]:7", "[::2]:7"].map(|end| end.parse().unwrap());
        assert_eq!(
            role,
            Role::Client(to, Some(Envelope::new([2, 0, 0, 0, 0, 10], [2, 0, 0, 0, 0, 11], from, to)))
        );
        assert_eq!((config.port, config.queue, config.ring_size, config.busy_poll), (7, 3, Some(64), true));
    }

    #[test]
    fn a_peer_may_be_written_as_other_tools_print_it() {
        for peer in ["fe80::2", "[fe80::2]", "FE80::2%eth0"] {
            let role = resolve(&format!("xskrtt -c eth0 {peer} --port 9")).unwrap().0;
            assert_eq!(role, Role::Client("[fe80::2]:9".parse().unwrap(), None));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (line, expected) in [
            ("xskrtt eth0 192.0.2.2", "add -c"),
            ("xskrtt -c eth0", "PEER_IP"),
            ("xskrtt -c eth0 server", "\"server\" is no IP address"),
            ("xskrtt eth0 a b c", "not 3 arguments"),
            ("xskrtt eth0 02:00 02:00:00:00:00:02 ::1 ::2 7 0", "\"02:00\" is no MAC address"),
            ("xskrtt eth0 02:00:00:00:00:01 02:00:00:00:00:02 ::1 192.0.2.2 7 0", "both be IPv4"),
            ("xskrtt eth0 02:00:00:00:00:01 02:00:00:00:00:02 ::1 ::2 0 0", "\"0\" is no UDP port"),
            ("xskrtt eth0 -R 1000", "power of two"),
            ("xskrtt eth0 -s 31", "32"),
            ("xskrtt eth0 -t", "--busy-poll"),
            ("xskrtt eth0 --mode fast", "zero-copy, native and generic"),
        ] {
            let error = resolve(line).unwrap_err();
            assert!(error.contains(expected), "{line}: {error}");
        }
    }
}
