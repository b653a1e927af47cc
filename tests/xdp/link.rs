//! What is particular to `xdp` devices.

use adverb::{
    Access, Buffer, CompletionQueue, ConnectConfig, CqConfig, Device, ListenConfig, QpConfig, QueuePair,
    Region, Request, Status,
};
use test_support::Namespace;

use super::*;

const SIZE: usize = 1 << 20;

/// A queue pair with its memory.
struct End<'n> {
    place: &'n Namespace,
    device: Device,
    cq: CompletionQueue,
    qp: QueuePair,
    region: Region,
}

impl<'n> End<'n> {
    fn open(place: &'n Namespace, name: &str) -> Self {
        Self::on(place, place.run(|| Device::open(name)).unwrap())
    }

    fn on(place: &'n Namespace, device: Device) -> Self {
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(&CqConfig::default()).unwrap());
        let qp = pd.create_qp(&QpConfig::default(), &cq).unwrap();
        let region = pd.register(&Buffer::from(vec![0; SIZE]), Access::all()).unwrap();
        Self { place, device, cq, qp, region }
    }

    fn connect(&self, other: &Self) {
        let ends = [self, other].map(|end| end.qp.endpoint().unwrap());
        self.place.run(|| self.qp.connect(&ends[1])).unwrap();
        other.place.run(|| other.qp.connect(&ends[0])).unwrap();
    }

    /// WRITEs `length` new bytes to `other`, and checks them if that succeeds.
    fn write(&mut self, other: &Self, length: usize) -> Status {
        let bytes = pattern(length, length);
        self.region.write(0, &bytes);
        self.qp
            .post_send(&[Request::write(self.region.piece(..length), other.region.remote()).signaled()])
            .unwrap();
        let mut completion = [Default::default()];
        until("a completion", || (self.cq.poll(&mut completion).unwrap() == 1).then_some(()));
        assert!(completion[0].status != Status::SUCCESS || other.region.to_vec(..length) == bytes);
        completion[0].status
    }
}

#[test]
fn queue_pairs_of_one_device_reach_each_other_without_the_wire() {
    let Some([here, there]) = Namespace::pair(9000) else { return };
    let mut one = End::open(&here, "xdp:v0");
    let other = End::on(&here, one.device.clone());
    there.sh("ip link set v0 down");
    one.connect(&other);
    for length in [1, SIZE] {
        assert_eq!(one.write(&other, length), Status::SUCCESS);
    }
}

#[test]
fn batches_from_a_udp_device_arrive_whole() {
    let Some([here, there]) = Namespace::pair(9000) else { return };
    for [ours, theirs] in [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]] {
        for (mode, mtu) in [("native", 4096), ("generic", 4096), ("generic", 256)] {
            let mut sender = End::open(&here, &format!("udp:{ours},mtu={mtu}"));
            let mut receiver = End::open(&there, &format!("xdp:{theirs},mode={mode},ring=4096"));
            assert!(sender.device.info().description.contains("GSO on"));
            sender.connect(&receiver);
            assert_eq!(sender.write(&receiver, SIZE - 3), Status::SUCCESS);
            assert_eq!(receiver.write(&sender, SIZE - 5), Status::SUCCESS);
            for counters in [&sender, &receiver].map(|end| end.device.counters().unwrap()) {
                let lost =
                    [counters.dropped_bad_icrc, counters.dropped_malformed, counters.dropped_out_of_sequence];
                assert_eq!(lost, [0; 3], "{mode} XDP at {theirs}, MTU {mtu}: {counters:?}");
            }
        }
    }
}

#[test]
fn the_path_mtu_follows_the_route() {
    let Some([here, there]) = Namespace::pair(9000) else { return };
    for (place, peer) in [(&here, "192.0.2.2"), (&there, "192.0.2.1")] {
        place.sh(&format!("ip route add {peer} dev v0 mtu 1500"));
    }
    let (mut one, other) = (End::open(&here, "xdp:v0"), End::open(&there, "xdp:192.0.2.0/24"));
    assert_eq!((other.device.info().name.as_str(), other.device.info().mtu), ("xdp:v0", 4096));
    one.connect(&other);
    assert_eq!(one.qp.query().unwrap().mtu, Some(1024));
    assert_eq!(one.write(&other, SIZE), Status::SUCCESS);
}

#[test]
fn a_link_that_comes_back_resumes_and_one_that_stays_down_gives_an_error() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let (mut one, other) = (End::open(&here, "xdp:v0,patience=4"), End::open(&there, "xdp:v0"));
    one.connect(&other);
    here.sh("ip link set v0 down");
    let device = one.device.clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            until("packets to be lost", || (device.counters().unwrap().send_errors > 0).then_some(()));
            here.sh("ip link set v0 up");
        });
        assert_eq!(one.write(&other, SIZE), Status::SUCCESS);
    });
    here.sh("ip link delete v0");
    assert_eq!(one.write(&other, SIZE - 1), Status::RETRY_EXCEEDED);
}

#[test]
fn a_connection_follows_its_peer_to_another_mac_address() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let (mut one, other) = (End::open(&here, "xdp:v0"), End::open(&there, "udp:v0"));
    one.connect(&other);
    assert_eq!(one.write(&other, 100), Status::SUCCESS);
    there.sh("ip link set v0 address 02:00:00:00:00:42");
    assert_eq!(one.write(&other, 200), Status::SUCCESS);
}

#[test]
fn connecting_does_not_wait_for_a_neighbour_and_succeeds_once_it_answers() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let (one, other) = (End::open(&here, "xdp:v0"), End::open(&there, "udp:192.0.2.2"));
    let listener = there.run(|| other.device.listen(7471, &ListenConfig::default())).unwrap();
    there.sh("ip link set v0 arp off");
    let mut config = ConnectConfig::default();
    config.timeout = PATIENCE;
    let _connection = here.run(|| one.qp.start_connect(listener.local_addr(), &[], &config)).unwrap();
    assert!(listener.next_request().unwrap().is_none());
    there.sh("ip link set v0 arp on");
    assert!(listener.wait_request(Some(PATIENCE)).unwrap().is_some());
}

#[test]
fn a_peer_whose_port_has_closed_is_given_up_long_before_its_patience() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    for [ours, theirs] in [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]] {
        let mut one = End::open(&here, &format!("xdp:{ours},patience=3600"));
        let other = End::open(&there, &format!("udp:{theirs}"));
        one.connect(&other);
        assert_eq!(one.write(&other, 100), Status::SUCCESS);
        // Its farewell is lost, as if it had been killed.
        there.sh("tc qdisc add dev v0 root pfifo limit 0");
        drop(other);
        there.sh("tc qdisc delete dev v0 root");
        until("the peer to be given up", || {
            (one.qp.state().unwrap() == adverb::QpState::Error).then_some(())
        });
    }
}
