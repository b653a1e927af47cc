//! Answers each request with when it came, when the answer left, and how long user space took.

use std::time::{Duration, Instant};

use adverb::xsk::{Envelope, Timestamps};
use anyhow::Result;

use super::args::Args;
use super::message::{Kind, Message};
use super::port::{Arrival, Port};
use super::summary::Basis;
use crate::interrupt;

/// The server spins for this long after a request, and then sleeps until the next.
const ALERTNESS: Duration = Duration::from_secs(2);
/// How long a NIC may take to report that it has sent a frame.
const STAMP_TIME: Duration = Duration::from_millis(20);

/// `fixed` is the way to the peer that it names. Any other is answered the way its request came.
pub fn serve(port: &mut Port, args: &Args, udp_port: u16, fixed: Option<Envelope>) -> Result<()> {
    eprintln!("serving on UDP port {udp_port}");
    let (mut answered, mut foreign, mut last_request) = (0, 0u64, None);
    while interrupt::check().is_ok() && args.count.is_none_or(|count| answered < u64::from(count)) {
        let Some(arrival) = port.receive() else {
            let now = Instant::now();
            match last_request {
                Some(time) if now - time < ALERTNESS => port.spin(now)?,
                _ => port.sleep(Duration::MAX)?,
            }
            continue;
        };
        let Some((request, from, length)) = arrival.message.filter(|(it, ..)| it.kind == Kind::Request)
        else {
            foreign += 1;
            continue;
        };
        let back = match fixed {
            Some(envelope) if envelope.destination == from.source => port.on_our_vlan(envelope),
            _ => port.envelope_back(&from),
        };
        let length = args.size.map_or(length, usize::from).min(port.max_payload(&back));
        if let Some(delay) = args.delay {
            std::thread::sleep(delay);
        }
        answer(port, &arrival, request.id, &back, length, answered)?;
        (answered, last_request) = (answered + 1, Some(Instant::now()));
    }
    eprintln!("{answered} requests answered, {foreign} foreign packets");
    if args.json {
        println!("{}", serde_json::json!({ "schema": 1, "answered": answered, "foreign": foreign }));
    }
    Ok(())
}

fn answer(
    port: &mut Port,
    request: &Arrival,
    id: u32,
    back: &Envelope,
    length: usize,
    tag: u64,
) -> Result<()> {
    let basis = choose_clock(&request.timestamps, port.info().hardware_tx_timestamps);
    let reply = |kind, value| Message { id, kind, value, basis };
    let first = reply(Kind::Received, read(&request.timestamps, basis));
    let Some(submitted) = port.send(back, &first, length, Some(tag))? else { return Ok(()) };
    let sent = await_timestamps(port, tag)?;
    port.send(back, &reply(Kind::Sent, read(&sent, basis)), length, None)?;
    port.send(back, &reply(Kind::UserTime, submitted.checked_sub(request.time)), length, None)?;
    Ok(())
}

/// The client subtracts the two stamps, so both must come from one clock.
fn choose_clock(received: &Timestamps, nic_stamps_sent: bool) -> Basis {
    if nic_stamps_sent && received.hardware.is_some() { Basis::Hardware } else { Basis::Software }
}

fn read(timestamps: &Timestamps, basis: Basis) -> Option<u64> {
    if basis == Basis::Hardware { timestamps.hardware } else { timestamps.software }
}

fn await_timestamps(port: &mut Port, tag: u64) -> Result<Timestamps> {
    let started = Instant::now();
    loop {
        let now = Instant::now();
        match port.collect_timestamps() {
            Some((collected, timestamps)) if collected == tag => return Ok(timestamps),
            Some(_) => {}
            None if now - started > STAMP_TIME => return Ok(Timestamps::default()),
            None => {
                port.receive_nothing();
                port.spin(now)?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_stamps_of_a_reply_come_from_one_clock() {
        let stamps = |software, hardware| {
            let mut stamps = Timestamps::default();
            (stamps.software, stamps.hardware) = (Some(software), hardware);
            stamps
        };
        for (received, sent, nic_stamps_sent, expected) in [
            (Some(700), Some(800), true, [Some(700), Some(800)]),
            (Some(700), None, false, [Some(1), Some(2)]),
            (None, Some(800), true, [Some(1), Some(2)]),
            (Some(700), None, true, [Some(700), None]),
        ] {
            let both = [stamps(1, received), stamps(2, sent)];
            let basis = choose_clock(&both[0], nic_stamps_sent);
            assert_eq!(both.map(|stamps| read(&stamps, basis)), expected);
        }
    }
}
