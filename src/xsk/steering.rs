//! One steering rule of our own in a NIC's table, beside whatever others have put there.

#![forbid(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::ioctl::Ethtool;

// From linux/ethtool.h.
const COUNT_RULES: u32 = 0x2e;
const GET_RULE: u32 = 0x2f;
const LIST_RULES: u32 = 0x30;
const DELETE_RULE: u32 = 0x31;
const INSERT_RULE: u32 = 0x32;
const UDP_V4_FLOW: u32 = 2;
const UDP_V6_FLOW: u32 = 6;
/// In a table's size: the driver can choose a rule's location.
const CHOOSES_LOCATIONS: u64 = 1 << 31;
const ANY_LOCATION: u32 = u32::MAX;

// `struct ethtool_rxnfc` as 32-bit words, where 64-bit fields are aligned to 8 bytes.
const TABLE_SIZE: usize = 2;
const FLOW_TYPE: usize = 4;
const FIELDS: usize = 5;
const MASKS: usize = 23;
const MASKS_END: usize = 41;
const QUEUE: usize = 42;
const LOCATION: usize = 44;
const RULE_COUNT: usize = 46;
const LOCATIONS: usize = 47;
const WORDS: usize = 48;

#[derive(Clone, Debug, PartialEq, Eq)]
struct Command(Vec<u32>);

impl Command {
    fn new(number: u32) -> Self {
        let mut words = vec![0; WORDS];
        words[0] = number;
        Self(words)
    }

    fn with(mut self, at: usize, value: u32) -> Self {
        self.0[at] = value;
        self
    }

    fn with_wide(mut self, at: usize, value: u64) -> Self {
        self.put(at, &value.to_ne_bytes());
        self
    }

    fn wide(&self, at: usize) -> u64 {
        let [low, high] = if cfg!(target_endian = "little") { [at, at + 1] } else { [at + 1, at] };
        u64::from(self.0[high]) << 32 | u64::from(self.0[low])
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..]
            .iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(word, &part)| *word = u32::from_ne_bytes(part));
    }

    fn run(mut self, nic: &impl Ethtool) -> io::Result<Self> {
        nic.ethtool(&mut self.0).map(|()| self)
    }

    /// Inserts a rule for UDP datagrams to `destination`, from anywhere.
    fn rule(destination: SocketAddr, queue: u32) -> Self {
        let (flow_type, address) = match destination.ip() {
            IpAddr::V4(ip) => (UDP_V4_FLOW, ip.octets().to_vec()),
            IpAddr::V6(ip) => (UDP_V6_FLOW, ip.octets().to_vec()),
        };
        // The source address, the destination address, the source port and the destination port.
        let spec = |address: &[u8], port: u16| {
            [&vec![0; address.len()], address, &[0; 2], &port.to_be_bytes()].concat()
        };
        let mut rule = Self::new(INSERT_RULE).with(FLOW_TYPE, flow_type).with_wide(QUEUE, queue.into());
        rule.put(FIELDS, &spec(&address, destination.port()));
        rule.put(MASKS, &spec(&vec![0xff; address.len()], u16::MAX));
        rule
    }

    fn matches_the_same_as(&self, other: &Self) -> bool {
        self.0[FLOW_TYPE..MASKS_END] == other.0[FLOW_TYPE..MASKS_END]
    }
}

/// Steers datagrams for `destination` to `queue`. Gives the new rule's location, or `None` if that very rule is
/// there already, as after a process was killed.
pub fn add_rule(nic: &impl Ethtool, destination: SocketAddr, queue: u32) -> io::Result<Option<u32>> {
    let counted = Command::new(COUNT_RULES).run(nic)?;
    let mut list = Command::new(LIST_RULES).with(RULE_COUNT, counted.0[RULE_COUNT]);
    list.0.resize(WORDS + counted.0[RULE_COUNT] as usize, 0);
    let list = list.run(nic)?;
    let taken = &list.0[LOCATIONS..][..list.0[RULE_COUNT] as usize];

    let rule = Command::rule(destination, queue);
    for &location in taken {
        let other = Command::new(GET_RULE).with(LOCATION, location).run(nic)?;
        // A driver may silently remove a rule that a new one duplicates.
        if other.matches_the_same_as(&rule) {
            return if other.wide(QUEUE) == u64::from(queue) {
                Ok(None)
            } else {
                Err(io::Error::other(format!("rule {location} already steers them to another queue")))
            };
        }
    }
    let location = if counted.wide(TABLE_SIZE) & CHOOSES_LOCATIONS != 0 {
        ANY_LOCATION
    } else {
        // Inserting at a location replaces the rule there. Low ones take precedence.
        let free = (0..list.wide(TABLE_SIZE) as u32).find(|location| !taken.contains(location));
        free.ok_or_else(|| io::Error::other("its table of rules is full"))?
    };
    Ok(Some(rule.with(LOCATION, location).run(nic)?.0[LOCATION]))
}

