//! The same path from a peer that has opened a channel, or from strangers to that channel.

#![no_main]

use std::cell::RefCell;

use adverb_fuzz::checks::receiving::{self, Reached};
use adverb_fuzz::checks::rig::{Rig, Wires};

thread_local!(static RIG: RefCell<Rig> = Rig::open(Wires::Channel).into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    RIG.with_borrow_mut(|rig| receiving::run(rig, bytes, bytes.len() % 8 == 7, &mut Reached::default()));
});
