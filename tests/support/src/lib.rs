//! Network namespaces and skip reporting for adverb's tests.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::thread;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Says that the current test does not run, and why. Under CI that is a failure.
pub fn skip(reason: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} may not be skipped under CI: {reason}");
    // The test harness swallows `eprintln!` from tests that pass.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

/// Whether `program` is on the path. If not, the test is reported as skipped.
pub fn has_program(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
    if !found {
        skip(&format!("{program} is not installed; tests/run installs it"));
    }
    found
}

/// A network namespace with its loopback interface up. It has no name, so it vanishes with the test process.
pub struct Namespace(File);

impl Namespace {
    /// `None`, with the test reported as skipped, without root or iproute2.
    pub fn new() -> Option<Self> {
        let created = thread::spawn(|| {
            // SAFETY: only the network namespace is unshared, not the descriptor table.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open("/proc/thread-self/ns/net")
        });
        let Ok(file) = created.join().unwrap() else {
            skip("network namespaces need root");
            return None;
        };
        let namespace = has_program("ip").then_some(Self(file))?;
        namespace.sh("ip link set lo up");
        Some(namespace)
    }

    /// One that `ip netns add` made.
    pub fn named(name: &str) -> Self {
        Self(File::open(format!("/run/netns/{name}")).expect("the network namespace should exist"))
    }

    /// Two namespaces joined by a veth pair named `v0` at both ends, as 192.0.2.1 and .2, and 2001:db8::1 and ::2.
    pub fn pair(mtu: u32) -> Option<[Self; 2]> {
        Some(Self::lay("lay_pair", mtu, [Self::new()?, Self::new()?]))
    }

    /// Two hosts, 192.0.2.1 and 198.51.100.1 on `v0`, and then the router between them.
    pub fn routed(mtu: u32) -> Option<[Self; 3]> {
        Some(Self::lay("lay_routed", mtu, [Self::new()?, Self::new()?, Self::new()?]))
    }

    /// Calls a function of `tests/rig.sh`.
    fn lay<const N: usize>(function: &str, mtu: u32, namespaces: [Self; N]) -> [Self; N] {
        let paths = namespaces.each_ref().map(Self::path).join(" ");
        let script = format!("{}\n{function} {mtu} {paths}", include_str!("../../rig.sh"));
        assert!(Command::new("bash").args(["-ec", &script]).status().unwrap().success(), "{function} failed");
        namespaces
    }

    /// Has the packets that this router forwards meet an nftables rule. Returns false, as a skip, without nft.
    pub fn filter(&self, rule: &str) -> bool {
        let table = format!("table ip t {{ chain c {{ type filter hook forward priority 0; {rule}; }}; }}");
        has_program("nft") && self.sh(&format!("nft '{table}'")).is_empty()
    }

    /// What `ip link ... netns` and `nsenter --net=` take.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `work` inside. The sockets, threads and processes that it creates stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return(File);
        impl Drop for Return {
            fn drop(&mut self) {
                move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            }
        }
        let _back = Return(File::open("/proc/thread-self/ns/net").unwrap());
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        work()
    }

    /// Runs a shell script inside and returns its output. Panics if it fails.
    pub fn sh(&self, script: &str) -> String {
        let output = self.run(|| Command::new("sh").args(["-ec", script]).output()).unwrap();
        assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}
