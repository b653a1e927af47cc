//! A channel's two streams, however the network treats them.

#![no_main]

use std::cell::RefCell;

use adverb_fuzz::checks::rig::{Rig, Wires};
use adverb_fuzz::checks::streams;

thread_local!(static RIG: RefCell<Rig> = Rig::open(Wires::Channel).into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    RIG.with_borrow_mut(|rig| streams::run(rig, bytes));
});