/// Removes the rule that `add_rule` made, unless someone has put another in its place.
pub fn remove_rule(nic: &impl Ethtool, destination: SocketAddr, location: u32) -> io::Result<()> {
    let (there, ours) =
        (Command::new(GET_RULE).with(LOCATION, location).run(nic)?, Command::rule(destination, 0));
    // Drivers differ in the masks that they report back.
    if there.0[FLOW_TYPE..MASKS] == ours.0[FLOW_TYPE..MASKS] {
        Command::new(DELETE_RULE).with(LOCATION, location).run(nic)?;
    }
    Ok(())
}

/// No interface that a test can create has a rule table, so these run against a model of linux/ethtool.h.
#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeMap;

    use super::*;

    #[derive(Clone, Debug, Default, PartialEq)]
    struct Nic(RefCell<BTreeMap<u32, Vec<u32>>>);

    impl Ethtool for Nic {
        fn ethtool(&self, command: &mut [u32]) -> io::Result<()> {
            let mut rules = self.0.borrow_mut();
            match command[0] {
                COUNT_RULES => command[RULE_COUNT] = rules.len() as u32,
                LIST_RULES => {
                    command[TABLE_SIZE..][..2].copy_from_slice(&Command::new(0).with_wide(0, 3).0[..2]);
                    command[LOCATIONS..].iter_mut().zip(rules.keys()).for_each(|(to, from)| *to = *from);
                }
                GET_RULE => command.copy_from_slice(&rules[&command[LOCATION]]),
                INSERT_RULE => drop(rules.insert(command[LOCATION], command.to_vec())),
                DELETE_RULE => drop(rules.remove(&command[LOCATION])),
                other => panic!("unexpected command {other:#x}"),
            }
            Ok(())
        }
    }

    fn to(port: u16) -> SocketAddr {
        ([192, 0, 2, 1], port).into()
    }

    #[test]
    fn the_rules_of_others_are_left_as_they_were() {
        let nic = Nic::default();
        for (location, port) in [(0, 53), (2, 123)] {
            Command::rule(to(port), 1).with(LOCATION, location).run(&nic).unwrap();
        }
        let before = nic.clone();
        assert!(add_rule(&nic, to(53), 5).unwrap_err().to_string().contains("rule 0 already steers"));
        assert_eq!(add_rule(&nic, to(53), 1).unwrap(), None);
        assert_eq!(add_rule(&nic, to(4791), 5).unwrap(), Some(1));
        assert!(add_rule(&nic, to(4792), 5).unwrap_err().to_string().contains("full"));
        remove_rule(&nic, to(4791), 1).unwrap();
        remove_rule(&nic, to(4791), 2).unwrap();
        assert_eq!(nic, before);
    }

    /// The offsets are those that a C compiler gives for the header's fields.
    #[test]
    fn a_rule_has_the_layout_of_the_kernel_header() {
        let rule = Command::rule("[2001:db8::1]:4791".parse().unwrap(), 3);
        let bytes: Vec<u8> = rule.0.iter().flat_map(|word| word.to_ne_bytes()).collect();
        assert_eq!(bytes.len(), 192);
        assert_eq!(bytes[16..20], UDP_V6_FLOW.to_ne_bytes());
        assert_eq!((&bytes[36..40], &bytes[54..56]), (&[0x20, 0x01, 0x0d, 0xb8][..], &[0x12, 0xb7][..]));
        assert_eq!((&bytes[108..124], &bytes[124..128]), (&[0xff; 16][..], &[0, 0, 0xff, 0xff][..]));
        assert_eq!(bytes[168..176], 3u64.to_ne_bytes());
    }
}
