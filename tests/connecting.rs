//! Connecting by IP address and port, over real links. `src/transport/cm` tests the protocol on a virtual clock.
//!
//! Each test has loopback addresses of its own, so that they run side by side and without root.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use adverb::ConnectionEvent::{Disconnected, Established, Failed};
use adverb::{
    Access, Buffer, CompletionQueue, ConnectConfig, Connection, ConnectionEvent, ConnectionRequest, CqConfig,
    Device, ListenConfig, Listener, ProtectionDomain, QpConfig, QpState, QpType, QueuePair, Receive, Region,
    Request, Source, Status,
};
use test_support::Namespace;

const PATIENCE: Duration = Duration::from_secs(30);

fn new_ip() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("127.{}.{low}.{}", high | 0x80, NEXT.fetch_add(1, Ordering::Relaxed))
}

fn open(target: &str) -> Device {
    Device::open(&format!("udp:{target}")).unwrap()
}

fn patient() -> ConnectConfig {
    let mut config = ConnectConfig::default();
    config.timeout = PATIENCE;
    config
}

fn listen(device: &Device) -> Listener {
    device.listen(0, &ListenConfig::default()).unwrap()
}

fn request(listener: &Listener) -> ConnectionRequest {
    listener.wait_request(Some(PATIENCE)).unwrap().expect("a request")
}

fn event(connection: &Connection) -> ConnectionEvent {
    connection.wait_event(Some(PATIENCE)).unwrap().expect("an event")
}

struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    region: Region,
    pd: ProtectionDomain,
}

impl End {
    fn new(device: &Device) -> Self {
        Self::with(device, |_| {})
    }

    fn with(device: &Device, change: impl FnOnce(&mut QpConfig)) -> Self {
        let mut config = QpConfig::default();
        change(&mut config);
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(&CqConfig::default()).unwrap());
        let region = pd.register(&Buffer::from(vec![0; 16384]), Access::LOCAL_WRITE).unwrap();
        Self { qp: pd.create_qp(&config, &cq).unwrap(), cq, region, pd }
    }

    fn ask(&self, peer: SocketAddr) -> Connection {
        self.qp.start_connect(peer, b"hello", &patient()).unwrap()
    }

    fn post_receive(&mut self) {
        self.qp.post_recv(&[Receive::new(&self.region)]).unwrap();
    }

    /// Sends a message of several packets, and checks its bytes.
    fn send_to(&mut self, peer: &mut Self) {
        let message: Vec<u8> = (0..10_000).map(|at| (at % 251 + self.qp.qpn()) as u8).collect();
        self.region.write(0, &message);
        peer.post_receive();
        self.qp.post_send(&[Request::send(self.region.piece(..message.len())).signaled()]).unwrap();
        for end in [&mut *peer, self] {
            assert_eq!(end.cq.wait(PATIENCE).unwrap().status, Status::SUCCESS);
        }
        assert_eq!(peer.region.to_vec(..message.len()), message);
    }
}

fn join(client: &mut End, server: &mut End, listener: &Listener) -> [Connection; 2] {
    let outgoing = client.ask(listener.local_addr());
    let request = request(listener);
    assert!(request.private_data().starts_with(b"hello\0"));
    assert_eq!(request.peer_addr(), outgoing.local_addr());
    let incoming = request.accept(&server.qp, b"welcome").unwrap();
    assert_eq!(event(&outgoing), Established);
    assert!(outgoing.private_data().starts_with(b"welcome\0"));
    server.send_to(client);
    client.send_to(server);
    [outgoing, incoming]
}

fn whole_life(client: &mut End, server: &mut End, listener: &Listener, closer: usize) {
    let connections = join(client, server, listener);
    client.post_receive();
    server.post_receive();
    connections[closer].disconnect().unwrap();
    for (end, connection) in [client, server].into_iter().zip(&connections) {
        assert_eq!(end.cq.wait(PATIENCE).unwrap().status, Status::FLUSHED);
        assert_eq!(event(connection), Disconnected);
        end.qp.modify(&QpState::Reset.into()).unwrap();
    }
}

fn converse(client: &Device, server: &Device, listener: &Listener) {
    whole_life(&mut End::new(client), &mut End::new(server), listener, 0);
}

#[test]
fn either_side_disconnects_and_the_queue_pairs_connect_again() {
    for (qp_type, options) in [(QpType::Rc, ""), (QpType::Uc, ""), (QpType::Rc, ",progress=off")] {
        let devices = [0; 2].map(|_| open(&(new_ip() + options)));
        let [mut client, mut server] =
            devices.each_ref().map(|device| End::with(device, |c| c.qp_type = qp_type));
        let mut config = ListenConfig::default();
        config.qp_type = qp_type;
        let listener = devices[1].listen(7471, &config).unwrap();
        (0..2).for_each(|closer| whole_life(&mut client, &mut server, &listener, closer));
    }
}

