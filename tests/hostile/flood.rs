//! A running listener under a flood of requests and of datagrams that are none.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use adverb::transport::cm::Manager;
use adverb::wire::cm::{MANAGEMENT_QKEY, MANAGEMENT_QPN, Mad, Message};
use adverb::wire::icrc::{self, Seed};
use adverb::wire::{Headers, Opcode, Packet, Psn};
use adverb::{ConnectConfig, CqConfig, Device, ListenConfig, Offer, QpConfig};

const PATIENCE: Duration = Duration::from_secs(30);
const BACKLOG: u32 = 4;

fn send(socket: &UdpSocket, to: SocketAddr, payload: &[u8]) {
    let mut headers = Headers::new(Opcode::new(0x64).unwrap(), MANAGEMENT_QPN, Psn::new(0));
    (headers.deth.qkey, headers.deth.source_qp) = (MANAGEMENT_QKEY, MANAGEMENT_QPN);
    let mut packet = vec![0; headers.packet_len(payload.len())];
    headers.write(&mut packet, payload.len()).copy_from_slice(payload);
    icrc::seal(Seed::of_datagram(socket.local_addr().unwrap(), to, packet.len()), &mut packet);
    socket.send_to(&packet, to).unwrap();
}

#[test]
fn a_listener_keeps_only_its_backlog_and_then_serves_an_honest_peer() {
    let [.., high, low] = std::process::id().to_be_bytes();
    let device = Device::open(&format!("udp:127.{}.{low}.250", high | 0x80)).unwrap();
    let mut config = ListenConfig::default();
    config.backlog = BACKLOG;
    let listener = device.listen(0, &config).unwrap();
    let to = SocketAddr::new(device.info().gid.ip(), 4791);
    let socket = UdpSocket::bind(format!("127.{}.{low}.249:4791", high | 0x80)).unwrap();
    let mut forger = Manager::new(socket.local_addr().unwrap(), Box::new(|| 1));
    forger.connect(
        adverb::time::Instant::ZERO,
        listener.local_addr(),
        &Offer::default(),
        &[],
        &ConnectConfig::default(),
    );
    let (_, _, mut mad) = forger.poll_transmit().unwrap();

    let deadline = Instant::now() + PATIENCE;
    for round in 1..=50 {
        for number in 0..100 {
            let Message::Req(request) = &mut mad.message else { unreachable!() };
            request.local_id = round * 100 + number;
            send(&socket, to, &mad.to_bytes());
        }
        // These follow the requests through the same queue, so their count says that all have been seen.
        for junk in [&[][..], &[0; 256], &mad.to_bytes()[..252]] {
            send(&socket, to, junk);
        }
        while device.counters().unwrap().dropped_malformed < 3 * u64::from(round) {
            assert!(Instant::now() < deadline, "{:?}", device.counters());
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    send(&socket, to, &[0; 1024]);
    // The manager's thread may have more to read. It has read all when it refuses a request for another service.
    let Message::Req(request) = &mut mad.message else { unreachable!() };
    request.service.0 ^= 1;
    let mut answer = [0; 512];
    socket.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    let mut is_refused = || {
        send(&socket, to, &mad.to_bytes());
        let Ok(length) = socket.recv(&mut answer) else { return false };
        let payload = Packet::parse(&answer[..length]).unwrap().payload;
        matches!(Mad::parse(payload).unwrap().message, Message::Rej(_))
    };
    while !is_refused() {
        assert!(Instant::now() < deadline, "{:?}", device.counters());
    }
    assert_eq!(std::iter::from_fn(|| listener.next_request().unwrap()).count(), BACKLOG as usize);

    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(&CqConfig::default()).unwrap());
    let [client, server] = [0; 2].map(|_| pd.create_qp(&QpConfig::default(), &cq).unwrap());
    let _outgoing = client.start_connect(listener.local_addr(), &[], &ConnectConfig::default()).unwrap();
    let request = listener.wait_request(Some(PATIENCE)).unwrap().unwrap();
    assert_eq!(request.peer_addr().ip(), to.ip());
    request.accept(&server, &[]).unwrap();
}
