//! The XDP program, generated for its addresses and port: it redirects our datagrams and passes all else.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::bpf::Instruction;
use super::envelope::{
    ETHERNET_LEN, ETHERTYPE_AT, ETHERTYPE_IPV4, ETHERTYPE_IPV6, ETHERTYPE_VLAN, FRAGMENT_BITS, PLAIN_IPV4,
    UDP, VLAN_TAG_LEN,
};
use super::types::now;
use crate::wire::ip::{IPV4_LEN, IPV6_LEN, UDP_LEN};

/// What the program puts in front of a frame: the software and then the hardware timestamp.
pub const STAMPS_LEN: usize = 16;
/// Set in the first byte of the EtherType of a frame whose destination address is a timestamp. None of ours has it.
const STAMPED_HEADER: u8 = 0x40;

/// The datagrams to take.
#[derive(Clone, Debug)]
pub struct Filter {
    pub mac: [u8; 6],
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub second_port: Option<u16>,
    /// The VLAN ID that a frame must have, which is 0 off a VLAN.
    pub vlan: u16,
    pub tags: Tags,
}

/// Where the program finds a frame's VLAN tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tags {
    InFrame,
    /// There, or if it was stripped from `bpf_xdp_metadata_rx_vlan_tag`, which has this BTF ID.
    FromDriver(u32),
    /// It may have been stripped without trace, so every frame without one qualifies.
    Hidden,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stamping {
    Off,
    /// The software stamp, in the Ethernet header, for a kernel that offers no metadata area.
    InHeader,
    /// The software stamp, in the metadata area if the driver has one, and else as above.
    Software,
    /// Both kinds, with the BTF ID of `bpf_xdp_metadata_rx_timestamp`.
    Hardware(u32),
}

// Opcodes, from the kernel's Documentation/bpf/standardization/instruction-set.rst.
const MOVE: u8 = 0xbf;
const MOVE_CONSTANT: u8 = 0xb7;
const ADD_CONSTANT: u8 = 0x07;
const AND_CONSTANT: u8 = 0x57;
const OR_CONSTANT: u8 = 0x47;
const SHIFT_RIGHT: u8 = 0x77;
const LOAD_8: u8 = 0x71;
const LOAD_16: u8 = 0x69;
const LOAD_32: u8 = 0x61;
const LOAD_64: u8 = 0x79;
const LOAD_WIDE_CONSTANT: u8 = 0x18;
const STORE_8: u8 = 0x73;
const STORE_16: u8 = 0x6b;
const STORE_64: u8 = 0x7b;
const STORE_CONSTANT_64: u8 = 0x7a;
const JUMP: u8 = 0x05;
const JUMP_IF_ABOVE: u8 = 0x2d;
const JUMP_UNLESS_32: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
// What a source register means in a wide load and in a call.
const MAP_DESCRIPTOR: u8 = 1;
const KERNEL_FUNCTION: u8 = 2;

// Helpers, fields of `struct xdp_md` and verdicts, from linux/bpf.h.
const REDIRECT_MAP: i32 = 51;
const XDP_ADJUST_META: i32 = 54;
const KTIME_GET_TAI_NS: i32 = 208;
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const DATA_META: i16 = 8;
const RX_QUEUE_INDEX: i16 = 16;
const XDP_PASS: i32 = 2;
const XDP_REDIRECT: i32 = 4;

// Registers. A call takes its arguments from 1 upwards, returns in 0, and preserves only 6 and up.
const RESULT: u8 = 0;
const ARGUMENTS: [u8; 3] = [1, 2, 3];
const CURSOR: u8 = 2;
const END: u8 = 3;
const SCRATCH: u8 = 4;
const CONTEXT: u8 = 6;
const SAVED: u8 = 7;
const STACK: u8 = 10;

