//! The UDP ports of the devices that share one IP address.
//!
//! The first device has slot 0 and port 4791, the only one that NICs send to. Later ones take the next free slot,
//! which their queue pair numbers carry, so that a GID and a number are enough to find them.

use crate::wire::ROCE_PORT;

/// Below Linux's ephemeral range, so that outgoing connections do not take these.
const LATER_PORTS: u16 = 24791;

pub fn port_of(slot: u8) -> u16 {
    if slot == 0 { ROCE_PORT } else { LATER_PORTS + u16::from(slot) }
}

pub fn slot_of(port: u16) -> Option<u8> {
    (0..=u8::MAX).find(|&slot| port_of(slot) == port)
}

/// The ports to try in turn. The last is 0, for any that is free.
pub fn candidates() -> impl Iterator<Item = u16> {
    (0..=u8::MAX).map(port_of).chain([0])
}
