//! The parsers take any bytes, and what they accept survives being written and read again.

use adverb::wire::channel::{Check, DATAGRAM, Frame, HELLO, HELLO_LEN, Header, Hello, VERSION};
use adverb::wire::cm::{IpHeader, MAD_LEN, Mad};
use adverb::wire::icrc::{self, Seed};
use adverb::wire::{Headers, MAX_HEADERS_LEN};
use adverb::xsk::Envelope;

/// Takes it as an Ethernet frame, and as what follows a UDP header. Returns whether it is a packet.
pub fn packet(bytes: &[u8]) -> bool {
    if let Some((envelope, payload)) = Envelope::parse(bytes) {
        assert!(payload.start == envelope.headers_len() && bytes.get(payload).is_some());
    }
    let seed = Seed::of_headers(bytes);
    seed.and_then(|seed| icrc::mismatch(seed, bytes)).map(|mismatch| icrc::solve_id(mismatch, bytes.len()));
    let Ok((headers, payload_len)) = Headers::parse(bytes, bytes.len()) else { return false };
    assert_eq!(headers.packet_len(payload_len), bytes.len());
    let mut again = vec![0; bytes.len()];
    assert_eq!(headers.write(&mut again, payload_len).len(), payload_len);
    assert_eq!(Headers::parse(&again, again.len()), Ok((headers, payload_len)));
    true
}

/// Returns whether it is a message once it has the right length, class and method.
pub fn management_datagram(bytes: &[u8]) -> bool {
    assert!(Mad::parse(bytes).is_err() || bytes.len() == MAD_LEN);
    if let Some((header, _)) = IpHeader::parse(bytes) {
        assert_eq!(IpHeader::parse(&header.to_bytes()), Some((header, &[][..])));
    }
    let mut whole = bytes.to_vec();
    whole.resize(MAD_LEN, 0);
    whole[..4].copy_from_slice(&[1, 7, 2, 3]);
    (whole[16], whole[17]) = (0, whole[17] % 32);
    Mad::parse(&whole).inspect(|mad| assert_eq!(Mad::parse(&mad.to_bytes()), Ok(*mad))).is_ok()
}

/// Takes it as a frame, and with the right opcode and check as a datagram and a hello. Returns how many parsed.
pub fn channel(bytes: &[u8]) -> usize {
    let frame = Frame::parse(bytes).inspect(|frame| {
        let mut again = [0; MAX_HEADERS_LEN];
        let length = frame.write(&mut again);
        assert_eq!(
            (Frame::headers_len(bytes[0]), Frame::parse(&again[..length])),
            (Some(length), Some(*frame))
        );
    });

    let mut datagram = [&[DATAGRAM, 0, 0xff, 0xff], bytes].concat();
    let header = Header::parse(&datagram).inspect(|header| {
        if let Some((sack, _)) = datagram.get(..header.length.into()).and_then(|whole| header.body(whole)) {
            header.write(&sack.unwrap_or_default(), &mut datagram[..header.length.into()]);
            assert_eq!(Header::parse(&datagram), Some(*header));
        }
    });

    let mut packet = bytes.to_vec();
    packet.resize(HELLO_LEN, 0);
    (packet[0], packet[14]) = (HELLO, VERSION);
    Check::new(0).seal(&mut packet[..HELLO_LEN - 4]);
    let hello = Hello::parse(&packet).expect("any fields make a hello");
    hello.write(&mut packet);
    assert_eq!(Hello::parse(&packet), Some(hello));
    usize::from(frame.is_some()) + usize::from(header.is_some())
}
