//! What many queue pairs, many regions and a computing target cost. It takes about a minute on CPUs 0 and 1.
//!
//!     cargo run --release -p engine-bench --bin scale [DEVICE]

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use adverb::{Access, Buffer, Completion, Remote, Request};
use engine_bench::{REGION, Result, Side, poll};

const REPEATS: usize = 7;
const RUN: Duration = Duration::from_millis(300);

fn pin(id: usize) {
    assert!(core_affinity::set_for_current(core_affinity::CoreId { id }), "this needs CPUs 0 and 1");
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share) as usize]
}

/// Each case's median, from repeats in which the cases take turns.
fn medians<const N: usize>(mut measure: impl FnMut(usize) -> Result<f64>) -> Result<[f64; N]> {
    let mut runs = [[0.0; REPEATS]; N];
    for turn in 0..REPEATS * N {
        runs[turn % N][turn / N] = measure(turn % N)?;
    }
    Ok(runs.map(|mut values| quantile(&mut values, 0.5)))
}

/// Runs `work` on CPU 1 while CPU 0 repeats `step`. Also returns the steps per second.
fn against<T>(step: impl Fn() + Sync, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let target = scope.spawn(|| {
            pin(0);
            let start = Instant::now();
            std::iter::repeat_with(&step).take_while(|()| !done.load(Relaxed)).count() as f64
                / start.elapsed().as_secs_f64()
        });
        let outcome = work();
        done.store(true, Relaxed);
        Ok((outcome?, target.join().expect("the target does not panic")))
    })
}

/// The times of 64-byte READs in microseconds, with `pause` between them and `waiting` called between polls.
fn read_times(side: &mut Side, from: Remote, pause: Duration, waiting: fn()) -> Result<Vec<f64>> {
    let (mut times, begin) = (Vec::new(), Instant::now());
    while begin.elapsed() < RUN {
        let start = Instant::now();
        side.qps[0].post_send(&[Request::read(side.region.piece(..64), from).signaled()])?;
        while poll(&mut side.cq, &mut [Completion::default()])?.is_empty() {
            waiting();
        }
        times.push(start.elapsed().as_secs_f64() * 1e6);
        thread::sleep(pause);
    }
    Ok(times)
}

/// Streams WRITEs of `size` bytes on the first `active` queue pairs, to each of `targets` in turn. Returns messages
/// per second, and Jain's index of the queue pairs' shares.
fn stream(side: &mut Side, targets: &[Remote], active: usize, size: usize) -> Result<(f64, f64)> {
    let (batch, batches) = (
        if size == REGION { 1 } else { 32 },
        if active > 1 {
            2
        } else if size == REGION {
            64
        } else {
            4
        },
    );
    let mut targets = targets.iter().cycle();
    let mut post = |side: &mut Side, id: usize| {
        for (count, &target) in (1..=batch).zip(&mut targets) {
            let write = Request::write(side.region.piece(..size), target).id(id as u64);
            side.qps[id].post_send(&[if count == batch { write.signaled() } else { write }])?;
        }
        Result::Ok(())
    };
    let (mut done, mut outstanding, start) = (vec![0.0; active], active * batches, Instant::now());
    (0..outstanding).try_for_each(|index| post(side, index % active))?;
    while outstanding > 0 {
        for completion in poll(&mut side.cq, &mut [Completion::default(); 16])? {
            done[completion.id as usize] += batch as f64;
            if start.elapsed() < RUN * if active > 1 { 3 } else { 1 } {
                post(side, completion.id as usize)?;
            } else {
                outstanding -= 1;
            }
        }
    }
    let (total, squares) = (done.iter().sum::<f64>(), done.iter().map(|count| count * count).sum::<f64>());
    Ok((total / start.elapsed().as_secs_f64(), total * total / (active as f64 * squares)))
}

fn row(what: &str, [plain, scaled]: [f64; 2], unit: &str) {
    println!("| {what} | {plain:.2} {unit} | {scaled:.2} {unit} | {:.2} |", scaled / plain);
}

