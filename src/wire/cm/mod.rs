//! Connection management datagrams, as in chapter 12 of the InfiniBand specification, volume 1.
//!
//! Each is the 256-byte payload of a UD SEND between two queue pairs numbered 1.

mod fields;
mod ip_service;
mod messages;
#[cfg(test)]
mod tests;

use core::fmt;

use fields::{Field, bytes};
pub use ip_service::{IpHeader, PortSpace, ServiceId};
pub use messages::{Drep, Dreq, Mra, Rej, RejectReason, Rep, Req, Rtu, SidrRep, SidrReq, Subject};

/// Bytes in a management datagram.
pub const MAD_LEN: usize = 256;
/// The queue pair that management datagrams travel between.
pub const MANAGEMENT_QPN: u32 = 1;
/// The Q_Key that they carry.
pub const MANAGEMENT_QKEY: u32 = 0x8001_0000;

const HEADER_LEN: usize = 24;
const BODY_LEN: usize = MAD_LEN - HEADER_LEN;

/// Base version 1, the communication management class, class version 2, the method Send.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];
const CLASS_SPECIFIC: Field = bytes(6, 2);
const TRANSACTION: Field = bytes(8, 8);
const ATTRIBUTE: Field = bytes(16, 2);

/// A connection management datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mad {
    /// Chosen by the side that starts an exchange, and repeated in the answers.
    pub transaction: u64,
    /// The UDP port that an adverb device receives on, or 0 from other stacks.
    ///
    /// It travels in the header's class-specific field, which this class does not use and receivers ignore.
    pub udp_port: u16,
    /// What it says.
    pub message: Message,
}

/// Why bytes are not a connection management datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MalformedMad {
    /// It does not have 256 bytes.
    Length,
    /// Its class, version or method is not that of connection management.
    OtherClass,
    /// It is a message that adverb does not know, such as those of path migration.
    UnknownMessage,
}

impl fmt::Display for MalformedMad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Length => "a management datagram must have 256 bytes",
            Self::OtherClass => "the datagram is not of the connection management class, version 2",
            Self::UnknownMessage => "the connection management message is of an unknown kind",
        })
    }
}

impl core::error::Error for MalformedMad {}

macro_rules! messages {
    ($($(#[$doc:meta])* $kind:ident = $attribute:literal $name:literal,)*) => {
        /// What a connection management datagram says.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Message {
            $($(#[$doc])* $kind($kind),)*
        }

        impl Message {
            /// Its name in the specification, such as `"REQ"`.
            pub const fn name(&self) -> &'static str {
                match self {
                    $(Self::$kind(_) => $name,)*
                }
            }

            fn read(attribute: u64, body: &[u8]) -> Option<Self> {
                match attribute {
                    $($attribute => Some(Self::$kind($kind::read(body))),)*
                    _ => None,
                }
            }

            /// Returns its attribute number.
            fn write(&self, body: &mut [u8]) -> u64 {
                match self {
                    $(Self::$kind(message) => {
                        message.write(body);
                        $attribute
                    })*
                }
            }
        }

        $(impl From<$kind> for Message {
            fn from(message: $kind) -> Self {
                Self::$kind(message)
            }
        })*
    };
}

messages! {
    /// Asks for a connection.
    Req = 0x10 "REQ",
    /// Asks for patience.
    Mra = 0x11 "MRA",
    /// Refuses.
    Rej = 0x12 "REJ",
    /// Accepts.
    Rep = 0x13 "REP",
    /// Confirms.
    Rtu = 0x14 "RTU",
    /// Ends a connection.
    Dreq = 0x15 "DREQ",
    /// Confirms the end.
    Drep = 0x16 "DREP",
    /// Asks for a service's UD queue pair.
    SidrReq = 0x17 "SIDR_REQ",
    /// Names it, or refuses.
    SidrRep = 0x18 "SIDR_REP",
}

impl Mad {
    /// Parses the payload of a datagram for queue pair 1.
    pub fn parse(payload: &[u8]) -> Result<Self, MalformedMad> {
        if payload.len() != MAD_LEN {
            return Err(MalformedMad::Length);
        }
        let (header, body) = payload.split_at(HEADER_LEN);
        if !header.starts_with(&PREAMBLE) {
            return Err(MalformedMad::OtherClass);
        }
        Ok(Self {
            transaction: TRANSACTION.get(header),
            udp_port: CLASS_SPECIFIC.get(header) as u16,
            message: Message::read(ATTRIBUTE.get(header), body).ok_or(MalformedMad::UnknownMessage)?,
        })
    }

    /// The payload to send.
    pub fn to_bytes(&self) -> [u8; MAD_LEN] {
        let mut payload = [0; MAD_LEN];
        let (header, body) = payload.split_at_mut(HEADER_LEN);
        header[..PREAMBLE.len()].copy_from_slice(&PREAMBLE);
        CLASS_SPECIFIC.set(header, self.udp_port.into());
        TRANSACTION.set(header, self.transaction);
        ATTRIBUTE.set(header, self.message.write(body));
        payload
    }
}
