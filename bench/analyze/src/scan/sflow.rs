//! The frames that a switch sampled, out of an sFlow version 5 datagram (sflow.org, `sflow_version_5.txt`).

use std::iter;

use adverb::wire::ip::UDP_LEN;

use super::file::Frame;
use super::layers::{Bytes, Ip};

const PORT: u16 = 6343;
const FLOW_SAMPLE: u32 = 1;
const EXPANDED_FLOW_SAMPLE: u32 = 3;
const SAMPLED_HEADER: u32 = 1;

/// The start of one frame.
pub struct Sample<'a> {
    pub frame: Frame<'a>,
    /// The switch takes one frame in this many.
    pub rate: u32,
}

/// The samples in a UDP datagram, if it is sFlow. They have no times of their own, and get `time_ns`.
pub fn samples<'a>(ip: &Ip<'a>, time_ns: u64) -> Option<impl Iterator<Item = Sample<'a>> + use<'a>> {
    let datagram = ip.payload.skip(UDP_LEN)?;
    let agent_len = match (datagram.u32(0)?, datagram.u32(4)?) {
        (5, 1) => 4,
        (5, 2) => 16,
        _ => return None,
    };
    // After the agent's address: its number, a sequence number and its uptime.
    let list = datagram.skip(8 + agent_len + 12)?;
    // A collector may listen on any port. There, the samples must fill the datagram exactly.
    let is_filled = || 4 + tagged(list).map(|(_, body)| 8 + body.length).sum::<usize>() == list.length;
    (ip.payload.u16(2)? == PORT || is_filled()).then_some(())?;
    Some(tagged(list).filter_map(move |(format, body)| sample(format, body, time_ns)))
}

/// The formats and bodies in a list that starts with their count.
fn tagged(list: Bytes<'_>) -> impl Iterator<Item = (u32, Bytes<'_>)> {
    let mut rest = list.skip(4);
    let entries = iter::from_fn(move || {
        let entry = rest?;
        let (length, body) = (entry.u32(4)? as usize, entry.skip(8)?);
        rest = body.skip(length);
        Some((entry.u32(0)?, body.take(length)))
    });
    entries.take(list.u32(0).unwrap_or(0) as usize)
}

fn sample(format: u32, body: Bytes<'_>, time_ns: u64) -> Option<Sample<'_>> {
    let (rate_at, records_at) = match format {
        FLOW_SAMPLE => (8, 28),
        EXPANDED_FLOW_SAMPLE => (12, 40),
        _ => return None,
    };
    let (_, header) = tagged(body.skip(records_at)?).find(|&(format, _)| format == SAMPLED_HEADER)?;
    // sFlow's Ethernet, IPv4 and IPv6, as tcpdump.org's link types.
    let link_type = match header.u32(0)? {
        1 => 1,
        11 | 12 => 101,
        _ => return None,
    };
    let captured = header.skip(16)?.take(header.u32(12)? as usize).captured;
    // The frame's length includes what the switch stripped, such as the FCS.
    let length = (header.u32(4)?.saturating_sub(header.u32(8)?) as usize).max(captured.len());
    Some(Sample {
        frame: Frame { time_ns, link_type, interface: 0, captured, length },
        rate: body.u32(rate_at)?,
    })
}
