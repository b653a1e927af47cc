//! Many queue pairs and regions. What they cost in time is in the benchmarks.

use std::time::Duration;

use adverb::{Access, Buffer, QpConfig, QueuePair, Request};

use crate::heap;
use crate::rig::{Host, LINKS, alone, connect, join, noise, succeed};

#[test]
fn ten_thousand_idle_queue_pairs_take_at_most_2_kib_each() {
    const PAIRS: usize = 10_000;
    let _turn = alone();
    let hosts = Host::pair(LINKS[0]);
    let cqs = hosts.each_ref().map(Host::cq);
    let with_depth = |depth| {
        let mut config = QpConfig::default();
        (config.send_depth, config.recv_depth) = (depth, depth);
        config
    };
    let config = with_depth(1);
    // The first connection reserves what all of a device's channels share.
    let _first = connect(&hosts);
    let mut pairs: Vec<[QueuePair; 2]> = Vec::with_capacity(PAIRS);
    let (_, bytes) = heap::measure(|| {
        for _ in 0..PAIRS {
            let [a, b] = [0, 1].map(|side| hosts[side].pd.create_qp(&config, &cqs[side]).unwrap());
            join(&a, &b);
            pairs.push([a, b]);
        }
    });
    // Each of its two rings is a slot, two ends, and the cache lines that keep its indices apart.
    let (mut ring, mut qps) = (None, Vec::with_capacity(2));
    let (_, frame) = heap::measure(|| ring = Some(Box::new(adverb::queue::ring::<u8>(1, 0))));
    let [shallow, deeper] =
        [1, 2].map(|depth| heap::measure(|| qps.push(hosts[0].pd.create_qp(&with_depth(depth), &cqs[0]))).1);
    let rings = (2 * frame + deeper - shallow) as usize;
    let each = bytes as usize / (2 * PAIRS) + size_of::<QueuePair>() - rings;
    println!("{each} bytes for each queue pair beyond its rings");
    assert!(each <= 2048, "{each}");

    let ([mut cq, _], [from, to]) = (cqs, hosts.each_ref().map(|host| host.region(vec![0; 8])));
    for [qp, _] in &mut pairs {
        qp.post_send(&[Request::fetch_add(from.piece(..), to.remote(), 1).signaled()]).unwrap();
        succeed(&mut cq);
    }
    assert_eq!(to.load_u64(0), PAIRS as u64);
}

#[test]
fn a_thousand_active_queue_pairs_share_the_link_fairly() {
    let _turn = alone();
    for name in LINKS {
        let hosts = Host::pair(name);
        let [mut cq, far_cq] = hosts.each_ref().map(Host::cq);
        let [from, to] = hosts.each_ref().map(|host| host.region(noise(1, 64 * 1024)));
        let create = |side: usize, cq| hosts[side].pd.create_qp(&QpConfig::default(), cq).unwrap();
        let mut pairs: Vec<_> = (0..1000).map(|_| [create(0, &cq), create(1, &far_cq)]).collect();
        pairs.iter().for_each(|[a, b]| join(a, b));
        let write = |id: usize| Request::write(&from, to.remote()).id(id as u64).signaled();
        for (id, [qp, _]) in pairs.iter_mut().enumerate() {
            qp.post_send(&[write(id); 4]).unwrap();
        }
        let mut completed = vec![0.0; pairs.len()];
        for _ in 0..12_000 {
            let id = succeed(&mut cq).id as usize;
            completed[id] += 1.0;
            pairs[id][0].post_send(&[write(id)]).unwrap();
        }
        let squares: f64 = completed.iter().map(|count| count * count).sum();
        let fairness = completed.iter().sum::<f64>().powi(2) / (completed.len() as f64 * squares);
        assert!(fairness >= 0.95 && !completed.contains(&0.0), "{name}: Jain's index is {fairness}");
    }
}

/// A number from a `/proc` status file.
fn status_field(path: impl AsRef<std::path::Path>, name: &str) -> u64 {
    let status = std::fs::read_to_string(path).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn an_idle_device_stops_waking_up() {
    let _turn = alone();
    let wakeups = || -> u64 {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
        let ours = threads.filter(|path| {
            std::fs::read_to_string(path.join("comm")).is_ok_and(|name| name.starts_with("adverb-"))
        });
        ours.map(|path| status_field(path.join("status"), "voluntary_ctxt_switches:")).sum()
    };
    for name in LINKS {
        let hosts = Host::pair(name);
        let ([mut a, _b], [from, to]) =
            (connect(&hosts), hosts.each_ref().map(|host| host.region(vec![0; 8])));
        a.qp.post_send(&[Request::write(&from, to.remote()).signaled()]).unwrap();
        succeed(&mut a.cq);
        let stays_asleep = |_| {
            let before = wakeups();
            std::thread::sleep(Duration::from_millis(200));
            before > 0 && wakeups() == before
        };
        assert!((0..25).any(stays_asleep), "{name}");
    }
}

#[test]
fn registering_8_gib_touches_no_page() {
    let _turn = alone();
    let host = Host::open(LINKS[0]);
    // A host with less memory would refuse an ordinary mapping.
    let mapping = memmap2::MmapOptions::new().len(8 << 30).no_reserve_swap().map_anon().unwrap();
    // SAFETY: the mapping outlives the region, and nothing uses either.
    let region =
        unsafe { host.pd.as_raw().register(mapping.as_ptr().cast_mut(), mapping.len(), Access::all()) };
    assert_eq!(region.as_ref().unwrap().size(), 8 << 30);
    let mut resident = vec![0u8; mapping.len() / rustix::param::page_size()];
    // SAFETY: the vector has a byte for each page of the mapping.
    let status =
        unsafe { libc::mincore(mapping.as_ptr().cast_mut().cast(), mapping.len(), resident.as_mut_ptr()) };
    assert_eq!(status, 0);
    assert!(resident.iter().all(|page| page & 1 == 0));
}

#[test]
fn each_of_a_hundred_thousand_regions_is_found_by_its_key() {
    const REGIONS: usize = 100_000;
    let _turn = alone();
    let hosts = Host::pair(LINKS[1]);
    let ([mut a, _b], words) = (connect(&hosts), Buffer::from(vec![0; 8 * REGIONS]));
    let register =
        |index: usize| hosts[1].pd.register(&words.part(8 * index..8 * index + 8), Access::all()).unwrap();
    let (regions, from) =
        ((0..REGIONS).map(register).collect::<Vec<_>>(), hosts[0].region(noise(1, 8 * REGIONS)));
    for (index, region) in regions.iter().enumerate() {
        let write = Request::write(from.piece(8 * index..8 * index + 8), region.remote());
        a.qp.post_send(&[if index % 100 == 99 { write.signaled() } else { write }]).unwrap();
        if index % 100 == 99 {
            succeed(&mut a.cq);
        }
    }
    assert!(words.to_vec(..) == from.to_vec(..));
}
