//! A run of the stream where it arrived: in several datagrams and pages, and not copied together.

#[derive(Clone, Copy, Debug)]
pub struct Pieces<'a> {
    /// What remains of the slice that the run starts in.
    first: &'a [u8],
    rest: &'a [&'a [u8]],
    length: usize,
}

impl<'a> Pieces<'a> {
    #[inline]
    pub fn new(slices: &'a [&'a [u8]]) -> Self {
        let (first, rest) = slices.split_first().map_or((&[][..], slices), |(first, rest)| (*first, rest));
        Self { first, rest, length: slices.iter().map(|slice| slice.len()).sum() }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    /// Panics if the part is not inside the run.
    #[inline(always)]
    pub fn part(mut self, mut offset: usize, length: usize) -> Self {
        assert!(offset <= self.length && length <= self.length - offset);
        while offset >= self.first.len()
            && let Some((next, rest)) = self.rest.split_first()
        {
            offset -= self.first.len();
            (self.first, self.rest) = (next, rest);
        }
        Self { first: &self.first[offset..], length, ..self }
    }

    /// Calls `visit(offset, piece)` for each piece, in order.
    #[inline(always)]
    pub fn for_each(self, mut visit: impl FnMut(usize, &'a [u8])) {
        let (mut done, mut slice, mut rest) = (0, self.first, self.rest.iter());
        while slice.len() < self.length - done {
            visit(done, slice);
            done += slice.len();
            slice = rest.next().expect("the slices cover the length");
        }
        visit(done, &slice[..self.length - done]);
    }

    /// The start of the run in one slice, up to the length of `buffer`, which is used only if it has to be.
    #[inline(always)]
    pub fn start<'b>(self, buffer: &'b mut [u8]) -> &'b [u8]
    where
        'a: 'b,
    {
        let length = buffer.len().min(self.length);
        if let Some(start) = self.first.get(..length) {
            return start;
        }
        self.part(0, length).for_each(|at, piece| buffer[at..][..piece.len()].copy_from_slice(piece));
        &buffer[..length]
    }
}
