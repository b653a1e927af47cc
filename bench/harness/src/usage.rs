//! Mistakes in the command line that clap cannot see.

use std::fmt;

/// Ends the command with exit status 2. Any other error gives 1.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}
