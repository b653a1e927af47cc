//! Checks datagrams, whose CRC starts from a token that the receiver issued in a hello.
//!
//! A capture often begins after the hellos. A CRC can be run backwards, so any datagram implies a token, and two that
//! imply the same one are both right.

use adverb::wire::channel::{self, Hello};
use foldhash::HashSet;

use crate::scan::layers::Bytes;
use crate::scan::table::MAX_ENTRIES;
use crate::scan::tally::Check;

const CRC_32_POLYNOMIAL: u32 = 0xedb8_8320;

/// The low halves of the tokens that hellos have named.
#[derive(Default)]
pub struct Tokens(HashSet<u32>);

impl Tokens {
    pub fn learn(&mut self, hello: &Hello) {
        if self.0.len() < MAX_ENTRIES {
            self.0.extend(
                [hello.token, hello.echo].into_iter().filter(|&token| token != 0).map(|token| token as u32),
            );
        }
    }
}

/// What is known of one stream's token.
#[derive(Clone, Copy, Default)]
pub struct Token {
    proven: Option<u32>,
    /// What the last datagram implied, if that was something else.
    implied: Option<u32>,
}

pub struct Verdict {
    pub check: Check,
    /// The token has changed, so this is another channel.
    pub is_new: bool,
}

impl Token {
    pub fn check(&mut self, datagram: Bytes<'_>, named: &Tokens) -> Verdict {
        let verdict = |check| Verdict { check, is_new: false };
        let Some(datagram) = datagram.whole() else { return verdict(Check::NotMade) };
        if self.proven.is_some_and(|token| channel::Check::new(token.into()).passes(datagram)) {
            self.implied = None;
            return verdict(Check::Right);
        }
        let Some(implied) = implied_token(datagram) else { return verdict(Check::Wrong) };
        if self.implied.replace(implied) == Some(implied) || named.0.contains(&implied) {
            return Verdict { check: Check::Right, is_new: self.proven.replace(implied).is_some() };
        }
        verdict(if self.proven.is_some() { Check::Wrong } else { Check::NotMade })
    }
}

/// The value that the CRC must have started from, if the datagram is undamaged.
fn implied_token(datagram: &[u8]) -> Option<u32> {
    let (covered, check) = datagram.split_last_chunk()?;
    let unshift =
        |state: u32, _| if state >> 31 == 1 { (state ^ CRC_32_POLYNOMIAL) << 1 | 1 } else { state << 1 };
    let end = !u32::from_le_bytes(*check);
    Some(!covered.iter().rfold(end, |state, &byte| (0..8).fold(state, unshift) ^ u32::from(byte)))
}
