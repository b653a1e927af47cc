//! Connecting by IP address and port.

use std::time::Duration;

use adverb::raw::{Connection, ConnectionRequest, Listener};
use adverb::{ConnectConfig, ConnectionEvent, ListenConfig, Op, QpConfig, QpState, QpType, Status};

use crate::rig::{Hosts, Needs, PATIENCE, Side, of_type, with};
use crate::transfers::{operations, transfer};
use crate::work::Work;

cases! {
    a_connection_carries_private_data_and_every_operation [CONNECTION_MANAGER],
    read_depths_are_agreed [CONNECTION_MANAGER],
    either_side_can_disconnect_and_both_are_flushed [CONNECTION_MANAGER],
    a_refusal_carries_private_data [CONNECTION_MANAGER],
    a_port_that_nobody_listens_on_refuses [CONNECTION_MANAGER],
    a_request_that_is_not_answered_times_out [CONNECTION_MANAGER],
    a_port_has_one_listener [CONNECTION_MANAGER],
    an_old_connection_lets_go_of_a_reset_queue_pair [CONNECTION_MANAGER, ENDPOINTS],
    a_datagram_queue_pair_is_looked_up [CONNECTION_MANAGER, UD],
}

fn request_at(listener: &Listener) -> ConnectionRequest {
    listener.wait_request(Some(PATIENCE)).unwrap().expect("no request came")
}

#[track_caller]
fn expect_event(connection: &Connection, event: ConnectionEvent) {
    assert_eq!(connection.wait_event(Some(PATIENCE)).unwrap(), Some(event), "{:?}", connection.error());
}

fn listen(hosts: &Hosts<'_>, qp_type: QpType) -> Listener {
    let config = with(|config: &mut ListenConfig| config.qp_type = qp_type);
    hosts.b.place.inside(|| hosts.b.device.listen(0, &config)).unwrap()
}

fn ask(side: &Side<'_>, listener: &Listener, private_data: &[u8]) -> Connection {
    let config = with(|config: &mut ConnectConfig| config.timeout = PATIENCE);
    side.host.place.inside(|| side.qp.start_connect(listener.local_addr(), private_data, &config)).unwrap()
}

fn accept(side: &Side<'_>, request: ConnectionRequest, private_data: &[u8]) -> Connection {
    side.host.place.inside(|| request.accept(&side.qp, private_data)).unwrap()
}

/// Connects `a` to `b`, and returns their ends of the connection.
pub fn connect(hosts: &Hosts<'_>, a: &Side<'_>, b: &Side<'_>) -> [Connection; 2] {
    let listener = listen(hosts, a.qp.config().qp_type);
    let near = ask(a, &listener, &[]);
    let far = accept(b, request_at(&listener), &[]);
    expect_event(&near, ConnectionEvent::Established);
    [near, far]
}

fn sides<'h>(hosts: &'h Hosts<'_>) -> [Side<'h>; 2] {
    [&hosts.a, &hosts.b].map(|host| host.side(&QpConfig::default()))
}

fn a_connection_carries_private_data_and_every_operation(hosts: &Hosts<'_>) {
    let ([a, b], listener) = (sides(hosts), listen(hosts, QpType::Rc));
    assert!(listener.next_request().unwrap().is_none());
    let near = ask(&a, &listener, &[7; 56]);
    let request = request_at(&listener);
    assert_eq!((&request.private_data()[..56], request.peer_addr()), (&[7; 56][..], near.local_addr()));
    let far = accept(&b, request, &[9; 196]);
    expect_event(&near, ConnectionEvent::Established);
    assert_eq!(near.private_data()[..196], [9; 196]);
    assert_eq!([near.peer_addr(), far.local_addr()], [listener.local_addr(); 2]);
    drop(listener);
    for op in operations(hosts) {
        transfer(&a, &b, op, &[1, 20_000]);
        transfer(&b, &a, op, &[5000]);
    }
    assert_eq!([&near, &far].map(|end| end.next_event().unwrap()), [None; 2]);
}

fn read_depths_are_agreed(hosts: &Hosts<'_>) {
    for depths in [[8, 2], [2, 8]] {
        let config = |i: usize| with(|config: &mut QpConfig| config.read_depth = depths[i]);
        let (a, b) = (hosts.a.side(&config(0)), hosts.b.side(&config(1)));
        let _ends = connect(hosts, &a, &b);
        for (reader, owner) in [(&a, &b), (&b, &a)] {
            assert!(reader.qp.query().unwrap().initiator_depth == Some(2) || !hosts.have(Needs::NAKS));
            let (to, from) = (reader.host.buffer(30_000), owner.host.buffer(30_000).filled(1));
            (0..10).for_each(|i| {
                reader.post(Work::new(Op::READ, to.sge(3000 * i, 3000)).at(&from, 3000 * i).id(i))
            });
            (0..10).for_each(|i| _ = reader.sent(i));
            assert!(to.contents() == from.contents());
        }
    }
}

