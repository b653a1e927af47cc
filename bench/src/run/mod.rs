//! `adverb run`: starts a program with the drop-in preloaded.

mod witness;

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};

const LIBRARY: &str = "libadverb_preload.so";

/// Run an unmodified libibverbs or librdmacm program on an adverb device.
///
/// The program and its children see one RDMA device. They need no root, kernel module or NIC.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  adverb run -- ib_send_bw &\n  adverb run -- ib_send_bw localhost")]
pub struct Args {
    /// The device: udp:IP, udp:IFNAME, udp:SUBNET, xdp:IFNAME or shm:NAME [default: ADVERB_DEVICE, else auto]
    #[arg(short, long)]
    device: Option<String>,

    /// What the program sees the device called, such as mlx5_0 [default: adverb0]
    #[arg(long, value_parser = device_name)]
    name: Option<String>,

    /// Exit with status 1 if the program succeeds but none of its queue pairs carried a packet.
    #[arg(long)]
    require_rdma: bool,

    /// Say why a verbs call or a request failed.
    #[arg(short, long)]
    verbose: bool,

    /// Have each process append a line with its packet counters to this file.
    #[arg(long, value_name = "FILE")]
    counters: Option<PathBuf>,

    /// The drop-in library, if it is not installed with this command.
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,

    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let library = args.library.map_or_else(installed_library, Ok)?;
    let library = library.canonicalize().with_context(|| format!("cannot find {}", library.display()))?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    preload(&mut command, &library)?;
    if let Some(mut device) = args.device {
        // As everywhere, bare options extend the default device.
        if device.trim().is_empty() || device.trim_start().starts_with(',') {
            device.insert_str(0, &env::var("ADVERB_DEVICE").unwrap_or_default());
        }
        command.env("ADVERB_DEVICE", device);
    }
    if let Some(name) = args.name {
        command.env("ADVERB_NAME", name);
    }
    steer_mpi_and_ucx(&mut command);
    if args.verbose {
        command.env("ADVERB_VERBOSE", "1");
    }
    if let Some(counters) = args.counters {
        // A mistake would otherwise show only when the run is over.
        let opened = std::fs::File::options().append(true).create(true).open(&counters);
        opened.with_context(|| format!("cannot write to {}", counters.display()))?;
        command.env("ADVERB_COUNTERS", path::absolute(counters)?);
    }
    let cannot_run = || format!("cannot run {}", args.command[0].display());
    if !args.require_rdma {
        return Err(command.exec()).with_context(cannot_run);
    }
    let witness = witness::Witness::new(&mut command)?;
    let status = witness::supervise(&mut command).with_context(cannot_run)?;
    witness.conclude(status)
}

/// As the kernel names devices, and as a folder in sysfs can be called.
fn device_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-.".contains(letter));
    match (1..64).contains(&name.len()) && is_plain && !name.starts_with('.') {
        true => Ok(name.into()),
        false => Err("give up to 63 letters, digits, '_', '-' or '.', such as mlx5_0"),
    }
}

/// Left alone, Open MPI takes UCX only on Mellanox's NICs, and Debian's never does. What the user has set stays.
fn steer_mpi_and_ucx(command: &mut Command) {
    const DEVICES: [&str; 3] =
        ["OMPI_MCA_opal_common_ucx_devices", "OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"];
    let mut suggest = |names: &[&str], value: &str| {
        if names.iter().all(|name| env::var_os(name).is_none()) {
            command.env(names[0], value);
        }
    };
    suggest(&DEVICES, "any");
    // An empty list lifts the exclusions in the system's file, and still suits an Open MPI without UCX.
    suggest(&["OMPI_MCA_pml"], "");
    suggest(&["OMPI_MCA_osc"], "");
    // Between ranks on one host, UCX would use its own shared memory and no RDMA.
    suggest(&["UCX_TLS"], "^sm");
    // There is one device, so a second lane could only be TCP.
    suggest(&["UCX_MAX_RNDV_LANES", "UCX_MAX_RNDV_RAILS"], "1");
}

/// The library beside this command, as Cargo leaves it, or in its prefix.
fn installed_library() -> anyhow::Result<PathBuf> {
    let command = env::current_exe().context("cannot find this command's own file")?;
    let folder = command.parent().unwrap_or(&command);
    let places = [".", "../lib", "../lib64", &format!("../lib/{}-linux-gnu", env::consts::ARCH)];
    match places.iter().map(|place| folder.join(place).join(LIBRARY)).find(|file| file.is_file()) {
        Some(file) => Ok(file),
        None => bail!(
            "{LIBRARY} is not in {} or the lib folder beside it, and `cargo install` does not install libraries. \
             In adverb's source tree run `make install PREFIX=DIR`; or run `cargo build --release -p adverb-preload` \
             and copy target/release/{LIBRARY} to that folder, or name it with --library",
            folder.display()
        ),
    }
}

fn preload(command: &mut Command, library: &Path) -> anyhow::Result<()> {
    let has_any =
        |path: &Path, bytes: &[u8]| path.as_os_str().as_bytes().iter().any(|byte| bytes.contains(byte));
    let mut entry = library;
    // The loader splits LD_PRELOAD at spaces, and its search path only at colons and semicolons.
    if let (true, Some(folder), Some(name)) = (has_any(library, b" :"), library.parent(), library.file_name())
    {
        entry = Path::new(name);
        ensure!(
            !has_any(folder, b":;") && !has_any(entry, b" :"),
            "the dynamic loader cannot be given the path {}; move the library to one without a colon or a space",
            library.display()
        );
        append(command, "LD_LIBRARY_PATH", folder);
    }
    // Last, because a sanitizer's runtime insists on being first.
    append(command, "LD_PRELOAD", entry);
    Ok(())
}

fn append(command: &mut Command, variable: &str, entry: &Path) {
    let mut list = env::var_os(variable).unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(entry);
    command.env(variable, list);
}