#[test]
fn a_device_connects_to_itself_at_the_smaller_mtu() {
    let device = open(&new_ip());
    let listener = listen(&device);
    for mtus in [[512, 0], [0, 512]] {
        let [mut client, mut server] = mtus.map(|mtu| End::with(&device, |config| config.mtu = mtu));
        let _connections = join(&mut client, &mut server, &listener);
        assert_eq!([client, server].map(|end| end.qp.query().unwrap().mtu), [Some(512); 2]);
    }
}

#[test]
fn a_refusal_carries_its_data_and_leaves_the_queue_pair_usable() {
    let device = open(&new_ip());
    let (listener, mut client) = (listen(&device), End::new(&device));
    let refused = client.ask(listener.local_addr());
    request(&listener).reject(b"full").unwrap();
    assert_eq!(event(&refused), Failed);
    assert_eq!((refused.error().unwrap().errno(), refused.reject_reason()), (libc::ECONNREFUSED, Some(28)));
    assert!(refused.private_data().starts_with(b"full\0"));
    let _connections = join(&mut client, &mut End::new(&device), &listener);
    drop(refused);
    assert_eq!(client.qp.state(), Ok(QpState::ReadyToSend));
}

#[test]
fn a_device_that_never_listened_refuses_and_silence_times_out() {
    let (client, idle) = (End::new(&open(&new_ip())), open(&new_ip()));
    let refused = client.qp.connect_to((idle.info().gid.ip(), 1).into(), &[], &patient()).unwrap_err();
    assert!(
        refused.errno() == libc::ECONNREFUSED && refused.message().contains("nothing listens"),
        "{refused}"
    );

    let mut config = ConnectConfig::default();
    config.timeout = Duration::from_millis(100);
    let silent = UdpSocket::bind((new_ip(), 4791)).unwrap();
    let unanswered = client.qp.connect_to(silent.local_addr().unwrap(), &[], &config).unwrap_err();
    assert!(unanswered.errno() == libc::ETIMEDOUT && unanswered.message().contains("4791"), "{unanswered}");
}

#[test]
fn mistakes_are_named() {
    let (device, other) = (open(&new_ip()), open(&new_ip()));
    let (listener, client) = (listen(&device), End::new(&device));
    let address = listener.local_addr();
    let refusal =
        |peer: SocketAddr, length| client.qp.start_connect(peer, &vec![1; length], &patient()).unwrap_err();
    assert!(refusal(address, 57).message().contains("at most 56"));
    assert_eq!(refusal((address.ip(), 0).into(), 0).errno(), libc::EINVAL);
    assert_eq!(refusal("0.0.0.0:1".parse().unwrap(), 0).errno(), libc::EINVAL);
    assert_eq!(refusal("[::1]:1".parse().unwrap(), 0).errno(), libc::EAFNOSUPPORT);

    let datagrams = End::with(&device, |config| config.qp_type = QpType::Ud);
    let cases = [
        (End::new(&device), 197, "at most 196"),
        (End::new(&other), 0, "another device"),
        (datagrams, 0, "type"),
    ];
    for (server, length, cause) in cases {
        let outgoing = client.ask(address);
        let error = request(&listener).accept(&server.qp, &vec![1; length]).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
        assert_eq!(event(&outgoing), Failed);
    }
}

#[test]
fn a_queue_pair_may_go_before_its_connection() {
    let device = open(&new_ip());
    let (listener, mut server) = (listen(&device), End::new(&device));
    let [outgoing, incoming] = join(&mut End::new(&device), &mut server, &listener);
    server.qp.modify(&QpState::Reset.into()).unwrap();
    let _second = join(&mut End::new(&device), &mut server, &listener);
    drop(outgoing);
    assert_eq!(event(&incoming), Disconnected);
    assert_eq!(server.qp.state(), Ok(QpState::ReadyToSend), "the old connection ended the new one");

    let orphan = End::new(&device).ask(listener.local_addr());
    assert!(request(&listener).accept(&End::new(&device).qp, &[]).is_err());
    assert_eq!((event(&orphan), orphan.error().unwrap().errno()), (Failed, libc::ECONNABORTED));
}

