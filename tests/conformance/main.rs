//! One suite for every back end, written against `adverb::raw`.
//!
//! It runs on the software devices, or on those in `ADVERB_CONFORMANCE`: pairs separated by spaces, each either
//! `DEVICE` for both sides or `DEVICE+DEVICE`, where a device may end in `@NAMESPACE`.
//!
//! A case states what it [`Needs`]. One that a device cannot run is listed as ignored, with the reason, and
//! `refusals::what_the_device_lacks_is_refused` checks that the device says so too.

/// Lists a module's cases, each with what it needs in brackets.
macro_rules! cases {
    ($($name:ident [$($need:ident),*],)*) => {
        pub const CASES: &[$crate::Case] = &[$($crate::Case {
            name: concat!(module_path!(), "::", stringify!($name)),
            needs: $crate::rig::Needs::empty()$(.union($crate::rig::Needs::$need))*,
            run: $name,
        }),*];
    };
}

mod buffer;
mod deviations;
mod rig;
mod targets;
mod work;

mod atomics;
mod connections;
mod events;
mod failures;
mod ordering;
mod refusals;
mod shared_receives;
mod states;
mod transfers;
mod unreliable;
mod windows;

use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Trial};

use rig::{Hosts, Needs};
use targets::Target;

/// A named check, run on two devices.
#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    needs: Needs,
    run: fn(&Hosts<'_>),
}

const GROUPS: [&[Case]; 11] = [
    transfers::CASES,
    ordering::CASES,
    atomics::CASES,
    windows::CASES,
    unreliable::CASES,
    shared_receives::CASES,
    states::CASES,
    connections::CASES,
    events::CASES,
    failures::CASES,
    refusals::CASES,
];

fn trial(target: Arc<Target>, case: Case) -> Trial {
    let name = format!("{}::{}", target.name, case.name.trim_start_matches("conformance::"));
    Trial::ignorable_test(name, move || {
        let _turn = target.take_turn();
        let hosts = Hosts::open(&target);
        let lacking = case.needs - hosts.offer();
        if !lacking.is_empty() {
            let names: Vec<_> = lacking.iter_names().map(|(name, _)| name).collect();
            return Ok(Completion::ignored_with(format!("needs {}", names.join(", "))));
        }
        if let Some(reason) =
            [&hosts.a, &hosts.b].iter().find_map(|host| deviations::excuse(host.info(), case.name))
        {
            return Ok(Completion::ignored_with(reason));
        }
        (case.run)(&hosts);
        Ok(Completion::Completed)
    })
}

fn main() {
    let arguments = Arguments::from_args();
    let targets: Vec<_> = Target::all().into_iter().map(Arc::new).collect();
    // A target runs one case at a time, so neighbours in the list belong to different targets.
    let cases = GROUPS.into_iter().flatten();
    let trials = cases.flat_map(|&case| targets.iter().map(move |target| trial(target.clone(), case)));
    libtest_mimic::run(&arguments, trials.collect()).exit();
}
