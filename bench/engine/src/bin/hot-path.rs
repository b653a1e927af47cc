//! A fixed amount of work on one thread, for callgrind to count in `counted`.
//!
//!     hot-path DEVICE ping-pong|stream|empty-poll COUNT [IDLE_QUEUE_PAIRS [REGIONS]]

use adverb::{Access, Completion, Receive, Request, Source};
use engine_bench::{Result, Side, poll};

const BATCH: usize = 32;

/// Sends `batch` messages of 64 bytes one by one, and takes them in.
fn carry(from: &mut Side, to: &mut Side, batch: usize, out: &mut [Completion]) -> Result<()> {
    match batch {
        1 => to.qps[0].post_recv(&[Receive::new(&to.region)])?,
        _ => to.qps[0].post_recv(&[Receive::new(&to.region); BATCH][..batch])?,
    }
    for _ in 0..batch {
        from.qps[0].post_send(&[Request::send(Source::inline(&[0; 64]))])?;
    }
    let mut received = 0;
    while received < batch {
        poll(&mut from.cq, out)?;
        received += poll(&mut to.cq, out)?.len();
    }
    Ok(())
}

#[inline(never)]
fn counted(work: &str, count: usize, [a, b]: &mut [Side; 2]) -> Result<()> {
    let out = &mut [Completion::default(); BATCH];
    match work {
        "ping-pong" => {
            (0..count / 2).try_for_each(|_| carry(a, b, 1, out).and_then(|()| carry(b, a, 1, out)))
        }
        "stream" => (0..count / BATCH).try_for_each(|_| carry(a, b, BATCH, out)),
        "empty-poll" => (0..count).try_for_each(|_| poll(&mut a.cq, out).map(drop)),
        _ => Err(format!("{work} is not ping-pong, stream or empty-poll").into()),
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, work, ..] = &arguments[..] else {
        return Err("see the top of hot-path.rs for the usage".into());
    };
    let number = |index: usize| arguments.get(index).map_or(Ok(0), |text| text.parse::<usize>());
    // The progress thread stays out of the count.
    let name = format!("{device},takeover_us=100000");
    let mut sides = Side::pair([&name, &name], 1 + number(3)?)?;
    let register = |index: usize| sides[index % 2].pd.register(&sides[index % 2].region, Access::empty());
    let _regions = (0..2 * number(4)?).map(register).collect::<adverb::Result<Vec<_>>>()?;
    let [a, b] = &mut sides;
    let warm_until = std::time::Instant::now() + std::time::Duration::from_millis(300);
    while warm_until.elapsed().is_zero() {
        carry(a, b, 1, &mut [Completion::default()])?;
        carry(b, a, 1, &mut [Completion::default()])?;
    }
    counted(work, number(2)?, &mut sides)
}
