//! The wire format against packets that another stack sent: the kernel's Soft-RoCE.

use std::path::Path;

use adverb::wire::cm::{MANAGEMENT_QPN, Mad};
use adverb::wire::icrc::{self, Seed};
use adverb::wire::ip::{IPV4_LEN, IPV6_LEN, UDP_LEN};
use adverb::wire::{ICRC_LEN, Packet, ROCE_PORT};

/// The sum of README.md's column.
const ROCE_PACKETS: usize = 339;

/// The IP and UDP headers, and the packet behind them.
type Datagram = (Vec<u8>, Vec<u8>);

fn datagrams() -> Vec<Datagram> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut all = Vec::new();
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "pcap")) {
        let file = std::fs::read(path).unwrap();
        let mut records = &file[24..];
        while let Some((header, rest)) = records.split_first_chunk::<16>() {
            let frame;
            (frame, records) = rest.split_at(u32::from_le_bytes(header.as_chunks().0[2]) as usize);
            all.extend(roce_in(frame));
        }
    }
    assert_eq!(all.len(), ROCE_PACKETS);
    all
}

fn roce_in(frame: &[u8]) -> Option<Datagram> {
    let typed = if frame[12..14] == [0x81, 0] { &frame[16..] } else { &frame[12..] };
    let (ip, ip_len) = match typed.split_at(2) {
        ([0x08, 0], ip) if ip[9] == 17 => (ip, IPV4_LEN),
        ([0x86, 0xdd], ip) if ip[6] == 17 => (ip, IPV6_LEN),
        _ => return None,
    };
    let (headers, packet) = ip.split_at(ip_len + UDP_LEN);
    (headers[ip_len + 2..][..2] == ROCE_PORT.to_be_bytes()).then(|| (headers.to_vec(), packet.to_vec()))
}

#[test]
fn every_packet_parses_and_is_written_back_alike() {
    for (_, bytes) in datagrams() {
        let Packet { headers, payload } = Packet::parse(&bytes).unwrap();
        let mut again = vec![0; headers.packet_len(payload.len())];
        headers.write(&mut again, payload.len()).copy_from_slice(payload);
        assert_eq!(again.len(), bytes.len());
        assert_eq!(again[..again.len() - ICRC_LEN], bytes[..bytes.len() - ICRC_LEN]);
        if headers.bth.dest_qp == MANAGEMENT_QPN {
            Mad::parse(payload).unwrap();
        }
    }
}

#[test]
fn every_icrc_is_right_and_notices_a_flipped_bit() {
    for (headers, mut packet) in datagrams() {
        let seed = Seed::of_headers(&headers).unwrap();
        assert_eq!(icrc::mismatch(seed, &packet), Some(0));
        let middle = packet.len() / 2;
        packet[middle] ^= 1;
        assert_ne!(icrc::mismatch(seed, &packet), Some(0));
    }
}

#[test]
fn the_ipv4_id_that_a_socket_hides_follows_from_the_icrc() {
    for (mut headers, packet) in datagrams().into_iter().filter(|(headers, _)| headers[0] >> 4 == 4) {
        let id = u16::from_be_bytes([headers[4], headers[5]]);
        headers[4..6].fill(0);
        let mismatch = icrc::mismatch(Seed::of_headers(&headers).unwrap(), &packet).unwrap();
        assert_eq!(icrc::solve_id(mismatch, packet.len()), Some(id));
    }
}
