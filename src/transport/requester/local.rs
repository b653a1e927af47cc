//! Requests that send no packet: binding and invalidating windows.
//!
//! Each is carried out when sending first reaches it, so the SEND that announces a window need not wait for the
//! ACKs of earlier requests. It completes in its turn, once those have come.

use super::Requester;
use crate::transport::common::Common;
use crate::transport::host::{Queues, Work};
use crate::types::{Binding, Op, Status};

impl Requester {
    /// Moves past the local request that is next. Returns false if it fails.
    #[cold]
    pub(super) fn pass_local(&mut self, common: &mut Common, host: &mut impl Queues, work: &Work) -> bool {
        let after = self.next.after_local();
        if self.next.locals == self.locals {
            if let Err(status) = carry_out(host, work) {
                self.refuse(common, status);
                return false;
            }
            self.locals = after.locals;
        }
        if self.acked.index == self.next.index {
            self.acked = after;
        }
        self.next = after;
        true
    }
}

fn carry_out(host: &mut impl Queues, work: &Work) -> Result<(), Status> {
    let Work { immediate, remote_address, remote_key, operand, compare, .. } = *work;
    let outcome = match work.op {
        Op::BIND_WINDOW => {
            host.bind_window(remote_key, &Binding::unpack(immediate, remote_address, operand, compare))
        }
        Op::LOCAL_INVALIDATE => host.invalidate(remote_key, false),
        _ => return Err(Status(operand as u32)),
    };
    outcome.map_err(|_| Status::WINDOW)
}