fn many_queue_pairs(name: &str) -> Result<()> {
    let mut rigs = [Side::pair([name; 2], 1)?, Side::pair([name; 2], 10_001)?];
    let times = medians(|case| {
        let [a, Side { device, region, .. }] = &mut rigs[case];
        let mut times =
            against(|| device.progress(), || read_times(a, region.remote(), Duration::ZERO, || ()))?.0;
        Ok(quantile(&mut times, 0.5))
    });
    row("64 B READ, beside 10,000 idle queue pairs", times?, "µs");
    let mut fairness = 1f64;
    let mut gbit_per_s = |case: usize, active: usize| {
        let [a, Side { device, region, .. }] = &mut rigs[case];
        let (rate, index) =
            against(|| device.progress(), || stream(a, &[region.remote()], active, REGION))?.0;
        fairness = fairness.min(index);
        Ok(rate * REGION as f64 * 8e-9)
    };
    row("64 KiB WRITEs, beside 10,000 idle queue pairs", medians(|case| gbit_per_s(case, 1))?, "Gbit/s");
    row("64 KiB WRITEs, on 1,000 queue pairs", medians(|case| gbit_per_s(case, [1, 1000][case]))?, "Gbit/s");
    println!("| Jain's index of those 1,000, at worst | | {fairness:.3} | |");

    let cpu_time = || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime));
    let before = cpu_time()?;
    thread::sleep(Duration::from_secs(2));
    println!(
        "| CPU that those four devices use when idle | | {:.3}% | |",
        (cpu_time()? - before).as_secs_f64() * 50.0
    );
    Ok(())
}

fn many_regions(name: &str) -> Result<()> {
    let mut rigs = [Side::pair([name; 2], 1)?, Side::pair([name; 2], 1)?];
    let register = |_| rigs[1][1].pd.register(&rigs[1][1].region, Access::all());
    let regions = (0..100_000).map(register).collect::<adverb::Result<Vec<_>>>()?;
    let targets = [vec![rigs[0][1].region.remote()], regions.iter().map(|region| region.remote()).collect()];
    for (what, used) in [("one", 1), ("each in turn", regions.len())] {
        let rates = medians(|case| {
            let ([a, Side { device, .. }], targets) = (&mut rigs[case], &targets[case]);
            Ok(against(|| device.progress(), || stream(a, &targets[..used.min(targets.len())], 1, 64))?.0.0
                / 1e6)
        });
        row(&format!("64 B WRITEs to {what} of 100,000 regions"), rates?, "M/s");
    }
    let (buffer, start) = (Buffer::new(8 << 30)?, Instant::now());
    let _region = rigs[0][0].pd.register(&buffer, Access::all())?;
    println!("| registering 8 GiB | | {:.0} µs | |", start.elapsed().as_secs_f64() * 1e6);
    Ok(())
}

fn computing_target(name: &str) -> Result<()> {
    let compute =
        || _ = black_box((0..1000u64).fold(1u64, |state, step| black_box(state.wrapping_mul(31) ^ step)));
    println!(
        "\n| the target's progress thread | READs | median | 99th percentile | the computation slows by |\n|---|---|---|---|---|"
    );
    for (place, cpu) in [("on the computing core", 0), ("on the reader's core", 1)] {
        let [mut a, b] = Side::pair([name, &format!("{name},progress_cpu={cpu}")], 1)?;
        for (pace, pause) in [("back to back", Duration::ZERO), ("1 ms apart", Duration::from_millis(1))] {
            let mut times = Vec::new();
            let [alone, disturbed] = medians(|case| {
                let read = || {
                    read_times(&mut a, b.region.remote(), pause, thread::yield_now)
                        .map(|more| times.extend(more))
                };
                let rest = || {
                    thread::sleep(RUN);
                    Ok(())
                };
                Ok(if case == 0 { against(compute, rest) } else { against(compute, read) }?.1)
            })?;
            let [median, tail] = [0.5, 0.99].map(|share| quantile(&mut times, share));
            println!(
                "| {place} | {pace} | {median:.1} µs | {tail:.1} µs | {:.0}% |",
                100.0 * (1.0 - disturbed / alone)
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let name = std::env::args().nth(1).unwrap_or_else(|| "udp:127.0.0.1".into());
    pin(1);
    println!("| {name} | one queue pair and region | at scale | ratio |\n|---|---|---|---|");
    many_queue_pairs(&name)?;
    many_regions(&name)?;
    computing_target(&name)
}
