//! The receive path of the `xdp` link.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    adverb_fuzz::checks::frames::run(bytes);
});