#[test]
fn a_datagram_service_is_looked_up() {
    let ip = new_ip();
    let devices = [open(&ip), open(&ip)];
    let [mut client, mut server] =
        devices.each_ref().map(|device| End::with(device, |c| c.qp_type = QpType::Ud));
    let mut config = ListenConfig::default();
    config.qp_type = QpType::Ud;
    let listener = devices[1].listen(7471, &config).unwrap();
    let lookup = client.ask(listener.local_addr());
    request(&listener).accept(&server.qp, &[]).unwrap();
    assert_eq!(event(&lookup), Established);

    let peer = lookup.peer_offer().unwrap().endpoint;
    let handle = client.pd.create_address_handle(&peer).unwrap();
    server.post_receive();
    client.qp.post_send(&[Request::send(Source::inline(b"found")).to(&handle, peer.qpn, peer.qkey)]).unwrap();
    assert_eq!(server.cq.wait(PATIENCE).unwrap().length, 45);
    assert_eq!(server.region.to_vec(40..45), b"found");
}

/// Devices share nothing but the kernel's sockets, so these stand for processes.
#[test]
fn devices_on_one_address_each_listen_and_outlive_the_owner_of_port_4791() {
    let (ip, client) = (new_ip(), open(&new_ip()));
    let (owner, mut later) = (open(&ip), vec![open(&ip), open(&ip)]);
    let mut listeners: Vec<_> = later.iter().map(listen).collect();
    let taken = owner.listen(listeners[0].local_addr().port(), &ListenConfig::default());
    assert_eq!(taken.unwrap_err().errno(), libc::EADDRINUSE);
    converse(&owner, &later[0], &listeners[0]);
    converse(&later[0], &later[1], &listeners[1]);
    drop(owner);
    while let (Some(device), Some(listener)) = (later.pop(), listeners.pop()) {
        converse(&client, &device, &listener);
    }
}

#[test]
fn many_connections_pass_through_a_short_backlog() {
    let (client, server) = (open(&new_ip()), open(&new_ip()));
    let mut config = ListenConfig::default();
    config.backlog = 32;
    let listener = server.listen(0, &config).unwrap();
    let clients: Vec<_> = (0..100).map(|_| End::new(&client)).collect();
    let outgoing: Vec<_> = clients.iter().map(|end| end.ask(listener.local_addr())).collect();
    let servers: Vec<_> = (0..100).map(|_| End::new(&server)).collect();
    let incoming: Vec<_> =
        servers.iter().map(|end| request(&listener).start_accept(&end.qp, &[]).unwrap()).collect();
    assert!(outgoing.iter().chain(&incoming).all(|connection| event(connection) == Established));
    assert!(listener.next_request().unwrap().is_none());
}

#[test]
fn a_closed_device_gives_port_4791_back() {
    let ip = new_ip();
    for _ in 0..3 {
        let device = open(&ip);
        assert_eq!(device.info().udp_port, 4791);
        converse(&device, &device, &listen(&device));
    }
}

#[test]
fn connections_survive_the_loss_of_every_other_message_of_each_kind() {
    let Some([left, right]) = Namespace::pair(1500) else { return };
    if !test_support::has_program("nft") {
        return;
    }
    // The message's kind follows the UDP header, the BTH, the DETH and 16 bytes of its own header.
    let lose =
        |kind| format!("udp dport 4791 @th,104,24 1 @th,352,16 {kind} numgen inc mod 2 0 counter drop\n");
    let rules: String = [0x10, 0x13, 0x14, 0x15, 0x16].map(lose).concat();
    for side in [&left, &right] {
        side.sh(&format!(
            "echo 'table inet t {{ chain c {{ type filter hook output priority 0\n{rules} }}\n }}' | nft -f -"
        ));
    }
    for names in [["udp:192.0.2.1", "udp:192.0.2.2"], ["udp:2001:db8::1", "udp:2001:db8::2"]] {
        let (client, server) =
            (left.run(|| Device::open(names[0])).unwrap(), right.run(|| Device::open(names[1])).unwrap());
        let (listener, near, far) = (right.run(|| listen(&server)), End::new(&client), End::new(&server));

        let outgoing = left.run(|| near.ask(listener.local_addr()));
        let incoming = right.run(|| request(&listener).accept(&far.qp, &[])).unwrap();
        assert_eq!(event(&outgoing), Established);
        left.run(|| outgoing.disconnect()).unwrap();
        assert_eq!([event(&incoming), event(&outgoing)], [Disconnected; 2]);
    }
    let losses = |side: &Namespace| {
        side.sh("nft list ruleset")
            .lines()
            .filter(|rule| rule.contains("counter") && !rule.contains("packets 0"))
            .count()
    };
    assert_eq!([losses(&left), losses(&right)], [3, 2]);
}

