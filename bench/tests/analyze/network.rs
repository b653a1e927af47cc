//! Makes up traffic between a client and a server.

use std::net::{Ipv4Addr, SocketAddr};

use adverb::wire::icrc::{self, Seed};
use adverb::wire::{Headers, Opcode, Psn, ROCE_PORT, Syndrome, ip};

pub const CLIENT: u8 = 1;
pub const SERVER: u8 = 2;
/// Where the IPv4 header, and the UDP payload, start in a frame.
pub const IP: usize = 14;
pub const PAYLOAD: usize = IP + 28;

pub const SEND_FIRST: u8 = 0;
pub const SEND_LAST: u8 = 2;
pub const SEND_ONLY: u8 = 4;

/// An Ethernet frame from one of the two hosts to the other, with the source and destination `ports`.
pub fn udp(from: u8, ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let end = |host, port| SocketAddr::from((Ipv4Addr::new(192, 0, 2, host), port));
    let (source, destination) = (end(from, ports[0]), end(CLIENT + SERVER - from, ports[1]));
    let (headers, length) = ip::headers(source, destination, 0, 64, payload.len());
    [&[0; 12], &[0x08, 0][..], &headers[..length], payload].concat()
}

pub fn tcp(from: u8, ports: [u16; 2], sequence: u32, payload: &[u8]) -> Vec<u8> {
    // The rest of a header of five words, with only PSH set.
    let mut frame = udp(from, ports, &[&[0, 0, 0, 0, 0x50, 0x08, 0xff, 0xff, 0, 0, 0, 0], payload].concat());
    frame[IP + 9] = 6;
    frame[IP + 24..PAYLOAD].copy_from_slice(&sequence.to_be_bytes());
    frame
}

/// From the BTH to the place for the ICRC.
pub fn packet(headers: Headers, payload_len: usize) -> Vec<u8> {
    let mut packet = vec![0; headers.packet_len(payload_len)];
    headers.write(&mut packet, payload_len).fill(0x5a);
    packet
}

pub fn roce(from: u8, headers: Headers, payload_len: usize) -> Vec<u8> {
    with_id(udp(from, [49152, ROCE_PORT], &packet(headers, payload_len)), 0)
}

/// Sets a RoCEv2 frame's IPv4 ID, and the ICRC to match.
pub fn with_id(mut frame: Vec<u8>, id: u16) -> Vec<u8> {
    frame[IP + 4..][..2].copy_from_slice(&id.to_be_bytes());
    let (headers, packet) = frame.split_at_mut(PAYLOAD);
    icrc::seal(Seed::of_headers(&headers[IP..]).unwrap(), packet);
    frame
}

pub fn headers(opcode: u8, queue_pair: u32, psn: u32) -> Headers {
    Headers::new(Opcode::new(opcode).unwrap(), queue_pair, Psn::new(psn))
}

pub fn request(opcode: u8, psn: u32, payload_len: usize) -> Vec<u8> {
    roce(CLIENT, headers(opcode, 0x20, psn), payload_len)
}

pub fn answer(psn: u32, syndrome: Syndrome) -> Vec<u8> {
    let mut headers = headers(Opcode::ACKNOWLEDGE.code(), 0x10, psn);
    headers.aeth.syndrome = syndrome;
    roce(SERVER, headers, 0)
}

pub fn ack(psn: u32) -> Vec<u8> {
    answer(psn, Syndrome::ACK)
}
