//! Where the kernel's software drivers depart from the specification, as of Linux 6.12. docs/hardware.md lists them too.

use adverb::DeviceInfo;

/// The start of a device's name, a case that it fails, and why.
const DEVIATIONS: [(&str, &str, &str); 6] = [
    ("verbs:rxe", "solicited_only_wakes_for_a_failure", "Soft-RoCE does not count a failure as solicited"),
    ("verbs:rxe", "a_refused_write_raises_an_event_at_the_responder", "Soft-RoCE raises no such event"),
    ("verbs:rxe", "a_local_fault_spares_earlier_requests", "Soft-RoCE flushes them too"),
    ("verbs:siw", "solicited_only_waits_for_a_solicited_message", "Soft-iWARP counts nothing as solicited"),
    ("verbs:siw", "batches_run_in_order", "Soft-iWARP completes later requests before a READ"),
    ("verbs:siw", "a_region_may_have_another_address", "Soft-iWARP cannot, so it is refused"),
];

/// Why `device` is known to fail the case whose name ends so.
pub fn excuse(device: &DeviceInfo, case: &str) -> Option<&'static str> {
    let known =
        DEVIATIONS.iter().find(|(driver, name, _)| device.name.starts_with(driver) && case.ends_with(name));
    known.map(|(_, _, reason)| *reason)
}

/// Both drivers fail a request with a bad local buffer, but with another status than the specification's.
pub fn blurs_local_faults(device: &DeviceInfo) -> bool {
    ["verbs:rxe", "verbs:siw"].iter().any(|driver| device.name.starts_with(driver))
}

/// On Soft-RoCE, a queue pair that is reset during an RNR wait and connected again at once hangs about once in 250 times.
pub fn needs_rest_after_reset(device: &DeviceInfo) -> bool {
    device.name.starts_with("verbs:rxe")
}
