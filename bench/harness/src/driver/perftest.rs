//! perftest's other flags: those that are taken, and a tip for each of the rest.

use adverb::DeviceKind;
use adverb::raw::Device;
use anyhow::{Result, ensure};
use clap::error::{ContextKind, ContextValue, ErrorKind};

use crate::usage::Usage;

const HEADING: &str = "From perftest";

/// Flags with spaces between, and what to do instead. The last entry has those that adverb has nothing for.
const TIPS: &[(&str, &str)] = &[
    ("--out_json --out_json_file", "use --json, and redirect standard output to a file"),
    ("--output", "use --json, and pick the figure with jq"),
    ("-w --limit_bw -y --limit_msgrate", "use --json, and check the figure with `jq -e`"),
    ("--run_infinitely", "use a long -D with --progress; Ctrl-C ends it and prints the result"),
    ("-f --margin", "use --warmup SECONDS; all of -D is then measured"),
    ("-A --atomic_type", "use --op fetch-add or --op compare-swap"),
    ("-U --report-unsorted", "`adverb lat --samples FILE` writes every sample in order"),
    ("-H --report-histogram", "only `adverb lat` has samples to draw"),
    (
        "-q --qp -b --bidirectional -l --post_list",
        "latency has one message in flight; only `adverb bw` takes this",
    ),
    ("--latency_gap", "`adverb lat --rate PER_SECOND` paces the probes"),
    (
        "--rate_limit --rate_units --rate_limit_type --burst_size --typical_pkt_size",
        "bw has no rate limit; `adverb lat --rate PER_SECOND` paces round trips",
    ),
    (
        "-W --report-counters",
        "a software device's counters are always printed; --qp-counters adds each queue pair's",
    ),
    (
        "-z --com_rdma_cm",
        "the two sides always meet over TCP; -R connects the queue pairs through the connection manager",
    ),
    ("--reversed", "the client always sends, so swap the two sides; `adverb bw -b` sends both ways"),
    ("--report-both", "`adverb bw -b` reports the sum; run each direction by itself for its own figure"),
    ("-O --dualport --report-per-port", "run once for each port, with its own -i and -p"),
    ("--ipv6 --ipv6-addr", "name an IPv6 address with -d, and the server by its own"),
    ("--source_ip --bind_source_ip", "name the address with -d, as udp:IP or verbs:IP"),
    ("--pkey_index", "give the key itself, as -d verbs:DEVICE,pkey=0x8001"),
    ("--dlid", "the peer's LID is exchanged; -d verbs:DEVICE,router_lid=N names a router"),
    ("--force-link", "the port decides the link layer; choose it with -d and -i"),
    ("-C --report-cycles", "times are in microseconds, and with --json in nanoseconds"),
    ("--recv_post_list", "receives are always posted in batches; leave it out"),
    ("--write_with_imm", "use --op write; adverb adds immediate data only to count UC WRITEs"),
    ("-V --version", "run `adverb --version`"),
    (
        "-g --mcg -M --MGID -L --hop_limit -X --vector --inline_recv --mmap --mmap-offset --mr_per_qp --odp \
         --wait_destroy --disable_pcie_relaxed --flow_label --payload_file_path --log_dci_streams \
         --log_active_dci_streams --aes_xts --encrypt_on_tx --sig_before --aes_block_size --data_enc_keys_number \
         --kek_path --credentials_path --data_enc_key_app_path --use_cuda --use_cuda_bus_id --use_cuda_dmabuf --use_rocm",
        "this is perftest's, and adverb has no such feature; leave it out",
    ),
];

#[derive(clap::Args)]
pub struct Flags {
    /// The NIC's port, as the device option port=. A software device has only port 1
    #[arg(short, long, value_name = "N", help_heading = HEADING)]
    ib_port: Option<u8>,
    /// The GID to send from, as gid_index=. A software device has one address, and ignores it
    #[arg(short = 'x', long, value_name = "N", help_heading = HEADING)]
    gid_index: Option<u32>,
    /// The service level, as sl=. A software device has only level 0
    #[arg(short = 'S', long, value_name = "N", help_heading = HEADING)]
    sl: Option<u8>,
    /// The traffic class, as traffic_class=. A software device takes its upper six bits as dscp=
    #[arg(short = 'T', long, alias = "tos", value_name = "N", help_heading = HEADING)]
    tclass: Option<u8>,
    /// Always in effect, as are -N, --report_gbits, --cpu_util, --perform_warm_up and --use_hugepages
    #[arg(short = 'F', long = "CPU-freq", short_alias = 'N', action = clap::ArgAction::Count, help_heading = HEADING)]
    #[arg(aliases = ["noPeak", "report_gbits", "report_gbit", "cpu_util", "perform_warm_up", "use_hugepages"])]
    #[arg(aliases = ["use_old_post_send", "dont_xchg_versions"])]
    _always: u8,
}

impl Flags {
    /// Adds the options that these flags stand for to a complete device name.
    pub fn apply(&self, name: &str) -> Result<String> {
        let (base, options) = name.split_at(name.find(',').unwrap_or(name.len()));
        let base = base.trim();
        let wanted = [
            ("port", self.ib_port.map(u32::from)),
            ("gid_index", self.gid_index),
            ("sl", self.sl.map(u32::from)),
            ("traffic_class", self.tclass.map(u32::from)),
        ];
        let wanted: String =
            wanted.iter().filter_map(|(key, value)| Some(format!(",{key}={}", (*value)?))).collect();
        match base.split(':').next().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "verbs" => Ok(format!("{name}{wanted}")),
            "auto" if !wanted.is_empty() && Device::open(base)?.info().kind == DeviceKind::Verbs => {
                Ok(format!("verbs{options}{wanted}"))
            }
            "auto" | "udp" | "xdp" | "shm" => Ok(format!("{name}{}", self.for_software()?)),
            // perftest names a NIC without a kind.
            _ if std::path::Path::new("/sys/class/infiniband").join(base).exists() => {
                Ok(format!("verbs:{base}{options}{wanted}"))
            }
            _ => Ok(name.into()),
        }
    }

    fn for_software(&self) -> Result<String> {
        ensure!(
            self.ib_port.is_none_or(|port| port == 1),
            Usage("a software device has only port 1; leave out -i, and name the interface with -d".into())
        );
        ensure!(
            self.sl.is_none_or(|level| level == 0),
            Usage("a software device has no service levels (-S); mark its packets with --tclass".into())
        );
        Ok(self.tclass.map(|class| format!(",dscp={}", class >> 2)).unwrap_or_default())
    }
}

/// Puts our tip in place of clap's guess, if `error` is about a flag of perftest.
pub fn advise(mut error: clap::Error) -> clap::Error {
    let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg) else { return error };
    let tip = TIPS.iter().find(|(flags, _)| flags.split(' ').any(|known| known == flag));
    if let Some((_, tip)) = tip.filter(|_| error.kind() == ErrorKind::UnknownArgument) {
        error.remove(ContextKind::SuggestedArg);
        error.remove(ContextKind::Usage);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_become_the_options_of_each_kind_of_device() {
        let flags = Flags { ib_port: Some(1), gid_index: Some(3), sl: None, tclass: Some(106), _always: 0 };
        assert_eq!(
            flags.apply("verbs:mlx5_0,mtu=1024").unwrap(),
            "verbs:mlx5_0,mtu=1024,port=1,gid_index=3,traffic_class=106"
        );
        assert_eq!(flags.apply("UDP:eth0").unwrap(), "UDP:eth0,dscp=26");
        assert!(Flags { ib_port: Some(2), ..flags }.apply("udp:eth0").is_err());
    }
}
