//! The frame and packet parsers, and the ICRC.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    adverb_fuzz::checks::parsers::packet(bytes);
    adverb_fuzz::checks::parsers::channel(bytes);
});
