//! Reads any bytes as a series of decisions.

/// Past the end it gives zeros.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn remain(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn word(&mut self) -> u32 {
        u32::from_le_bytes([0; 4].map(|_| self.byte()))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Flips bits near the start, where the headers are, and may change the length.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        bytes.resize(if self.rarely(2) { self.below(64) } else { bytes.len() }, 0);
        let at = self.below(56);
        bytes.iter_mut().skip(at).zip(self.word().to_le_bytes()).for_each(|(byte, mask)| *byte ^= mask);
    }

    /// True once in `times`.
    pub fn rarely(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }
}
