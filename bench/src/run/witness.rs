//! `--require-rdma`: waits for the job, whose processes each add a byte to a file once they have used RDMA.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Context, ensure};
use tempfile::NamedTempFile;

const VARIABLE: &str = "ADVERB_WITNESS";

pub struct Witness(NamedTempFile);

impl Witness {
    pub fn new(command: &mut Command) -> anyhow::Result<Self> {
        let file = NamedTempFile::with_prefix("adverb-witness-")
            // The job may change its user.
            .and_then(|file| file.as_file().set_permissions(Permissions::from_mode(0o622)).map(|()| file))
            .context("--require-rdma needs a temporary file; set TMPDIR to a folder that is writable")?;
        command.env(VARIABLE, file.path());
        Ok(Self(file))
    }

    /// Ends as the job did, unless that succeeded without RDMA.
    pub fn conclude(self, status: ExitStatus) -> anyhow::Result<()> {
        let used_rdma = self.0.as_file().metadata()?.len() > 0;
        drop(self);
        if let Some(outer) = std::env::var_os(VARIABLE).filter(|_| used_rdma) {
            let _ = File::options().append(true).open(outer).and_then(|mut file| file.write_all(b"\n"));
        }
        if !status.success() {
            std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
        }
        ensure!(
            used_rdma,
            "the job moved no RDMA packet: it fell back to another transport, or skipped its work; \
             -v shows the verbs calls that failed"
        );
        Ok(())
    }
}

/// Runs the job to its end, and passes on the signals that another process sends to this one.
pub fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    const AWAITED: [libc::c_int; 7] = [
        libc::SIGCHLD,
        libc::SIGHUP,
        libc::SIGINT,
        libc::SIGQUIT,
        libc::SIGTERM,
        libc::SIGUSR1,
        libc::SIGUSR2,
    ];
    let (mut awaited, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read, and the child makes only calls that are safe after `fork`.
    let awaited = unsafe {
        libc::sigemptyset(awaited.as_mut_ptr());
        AWAITED.into_iter().for_each(|signal| _ = libc::sigaddset(awaited.as_mut_ptr(), signal));
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, awaited.as_ptr(), before.as_mut_ptr());
        let before = before.assume_init();
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            // SIGKILL cannot be passed on.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
        awaited.assume_init()
    };
    let mut job = command.spawn()?;
    loop {
        if let Some(status) = job.try_wait()? {
            return Ok(status);
        }
        let mut about = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: zeros are a valid result, and the job's id is its own until it is waited for.
        unsafe {
            let signal = libc::sigwaitinfo(&awaited, about.as_mut_ptr());
            // The terminal's signals have reached the job already.
            if signal > 0 && signal != libc::SIGCHLD && about.assume_init().si_code != libc::SI_KERNEL {
                libc::kill(job.id() as libc::pid_t, signal);
            }
        }
    }
}
