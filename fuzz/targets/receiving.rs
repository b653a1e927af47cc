//! The whole receive path of a `udp` device on loopback, from a peer that speaks only RoCEv2.

#![no_main]

use std::cell::RefCell;

use adverb_fuzz::checks::receiving::{self, Reached};
use adverb_fuzz::checks::rig::{Rig, Wires};

thread_local!(static RIGS: RefCell<[Rig; 2]> = [Wires::Roce, Wires::Fallback].map(Rig::open).into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    RIGS.with_borrow_mut(|rigs| {
        receiving::run(&mut rigs[bytes.len() % 2], bytes, false, &mut Reached::default())
    });
});
