//! Send requests that are built one call at a time, and then posted together or not at all.

use adverb::raw::QueuePair;
use adverb::{Error, QpConfig, Result, SendFlags, SendRequest, Sge};

use super::post;
use crate::call;

/// Its vectors keep their room, so only a batch larger than all before it allocates.
#[derive(Default)]
pub struct Batch {
    /// Their `sges` are set when they are posted, since the vectors may move until then.
    requests: Vec<SendRequest>,
    /// Each request's entries in turn. An inline request has one, whose address is an offset into `inline`.
    sges: Vec<Sge>,
    inline: Vec<u8>,
    /// The first thing that went wrong. The builders return nothing, so it is reported at the end.
    failure: Option<Error>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
        self.inline.clear();
        self.failure = None;
    }

    /// Runs one step of building, unless an earlier one has failed.
    #[inline]
    pub fn build(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none() {
            self.failure = step(self).err();
        }
    }

    #[inline]
    pub fn push(&mut self, config: &QpConfig, request: SendRequest) -> Result<()> {
        if self.requests.len() >= config.send_depth as usize {
            return Err(Error::new(libc::ENOMEM, "the batch has more requests than max_send_wr"));
        }
        self.requests.push(request);
        Ok(())
    }

    #[inline]
    pub fn last(&mut self) -> Result<&mut SendRequest> {
        self.requests.last_mut().ok_or_else(|| call::invalid("an ibv_wr_set_ call must follow an operation"))
    }

    /// Gives the last request its list, in place of any that it had.
    #[inline]
    pub fn set_sges(&mut self, config: &QpConfig, sges: &[Sge]) -> Result<()> {
        if sges.len() > config.max_send_sges as usize {
            return Err(call::invalid("the list has more entries than max_send_sge"));
        }
        let request = self.last()?;
        request.flags.remove(SendFlags::INLINE);
        let replaced = std::mem::replace(&mut request.sge_count, sges.len() as u32);
        self.sges.truncate(self.sges.len() - replaced as usize);
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    /// Copies the last request's data now, because the program may reuse its buffers before the batch is posted.
    #[inline]
    pub fn set_inline<'a>(
        &mut self,
        config: &QpConfig,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<()> {
        let start = self.inline.len();
        for piece in pieces {
            if piece.len() > config.max_inline as usize - (self.inline.len() - start) {
                return Err(call::invalid("the inline data is longer than max_inline_data"));
            }
            self.inline.extend_from_slice(piece);
        }
        self.set_sges(
            config,
            &[Sge { address: start as u64, length: (self.inline.len() - start) as u32, lkey: 0 }],
        )?;
        self.last()?.flags.insert(SendFlags::INLINE);
        Ok(())
    }

    /// # Safety
    /// No other thread may be posting sends to `qp`, and each address handle must be alive.
    pub unsafe fn post(&mut self, qp: &QueuePair) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        let mut rest = self.sges.as_mut_slice();
        for request in &mut self.requests {
            let sges;
            (sges, rest) = rest.split_at_mut(request.sge_count as usize);
            if request.flags.contains(SendFlags::INLINE) {
                sges[0].address += self.inline.as_ptr().expose_provenance() as u64;
            }
            request.sges = sges.as_ptr();
        }
        // SAFETY: the lists and the inline data are our own, and the caller promises the rest.
        unsafe {
            if self.requests.len() > 1 {
                let is_late = |error: &Error| {
                    self.requests.iter().any(|request| post::late_status(qp, request, error).is_some())
                };
                qp.check_sends(&self.requests)
                    .or_else(|error| if is_late(&error) { Ok(()) } else { Err(error) })?;
            }
            Ok(post::post_sends(qp, &self.requests)?)
        }
    }
}
