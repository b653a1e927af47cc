//! IP addresses and ports in connection management (annex A11), as librdmacm uses them.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::fields::code;

/// Connections and datagram services each have their own 65,536 ports, apart from those of TCP and UDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PortSpace {
    /// `RDMA_PS_TCP`: connections.
    Connected = 0x0106,
    /// `RDMA_PS_UDP`: datagram services.
    Datagram = 0x0111,
}

code! {
    /// What a request is for.
    ServiceId(u64) {}
}

impl ServiceId {
    /// The service that stands for a port.
    pub const fn new(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << 16 | port as u64)
    }

    /// Its port space, unless it is a service of another kind.
    pub fn space(self) -> Option<PortSpace> {
        [PortSpace::Connected, PortSpace::Datagram].into_iter().find(|&space| space as u64 == self.0 >> 16)
    }

    /// Its port, if it has a [`Self::space`].
    pub const fn port(self) -> u16 {
        self.0 as u16
    }
}

/// The start of a request's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// The requester's address and port.
    pub source: SocketAddr,
    /// The address that it asked for.
    pub destination: IpAddr,
}

impl IpHeader {
    /// Its length in bytes.
    pub const LEN: usize = 36;

    /// Splits private data into the header and the program's own bytes. `None` if a version is unknown.
    pub fn parse(private_data: &[u8]) -> Option<(Self, &[u8])> {
        let (&[version, ip_version, port_high, port_low], rest) = private_data.split_first_chunk()?;
        let (source, rest) = rest.split_first_chunk()?;
        let (destination, rest) = rest.split_first_chunk()?;
        let address = |octets: &[u8; 16]| -> Option<IpAddr> {
            let bits = u128::from_be_bytes(*octets);
            match (version >> 4, ip_version >> 4) {
                (0, 4) => Some(Ipv4Addr::from_bits(bits as u32).into()),
                (0, 6) => Some(Ipv6Addr::from_bits(bits).into()),
                _ => None,
            }
        };
        let source = SocketAddr::new(address(source)?, u16::from_be_bytes([port_high, port_low]));
        Some((Self { source, destination: address(destination)? }, rest))
    }

    /// Its bytes. Both addresses must be of one family.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let mut bytes = [0; Self::LEN];
        bytes[1] = if self.source.is_ipv4() { 4 << 4 } else { 6 << 4 };
        bytes[2..4].copy_from_slice(&self.source.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&octets(self.source.ip()));
        bytes[20..].copy_from_slice(&octets(self.destination));
        bytes
    }
}
