//! Wrong calls are refused at once, with an errno and a message, and leave everything working.

use std::fmt::Debug;

use adverb::{
    Access, Capabilities, CqConfig, Error, Op, QpConfig, QpType, RecvRequest, SendFlags, SendRequest,
    SrqConfig,
};

use crate::rig::{Hosts, of_type, with};
use crate::work::Work;

cases! {
    a_full_send_queue [NAKS],
    a_full_receive_queue [],
    a_batch_stops_at_its_first_wrong_request [],
    malformed_sends [],
    malformed_receives [],
    an_atomic_needs_eight_bytes [ATOMICS],
    an_operation_that_the_type_lacks [UC, UD],
    a_configuration_past_a_limit [],
    wrong_registrations [],
    a_queue_of_another_device [],
    what_the_device_lacks_is_refused [],
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, impl Into<Error> + Debug>, errno: i32, names: &str) {
    let error: Error =
        outcome.err().unwrap_or_else(|| panic!("a call with a wrong {names} was accepted")).into();
    assert!(error.errno() == errno && error.message().contains(names), "errno {}: {error}", error.errno());
}

fn a_full_send_queue(hosts: &Hosts<'_>) {
    // The peer has no receive yet, so nothing leaves the queue.
    let (a, b) = hosts.pair_with(&with(|config: &mut QpConfig| config.send_depth = 5));
    let depth = a.qp.config().send_depth as usize;
    assert!(depth >= 5);
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    let batch: Vec<_> = (0..depth + 2).map(|i| Work::send(from.whole()).id(i)).collect();
    let refusal = a.try_post(&batch).unwrap_err();
    assert_eq!(refusal.posted, depth);
    assert_refused(Err::<(), _>(refusal), libc::ENOMEM, "full");
    (0..depth).for_each(|i| b.expect(i, to.whole()));
    (0..depth).for_each(|i| _ = (a.sent(i), b.received(i)));
    a.ping(&b);
}

fn a_full_receive_queue(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair_with(&with(|config: &mut QpConfig| config.recv_depth = 5));
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    (0..b.qp.config().recv_depth as usize).for_each(|i| b.expect(i, to.whole()));
    // A queue may hold more than it promised, up to the next power of two.
    let refusal = (0..4).map(|_| b.try_expect(99, &[to.whole()])).find(Result::is_err);
    assert_refused(refusal.unwrap_or(Ok(())), libc::ENOMEM, "full");
    a.run(Work::send(from.whole()));
    b.received(0);
    b.expect(99, to.whole());
}

fn a_batch_stops_at_its_first_wrong_request(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let from = hosts.a.buffer(50).filled(1);
    for wrong in [0, 3, 41] {
        let to = hosts.b.buffer(50);
        let mut batch: Vec<_> =
            (0..50).map(|i| Work::new(Op::WRITE, from.sge(i, 1)).at(&to, i).id(i)).collect();
        batch[wrong].request.op = Op(99);
        assert_eq!(a.try_post(&batch).unwrap_err().posted, wrong);
        (0..wrong).for_each(|i| _ = a.sent(i));
        a.ping(&b);
        to.assert_holds_only(0, &from.read(0, wrong), "the requests before the wrong one");
    }
}

fn malformed_sends(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let granted = *a.qp.config();
    let (from, to) = (hosts.a.buffer(granted.max_inline as usize + 1), hosts.b.buffer(8));
    let small = from.sge(0, 1);
    for (work, names) in [
        (Work::new(Op(10), small), "operation"),
        (Work::new(Op(u32::MAX), small), "operation"),
        (Work::send(small).with(SendFlags::from_bits_retain(1 << 4)), "flag"),
        (Work::list(Op::SEND, &vec![small; granted.max_send_sges as usize + 1]), "max_send_sges"),
        (Work::send(from.whole()).with(SendFlags::INLINE), "max_inline"),
        (Work::new(Op::READ, small).at(&to, 0).with(SendFlags::INLINE), "inline"),
    ] {
        assert_refused(a.try_post(&[work]), libc::EINVAL, names);
    }
    let no_list = SendRequest { sges: std::ptr::null(), sge_count: 1, ..SendRequest::new(0, Op::SEND, &[]) };
    // SAFETY: one thread posts, and a null list is refused before it is read.
    assert_refused(unsafe { a.qp.post_send(&[no_list]) }, libc::EINVAL, "null");
    a.ping(&b);
}

fn malformed_receives(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let to = hosts.b.buffer(8);
    let too_many = vec![to.whole(); b.qp.config().max_recv_sges as usize + 1];
    assert_refused(b.try_expect(1, &too_many), libc::EINVAL, "sges");
    let no_list = RecvRequest { sges: std::ptr::null(), sge_count: 1, ..RecvRequest::new(0, &[]) };
    // SAFETY: one thread posts, and a null list is refused before it is read.
    assert_refused(unsafe { b.qp.post_recv(&[no_list]) }, libc::EINVAL, "null");
    a.ping(&b);
}