pub fn generate(filter: &Filter, stamping: Stamping, sockets: BorrowedFd<'_>) -> Vec<Instruction> {
    let mut code = Assembler::default();
    let [pass, ours] = code.labels();
    code.emit(MOVE, CONTEXT, ARGUMENTS[0], 0, 0);
    classify(&mut code, filter, ours, pass);

    code.place(ours);
    if stamping != Stamping::Off {
        code.emit(CALL, 0, 0, 0, KTIME_GET_TAI_NS);
        code.emit(MOVE, SAVED, RESULT, 0, 0);
    }
    if matches!(stamping, Stamping::Software | Stamping::Hardware(_)) {
        let [no_metadata] = code.labels();
        stamp_metadata(&mut code, stamping, no_metadata);
        redirect(&mut code, sockets);
        code.emit(EXIT, 0, 0, 0, 0);
        code.place(no_metadata);
    }
    redirect(&mut code, sockets);
    if stamping != Stamping::Off {
        stamp_header(&mut code, filter.mac);
    }
    code.emit(EXIT, 0, 0, 0, 0);

    code.place(pass);
    code.emit(MOVE_CONSTANT, RESULT, 0, 0, XDP_PASS);
    code.emit(EXIT, 0, 0, 0, 0);
    code.finish()
}

/// Ends at `ours` or at `pass`.
fn classify(code: &mut Assembler, filter: &Filter, ours: Label, pass: Label) {
    const IP: usize = ETHERNET_LEN;
    let [not_ipv4] = code.labels();
    let expect_port = |code: &mut Assembler, at| {
        let [found] = code.labels();
        filter.second_port.into_iter().for_each(|port| code.jump_if_found(at, &port.to_be_bytes(), found));
        code.expect(at, &filter.port.to_be_bytes(), pass);
        code.place(found);
    };
    check_vlan(code, filter, pass);
    code.expect_length(IP + IPV4_LEN + UDP_LEN, pass);
    code.expect(ETHERTYPE_AT, &ETHERTYPE_IPV4, not_ipv4);
    expect_port(code, IP + IPV4_LEN + 2);
    code.expect(IP, &[PLAIN_IPV4], pass);
    code.expect_bits(IP + 6, FRAGMENT_BITS, 0, pass);
    code.expect(IP + 9, &[UDP], pass);
    for address in &filter.addresses {
        if let IpAddr::V4(address) = address {
            code.jump_if_found(IP + 16, &address.octets(), ours);
        }
    }
    code.jump(JUMP, 0, 0, 0, pass);

    code.place(not_ipv4);
    code.expect(ETHERTYPE_AT, &ETHERTYPE_IPV6, pass);
    code.expect_length(IP + IPV6_LEN + UDP_LEN, pass);
    expect_port(code, IP + IPV6_LEN + 2);
    code.expect(IP + 6, &[UDP], pass);
    for address in &filter.addresses {
        if let IpAddr::V6(address) = address {
            code.jump_if_found(IP + 24, &address.octets(), ours);
        }
    }
    code.jump(JUMP, 0, 0, 0, pass);
}

/// Goes to `pass` unless the frame is on our VLAN. It leaves the cursor as far before the IP header as if it had no tag.
fn check_vlan(code: &mut Assembler, filter: &Filter, pass: Label) {
    const ID_BITS: u16 = 0x0fff;
    let [not_stripped, done] = code.labels();
    let load_frame = |code: &mut Assembler| {
        code.emit(LOAD_32, CURSOR, CONTEXT, DATA, 0);
        code.emit(LOAD_32, END, CONTEXT, DATA_END, 0);
    };
    if let Tags::FromDriver(function) = filter.tags {
        let (protocol, tag) = (-8, -4);
        code.emit(STORE_CONSTANT_64, STACK, 0, protocol, 0);
        for (argument, place) in [(ARGUMENTS[1], protocol), (ARGUMENTS[2], tag)] {
            code.emit(MOVE, argument, STACK, 0, 0);
            code.emit(ADD_CONSTANT, argument, 0, 0, place.into());
        }
        code.emit(CALL, 0, KERNEL_FUNCTION, 0, function as i32);
        code.jump(JUMP_UNLESS_32, RESULT, 0, 0, not_stripped);
        code.emit(LOAD_16, SCRATCH, STACK, protocol, 0);
        code.jump(JUMP_UNLESS_32, SCRATCH, 0, u16::from_ne_bytes(ETHERTYPE_VLAN).into(), pass);
        code.emit(LOAD_16, SCRATCH, STACK, tag, 0);
        code.emit(AND_CONSTANT, SCRATCH, 0, 0, ID_BITS.into());
        code.jump(JUMP_UNLESS_32, SCRATCH, 0, filter.vlan.into(), pass);
        load_frame(code);
        code.jump(JUMP, 0, 0, 0, done);
    }
    code.place(not_stripped);
    load_frame(code);
    code.expect_length(ETHERNET_LEN + VLAN_TAG_LEN, pass);
    let takes_untagged = filter.vlan == 0 || filter.tags == Tags::Hidden;
    code.expect(ETHERTYPE_AT, &ETHERTYPE_VLAN, if takes_untagged { done } else { pass });
    code.expect_bits(ETHERNET_LEN, ID_BITS, filter.vlan, pass);
    code.emit(ADD_CONSTANT, CURSOR, 0, 0, VLAN_TAG_LEN as i32);
    code.place(done);
}

