//! The headers of every service, read through RC's.
//!
//! The library speaks RC, UC and UD. XRC and RD have RC's operations under other opcodes, with one or two more
//! headers right after the BTH (InfiniBand specification, sections 9.2.1 and 9.3, and annex A14).

use adverb::wire::{BTH_LEN, Headers, MAX_HEADERS_LEN, Opcode, Service};

use super::layers::Bytes;

const XRCETH_LEN: usize = 4;
const RDETH_LEN: usize = 4;
const DETH_LEN: usize = 8;
/// RD's RESYNC, the one opcode of those services that RC lacks.
const RESYNC: u8 = 0x55;

/// What an opcode says about its packet.
#[derive(Clone, Copy)]
pub struct Layout {
    /// For XRC and RD, RC's opcode of the same operation.
    pub opcode: Opcode,
    /// Empty for a CNP.
    pub service: &'static str,
    /// Bytes after the BTH that `opcode` does not have.
    extension: usize,
}

impl Layout {
    pub fn of(code: u8) -> Option<Self> {
        if let Some(opcode) = Opcode::new(code) {
            let service = match opcode.service() {
                Service::Reliable => "RC",
                Service::Unreliable => "UC",
                Service::Datagram => "UD",
                _ => "",
            };
            return Some(Self { opcode, service, extension: 0 });
        }
        let opcode = Opcode::new(code & 0x1f)?;
        let on_requests = |length| if opcode.is_response() { 0 } else { length };
        match code {
            0x40..RESYNC => {
                Some(Self { opcode, service: "RD", extension: RDETH_LEN + on_requests(DETH_LEN) })
            }
            0xa0..0xc0 => Some(Self { opcode, service: "XRC", extension: on_requests(XRCETH_LEN) }),
            _ => None,
        }
    }

    /// Whether the specification gives the opcode to one of its five services, or to the CNP.
    pub fn is_known(code: u8) -> bool {
        code == RESYNC || Self::of(code).is_some()
    }

    /// Whether the packets to one queue pair have consecutive PSNs. A sender's UD packets to all its peers share
    /// one run of them, and so do the RD packets of an end-to-end context.
    pub fn is_sequenced(self) -> bool {
        !matches!(self.service, "UD" | "RD")
    }

    /// Bytes from the start of the BTH to the payload.
    pub fn headers_len(self) -> usize {
        self.opcode.headers_len() + self.extension
    }

    /// The headers and the payload's length. Extended headers that the capture cut off read as zeros.
    pub fn parse(self, packet: Bytes<'_>) -> Option<(Headers, usize)> {
        if packet.u8(0) == Some(self.opcode.code()) && packet.captured.len() >= self.headers_len() {
            return Headers::parse(packet.captured, packet.length).ok();
        }
        let mut head = [0; MAX_HEADERS_LEN];
        head[..BTH_LEN].copy_from_slice(&packet.array::<BTH_LEN>(0)?);
        head[0] = self.opcode.code();
        let rest = packet.skip(BTH_LEN + self.extension)?.take(MAX_HEADERS_LEN - BTH_LEN).captured;
        head[BTH_LEN..][..rest.len()].copy_from_slice(rest);
        Headers::parse(&head, packet.length - self.extension).ok()
    }
}