fn an_atomic_needs_eight_bytes(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair();
    let (local, remote) = (hosts.a.buffer(16), hosts.b.buffer(16));
    for list in [&[][..], &[local.sge(0, 4)], &[local.whole()]] {
        assert_refused(
            a.try_post(&[Work::list(Op::FETCH_ADD, list).at(&remote, 0)]),
            libc::EINVAL,
            "8 bytes",
        );
    }
}

fn an_operation_that_the_type_lacks(hosts: &Hosts<'_>) {
    let ((uc, _peer), ud) = (hosts.pair_with(&of_type(QpType::Uc)), hosts.a.side(&of_type(QpType::Ud)));
    let (local, peer) = (hosts.a.buffer(8), hosts.b.side(&of_type(QpType::Ud)).endpoint());
    let way = hosts.a.way_to(&peer);
    for (side, op) in [(&uc, Op::READ), (&uc, Op::FETCH_ADD), (&ud, Op::WRITE), (&ud, Op::READ)] {
        assert_refused(side.try_post(&[Work::new(op, local.whole()).to(&way, &peer)]), libc::EINVAL, "SEND");
    }
    assert_refused(ud.try_post(&[Work::send(local.whole())]), libc::EINVAL, "address handle");
    assert_refused(ud.connect(&peer), libc::EINVAL, "address handle");
}

fn a_configuration_past_a_limit(hosts: &Hosts<'_>) {
    let (host, cq) = (&hosts.a, hosts.a.cq());
    let limits = host.info().limits;
    let refuse = |change: &dyn Fn(&mut QpConfig), names| {
        assert_refused(host.pd.create_qp(&with(change), (&cq).into()), libc::EINVAL, names);
    };
    refuse(&|config| config.send_depth = limits.max_queue_depth + 1, "max_queue_depth");
    refuse(&|config| config.recv_depth = u32::MAX, "max_queue_depth");
    refuse(&|config| config.max_send_sges = limits.max_sges + 1, "max_sges");
    refuse(&|config| config.max_inline = limits.max_inline + 1, "max_inline");
    refuse(&|config| config.retry_count = 8, "retry_count");
    refuse(&|config| config.mtu = 1500, "path MTU");
    for depth in [0, limits.max_cq_depth + 1] {
        assert_refused(
            host.device.create_cq(&with(|config: &mut CqConfig| config.depth = depth)),
            libc::EINVAL,
            "depth",
        );
    }
}

fn wrong_registrations(hosts: &Hosts<'_>) {
    let mut memory = [0u8; 64];
    let start = memory.as_mut_ptr();
    for (start, length, access, names) in [
        (std::ptr::null_mut(), 64, Access::LOCAL_WRITE, "null"),
        (start, usize::MAX, Access::LOCAL_WRITE, "address space"),
        (start, 64, Access::REMOTE_WRITE, "LOCAL_WRITE"),
        (start, 64, Access::from_bits_retain(1 << 9), "unknown"),
    ] {
        // SAFETY: each is refused, and a region that was not would be dropped at once.
        assert_refused(unsafe { hosts.a.pd.register(start, length, access) }, libc::EINVAL, names);
    }
}

fn a_queue_of_another_device(hosts: &Hosts<'_>) {
    let outcome = hosts.a.pd.create_qp(&QpConfig::default(), (&hosts.b.cq()).into());
    assert_refused(outcome, libc::EINVAL, "device");
}

fn what_the_device_lacks_is_refused(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let (host, cq) = (&hosts.a, hosts.a.cq());
    let (local, remote) = (host.buffer(8), hosts.b.buffer(8));
    let post = |op| {
        b.expect(1, remote.whole());
        a.try_post(&[Work::new(op, local.whole()).at(&remote, 0)])
            .map(|()| _ = a.sent(0))
            .map_err(Error::from)
    };
    let create = |qp_type| host.pd.create_qp(&of_type(qp_type), (&cq).into()).map(drop);
    for (capability, outcome, names) in [
        (Capabilities::ATOMICS, post(Op::FETCH_ADD), "atomics"),
        (Capabilities::IMMEDIATE, post(Op::SEND_WITH_IMMEDIATE), "immediate"),
        (Capabilities::UC, create(QpType::Uc), "UC"),
        (Capabilities::UD, create(QpType::Ud), "UD"),
        (Capabilities::SRQ, host.pd.create_srq(&SrqConfig::default()).map(drop), "shared"),
        (Capabilities::ENDPOINTS, a.qp.endpoint().map(drop), "IP address"),
        (Capabilities::COUNTERS, a.qp.counters().map(drop), "counters"),
        (Capabilities::COUNTERS, host.device.counters().map(drop), "counters"),
    ] {
        if host.info().capabilities.contains(capability) {
            assert_eq!(outcome, Ok(()), "{capability:?}");
        } else {
            assert_refused(outcome, libc::EOPNOTSUPP, names);
        }
    }
}
