//! The options that make faults on purpose, on every wire.

use std::time::{Duration, Instant};

use adverb::{Device, Receive, Request, Source, Status};

use crate::rig::{Host, PATIENCE, alone, connect, noise, succeed};

const WIRES: [&str; 3] = ["udp:127.0.7.1", "udp:127.0.7.1,wire=roce", "shm:faults"];

/// Two devices, of which the first has the faults.
fn hosts(name: &str, faults: &str) -> [Host; 2] {
    [Host::open(&format!("{name},{faults}")), Host::open(name)]
}

#[test]
fn every_byte_arrives_through_loss_reordering_and_delay() {
    const LENGTH: usize = 2 << 20;
    let _alone = alone();
    for (name, faults) in
        WIRES.into_iter().flat_map(|name| [(name, "drop=10"), (name, "reorder=20,drop=5,delay_us=300")])
    {
        let hosts = Host::pair(&format!("{name},{faults},seed=1"));
        assert!(hosts[0].device.info().description.contains("drop="));
        let [mut near, _far] = connect(&hosts);
        let data = noise(1, LENGTH);
        let [source, back] = [data.clone(), vec![0; LENGTH]].map(|bytes| hosts[0].region(bytes));
        let target = hosts[1].region(vec![0; LENGTH]);
        near.qp
            .post_send(&[
                Request::write(&source, target.remote()),
                Request::read(&back, target.remote()).signaled(),
            ])
            .unwrap();
        succeed(&mut near.cq);
        assert!(back.to_vec(..) == data, "{name},{faults}");
        assert!(hosts[0].device.counters().unwrap().retransmissions > 0, "{name},{faults}");
    }
}

/// The numbers of 1000 unreliable messages, as they arrive.
fn arrivals(faults: &str) -> Vec<u32> {
    let hosts = hosts(WIRES[0], faults);
    let mut config = adverb::QpConfig::default();
    (config.qp_type, config.send_depth, config.recv_depth) = (adverb::QpType::Uc, 1024, 1024);
    let [mut near, mut far] = hosts.each_ref().map(|host| host.side(&config));
    crate::rig::join(&near.qp, &far.qp);
    let inbox = hosts[1].region(vec![0; 4]);
    (0..1000).for_each(|_| far.qp.post_recv(&[Receive::new(&inbox)]).unwrap());
    for number in 0..1000 {
        let request = Request::send_with_immediate(Source::inline(b"x"), number);
        near.qp.post_send(&[if number == 999 { request.signaled() } else { request }]).unwrap();
    }
    succeed(&mut near.cq);
    std::iter::from_fn(|| Some(far.cq.wait(Duration::from_millis(300)).ok()?.immediate)).collect()
}

#[test]
fn the_share_is_as_asked_and_the_seed_picks_the_packets() {
    let _alone = alone();
    let [first, again, other] = ["drop=20,seed=7", "drop=20%,seed=7", "drop=20,seed=8"].map(arrivals);
    assert!((750..850).contains(&first.len()) && first.is_sorted(), "{}", first.len());
    assert!(first == again && first != other);

    let reordered = arrivals("reorder=10,seed=7");
    let late = reordered.windows(2).filter(|pair| pair[0] > pair[1]).count();
    assert!(reordered.len() == 1000 && (40..130).contains(&late), "{late} of {}", reordered.len());
}

#[test]
fn a_delay_holds_each_packet_and_loses_none_at_closing() {
    let _alone = alone();
    for name in WIRES {
        let [slow, quick] = hosts(name, "delay_us=30000");
        let hosts = [quick, slow];
        let [mut near, mut far] = connect(&hosts);
        let inbox = hosts[1].region(vec![0; 1]);
        far.qp.post_recv(&[Receive::new(&inbox)]).unwrap();
        let start = Instant::now();
        near.qp.post_send(&[Request::send(Source::inline(b"x")).signaled()]).unwrap();
        succeed(&mut far.cq);
        let [_quick, slow] = hosts;
        drop((far, inbox, slow));
        succeed(&mut near.cq);
        assert!(start.elapsed() >= Duration::from_millis(30), "{name}");
    }
}

#[test]
fn exactly_the_messages_before_the_break_succeed() {
    let _alone = alone();
    let check = |name, size: usize, count: usize| {
        let hosts = hosts(name, &format!("break_after={count}"));
        let [mut near, _far] = connect(&hosts);
        let [source, target] = hosts.each_ref().map(|host| host.region(vec![0; size]));
        near.qp.post_send(&[(); 20].map(|()| Request::write(&source, target.remote()).signaled())).unwrap();
        let statuses = [(); 20].map(|()| near.cq.wait(PATIENCE).unwrap().status);
        let expected =
            [vec![Status::SUCCESS; count], vec![Status::RETRY_EXCEEDED], vec![Status::FLUSHED; 19 - count]];
        assert_eq!(statuses[..], expected.concat(), "{name} with {size} bytes");
    };
    // Each waits for a timeout, so they wait together.
    std::thread::scope(|scope| {
        for (name, (size, count)) in
            WIRES.into_iter().flat_map(|name| [(8, 0), (8, 13), (5000, 7)].map(|case| (name, case)))
        {
            scope.spawn(move || check(name, size, count));
        }
    });
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    for option in ["drop=101", "drop=NaN", "reorder=-1", "delay_us=1000001", "break_after=soon", "seed=-1"] {
        let error = Device::open(&format!("udp:127.0.7.1,{option}")).err().unwrap();
        assert!(error.message().contains(option), "{error}");
    }
}
