//! `adverb lat`, `bw` and `compare` as users run them: two processes on loopback, with no privilege.

mod failures;
mod interrupts;
mod measuring;
mod pair;
mod perftest;
