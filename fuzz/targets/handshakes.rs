//! The connection manager's state machine.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    adverb_fuzz::checks::handshakes::run(bytes);
});
