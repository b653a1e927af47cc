//! The whole receive path of a `udp` device on loopback.

#![no_main]

use std::cell::RefCell;

use adverb_fuzz::checks::receiving::{self, Reached};
use adverb_fuzz::checks::rig::Rig;

thread_local!(static RIG: RefCell<Rig> = Rig::open().into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    RIG.with_borrow_mut(|rig| receiving::run(rig, bytes, false, &mut Reached::default()));
});
