//! The UDP ports of the devices that share one IP address.
//!
//! The first device has slot 0 and port 4791, the only one that NICs send to. Later ones take the next free slot,
//! which their queue pair numbers carry, so that a GID and a number are enough to find them.

use super::ROCE_PORT;

/// The first device's second port, for hosts where 4791 is dropped. Later devices' ports follow it, below Linux's
/// ephemeral range, so that outgoing connections do not take them.
pub const ALTERNATE: u16 = 24791;
/// Slots from here on would give queue pair numbers that begin with 0xff, as those of Marvell's NICs do.
pub const SLOTS: u8 = 252;

/// The port of the device in this slot.
pub fn port_of(slot: u8) -> u16 {
    if slot == 0 { ROCE_PORT } else { ALTERNATE + u16::from(slot) }
}

/// The inverse of [`port_of`].
pub fn slot_of(port: u16) -> Option<u8> {
    (0..SLOTS).find(|&slot| port_of(slot) == port)
}

/// The ports to try in turn. The last is 0, for any that is free.
pub fn candidates() -> impl Iterator<Item = u16> {
    (0..SLOTS).map(port_of).chain([0])
}