#[test]
fn each_side_retries_no_more_often_than_its_peer_asks() {
    let (server, client) = (open(&new_ip()), open(&new_ip()));
    let listener = listen(&server);
    let asking = End::with(&client, |config| (config.retry_count, config.rnr_retry) = (3, 5));
    let accepting = End::with(&server, |config| config.rnr_retry = 6);
    let attempt = asking.ask(listener.local_addr());
    let _accepted = request(&listener).accept(&accepting.qp, &[]).unwrap();
    assert_eq!(event(&attempt), Established);
    for attributes in [asking, accepting].map(|end| end.qp.query().unwrap()) {
        assert_eq!((attributes.retry_count, attributes.rnr_retry), (Some(3), Some(5)));
    }
}

fn open_shm(name: &str) -> Device {
    Device::open(&format!("shm:{name}")).unwrap()
}

#[test]
fn any_address_of_this_host_leads_to_a_listener_on_shm() {
    let Some([host, _far]) = Namespace::pair(1500) else { return };
    host.run(|| {
        let [near, far, stranger] = ["a", "a", "b"].map(open_shm);
        let listener = far.listen(7471, &ListenConfig::default()).unwrap();
        let own = listener.local_addr().to_string();
        for (device, address) in [
            (&near, "127.0.0.1:7471"),
            (&near, "[::1]:7471"),
            (&near, "192.0.2.1:7471"),
            (&near, &own),
            (&far, "127.0.0.1:7471"),
        ] {
            let (mut client, mut server) = (End::new(device), End::new(&far));
            let outgoing = client.ask(address.parse().unwrap());
            let incoming = request(&listener).accept(&server.qp, &[]).unwrap();
            assert_eq!((event(&outgoing), outgoing.peer_addr().to_string()), (Established, address.into()));
            client.send_to(&mut server);
            server.send_to(&mut client);
            drop(incoming);
            assert_eq!(event(&outgoing), Disconnected);
        }
        let refusal = |device, address: &str| {
            End::new(device).qp.connect_to(address.parse().unwrap(), &[], &patient()).unwrap_err()
        };
        assert!(refusal(&near, "192.0.2.2:7471").message().contains("reaches only this host"));
        assert_eq!(refusal(&stranger, "127.0.0.1:7471").errno(), libc::ECONNREFUSED);

        let taken = near.listen(7471, &ListenConfig::default()).unwrap_err();
        assert!(taken.message().contains("port 7471 of shm:a already has a listener"), "{taken}");
        stranger.listen(7471, &ListenConfig::default()).unwrap();
    });
}

#[test]
fn a_request_on_shm_can_be_withdrawn() {
    let name = new_ip();
    let [near, far] = [&name; 2].map(|name| open_shm(name));
    let (client, server, listener) = (End::new(&near), End::new(&far), listen(&far));
    let outgoing = client.ask(([127, 0, 0, 1], listener.local_addr().port()).into());
    let asked = request(&listener);
    drop(outgoing);
    // The relay keeps order, so once the next request has come, so has the withdrawal.
    let _next = client.ask(listener.local_addr());
    let _taken = request(&listener);
    let error = asked.accept(&server.qp, &[]).unwrap_err();
    assert!(error.message().contains("gave up waiting"), "{error}");
}

/// The disconnection goes by the network, and the acknowledgement waits in a ring behind a long message.
#[test]
fn a_disconnection_does_not_overtake_an_acknowledgement_in_shared_memory() {
    let devices = [",local=shm,progress=off", ",local=shm"].map(|options| open(&(new_ip() + options)));
    let listener = listen(&devices[1]);
    let [[mut client, mut server], [mut sink, mut source]] =
        [(); 2].map(|()| devices.each_ref().map(End::new));
    let [outgoing, incoming] = join(&mut client, &mut server, &listener);
    let _bulk = join(&mut sink, &mut source, &listener);
    let [to, from] =
        [&sink, &source].map(|end| end.pd.register(&Buffer::from(vec![0; 1 << 16]), Access::all()).unwrap());

    server.post_receive();
    for _ in 0..12 {
        source.qp.post_send(&[Request::write(&from, to.remote())]).unwrap();
    }
    devices[1].progress();
    client.qp.post_send(&[Request::send(client.region.piece(..8)).signaled()]).unwrap();
    assert_eq!(server.cq.wait(PATIENCE).unwrap().status, Status::SUCCESS);
    drop(incoming);
    assert_eq!(event(&outgoing), Disconnected);
    assert_eq!(client.cq.wait(PATIENCE).unwrap().status, Status::SUCCESS);
}