/// Leaves the verdict as the result. The frame moves only once the program has ended.
fn redirect(code: &mut Assembler, sockets: BorrowedFd<'_>) {
    code.emit(LOAD_WIDE_CONSTANT, ARGUMENTS[0], MAP_DESCRIPTOR, 0, sockets.as_raw_fd());
    code.emit(0, 0, 0, 0, 0);
    code.emit(LOAD_32, ARGUMENTS[1], CONTEXT, RX_QUEUE_INDEX, 0);
    // The verdict for a queue that has no socket.
    code.emit(MOVE_CONSTANT, ARGUMENTS[2], 0, 0, XDP_PASS);
    code.emit(CALL, 0, 0, 0, REDIRECT_MAP);
}

/// Leaves both timestamps in the frame's metadata area, with 0 for one that is missing.
fn stamp_metadata(code: &mut Assembler, stamping: Stamping, failed: Label) {
    code.emit(STORE_CONSTANT_64, STACK, 0, -8, 0);
    // This comes first, because igc keeps its timestamp where the metadata will go.
    if let Stamping::Hardware(function) = stamping {
        code.emit(MOVE, ARGUMENTS[0], CONTEXT, 0, 0);
        code.emit(MOVE, ARGUMENTS[1], STACK, 0, 0);
        code.emit(ADD_CONSTANT, ARGUMENTS[1], 0, 0, -8);
        code.emit(CALL, 0, KERNEL_FUNCTION, 0, function as i32);
    }
    code.emit(MOVE, ARGUMENTS[0], CONTEXT, 0, 0);
    code.emit(MOVE_CONSTANT, ARGUMENTS[1], 0, 0, -(STAMPS_LEN as i32));
    code.emit(CALL, 0, 0, 0, XDP_ADJUST_META);
    code.jump(JUMP_UNLESS_32, RESULT, 0, 0, failed);
    code.emit(LOAD_32, CURSOR, CONTEXT, DATA_META, 0);
    code.emit(LOAD_32, END, CONTEXT, DATA, 0);
    code.expect_length(STAMPS_LEN, failed);
    code.emit(STORE_64, CURSOR, SAVED, 0, 0);
    code.emit(LOAD_64, SCRATCH, STACK, -8, 0);
    code.emit(STORE_64, CURSOR, SCRATCH, 8, 0);
}

/// If the frame is being redirected and is addressed to `mac`, puts the stamp's low 48 bits in place of that.
fn stamp_header(code: &mut Assembler, mac: [u8; 6]) {
    let [done] = code.labels();
    code.jump(JUMP_UNLESS_32, RESULT, 0, XDP_REDIRECT, done);
    code.emit(LOAD_32, CURSOR, CONTEXT, DATA, 0);
    code.emit(LOAD_32, END, CONTEXT, DATA_END, 0);
    code.expect_length(ETHERNET_LEN, done);
    for at in [0, 2, 4] {
        code.expect(at, &mac[at..at + 2], done);
    }
    for at in [0, 2, 4] {
        code.emit(STORE_16, CURSOR, SAVED, at, 0);
        code.emit(SHIFT_RIGHT, SAVED, 0, 0, 16);
    }
    code.emit(LOAD_8, SCRATCH, CURSOR, ETHERTYPE_AT as i16, 0);
    code.emit(OR_CONSTANT, SCRATCH, 0, 0, STAMPED_HEADER.into());
    code.emit(STORE_8, CURSOR, SCRATCH, ETHERTYPE_AT as i16, 0);
    code.place(done);
}

