//! The messages of the kernel's connection manager, captured over Soft-RoCE.

use alloc::vec::Vec;

use super::*;
use crate::wire::Packet;

const RPING: &[u8] = include_bytes!("../../../tests/captures/cm-rping.pcap");
const REJECT: &[u8] = include_bytes!("../../../tests/captures/cm-reject.pcap");

/// The payloads for queue pair 1. Each is found by its preamble, which follows 20 bytes of BTH and DETH.
fn payloads(capture: &[u8]) -> Vec<&[u8]> {
    let packets = capture.windows(20 + MAD_LEN + 4).filter(|packet| packet[20..].starts_with(&PREAMBLE));
    packets
        .map(|bytes| {
            let Packet { headers, payload } = Packet::parse(bytes).unwrap();
            assert_eq!((headers.bth.dest_qp, headers.deth.qkey), (MANAGEMENT_QPN, MANAGEMENT_QKEY));
            payload
        })
        .collect()
}

fn messages(capture: &[u8]) -> Vec<Message> {
    payloads(capture).into_iter().map(|payload| Mad::parse(payload).unwrap().message).collect()
}

#[test]
fn the_kernels_messages_are_written_back_byte_for_byte() {
    let all = [payloads(RPING), payloads(REJECT)].concat();
    let mut names = Vec::new();
    for payload in all {
        let mad = Mad::parse(payload).unwrap();
        assert_eq!(mad.to_bytes(), payload);
        assert_eq!(mad.udp_port, 0);
        names.push(mad.message.name());
    }
    assert_eq!(names, ["REQ", "REP", "RTU", "DREQ", "DREP", "REQ", "REJ"]);
}

#[test]
fn a_handshake_has_the_values_that_rping_asked_for() {
    let [Message::Req(req), Message::Rep(rep), Message::Rtu(rtu), Message::Dreq(dreq), Message::Drep(drep)] =
        messages(RPING)[..]
    else {
        panic!("not a whole connection");
    };
    assert_eq!(req.service, ServiceId::new(PortSpace::Connected, 7174));
    assert_eq!((req.local_id, req.qpn, req.psn, req.mtu), (0x98fc_f5b9, 0x1a, 0xc6_ceb9, 5));
    assert_eq!((req.responder_depth, req.initiator_depth, req.retry_count, req.rnr_retry), (1, 1, 7, 7));
    assert_eq!((req.remote_response_time, req.local_response_time, req.max_retries), (20, 20, 15));
    assert_eq!((req.transport, req.flow_label, req.hop_limit, req.ack_timeout), (0, 0x4_2bbb, 64, 17));
    let (header, own) = IpHeader::parse(&req.private_data).unwrap();
    assert_eq!(header.source, "192.0.2.2:42411".parse().unwrap());
    assert_eq!(header.destination, core::net::IpAddr::from([192, 0, 2, 1]));
    assert_eq!((&header.to_bytes()[..], own), (&req.private_data[..IpHeader::LEN], &[0; 56][..]));

    assert_eq!((rep.local_id, rep.remote_id, rep.qpn, rep.psn), (0x5679_a8c7, req.local_id, 0x1a, 0x03_e1ea));
    assert_eq!((rep.ack_delay, rep.rnr_retry, rep.guid), (15, 7, 0xff_fe00_0001));
    assert_eq!((rtu.local_id, rtu.remote_id), (req.local_id, rep.local_id));
    assert_eq!((dreq.remote_id, dreq.remote_qpn, drep.remote_id), (rep.local_id, rep.qpn, req.local_id));
}

#[test]
fn a_closed_port_is_refused_as_an_invalid_service() {
    let [Message::Req(req), Message::Rej(rej)] = messages(REJECT)[..] else { panic!("not a refusal") };
    assert_eq!((req.service.space(), req.service.port()), (Some(PortSpace::Connected), 9));
    assert_eq!(
        (rej.remote_id, rej.subject, rej.reason),
        (req.local_id, Subject::REQ, RejectReason::INVALID_SERVICE)
    );
}

#[test]
fn messages_without_a_capture_follow_the_specifications_tables() {
    let body =
        |message: Message| Mad { transaction: 1, udp_port: 0, message }.to_bytes()[HEADER_LEN..].to_vec();
    let mra = Mra { local_id: 1, remote_id: 2, subject: Subject::REP, service_time: 24 };
    assert_eq!(body(mra.into())[..10], [0, 0, 0, 1, 0, 0, 0, 2, 0x40, 0xc0]);
    let service = ServiceId::new(PortSpace::Datagram, 0x1234);
    let question = SidrReq { request_id: 3, pkey: 0xffff, service, private_data: [9; _] };
    assert_eq!(
        body(question.into())[..17],
        [0, 0, 0, 3, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 1, 0x11, 0x12, 0x34, 9]
    );
    let answer = body(
        SidrRep { request_id: 3, status: 2, qpn: 0xabcdef, service, qkey: 5, private_data: [9; _] }.into(),
    );
    assert_eq!(answer[4..24], [2, 0, 0, 0, 0xab, 0xcd, 0xef, 0, 0, 0, 0, 0, 1, 0x11, 0x12, 0x34, 0, 0, 0, 5]);
    assert_eq!(answer[95..97], [0, 9]);
}

#[test]
fn what_is_not_a_message_is_refused_with_the_cause() {
    let good = payloads(RPING)[0];
    let changed = |at: usize, value| {
        let mut payload = good.to_vec();
        payload[at] = value;
        Mad::parse(&payload)
    };
    assert_eq!(Mad::parse(&good[..255]), Err(MalformedMad::Length));
    assert_eq!(changed(1, 4), Err(MalformedMad::OtherClass));
    assert_eq!(changed(17, 0x19), Err(MalformedMad::UnknownMessage));
    assert_eq!(IpHeader::parse(&[0x50; 92]), None);
    assert_eq!(IpHeader::parse(&[0, 0x40, 0, 0]), None);
}

#[test]
fn an_ipv6_header_keeps_whole_addresses() {
    let header =
        IpHeader { source: "[2001:db8::2]:7".parse().unwrap(), destination: "2001:db8::1".parse().unwrap() };
    assert_eq!(IpHeader::parse(&header.to_bytes()), Some((header, &[][..])));
}