fn either_side_can_disconnect_and_both_are_flushed(hosts: &Hosts<'_>) {
    for (leaver, by_dropping) in [(0, false), (1, false), (0, true), (1, true)] {
        let sides = sides(hosts);
        let mut ends = Vec::from(connect(hosts, &sides[0], &sides[1]));
        sides[0].ping(&sides[1]);
        let inboxes = sides.each_ref().map(|side| side.host.buffer(8));
        sides.iter().zip(&inboxes).for_each(|(side, inbox)| side.expect(1, inbox.whole()));
        if by_dropping {
            drop(ends.remove(leaver))
        } else {
            ends[leaver].disconnect().unwrap()
        }
        // No event has been taken: a program that only polls must learn of the end too.
        sides.iter().for_each(|side| _ = side.receive_ends(1, Status::FLUSHED));
        ends.iter().for_each(|end| expect_event(end, ConnectionEvent::Disconnected));
        assert_eq!(sides.map(|side| side.qp.state().unwrap()), [QpState::Error; 2]);
    }
}

#[track_caller]
fn assert_fails(attempt: &Connection, errno: i32) {
    expect_event(attempt, ConnectionEvent::Failed);
    let error = attempt.error().unwrap();
    assert!(error.errno() == errno && error.message().contains(&attempt.peer_addr().to_string()), "{error}");
}

fn a_refusal_carries_private_data(hosts: &Hosts<'_>) {
    let ([a, _], listener) = (sides(hosts), listen(hosts, QpType::Rc));
    let attempt = ask(&a, &listener, &[]);
    request_at(&listener).reject(b"not now").unwrap();
    assert_fails(&attempt, libc::ECONNREFUSED);
    assert_eq!((&attempt.private_data()[..7], attempt.reject_reason()), (&b"not now"[..], Some(28)));

    let [a, _] = sides(hosts);
    let attempt = ask(&a, &listener, &[]);
    drop(request_at(&listener));
    assert_fails(&attempt, libc::ECONNREFUSED);
}

fn a_port_that_nobody_listens_on_refuses(hosts: &Hosts<'_>) {
    let ([a, b], open) = (sides(hosts), listen(hosts, QpType::Rc));
    let closed = listen(hosts, QpType::Rc).local_addr();
    let attempt =
        hosts.a.place.inside(|| a.qp.start_connect(closed, &[], &ConnectConfig::default())).unwrap();
    assert_fails(&attempt, libc::ECONNREFUSED);
    assert_eq!(attempt.reject_reason(), Some(8));

    // A client may start before its server, and try again.
    let near = ask(&a, &open, &[]);
    let _far = accept(&b, request_at(&open), &[]);
    expect_event(&near, ConnectionEvent::Established);
    drop(attempt);
    a.ping(&b);
}

fn a_request_that_is_not_answered_times_out(hosts: &Hosts<'_>) {
    let ([a, _], listener) = (sides(hosts), listen(hosts, QpType::Rc));
    let config = with(|config: &mut ConnectConfig| config.timeout = Duration::from_millis(100));
    let attempt = hosts.a.place.inside(|| a.qp.start_connect(listener.local_addr(), &[], &config)).unwrap();
    assert_fails(&attempt, libc::ETIMEDOUT);
}

fn a_port_has_one_listener(hosts: &Hosts<'_>) {
    let first = listen(hosts, QpType::Rc);
    let port = first.local_addr().port();
    let again = || hosts.b.place.inside(|| hosts.b.device.listen(port, &ListenConfig::default()));
    assert_eq!(again().err().map(|error| error.errno()), Some(libc::EADDRINUSE));
    drop(first);
    assert_eq!(again().unwrap().local_addr().port(), port);
}

fn an_old_connection_lets_go_of_a_reset_queue_pair(hosts: &Hosts<'_>) {
    let ([a, b], [_, next]) = (sides(hosts), sides(hosts));
    let old = connect(hosts, &a, &b);
    a.qp.modify(&QpState::Reset.into()).unwrap();
    let (a, next) = hosts.join(a, next);
    drop(old);
    hosts.a.settle();
    a.ping(&next);
}

fn a_datagram_queue_pair_is_looked_up(hosts: &Hosts<'_>) {
    let [a, b] = [&hosts.a, &hosts.b].map(|host| host.side(&of_type(QpType::Ud)));
    let [near, _] = connect(hosts, &a, &b);
    let peer = near.peer_offer().unwrap().endpoint;
    let (way, from, to) = (hosts.a.way_to(&peer), hosts.a.buffer(8).filled(1), hosts.b.buffer(48));
    b.expect(1, to.whole());
    a.run(Work::send(from.whole()).to(&way, &peer));
    b.received(1);
    assert_eq!(to.read(40, 8), from.contents());
}
