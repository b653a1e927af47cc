//! The parser of connection management messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    adverb_fuzz::checks::parsers::management_datagram(bytes);
});
