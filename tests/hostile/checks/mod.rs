//! What must hold for any bytes. The tests beside this folder feed it seeded ones, and `fuzz/` those of libFuzzer.

mod choices;
pub mod frames;
pub mod handshakes;
mod lies;
pub mod parsers;
pub mod peer;
pub mod receiving;
pub mod rig;
pub mod ring;
pub mod streams;
