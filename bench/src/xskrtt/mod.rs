//! `adverb xskrtt`: where the time of a round trip goes.

#[allow(dead_code)]
pub mod summary;
