//! Answers `adverb top`, on the progress thread.

use std::os::fd::BorrowedFd;

use super::driver::Driver;
use crate::clock;
use crate::link::Properties;
use crate::status::{Report, Server};
use crate::types::DeviceKind;

pub struct Reporter {
    /// `None` without `/proc` or spare descriptors. The device works all the same.
    server: Option<Server>,
    kind: DeviceKind,
    faults: Option<String>,
}

impl Reporter {
    pub fn new(properties: &Properties, faults: Option<String>, has_thread: bool) -> Self {
        Self { server: Server::open(&properties.name, has_thread).ok(), kind: properties.kind, faults }
    }

    /// Becomes readable when someone asks.
    pub fn requests(&self) -> Option<BorrowedFd<'_>> {
        self.server.as_ref()?.requests()
    }

    /// Answers if anyone has asked. The engine is held only to copy numbers.
    pub fn answer(&self, driver: &Driver) {
        let Some(server) = &self.server else { return };
        server.answer(|| {
            let report = driver.control(|engine| {
                let (time, kind, faults) = (clock::instant(), self.kind, self.faults.as_deref());
                Report {
                    time,
                    kind,
                    faults,
                    counters: engine.counters(),
                    pairs: engine.scheduler.statuses(time),
                }
            });
            report.to_json()
        });
    }
}
