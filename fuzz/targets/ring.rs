//! The reader of the rings in shared memory.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    adverb_fuzz::checks::ring::run(bytes);
});
