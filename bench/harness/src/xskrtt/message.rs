//! The UDP payload, which the original xskrtt defines.
//!
//! It starts with `id` u32, `type` u32, `timestamp` u64 and 16 zero bytes, little-endian. The original has only
//! hardware stamps. A server with software ones says so after those 32 bytes, where the original does not look.

use super::summary::Basis;

pub const LEN: usize = 32;
const SOFTWARE_MARK: &[u8; 8] = b"software";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request = 1,
    /// When the server got the request.
    Received = 2,
    /// When that first reply left.
    Sent = 3,
    /// How long the server's user space took.
    UserTime = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub id: u32,
    pub kind: Kind,
    /// Nanoseconds. 0 on the wire is a missing stamp.
    pub value: Option<u64>,
    pub basis: Basis,
}

impl Message {
    pub fn request(id: u32) -> Self {
        Self { id, kind: Kind::Request, value: None, basis: Basis::Hardware }
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (fields, rest) = payload.split_first_chunk::<LEN>()?;
        let kind = u32::from_le_bytes(*fields[4..].first_chunk()?);
        Some(Self {
            id: u32::from_le_bytes(*fields.first_chunk()?),
            kind: [Kind::Request, Kind::Received, Kind::Sent, Kind::UserTime]
                .into_iter()
                .find(|&known| known as u32 == kind)?,
            value: Some(u64::from_le_bytes(*fields[8..].first_chunk()?)).filter(|&value| value != 0),
            basis: if rest.starts_with(SOFTWARE_MARK) { Basis::Software } else { Basis::Hardware },
        })
    }

    /// The shortest payload that holds it.
    pub fn min_len(&self) -> usize {
        LEN + if self.basis == Basis::Software { SOFTWARE_MARK.len() } else { 0 }
    }

    pub fn write(&self, payload: &mut [u8]) {
        payload.fill(0);
        payload[..4].copy_from_slice(&self.id.to_le_bytes());
        payload[4..8].copy_from_slice(&(self.kind as u32).to_le_bytes());
        payload[8..16].copy_from_slice(&self.value.unwrap_or(0).to_le_bytes());
        payload[LEN..self.min_len()].copy_from_slice(&SOFTWARE_MARK[..self.min_len() - LEN]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_those_of_the_protocol() {
        let mut message =
            Message { id: 0x0403_0201, kind: Kind::Sent, value: Some(0x0605), basis: Basis::Hardware };
        let (mut payload, mut expected) = ([0xff; 40], [0; 40]);
        expected[..10].copy_from_slice(&[1, 2, 3, 4, 3, 0, 0, 0, 5, 6]);
        message.write(&mut payload);
        assert_eq!((payload, Message::parse(&payload[..32])), (expected, Some(message)));

        message.basis = Basis::Software;
        message.write(&mut payload);
        assert_eq!((&payload[..32], Message::parse(&payload)), (&expected[..32], Some(message)));
        assert_eq!([Message::parse(&payload[..31]), Message::parse(&[5; 32])], [None; 2]);
    }
}