/// Undoes `stamp_header`, if that was done to the frame, and gives the stamp. Its 48 bits wrap after three days.
pub fn unstamp_header(frame: &mut [u8], mac: [u8; 6]) -> Option<u64> {
    let header =
        frame.first_chunk_mut::<ETHERNET_LEN>().filter(|it| it[ETHERTYPE_AT] & STAMPED_HEADER != 0)?;
    let words = header[..6].as_chunks().0.iter().rev();
    let low_bits = words.fold(0, |bits, &word| bits << 16 | u64::from(u16::from_ne_bytes(word)));
    header[..6].copy_from_slice(&mac);
    header[ETHERTYPE_AT] &= !STAMPED_HEADER;
    let time = now();
    time.checked_sub(time.wrapping_sub(low_bits) % (1 << 48))
}

#[derive(Clone, Copy)]
struct Label(usize);

#[derive(Default)]
struct Assembler {
    code: Vec<Instruction>,
    /// Each label's instruction.
    places: Vec<usize>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    fn emit(&mut self, code: u8, destination: u8, source: u8, offset: i16, immediate: i32) {
        let registers = if cfg!(target_endian = "little") {
            source << 4 | destination
        } else {
            destination << 4 | source
        };
        self.code.push(Instruction { code, registers, offset, immediate });
    }

    fn labels<const N: usize>(&mut self) -> [Label; N] {
        let first = self.places.len();
        self.places.resize(first + N, 0);
        std::array::from_fn(|index| Label(first + index))
    }

    fn place(&mut self, label: Label) {
        self.places[label.0] = self.code.len();
    }

    fn jump(&mut self, code: u8, destination: u8, source: u8, immediate: i32, target: Label) {
        self.jumps.push((self.code.len(), target));
        self.emit(code, destination, source, 0, immediate);
    }

    /// Goes to `otherwise` unless `length` bytes follow the cursor. The verifier allows no access before this.
    fn expect_length(&mut self, length: usize, otherwise: Label) {
        self.emit(MOVE, SCRATCH, CURSOR, 0, 0);
        self.emit(ADD_CONSTANT, SCRATCH, 0, 0, length as i32);
        self.jump(JUMP_IF_ABOVE, SCRATCH, END, 0, otherwise);
    }

    /// Goes to `otherwise` unless `bytes` are `offset` after the cursor.
    fn expect(&mut self, offset: usize, bytes: &[u8], otherwise: Label) {
        for (at, part) in (offset..).step_by(4).zip(bytes.chunks(4)) {
            let (load, value) = match *part {
                [a] => (LOAD_8, a.into()),
                [a, b] => (LOAD_16, u16::from_ne_bytes([a, b]).into()),
                [a, b, c, d] => (LOAD_32, i32::from_ne_bytes([a, b, c, d])),
                _ => unreachable!("no field has three bytes"),
            };
            self.emit(load, SCRATCH, CURSOR, at as i16, 0);
            self.jump(JUMP_UNLESS_32, SCRATCH, 0, value, otherwise);
        }
    }

    /// The same for some bits of a big-endian word.
    fn expect_bits(&mut self, offset: usize, mask: u16, value: u16, otherwise: Label) {
        self.emit(LOAD_16, SCRATCH, CURSOR, offset as i16, 0);
        self.emit(AND_CONSTANT, SCRATCH, 0, 0, mask.to_be().into());
        self.jump(JUMP_UNLESS_32, SCRATCH, 0, value.to_be().into(), otherwise);
    }

    fn jump_if_found(&mut self, offset: usize, bytes: &[u8], target: Label) {
        let [next] = self.labels();
        self.expect(offset, bytes, next);
        self.jump(JUMP, 0, 0, 0, target);
        self.place(next);
    }

    fn finish(mut self) -> Vec<Instruction> {
        for (at, label) in self.jumps {
            self.code[at].offset = (self.places[label.0] - at - 1) as i16;
        }
        self.code
    }
}
